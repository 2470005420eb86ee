"""A reader finds a whole checkpoint, although a writer prunes what it was about to open."""

import itertools
import os
import shutil
import signal
from contextlib import contextmanager

import fsspec
import pytest

import ckptreg
import ckptreg.tools
from ckptreg._storage.local import LocalStore
from support import faults
from support.faults import BEST, LAST, Run, fork, outcome, surroundings
from support.reference import DATA
from support.runs import filled_with, small

SHARDED = DATA / "format1" / "sharded"
pytestmark = pytest.mark.filterwarnings("ignore:.*from 2 ranks")


@contextmanager
def overtaken(moments, write, watch=faults.before_each_look):
    """Call ``write`` before the reader's opens and listings with these numbers. Yield a count."""
    numbers, writing = itertools.count(), []

    def look(path):
        if ".pth" in path and not writing and next(numbers) in moments:
            writing.append(True)
            write()
            writing.clear()

    with watch(look):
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
    real = os.scandir

    @contextmanager
    def outdated(path):
        monkeypatch.setattr(os, "scandir", real)
        with real(path) as entries:
            yield entries
        writer.save(2)

    with Run(tmp_path, "softgroup") as writer:
        writer.save(0)
        reader = Run(tmp_path, "softgroup")
        monkeypatch.setattr(os, "scandir", outdated)
        assert reader.resume() == (2, 2)


@pytest.mark.parametrize("how", ["resume", "find_latest"])
@pytest.mark.parametrize(
    ("moments", "indexed"),
    [(range(110), True), (range(1, 60, 2), False)],
    ids=["scanning", "loading"],
)
def test_a_reader_does_not_give_up_while_the_run_moves_on(moments, indexed, how, tmp_path):
    steps = itertools.count()

    def move_on():
        writer.save(next(steps))
        if not indexed:  # Or a resume would keep its file open from the scan until the load.
            (tmp_path / ".ckptreg.json").unlink()

    with surroundings("default"), ckptreg.Checkpointer(tmp_path, small(), plugins=[LAST]) as writer:
        move_on()
        reader, last = ckptreg.Checkpointer(tmp_path, small()), len(moments)
        with overtaken(moments, move_on):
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


def read(how, run):
    """The name that one kind of reader gets from a copy of the frozen sharded run."""
    if how == "verify":
        (result,) = ckptreg.tools.verify(run)
        assert result.status == "ok"
        return os.path.basename(result.path)
    if how == "find_latest":
        return os.path.basename(ckptreg.find_latest(run))
    state, plugins = small(), [{**BEST, "metric": "accuracy"}]
    with ckptreg.Checkpointer(run, state, plugins=plugins) as ckpt:
        resumed = ckpt.resume("best" if how == "best" else None)
    assert resumed.step == filled_with(state)
    return os.path.basename(resumed.path)


@pytest.mark.filterwarnings("ignore:.*had are gone")  # The frozen index lists all three steps.
@pytest.mark.parametrize("how", ["resume", "best", "find_latest", "verify"])
def test_a_sharded_checkpoint_pruned_in_the_middle_of_a_read_is_not_damage(how, tmp_path):
    found = set()
    for moment in itertools.count():
        run = tmp_path / str(moment)
        shutil.copytree(SHARDED / "step_2.pth", run / "step_2.pth")
        shutil.copy(SHARDED / ".ckptreg.json", run)

        def write(run=run):
            shutil.copytree(SHARDED / "step_3.pth", run / "step_3.pth")
            shutil.rmtree(run / "step_2.pth")

        with overtaken([moment], write) as numbers:
            found.add(read(how, run))
        if next(numbers) <= moment:
            break
    assert found == {"step_2.pth", "step_3.pth"}


@pytest.mark.parametrize("how", ["named", "verify"])
def test_nor_is_one_that_is_replaced_under_its_name(how, tmp_path):
    found = set()
    for moment in itertools.count():
        run, state = tmp_path / str(moment), small()
        shutil.copytree(SHARDED / "step_2.pth", run / "latest.pth")

        def write(run=run):
            shutil.rmtree(run / "latest.pth")
            shutil.copytree(SHARDED / "step_3.pth", run / "latest.pth")

        with overtaken([moment], write) as numbers:
            if how == "verify":
                found.add(read(how, run))
            else:
                with ckptreg.Checkpointer(run, state) as ckpt:
                    found.add((ckpt.resume(run / "latest.pth").step, filled_with(state)))
        if next(numbers) <= moment:
            break
    assert found == ({"latest.pth"} if how == "verify" else {(2, 2), (3, 3)})


def test_but_a_lost_manifest_is_damage_to_every_reader(tmp_path):
    run = shutil.copytree(SHARDED, tmp_path / "run", symlinks=True)
    for step in (2, 3):
        (run / f"step_{step}.pth" / "manifest.pth").unlink()
    assert [result.status for result in ckptreg.tools.verify(run)] == ["ok", "damaged", "damaged"]
    for how in ("resume", "find_latest"):
        with pytest.warns(ckptreg.CheckpointWarning, match="no manifest"):
            assert read(how, run) == "step_1.pth"


@pytest.mark.parametrize("how", ["resume", "find_latest"])
def test_a_store_whose_folders_change_behind_an_unchanged_listing(how):
    fs, found = fsspec.filesystem("memory"), set()
    for moment in itertools.count():
        run = f"memory://overtaken_{how}_{moment}"
        for path in SHARDED.glob("step_[23].pth/*"):
            fs.pipe(f"{run}/{path.parent.name}/{path.name}", path.read_bytes())
        fs.mv(f"{run}/step_3.pth/manifest.pth", f"{run}-manifest")

        def write(run=run):
            fs.mv(f"{run}-manifest", f"{run}/step_3.pth/manifest.pth")
            fs.rm(f"{run}/step_2.pth/manifest.pth")

        with overtaken([moment], write, faults.before_each_look_in_memory) as numbers:
            found.add(read(how, run))
        if next(numbers) <= moment:
            break
    assert found == {"step_2.pth", "step_3.pth"}


def test_a_listing_is_made_again_if_a_file_goes_while_it_is_made(tmp_path, monkeypatch):
    real, steps = os.scandir, iter(range(1, 4))

    @contextmanager
    def scandir(path):
        with real(path) as entries:
            listed = list(entries)
        if step := next(steps, None):
            (tmp_path / str(step - 1)).rename(tmp_path / str(step))
        yield listed

    (tmp_path / "0").touch()
    monkeypatch.setattr(os, "scandir", scandir)
    assert list(LocalStore(tmp_path).list()) == ["3"]
