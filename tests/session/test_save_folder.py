"""Checkpoints whose files another program writes."""

import itertools
import os
import shutil
import signal
import sys
import tempfile
from pathlib import Path

import pytest
import torch

import ckptreg
from ckptreg import tools
from support import faults
from support.faults import BEST, LAST
from support.ranks import on_ranks
from support.reference import DATA
from support.runs import fill, filled_with, names, python, small, steps

LAYOUT = ckptreg.Layout("step_{step}", latest="latest", best="best")


class Counter:
    """A plugin with state, which uses both of the hooks around a checkpoint's content."""

    def __init__(self):
        self.saves, self.found = 0, None

    @ckptreg.hookimpl
    def on_save(self, payload, checkpoint, mark):
        self.saves += 1
        payload["note"] = f"after {checkpoint.step}"
        if checkpoint.metrics.get("score", 0) < 0:
            mark("a negative score")

    @ckptreg.hookimpl
    def on_resume(self, payload):
        self.found = payload["note"]

    def state_dict(self):
        return {"saves": self.saves}

    def load_state_dict(self, state):
        self.saves = state["saves"]


def run(directory, state=None, plugins=(LAST, BEST), **options):
    return ckptreg.Checkpointer(directory, state or {}, plugins=plugins, layout=LAYOUT, **options)


def write(path, value):
    (path / "inner/deep").mkdir(parents=True)
    (path / "assets").mkdir()
    (path / "empty file").touch()
    for name in ("weights", "inner/deep/état [0]"):
        (path / name).write_text(str(value))


def value_in(path):
    assert (path / "empty file").read_text() == ""
    (value,) = {(path / name).read_text() for name in ("weights", "inner/deep/état [0]")}
    return int(value)


def save(ckpt, step, score=0.0, value=None):
    with ckpt.save_folder(step, {"score": score}) as path:
        write(path, step if value is None else value)


def hidden(directory):
    return [n for n in os.listdir(directory) if n.startswith(".ckptreg-")]


@pytest.fixture(params=["disk", "memory", pytest.param("s3", marks=pytest.mark.slow)])
def place(request, tmp_path, monkeypatch):
    """A run's directory and its options. Temporary files go into `tmp_path / "tmp"`."""
    (tmp_path / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "tmp"))
    if request.param == "s3":
        options = request.getfixturevalue("s3").options
        return f"s3://runs/{tmp_path.name}", {"storage_options": options}
    return (tmp_path / "run" if request.param == "disk" else f"memory://{tmp_path.name}/run"), {}


def test_folders_are_kept_named_and_resumed_as_files_are(place, tmp_path):
    directory, options = place
    with run(directory, **options) as ckpt:
        assert ckpt.resume().path is None
        for step, score in enumerate([1, 5, 2, 3]):
            save(ckpt, step, score)
            if step == 0:
                ckpt.pin(0)
        save(ckpt, 3, 3, value=30)
        assert steps(ckpt) == [0, 1, 3]
    assert not os.listdir(tmp_path / "tmp")
    with run(directory, **options) as ckpt:
        resumed = ckpt.resume()
        assert (resumed.next_step, resumed.metrics) == (4, {"score": 3})
        assert (resumed.path.name, value_in(resumed.path)) == ("step_3", 30)
        assert (resumed.path / "assets").is_dir()
        assert value_in(ckpt.resume("best").path) == 1
        assert value_in(ckpt.resume(f"{directory}/latest").path) == 30
    assert [c.step for c in tools.ls(directory, **options).checkpoints] == [0, 1, 3]
    assert {result.status for result in tools.verify(directory, **options)} == {"ok"}


