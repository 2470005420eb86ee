"""torch's zip format, since 1.6, and TorchScript archives."""

from __future__ import annotations

import errno
import io
import re
import struct
import sys
import zipfile
from collections.abc import Iterable, Iterator
from typing import Any

from zlib_ng import zlib_ng

from ckptreg._formats import limits, pickles, zip_frames
from ckptreg._formats.blob import Blob, Record, gather
from ckptreg._formats.contents import Contents
from ckptreg._formats.limits import Budget, LimitError, MalformedError
from ckptreg._formats.objects import Interpreter
from ckptreg._formats.stored import Storage
from ckptreg._formats.torch_objects import dtype_name

_ONE_READ = 2**16
_SCRIPTED_CLASS = re.compile(
    r"^class (\w+)\(Module\):\n  __parameters__ = \[(.*)\]\n  __buffers__ = \[(.*)\]$", re.MULTILINE
)


class _Entry(Record):
    """A zip entry. Its ``offset`` is that of its header, which says where the data starts."""

    __slots__ = ("archive", "fills_in_turn", "info")

    def __init__(self, archive: _Archive, info: zipfile.ZipInfo) -> None:
        super().__init__(archive.blob, info.header_offset, info.file_size)
        self.archive, self.info = archive, info
        self.fills_in_turn = info.compress_type == zipfile.ZIP_STORED

    def lies_in_blob(self) -> bool:
        return True

    def read(self) -> bytes:
        self.archive.budget.metadata -= self.size
        if self.archive.budget.metadata < 0:
            raise LimitError("its metadata unpacks to far more than the file holds")
        return b"".join(self.chunks())

    def chunks(self) -> Iterator[bytes]:
        start = self._start()
        pieces = self.blob.chunks(start, self.info.compress_size)
        if self.info.compress_type == zipfile.ZIP_DEFLATED:
            pieces = self._inflated(pieces)
        crc = size = 0
        for piece in pieces:
            crc, size = zlib_ng.crc32(piece, crc), size + len(piece)
            if size > self.size:
                break
            yield piece
        self._verify(start, crc, size)

    def fill(self, view: memoryview) -> None:
        if self.archive.sealed and self.size == self.info.compress_size < _ONE_READ:
            view[:] = self._read_framed()
        elif self.fills_in_turn:
            step = self.blob.chunk_size
            self.fill_in_turn(view[start : start + step] for start in range(0, self.size, step))
        else:
            gather(self.chunks(), view)

    def fill_in_turn(self, views: Iterable[memoryview]) -> None:
        start = position = self._start()
        crc = 0
        for view in views:
            self.blob.read_into(position, view)
            crc = zlib_ng.crc32(view, crc)  # While it is still in the processor's cache.
            position += len(view)
        self._verify(start, crc, self.info.compress_size)

    def _read_framed(self) -> bytes:
        """A small record of ours with its frame: one read instead of three."""
        header = zip_frames.local_header(self.info.filename.encode(), self.offset, self.size)
        footer = zip_frames.descriptor(self.offset, self.size, self.info.CRC)
        framed = self.blob.read(self.offset, len(header) + self.size + len(footer))
        data = framed[len(header) : -len(footer)]
        if zlib_ng.crc32(data) != self.info.CRC or framed != header + data + footer:
            raise MalformedError(f"its record {self.info.filename!r} fails its checksum")
        return data

    def _start(self) -> int:
        if self.archive.sealed:
            header = zip_frames.local_header(self.info.filename.encode(), self.offset, self.size)
            self._expect(self.offset, header)
            return self.offset + len(header)
        magic, name, extra = struct.unpack("<4s22x2H", self.blob.read(self.offset, 30))
        if magic != b"PK\3\4" or self.info.compress_type not in (0, 8) or self.info.flag_bits & 1:
            raise MalformedError(f"its record {self.info.filename!r} cannot be read")
        start: int = self.offset + 30 + name + extra
        return start

    def _verify(self, start: int, crc: int, size: int) -> None:
        if size != self.size or (self.archive.checksummed and crc != self.info.CRC):
            raise MalformedError(f"its record {self.info.filename!r} fails its checksum")
        if self.archive.sealed:
            self._expect(start + size, zip_frames.descriptor(self.offset, size, crc))

    def _expect(self, offset: int, frame: bytes) -> None:
        if self.blob.read(offset, len(frame)) != frame:
            raise MalformedError(f"the frame of its record {self.info.filename!r} is damaged")

    def _inflated(self, pieces: Iterator[bytes]) -> Iterator[bytes]:
        inflater = zlib_ng.decompressobj(-15)
        for piece in pieces:
            while not inflater.eof and (out := inflater.decompress(piece, 2**20)):
                yield out
                piece = inflater.unconsumed_tail


