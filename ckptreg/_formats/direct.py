"""Direct I/O on Linux: bytes move between a drive and a few buffers, and skip the page cache.

Getting new pages for that cache takes longer than a fast drive needs to fill or empty them.
"""

from __future__ import annotations

import ctypes
import errno
import mmap
import os
import sys
from collections.abc import Callable
from contextlib import ExitStack
from queue import SimpleQueue

from ckptreg._errors import tolerating

if sys.platform == "linux":
    import fcntl

BLOCK = 4096  # Offsets and sizes must be multiples of this.
REFUSED = (errno.EINVAL, errno.EOPNOTSUPP, errno.ENOSYS)

_SMALLEST_FILE = 2**26  # A smaller one is read in no time either way.
_SMALLEST_READ = 2**18  # Smaller ones go through the cache, which reads ahead for them.
_READ_BUFFER = 2**21
_SAMPLES = 8

# Reads at an offset into a view, and gives the number of bytes, which may be too few to fill it.
ReadSome = Callable[[int, memoryview], int]


def switch(fd: int, *, on: bool) -> bool:
    """Switch direct I/O on or off, and say whether that changed anything."""
    flags, direct = fcntl.fcntl(fd, fcntl.F_GETFL), getattr(os, "O_DIRECT", 0)
    with tolerating(*REFUSED):
        fcntl.fcntl(fd, fcntl.F_SETFL, flags | direct if on else flags & ~direct)
    return fcntl.fcntl(fd, fcntl.F_GETFL) != flags


def buffers(count: int, size: int, cleanup: ExitStack) -> tuple[list[memoryview], bool]:
    """Aligned buffers, and whether they may be used for direct I/O until the cleanup."""
    memory, is_safe = mmap.mmap(-1, count * size, flags=mmap.MAP_PRIVATE), False
    with tolerating(*REFUSED):
        memory.madvise(mmap.MADV_HUGEPAGE)
    # open(2) forbids direct I/O with memory that a fork copies, and data loaders fork during
    # background saves. Shared memory would do too, but it has no huge pages.
    with tolerating(*REFUSED):
        memory.madvise(mmap.MADV_DONTFORK)
        # A traceback may keep the buffers, and a later child must then find them.
        cleanup.callback(memory.madvise, mmap.MADV_DOFORK)
        is_safe = True
    return [memoryview(memory)[at : at + size] for at in range(0, len(memory), size)], is_safe


def reader(fd: int, usual: ReadSome, threads: int, cleanup: ExitStack) -> ReadSome:
    """A faster stand-in for ``usual``, if the file is large, on a drive, and not cached."""
    status = os.fstat(fd)
    # Network, FUSE and memory file systems have no device of their own, and so the number 0.
    is_on_drive = sys.platform == "linux" and os.major(status.st_dev) != 0
    if not is_on_drive or status.st_size < _SMALLEST_FILE or _may_be_cached(fd, status.st_size):
        return usual
    views, is_safe = buffers(threads, _READ_BUFFER, cleanup)
    idle: SimpleQueue[memoryview] = SimpleQueue()
    for view in views:
        idle.put(view)

    def read_some(offset: int, target: memoryview) -> int:
        if len(target) < _SMALLEST_READ:
            return usual(offset, target)
        skip, buffer = offset % BLOCK, idle.get()
        try:
            end = skip + len(target)
            arrived = os.preadv(second, [buffer[: end + -end % BLOCK]], offset - skip)
            if count := max(min(arrived, end) - skip, 0):
                # Unlike an assignment to the view, this lets other threads run meanwhile.
                ctypes.memmove(_address(target), _address(buffer) + skip, count)
            return count
        finally:
            idle.put(buffer)

    with tolerating(*REFUSED, errno.ENOENT, errno.EACCES, errno.EPERM, errno.EMFILE):
        # Not by its name, which may be another file's by now.
        second = os.open(f"/proc/self/fd/{fd}", os.O_RDONLY)
        cleanup.callback(os.close, second)
        if is_safe and switch(second, on=True):
            os.preadv(second, [views[0][:BLOCK]], BLOCK)  # Some take the flag, and refuse the read.
            return read_some
    return usual


def _may_be_cached(fd: int, size: int) -> bool:
    """False if one of a few pages from all over the file would have to come from the drive.

    Linux calls every page cached if the file is one that this user may not change.
    """
    page, mincore, answer = mmap.PAGESIZE, ctypes.CDLL(None).mincore, ctypes.c_ubyte(1)
    with tolerating(errno.ENODEV, errno.EMFILE, errno.ENOMEM):  # Then it cannot be mapped.
        for number in range(1, _SAMPLES + 1):
            offset = size * number // (_SAMPLES + 1) // page * page
            # The page is mapped only to ask about it, and is never touched.
            with mmap.mmap(fd, page, access=mmap.ACCESS_COPY, offset=offset) as mapped:
                start = ctypes.c_void_p(_address(mapped))
                mincore(start, ctypes.c_size_t(page), ctypes.byref(answer))
            if not answer.value & 1:
                return False
    return True


def _address(view: memoryview | mmap.mmap) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(view))
