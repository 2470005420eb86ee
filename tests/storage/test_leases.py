"""Second writers, dead writers and suspended writers, where there is no lock."""

import os
import signal
import socket
import threading
import time

import fsspec
import pytest
from fsspec.implementations.local import LocalFileSystem

import ckptreg
from ckptreg._storage.lock import locks_are_local
from ckptreg._storage.sources import store_at
from support import faults
from support.faults import Run, fork, outcome

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="these tests fork")


class Mounted(LocalFileSystem):
    """A URL that several processes can share, with no server."""

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("mounted://"))


@pytest.fixture(params=["disk without locks", "url"])
def directory(request, tmp_path, monkeypatch):
    if request.param == "url":
        fsspec.register_implementation("mounted", Mounted, clobber=True)
        return f"mounted://{tmp_path}"
    faults.refuse_locks(monkeypatch)
    return tmp_path


def on_another_machine(job, lease_seconds):
    """Start a job whose process this one cannot see."""

    def elsewhere():
        socket.gethostname = lambda: "node-b"
        os.environ["CKPTREG_LEASE_SECONDS"] = str(lease_seconds)
        job()

    return fork(elsewhere)


def wait_until_stopped(pid):
    assert os.WIFSTOPPED(os.waitpid(pid, os.WUNTRACED)[1])


def save_and_die(directory):
    (run := Run(directory)).save(0)
    assert run.ckpt.history
    faults.die()


def test_a_second_process_is_refused_until_the_first_closes(directory):
    def second():
        for attempt in (Run(directory), run):  # A forked worker's copy is a second writer too.
            with pytest.raises(ckptreg.DirectoryBusyError, match="Another run"):
                attempt.save(5)
            attempt.ckpt.close()

    def third():
        (other := Run(directory)).resume()
        other.save(2)

    with Run(directory) as run:
        run.save(0)
        assert outcome(fork(second)) == outcome(fork(second)) == 0
        run.save(1)
    assert outcome(fork(third)) == 0


def test_a_job_that_is_requeued_on_the_same_machine_does_not_wait(directory, monkeypatch):
    monkeypatch.setenv("CKPTREG_LEASE_SECONDS", "1e6")
    dead = fork(lambda: save_and_die(directory))
    os.waitid(os.P_PID, dead, os.WEXITED | os.WNOWAIT)  # Its parent has not yet noticed.
    with Run(directory) as run:
        assert run.resume() == (0, 0)
        run.save(1)
    assert outcome(dead) == -signal.SIGKILL


def test_a_job_that_is_requeued_on_another_machine_gets_its_directory(directory):
    assert outcome(on_another_machine(lambda: save_and_die(directory), 0.3)) == -signal.SIGKILL
    with Run(directory) as run:
        assert run.resume() == (0, 0)
        run.save(1)


@pytest.mark.slow
@pytest.mark.parametrize("skew", [-3600, 3600])
def test_a_run_that_seldom_saves_keeps_its_lease_whatever_its_clock_says(skew, directory):
    def live():
        real = time.time
        time.time = lambda: real() + skew
        with Run(directory) as run:
            run.save(0)
            time.sleep(4)
            os.write(tell, b".")
            os.read(hear, 1)
            run.save(1)

    (told, tell), (hear, answer) = os.pipe(), os.pipe()
    pid = on_another_machine(live, 3)
    try:
        os.read(told, 1)
        with pytest.raises(ckptreg.DirectoryBusyError, match="node-b"):
            Run(directory).save(7)
    finally:
        os.write(answer, b".")
    assert outcome(pid) == 0
    for fd in (told, tell, hear, answer):
        os.close(fd)


def test_a_writer_that_was_suspended_in_a_write_changes_nothing_afterwards(directory):
    def pieces():
        yield b"stale"
        os.kill(os.getpid(), signal.SIGSTOP)

    def suspended():
        store = store_at(directory)
        store.claim(None)
        for change in (
            lambda: store.write("a", pieces()),
            lambda: store.delete("a"),
            lambda: store.move("a", "b", folder=False),
            lambda: store.claim(None),
        ):
            with pytest.raises(ckptreg.DirectoryBusyError, match="taken over"):
                change()
        store.release()

    wait_until_stopped(pid := on_another_machine(suspended, 0.3))
    try:
        successor = store_at(directory)
        successor.claim(lambda: None)
        successor.write("a", [b"new"])
    finally:
        os.kill(pid, signal.SIGCONT)
    assert outcome(pid) == 0
    assert successor.read("a") == b"new"
    with pytest.raises(ckptreg.DirectoryBusyError):
        store_at(directory).claim(None)
    successor.release()


