"""The host's memory behind tensors."""

from __future__ import annotations

import ctypes
import mmap
import sys
import time
from itertools import count

import torch

_HUGE_PAGE = 2**21
_WORTH_POPULATING = 2**18
_POPULATE_WRITE = 23  # MADV_POPULATE_WRITE, since Linux 5.14. Python has no name for it.
_RETRY_EVERY = 16
_STEP = 2**20
_LIBC = ctypes.CDLL(None) if sys.platform == "linux" else None


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether a tensor is a plain array of numbers, and neither sparse nor quantized."""
    return tensor.layout == torch.strided and not tensor.is_quantized


def size_of(tensor: torch.Tensor) -> int:
    """The bytes that a dense tensor's elements take. Any other counts as 0."""
    return tensor.numel() * tensor.element_size() if is_dense(tensor) else 0


def memory_of(tensor: torch.Tensor) -> memoryview:
    """The bytes of a CPU tensor that has no gaps, in place and without numpy. Keep it alive."""
    if not (size := size_of(tensor)):
        return memoryview(bytearray())
    return memoryview((ctypes.c_char * size).from_address(tensor.data_ptr())).cast("B")


def allocate(size: int) -> torch.Tensor:
    """Bytes to fill. The system gives their pages only once they are used."""
    try:
        return torch.empty(size, dtype=torch.uint8, device="cpu")
    except RuntimeError as error:  # Which would pass for a sign of damage.
        raise MemoryError(f"could not allocate {size:,} bytes") from error


class Pager:
    """Gets the pages of new buffers from the system, which takes longer than reading into them.

    Huge pages are several times faster to get than small ones while the system has some ready, and
    several times slower otherwise. So both kinds are timed, and the faster one is asked for.
    """

    def __init__(self) -> None:
        self._seconds_per_byte = {True: 0.0, False: 0.0}  # By whether the pages were huge.
        self._turns = count(1)

    def populate(self, buffer: torch.Tensor) -> None:
        if buffer.numel() >= 2 * _HUGE_PAGE:  # Wherever it starts, it holds a whole huge page.
            self._populate_timed(buffer)
        elif buffer.numel() >= _WORTH_POPULATING:
            _advise(buffer, _POPULATE_WRITE)

    def _populate_timed(self, buffer: torch.Tensor) -> None:
        huge = self._seconds_per_byte[True] <= self._seconds_per_byte[False]
        if next(self._turns) % _RETRY_EVERY == 0:  # The other kind may have become the faster.
            huge = not huge
        if huge:
            _advise(buffer, getattr(mmap, "MADV_HUGEPAGE", 0))
        start = time.thread_time()
        # In steps, since another thread's hint has to wait for the step that is under way.
        if all(_advise(buffer, _POPULATE_WRITE, at, _STEP) for at in range(0, len(buffer), _STEP)):
            self._seconds_per_byte[huge] = (time.thread_time() - start) / len(buffer)


def _advise(buffer: torch.Tensor, advice: int, offset: int = 0, size: int = sys.maxsize) -> bool:
    """Give Linux a hint about the pages in a part of a buffer, and say whether it was taken."""
    start, end = buffer.data_ptr() + offset, buffer.data_ptr() + min(offset + size, len(buffer))
    start -= start % mmap.PAGESIZE  # No hint changes the content, so it may cover a neighbour's.
    arguments = (ctypes.c_void_p(start), ctypes.c_size_t(end - start), advice)
    return _LIBC is not None and _LIBC.madvise(*arguments) == 0
