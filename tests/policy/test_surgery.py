"""Each surgery plugin gives a model the outputs that the original had."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

import ckptreg
from support.reversing import reverse_weights

SPLIT = {"type": "split", "pattern": r"^(\d+)\.in_proj_", "into": [rf"\1.{p}." for p in "qkv"]}
CONCAT = {"type": "concat", "parts": [rf"^(\d+)\.{p}\." for p in "qkv"], "into": r"\1.in_proj_"}


class Attention(nn.Module):
    def __init__(self, kv=8):
        super().__init__()
        self.q, self.k, self.v, self.out_proj = (nn.Linear(8, size) for size in (8, kv, kv, 8))

    def forward(self, x):
        return self.out_proj((self.q(x) @ self.k(x).T / 8**0.5).softmax(-1) @ self.v(x))


def load(model, source, *plugins):
    state = source.state_dict() if isinstance(source, nn.Module) else source
    report = ckptreg.load_weights(model, state, plugins=plugins)
    assert (report.coverage, report.unexpected) == (1, [])
    return report


def test_split_and_concat_keep_attentions_output():
    def fused():
        return nn.ModuleList(nn.MultiheadAttention(8, 1) for _ in range(2))

    first, separate, second = fused(), nn.ModuleList([Attention(), Attention()]), fused()
    nn.init.normal_(first[1].in_proj_bias)
    assert load(separate, first, SPLIT)["1.k.bias"].source == "1.in_proj_bias"
    assert "joined from 3 tensors (concat)" in str(load(second, separate, CONCAT))
    x = torch.randn(5, 8)
    for original, cut, joined in zip(first, separate, second, strict=True):
        assert_close(cut(x), original(x, x, x)[0])
        assert_close(joined(x, x, x)[0], original(x, x, x)[0])


@pytest.mark.parametrize("groups", [1, 2])
def test_split_takes_unequal_sizes_from_the_model(groups):
    fused, model, x = nn.Linear(8, 16), nn.ModuleList([Attention(kv=4)]), torch.randn(5, 8)
    source = {f"0.in_proj_{key}": value for key, value in fused.state_dict().items()}
    ckptreg.load_weights(model, source, plugins=[SPLIT | {"groups": groups}])
    parts = fused(x).view(5, groups, -1).split([8 // groups, 4 // groups, 4 // groups], -1)
    for layer, part in zip([model[0].q, model[0].k, model[0].v], parts, strict=True):
        assert_close(layer(x), part.flatten(1))
    back = reverse_weights(model.state_dict(), [SPLIT | {"groups": groups}])
    assert torch.equal(back["0.in_proj_weight"], fused.weight)


def test_permute_transposes_matrices_and_passes_over_biases():
    source, model = {"weight": torch.randn(4, 4), "bias": torch.randn(4)}, nn.Linear(4, 4)
    load(model, source, {"type": "permute", "patterns": [""]})
    x = torch.randn(3, 4)
    assert_close(model(x), x @ source["weight"] + source["bias"])


def test_a_permute_that_misses_its_square_matrix_says_so():
    with pytest.warns(ckptreg.CheckpointWarning, match="'kernel' matches no key"):
        load(nn.Linear(4, 4), nn.Linear(4, 4), {"type": "permute", "patterns": ["kernel"]})


def test_permute_reorders_rows_for_the_other_rotary_convention():
    original, model, x = nn.Linear(4, 12), nn.Linear(4, 12), torch.randn(4)
    plugin = {"type": "permute", "patterns": [""], "view": [2, -1, 2], "axes": [0, 2, 1]}
    load(model, original, plugin)
    heads = original(x).view(2, 6)
    assert_close(model(x).view(2, 6), torch.cat([heads[:, ::2], heads[:, 1::2]], 1))
    assert torch.equal(reverse_weights(model.state_dict(), [plugin])["weight"], original.weight)


@pytest.mark.parametrize(
    ("old", "new", "extra", "options"),
    [
        ((3, 3), (5, 5), 0, {}),
        ((4, 4), (7, 7), 1, {}),
        ((6, 6), (3, 3), 2, {}),
        ((3, 3), (6, 2), 1, {"grids": [[3, 3], [6, 2]]}),
        ((16,), (64,), 0, {"dims": 1}),
    ],
)
def test_resized_positions_are_what_a_model_would_interpolate(old, new, extra, options):
    grid, tokens = torch.randn(1, 6, *old), torch.randn(extra, 6)
    mode = "bicubic" if old[1:] else "linear"
    wanted = torch.cat([tokens, functional.interpolate(grid, new, mode=mode)[0].flatten(1).T])
    model = nn.Embedding(len(wanted), 6)
    source = {"weight": torch.cat([tokens, grid[0].flatten(1).T])}
    load(model, source, {"type": "resize_positions", "patterns": ["weight"], **options})
    assert_close(model(torch.arange(len(wanted))), wanted)


@pytest.mark.parametrize("channels", [1, 3])
def test_a_table_with_four_axes_is_resized(channels):
    grid = torch.randn(1, 6, 3, 3)
    wanted = functional.interpolate(grid, (4, 5), mode="bicubic").movedim(1, channels)
    model = nn.ParameterDict({"pos": torch.zeros_like(wanted)})
    load(model, {"pos": grid.movedim(1, channels)}, {"type": "resize_positions", "patterns": "pos"})
    assert_close(model["pos"].data, wanted)


@pytest.mark.parametrize(("rows", "kept"), [([4, 0, 2], [4, 0, 2]), (None, [0, 1, 2])])
def test_selected_rows_keep_their_classes_scores(rows, kept):
    original, model, x = nn.Linear(4, 6), nn.Linear(4, 3), torch.randn(2, 4)
    load(model, original, {"type": "select_rows", "patterns": [""], "rows": rows})
    assert_close(model(x), original(x)[:, kept])


@pytest.mark.parametrize("channels", [1, 2, 4, 6])
def test_adapted_channels_give_a_grey_images_output(channels):
    original, model, grey = nn.Conv2d(3, 5, 3), nn.Conv2d(channels, 5, 3), torch.randn(1, 1, 6, 6)
    load(model, original, {"type": "adapt_channels", "patterns": ["weight"]})
    assert_close(model(grey.expand(1, channels, 6, 6)), original(grey.expand(1, 3, 6, 6)))


@pytest.mark.parametrize("mode", ["average", "center"])
def test_an_inflated_kernel_sees_the_mean_or_the_middle_frame(mode):
    original, model, video = nn.Conv2d(3, 5, 3), nn.Conv3d(3, 5, 3), torch.randn(1, 3, 3, 6, 6)
    load(model, original, {"type": "inflate", "mode": mode})
    frame = video.mean(2) if mode == "average" else video[:, :, 1]
    assert_close(model(video)[:, :, 0], original(frame))


@pytest.mark.parametrize(
    ("source", "plugin", "message"),
    [
        ({"0.q.weight": (8, 8), "0.v.weight": (8, 8)}, CONCAT, "one tensor for each part"),
        ({"0.q.w": (8, 8), "0.k.w": (8, 7), "0.v.w": (8, 8)}, CONCAT, "cannot join"),
        ({"0.in_proj_weight": (20, 8)}, SPLIT, r"cannot cut .* \[8, 8, 8\]"),
        ({"1.in_proj_weight": (12, 8)}, SPLIT, "sizes of the parts"),
        ({"0.q.weight": (32, 8)}, {"type": "resize_positions", "patterns": "q"}, "dims=1"),
        ({"0.q.weight": (9, 7)}, {"type": "resize_positions", "patterns": "q"}, "in the model"),
        ({"0.q.bias": (9,)}, {"type": "select_rows", "patterns": "q", "rows": [9]}, "has 9 rows"),
        ({"0.q.bias": (8,)}, {"type": "permute", "patterns": "q", "view": [3, -1]}, "be seen as"),
    ],
)
def test_surgery_that_cannot_be_right_is_refused(source, plugin, message):
    state = {key: torch.ones(shape) for key, shape in source.items()}
    with pytest.raises(ckptreg.MismatchError, match=message):
        ckptreg.load_weights(nn.ModuleList([Attention()]), state, plugins=[plugin])


def rename(rules):
    return {"type": "rename", "rules": rules}


@pytest.mark.parametrize(
    "plugins",
    [
        [rename({"^": "backbone."})],
        [rename({r"^net\.": ""})],
        [rename({"^net.": "a.", r"^a\.(?P<n>\d+)\.(in|out)_": r"b.\2.\g<n>."})],
        [rename({r"\.weight$": ".gamma", "proj": "dense"}), {"type": "keep_last", "n": 1}],
        [rename({r"^net\.": ""}), SPLIT, CONCAT, {"type": "permute", "patterns": "out_proj"}],
    ],
)
def test_a_policy_is_undone(plugins):
    model = nn.ModuleDict({"net": nn.ModuleList(nn.MultiheadAttention(8, 1) for _ in range(2))})
    original = model.state_dict()
    back = reverse_weights(ckptreg.read_weights(original, plugins=plugins)[0], plugins)
    assert_close(back, dict(original), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("plugin", "message"),
    [
        ("drop_mismatched", "loses information"),
        ("inflate", "loses information"),
        ({"type": "select_rows", "patterns": "head"}, "loses information"),
        (rename({r"^layer\d\.": "0."}), "does not keep in a group"),
        (rename({r"^(a|b)\.": ""}), "leaves out one of its groups"),
        (rename({r"module\.": ""}), "does not say from where"),
        (rename({"^a": "0", "^b": "0"}), "turns each of"),
        (rename({"^": "backbone."}), "turn no name into that"),
        (CONCAT, "sizes of the parts"),
    ],
)
def test_a_rule_that_loses_information_is_not_reversed(plugin, message):
    with pytest.raises(ckptreg.CheckpointError, match=message):
        reverse_weights({"0.in_proj_weight": torch.ones(12, 8)}, [plugin])
