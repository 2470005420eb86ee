"""A resume from a file that is not cached: the same state and the same checks, past the cache."""

import errno
import os
import sys

import pytest
import torch
from torch import nn

import ckptreg
from support.runs import assert_same, snapshot

pytestmark = [
    pytest.mark.disk,
    pytest.mark.skipif(sys.platform != "linux", reason="direct I/O is used on Linux"),
]

LARGE = 2**26


def model():
    """Its tensors start and end at odd places in the blocks, and one is too small to go direct."""
    sizes = (LARGE // 4 + 3, 7, 2**18 + 1021, 2**16)
    return nn.ParameterList(torch.rand(size) for size in sizes)


def leave_the_cache(path):
    with open(path, "rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


@pytest.fixture
def saved(tmp_path):
    if not os.major(tmp_path.stat().st_dev):
        pytest.skip("the temporary folder is not on a drive")
    state = {"model": model()}
    with ckptreg.Checkpointer(tmp_path, state) as ckpt:
        path = ckpt.save(0).path
    leave_the_cache(path)
    return path, snapshot(state)


@pytest.fixture
def direct_reads(monkeypatch):
    """The size of each direct read. A function in its `fault` is called before each."""
    import fcntl

    class Sizes(list):
        fault = staticmethod(lambda: None)

    def preadv(fd, views, *rest):
        if not fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_DIRECT:
            return real(fd, views, *rest)
        sizes.fault()
        sizes.append(count := real(fd, views, *rest))
        return count

    real, sizes = os.preadv, Sizes()
    monkeypatch.setattr(os, "preadv", preadv)
    return sizes


def resumed(path):
    state = {"model": model()}
    with ckptreg.Checkpointer(path.parent, state) as ckpt:
        ckpt.resume(path)
    return snapshot(state)


def test_a_cold_file_is_read_directly_and_leaves_no_descriptor_open(saved, direct_reads):
    path, expected = saved
    descriptors = len(os.listdir("/proc/self/fd"))
    assert_same(resumed(path), expected)
    assert LARGE < sum(direct_reads) < 1.01 * path.stat().st_size
    assert len(os.listdir("/proc/self/fd")) <= descriptors


def test_a_cached_file_is_read_from_the_cache(saved, direct_reads):
    path, expected = saved
    path.read_bytes()
    assert_same(resumed(path), expected)
    assert direct_reads == []


def test_a_warm_start_fills_the_cache_for_the_next_one(saved, direct_reads):
    ckptreg.load_weights(model(), saved[0])
    assert direct_reads == []


def test_a_file_system_that_refuses_a_direct_read_gives_the_same_state(saved, direct_reads):
    def refuse():
        raise OSError(errno.EINVAL, "Invalid argument")

    direct_reads.fault = refuse
    assert_same(resumed(saved[0]), saved[1])


def test_a_flipped_bit_is_found(saved, direct_reads):
    with open(saved[0], "r+b") as file:
        file.seek(LARGE // 2)
        byte = file.read(1)[0]
        file.seek(LARGE // 2)
        file.write(bytes([byte ^ 1]))
    leave_the_cache(saved[0])
    with pytest.raises(ckptreg.CorruptCheckpointError, match="checksum"):
        resumed(saved[0])
    assert sum(direct_reads) > LARGE


def test_a_file_that_is_cut_short_during_the_read(saved, direct_reads):
    direct_reads.fault = lambda: len(direct_reads) > 4 and os.truncate(saved[0], LARGE // 2 + 5)
    with pytest.raises(ckptreg.CorruptCheckpointError, match="shorter"):
        resumed(saved[0])


def test_a_failing_drive_is_not_taken_for_damage(saved, direct_reads):
    def fail():
        if len(direct_reads) > 4:
            raise OSError(errno.EIO, "Input/output error")

    direct_reads.fault = fail
    with pytest.raises(ckptreg.StorageError, match="Input/output"):
        resumed(saved[0])


def test_a_drive_that_fails_at_the_first_direct_read_is_a_storage_error(saved, direct_reads):
    def fail():
        raise OSError(errno.EIO, "Input/output error")

    direct_reads.fault = fail
    with pytest.raises(ckptreg.StorageError, match="Input/output"):
        resumed(saved[0])


@pytest.mark.parametrize("code", [errno.EMFILE, errno.EPERM])
def test_a_file_that_cannot_be_opened_twice_is_read_through_the_cache(code, saved, monkeypatch):
    def open_once(path, *args, **options):
        if str(path).startswith("/proc/self/fd/"):
            raise OSError(code, os.strerror(code))
        return real(path, *args, **options)

    real = os.open
    monkeypatch.setattr(os, "open", open_once)
    assert_same(resumed(saved[0]), saved[1])
