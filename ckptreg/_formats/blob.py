"""Random access to the bytes of a file, wherever it is kept."""

from __future__ import annotations

import io
import os
import threading
from collections.abc import Iterable, Iterator
from typing import Any

from ckptreg._formats.limits import CutShortError, MalformedError


class Blob:
    """An open file that several threads may read at once.

    Nothing is memory-mapped: what was verified is what gets used, and a file that is overwritten
    later can neither change a tensor nor end the process with SIGBUS.
    """

    chunk_size = 2**20  # A good size for one read.

    def __init__(self, file: Any, name: str) -> None:
        self.file = file
        self.name = name
        file.seek(0, os.SEEK_END)  # Some drivers' files do not give the position here.
        self.size: int = file.tell()
        self._positional = isinstance(file, io.FileIO) and hasattr(os, "preadv")
        self._lock = threading.Lock()

    @classmethod
    def of(cls, data: bytes, name: str = "") -> Blob:
        return cls(io.BytesIO(data), name)

    def read(self, offset: int, size: int) -> bytes:
        self.check(offset, size)
        buffer = bytearray(size)
        self.read_into(offset, memoryview(buffer))
        return bytes(buffer)

    def read_into(self, offset: int, view: memoryview) -> None:
        self.check(offset, len(view))
        while len(view):
            if self._positional:
                count = os.preadv(self.file.fileno(), [view], offset)
            else:
                with self._lock:
                    self.file.seek(offset)
                    count = self.file.readinto(view)
            if not count:
                raise MalformedError("it became shorter while it was being read")
            offset, view = offset + count, view[count:]

    def check(self, offset: int, size: int) -> None:
        if offset < 0 or size < 0 or offset + size > self.size:
            raise CutShortError

    def chunks(self, offset: int, size: int) -> Iterator[bytes]:
        for start in range(0, size, self.chunk_size):
            yield self.read(offset + start, min(self.chunk_size, size - start))

    def close(self) -> None:
        self.file.close()


class Window(Blob):
    """A part of a blob that is a file in its own right."""

    def __init__(self, whole: Blob, start: int, size: int) -> None:
        whole.check(start, size)
        self.name, self.size, self.chunk_size = whole.name, size, whole.chunk_size
        self._whole, self._start = whole, start

    def read_into(self, offset: int, view: memoryview) -> None:
        self.check(offset, len(view))
        self._whole.read_into(self._start + offset, view)


class Record:
    """A run of bytes in a blob that holds tensor data. This plain kind has no checksum."""

    __slots__ = ("blob", "offset", "size")

    def __init__(self, blob: Blob, offset: int, size: int) -> None:
        self.blob, self.offset, self.size = blob, offset, size

    def chunks(self) -> Iterator[bytes]:
        """The bytes, piece by piece. Damage is raised after the last piece at the latest."""
        return self.blob.chunks(self.offset, self.size)

    def fill(self, view: memoryview) -> None:
        self.blob.read_into(self.offset, view)


def gather(pieces: Iterable[Any], view: memoryview) -> None:
    """Copy pieces of bytes into a view, one after another."""
    for piece in pieces:
        view[: len(piece)] = piece
        view = view[len(piece) :]
