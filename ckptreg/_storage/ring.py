"""The fast path: fill aligned buffers while a thread writes the full ones, past the page cache."""

from __future__ import annotations

import ctypes
import errno
import mmap
import os
import sys
import threading
from collections.abc import Iterable
from queue import SimpleQueue
from typing import Any

if sys.platform == "linux":
    import fcntl

_BLOCK = 4096
_BUFFER = 2**23
_BUFFERS = 4
_REFUSED = (errno.EINVAL, errno.EOPNOTSUPP, errno.ENOSYS)


def write_all(fd: int, pieces: Iterable[Any], size_hint: int) -> None:
    """Write the pieces to a new file. ``size_hint`` is about their total; syncing is not done."""
    if size_hint < _BUFFER:
        with open(fd, "wb", buffering=2**20, closefd=False) as file:
            file.writelines(pieces)
        return
    if _set_direct(fd, True):
        _reserve(fd, size_hint)
    ring = _Ring(fd)
    try:
        size = ring.fill(pieces)
    finally:
        ring.finish()
    os.ftruncate(fd, size)  # Both the reservation and the last, whole block went past the end.


class _Ring:
    # A bare thread, since executors refuse work at exit, just when a last save must finish.

    def __init__(self, fd: int) -> None:
        # Its own, so that a Ctrl-C in `finish` cannot leave it writing to a number that is reused.
        self._fd = os.dup(fd)
        self._error: BaseException | None = None
        self._empty: SimpleQueue[memoryview] = SimpleQueue()
        self._full: SimpleQueue[tuple[memoryview, int] | None] = SimpleQueue()
        self._buffers = [_aligned_buffer() for _ in range(_BUFFERS)]
        for buffer in self._buffers:
            # open(2) forbids direct I/O from memory that a fork copies, and data loaders fork
            # during background saves. Shared memory would do too, but it has no huge pages.
            if not _advise(buffer, "MADV_DONTFORK"):
                _set_direct(fd, False)
            self._empty.put(memoryview(buffer))
        self._thread: threading.Thread | None = threading.Thread(
            target=self._drain,
            name="ckptreg-disk",
            daemon=True,  # Or a Ctrl-C before `finish` is in force would hang the exit.
        )
        try:
            self._thread.start()
        except RuntimeError:  # Python 3.12 starts no thread at exit. Slower, but the same bytes.
            self._thread = None

    def fill(self, pieces: Iterable[Any]) -> int:
        buffer, used, total = self._empty.get(), 0, 0
        for piece in pieces:
            rest = memoryview(piece)
            total += len(rest)
            while used + len(rest) >= _BUFFER:
                buffer[used:], rest = rest[: _BUFFER - used], rest[_BUFFER - used :]
                self._hand_over(buffer, _BUFFER)
                buffer, used = self._empty.get(), 0
                if self._error:
                    return total
            buffer[used : used + len(rest)] = rest
            used += len(rest)
        self._hand_over(buffer, used + -used % _BLOCK)
        return total

    def finish(self) -> None:
        if self._thread:
            self._full.put(None)
            self._thread.join()
        os.close(self._fd)
        for buffer in self._buffers:  # A traceback may keep them, and a child must find them there.
            _advise(buffer, "MADV_DOFORK")
        if self._error:
            raise self._error

    def _hand_over(self, buffer: memoryview, size: int) -> None:
        if self._thread:
            self._full.put((buffer, size))
        else:
            self._flush(buffer, size)

    def _drain(self) -> None:
        while job := self._full.get():
            self._flush(*job)

    def _flush(self, buffer: memoryview, size: int) -> None:
        try:
            if not self._error:
                _write(self._fd, buffer[:size])
        except BaseException as error:  # `finish` raises it in the saving thread.
            self._error = error
        self._empty.put(buffer)


def _aligned_buffer() -> mmap.mmap:
    if sys.platform != "linux":
        return mmap.mmap(-1, _BUFFER)
    buffer = mmap.mmap(-1, _BUFFER, flags=mmap.MAP_PRIVATE)
    _advise(buffer, "MADV_HUGEPAGE")
    return buffer


def _advise(buffer: mmap.mmap, advice: str) -> bool:
    """Give Linux advice about a buffer, and say whether it was taken."""
    if sys.platform != "linux":
        return False
    try:
        buffer.madvise(getattr(mmap, advice))
    except OSError as error:
        if error.errno not in _REFUSED:
            raise
        return False
    return True


def _write(fd: int, view: memoryview) -> None:
    while len(view):
        try:
            view = view[os.write(fd, view) :]
        except OSError as error:
            # Some file systems take the flag, and refuse only the write.
            if error.errno not in _REFUSED or not _set_direct(fd, False):
                raise


def _set_direct(fd: int, wanted: bool) -> bool:
    """Switch direct I/O on or off, and say whether that changed anything."""
    if sys.platform != "linux" or not hasattr(os, "O_DIRECT"):
        return False
    flags = fcntl.fcntl(fd, fcntl.F_GETFL)
    try:
        fcntl.fcntl(fd, fcntl.F_SETFL, flags | os.O_DIRECT if wanted else flags & ~os.O_DIRECT)
    except OSError as error:
        if error.errno not in _REFUSED:
            raise
        return False
    return bool(flags & os.O_DIRECT) != wanted


def _reserve(fd: int, size: int) -> None:
    # Not os.posix_fallocate: on NFS before 4.2, glibc imitates that with a write for every block.
    libc = ctypes.CDLL(None, use_errno=True)
    fallocate = getattr(libc, "fallocate64", None) or libc.fallocate
    failed = fallocate(fd, 0, ctypes.c_int64(0), ctypes.c_int64(size))
    if failed and (code := ctypes.get_errno()) not in (*_REFUSED, errno.EINTR):
        raise OSError(code, os.strerror(code))
