"""The zip container as ckptreg writes it: stored, aligned, streamed and sealed.

``zipfile`` can neither align records for ``torch.load(mmap=True)`` nor use a fast CRC. The seal
is the archive's comment: a checksum of the central directory. With it, and with each record's
frame being a function of its directory entry, no byte of a file can change unnoticed.
"""

from __future__ import annotations

import struct
import sys
from collections.abc import Iterable, Iterator
from typing import Any

from zlib_ng.zlib_ng import crc32

SEAL = b"ckptreg "
SEAL_SIZE = len(SEAL) + 8

_ALIGNMENT = 64
_FLAGS = 0x0808  # Names are UTF-8, and each record's CRC and size follow its data.
_DATE = 0x21  # 1980-01-01, the earliest that a zip can say.
_ZIP64 = 0xFFFFFFFF
_LOCAL = struct.Struct("<4s5H3L2H")
_CENTRAL = struct.Struct("<4s6H3L5H2L")


def local_header(name: bytes, offset: int, size: int) -> bytes:
    large = _is_large(offset, size)
    extra = struct.pack("<2H2Q", 1, 16, 0, 0) if large else b""
    padding = -(offset + _LOCAL.size + len(name) + len(extra) + 4) % _ALIGNMENT
    extra += struct.pack("<2sH", b"FB", padding) + b"Z" * padding  # As torch pads.
    version = 45 if large else 20
    fixed = _LOCAL.pack(b"PK\3\4", version, _FLAGS, 0, 0, _DATE, 0, 0, 0, len(name), len(extra))
    return fixed + name + extra


def descriptor(offset: int, size: int, crc: int) -> bytes:
    layout = "<4sL2Q" if _is_large(offset, size) else "<4s3L"
    return struct.pack(layout, b"PK\7\x08", crc, size, size)


def seal(directory: bytes) -> bytes:
    return SEAL + b"%08x" % crc32(directory)


def archive(
    pickled: bytes, records: Iterable[tuple[str, int, Iterable[Any]]], checksums: dict[str, int]
) -> Iterator[Any]:
    """The bytes of a ``.pth`` that holds a pickle, and records given as (name, size, pieces).

    Each piece is used before the next is made. Each record's CRC-32 is also put in ``checksums``,
    under its name.
    """
    small = {"data.pkl": pickled, "byteorder": sys.byteorder.encode(), "version": b"3\n"}
    first = [(name, len(data), [data]) for name, data in small.items()]
    offset, entries = 0, []
    for text, size, pieces in [*first, *records]:
        name = b"archive/" + text.encode()
        header, crc = local_header(name, offset, size), 0
        yield header
        for piece in pieces:
            crc = crc32(piece, crc)
            yield piece
        footer, checksums[text] = descriptor(offset, size, crc), crc
        yield footer
        entries.append(_central_entry(name, offset, size, crc))
        offset += len(header) + size + len(footer)
    directory = b"".join(entries)
    directory += _end_records(len(entries), offset, len(directory))
    yield directory + seal(directory)


def _is_large(offset: int, size: int) -> bool:
    return max(offset, size) >= _ZIP64


def _central_entry(name: bytes, offset: int, size: int, crc: int) -> bytes:
    version, extra = 20, b""
    if _is_large(offset, size):
        version, extra = 45, struct.pack("<2H3Q", 1, 24, size, size, offset)
        size = offset = _ZIP64
    fields = (version, version, _FLAGS, 0, 0, _DATE, crc, size, size, len(name), len(extra))
    return _CENTRAL.pack(b"PK\1\2", *fields, 0, 0, 0, 0, offset) + name + extra


def _end_records(count: int, offset: int, size: int) -> bytes:
    short = (min(count, 0xFFFF), min(count, 0xFFFF), min(size, _ZIP64), min(offset, _ZIP64))
    return (
        struct.pack("<4sQ2H2L4Q", b"PK\6\6", 44, 45, 45, 0, 0, count, count, size, offset)
        + struct.pack("<4sLQL", b"PK\6\7", 0, offset + size, 1)
        + struct.pack("<4s4H2LH", b"PK\5\6", 0, 0, *short, SEAL_SIZE)
    )
