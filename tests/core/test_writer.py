"""The fast path and background saves: the same bytes, and no lost errors."""

import errno
import os
import sys
import threading
import zipfile

import pytest
import torch

import ckptreg
from support.runs import assert_same, fill, names, python, snapshot, steps, train, training


@pytest.fixture
def slow_disk(monkeypatch):
    """Holds each background write at its start, until the event is set."""
    go, real = threading.Event(), os.open

    def held(*args, **kwargs):
        if threading.current_thread() is not threading.main_thread():
            assert go.wait(60)
        return real(*args, **kwargs)

    monkeypatch.setattr(os, "open", held)
    yield go
    go.set()


CUDA = pytest.param(
    "cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
)


@pytest.mark.parametrize("device", ["cpu", CUDA])
def test_later_training_never_leaks_into_a_background_save(device, tmp_path, slow_disk):
    state, notes = train(training(torch.nn.Linear(512, 512).to(device))), {"seen": [1]}
    with ckptreg.Checkpointer(tmp_path, state, background=True) as ckpt:
        for step in range(2):  # The second goes through the first one's buffers.
            slow_disk.clear()
            fill(state, step)
            expected = snapshot(state)
            path = ckpt.save(step, extra=notes).path
            fill(train(state), 7)
            notes["seen"].append(2)
            assert not path.exists()
            slow_disk.set()
            ckpt.wait()
            stored = torch.load(path, weights_only=True)
            for name in state:
                torch.testing.assert_close(
                    stored[name].get("state", stored[name]),
                    expected[name].get("state", expected[name]),
                    rtol=0,
                    atol=0,
                    check_device=False,
                )
            assert stored["seen"] == notes["seen"][:-1]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
@pytest.mark.parametrize("background", [False, True])
def test_a_save_waits_for_the_work_queued_on_the_training_stream(background, tmp_path):
    model = torch.nn.Linear(4096, 4096).cuda()
    with ckptreg.Checkpointer(tmp_path, {"model": model}, background=background) as ckpt:
        with torch.cuda.stream(torch.cuda.Stream()), torch.no_grad():
            for _ in range(50):
                model.weight @ model.weight
            model.weight.fill_(1)
            path = ckpt.save(0).path
        fill({"model": model}, 2)
    assert ckptreg.read(path)["model"]["weight"].eq(1).all()


@pytest.mark.parametrize("call", [lambda c: c.wait(), lambda c: c.close(), lambda c: c.save(2)])
def test_a_background_error_is_raised_once_by_the_next_call(call, tmp_path, monkeypatch):
    def full(fd):
        raise OSError(errno.ENOSPC, "No space left on device")

    with ckptreg.Checkpointer(tmp_path, training(), background=True) as ckpt:
        ckpt.save(0)
        ckpt.wait()
        monkeypatch.setattr(os, "fsync", full)
        ckpt.save(1)
        assert steps(ckpt) == [0]
        with pytest.raises(ckptreg.StorageError, match="step_1.pth: No space"):
            call(ckpt)


def test_a_normal_exit_waits_for_the_write_and_reports_its_failure(tmp_path):
    code = """
        import os, sys, threading, torch, ckptreg
        real = os.open
        def late(*args, **kwargs):
            if threading.current_thread().name == "ckptreg":
                threading.main_thread().join()
            return real(*args, **kwargs)
        os.open = late
        class Failing:
            @ckptreg.hookimpl
            def after_save(self):
                raise KeyError("the uploader")
        state = {"model": torch.nn.Linear(2048, 2048)}
        ckptreg.Checkpointer(sys.argv[1], state, plugins=[Failing()], background=True).save(0)
    """
    assert "the uploader" in python(code, tmp_path, check=False).stderr
    assert ckptreg.read(tmp_path / "latest.pth")["model"]["weight"].shape == (2048, 2048)


def large():
    base = torch.arange(5_000_003, dtype=torch.float32)
    return {
        "whole": base,
        "strided": base[::2],
        "rows": base[3:].view(2, -1)[:, 1:],
        "tiny": base[:1],
    }


@pytest.mark.skipif(sys.platform != "linux", reason="direct I/O is used on Linux")
@pytest.mark.parametrize("refusal", [None, "flag", "write", "reserve", "absent"])
def test_the_same_bytes_with_and_without_direct_io(refusal, tmp_path, monkeypatch):
    import fcntl

    ckptreg.write(large(), tmp_path / "usual.pth")
    control, write = fcntl.fcntl, os.write

    def refuse(*args):
        raise OSError(errno.EINVAL, "Invalid argument")

    def no_flag(fd, command, flags=0):
        return refuse() if flags & os.O_DIRECT else control(fd, command, flags)

    def no_direct_write(fd, data):
        return refuse() if control(fd, fcntl.F_GETFL) & os.O_DIRECT else write(fd, data[:3_000_001])

    if refusal == "absent":
        monkeypatch.delattr(os, "O_DIRECT")
    elif refusal:
        patches = {
            "flag": (fcntl, "fcntl", no_flag),
            "write": (os, "write", no_direct_write),
            "reserve": (os, "posix_fallocate", refuse),
        }
        monkeypatch.setattr(*patches[refusal])
    ckptreg.write(large(), tmp_path / "x.pth")
    assert (tmp_path / "x.pth").read_bytes() == (tmp_path / "usual.pth").read_bytes()
    assert_same(torch.load(tmp_path / "x.pth", weights_only=True), large())
    with zipfile.ZipFile(tmp_path / "x.pth") as archive:
        assert archive.testzip() is None


def test_a_failed_write_on_the_disk_thread_reaches_the_caller(tmp_path, monkeypatch):
    def fail(fd, data):
        raise OSError(errno.EIO, "Input/output error")

    monkeypatch.setattr(os, "write", fail)
    with pytest.raises(ckptreg.StorageError, match="Input/output"):
        ckptreg.write(large(), tmp_path / "x.pth")
    assert os.listdir(tmp_path) == []


@pytest.mark.slow
def test_more_records_than_an_old_zip_can_count(tmp_path):
    ckptreg.write({"x": [torch.tensor(i) for i in range(66_000)]}, tmp_path / "x.pth")
    for loaded in (
        torch.load(tmp_path / "x.pth", weights_only=True),
        ckptreg.read(tmp_path / "x.pth"),
    ):
        assert torch.stack(loaded["x"]).equal(torch.arange(66_000))


@pytest.mark.slow
def test_a_file_and_a_tensor_past_4_gb(tmp_path):
    huge = torch.tensor([3], dtype=torch.uint8).expand(2**32 + 5)
    ckptreg.write({"huge": huge, "after": torch.arange(3)}, tmp_path / "x.pth")
    for load in (
        lambda path: torch.load(path, weights_only=True, mmap=True),
        lambda path: torch.load(path, weights_only=True),
        ckptreg.read,
    ):
        loaded = load(tmp_path / "x.pth")
        assert loaded["huge"].shape == huge.shape
        assert loaded["huge"][[0, 2**32 - 1, -1]].tolist() == [3, 3, 3]
        assert loaded["after"].tolist() == [0, 1, 2]
        del loaded
    (tmp_path / "x.pth").unlink()
    assert names(tmp_path) == []
