"""Weights go where they belong, or nowhere."""

import collections
import json
import re

import pytest
import torch
from torch import nn

import ckptreg
from support.runs import assert_same, network, snapshot


def holding(**children):
    return nn.Sequential(collections.OrderedDict(children))


def refused(model, source, message, **options):
    before = snapshot({"model": model})
    with pytest.raises(ckptreg.MismatchError, match=message) as caught:
        ckptreg.load_weights(model, source, **options)
    assert_same(snapshot({"model": model}), before)
    return str(caught.value)


@pytest.mark.parametrize("strict", [True, False])
def test_a_load_of_nothing_raises_and_names_the_rule_that_would_fix_it(strict):
    model, source = holding(backbone=network()), network().state_dict()
    message = refused(model, source, "none of the 9 tensors", strict=strict)
    assert 'All 9 would match with: {"type": "rename", "rules": {"^": "backbone."}}' in message
    plugins = [{"type": "rename", "rules": {"^": "backbone."}}]
    assert ckptreg.load_weights(model, source, plugins=plugins).coverage == 1
    refused(network(), model.state_dict(), r'\^backbone\\\\.": ""')


def advice(message):
    """The plugins that a message offers."""
    found = json.loads(re.search(r'\[?\{"type".*[\]}]', message)[0])
    return found if isinstance(found, list) else [found]


def attention(name, width=8):
    return holding(norm=nn.LayerNorm(width), **{name: nn.Linear(width, width)})


@pytest.mark.parametrize("strict", [True, False])
def test_a_warm_start_that_leaves_much_random_beside_unused_tensors_raises(strict, tmp_path):
    model, source = attention("q_proj"), attention("query").state_dict()
    message = refused(model, source, "81.8% of the model random", strict=strict)
    assert ckptreg.load_weights(model, source, plugins=advice(message)).coverage == 1
    torch.save(source, tmp_path / "x.pth")
    ckpt = ckptreg.Checkpointer(tmp_path / "run", {"model": model})
    with pytest.raises(ckptreg.MismatchError, match="random"):
        ckpt.resume(init_from=tmp_path / "x.pth", strict=strict)
    with pytest.raises(ckptreg.MismatchError, match="Less than 50%"):
        ckpt.resume(init_from=tmp_path / "x.pth", min_coverage=0.5)
    assert ckpt.resume(init_from=tmp_path / "x.pth", min_coverage=0.1).report.filled == 16


@pytest.mark.parametrize(("size", "goes_ahead"), [(4, True), (5, False)])
def test_the_bar_is_a_quarter_of_the_model(size, goes_ahead):
    model = nn.ParameterDict({"a": torch.zeros(12), "b": torch.zeros(size), "c": torch.zeros(0)})
    source = {"a": torch.ones(12), "old": torch.ones(size), "older": torch.ones(size)}
    if goes_ahead:
        assert ckptreg.load_weights(model, source).missing_parameters == ["b", "c"]
    else:
        refused(model, source, "29.4% of the model random")


def test_a_warm_start_must_fill_a_parameter():
    source = {key: value for key, value in network().state_dict().items() if "running" in key}
    refused(network(), source, "none of the parameters")
    assert ckptreg.load_weights(network(), source, min_coverage=0).filled == 8


def test_any_other_partial_warm_start_logs_one_line(caplog):
    model, source = attention("q_proj"), attention("query").state_dict()
    for other, plugins in [
        (source, [{"type": "drop", "patterns": ["query"]}]),
        (attention("query", 8).state_dict() | {"query.weight": torch.ones(3)}, []),
        (source | nn.ModuleDict({"q_proj": nn.Linear(8, 3)}).state_dict(), ["drop_mismatched"]),
    ]:
        caplog.clear()
        ckptreg.load_weights(model, other, plugins=plugins)
        (line,) = [r.message for r in caplog.records if r.levelname == "WARNING"]
        assert "random values: 'q_proj.weight', 'q_proj.bias'" in line
        assert "\n" not in line
    caplog.clear()
    ckptreg.load_weights(model, model.state_dict() | {"spare": torch.ones(1)})
    assert not [record for record in caplog.records if record.levelname == "WARNING"]


