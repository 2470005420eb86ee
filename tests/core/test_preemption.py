"""Signals and the clock ask for a save at the next step boundary."""

import gc
import signal
import time

import pytest

import ckptreg
from support.runs import python, steps, training

JOB = """
    import os, signal, sys
    import ckptreg
    from support.runs import fill, filled_with, training

    state = training()
    with ckptreg.Checkpointer(sys.argv[1], state, preemption=True, background=True) as ckpt:
        first = ckpt.resume().next_step
        print(first, first and filled_with(state))
        for step in range(first, 1000):
            if step == first + 7:
                os.kill(os.getpid(), signal.Signals[sys.argv[2]])
            fill(state, step)
            if step % 100 == 0 or ckpt.due():
                ckpt.save(step)
    sys.exit("ran to the end")
"""


def test_a_signal_leads_to_a_save_and_a_clean_exit(tmp_path):
    assert python(JOB, tmp_path, "SIGTERM").stdout.split() == ["0", "0"]
    assert python(JOB, tmp_path, "SIGUSR1").stdout.split() == ["8", "7.0"]
    assert steps(ckptreg.Checkpointer(tmp_path, training())) == [0, 7, 15]


def test_handlers_are_opt_in_and_put_back(tmp_path):
    before = signal.getsignal(signal.SIGTERM)
    assert not ckptreg.Checkpointer(tmp_path, training()).due()
    assert signal.getsignal(signal.SIGTERM) == before
    with ckptreg.Checkpointer(tmp_path, training(), preemption=True):
        assert signal.getsignal(signal.SIGTERM) != before
    assert signal.getsignal(signal.SIGTERM) == before


def test_a_step_that_is_not_the_best_is_still_saved_on_a_signal(tmp_path):
    plugins = [{"type": "keep_best", "metric": "m", "mode": "max"}]
    ckpt = ckptreg.Checkpointer(tmp_path, training(), plugins=plugins, preemption=[signal.SIGUSR2])
    ckpt.save(0, {"m": 2})
    signal.raise_signal(signal.SIGUSR2)
    with pytest.raises(ckptreg.Preempted) as caught:
        ckpt.save(1, {"m": 1}, only_if_best=True)
    assert (caught.value.code, caught.value.step, caught.value.signal) == (0, 1, signal.SIGUSR2)
    assert steps(ckpt) == [0, 1]


def test_a_save_is_due_some_minutes_after_the_last(tmp_path, monkeypatch):
    now = time.monotonic()
    monkeypatch.setattr(time, "monotonic", lambda: now)
    with ckptreg.Checkpointer(tmp_path, training(), every_minutes=25) as ckpt:
        for step in range(7):
            now += 600
            if ckpt.due():
                ckpt.save(step)
        assert steps(ckpt) == [2, 5]


@pytest.mark.parametrize("collected", [False, True])
def test_a_checkpointer_that_was_left_open_does_not_swallow_signals(tmp_path, collected):
    caught = []
    before = signal.signal(signal.SIGUSR1, lambda *_: caught.append(True))
    first = ckptreg.Checkpointer(tmp_path, training(), preemption=True)
    first.save(0)
    if collected:
        del first
        gc.collect()
    with ckptreg.Checkpointer(tmp_path, training(), preemption=True) as ckpt:
        ckpt.save(1)
    signal.raise_signal(signal.SIGUSR1)
    signal.signal(signal.SIGUSR1, before)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    assert caught
