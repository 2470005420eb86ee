"""Real weights from the hub, loaded by a proposed mapping and judged by the model's outputs."""

import pytest
import torch
from torch.nn import functional

import ckptreg
from ckptreg import tools

pytestmark = pytest.mark.slow


def loaded(model, repository):
    file = pytest.importorskip("huggingface_hub").hf_hub_download(repository, "model.safetensors")
    found = tools.match(file, model)
    assert (found.unresolved, found.unused) == ({}, ())
    assert 0 < len(found.plugins[0]["rules"]) <= 16
    assert ckptreg.load_weights(model, file, plugins=found.plugins).coverage == 1
    return model.eval(), file


def resnet50(state, x):
    """The network, computed straight from timm's names."""

    def unit(x, conv, norm, stride=1):
        kernel = state[f"{conv}.weight"]
        x = functional.conv2d(x, kernel, stride=stride, padding=kernel.shape[-1] // 2)
        leaves = ("running_mean", "running_var", "weight", "bias")
        return functional.batch_norm(x, *(state[f"{norm}.{leaf}"] for leaf in leaves))

    x = functional.max_pool2d(unit(x, "conv1", "bn1", 2).relu(), 3, 2, 1)
    for stage, depth in enumerate([3, 4, 6, 3], start=1):
        for block in range(depth):
            at, stride = f"layer{stage}.{block}.", 2 if stage > 1 and block == 0 else 1
            y = unit(x, at + "conv1", at + "bn1").relu()
            y = unit(y, at + "conv2", at + "bn2", stride).relu()
            if block == 0:
                x = unit(x, at + "downsample.0", at + "downsample.1", stride)
            x = (x + unit(y, at + "conv3", at + "bn3")).relu()
    return functional.linear(x.mean((2, 3)), state["fc.weight"], state["fc.bias"])


@torch.no_grad()
def test_timms_resnet_gives_its_logits_in_transformers():
    transformers = pytest.importorskip("transformers")
    model = transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=1000))
    model, file = loaded(model, "timm/resnet50.a1_in1k")
    image = torch.randn(1, 3, 96, 96)
    torch.testing.assert_close(model(image).logits, resnet50(ckptreg.read(file), image))


@torch.no_grad()
def test_dinov2_gives_the_features_that_from_pretrained_gives():
    transformers = pytest.importorskip("transformers")
    reference = transformers.Dinov2Model.from_pretrained("facebook/dinov2-small")
    model, _ = loaded(transformers.Dinov2Model(reference.config), "facebook/dinov2-small")
    image = torch.randn(1, 3, 56, 56)
    torch.testing.assert_close(model(image).last_hidden_state, reference(image).last_hidden_state)