@pytest.mark.parametrize("purpose", ["init", "eval"])
@pytest.mark.parametrize("prefix", ["backbone", "token", "secret_key"])
def test_a_suggested_rename_spares_the_keys_that_match(purpose, prefix):
    model = holding(net=network(), head=nn.Linear(1, 1), neck=nn.Linear(3, 3))
    source = holding(**{prefix: network()}, head=nn.Linear(1, 1), fpn=nn.Linear(3, 3)).state_dict()
    bare = {key.removeprefix(f"{prefix}."): value for key, value in source.items()}
    for weights in (source, bare):
        plugins = advice(refused(model, weights, "11 more would match", purpose=purpose))
        assert ckptreg.load_weights(model, weights, purpose=purpose, plugins=plugins).coverage == 1


def test_a_rename_that_uncovers_another_head_comes_with_the_plugin_for_that():
    model, source = holding(backbone=network(2)), network(5).state_dict()
    plugins = advice(refused(model, source, "7 more would match"))
    assert ckptreg.load_weights(model, source, plugins=plugins)["backbone.2.bias"].action == "kept"


@pytest.mark.parametrize(
    "source",
    [
        {"stem.weight": torch.ones(9), "stem.bias": torch.ones(9)},
        {"adapter.weight": torch.ones(5, 4)},
        {"stem.weight": torch.ones(4), "stem.bias": torch.ones(4)},
    ],
    ids=["other shapes", "one tensor", "two places"],
)
def test_no_rename_is_suggested_that_would_fail_or_is_a_guess(source):
    model = holding(words=nn.Embedding(5, 4), first=nn.LayerNorm(4), second=nn.LayerNorm(4))
    assert "rename" not in refused(model, source, "none of the")


def test_a_warm_start_reports_what_eval_refuses():
    model, source = network(), network().state_dict()
    source["aux.weight"] = source.pop("2.weight")
    refused(model, source, r"missing: '2.weight'\n.*unexpected: 'aux.weight'", purpose="eval")
    refused(model, source, "Less than 90%", min_coverage=0.9)
    for options in ({}, {"purpose": "eval", "strict": False}):
        report = ckptreg.load_weights(model, source, **options)
        assert (report.missing, report.unexpected) == (["2.weight"], ["aux.weight"])
        assert report.coverage == 35 / 43


def test_another_shape_raises_until_a_plugin_or_the_caller_accounts_for_it():
    model, source = network(2), network(5).state_dict()
    head = model[2].weight.clone()
    refused(model, source, r"'2.weight' is \(5, 4\) in the file, but \(2, 4\)")
    refused(model, source, "2.weight", plugins=["drop_mismatched"], purpose="eval")
    assert ckptreg.load_weights(model, source, strict=False).missing == ["2.weight", "2.bias"]
    entry = ckptreg.load_weights(model, source, plugins=["drop_mismatched"])["2.weight"]
    assert (entry.action, entry.plugin, entry.reason) == (
        "kept",
        "drop_mismatched",
        "(5, 4) does not fit (2, 4)",
    )
    assert torch.equal(model[2].weight, head)
    assert torch.equal(model[0].weight, source["0.weight"])


@pytest.mark.parametrize(
    "bad",
    [
        torch.ones(2, dtype=torch.cfloat),
        torch.ones(2).to_sparse(),
        torch.ones(2, device="meta"),
        "text",
    ],
)
def test_a_value_that_copying_would_mangle_or_choke_on_is_refused_beforehand(bad):
    source = {**network().state_dict(), "2.bias": bad}
    plugins = advice(refused(network(), source, "'2.bias' is "))
    assert ckptreg.load_weights(network(), source, plugins=plugins)["2.bias"].action == "kept"


@pytest.mark.filterwarnings("ignore:Lazy")
def test_a_lazy_module_takes_its_shape_from_the_file():
    model, source = nn.LazyLinear(2), nn.Linear(5, 2)
    ckptreg.load_weights(model, source.state_dict(), plugins=["drop_mismatched"])
    assert torch.equal(model.weight, source.weight)


