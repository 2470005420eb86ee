"""A signal stops an mmcv runner at its next optimizer step."""

import os
import signal

import pytest

import ckptreg
from support.mmcv_runs import build, finish, runners
from support.runs import assert_same, names

EMA = {"type": "EMAHook", "momentum": 0.1, "warm_up": 1}


class Witness(runners.Hook):
    def __init__(self, signal_in):
        self.signal_in, self.seen = signal_in, []

    def after_train_iter(self, runner):
        self.seen.append((runner.epoch, runner.iter, runner.inner_iter))
        if runner.iter + 1 == self.signal_in:
            os.kill(os.getpid(), signal.SIGUSR1)


@pytest.fixture(autouse=True)
def _no_pauses(monkeypatch):
    monkeypatch.setattr("time.sleep", lambda seconds: None)


def run(work_dir, signal_in=None, window=1, length=3, batch_size=4, **options):
    runner = build(work_dir, length, preemption=True, **options)
    (index,) = [i for i, hook in enumerate(runner.hooks) if isinstance(hook, runners.OptimizerHook)]
    del runner.hooks[index]
    runner.register_hook(runners.GradientCumulativeOptimizerHook(window), "ABOVE_NORMAL")
    runner.register_hook(witness := Witness(signal_in), "HIGHEST")
    if signal_in:
        with pytest.raises(ckptreg.Preempted):
            finish(runner)
    else:
        finish(runner, batch_size)
    return witness.seen, [runner.model.state_dict(), runner.optimizer.state_dict()]


@pytest.mark.parametrize(
    ("options", "signal_in", "stop"),
    [
        ({}, 2, 2),
        ({"hooks": [{**EMA, "priority": "HIGH"}]}, 6, 6),
        ({"hooks": [EMA], "scores": [1, 3, 2]}, 8, 8),
        ({"window": 3}, 4, 6),
    ],
    ids=str,
)
def test_it_goes_on_with_the_next_batch(tmp_path, options, signal_in, stop):
    seen, unbroken = run(tmp_path / "unbroken", **options)
    assert run(tmp_path / "run", signal_in, **options)[0] == seen[:stop]
    assert "ckptreg_temporary.pth" in names(tmp_path / "run")
    rest, resumed = run(tmp_path / "run", seed=1, **options)
    assert rest == seen[stop:]
    assert_same(resumed, unbroken)
    assert "ckptreg_temporary.pth" not in names(tmp_path / "run")


def test_another_batch_size_goes_on_at_the_same_share_of_the_epoch(tmp_path):
    run(tmp_path, 6)
    assert run(tmp_path, length=2, batch_size=2)[0] == [(1, 8 + n, n) for n in range(4, 8)]


def test_a_run_by_iteration_saves_a_regular_checkpoint(tmp_path):
    run(tmp_path, 3, window=2, length=8, by_epoch=False, interval=100)
    assert [name for name in names(tmp_path) if ".pth" in name] == ["iter_4.pth", "latest.pth"]