def test_nothing_imports_torch_or_leaves_temporary_files(tmp_path):
    code = """
        import sys, ckptreg
        for last in (4, 8):
            with ckptreg.Checkpointer(sys.argv[1], {}, plugins=["softgroup"]) as ckpt:
                for step in range(ckpt.resume().next_step, last):
                    with ckpt.save_folder(step, metrics={"loss": 0.1}) as path:
                        (path / "weights").write_text(str(step))
        assert "torch" not in sys.modules
    """
    python(code, tmp_path)
    (temporary := tmp_path / ".tmp").mkdir()
    python(code, "memory://run", env={"TMPDIR": str(temporary)})
    assert not os.listdir(temporary)
    assert names(tmp_path) == [*(f"epoch_{step}.pth" for step in (1, 2, 4, 7)), "latest.pth"]
    manifest = torch.load(tmp_path / "latest.pth/manifest.pth", weights_only=True)
    assert (manifest["epoch"], manifest["ckptreg"]["format"]) == (7, 2)


@pytest.mark.parametrize("first", ["file", "folder"])
def test_a_kill_while_a_file_and_a_folder_swap_leaves_the_step_to_resume(first, tmp_path):
    def save_as(kind, ckpt, value):
        fill(state, value)
        save(ckpt, 1) if kind == "folder" else ckpt.save(1)

    def swap(directory, number):
        ckpt = run(directory, state)
        ckpt.resume()
        with faults.fault_at(number, faults.die):
            save_as("file" if first == "folder" else "folder", ckpt, 2)

    state = small()
    with faults.surroundings("default"):
        for number in itertools.count():
            with run(directory := tmp_path / str(number), state) as ckpt:
                save_as(first, ckpt, 1)
            status = faults.outcome(faults.fork(lambda: swap(directory, number)))  # noqa: B023
            assert status in (0, -signal.SIGKILL)
            assert status or hidden(directory) == []
            fill(state, 0)
            with run(directory, state) as ckpt:
                assert ckpt.resume().step == 1
                assert filled_with(state) in ((1, 2) if status else (2,))
                ckpt.save(2, {"score": 1.0})
            assert hidden(directory) == []
            if status == 0:
                break


@pytest.mark.parametrize("background", [False, True])
def test_state_goes_into_the_manifest(tmp_path, background):
    state = small()
    with run(tmp_path, state, background=background) as ckpt:
        fill(state, 7)
        save(ckpt, 1)
        fill(state, 8)
        assert (value_in(ckpt.resume().path), filled_with(state)) == (1, 7)
    with run(tmp_path) as ckpt, pytest.raises(ckptreg.MismatchError, match="state is empty"):
        ckpt.resume()


def test_plugins_save_mark_and_resume_with_an_empty_state(tmp_path):
    with run(tmp_path, plugins=[Counter(), LAST]) as ckpt:
        with ckpt.save_folder(1, extra={"seed": (1, [2])}) as path:
            write(path, 1)
        with pytest.warns(ckptreg.CheckpointWarning, match="negative score"):
            save(ckpt, 2, -1)
    with run(tmp_path, plugins=[plugin := Counter()]) as ckpt:
        with pytest.warns(ckptreg.CheckpointWarning, match="is marked"):
            resumed = ckpt.resume()
        assert (resumed.step, resumed.extra["seed"]) == (1, (1, [2]))
        assert (plugin.saves, plugin.found) == (1, "after 1")


def flip(path):
    path.write_bytes(bytes([path.read_bytes()[0] ^ 1]) + path.read_bytes()[1:])


@pytest.mark.parametrize("name", ["weights", "inner/deep/état [0]", "manifest.pth"])
@pytest.mark.parametrize("damage", [flip, Path.unlink, lambda path: path.write_bytes(b"")])
def test_damage_to_any_file_falls_back(tmp_path, name, damage):
    with run(tmp_path, plugins=[]) as ckpt:
        save(ckpt, 1)
        save(ckpt, 2)
    damage(tmp_path / "step_2" / name)
    assert [Path(r.path).name for r in tools.verify(tmp_path) if not r.sound] == ["step_2"]
    with run(tmp_path, plugins=[]) as ckpt:
        with pytest.warns(ckptreg.CheckpointWarning, match="Using step_1"):
            assert value_in(ckpt.resume().path) == 1
        with pytest.warns(ckptreg.CheckpointWarning, match="set_aside"):
            save(ckpt, 2, value=20)
        assert value_in(ckpt.resume().path) == 20
    assert len(list(tmp_path.glob("set_aside/*/step_2/empty file"))) == 1


