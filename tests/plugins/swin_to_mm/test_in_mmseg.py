import pytest
import torch
from torch import nn

import ckptreg
from ckptreg.testing import check_plugin
from support.reference import DATA, recorded, tensors

backbones = pytest.importorskip("mmseg.models.backbones")

OFFICIAL = DATA / "swin_mm" / "official.pth"


def segmentor(**changes):
    backbone = backbones.SwinTransformer(**{**recorded("swin_mm", "backbone"), **changes})
    return nn.ModuleDict({"backbone": backbone}).eval()


def error_of(model):
    forward = tensors("swin_mm", "forward.pth")
    with torch.no_grad():
        (output,) = model.backbone(forward["input"].float())
    return (output - forward["output"]).abs().max().item()


def test_the_forward_pass_is_the_official_models():
    model = segmentor()
    report = ckptreg.load_weights(model, OFFICIAL, plugins=["swin_to_mm"])
    assert (report.coverage, report.missing, report.unexpected) == (1, [], [])
    assert error_of(model) < 1e-5


def test_renames_alone_would_match_every_key_and_be_wrong():
    weights, report = ckptreg.read_weights(OFFICIAL, plugins=["swin_to_mm"])
    official = tensors("swin_mm", "official.pth")["model"]
    model = segmentor()
    model.load_state_dict({key: official[report[key].source] for key in weights})
    assert error_of(model) > 1


def test_mmsegs_own_loader_takes_a_file_that_was_converted_with_no_model(tmp_path):
    weights, _ = ckptreg.read_weights(OFFICIAL, plugins=["swin_to_mm"])
    ckptreg.write(weights, tmp_path / "converted.pth")
    model = segmentor(init_cfg={"type": "Pretrained", "checkpoint": f"{tmp_path}/converted.pth"})
    model.backbone.init_weights()
    assert error_of(model) < 1e-5


@pytest.mark.parametrize("plugins", [["swin", "swin_to_mm"], ["swin_to_mm", "swin"]])
def test_another_window_size(plugins):
    report = ckptreg.load_weights(segmentor(window_size=8), OFFICIAL, plugins=plugins)
    assert (report.missing, report.unexpected) == ([], [])
    tables = [e for e in report.entries if e.key.endswith("relative_position_bias_table")]
    assert [(e.action, e.plugin) for e in tables] == [("transformed", "swin_to_mm, swin")] * 4


def test_conformance():
    check_plugin("swin_to_mm", model=segmentor(), source=OFFICIAL)
