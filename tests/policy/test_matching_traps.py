"""Schemes that are built to mislead: equal shapes, and names that mean other things elsewhere.

Each entry is a layer's job and its name. The tables are model-labelled.
"""

import itertools

import pytest
import torch

import ckptreg
from ckptreg import tools

GATED_UNITS = [
    "v:self_attn.v_proj gate:mlp.gate_proj up:mlp.up_proj down:mlp.down_proj",
    "v:attention.wv gate:ffn.w2 up:ffn.w1 down:ffn.c_proj",
    "v:attn.v gate:mlp.c_fc_0 up:mlp.c_fc_1 down:mlp.c_proj",
    "v:mix.g gate:glu.act_lin up:glu.value down:glu.out",
]
NUMBERED_IN_TURN = [GATED_UNITS[0], "v:attn.v gate:mlp.w1 up:mlp.w2 down:mlp.w3"]
PLAIN_UNITS = [
    "up:fc1 down:fc2",
    "up:mlp.c_fc down:mlp.c_proj",
    "up:intermediate.dense down:output.dense",
    "up:ffn down:ffn_output",
    "up:mlp.0 down:mlp.2",
]
FOUR_NORMS = [
    """pre1:input_layernorm post1:post_attention_layernorm pre2:pre_feedforward_layernorm
    post2:post_feedforward_layernorm""",
    "pre1:pre_attention_norm post1:post_attention_norm pre2:pre_ffw_norm post2:post_ffw_norm",
    """pre1:input_layernorm post1:post_self_attn_layernorm pre2:post_attention_layernorm
    post2:post_mlp_layernorm""",
    """pre1:input_layernorm post1:third_layernorm pre2:post_attention_layernorm
    post2:fourth_layernorm""",
    "pre1:sa_norm post1:sa_scale pre2:mlp_norm post2:mlp_scale",
    "pre1:norm1 post1:norm2 pre2:norm3 post2:norm4",
    "pre1:norm1 post1:post_norm1 pre2:norm2 post2:post_norm2",
]
THREE_NORMS = [
    "pre1:ln_1 cross:ln_cross_attn pre2:ln_2",
    "pre1:layer_norm_1 cross:layer_norm_2 pre2:feed_forward.layer_norm",
    "pre1:norm1 cross:norm2 pre2:norm3",
]


def stack(scheme, path, hidden=20, seed=0):
    """Two blocks, in which a job has the same values under any name."""
    shapes = {"gate": (hidden, 8), "up": (hidden, 8), "down": (8, hidden)}
    shapes |= {"q": (8, 8), "v": (8, 8), "out": (8, 8)}
    names = dict(entry.split(":") for entry in f"q:attn.q out:attn.o {scheme}".split())
    generator = torch.Generator().manual_seed(seed)
    return {
        f"{path}.{block}.{names[job]}.weight": torch.randn(shapes.get(job, 8), generator=generator)
        for block in range(2)
        for job in sorted(names)
    }


def assert_never_wrong(source, target):
    found = tools.match(source, target)
    result = ckptreg.read_weights(source, plugins=found.plugins, target=target)[0]
    assert [key for key in target if key in result and not result[key].equal(target[key])] == []
    return found


@pytest.mark.parametrize("hidden", [20, 8])
@pytest.mark.parametrize(
    "schemes",
    [GATED_UNITS, NUMBERED_IN_TURN, PLAIN_UNITS, FOUR_NORMS, THREE_NORMS],
    ids=["gated units", "numbered in turn", "plain units", "four norms", "three norms"],
)
def test_no_layer_is_taken_for_another(schemes, hidden):
    for old, new in itertools.permutations(schemes, 2):
        found = assert_never_wrong(stack(old, "blocks", hidden), stack(new, "layers", hidden))
        assert "layers.1.attn.q.weight" in found.matched


@pytest.mark.parametrize(("old", "new"), [FOUR_NORMS[:2], PLAIN_UNITS[:2], PLAIN_UNITS[2:4]])
def test_names_that_are_clear_are_matched_though_all_shapes_are_equal(old, new):
    assert not assert_never_wrong(stack(old, "blocks", 8), stack(new, "layers", 8)).unresolved


def test_plain_blocks_may_be_the_encoder_on_one_side_and_the_decoder_on_the_other():
    def both(scheme, encoder, decoder):
        return stack(scheme, encoder) | stack(scheme, decoder, seed=1)

    source = both(PLAIN_UNITS[0], "blocks", "decoder_blocks")
    for decoder in ("layers", "decoder.layers"):
        target = both(PLAIN_UNITS[1], "encoder.layers", decoder)
        assert not assert_never_wrong(source, target).unresolved


def test_the_only_norm_is_not_taken_for_the_first_of_two():
    first, last = torch.randn(2, 8)
    one = stack(PLAIN_UNITS[0], "blocks") | {"norm.weight": last}
    two = stack(PLAIN_UNITS[1], "layers") | {"ln0.weight": first, "ln_out.weight": last}
    assert assert_never_wrong(one, two).unresolved["ln0.weight"] == ("norm.weight",)
    assert_never_wrong(two, one)
