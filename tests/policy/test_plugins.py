"""The plugin contract: order, votes, edits, state, and mistakes caught early."""

import dataclasses

import pytest
import torch

import ckptreg
from ckptreg import Checkpoint, History, hookimpl
from ckptreg._policy.registry import Plugins
from ckptreg._policy.retention import verdict
from support.runs import assert_same, names, network, snapshot, steps, train, training


def plugin(hook, function, **options):
    return type("Inline", (), {hook: hookimpl(**options)(function)})()


def kept(specs, checkpoints):
    plugins, history = Plugins(specs), History(checkpoints)
    return [c.step for c in history if verdict(plugins, c, history).keep]


def best(k, mode="max"):
    return {"type": "keep_best", "metric": "m", "mode": mode, "k": k}


@pytest.mark.parametrize(
    ("specs", "expected"),
    [
        ([], [0, 1, 2, 3, 4, 5, 6]),
        ([{"type": "keep_last", "n": 2}], [5, 6]),
        ([{"type": "keep_last", "n": 99}], [0, 1, 2, 3, 4, 5, 6]),
        ([{"type": "keep_every", "n": 3}], [0, 3, 6]),
        ([{"type": "keep_every", "seconds": 25}], [0, 3, 5]),
        ([best(1)], [1, 5, 6]),
        ([best(2)], [1, 3, 5, 6]),
        ([best(1, "min")], [0, 5, 6]),
        ([best(1), {"type": "keep_every", "n": 4}], [0, 1, 4, 5, 6]),
        (["softgroup"], [1, 2, 4]),
    ],
)
def test_retention(specs, expected):
    scores = [{"m": 1}, {"m": 5}, {}, {"m": 5}, {"m": float("nan")}, {}, {}]
    checkpoints = [Checkpoint(step, scores[step], time=1000 + 10 * step) for step in range(7)]
    assert kept(specs, checkpoints) == kept(specs[::-1], checkpoints) == expected


@dataclasses.dataclass
class Voter:
    """Equal to its like, and unhashable."""

    vote: object

    @hookimpl
    def should_keep(self):
        return self.vote


@pytest.mark.parametrize(
    ("votes", "stays"),
    [([None], True), ([False, None], False), ([False, True], True), ([False, False], False)],
)
def test_a_checkpoint_goes_with_a_vote_against_and_none_for(votes, stays):
    assert bool(kept([Voter(vote) for vote in votes], [Checkpoint(0)])) is stays


def test_hooks_run_in_list_order_with_tryfirst_and_trylast(tmp_path):
    calls = []

    def noting(name, **options):
        return plugin("on_save", lambda self: calls.append(name), **options)

    plugins = [
        noting("last", trylast=True),
        noting("a"),
        noting("b"),
        noting("first", tryfirst=True),
    ]
    ckptreg.Checkpointer(tmp_path, training(), plugins=plugins).save(0)
    assert calls == ["first", "a", "b", "last"]


class Counting:
    def __init__(self):
        self.saves, self.seen = 0, []

    @hookimpl
    def on_save(self, payload, checkpoint, history):
        self.saves += 1
        payload["stamp"] = (checkpoint.step, len(history), "model" in payload)
        payload["optimizer"]["state"][0]["note"] = 1

    @hookimpl
    def after_save(self, checkpoint):
        self.seen.append(names(checkpoint.path.parent))

    @hookimpl
    def on_resume(self, payload, plan):
        plan.next_step += payload["stamp"][0]
        plan.metrics["bias"] = payload["model"]["0.bias"][0].item()
        plan.skip("optimizer", "just because")

    def state_dict(self):
        return {"saves": self.saves}

    def load_state_dict(self, state):
        self.saves = state["saves"]


def test_a_plugin_sees_the_states_own_names_and_keeps_state_of_its_own(tmp_path):
    first, second, state = Counting(), Counting(), train(training())
    before = snapshot(state)
    with ckptreg.Checkpointer(tmp_path, state, plugins=["softgroup", first]) as ckpt:
        for step in (3, 5):
            ckpt.save(step)
    assert_same(snapshot(state), before)
    assert first.seen[1] == ["epoch_3.pth", "epoch_5.pth", "latest.pth"]  # Before any deletion.
    fresh = training()
    resumed = ckptreg.Checkpointer(tmp_path, fresh, plugins=["softgroup", second]).resume()
    assert (resumed.next_step, resumed.extra, second.saves) == (11, {"stamp": (5, 2, True)}, 2)
    assert resumed.metrics == {"bias": state["model"][0].bias[0].item()}
    assert resumed.report.skipped == {"optimizer": "just because"}
    assert not fresh["optimizer"].state


