"""Full and read-only disks, second writers and dead writers."""

import errno
import os
import signal

import pytest

import ckptreg
from support import faults
from support.faults import Run, fork, outcome

fcntl = pytest.importorskip("fcntl")
resource = pytest.importorskip("resource")


@pytest.fixture(autouse=True)
def _impatient(monkeypatch):
    monkeypatch.setattr("ckptreg._storage.lock._PATIENCE", 0.05)


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("size", [2**12, 2**21 + 1])
def test_a_write_that_the_system_cuts_off(size, background, tmp_path):
    def job():
        with Run(tmp_path, background=background, size=size) as run:
            run.save(0)
            before, limits = sorted(os.listdir(tmp_path)), resource.getrlimit(resource.RLIMIT_FSIZE)
            resource.setrlimit(resource.RLIMIT_FSIZE, (size * 2, limits[1]))
            with pytest.raises(ckptreg.StorageError, match="step_1.pth"):
                run.save(1)
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
            assert sorted(os.listdir(tmp_path)) == before
            assert run.resume() == (0, 0)
            run.save(1)

    assert outcome(fork(job)) == 0
    assert Run(tmp_path, size=size).resume() == (1, 1)


def test_a_resume_stands_on_a_full_disk(tmp_path):
    with Run(tmp_path) as run:
        run.save(0)
    (tmp_path / "latest.pth").unlink()
    with faults.fault_at(0, faults.no_space), pytest.warns(ckptreg.CheckpointWarning, match="tidy"):
        assert Run(tmp_path).resume() == (0, 0)


def test_a_read_only_directory_resumes_and_refuses_to_save(tmp_path):
    def job():
        if os.getuid() == 0:  # Who may write anywhere.
            os.chroot(tmp_path)
            os.setuid(65534)
        run = Run(type(tmp_path)("/") if root else tmp_path)
        assert run.resume() == run.resume("best") == (0, 0)
        with pytest.raises(ckptreg.StorageError, match="permissions"):
            run.save(1)

    root = os.getuid() == 0
    with Run(tmp_path) as run:
        run.save(0, 0.5), run.resume()
    (tmp_path / "latest.pth").unlink()
    for path in [*tmp_path.iterdir(), tmp_path]:
        path.chmod(0o555)
    try:
        assert outcome(fork(job)) == 0
    finally:
        tmp_path.chmod(0o700)


def test_a_second_writer_is_refused_and_a_reader_is_not(tmp_path):
    def second():
        other = Run(tmp_path)
        assert other.resume() == other.resume("best") == (0, 0)
        for attempt in (other, run):  # A forked worker's copy is a second writer too.
            with pytest.raises(ckptreg.DirectoryBusyError, match="Another run"):
                attempt.save(5)
        run.ckpt.close()

    with Run(tmp_path) as run:
        run.save(0, 0.5)
        assert outcome(fork(second)) == outcome(fork(second)) == 0
        run.save(1)
    assert outcome(fork(lambda: Run(tmp_path).save(2))) == 0


def test_two_writers_do_not_both_go_on_once_the_lock_file_is_removed(tmp_path):
    lock = tmp_path / ".ckptreg.lock"
    with Run(tmp_path) as run:
        run.save(0)
        lock.unlink()
        with lock.open("w") as theirs:
            fcntl.flock(theirs, fcntl.LOCK_EX)
            with pytest.raises(ckptreg.DirectoryBusyError):
                run.save(1)


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK])
def test_a_file_system_with_no_locks_only_warns(code, tmp_path, monkeypatch):
    def refuse(*args):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "flock", refuse)
    with Run(tmp_path) as run:
        with pytest.warns(ckptreg.CheckpointWarning, match="no locks"):
            run.save(0)
        run.save(1)
    assert Run(tmp_path).resume() == (1, 1)


def test_a_dead_writer_blocks_nobody_although_its_workers_live(tmp_path):
    def worker():
        os.close(leave)
        os.write(started, b".")
        os.read(stay, 1)

    def writer():
        run = Run(tmp_path)
        run.save(0)
        fork(worker)
        os.read(has_started, 1)
        faults.die()

    (stay, leave), (has_started, started) = os.pipe(), os.pipe()
    try:
        assert outcome(fork(writer)) == -signal.SIGKILL
        with Run(tmp_path) as run:
            assert run.resume() == (0, 0)
            run.save(1)
    finally:
        for fd in (stay, leave, has_started, started):
            os.close(fd)
