import pytest
import torch

import ckptreg
from support.reference import DATA, tensors
from support.runs import assert_same

OFFICIAL = DATA / "swin_mm" / "official.pth"
TABLE = "backbone.stages.0.blocks.0.attn.w_msa.relative_position_bias_table"


def official():
    return tensors("swin_mm", "official.pth")["model"]


def converted(source=OFFICIAL, plugins=("swin_to_mm",), **options):
    return ckptreg.read_weights(source, plugins=plugins, **options)[0]


def test_names_with_no_model():
    weights, report = ckptreg.read_weights(OFFICIAL, plugins=["swin_to_mm"])
    for new, old in {
        "patch_embed.projection.weight": "patch_embed.proj.weight",
        "stages.1.blocks.1.attn.w_msa.proj.bias": "layers.1.blocks.1.attn.proj.bias",
        "stages.0.blocks.0.ffn.layers.0.0.weight": "layers.0.blocks.0.mlp.fc1.weight",
        "stages.0.blocks.0.ffn.layers.1.weight": "layers.0.blocks.0.mlp.fc2.weight",
        "stages.0.blocks.0.norm1.weight": "layers.0.blocks.0.norm1.weight",
        "norm1.weight": "norm.weight",
    }.items():
        assert_same(weights[f"backbone.{new}"], official()[old])
    dropped = {entry.key for entry in report.entries if entry.action == "dropped"}
    assert dropped == {key for key in official() if "head" in key or "attn_mask" in key}
    assert len(weights) + len(dropped) == len(official())


def test_merged_patches_go_from_blocks_of_channels_to_channel_by_channel():
    source = {**official(), "layers.0.downsample.norm.bias": torch.arange(8)}
    bias = converted(source)["backbone.stages.0.downsample.norm.bias"]
    assert bias.tolist() == [0, 4, 2, 6, 1, 5, 3, 7]


def test_converted_weights_pass_unchanged():
    assert_same(converted(converted()), converted())


@pytest.mark.parametrize("purpose", ["resume", "eval"])
def test_a_runs_own_files_are_untouched(purpose):
    assert_same(converted(purpose=purpose), official())


def test_an_official_model_gets_official_weights():
    assert_same(converted(target=official()), official())


@pytest.mark.parametrize("plugins", [["swin", "swin_to_mm"], ["swin_to_mm", "swin"]])
def test_it_composes_with_resizing_in_either_order(plugins):
    name = "layers.0.blocks.0.attn.relative_position_bias_table"
    expected = converted(plugins=["swin"], target={**official(), name: torch.zeros(25, 2)})[name]
    weights = converted(plugins=plugins, target={**converted(), TABLE: torch.zeros(25, 2)})
    assert expected.shape == (25, 2)
    assert_same(weights[TABLE], expected)


def test_a_nested_backbone_is_found_and_its_neighbours_stay():
    source = {f"module.encoder.{key}": value for key, value in official().items()}
    source["module.decode_head.norm.bias"] = torch.ones(3)
    assert_same(converted(source), {**converted(), "decode_head.norm.bias": torch.ones(3)})


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ("layers.0.blocks.0.attn.logit_scale", "Swin V2"),
        ("layers.1.downsample.reduction.weight", "timm"),
        ("teacher.layers.0.blocks.0.attn.qkv.weight", "under both"),
    ],
)
def test_what_would_convert_wrong_is_refused(extra, message):
    with pytest.raises(ckptreg.MismatchError, match=message):
        converted({**official(), extra: torch.ones(1)})


def test_the_prefix():
    assert "norm1.bias" in converted(plugins=[{"type": "swin_to_mm", "prefix": ""}])
    with pytest.raises(ckptreg.ConfigError, match="end with a dot"):
        converted(plugins=[{"type": "swin_to_mm", "prefix": "backbone"}])
