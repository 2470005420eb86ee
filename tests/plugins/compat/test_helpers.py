"""The functions that the projects keep beside their checkpoint code."""

import math
import sys
from types import SimpleNamespace
from unittest.mock import MagicMock

import packaging.version
import pytest
import torch

from ckptreg_ovsegmentor import compat as ovsegmentor
from ckptreg_softgroup import compat as softgroup
from ckptreg_swin import compat as swin
from ckptreg_xclip import compat as xclip
from support.runs import assert_same, fill, training


def with_gradient(*values, dtype=torch.float32):
    parameter = torch.zeros(len(values), dtype=dtype, requires_grad=True)
    parameter.grad = torch.tensor(values, dtype=dtype)
    return parameter


@pytest.mark.parametrize(("order", "norm"), [(1, 7.2), (2, 25.04**0.5), (math.inf, 4), ("inf", 4)])
def test_the_gradient_norm(order, norm):
    parameters = [with_gradient(3, -4), torch.zeros(2), with_gradient(0.2)]
    assert ovsegmentor.get_grad_norm(iter(parameters), order) == pytest.approx(norm)
    assert swin.ampscaler_get_grad_norm(parameters, order).item() == pytest.approx(norm)


def test_the_gradient_norm_of_one_tensor_of_none_and_of_halves():
    assert repr(swin.get_grad_norm(with_gradient(3, 4))) == "5.0"
    assert repr(swin.get_grad_norm(torch.zeros(2))) == "0.0"
    assert swin.get_grad_norm(with_gradient(48000, 64000, dtype=torch.float16)) == 80000


def test_reduce_tensor_without_a_process_group_is_a_copy():
    tensor = torch.tensor([2.0, 6.0])
    ovsegmentor.reduce_tensor(tensor).zero_()
    assert xclip.reduce_tensor(tensor, 2).tolist() == [1, 3]
    assert swin.reduce_tensor(torch.tensor(3)) == 3


def test_the_meter_weighs_its_values_and_ignores_an_empty_batch():
    meter = xclip.AverageMeter()
    meter.update(math.nan, n=0)
    assert (meter.sum, meter.count, meter.avg) == (0, 0, 0)
    meter.update(1)
    meter.update(5, 3)
    meter.sync()
    assert (meter.val, meter.sum, meter.count, meter.avg) == (5, 16, 4, 4)
    assert (meter.get_val(), meter.get_avg(), meter.dist_reduce(2)) == (5, 4, 2)
    meter.reset()
    meter.sync()
    assert (meter.val, meter.sum, meter.count, meter.avg) == (0, 0, 0, 0)


def optimizer_with(*rates):
    return torch.optim.SGD([{"params": [torch.zeros(1)], "lr": rate} for rate in rates], lr=1)


def rates_at(optimizer, epoch, step_epoch=10):
    softgroup.cosine_lr_after_step(optimizer, 0.4, epoch, step_epoch, 30, clip=0.1)
    return pytest.approx([group["lr"] for group in optimizer.param_groups])


@pytest.mark.parametrize(
    ("epoch", "rate"),
    [(0, 0.4), (10, 0.4), (15, 0.25 + 0.15 * 0.5**0.5), (20, 0.25), (30, 0.1), (50, 0.1)],
)
def test_the_cosine_falls_and_stays_down(epoch, rate):
    assert rates_at(optimizer_with(9, 9), epoch) == [rate, rate]


def test_the_cosine_may_have_no_length():
    assert rates_at(optimizer_with(1), 29, step_epoch=30) == [0.4]
    assert rates_at(optimizer_with(1), 30, step_epoch=30) == [0.1]


def test_the_cosine_keeps_the_groups_proportions_over_a_resume(tmp_path):
    first, second = optimizer_with(0.04, 0.4, 0.8), optimizer_with(1, 1, 1)
    assert rates_at(first, 20) == [0.025, 0.25, 0.5]
    second.load_state_dict(first.state_dict())
    second.add_param_group({"params": [torch.zeros(1)], "lr": 0.2})
    assert rates_at(second, 30) == [0.01, 0.1, 0.2, 0.05]


def test_powers_and_multiples():
    assert [n for n in range(-4, 9) if softgroup.is_power2(n)] == [1, 2, 4, 8]
    assert [n for n in range(9) if softgroup.is_multiple(n, 4)] == [4, 8]
    assert softgroup.is_multiple(4, 0) is False


def test_weights_to_cpu_is_a_copy_with_the_modules_versions():
    state = training()
    fill(state, 1)
    weights = state["model"].state_dict()
    weights["_extra_state"] = "text"
    copied = softgroup.weights_to_cpu(weights)
    assert_same(copied, weights)
    fill(state, 2)
    assert copied["0.bias"].tolist() == [1] * 4
    assert copied._metadata == weights._metadata


def test_the_cuda_helpers_work_on_any_machine():
    @softgroup.cuda_cast
    def devices(first, name, *, second):
        return first.is_cuda, name, second.is_cuda

    gpu = torch.cuda.is_available()
    assert devices(torch.ones(1), "a", second=torch.ones(1)) == (gpu, "a", gpu)
    assert devices.__name__ == "devices"
    assert softgroup.get_max_memory() == (torch.cuda.max_memory_allocated() >> 20 if gpu else 0)


@pytest.mark.skipif(not hasattr(torch.amp, "GradScaler"), reason="no scaler on a CPU")
@pytest.mark.parametrize(("clip", "step"), [(None, [-6, -8]), (5.0, [-3, -4])])
def test_swins_scaler_accumulates_clips_and_steps(clip, step):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    weight = torch.zeros(2, device=device, requires_grad=True)
    slope = torch.tensor([3.0, 4.0], device=device)
    optimizer, scaler = torch.optim.SGD([weight], lr=1), swin.NativeScalerWithGradNormCount()
    assert scaler(weight @ slope, optimizer, update_grad=False) is None
    assert scaler(weight @ slope, optimizer, clip, [weight] if clip else None) == 10
    assert weight.tolist() == pytest.approx(step)
    other = swin.NativeScalerWithGradNormCount()
    other.load_state_dict({})
    other.load_state_dict(scaler.state_dict())
    assert (other.state_dict()["scale"], other.state_dict()["_growth_tracker"]) == (65536, 1)


def test_generate_text_uses_the_callers_clip(monkeypatch):
    # The real tokenizer. `clip` also imports torchvision for images, and a module that setuptools
    # no longer has for a version check.
    monkeypatch.setitem(sys.modules, "torchvision.transforms", MagicMock())
    monkeypatch.setitem(sys.modules, "pkg_resources", SimpleNamespace(packaging=packaging))
    data = SimpleNamespace(classes=[[0, "a photo of a cat"], [1, "Dog"], [2, 7]])
    tokens = xclip.generate_text(data)
    assert tokens.shape == (3, 77)
    assert [row[row > 0].tolist() for row in tokens] == [
        [49406, 320, 1125, 539, 320, 2368, 49407],
        [49406, 1929, 49407],
        [49406, 278, 49407],
    ]


def test_generate_text_without_clip_takes_another_tokenizer(monkeypatch):
    monkeypatch.setitem(sys.modules, "clip", None)
    data = SimpleNamespace(classes=[(0, "cat"), (1, "horse")])
    with pytest.raises(ImportError, match="tokenize="):
        xclip.generate_text(data)
    lengths = xclip.generate_text(data, tokenize=lambda names: torch.tensor([*map(len, names)]))
    assert lengths.tolist() == [3, 5]
