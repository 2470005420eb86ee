import os
import random
import threading
from importlib.metadata import distribution

import pytest
import torch
from torch import nn

from ckptreg import PluginError, hookimpl
from ckptreg.testing import check_plugin
from support.reference import DATA, build_model, recorded
from support.runs import assert_same, network

OPTIONS = {
    "keep_last": {"n": 2},
    "keep_every": {"n": 2},
    "keep_best": {"metric": "loss", "mode": "min"},
    "rename": {"rules": {"^": "backbone."}},
    "drop": {"patterns": ["bias"]},
    "concat": {"parts": [r"\.q\.", r"\.k\."], "into": ".qk."},
    "split": {"pattern": r"\.qk\.", "into": [".q.", ".k."]},
    "permute": {"patterns": ["weight"], "axes": [0, 1]},
    **{
        name: {"patterns": ["weight"]}
        for name in ("resize_positions", "select_rows", "adapt_channels")
    },
}


@pytest.mark.parametrize(
    "name", sorted(distribution("ckptreg").entry_points.select(group="ckptreg.plugins").names)
)
def test_our_plugins_conform(name):
    check_plugin({"type": name, **OPTIONS.get(name, {})})


@pytest.mark.slow
@pytest.mark.parametrize("case", ["ovsegmentor_stage1", "swin_all_changes"])
def test_our_plugins_conform_on_the_models_they_are_for(case):
    record = recorded("warmstart", case)
    model, source = build_model(record["target"]), DATA / "warmstart" / f"{case}.source.pth"
    check_plugin(record["project"], model=model, source=source)


class NeedsScores:
    @hookimpl
    def should_keep(self, checkpoint):
        return checkpoint.metrics["loss"] < 0.5


class HalvesInPlace:
    @hookimpl
    def on_save(self, payload):
        payload["model"]["0.weight"].mul_(0.5)


class SavesHalfPrecision:
    @hookimpl
    def on_save(self, payload):
        payload["model"]["0.weight"] = payload["model"]["0.weight"].half()


class Deletes:
    @hookimpl
    def after_save(self, checkpoint, history):
        if previous := history.before(checkpoint.step):
            os.remove(previous.path)


class Draws:
    @hookimpl
    def on_save(self, payload):
        payload["ticket"] = random.random()


class KeepsEveryOtherAsked:
    asked = 0

    @hookimpl
    def should_keep(self):
        self.asked += 1
        return self.asked % 2 == 0


class RemembersWithoutState:
    def __init__(self):
        self.wanted = set()

    @hookimpl
    def on_save(self, checkpoint):
        self.wanted.add(checkpoint.step)

    @hookimpl
    def should_keep(self, checkpoint):
        return checkpoint.step in self.wanted


class Counts:
    saves = 0

    @hookimpl
    def on_save(self):
        self.saves += 1

    def state_dict(self):
        return {"saves": self.saves}


class Forgets(Counts):
    def load_state_dict(self, state):
        pass


class Remembers(Counts):
    def load_state_dict(self, state):
        self.saves = state["saves"]


class LoadsEarly:
    @hookimpl
    def on_resume(self, plan):
        self.step = plan.step


class NeedsItsEntry:
    @hookimpl
    def on_save(self, payload):
        payload["mine"] = 1

    @hookimpl
    def on_resume(self, payload, plan):
        plan.metrics["mine"] = payload["mine"]


class IgnoresPurpose:
    @hookimpl
    def remap_keys(self, weights, purpose):
        if purpose != "resume":
            weights.drop("2.weight", "a new head")


class NeedsATarget:
    @hookimpl
    def remap_keys(self, target):
        target["0.weight"]


class WritesInTarget:
    @hookimpl
    def remap_keys(self, target, purpose):
        if purpose == "init" and target:
            target["2.bias"].zero_()


class WritesInSource:
    @hookimpl
    def remap_keys(self, weights, purpose):
        if purpose == "init":
            weights["2.bias"].zero_()


