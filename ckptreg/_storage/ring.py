"""The fast path: fill aligned buffers while a thread writes the full ones, past the page cache."""

from __future__ import annotations

import ctypes
import errno
import os
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, wait
from contextlib import ExitStack
from itertools import cycle
from typing import Any

from ckptreg._formats import direct, threads

_BUFFER = 2**23
_BUFFERS = 4


def write_all(fd: int, pieces: Iterable[Any], size_hint: int) -> None:
    """Write the pieces to a new file, which the caller syncs. ``size_hint`` is about their size."""
    if size_hint < _BUFFER or sys.platform != "linux":
        with open(fd, "wb", buffering=2**20, closefd=False) as file:
            file.writelines(pieces)
        return
    writes: deque[Future[None]] = deque()
    size, last = 0, None
    with ExitStack() as cleanup:
        buffers, may_be_direct = direct.buffers(_BUFFERS, _BUFFER, cleanup)
        cleanup.callback(wait, writes)
        if may_be_direct and direct.switch(fd, on=True):
            _reserve(fd, size_hint)
        for buffer, used in _filled(buffers, pieces):
            size += used
            # With its own descriptor, a write that outlives a Ctrl-C cannot reach another file.
            blocks = buffer[: used + -used % direct.BLOCK]
            writes.append(last := threads.start(_write_after, last, os.dup(fd), blocks))
            if len(writes) == _BUFFERS:  # The oldest write has the buffer that is filled next.
                writes.popleft().result()
        writes[-1].result()
    os.ftruncate(fd, size)  # Both the reservation and the last, whole block went past the end.


def _filled(buffers: list[memoryview], pieces: Iterable[Any]) -> Iterator[tuple[memoryview, int]]:
    """Copy the pieces into the buffers in turn, and give each with the number of bytes in it."""
    ring = cycle(buffers)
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
                if error.errno not in direct.REFUSED or not direct.switch(fd, on=False):
                    raise


def _reserve(fd: int, size: int) -> None:
    # Not os.posix_fallocate: on NFS before 4.2, glibc imitates that with a write for every block.
    libc = ctypes.CDLL(None, use_errno=True)
    fallocate = getattr(libc, "fallocate64", None) or libc.fallocate
    failed = fallocate(fd, 0, ctypes.c_int64(0), ctypes.c_int64(size))
    if failed and (code := ctypes.get_errno()) not in (*direct.REFUSED, errno.EINTR):
        raise OSError(code, os.strerror(code))
