"""Read a file in a store with few requests, several of them in flight at once."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable

from ckptreg._formats import threads
from ckptreg._formats.blob import Blob

Range = tuple[int, int]  # An offset and a size.

_BLOCK = 2**23
_LEAST_REQUEST = 2**18
_MERGED_GAP = 2**20  # Fetching this much that is not wanted is quicker than another request.
_KEPT_SMALL = 4  # A parser goes back and forth between a file's start and its end.


class RangedBlob(Blob):
    """A blob whose bytes come from ``request(offset, size)``, on up to ``lanes`` threads.

    It holds one block for each lane, and the one that is being read.
    """

    chunk_size = _BLOCK
    readers = 1

    def __init__(
        self, name: str, size: int, request: Callable[[int, int], bytes], lanes: int
    ) -> None:
        self.name, self.size, self._request, self._lanes = name, size, request, lanes
        self._lock = threading.Lock()
        self._planned: deque[Range] = deque()
        self._downloads: Generator[bytes, None, None] | None = None
        self._block = (0, b"")  # Its offset and its bytes.
        self._small: deque[tuple[int, bytes]] = deque(maxlen=_KEPT_SMALL)
        self._windows = range(0)  # The bytes of the windows that have followed each other so far.

    def expect(self, ranges: Iterable[Range]) -> None:
        with self._lock:
            wanted = [(offset, min(size, self.size - offset)) for offset, size in ranges]
            blocks = _blocks(each for each in wanted if not self._is_at_hand(*each))
            if blocks and sum(size for _, size in blocks) > _LEAST_REQUEST:
                self._drop_plan()
                self._planned = deque(blocks)
                self._downloads = threads.ahead(lambda b: self._request(*b), blocks, self._lanes)

    def read_into(self, offset: int, view: memoryview) -> None:
        self.check(offset, len(view))
        with self._lock:
            while len(view):
                data = self._held_from(offset) or self._fetched_from(offset, len(view))
                count = min(len(data), len(view))
                view[:count] = data[:count]
                offset, view = offset + count, view[count:]
            # A folder has many parts open, so none keeps a block that it has nearly used up.
            start, block = self._block
            if block and not self._planned and start + len(block) - offset < _LEAST_REQUEST:
                rest = block[-_LEAST_REQUEST:]
                self._small.append((start + len(block) - len(rest), rest))
                self._drop_plan()

    def next_window(self, start: int, size: int, ahead: int) -> Blob:
        if size > 4 * _BLOCK:  # It keeps the lanes busy by itself.
            return super().next_window(start, size, ahead)
        follows = 0 <= start - self._windows.stop <= _MERGED_GAP
        self._windows = range(self._windows.start if follows else start, start + size)
        if not self._is_at_hand(start, size):
            # The stretch grows with what has been used, so a reader that jumps wastes little.
            self.expect([(start, max(size, min(ahead, 4 * (start - self._windows.start))))])
        return Blob.of(self.read(start, size), self.name)

    def close(self) -> None:
        self._drop_plan()

    def _is_at_hand(self, offset: int, size: int) -> bool:
        """Whether a range has been fetched, or is part of what is being fetched."""
        held_until, end = offset + len(self._held_from(offset)), offset + size
        if held_until >= end or not self._planned:
            return held_until >= end
        return self._planned[0][0] <= held_until and end <= sum(self._planned[-1])

    def _held_from(self, offset: int) -> memoryview:
        for start, data in (self._block, *self._small):
            if start <= offset < start + len(data):
                return memoryview(data)[offset - start :]
        return memoryview(b"")

    def _fetched_from(self, offset: int, size: int) -> memoryview:
        while self._downloads and self._planned and self._planned[0][0] <= offset:
            try:
                self._block = (self._planned.popleft()[0], next(self._downloads))
            except BaseException:
                self._drop_plan()
                raise
            if data := self._held_from(offset):
                return data
        if size > _LEAST_REQUEST:
            return memoryview(self._request(offset, min(size, _BLOCK)))
        start = max(0, min(offset, self.size - _LEAST_REQUEST))
        self._small.append((start, self._request(start, min(_LEAST_REQUEST, self.size - start))))
        return self._held_from(offset)

    def _drop_plan(self) -> None:
        self._planned.clear()
        self._block = (0, b"")
        if self._downloads:
            self._downloads.close()


def _blocks(ranges: Iterable[Range]) -> list[Range]:
    """Merge neighbouring ranges, and cut the result into blocks of one request each."""
    spans: list[list[int]] = []
    for offset, size in sorted(ranges):
        if spans and offset <= spans[-1][1] + _MERGED_GAP:
            spans[-1][1] = max(spans[-1][1], offset + size)
        else:
            spans.append([offset, offset + size])
    return [(at, min(_BLOCK, end - at)) for start, end in spans for at in range(start, end, _BLOCK)]