def test_a_dry_run_reports_and_changes_nothing():
    model, source = network(), network().state_dict()
    before = snapshot({"model": model})
    report = ckptreg.load_weights(model, source, dry_run=True)
    assert_same(snapshot({"model": model}), before)
    assert report == ckptreg.load_weights(model, source)


def tied():
    model = holding(a=nn.Linear(2, 2, bias=False), b=nn.Linear(2, 2, bias=False))
    model.b.weight = model.a.weight
    return model


def test_a_tensor_is_filled_if_any_of_its_names_is():
    model = tied()
    report = ckptreg.load_weights(model, {"b.weight": torch.ones(2, 2)}, purpose="eval")
    assert (report.coverage, report["a.weight"].action, model.a.weight.sum()) == (1, "tied", 4)
    untied = {"a.weight": torch.ones(2, 2), "b.weight": torch.zeros(2, 2)}
    for options in ({"purpose": "eval"}, {}, {"strict": False}, {"dry_run": True}):
        plugins = advice(refused(model, untied, "one tensor in the model", **options))
        assert ckptreg.load_weights(model, untied, plugins=plugins, **options).coverage == 1


@pytest.mark.parametrize("ours", [False, True])
@pytest.mark.parametrize("wrapped", ["source", "target"])
def test_a_wrapped_child_is_seen_through_and_a_real_module_child_is_not(ours, wrapped, tmp_path):
    def build(wrap):
        encoder = nn.DataParallel(network()).cpu() if wrap else network()
        model = holding(
            encoder=encoder, real=holding(module=nn.Linear(1, 1)), module=nn.Linear(2, 2)
        )
        return nn.DataParallel(model).cpu() if wrap else model

    source, target = build(wrapped == "source"), build(wrapped == "target")
    torch.save(source.state_dict(), tmp_path / "step_0.pth")
    if ours:
        with ckptreg.Checkpointer(tmp_path / "run", {"model": source}) as ckpt:
            keys = ckptreg.read(ckpt.save(0).path)["model"]
        assert {"encoder.0.weight", "real.module.weight", "module.weight"} <= keys.keys()
    ckptreg.load_weights(target, tmp_path / ("run" if ours else "") / "step_0.pth", purpose="eval")
    assert_same(list(target.state_dict().values()), list(source.state_dict().values()))


def test_a_real_module_child_survives_a_change_of_prefix():
    source = holding(part=holding(module=nn.Linear(1, 1)))
    target = holding(backbone=holding(part=holding(module=nn.Linear(1, 1))))
    plugins = [{"type": "rename", "rules": {"^": "backbone."}}]
    assert ckptreg.load_weights(target, source.state_dict(), plugins=plugins).coverage == 1


@pytest.mark.slow
def test_a_compiled_model_saves_and_loads_with_bare_keys(tmp_path):
    source, target = (torch.compile(holding(a=torch.compile(network()))) for _ in range(2))
    with ckptreg.Checkpointer(tmp_path, {"model": source}) as ckpt:
        path = ckpt.save(0).path
    assert "a.0.weight" in ckptreg.read(path)["model"]
    ckptreg.load_weights(target, path, purpose="eval")
    assert_same(target.state_dict(), source.state_dict())


class Versioned(nn.Module):
    """Version 1 stored half of the weight, under the name `old`."""

    _version = 2

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(1))

    def _load_from_state_dict(self, state, prefix, metadata, *args):
        if metadata.get("version", 1) < 2:
            state[prefix + "weight"] = state.pop(prefix + "old", state.get(prefix + "weight")).mul_(
                2
            )
        super()._load_from_state_dict(state, prefix, metadata, *args)