@pytest.mark.parametrize(
    ("mistake", "error", "match"),
    [
        (lambda path, ckpt: 1 / 0, ZeroDivisionError, "division"),
        (lambda path, ckpt: (path / "no files").mkdir(), ckptreg.ConfigError, "No file"),
        (lambda path, ckpt: (path / "a").symlink_to(path), ckptreg.ConfigError, "'a'.*a link"),
        (lambda path, ckpt: (path / "manifest.pth").touch(), ckptreg.ConfigError, "manifest.pth"),
        (lambda path, ckpt: ckpt.pin(1), ckptreg.ConfigError, "cannot be changed"),
        (lambda path, ckpt: save(ckpt, 3), ckptreg.ConfigError, "inside a save"),
        (lambda path, ckpt: ckpt.save(3), ckptreg.ConfigError, "state is empty"),
    ],
)
def test_a_mistake_in_the_block_leaves_no_checkpoint(tmp_path, mistake, error, match):
    with run(tmp_path, plugins=[LAST]) as ckpt:
        save(ckpt, 1)
        with pytest.raises(error, match=match), ckpt.save_folder(2) as path:
            mistake(path, ckpt)
        assert (names(tmp_path), hidden(tmp_path)) == (["latest", "step_1"], [])
        save(ckpt, 2)


def test_only_plain_data_goes_with_an_empty_state(tmp_path):
    refusal = pytest.raises(ckptreg.ConfigError, match=r"a\['b'\]\[0\].*a Tensor")
    with (
        run(tmp_path) as ckpt,
        refusal,
        ckpt.save_folder(1, None, {"a": {"b": [torch.ones(1)]}}) as path,
    ):
        write(path, 1)
    assert names(tmp_path) == hidden(tmp_path) == []


def test_a_signal_stops_the_job_once_the_folder_is_published(tmp_path):
    ckpt = run(tmp_path, plugins=[], preemption=True)
    with pytest.raises(ckptreg.Preempted), ckpt.save_folder(1) as path:  # noqa: PT012
        signal.raise_signal(signal.SIGTERM)
        write(path, 1)
    assert value_in(tmp_path / "latest") == 1


@pytest.mark.slow
@pytest.mark.parametrize("policy", ["default", "no_symlinks"])
@pytest.mark.parametrize("step", [1, 2], ids=["the same step", "the next step"])
def test_a_kill_at_any_operation_leaves_the_old_folder_or_the_new(tmp_path, policy, step):
    def job():
        with run(directory) as ckpt:
            ckpt.resume()
            with faults.fault_at(number, faults.die):
                save(ckpt, step, 2, value=20)

    with faults.surroundings(policy):
        with run(tmp_path / "start") as ckpt:
            save(ckpt, 1, 1)
        found = set()
        for number in itertools.count():
            directory = shutil.copytree(tmp_path / "start", tmp_path / str(number), symlinks=True)
            status = faults.outcome(faults.fork(job))
            assert status in (0, -signal.SIGKILL)
            with run(directory) as ckpt:
                found.add(value_in(ckpt.resume().path))
                save(ckpt, 3, 3)
                assert value_in(directory / "best") == value_in(directory / "latest") == 3
                assert (steps(ckpt), hidden(directory)) == ([3], [])
            if status == 0:
                break
    assert found == {1, 20}