@pytest.mark.slow
def test_of_writers_that_start_together_one_gets_the_lease(s3):
    def claim(store):
        barrier.wait()
        try:
            store.claim(None)
            winners.append(store)
        except ckptreg.DirectoryBusyError as error:
            refusals.append(error)

    for _ in range(3):
        winners, refusals, barrier = [], [], threading.Barrier(4)
        stores = [store_at("s3://runs/together", s3.options) for _ in range(4)]
        threads = [threading.Thread(target=claim, args=[store]) for store in stores]
        for action in (threading.Thread.start, threading.Thread.join):
            list(map(action, threads))
        assert (len(winners), len(refusals)) == (1, 3)
        winners[0].release()


def test_an_unclosed_writer_gives_way_on_a_disk_and_once_dropped_in_a_store(directory):
    old, new = Run(directory), Run(directory)
    old.save(0)
    new.resume()
    if "://" in str(directory):
        with pytest.raises(ckptreg.DirectoryBusyError):
            new.save(1)
        del old
    with new:
        new.save(1)


def test_a_run_whose_directory_was_moved_can_claim_the_name_again(directory, tmp_path):
    store = store_at(f"{directory}/run")
    store.claim(None)
    (tmp_path / "run").rename(tmp_path / "moved")
    store.claim(None)
    with pytest.raises(ckptreg.DirectoryBusyError):
        store_at(f"{directory}/run").claim(None)
    store.release()


@pytest.mark.parametrize("elsewhere", [False, True])
def test_a_first_save_waits_for_a_visitor_in_another_process(elsewhere, directory):
    def visit():
        store = store_at(directory)
        store.claim(None)
        os.write(tell, b".")
        time.sleep(0.4)  # Past a renewal, which shows that it is alive.
        store.write("visited", [])
        store.release()

    told, tell = os.pipe()
    pid = on_another_machine(visit, 1.5) if elsewhere else fork(visit)
    os.read(told, 1)
    with Run(directory) as run:
        run.save(0)
        assert "visited" in store_at(directory).list()
    assert outcome(pid) == 0
    for fd in (told, tell):
        os.close(fd)


def test_a_visitor_does_not_wait_for_a_run_on_another_machine(directory, monkeypatch):
    def live():
        (run := Run(directory)).save(0)
        os.kill(os.getpid(), signal.SIGSTOP)
        run.ckpt.close()

    wait_until_stopped(pid := on_another_machine(live, 60))
    monkeypatch.setattr(time, "sleep", pytest.fail)
    try:
        with pytest.raises(ckptreg.DirectoryBusyError, match="node-b"):
            store_at(directory).claim(None)
    finally:
        os.kill(pid, signal.SIGCONT)
    assert outcome(pid) == 0


@pytest.mark.parametrize(
    ("path", "local"),
    [
        ("/home/me", False),
        ("/nfs/run", False),
        ("/nfs/no lock/run", True),
        ("/nfs/no locker", False),
        ("/lustre/run", True),
        ("/bucket/run", True),
    ],
)
def test_locks_that_bind_one_machine_are_recognized(path, local, tmp_path):
    (tmp_path / "mounts").write_text(
        "/dev/sda / ext4 rw 0 0\n"
        "server:/a /nfs nfs4 rw,local_lock=none 0 0\n"
        "server:/b /nfs/no\\040lock nfs rw,nolock,local_lock=all 0 0\n"
        "mds@tcp:/c /lustre lustre rw,localflock 0 0\n"
        "bucket /bucket fuse.gcsfuse rw 0 0\n"
    )
    assert locks_are_local(type(tmp_path)(path), tmp_path / "mounts") == local
