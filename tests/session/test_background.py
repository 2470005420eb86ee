"""Background saves: a state that stays as it was, one write at a time, and no lost errors."""

import errno
import itertools
import os
import threading

import pytest
import torch

import ckptreg
from support.runs import fill, python, snapshot, steps, train, training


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


def test_a_ctrl_c_while_waiting_leaves_the_write_in_flight(tmp_path):
    code = """
        import os, signal, sys, threading, pytest, torch, ckptreg
        from support.runs import fill
        signal.signal(signal.SIGINT, signal.default_int_handler)
        real, go = os.open, threading.Event()
        def held(*args, **kwargs):
            if threading.current_thread().name == "ckptreg":
                assert go.wait(60)
            return real(*args, **kwargs)
        os.open = held
        for call, *arguments in [("wait",), ("close",), ("save", 1)]:
            go.clear()
            state = {"model": torch.nn.Linear(2, 2)}
            with ckptreg.Checkpointer(f"{sys.argv[1]}/{call}", state, background=True) as ckpt:
                fill(state, 0)
                ckpt.save(0)
                main = threading.get_ident()
                threading.Timer(0.2, signal.pthread_kill, [main, signal.SIGINT]).start()
                with pytest.raises(KeyboardInterrupt):
                    getattr(ckpt, call)(*arguments)
                fill(state, 1)
                threading.Timer(0.2, go.set).start()
                ckpt.save(1)
    """
    python(code, tmp_path)
    for call, step in itertools.product(["wait", "close", "save"], range(2)):
        assert ckptreg.read(tmp_path / call / f"step_{step}.pth")["model"]["weight"].eq(step).all()


def test_a_thread_that_cannot_start_is_not_waited_for(tmp_path, monkeypatch):
    def refuse(self):
        raise RuntimeError("can't start new thread")

    with ckptreg.Checkpointer(tmp_path, training(), background=True) as ckpt:
        with monkeypatch.context() as patch:
            patch.setattr(threading.Thread, "start", refuse)
            with pytest.raises(RuntimeError, match="new thread"):
                ckpt.save(0)
        ckpt.save(1)
        assert steps(ckpt) == [1]


@pytest.mark.parametrize("process", ["main", "forked"])
def test_a_normal_exit_waits_for_the_write_and_reports_its_failure(process, tmp_path):
    code = """
        import asyncio, multiprocessing, os, sys, threading, time, torch, ckptreg
        Process = multiprocessing.get_context("fork").Process
        real, leaving = os.open, threading.Event()
        def late(*args, **kwargs):
            if threading.current_thread().name == "ckptreg":
                leaving.wait()
                time.sleep(0.1)
                asyncio.run(asyncio.to_thread(int))  # As an upload looks up its host.
            return real(*args, **kwargs)
        os.open = late
        class Failing:
            @ckptreg.hookimpl
            def after_save(self):
                raise KeyError("the uploader")
        def job():
            state = {"model": torch.nn.Linear(2048, 2048)}
            ckptreg.Checkpointer(sys.argv[1], state, plugins=[Failing()], background=True).save(0)
            worker = Process()  # Its exit waits for nothing.
            worker.start()
            worker.join()
            leaving.set()
        if sys.argv[2] == "forked":
            child = Process(target=job)
            child.start()
            child.join()
            sys.exit(child.exitcode)
        log = open(sys.argv[1] + "/log", "w")
        log.write("still buffered")
        job()
    """
    done = python(code, tmp_path, process, check=False)
    assert "KeyError: 'the uploader'" in done.stderr
    assert done.returncode == {"main": 120, "forked": 1}[process]
    assert process == "forked" or (tmp_path / "log").read_text() == "still buffered"
    assert ckptreg.read(tmp_path / "latest.pth")["model"]["weight"].shape == (2048, 2048)