@pytest.mark.parametrize(
    ("faulty", "rule", "evidence"),
    [
        (NeedsScores, "scores that are absent", "KeyError('loss')"),
        (HalvesInPlace, "no tensor in place", "on_save changed 'model/0.weight'"),
        (SavesHalfPrecision, "gives back what was saved", "differ: 'model/0.weight'"),
        (Deletes, "leaves the run's files", "step_0.pth"),
        (Draws, "global random", "on_save changed 'python"),
        (KeepsEveryOtherAsked, "A vote depends", "asked again"),
        (RemembersWithoutState, "A vote depends", "after a restart"),
        (Counts, "own state included", "only one of"),
        (Forgets, "own state included", "did not restore: 'saves'"),
        (LoadsEarly, "nothing but the plan", "on_resume changed 'step'"),
        (NeedsItsEntry, "began without it", "KeyError('mine')"),
        (IgnoresPurpose, "check `purpose`", "on eval, these differ: 'model/2.weight'"),
        (NeedsATarget, "empty target", "KeyError('0.weight')"),
        (WritesInTarget, "only through Weights", "'target/2.bias'"),
        (WritesInSource, "only through Weights", "'source/2.bias'"),
    ],
)
def test_a_faulty_plugin_fails_by_the_rule_that_it_breaks(faulty, rule, evidence):
    with pytest.raises(PluginError, match=faulty.__name__) as caught:
        check_plugin(faulty())
    assert any(rule in item and evidence in item for item in str(caught.value).split("\n- "))


def test_a_malformed_plugin_fails_as_it_would_in_a_run():
    class Unmarked:
        def should_keep(self):
            return True

    with pytest.raises(PluginError, match="would never run"):
        check_plugin(Unmarked())


def test_the_callers_plugin_and_model_are_left_alone():
    plugin, model = Remembers(), network()
    before = {key: value.clone() for key, value in model.state_dict().items()}
    check_plugin(plugin, model=model)
    assert plugin.saves == 0
    assert_same(model.state_dict(), before)


@pytest.mark.slow
def test_a_source_that_the_plugin_does_not_make_fit_is_a_fault():
    with pytest.raises(PluginError, match="does not fit"):
        check_plugin("swin", model=network(), source=network(classes=5).state_dict())


@pytest.mark.slow
def test_keys_that_the_model_rebuilds_must_be_declared():
    model = nn.ModuleDict({"prompt_learner": nn.Linear(2, 2)})
    model.prompt_learner.register_buffer("token_prefix", torch.zeros(2))
    with pytest.raises(PluginError, match="token_prefix"):
        check_plugin("xclip", model=model)
    check_plugin("xclip", model=model, rebuilt=["prompt_learner.token_prefix"])


class Tracker:
    """It counts its saves and reports each, through objects that cannot be copied."""

    def __init__(self, log):
        self.log, self.locks, self.steps = log, {"log": threading.Lock()}, []
        self.remember = self._remember

    def _remember(self, step):
        self.steps.append(step)

    @hookimpl
    def on_save(self, checkpoint):
        self.remember(checkpoint.step)
        with self.locks["log"]:
            print(checkpoint.step, file=self.log, flush=True)

    def state_dict(self):
        return {"steps": list(self.steps)}

    def load_state_dict(self, state):
        self.steps = state["steps"]


class ForgetfulTracker(Tracker):
    __slots__ = ("steps",)

    def __getstate__(self):
        raise RuntimeError("a tracker stays in its process")

    def load_state_dict(self, state):
        pass


def test_a_plugin_that_cannot_be_copied_is_checked_and_left_as_it_was(tmp_path):
    with (tmp_path / "log").open("w") as log:
        check_plugin(good := Tracker(log))
        with pytest.raises(PluginError, match="load_state_dict did not restore"):
            check_plugin(bad := ForgetfulTracker(log))
    assert good.steps == bad.steps == []
    assert (tmp_path / "log").read_text().startswith("0\n1\n")


class Marks:
    def __init__(self, steps):
        self.steps, self.saves = steps, 0

    @hookimpl
    def on_save(self, checkpoint, mark):
        self.saves += 1
        if checkpoint.step in self.steps:
            mark("the loss spiked")

    def state_dict(self):
        return {"saves": self.saves}

    def load_state_dict(self, state):
        self.saves = state["saves"]


class MarksAndForgets(Marks):
    def load_state_dict(self, state):
        pass


@pytest.mark.filterwarnings("error::ckptreg.CheckpointWarning")
@pytest.mark.parametrize("steps", [(2, 3), (4, 5), range(6)], ids=["some", "the last", "all"])
def test_a_plugin_may_mark_checkpoints(steps):
    check_plugin(Marks(steps))


def test_marks_hide_no_fault():
    with pytest.raises(PluginError, match="did not restore: 'saves'"):
        check_plugin(MarksAndForgets(range(6)))
