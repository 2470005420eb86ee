"""Full and read-only disks, second writers and dead writers."""

import errno
import os
import signal
import stat
from pathlib import Path

import pytest
import torch

import ckptreg
from ckptreg import tools
from ckptreg._storage.sources import store_at
from support import faults
from support.clocks import skipped_sleeps
from support.faults import Run, fork, outcome

fcntl = pytest.importorskip("fcntl")
resource = pytest.importorskip("resource")


@pytest.fixture(autouse=True)
def _impatient():
    with skipped_sleeps():
        yield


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


def test_a_resume_and_a_save_take_no_needless_look(tmp_path):
    with Run(tmp_path) as run:
        run.save(0, 0.9)
    looks = []
    with Run(tmp_path) as run, faults.before_each_look(looks.append):
        run.resume()
        assert looks.count(str(tmp_path / "step_0.pth")) == 1
        run.save(1, 0.1)
        assert looks.count(str(tmp_path / ".ckptreg.inbox")) == 1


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
def test_a_file_system_with_no_locks_takes_a_lease(code, tmp_path, monkeypatch):
    faults.refuse_locks(monkeypatch, code)
    with Run(tmp_path) as run:
        run.save(0)
        with pytest.raises(ckptreg.DirectoryBusyError):
            store_at(tmp_path).claim(None)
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


@pytest.mark.parametrize("least", [1, 2**18], ids=["the index", "a tensor"])
def test_a_reader_survives_a_handle_that_goes_stale_on_nfs(least, tmp_path, monkeypatch):
    real, later = os.preadv, [1]

    def preadv(fd, views, offset):
        if len(views[0]) >= least and later:
            writer.save(later.pop(), 0.2)
        if not os.fstat(fd).st_nlink:
            raise OSError(errno.ESTALE, "Stale file handle")
        return real(fd, views, offset)

    with Run(tmp_path, size=2**16) as writer:
        writer.save(0, 0.1)
        reader = Run(tmp_path, size=2**16)
        monkeypatch.setattr(os, "preadv", preadv)
        assert reader.resume() == (1, 1)


def test_a_save_waits_for_a_reader_of_a_file_that_windows_will_not_replace(tmp_path, monkeypatch):
    real, refusals = os.replace, [1, 2]

    def replace(path, new):
        if os.path.exists(new) and refusals:
            raise PermissionError(errno.EACCES, f"Access is denied ({refusals.pop()})")
        real(path, new)

    with Run(tmp_path, "ovsegmentor") as run:
        run.save(0, 0.1)
        monkeypatch.setattr(os, "replace", replace)
        run.save(1, 0.2)
    assert not refusals
    assert Run(tmp_path, "ovsegmentor").resume() == (1, 1)


def test_a_file_that_windows_will_not_delete_goes_at_a_later_save(tmp_path, monkeypatch):
    real, in_use = Path.unlink, {"step_0.pth"}

    def unlink(path, **options):
        if path.name in in_use:
            raise PermissionError(errno.EACCES, "The file is being used by another process")
        real(path, **options)

    def save(step):
        run.save(step)
        return sorted(path.name for path in tmp_path.glob("step_*"))

    monkeypatch.setattr(Path, "unlink", unlink)
    state = {"model": torch.nn.Linear(2, 2)}
    with ckptreg.Checkpointer(tmp_path, state, plugins=[faults.LAST]) as run:
        assert list(map(save, range(3)))[-1] == ["step_0.pth", "step_2.pth"]
    with pytest.raises(ckptreg.StorageError, match="another process"):
        tools.prune(tmp_path, plugins=[faults.LAST], delete=True)
    in_use.clear()
    with ckptreg.Checkpointer(tmp_path, state, plugins=[faults.LAST]) as run:
        assert save(run.resume().next_step) == ["step_3.pth"]


@pytest.mark.parametrize("policy", ["ovsegmentor", "no_symlinks"])
def test_a_name_that_stays_in_use_costs_neither_the_save_nor_the_best(
    policy, tmp_path, monkeypatch
):
    real, in_use = os.replace, set()

    def replace(path, new):
        if new in in_use:
            raise PermissionError(errno.EACCES, "Access is denied")
        real(path, new)

    monkeypatch.setattr(os, "replace", replace)
    with faults.surroundings(policy), Run(tmp_path, policy) as run:
        run.save(0, 0.1)
        in_use.update(tmp_path.glob("*.pth"))
        run.save(1, 0.9)
        run.save(2, 0.2)
        assert Run(tmp_path, policy).resume() == (2, 2)
        in_use.clear()
        run.save(3, 0.3)
    (best,) = tmp_path.glob("best*")
    assert ckptreg.read(best)["ckptreg"]["step"] == 1


@pytest.mark.parametrize("supported", [True, False])
def test_macos_flushes_the_drive_for_the_file_and_its_folder(supported, tmp_path, monkeypatch):
    synced = []

    def sync(how, fd):
        synced.append((how, stat.S_ISDIR(os.fstat(fd).st_mode)))

    def control(fd, command):
        if not (supported and command == 51):
            raise OSError(errno.ENOTSUP, "Operation not supported")
        sync("full", fd)

    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", control)
    monkeypatch.setattr(os, "fsync", lambda fd: sync("plain", fd))
    ckptreg.write({"x": 1}, tmp_path / "x.pth")
    how = "full" if supported else "plain"
    assert synced == [(how, False), (how, True)]
