"""A reader finds a whole checkpoint, although a writer prunes what it was about to open."""

import itertools
import os
import shutil
import signal
from contextlib import contextmanager

import pytest
import torch

import ckptreg
import ckptreg.tools
from ckptreg._storage.local import LocalStore
from support.faults import BEST, LAST, Run, fork, outcome, surroundings
from support.reference import DATA
from support.runs import filled_with, training


def small():
    return training(torch.nn.Linear(2, 3))


@contextmanager
def overtaken(moments, write):
    """Call ``write`` before the reader's opens and listings with these numbers. Yield a count."""
    numbers, writing = itertools.count(), []

    def watched(real):
        def look(store, name=""):
            if ".pth" in name and not writing and next(numbers) in moments:
                writing.append(True)
                write()
                writing.clear()
            return real(store, name)

        return look

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(LocalStore, "open", watched(LocalStore.open))
        patch.setattr(LocalStore, "list", watched(LocalStore.list))
        yield numbers


@pytest.mark.parametrize("policy", ["default", "ovsegmentor", "softgroup", "pointer"])
def test_a_reader_beside_a_live_writer_never_goes_backwards(policy, tmp_path):
    def writer():
        run = Run(tmp_path, policy)
        for step in itertools.count(1):
            run.save(step)
            if step == 1:
                os.write(started, b".")

    has_started, started = os.pipe()
    with surroundings(policy):
        Run(tmp_path / "warm", policy).save(0)
        pid = fork(writer)
        os.close(started)
        try:
            assert os.read(has_started, 1)
            seen = [Run(tmp_path, policy).resume() for _ in range(40)]
        finally:
            os.kill(pid, signal.SIGKILL)
            os.close(has_started)
    assert outcome(pid) == -signal.SIGKILL
    assert all(step == value for step, value in seen)
    assert seen == sorted(seen)


def test_a_reader_whose_listing_is_overtaken_finds_the_new_file(tmp_path, monkeypatch):
    real = LocalStore.list

    def overtaken(store, folder=""):
        monkeypatch.setattr(LocalStore, "list", real)
        items = real(store, folder)
        writer.save(2)
        return items

    with Run(tmp_path, "softgroup") as writer:
        writer.save(0)
        reader = Run(tmp_path, "softgroup")
        monkeypatch.setattr(LocalStore, "list", overtaken)
        assert reader.resume() == (2, 2)


@pytest.mark.parametrize("how", ["resume", "find_latest"])
@pytest.mark.parametrize("moments", [range(110), range(1, 60, 2)], ids=["scanning", "loading"])
def test_a_reader_does_not_give_up_while_the_run_moves_on(moments, how, tmp_path):
    steps = itertools.count()
    with surroundings("default"), ckptreg.Checkpointer(tmp_path, small(), plugins=[LAST]) as writer:
        writer.save(next(steps))
        reader, last = ckptreg.Checkpointer(tmp_path, small()), len(moments)
        if how == "find_latest":  # It begins with the scan that `reader` has already made.
            moments = [moment + 1 for moment in moments]
        with overtaken(moments, lambda: writer.save(next(steps))):
            found = reader.resume().path if how == "resume" else ckptreg.find_latest(tmp_path)
    assert found == tmp_path / f"step_{last}.pth"


def test_a_reader_gives_up_on_a_file_that_stays_listed_and_cannot_be_loaded(tmp_path):
    class Missing:
        @ckptreg.hookimpl
        def on_resume(self):
            raise ckptreg.NotFoundError("The vocabulary is missing.")

    with ckptreg.Checkpointer(tmp_path, small(), plugins=[Missing()]) as ckpt:
        ckpt.save(0)
        with pytest.raises(ckptreg.NotFoundError, match="vocabulary"):
            ckpt.resume()


@pytest.mark.filterwarnings("ignore:.*from 2 ranks")
@pytest.mark.parametrize("how", ["resume", "best", "find_latest", "verify"])
def test_a_sharded_checkpoint_pruned_in_the_middle_of_a_read_is_not_damage(how, tmp_path):
    frozen, found = DATA / "format1" / "sharded", set()

    def read(run):
        if how == "verify":
            return all(result.sound for result in ckptreg.tools.verify(run))
        if how == "find_latest":
            return ckptreg.find_latest(run).name
        state, best = small(), {**BEST, "metric": "accuracy"}
        with ckptreg.Checkpointer(run, state, plugins=[best]) as ckpt:
            return ckpt.resume("best" if how == "best" else None).step, filled_with(state)

    for moment in itertools.count():
        run = tmp_path / str(moment)
        shutil.copytree(frozen / "step_2.pth", run / "step_2.pth")
        shutil.copy(frozen / ".ckptreg.json", run)

        def write(run=run):
            shutil.copytree(frozen / "step_3.pth", run / "step_3.pth")
            shutil.rmtree(run / "step_2.pth")

        with overtaken([moment], write) as numbers:
            found.add(read(run))
        if next(numbers) <= moment:
            break
    expected = {"verify": {True}, "find_latest": {"step_2.pth", "step_3.pth"}}
    assert found == expected.get(how, {(2, 2), (3, 3)})
