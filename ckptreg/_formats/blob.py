"""Random access to the bytes of a file, wherever it is kept."""

from __future__ import annotations

import io
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

from ckptreg._formats import direct
from ckptreg._formats.limits import CutShortError, MalformedError

_FRAME = 512  # Room for what a zip has around a record.


class Blob:
    """An open file that several threads may read at once.

    Nothing is memory-mapped: what was verified is what gets used, and a file that is overwritten
    later can neither change a tensor nor end the process with SIGBUS.
    """

    chunk_size = 2**20  # A good size for one read.
    readers = min(2 * (os.cpu_count() or 1), 8)  # Threads. Some wait for the disk as others copy.
    _fd: int | None = None  # Set for a file that threads can read without taking turns.

    def __init__(self, file: Any, name: str) -> None:
        self.file = file
        self.name = name
        file.seek(0, os.SEEK_END)  # Some drivers' files do not give the position here.
        self.size: int = file.tell()
        self._cleanup = ExitStack()
        self._cleanup.callback(file.close)
        self._read_some: direct.ReadSome = partial(_read_in_turn, file, threading.Lock())
        if isinstance(file, io.FileIO) and hasattr(os, "preadv"):
            self._fd = file.fileno()
            self._read_some = lambda offset, view: os.preadv(file.fileno(), [view], offset)

    @classmethod
    def of(cls, data: bytes, name: str = "") -> Blob:
        return cls(io.BytesIO(data), name)

    def expect(self, ranges: Iterable[tuple[int, int]]) -> None:
        """Say which offsets and sizes will be read next, in order. A store fetches them ahead."""

    def expect_one_pass(self) -> None:
        """Say that the file will be read just this once, so that caching it would gain nothing."""
        if self._fd is not None:
            self._read_some = direct.reader(self._fd, self._read_some, self.readers, self._cleanup)

    def read(self, offset: int, size: int) -> bytes:
        self.check(offset, size)
        buffer = bytearray(size)
        self.read_into(offset, memoryview(buffer))
        return bytes(buffer)

    def read_into(self, offset: int, view: memoryview) -> None:
        self.check(offset, len(view))
        while len(view):
            if not (count := self._read_some(offset, view)):
                raise MalformedError("it became shorter while it was being read")
            offset, view = offset + count, view[count:]

    def check(self, offset: int, size: int) -> None:
        if offset < 0 or size < 0 or offset + size > self.size:
            raise CutShortError

    def chunks(self, offset: int, size: int) -> Iterator[bytes]:
        self.expect([(offset, size)])
        for start in range(0, size, self.chunk_size):
            yield self.read(offset + start, min(self.chunk_size, size - start))

    def next_window(self, start: int, size: int, ahead: int) -> Blob:
        """A file inside this one. Those after it are likely to be asked for next.

        A store fetches up to ``ahead`` bytes of them meanwhile, and may hold this one in memory.
        """
        return Window(self, start, size)

    def close(self) -> None:
        self._cleanup.close()


def _read_in_turn(file: Any, lock: threading.Lock, offset: int, view: memoryview) -> int:
    with lock:
        file.seek(offset)
        return int(file.readinto(view))


class Window(Blob):
    """A part of a blob that is a file in its own right."""

    def __init__(self, whole: Blob, start: int, size: int) -> None:
        whole.check(start, size)
        self.name, self.size, self.chunk_size = whole.name, size, whole.chunk_size
        self._whole, self._start, self.readers = whole, start, whole.readers

    def expect(self, ranges: Iterable[tuple[int, int]]) -> None:
        self._whole.expect((self._start + offset, size) for offset, size in ranges)

    def read_into(self, offset: int, view: memoryview) -> None:
        self.check(offset, len(view))
        self._whole.read_into(self._start + offset, view)


class Record:
    """A run of bytes in a blob that holds tensor data. This plain kind has no checksum."""

    __slots__ = ("blob", "offset", "size")
    fills_in_turn = False  # Whether it has `fill_in_turn`.

    def __init__(self, blob: Blob, offset: int, size: int) -> None:
        self.blob, self.offset, self.size = blob, offset, size

    def lies_in_blob(self) -> bool:
        """False for the kinds that are computed, or that are kept in a file of their own."""
        return type(self) is Record

    def chunks(self) -> Iterator[bytes]:
        """The bytes, piece by piece. Damage is raised after the last piece at the latest."""
        return self.blob.chunks(self.offset, self.size)

    def fill(self, view: memoryview) -> None:
        self.blob.read_into(self.offset, view)

    def fill_in_turn(self, views: Iterable[memoryview]) -> None:
        """Fill views that add up to the record, each before the next is asked for."""
        raise NotImplementedError


class LazyRecord(Record):
    """Bytes that are made, or read from a file of their own, only when they are asked for.

    ``blob`` is just the file that messages name.
    """

    __slots__ = ("_make",)

    def __init__(self, blob: Blob, size: int, make: Callable[[], Iterator[bytes]]) -> None:
        super().__init__(blob, 0, size)
        self._make = make

    def chunks(self) -> Iterator[bytes]:
        return self._make()

    def fill(self, view: memoryview) -> None:
        gather(self._make(), view)


def by_blob(records: Iterable[Record]) -> Iterator[tuple[list[Record], int]]:
    """Each blob's records in order, and how many threads should read them before the next's."""
    groups: dict[Blob | None, list[Record]] = {}
    for record in records:
        groups.setdefault(record.blob if record.lies_in_blob() else None, []).append(record)
    for blob, group in groups.items():
        if blob:
            group.sort(key=lambda record: record.offset)
            blob.expect((record.offset, record.size + _FRAME) for record in group)
        yield group, (blob or Blob).readers


def gather(pieces: Iterable[Any], view: memoryview) -> None:
    """Copy pieces of bytes into a view, one after another."""
    for piece in pieces:
        view[: len(piece)] = piece
        view = view[len(piece) :]