@pytest.mark.parametrize("step", [1, 2], ids=["the same step", "the next step"])
@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::ckptreg.CheckpointWarning")
def test_a_store_that_fails_from_any_request_on_leaves_the_old_or_the_new(tmp_path, step):
    from fsspec.implementations.memory import MemoryFileSystem

    def failing(real):
        def request(self, path, *args, **kwargs):
            changes = real.__name__ != "_open" or "rb" not in (*args, *kwargs.values())
            if changes and "lease" not in path and next(requests) >= number:
                raise OSError("the connection is down")
            return real(self, path, *args, **kwargs)

        return request

    found, done, plain = set(), False, ckptreg.Layout("step_{step}", latest=None, best=None)
    for number in itertools.count():
        url, requests = f"memory://{tmp_path.name}/{number}", itertools.count()
        with ckptreg.Checkpointer(url, {}, plugins=[LAST], layout=plain) as ckpt:
            save(ckpt, 1)
            with pytest.MonkeyPatch.context() as patch:
                for name in ("_open", "rm_file"):
                    patch.setattr(MemoryFileSystem, name, failing(getattr(MemoryFileSystem, name)))
                try:
                    save(ckpt, step, value=20)
                    done = True
                except ckptreg.StorageError:
                    pass
        with ckptreg.Checkpointer(url, {}, plugins=[LAST], layout=plain) as ckpt:
            found.add(value_in(ckpt.resume().path))
            save(ckpt, 3)
        left = {path.split("/")[3] for path in MemoryFileSystem().find(url)}
        assert {name for name in left if not name.startswith(".ckptreg.")} == {"step_3"}, number
        if done:
            break
    assert found == {1, 20}


def write_on_ranks(rank, directory, options, temporary):
    if temporary:  # As on two nodes, which share no temporary files.
        os.makedirs(temporary := f"{temporary}/{rank}")
        os.chdir(temporary)
        tempfile.tempdir = "."
    state = small()
    with run(directory, state, [LAST], **options) as ckpt:
        for step in (1, 2):
            torch.manual_seed(rank)
            with ckpt.save_folder(step) as path:
                (path / f"rank_{rank}").write_text(f"{rank} at {step}")
        try:
            with ckpt.save_folder(3) as path:
                (path / f"rank_{rank}").touch()
                torch.distributed.barrier()
                assert 1 / rank
        except (ZeroDivisionError, ckptreg.CheckpointError) as error:
            failure = type(error).__name__
        torch.manual_seed(9)
        path = ckpt.resume().path
        held = {file.name: file.read_text() for file in path.glob("rank_*")}
        torch.distributed.barrier()
        return held, torch.initial_seed(), failure


@pytest.mark.slow
@pytest.mark.parametrize("where", ["disk", "s3 on one node", "s3 on two nodes"])
def test_every_rank_writes_into_the_folder(where, tmp_path, request):
    directory, options = tmp_path, {}
    if where != "disk":
        directory = f"s3://runs/{tmp_path.name}"
        options = {"storage_options": request.getfixturevalue("s3").options}
    held = {"rank_0": "0 at 2", "rank_1": "1 at 2"}
    results = on_ranks(2, write_on_ranks, directory, options, "two" in where and tmp_path)
    assert results == [(held, 0, "ZeroDivisionError"), (held, 1, "CheckpointError")]


def test_a_frozen_run_of_folders_resumes_and_carries_on(tmp_path):
    directory = shutil.copytree(DATA / "format2/folders", tmp_path / "run", symlinks=True)
    with run(directory, plugins=[plugin := Counter(), LAST, BEST]) as ckpt:
        resumed = ckpt.resume()
        assert (resumed.step, resumed.metrics, plugin.saves) == (3, {"score": 2}, 3)
        assert (resumed.path / "inner/weights").read_text() == "3"
        save(ckpt, 4)
        assert steps(ckpt) == [2, 4]


if __name__ == "__main__":  # This made the frozen run. Never write it again.
    with run(sys.argv[1], plugins=[Counter(), LAST, BEST]) as frozen:
        for number, result in [(1, 1), (2, 3), (3, 2)]:
            with frozen.save_folder(number, {"score": result}) as folder:
                (folder / "inner").mkdir()
                (folder / "inner/weights").write_text(str(number))
    Path(sys.argv[1], ".ckptreg.lock").unlink()
