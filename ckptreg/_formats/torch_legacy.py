"""torch's formats before 1.6, and plain pickles. None of them has checksums."""

from __future__ import annotations

import struct
from dataclasses import replace
from typing import Any

from ckptreg._formats.blob import Blob, Record
from ckptreg._formats.contents import Contents
from ckptreg._formats.limits import Budget, MalformedError
from ckptreg._formats.objects import Interpreter
from ckptreg._formats.pickles import parse_at
from ckptreg._formats.stored import ITEM_SIZES, Storage
from ckptreg._formats.torch_objects import dtype_name, view

_MAGIC = 0x1950A86A20F9469CFC6C
_BLOCK = 512
_MEMBERS = (b"storages", b"tensors", b"pickle")


class _Cursor:
    """Pickles and raw bytes that follow one another in a blob."""

    def __init__(self, blob: Blob, position: int, interpreter: Interpreter) -> None:
        self.blob, self.position, self.interpreter = blob, position, interpreter

    def pickle(self) -> Any:
        root, self.position = parse_at(self.blob, self.position, self.interpreter.budget)
        return self.interpreter.plain(root)

    def skip(self, size: int) -> int:
        """Move past some bytes, and say where they start."""
        self.blob.check(self.position, size)
        self.position += size
        return self.position - size

    def integers(self, count: int) -> tuple[int, ...]:
        return struct.unpack(f"<{count}q", self.blob.read(self.skip(8 * count), 8 * count))

    def record(self, dtype: str) -> Record:
        size = self.integers(1)[0] * ITEM_SIZES[dtype]
        return Record(self.blob, self.skip(size), size)


def parse_stream(blob: Blob, outer: Budget | None = None) -> Contents:
    """A magic number, a version, system details, the object, its storages' keys, their bytes."""
    budget = outer or Budget(blob.size)
    storages: dict[str, Storage] = {}

    def persistent(identity: Any) -> Any:
        if identity[0] == "module":
            return identity[1]
        if identity[0] != "storage":
            raise MalformedError("it refers to something that is not a tensor's data")
        _, kind, key, _, count, *window = identity
        key, dtype = _key(key), dtype_name(kind)
        if key not in storages:
            # Where its bytes are is only known after the pickle.
            storages[key] = Storage(Record(blob, -1, int.__mul__(count, ITEM_SIZES[dtype])), dtype)
        if window and window[0] is not None:
            return replace(storages[key], offset=window[0][1])
        return storages[key]

    def nested(data: bytes) -> Any:
        return parse_stream(Blob.of(data), budget).data

    cursor = _Cursor(blob, 0, Interpreter(budget, persistent, None if outer else nested))
    data = cursor.pickle()
    legacy = type(data) is int and data == _MAGIC
    if legacy:
        cursor.pickle(), cursor.pickle()  # The version and the system details.
        data = cursor.pickle()
        for key in map(_key, cursor.pickle()):
            found = cursor.record(storages[key].dtype)
            if found.size != storages[key].record.size:
                raise MalformedError("a tensor's data does not have the size that it should")
            storages[key].record.offset = found.offset
    if any(storage.record.offset < 0 for storage in storages.values()):
        raise MalformedError("a tensor's data is missing from it")
    return Contents(blob, "legacy" if legacy else "pickle", data)


def parse_tar(blob: Blob) -> Contents:
    """The first format, in which torchvision's ResNets were released: three files in a tar."""
    objects: dict[str, Any] = {}
    interpreter = Interpreter(Budget(blob.size), lambda identity: objects[_key(identity)])
    storages, tensors, pickled = (_Cursor(blob, start, interpreter) for start in _members(blob))
    for _ in range(storages.pickle()):
        key, _, kind = storages.pickle()
        objects[_key(key)] = Storage(storages.record(dtype_name(kind)), dtype_name(kind))
    for key, root, offset, _ in storages.pickle():
        objects[_key(key)] = replace(objects[_key(root)], offset=offset)
    for _ in range(tensors.pickle()):
        key, storage, _ = tensors.pickle()
        rank = tensors.integers(1)[0] & 0xFFFFFFFF
        shape, stride = tensors.integers(rank), tensors.integers(rank)
        objects[_key(key)] = view(objects[_key(storage)], tensors.integers(1)[0], shape, stride)
    return Contents(blob, "tar", pickled.pickle())


def _members(blob: Blob) -> list[int]:
    """Where torch's files start. tarfile can be made to loop, or to allocate what a header says."""
    starts, position = {}, 0
    while position + _BLOCK <= blob.size and any(header := blob.read(position, _BLOCK)):
        size = int(header[124:136].strip(b"\0 ") or b"0", 8)
        blob.check(position + _BLOCK, size)
        starts[header[:100].rstrip(b"\0")] = position + _BLOCK
        position += _BLOCK + size + -size % _BLOCK
    if not starts.keys() >= {*_MEMBERS}:
        raise MalformedError(
            "it is a tar archive that was cut short, or that torch did not write; if it has "
            "checkpoints in it, unpack it first"
        )
    return [starts[name] for name in _MEMBERS]


def _key(value: Any) -> str:
    """As text, whose hashes a file cannot make collide."""
    if not isinstance(value, str | int):
        raise MalformedError("it names a tensor's data by something that is not a name")
    return str(value)