@pytest.mark.parametrize(
    ("hook", "left"), [("on_save", [0]), ("after_save", [0, 1]), ("should_keep", [0, 1])]
)
def test_a_failing_hook_is_named_and_costs_no_checkpoint(hook, left, tmp_path):
    def fail(self, history):
        if len(history) > 1:
            raise KeyError("oops")

    plugins = [{"type": "keep_last", "n": 1}, plugin(hook, fail)]
    with ckptreg.Checkpointer(tmp_path, training(), plugins=plugins) as ckpt:
        ckpt.save(0)
        with pytest.raises(ckptreg.PluginError, match=f"'Inline' failed in {hook}: KeyError"):
            ckpt.save(1)
    assert steps(ckptreg.Checkpointer(tmp_path, training())) == left


def test_a_vote_that_is_no_vote_deletes_nothing():
    with pytest.raises(ckptreg.PluginError, match="True, False or None"):
        kept([Voter(0)], [Checkpoint(0)])
    assert kept([Voter(torch.tensor(1) > 2)], [Checkpoint(0)]) == []


def test_each_edit_is_logged_with_its_plugin():
    def edit(self, weights, target):
        for key in weights:
            if key == "a":
                weights.drop("b", "unwanted")
            weights.rename({key: key.upper()})
        weights.rename({"A": "C", "C": "A"})
        weights.copy("A", "twin")
        weights.put("C", weights["C"] + 10, "shifted")
        weights.put("new", torch.tensor(0), "made up")

    source = {key: torch.tensor(value) for value, key in enumerate("abc")}
    plugins = [plugin("remap_keys", edit), {"type": "rename", "rules": [["twin", "t"], ["t", "T"]]}]
    state, report = ckptreg.read_weights(source, plugins=plugins)
    assert {key: value.item() for key, value in state.items()} == {
        "C": 10,
        "A": 2,
        "T": 2,
        "new": 0,
    }
    assert [(e.key, e.source, e.action, e.plugin) for e in report.entries] == [
        ("C", "a", "transformed", "Inline"),
        ("A", "c", "renamed", "Inline"),
        ("T", "c", "renamed", "Inline, rename"),
        ("new", None, "created", "Inline"),
        ("b", "b", "dropped", "Inline"),
    ]


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda self, weights: weights.rename({"0.bias": "2.bias"}), "would both be '2.bias'"),
        (lambda self, weights: weights.copy("0.bias", "2.bias"), "which exists"),
        (lambda self, weights: weights.drop("0.bais", "typo"), "Did you mean '0.bias'"),
        (lambda self, weights: dict(weights), "edit the argument"),
        (lambda self, target: target.clear(), "failed in remap_keys"),
    ],
)
def test_a_bad_edit_raises(edit, message):
    with pytest.raises(ckptreg.PluginError, match=message):
        ckptreg.load_weights(
            network(), network().state_dict(), plugins=[plugin("remap_keys", edit)]
        )


def test_drop_accounts_for_a_key_that_only_the_model_has():
    source = {key: value for key, value in network().state_dict().items() if key[0] != "2"}
    plugins = [{"type": "drop", "patterns": [r"^2\."], "when": ["eval"]}]
    assert ckptreg.load_weights(network(), source, plugins=plugins, purpose="eval").missing == []


class Unmarked:
    def should_keep(self):
        return True


def yielding(self):
    yield