@pytest.mark.parametrize("plugins", [[], ["vificlip"], ["softgroup"]])
def test_module_versions_follow_their_keys(plugins, tmp_path):
    source = holding(a=nn.DataParallel(Versioned()).cpu())
    source.a.module.weight.data.fill_(3)
    with ckptreg.Checkpointer(tmp_path, {"model": source}, plugins=plugins) as ckpt:
        path = ckpt.save(1).path
        ckpt.resume()
    torch.save(source.state_dict(), tmp_path / "raw.pth")
    for file in (path, tmp_path / "raw.pth"):
        target = holding(b=holding(c=Versioned()))
        ckptreg.load_weights(target, file, plugins=[{"type": "rename", "rules": {"^a": "b.c"}}])
        assert source.a.module.weight == target.b.c.weight == 3


def test_a_modules_own_upgrade_runs_once_and_counts():
    model = holding(a=Versioned())
    for dry_run, expected in [(True, 0), (False, 6)]:
        old = {"a.old": torch.tensor([3.0])}
        report = ckptreg.load_weights(model, old, purpose="eval", dry_run=dry_run)
        assert (model.a.weight, report["a.weight"].action, report.coverage) == (
            expected,
            "upgraded",
            1,
        )


def test_a_module_with_loading_code_is_rolled_back():
    model = holding(first=nn.Linear(1, 1), a=Versioned())
    weights = {"first.weight": torch.ones(1, 1), "first.bias": torch.ones(1)}
    refused(model, {**weights, "a.old": torch.ones(1), "x": torch.ones(1)}, "'x'", purpose="eval")
    refused(model, {**weights, "a.old": "not a tensor"}, "refused")


def test_batch_norm_from_before_it_counted_batches():
    source = {k: v for k, v in network().state_dict().items() if "num_batches" not in k}
    assert not ckptreg.load_weights(network(), source, purpose="eval").missing


class WithExtra(nn.Linear):
    extra = {}

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, state):
        self.extra = state


def test_extra_state_passes_through(tmp_path):
    source, resumed, warmed = (WithExtra(1, 1) for _ in range(3))
    source.extra = {"count": 3, "pair": (1, torch.ones(2))}
    with ckptreg.Checkpointer(tmp_path, {"model": source}) as ckpt:
        path = ckpt.save(0).path
    ckptreg.Checkpointer(tmp_path, {"model": resumed}, plugins=["drop_mismatched"]).resume()
    assert ckptreg.load_weights(warmed, path, plugins=["drop_mismatched"]).coverage == 1
    assert_same([resumed.extra, warmed.extra], [source.extra] * 2)


def test_a_warm_start_reads_only_the_weights_that_it_needs(tmp_path):
    """Damage shows what was read: every byte that is read is verified."""
    marked = torch.full((5, 4), 1234.5)
    weights = {**network(5).state_dict(), "2.weight": marked, "unexpected": marked + 1}
    ckptreg.write({"model": weights, "optimizer": {"state": {0: marked + 2}}}, tmp_path / "x.pth")
    data = (tmp_path / "x.pth").read_bytes()
    for offset in range(3):
        data = data.replace((marked + offset).numpy().tobytes(), bytes(80))
    (tmp_path / "x.pth").write_bytes(data)
    ckptreg.load_weights(network(2), tmp_path / "x.pth", plugins=["drop_mismatched"])
    with pytest.raises(ckptreg.CorruptCheckpointError, match="checksum"):
        ckptreg.load_weights(network(5), tmp_path / "x.pth")


def test_text_from_a_file_stays_text():
    source = {**network().state_dict(), "\x1b[2J\n": torch.ones(1)}
    for text in (
        str(ckptreg.load_weights(network(), source)),
        refused(network(), source, "unexpected", purpose="eval"),
    ):
        assert "\x1b" not in text
        assert r"\x1b[2J\n" in text


@pytest.mark.parametrize("leaf", ["weight", "module.weight"])
def test_a_key_is_no_deeper_than_the_readers_limit(leaf):
    model = nn.Linear(1, 1)
    report = ckptreg.load_weights(model, {**model.state_dict(), "a." * 199 + leaf: torch.ones(1)})
    assert len(report.unexpected) == 1
    with pytest.raises(ckptreg.CorruptCheckpointError, match="more than 200 dots"):
        ckptreg.load_weights(model, {**model.state_dict(), "a." * 2000 + leaf: torch.ones(1)})
