"""A proposed mapping may leave tensors out, but is never wrong."""

import itertools
import random

import pytest
import torch
from torch import nn

import ckptreg
from ckptreg import tools
from ckptreg._cli import main
from support.reversing import reverse_weights
from support.schemes import SCHEMES, weights


def remapped(source, target):
    """The proposal, and what it puts under the target's keys, which must be the right values."""
    found = tools.match(source, target)
    result = ckptreg.read_weights(source, plugins=found.plugins, target=target)[0]
    filled = {key: result[key] for key in target if key in result}
    assert filled.keys() == found.matched.keys()
    assert [key for key in filled if not torch.equal(filled[key], target[key])] == []
    return found, result


def count_rules(found):
    return sum(len(plugin.get("rules", [plugin])) for plugin in found.plugins)


def check_pairs(pairs):
    matched = total = 0
    for old, new in pairs:
        source, target = weights(old), weights(new)
        found, result = remapped(source, target)
        matched, total = matched + len(found.matched), total + len(target)
        if not found.unresolved:
            assert count_rules(found) <= 16
            back = reverse_weights(result, found.plugins)
            assert back.keys() == source.keys()
            assert all(torch.equal(back[key], source[key]) for key in source)
    return matched, total


def test_each_scheme_maps_to_its_neighbour_and_back():
    matched, total = check_pairs(itertools.pairwise(SCHEMES))
    assert matched >= 0.9 * total  # These few pairs include an encoder and a decoder, kept apart.


@pytest.mark.slow
def test_every_scheme_maps_to_every_other():
    matched, total = check_pairs(itertools.permutations(SCHEMES, 2))
    print(f"{matched} of {total}")
    assert matched >= 0.95 * total


@pytest.mark.parametrize("seed", range(40))
def test_layers_that_either_side_lacks_cause_no_wrong_match(seed):
    chance = random.Random(seed)

    def thinned(scheme):
        state = weights(scheme, depth=2)
        gone = chance.sample([key for key in state if "bias" in key], 1)[0].removesuffix("bias")
        return {key: value for key, value in state.items() if not key.startswith(gone)}

    remapped(*map(thinned, chance.sample(sorted(SCHEMES), 2)))


def test_blocks_that_are_numbered_from_one_need_a_rule_each_and_not_one_for_each_layer():
    found, _ = remapped(weights("bert", depth=12, first=1), weights("timm", depth=12))
    assert not found.unresolved
    assert count_rules(found) <= 12 + 10


def test_blocks_are_renumbered_under_the_same_names():
    assert not remapped(weights("timm", first=1), weights("timm"))[0].unresolved
    assert not remapped(weights("timm"), weights("timm", first=1))[0].unresolved


@pytest.mark.parametrize("depth", [1, 3])
def test_a_number_in_a_models_name_is_no_blocks_number(depth):
    target = {f"dinov2.{key}": value for key, value in weights("hub vit", depth).items()}
    assert not remapped(weights("timm", depth), target)[0].unresolved


def test_a_shallower_model_takes_the_blocks_with_its_numbers():
    found, _ = remapped(weights("bert", depth=4), weights("timm", depth=2))
    assert not found.unresolved
    assert len(found.unused) == 2 * 16


def linear(**shapes):
    return {f"{name}.weight": torch.randn(shape) for name, shape in shapes.items()}


def test_layers_that_cannot_be_told_apart_are_both_shown():
    found = tools.match(
        linear(stem=(8, 3), left=(8, 8), right=(8, 8)),
        linear(embed=(8, 3), alpha=(8, 8), omega=(8, 8)),
    )
    both = ("left.weight", "right.weight")
    assert found.unresolved == {"alpha.weight": both, "omega.weight": both}
    assert found.matched == {"embed.weight": ("stem.weight",)}


def test_neither_of_two_copies_of_a_model_is_chosen():
    source = {f"{copy}.{k}": v for copy in ("online", "ema") for k, v in weights("timm").items()}
    found = tools.match(source, weights("timm"))
    assert (found.plugins, found.matched) == ([], {})
    assert {*found.unresolved["pos_embed.weight"]} == {
        "online.pos_embed.weight",
        "ema.pos_embed.weight",
    }


@pytest.mark.parametrize("scheme", ["bert", "timm"])
@pytest.mark.parametrize(
    ("old", "new", "shape"),
    [
        ("cls.seq_relationship", "classifier", (2, 8)),
        ("classifier", "qa_outputs", (2, 8)),
        ("cls.predictions.transform.dense", "pooler.dense", (8, 8)),
        ("lm_head.dense", "classifier.dense", (8, 8)),
        ("pooler.dense", "pre_classifier", (8, 8)),
        ("mask_token", "cls_token", (1, 1, 8)),
    ],
)
def test_another_tasks_layer_of_the_same_shape_is_only_a_candidate(scheme, old, new, shape):
    source, target = (
        weights("bert") | linear(**{old: shape}),
        weights(scheme) | linear(**{new: shape}),
    )
    assert remapped(source, target)[0].unresolved == {f"{new}.weight": (f"{old}.weight",)}


def test_projections_that_may_be_interleaved_by_head_are_not_cut():
    source = {k.replace("qkv", "query_key_value"): v for k, v in weights("timm").items()}
    found, _ = remapped(source, weights("whisper"))
    assert len(found.unresolved) == 3 * 6
    assert found.unresolved["blocks.0.attn.key.weight"] == ("blocks.0.attn.query_key_value.weight",)