@pytest.mark.parametrize(
    ("plugins", "message"),
    [
        (["keep_lats"], "Did you mean 'keep_last'"),
        ("softgroup", "must be a list"),
        ([{"n": 1}], "needs a 'type'"),
        (["keep_last"], "missing a required argument: 'n'"),
        ([{"type": "softgroup", "save_frq": 4}], "Did you mean 'save_freq'"),
        ([{"type": "softgroup", "save_freq": 0}], "save_freq must be"),
        ([{"type": "keep_last", "n": "3"}], "n must be"),
        ([{"type": "keep_every", "n": 1, "seconds": 1}], "either n or seconds"),
        ([{"type": "keep_best", "metric": "m", "mode": "greater"}], "'max' or 'min'"),
        ([{"type": "rename", "rules": {"(": ""}}], "regex"),
        ([{"type": "rename", "rules": {"a": r"\1"}}], "regex"),
        ([{"type": "drop", "patterns": ["a"], "when": ["resumed"]}], "Did you mean 'resume'"),
        (["swin", "softgroup"], "different layouts"),
        ([Voter], "List an instance"),
        ([Unmarked()], "mark it with @ckptreg.hookimpl"),
        ([object()], "not a plugin"),
        ([plugin("should_kep", lambda self: True)], "Did you mean 'should_keep'"),
        ([plugin("should_keep", lambda self, ckpt: True)], "no argument 'ckpt'"),
        ([plugin("on_save", yielding)], "wrapper=True"),
        ([plugin("on_save", lambda self: None, wrapper=True)], "must yield"),
    ],
)
def test_mistakes_fail_at_construction(plugins, message, tmp_path):
    with pytest.raises((ckptreg.ConfigError, ckptreg.PluginError), match=message):
        ckptreg.Checkpointer(tmp_path, training(), plugins=plugins)


def test_a_wrapper_runs_around_the_other_plugins(tmp_path):
    calls = []

    def around(self, checkpoint):
        calls.append(f"before {checkpoint.step}")
        result = yield
        calls.append("after")
        return result

    plugins = [
        plugin("on_save", lambda self: calls.append("first")),
        plugin("on_save", around, wrapper=True),
        plugin("on_save", lambda self: calls.append("second")),
    ]
    ckptreg.Checkpointer(tmp_path, training(), plugins=plugins).save(3)
    assert calls == ["before 3", "first", "second", "after"]


def test_a_wrapper_can_change_the_votes_and_is_named_for_it(tmp_path):
    class KeepOdd:
        @hookimpl(wrapper=True)
        def should_keep(self, checkpoint):
            votes = yield
            return [*votes, True] if checkpoint.step % 2 else votes

    ckpt = ckptreg.Checkpointer(
        tmp_path, training(), plugins=[{"type": "keep_last", "n": 1}, KeepOdd()]
    )
    for step in range(3):
        ckpt.save(step)
    reasons = {v.checkpoint.step: v.reasons for v in ckpt.explain()}
    assert reasons == {1: ("KeepOdd",), 2: ("keep_last", "newest")}


@pytest.mark.parametrize("style", ["wrapper", "hookwrapper"])
def test_an_error_inside_a_wrapper_keeps_its_plugins_name(style, tmp_path):
    class Broken:
        @hookimpl
        def on_save(self):
            raise ValueError("no")

    plugins = [plugin("on_save", yielding, **{style: True}), Broken()]
    with pytest.raises(ckptreg.PluginError, match="^Plugin 'Broken' failed in on_save"):
        ckptreg.Checkpointer(tmp_path, training(), plugins=plugins).save(0)


def test_an_optional_hook_that_this_version_lacks_is_ignored(tmp_path):
    later = plugin("on_something_new", lambda self, anything: 1 / 0, optionalhook=True)
    assert ckptreg.Checkpointer(tmp_path, training(), plugins=[later]).save(0).step == 0


def test_calls_are_traced_in_the_debug_log(tmp_path, caplog):
    caplog.set_level("DEBUG", "ckptreg")
    ckptreg.Checkpointer(tmp_path, training(), plugins=[{"type": "keep_last", "n": 1}]).save(0)
    assert "Plugin 'keep_last' answered should_keep with True" in caplog.messages


def test_an_explicit_layout_outranks_the_plugins(tmp_path):
    plugins, layout = ["swin", "softgroup"], ckptreg.Layout()
    ckptreg.Checkpointer(tmp_path, training(), plugins=plugins, layout=layout).save(0)
    assert names(tmp_path) == ["latest.pth", "step_0.pth"]


def test_a_checkpoint_is_frozen():
    checkpoint = Checkpoint(0, {"m": 1})
    with pytest.raises(TypeError):
        checkpoint.metrics["m"] = 2
    with pytest.raises(dataclasses.FrozenInstanceError):
        checkpoint.step = 1


def test_files_with_no_time_are_kept_by_a_period():
    checkpoints = [Checkpoint(step) for step in range(3)]
    assert kept([{"type": "keep_every", "seconds": 60}], checkpoints) == [0, 1, 2]
