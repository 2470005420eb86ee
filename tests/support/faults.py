"""Runs under every kind of layout, and ways to fail or kill them at a file operation."""

import errno
import gc
import os
import signal
import traceback
import warnings
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from fsspec.implementations.memory import MemoryFileSystem

import ckptreg

BEST = {"type": "keep_best", "metric": "score", "mode": "max"}
LAST = {"type": "keep_last", "n": 1}
POINTER = ckptreg.Layout(
    "epoch_{step}.pth",
    latest="last_checkpoint",
    latest_kind="pointer",
    best="best_{metric}_epoch_{step}.pth",
    best_kind="file",
    best_omits=("optimizer",),
)
POLICIES = {
    "default": ([LAST, BEST], None),
    "no_symlinks": ([LAST, BEST], None),
    "swin": ([{"type": "swin", "metric": "score"}], None),
    "ovsegmentor": ([{"type": "ovsegmentor", "metric": "score", "every": 3}], None),
    "softgroup": (["softgroup"], None),
    "xclip": ([{"type": "xclip", "metric": "score"}], None),
    "pointer": ([LAST, BEST], POINTER),
}
OPERATIONS = ["open", "write", "posix_fallocate", "ftruncate", "fsync", "replace", "symlink"]
OPERATIONS += ["unlink", "mkdir"]


@dataclass
class Run:
    """A Checkpointer whose weights are all one number, which says what save they are from."""

    directory: os.PathLike
    policy: str = "default"
    background: bool = False
    size: int = 4

    def __post_init__(self):
        self.model = torch.nn.ParameterDict({"w": torch.nn.Parameter(torch.zeros(self.size))})
        state = {"model": self.model, "optimizer": torch.optim.SGD(self.model.parameters(), 0.1)}
        plugins, layout = POLICIES[self.policy]
        self.ckpt = ckptreg.Checkpointer(
            self.directory, state, plugins=plugins, layout=layout, background=self.background
        )

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.ckpt.close()

    def save(self, step, score=None, value=None, **options):
        self.model["w"].data.fill_(step if value is None else value)
        saved = self.ckpt.save(step, None if score is None else {"score": score}, **options)
        self.ckpt.wait()
        return saved

    def record(self, step, score):
        self.ckpt.record_metrics(step, {"score": score})

    def resume(self, *source):
        return self.ckpt.resume(*source).step, _only(self.model["w"].data)

    def assert_names_right(self):
        layout, history = self.ckpt.layout, self.ckpt.history
        if layout.latest:
            latest = self.directory / layout.latest
            latest = latest.read_text() if layout.latest_kind == "pointer" else latest
            assert value_in(latest) == value_in(history[-1].path)
        bests = [path for path in self.directory.iterdir() if path.name.startswith("best")]
        if layout.best and (best := history.best("score")):
            assert [path.name for path in bests] == [layout.best_name("score", best.step)]
            assert value_in(bests[0]) == value_in(best.path)
        assert not list(self.directory.glob(".ckptreg-tmp*"))


def _only(tensor):
    assert tensor.min() == tensor.max()
    return tensor[0].item()


def value_in(path):
    data = ckptreg.read(path)
    return _only(data.get("model", data.get("net"))["w"])


def values_under(directory):
    """Which saves still have a file, here or set aside."""
    return {value_in(path) for path in directory.rglob("*.pth") if not path.is_symlink()}


@contextmanager
def surroundings(policy):
    """Ignore the warnings that a crash calls for, and take symlinks away if the policy says so."""

    def refuse(*args, **kwargs):
        raise OSError(errno.EOPNOTSUPP, "Operation not supported")

    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings():
        warnings.simplefilter("ignore", ckptreg.CheckpointWarning)
        patch.setattr(os, "fsync", lambda fd: None)  # A kill cannot tell, and it takes long.
        if policy == "no_symlinks":
            patch.setattr(os, "symlink", refuse)
        yield


@contextmanager
def before_each_operation(call):
    def watched(name, real):
        def operation(*args, **kwargs):
            call(name, *args)
            return real(*args, **kwargs)

        return operation

    with pytest.MonkeyPatch.context() as patch:
        for name in OPERATIONS:
            if hasattr(os, name):
                patch.setattr(os, name, watched(name, getattr(os, name)))
        yield


@contextmanager
def fault_at(number, fault):
    """Strike at one operation. Gives the names of those that were reached."""
    reached = []

    def count(name, *args):
        reached.append(name)
        if len(reached) == number + 1:
            fault()

    with before_each_operation(count):
        yield reached


@contextmanager
def before_each_look(call):
    """Call with the path, before a file on a disk is opened for reading or a folder is listed."""
    real_open, real_scandir = Path.open, os.scandir

    def open_(path, mode="r", *args, **kwargs):
        if mode == "rb":
            call(str(path))
        return real_open(path, mode, *args, **kwargs)

    def scandir(path):
        call(str(path))
        return real_scandir(path)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Path, "open", open_)
        patch.setattr(os, "scandir", scandir)
        yield


@contextmanager
def before_each_look_in_memory(call):
    """The same for `memory://`, which lists in reverse here, as step_10 comes before step_9."""
    real_open, real_ls = MemoryFileSystem.open, MemoryFileSystem.ls

    def open_(fs, path, mode="rb", *args, **kwargs):
        if mode == "rb":
            call(path)
        return real_open(fs, path, mode, *args, **kwargs)

    def ls(fs, path, detail=True, **kwargs):
        call(path)
        entries = sorted(real_ls(fs, path, True, **kwargs), key=lambda entry: entry["name"])
        return [entry if detail else entry["name"] for entry in reversed(entries)]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(MemoryFileSystem, "open", open_)
        patch.setattr(MemoryFileSystem, "ls", ls)
        yield


def refuse_locks(monkeypatch, code=errno.ENOLCK):
    """Be a file system that has no locks."""

    def refuse(*args):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr("portalocker.portalocker.LOCKER", refuse)


def no_space():
    raise OSError(errno.ENOSPC, "No space left on device")


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def fork(job):
    """Run a job in a child of this warm process. Its exit status says whether it raised."""
    if pid := os.fork():
        return pid
    try:
        gc.freeze()  # Or the first collection would copy the parent's whole heap.
        job()
        os._exit(0)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def outcome(pid):
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
