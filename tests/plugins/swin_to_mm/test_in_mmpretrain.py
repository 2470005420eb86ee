import pytest
import torch

import ckptreg
from support.reference import DATA, tensors

models = pytest.importorskip("mmpretrain.models")

OFFICIAL = DATA / "swin_mm" / "official.pth"


def classifier(classes):
    stages = {"embed_dims": 8, "depths": [2, 2], "num_heads": [2, 4]}
    backbone = {"type": "SwinTransformer", "arch": stages, "img_size": 64, "window_size": 4}
    backbone.update(out_indices=(1,), stage_cfgs={"block_cfgs": {"ffn_ratio": 2}})
    head = {"type": "LinearClsHead", "num_classes": classes, "in_channels": 16}
    neck = {"type": "GlobalAveragePooling"}
    model = {"type": "ImageClassifier", "backbone": backbone, "neck": neck, "head": head}
    model = models.build_classifier(model)
    model.eval()
    return model


def test_an_official_file_evaluates_with_its_classifier():
    official = tensors("swin_mm", "official.pth")["model"]
    model = classifier(len(official["head.bias"]))
    ckptreg.load_weights(model, OFFICIAL, plugins=["swin_to_mm"], purpose="eval")
    forward = tensors("swin_mm", "forward.pth")
    expected = forward["output"].mean((2, 3)) @ official["head.weight"].T + official["head.bias"]
    torch.testing.assert_close(model(forward["input"].float()), expected)


def test_a_warm_start_leaves_out_a_classifier_of_another_size():
    report = ckptreg.load_weights(classifier(77), OFFICIAL, plugins=["swin_to_mm"])
    assert report.missing == ["head.fc.weight", "head.fc.bias"]