def test_matrices_stay_unresolved_if_no_bias_shows_which_way_round_they_are():
    source, target = (
        {key: value for key, value in weights(scheme).items() if "bias" not in key}
        for scheme in ("gpt2", "timm")
    )
    assert "blocks.0.attn.proj.weight" in remapped(source, target)[0].unresolved


def test_grouped_queries_and_gated_units_are_fused_and_cut():
    separate, fused = {}, {}
    for n in range(2):
        q, k, v, o, w1, w2, w3 = (torch.randn(size, 8) for size in (8, 2, 2, 8, 20, 20, 20))
        old = {"wq": q, "wk": k, "wv": v, "wo": o}
        separate |= {f"layers.{n}.attention.{name}.weight": old[name] for name in old}
        old = {"w1": w1, "w2": w2.T, "w3": w3}
        separate |= {f"layers.{n}.feed_forward.{name}.weight": old[name] for name in old}
        new = {"self_attn.qkv": torch.cat([q, k, v]), "self_attn.o": o, "mlp.down": w2.T}
        new["mlp.gate_up"] = torch.cat([w1, w3])
        fused |= {f"model.layers.{n}.{name}_proj.weight": new[name] for name in new}
    assert not remapped(separate, fused)[0].unresolved
    assert not remapped(fused, separate)[0].unresolved


def test_a_new_head_is_left_out_and_a_tied_one_is_not_called_unresolved():
    model = nn.ModuleDict(
        {
            "wte": nn.Embedding(9, 4),
            "lm_head": nn.Linear(4, 9, False),
            "head": nn.Linear(4, 2, False),
        }
    )
    model["lm_head"].weight = model["wte"].weight
    source = linear(embed_tokens=(9, 4), head=(5, 4))
    found = tools.match(source, nn.DataParallel(model))
    assert list(found.unresolved) == ["head.weight"]
    ckptreg.load_weights(model, source, plugins=found.plugins)
    assert torch.equal(model["lm_head"].weight, source["embed_tokens.weight"])


@pytest.mark.parametrize("prefix", ["", 'it\'s "odd" \\1 (\x1b\n.'])
def test_the_command_prints_a_policy_file(prefix, tmp_path, capsys):
    source = {prefix + key: value for key, value in weights("gpt2").items()}
    source[prefix + "spare"] = torch.ones(3)
    target = weights("bert")
    files = [str(tmp_path / name) for name in ("source.pth", "target.pth")]
    torch.save(source, files[0])
    for extra, status in [({}, 0), ({"new.weight": torch.ones(7)}, 1)]:
        torch.save(target | extra, files[1])
        assert main(["match", *files]) == status
        text = capsys.readouterr().out
        assert ("#   new.weight: none" in text) == bool(extra)
        assert "\x1b" not in text
        (tmp_path / "policy.toml").write_text(text, encoding="utf-8")
        plugins = ckptreg.read_policy(tmp_path / "policy.toml")
        result = ckptreg.read_weights(files[0], plugins=plugins)[0]
        assert all(torch.equal(result[key], target[key]) for key in target)


def test_a_failed_load_points_to_the_command():
    layer = nn.TransformerEncoderLayer(8, 2, 32)
    model = nn.TransformerEncoder(layer, 3, enable_nested_tensor=False)
    with pytest.raises(ckptreg.MismatchError, match="36 more would match .* `ckptreg match "):
        ckptreg.load_weights(model, weights("bert"))
    found = tools.match(weights("bert"), model)
    assert ckptreg.load_weights(model, weights("bert"), plugins=found.plugins).coverage == 1


@pytest.mark.parametrize("seed", range(4))
def test_the_rules_do_exactly_what_the_result_says_however_the_names_collide(seed):
    chance = random.Random(seed)
    segments = [*"012aqkv", "fc1", "fc2", "qkv", "norm", "old", "unused", "w1", "w3", "proj"]
    leaves = ["weight", "weight", "weight", "bias", "gamma", "kernel", "in_proj_weight"]

    def state():
        paths = (chance.choices(segments, k=chance.randint(0, 3)) for _ in range(14))
        shapes = [(), (2,), (6,), (2, 2), (2, 2), (6, 2), (2, 6)]
        keys = [".".join([*path, chance.choice(leaves)]) for path in paths]
        return {key: torch.randn(chance.choice(shapes)) for key in keys}

    for _ in range(25):
        source, target = state(), state()
        target |= {chance.choice(["", "a."]) + key: source[key] for key in list(source)[::2]}
        found = tools.match(source, target)
        result, report = ckptreg.read_weights(source, plugins=found.plugins, target=target)
        origins = {key: report[key].source for key in target if key in result}
        assert origins == {key: sources[0] for key, sources in found.matched.items()}
        assert all(result[key].shape == target[key].shape for key in origins)


def test_advice_survives_lazy_layers_and_tensors_that_only_seem_to_fit():
    model = nn.ModuleDict({"a": nn.Linear(2, 2), "lazy": nn.LazyLinear(2)})
    source = {"a.weight": torch.eye(2).to_sparse(), "spare": torch.ones(9)}
    with pytest.raises(ckptreg.MismatchError, match="sparse"):
        ckptreg.load_weights(model, source)


def test_projections_are_no_candidates_for_an_unrelated_tensor_of_one_element():
    found = tools.match({"attn.q.weight": torch.ones(4, 4)}, {"temperature": torch.ones(1)})
    assert found.unresolved == {"temperature": ()}
