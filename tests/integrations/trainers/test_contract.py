"""What one list of plugins promises, whichever trainer it runs under."""

import itertools
import shutil
import signal
import warnings
from pathlib import Path

import pytest

import ckptreg
from ckptreg import tools
from support import faults
from support.trainers import TRAINERS, Job, w_after

LAST = {"type": "keep_last", "n": 1}
BEST = {"type": "keep_best", "metric": "eval_score", "mode": "max"}
SCORES = (3, 9, 1, 7, 2, 5, 4)

pytestmark = pytest.mark.parametrize("train", TRAINERS, ids=lambda train: train.__name__)


def kept(directory):
    return [checkpoint.step for checkpoint in tools.ls(directory).checkpoints]


def path_of(directory, step):
    (listed,) = (c for c in tools.ls(directory).checkpoints if c.step == step)
    return Path(directory, listed.files[0])


@pytest.mark.parametrize(
    ("plugins", "steps"),
    [
        ([], [1, 2, 3, 4, 5, 6, 7]),
        ([{"type": "keep_last", "n": 2}, {"type": "keep_every", "n": 3}], [3, 6, 7]),
        ([LAST, {**BEST, "k": 2}], [2, 4, 7]),
        ([LAST, {**BEST, "mode": "min"}], [3, 7]),
        (["softgroup"], [1, 2, 4, 7]),
    ],
    ids=["none", "last and every", "best two", "lowest", "softgroup"],
)
def test_a_policy_keeps_the_same_steps_over_a_restart(train, tmp_path, plugins, steps):
    train(Job(tmp_path, 3, plugins, SCORES))
    model = train(Job(tmp_path, 7, plugins, SCORES))
    assert (model.trained, model.w.item()) == ([4, 5, 6, 7], w_after(7))
    assert kept(tmp_path) == steps
    assert {step: s["eval_score"] for step, s in tools.ls(tmp_path).scores.items()} == dict(
        enumerate(SCORES, 1)
    )


def test_a_kill_at_any_file_operation_resumes(train, tmp_path):
    def job():
        with faults.fault_at(number, faults.die):
            train(Job(directory, 2, [LAST, BEST]))

    with faults.surroundings("default"):
        train(Job(tmp_path / "start", 1, [LAST, BEST]))
        resumed_after = set()
        for number in itertools.count():
            directory = shutil.copytree(tmp_path / "start", tmp_path / str(number), symlinks=True)
            status = faults.outcome(faults.fork(job))
            assert status in (0, -signal.SIGKILL)
            model = train(Job(directory, 3, [LAST, BEST]))
            resumed_after.add(model.trained[0] - 1)
            assert (model.w.item(), kept(directory)) == (w_after(3), [3]), number
            assert not list(directory.glob(".ckptreg-*"))
            if status == 0:
                break
    assert resumed_after == {1, 2}


@pytest.mark.parametrize("damage", ["a flipped bit", "cut short"])
def test_damage_falls_back(train, tmp_path, damage):
    train(Job(tmp_path, 3))
    path = path_of(tmp_path, 3)
    file = path / "model.safetensors" if path.is_dir() else path
    data = bytearray(file.read_bytes())
    data[-1] ^= 1
    file.write_bytes(data if damage == "a flipped bit" else data[:-9])
    assert {Path(r.path) for r in tools.verify(tmp_path) if not r.sound} == {path}
    with pytest.warns(ckptreg.CheckpointWarning) as caught:
        model = train(Job(tmp_path, 4))
    assert any("of step 2, instead" in str(warning.message) for warning in caught)
    assert (model.trained, model.w.item()) == ([3, 4], w_after(4))
    assert all(result.sound for result in tools.verify(tmp_path))


def test_a_diverged_run_keeps_its_good_files(train, tmp_path):
    with pytest.warns(ckptreg.CheckpointWarning, match="marked: NaN or infinite values in 'w'"):
        train(Job(tmp_path, 6, [LAST, BEST], diverges_at=3))
    assert kept(tmp_path) == [2, 6]
    spoiled = [r.path for r in tools.verify(tmp_path, finite=True) if r.status == "non-finite"]
    assert spoiled == [str(path_of(tmp_path, 6))]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ckptreg.CheckpointWarning)
        model = train(Job(tmp_path, 7, [LAST, BEST]))
    assert (model.trained, model.w.item(), kept(tmp_path)) == ([3, 4, 5, 6, 7], w_after(7), [7])


class ThirdParty:
    """It knows no trainer, has state, and uses every hook."""

    def __init__(self):
        self.saved, self.durable, self.found, self.remapped = set(), [], None, []

    @ckptreg.hookimpl
    def on_save(self, payload, checkpoint):
        self.saved.add(checkpoint.step)
        payload["note"] = (payload["model"]["w"].item(), "state" in payload["optimizer"])

    @ckptreg.hookimpl
    def after_save(self, checkpoint):
        self.durable += [checkpoint.step] * Path(checkpoint.path).exists()

    @ckptreg.hookimpl
    def should_keep(self, checkpoint):
        return checkpoint.step % 2 == 1

    @ckptreg.hookimpl
    def remap_keys(self, weights, purpose):
        self.remapped.append((purpose, sorted(weights)))

    @ckptreg.hookimpl
    def on_resume(self, payload, plan):
        self.found = (payload["note"], plan.step, {"model", "optimizer"} <= {*plan.names})

    def state_dict(self):
        return {"saved": self.saved}

    def load_state_dict(self, state):
        self.saved = state["saved"]


def test_a_third_party_plugin_works_unchanged(train, tmp_path):
    train(Job(tmp_path, 2, [ThirdParty()]))
    train(Job(tmp_path, 4, [plugin := ThirdParty()]))
    assert plugin.found == ((w_after(2), True), 2, True)
    assert plugin.remapped == [("resume", ["step", "w"])]
    assert (plugin.saved, plugin.durable, kept(tmp_path)) == ({1, 2, 3, 4}, [3, 4], [1, 3, 4])


def test_the_commands_understand_the_directory(train, tmp_path):
    train(Job(run := tmp_path / "run", 4, scores=SCORES))
    assert {result.status for result in tools.verify(run)} - {"skipped"} == {"ok"}
    tools.average(run, tmp_path / "mean.pth", best=2, metric="eval_score", mode="max")
    assert ckptreg.read(tmp_path / "mean.pth")["w"] == (w_after(2) + w_after(4)) / 2
    tools.prune(run, plugins=[LAST, BEST], delete=True)
    assert kept(run) == [2, 4]
