"""Several ranks with the same model: one writer, and one outcome for all."""

import copy
import errno
import os
import signal

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel

import ckptreg
from support import loops
from support.ranks import on_ranks
from support.reference import Attributes
from support.runs import assert_same, fill, filled_with, names, snapshot, steps, train, training


def broken_and_unbroken(rank, directory, background):
    def run(name, seed, until):
        state, loader = loops.build(seed + rank, stateful=True, wrap=DistributedDataParallel)
        first = loops.by_iteration(directory / name, state, loader, until, background=background)
        learnt = [parameter.detach() for parameter in state["model"].parameters()]
        return first, learnt, torch.rand(1)

    unbroken = run("unbroken", 10, 7)
    run("broken", 10, 4)
    return unbroken, run("broken", 20, 7)


@pytest.mark.parametrize("background", [False, True])
def test_two_ranks_resume_bit_for_bit_each_with_its_own_generators(background, tmp_path):
    results = on_ranks(2, broken_and_unbroken, tmp_path, background)
    for unbroken, resumed in results:
        assert resumed[0] == 4
        assert_same(resumed[1:], unbroken[1:])
    assert results[0][0][2] != results[1][0][2]
    assert "0.weight" in torch.load(tmp_path / "broken" / "latest.pth", weights_only=True)["model"]

    state, _ = loops.build(0, stateful=True)
    with pytest.warns(ckptreg.CheckpointWarning, match="from 2 ranks, not 1.*not exact"):
        assert ckptreg.Checkpointer(tmp_path / "broken", state).resume().step == 6


def keep_scores(rank, directory):
    plugins = [{"type": "keep_best", "metric": "m", "mode": "max"}]
    written, real = [], os.replace
    os.replace = lambda old, new: (written.append(new), real(old, new))
    with ckptreg.Checkpointer(directory, training(), plugins=plugins) as ckpt:
        for step, score in enumerate([1, 3, 2, 1]):
            ckpt.save(step)
            ckpt.record_metrics(step, {"m": score})
            if step == 0:
                ckpt.pin(0)
        return bool(written), steps(ckpt), ckpt.resume("best").step


def test_rank_0_alone_writes_and_all_see_the_same_history(tmp_path):
    assert on_ranks(2, keep_scores, tmp_path) == [(True, [0, 1, 3], 1), (False, [0, 1, 3], 1)]
    assert names(tmp_path) == ["best.pth", "latest.pth", "step_0.pth", "step_1.pth", "step_3.pth"]


def fail_in_turn(rank, directory, background):
    failing = {}

    def maybe(where):
        if failing.get(where) == rank:
            raise OSError(errno.ENOSPC, where)

    class Faulty:
        on_save = ckptreg.hookimpl(lambda self: maybe("on_save"))
        after_save = ckptreg.hookimpl(lambda self: maybe("after_save"))
        on_resume = ckptreg.hookimpl(lambda self: maybe("on_resume"))

        def state_dict(self):
            return {"a": 1}

        def load_state_dict(self, state):
            if failing.pop("load", None) == rank:
                raise KeyError("load")

    real = os.fsync
    os.fsync = lambda fd: (maybe("fsync"), real(fd))
    state = training()
    with ckptreg.Checkpointer(directory, state, plugins=[Faulty()], background=background) as ckpt:
        for step, (where, who) in enumerate([("on_save", 1), ("fsync", 0), ("after_save", 0)]):
            failing[where] = who
            with pytest.raises(ckptreg.CheckpointError, match=where):
                (ckpt.save(step), ckpt.wait())
            failing.clear()
        with pytest.raises(ckptreg.ConfigError, match="different steps"):
            ckpt.save(5 + rank)
        ckpt.save(9)
        fill(state, 4)
        state["optimizer"].param_groups[0]["lr"] = 4
        before = snapshot(state)
        for where in ("on_resume", "load"):
            failing[where] = 1
            with pytest.raises(ckptreg.CheckpointError, match=where):
                ckpt.resume()
            failing.clear()
            assert_same(snapshot(state), before)
        return ckpt.resume().step


@pytest.mark.parametrize("background", [False, True])
def test_a_failure_on_any_rank_raises_on_all(background, tmp_path):
    assert on_ranks(2, fail_in_turn, tmp_path, background) == [9, 9]


def resume_past_damage(rank, directory):
    state = training()
    with ckptreg.Checkpointer(directory, state) as ckpt:
        for step in (0, 1):
            fill(state, step + 0.5)
            path = ckpt.save(step).path
        if rank == 0:
            path.write_bytes(path.read_bytes().replace(b"\0\0\xc0?" * 4, bytes(16)))
            with pytest.warns(ckptreg.CheckpointWarning, match="checksum"):
                return ckpt.resume().step, filled_with(state)
        return ckpt.resume().step, filled_with(state)


def test_all_ranks_fall_back_to_the_same_file(tmp_path):
    assert on_ranks(2, resume_past_damage, tmp_path) == [(0, 0.5), (0, 0.5)]


def preempt_one(rank, directory):
    ckpt = ckptreg.Checkpointer(directory, training(), preemption=True)
    try:
        for step in range(20):
            if (rank, step) == (1, 5):
                signal.raise_signal(signal.SIGUSR1)
            if ckpt.due():
                ckpt.save(step)
    except ckptreg.Preempted as stop:
        return stop.step
    return "ran to the end"


def test_a_signal_to_one_rank_stops_all_at_the_same_step(tmp_path):
    assert on_ranks(2, preempt_one, tmp_path) == [5, 5]
    assert names(tmp_path) == ["latest.pth", "step_5.pth"]


def with_zero(rank, directory):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    def build(seed):
        torch.manual_seed(seed)
        model = DistributedDataParallel(training()["model"])
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=0.1)
        return {"model": model, "optimizer": optimizer}

    source, state = train(build(0)), build(1)
    with ckptreg.Checkpointer(directory, source) as ckpt:
        ckpt.save(0)
    ckptreg.Checkpointer(directory, state).resume()
    return [train(each)["model"].state_dict() for each in (source, state)]


class Picky(Attributes):
    def load_state_dict(self, state):
        assert state["size"] == self.size


def refused_with_zero(rank, directory):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = DistributedDataParallel(training()["model"])
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=0.1)
    state = train({"model": model, "optimizer": optimizer, "picky": Picky(size=1)})
    with ckptreg.Checkpointer(directory, state) as ckpt:
        ckpt.save(0)
        train(state)["picky"].size = 2
        optimizer.param_groups[0]["lr"] = optimizer.optim.param_groups[0]["lr"] = 0.05
        before = copy.deepcopy(optimizer.optim.state_dict())
        with pytest.raises(ckptreg.MismatchError, match="'picky' refused"):
            ckpt.resume()
    return optimizer.optim.state_dict(), before


def test_a_refused_resume_leaves_a_zero_optimizer_as_it_was(tmp_path):
    for after, before in on_ranks(2, refused_with_zero, tmp_path):
        assert_same(after, before)


def test_a_zero_optimizer_carries_on_as_if_unbroken(tmp_path):
    for unbroken, resumed in on_ranks(2, with_zero, tmp_path):
        assert_same(resumed, unbroken)
