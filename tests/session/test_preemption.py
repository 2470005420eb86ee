"""Signals and the clock ask for a save at the next step boundary."""

import gc
import pickle
import signal
import time

import pytest

import ckptreg
from support.runs import python, steps, training

JOB = """
    import os, signal, sys
    import ckptreg
    from support.runs import fill, filled_with, network

    state = {"model": network()}  # An optimizer would take seconds more to import.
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


def test_a_signal_leads_to_a_save_and_to_the_signals_exit_status(tmp_path):
    for name, printed in ("SIGTERM", ["0", "0"]), ("SIGUSR1", ["8", "7.0"]):
        done = python(JOB, tmp_path, name, check=False)
        assert (done.stdout.split(), done.returncode) == (printed, 128 + signal.Signals[name])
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
    sent = pickle.loads(pickle.dumps(caught.value))  # As from a worker process.
    assert (sent.code, sent.step, sent.signal) == (128 + signal.SIGUSR2, 1, signal.SIGUSR2)
    assert steps(ckpt) == [0, 1]


@pytest.mark.parametrize("saves", [[], [4]])
def test_a_signal_after_the_last_save_stops_the_job_at_the_close(tmp_path, saves):
    ckpt = ckptreg.Checkpointer(tmp_path, training(), preemption=True)
    for step in saves:
        ckpt.save(step)
    signal.raise_signal(signal.SIGUSR1)
    with pytest.raises(ckptreg.Preempted) as caught:
        ckpt.close()
    assert (caught.value.step, caught.value.signal) == (max(saves, default=None), signal.SIGUSR1)
    ckpt.close()


def test_a_signal_outlives_an_error_that_the_program_gets_over(tmp_path):
    def fail():
        with ckptreg.Checkpointer(tmp_path, training(), preemption=True):
            signal.raise_signal(signal.SIGUSR1)
            raise KeyError("a loader's worker")

    with pytest.raises(KeyError):
        fail()
    ckpt = ckptreg.Checkpointer(tmp_path, training(), preemption=True)
    assert ckpt.due()
    with pytest.raises(ckptreg.Preempted):
        ckpt.save(0)


def test_an_unanswered_signal_goes_to_the_programs_own_handler(tmp_path):
    caught = []
    before = signal.signal(signal.SIGUSR1, lambda number, _: caught.append(number))
    with ckptreg.Checkpointer(tmp_path, training(), preemption=True):
        signal.raise_signal(signal.SIGUSR1)
    signal.signal(signal.SIGUSR1, before)
    assert caught == [signal.SIGUSR1]


def test_every_open_checkpointer_hears_a_signal(tmp_path):
    outer = ckptreg.Checkpointer(tmp_path / "outer", training(), preemption=True)
    with ckptreg.Checkpointer(tmp_path / "inner", training(), preemption=True):
        signal.raise_signal(signal.SIGUSR1)
        assert outer.due()
    with pytest.raises(ckptreg.Preempted):
        outer.save(0)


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