class _Archive:
    def __init__(self, blob: Blob, budget: Budget) -> None:
        self.blob, self.budget = blob, budget
        infos, start, comment = _directory(blob)
        # zipfile does not mind if the comment is cut off, but its length is still there.
        self.commented = bool(comment) or blob.read(blob.size - 2, 2) == b"\x10\0"
        self.sealed = _check_seal(blob, start)
        if len(infos) > limits.MAX_ENTRIES or sum(i.compress_size for i in infos) > blob.size:
            raise LimitError("it lists more records than it can hold")
        if sum(info.file_size for info in infos) > limits.max_inflated(blob.size):
            raise LimitError("it is compressed to less than a hundredth of its size")
        pickled = [i for i in infos if i.filename.partition("/")[2] == "data.pkl"]
        if not pickled:
            raise MalformedError(
                "it is a zip archive, but not one that torch wrote; if it has checkpoints in it, "
                "unpack it first"
            )
        root = pickled[0].filename.removesuffix("data.pkl")
        self.entries = {i.filename.removeprefix(root): _Entry(self, i) for i in infos}
        # With `set_crc32_options(False)`, torch writes zero for every checksum.
        self.checksummed = self.sealed or pickled[0].CRC != 0
        order = self.entries["byteorder"].read() if "byteorder" in self.entries else b"little"
        self.big_endian = order == b"big"
        if "version" in self.entries:
            self.entries["version"].read()
        self.storages: dict[tuple[str, str], Storage] = {}

    def storage(self, identity: Any) -> Storage:
        tag, dtype, key = identity[:3]
        if tag != "storage" or not isinstance(key, str | int) or f"data/{key}" not in self.entries:
            raise MalformedError("a tensor's data is missing from it")
        which = (str(key), dtype_name(dtype))
        if which not in self.storages:
            self.storages[which] = Storage(self.entries[f"data/{key}"], which[1], self.big_endian)
        return self.storages[which]

    def scripted_classes(self) -> dict[str, set[str]]:
        """The parameters and buffers that each TorchScript class declares, read as text."""
        classes = {}
        for path, entry in self.entries.items():
            if path.startswith("code/") and path.endswith(".py"):
                module = path.removeprefix("code/").removesuffix(".py").replace("/", ".")
                for name, *lists in _SCRIPTED_CLASS.findall(pickles.text(entry.read())):
                    classes[f"{module}.{name}"] = set(re.findall(r'"([^"]*)"', "".join(lists)))
        return classes


def parse(blob: Blob, outer: Budget | None = None) -> Contents:
    archive = _Archive(blob, outer or Budget(blob.size))
    root, _ = pickles.parse(archive.entries["data.pkl"].read(), archive.budget)
    scripted = "constants.pkl" in archive.entries
    classes = archive.scripted_classes() if scripted else None
    data = Interpreter(archive.budget, archive.storage, scripted=classes).plain(root)
    if archive.commented and not archive.sealed and isinstance(data, dict) and "ckptreg" in data:
        raise MalformedError("the checksum at its end is damaged")
    records: list[Record] = [*archive.entries.values()]
    return Contents(blob, "torchscript" if scripted else "zip", data, archive.checksummed, records)


def _directory(blob: Blob) -> tuple[list[zipfile.ZipInfo], int, bytes]:
    callers_error = sys.exc_info()[1]
    try:
        with zipfile.ZipFile(_Bounded(blob)) as archive:
            return archive.infolist(), archive.start_dir, archive.comment
    except (zipfile.BadZipFile, NotImplementedError, OSError) as error:
        # zipfile seeks to wherever a damaged field points, and takes a failed read for damage.
        cause = error if isinstance(error, OSError) else error.__context__
        if (
            isinstance(cause, OSError)
            and cause.errno != errno.EINVAL
            and cause is not callers_error
        ):
            raise cause from None
        raise MalformedError(
            "the directory at its end is missing or damaged, so it was probably cut short"
        ) from error


class _Bounded(io.RawIOBase):
    """A blob as the file object that zipfile wants, refusing to read a huge directory."""

    def __init__(self, blob: Blob) -> None:
        self._blob, self._position = blob, 0

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = (0, self._position, self._blob.size)[whence] + offset
        if self._position < 0:
            raise OSError(errno.EINVAL, "before the start of the file")
        return self._position

    def read(self, size: int = -1) -> bytes:
        left = max(self._blob.size - self._position, 0)
        size = left if size < 0 else min(size, left)
        if size > limits.MAX_HEADER_BYTES:
            raise LimitError(f"its directory is larger than {limits.MAX_HEADER_BYTES:,} bytes")
        self._position += size
        return self._blob.read(self._position - size, size) if size else b""


def _check_seal(blob: Blob, start: int) -> bool:
    """Whether ckptreg wrote this archive. If so, its directory is now known to be intact."""
    end = blob.size - zip_frames.SEAL_SIZE
    found = blob.read(end, zip_frames.SEAL_SIZE)
    if not found.startswith(zip_frames.SEAL):
        return False
    size = end - start
    if size > limits.MAX_HEADER_BYTES or found != zip_frames.seal(blob.read(start, size)):
        raise MalformedError("the directory at its end fails its checksum")
    return True
