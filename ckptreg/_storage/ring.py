"""The fast path: fill aligned buffers while a thread writes the full ones, past the page cache."""

from __future__ import annotations

import ctypes
import errno
import mmap
import os
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, wait
from itertools import cycle
from typing import Any

from ckptreg._errors import tolerating
from ckptreg._formats import threads

if sys.platform == "linux":
    import fcntl

_BLOCK = 4096
_BUFFER = 2**23
_BUFFERS = 4
_REFUSED = (errno.EINVAL, errno.EOPNOTSUPP, errno.ENOSYS)


def write_all(fd: int, pieces: Iterable[Any], size_hint: int) -> None:
    """Write the pieces to a new file. ``size_hint`` is about their total; syncing is not done."""
    if size_hint < _BUFFER or sys.platform != "linux":
        with open(fd, "wb", buffering=2**20, closefd=False) as file:
            file.writelines(pieces)
        return
    buffers = [mmap.mmap(-1, _BUFFER, flags=mmap.MAP_PRIVATE) for _ in range(_BUFFERS)]
    writes: deque[Future[None]] = deque()
    size, last = 0, None
    try:
        _advise(buffers, mmap.MADV_HUGEPAGE)
        # open(2) forbids direct I/O from memory that a fork copies, and data loaders fork during
        # background saves. Shared memory would do too, but it has no huge pages.
        if _advise(buffers, mmap.MADV_DONTFORK) and _set_direct(fd, True):
            _reserve(fd, size_hint)
        for buffer, used in _filled(buffers, pieces):
            size += used
            # With its own descriptor, a write that outlives a Ctrl-C cannot reach another file.
            last = threads.start(_write_after, last, os.dup(fd), buffer[: used + -used % _BLOCK])
            writes.append(last)
            if len(writes) == _BUFFERS:  # The oldest write has the buffer that is filled next.
                writes.popleft().result()
        writes[-1].result()
    finally:
        wait(writes)
        _advise(buffers, mmap.MADV_DOFORK)  # A traceback may keep them, and a child must find them.
    os.ftruncate(fd, size)  # Both the reservation and the last, whole block went past the end.


def _filled(buffers: list[mmap.mmap], pieces: Iterable[Any]) -> Iterator[tuple[memoryview, int]]:
    """Copy the pieces into the buffers in turn, and give each with the number of bytes in it."""
    ring = cycle(memoryview(buffer) for buffer in buffers)
    buffer, used = next(ring), 0
    for piece in pieces:
        rest = memoryview(piece)
        while used + len(rest) >= _BUFFER:
            buffer[used:], rest = rest[: _BUFFER - used], rest[_BUFFER - used :]
            yield buffer, _BUFFER
            buffer, used = next(ring), 0
        buffer[used : used + len(rest)] = rest
        used += len(rest)
    yield buffer, used


def _write_after(previous: Future[None] | None, fd: int, view: memoryview) -> None:
    """Append to a file once the previous write has succeeded, and close the descriptor."""
    with open(fd, "wb", buffering=0):
        if previous:
            previous.result()
        while len(view):
            try:
                view = view[os.write(fd, view) :]
            except OSError as error:
                # Some file systems take the flag for direct I/O, and refuse only the write.
                if error.errno not in _REFUSED or not _set_direct(fd, False):
                    raise


def _advise(buffers: list[mmap.mmap], advice: int) -> bool:
    """Give Linux advice about the buffers, and say whether it was taken."""
    with tolerating(*_REFUSED):
        for buffer in buffers:
            buffer.madvise(advice)
        return True
    return False


def _set_direct(fd: int, wanted: bool) -> bool:
    """Switch direct I/O on or off, and say whether that changed anything."""
    flags, direct = fcntl.fcntl(fd, fcntl.F_GETFL), getattr(os, "O_DIRECT", 0)
    with tolerating(*_REFUSED):
        fcntl.fcntl(fd, fcntl.F_SETFL, flags | direct if wanted else flags & ~direct)
    return fcntl.fcntl(fd, fcntl.F_GETFL) != flags


def _reserve(fd: int, size: int) -> None:
    # Not os.posix_fallocate: on NFS before 4.2, glibc imitates that with a write for every block.
    libc = ctypes.CDLL(None, use_errno=True)
    fallocate = getattr(libc, "fallocate64", None) or libc.fallocate
    failed = fallocate(fd, 0, ctypes.c_int64(0), ctypes.c_int64(size))
    if failed and (code := ctypes.get_errno()) not in (*_REFUSED, errno.EINTR):
        raise OSError(code, os.strerror(code))
