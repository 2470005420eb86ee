"""The fast path: the same bytes, and no lost errors."""

import ctypes
import errno
import os
import re
import shutil
import subprocess
import sys
import zipfile

import pytest
import torch

import ckptreg
from support.runs import assert_same, names

pytestmark = pytest.mark.disk


def large():
    base = torch.arange(5_000_003, dtype=torch.float32)
    return {
        "whole": base,
        "strided": base[::2],
        "rows": base[3:].view(2, -1)[:, 1:],
        "tiny": base[:1],
    }


@pytest.mark.skipif(sys.platform != "linux", reason="direct I/O is used on Linux")
@pytest.mark.parametrize("refusal", [None, "flag", "write", "absent"])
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
        }
        monkeypatch.setattr(*patches[refusal])
    ckptreg.write(large(), tmp_path / "x.pth")
    assert (tmp_path / "x.pth").read_bytes() == (tmp_path / "usual.pth").read_bytes()
    assert_same(torch.load(tmp_path / "x.pth", weights_only=True), large())
    with zipfile.ZipFile(tmp_path / "x.pth") as archive:
        assert archive.testzip() is None


@pytest.mark.skipif(sys.platform != "linux", reason="direct I/O is used on Linux")
def test_a_fork_does_not_copy_memory_that_is_being_written_directly(tmp_path, monkeypatch):
    real, kept_from_children = os.write, []

    def write(fd, view):
        address = ctypes.addressof(ctypes.c_char.from_buffer(view))
        with open("/proc/self/smaps") as file:
            regions = re.findall(r"(?ms)^(\w+)-(\w+) .*?^VmFlags:(.*?)$", file.read())
        (flags,) = (f for start, end, f in regions if int(start, 16) <= address < int(end, 16))
        kept_from_children.append("dc" in flags.split())
        return real(fd, view)

    monkeypatch.setattr(os, "write", write)
    ckptreg.write({"x": torch.ones(2**21 + 1)}, tmp_path / "x.pth")
    assert set(kept_from_children) == {True}


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("cc") or sys.platform != "linux", reason="needs Linux and cc")
def test_a_file_system_that_cannot_reserve_space_is_not_written_block_by_block(tmp_path):
    """As NFS before 4.2. There, glibc's posix_fallocate writes to every block."""
    source = """
        #include <errno.h>
        #include <stdlib.h>
        int fallocate64(void) { errno = EOPNOTSUPP; return -1; }
        int posix_fallocate(void) { abort(); }
        int posix_fallocate64(void) { abort(); }
    """
    build = ["cc", "-shared", "-fPIC", "-x", "c", "-o", tmp_path / "nfs.so", "-"]
    subprocess.run(build, input=source, text=True, check=True)
    job = "import sys, torch, ckptreg; ckptreg.write({'x': torch.ones(2**22)}, sys.argv[1])"
    environment = os.environ | {"LD_PRELOAD": str(tmp_path / "nfs.so")}
    subprocess.run([sys.executable, "-c", job, tmp_path / "x.pth"], env=environment, check=True)
    assert ckptreg.read(tmp_path / "x.pth")["x"].sum() == 2**22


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
