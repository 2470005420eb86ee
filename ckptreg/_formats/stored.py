"""What the parsers give in place of tensors and of objects of unknown classes."""

from __future__ import annotations

import math
from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import accumulate
from operator import mul
from typing import Any

from ckptreg._formats.blob import Record
from ckptreg._formats.limits import MalformedError

_DTYPES_BY_SIZE = {
    1: "bool uint8 int8 qint8 quint8 quint4x2 quint2x4 bits8 bits1x8 bits2x4 bits4x2 float8_e5m2 "
    "float8_e4m3fn float8_e5m2fnuz float8_e4m3fnuz float8_e8m0fnu float4_e2m1fn_x2 "
    "int1 int2 int3 int4 int5 int6 int7 uint1 uint2 uint3 uint4 uint5 uint6 uint7",
    2: "float16 bfloat16 int16 uint16 bits16",
    4: "float32 int32 uint32 qint32 complex32",
    8: "float64 int64 uint64 complex64",
    16: "complex128",
}
ITEM_SIZES = {name: size for size, names in _DTYPES_BY_SIZE.items() for name in names.split()}

# torch's names for storages and old tensor types: `FloatStorage`, `FloatTensor`.
TYPE_NAMES = {
    "float64": "Double",
    "float32": "Float",
    "float16": "Half",
    "bfloat16": "BFloat16",
    "int64": "Long",
    "int32": "Int",
    "int16": "Short",
    "int8": "Char",
    "uint8": "Byte",
    "bool": "Bool",
    "complex128": "ComplexDouble",
    "complex64": "ComplexFloat",
    "qint8": "QInt8",
    "qint32": "QInt32",
    "quint8": "QUInt8",
    "quint4x2": "QUInt4x2",
    "quint2x4": "QUInt2x4",
}
_PER_BYTE = {"quint4x2": 2, "quint2x4": 4}


class Inert(dict[str, Any]):
    """An object of a class that ckptreg does not know, as data.

    ``"__inert__"`` holds the name of its class or function. ``"args"`` and ``"state"`` hold what
    the file would have passed to it, where there is any.
    """

    @property
    def name(self) -> str:
        """The name of the object's class or function."""
        return str(self["__inert__"])


@dataclass(frozen=True, slots=True)
class TorchValue:
    """A dtype, a device or a ``torch.Size``, described without importing torch."""

    kind: str
    value: Any


@dataclass(slots=True, eq=False)
class Storage:
    """The bytes behind one or more tensors. ``offset`` is where it starts, in elements."""

    record: Record
    dtype: str
    big_endian: bool = False
    offset: int = 0


@dataclass(slots=True, eq=False)
class StoredTensor:
    """A tensor that is still in its file.

    ``kind`` is ``"dense"``, ``"meta"``, ``"quantized"``, ``"sharded"`` or a sparse layout's name;
    ``parts`` are what else that kind is made of. ``flags`` are lazy ``conj`` and ``neg`` views.
    """

    dtype: str
    shape: tuple[int, ...]
    storage: Storage | None = None
    stride: tuple[int, ...] = ()
    offset: int = 0
    kind: str = "dense"
    parts: tuple[Any, ...] = ()
    flags: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        numbers = (*self.shape, *self.stride, self.offset)
        if len(self.shape) > 64:
            raise MalformedError("a tensor in it has more than 64 axes")
        if {*map(type, numbers)} != {int} or min(numbers) < 0 or max(numbers) >= 2**63:
            raise MalformedError("a tensor in it has an impossible shape")
        if self.dtype not in ITEM_SIZES:
            raise MalformedError(f"a tensor in it has the unknown dtype {self.dtype!r}")
        if self.storage is None:
            return
        if len(self.stride) != len(self.shape):
            raise MalformedError("a tensor in it has strides that do not fit its shape")
        last = self.offset + sum(map(mul, self.shape, self.stride)) - sum(self.stride)
        room = self.storage.record.size * _PER_BYTE.get(self.dtype, 1) // ITEM_SIZES[self.dtype]
        if last >= room and 0 not in self.shape:
            raise MalformedError("a tensor in it reaches past the end of its data")

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel * ITEM_SIZES[self.dtype]

    def integer(self) -> int | None:
        """The value of a lone integer, such as an epoch that was saved as a tensor."""
        storage, width = self.storage, ITEM_SIZES[self.dtype]
        if not (
            storage and self.numel == 1 and "int" in self.dtype and storage.record.size < 2**16
        ):
            return None
        data = b"".join(storage.record.chunks())[self.offset * width :][:width]
        return int.from_bytes(data, "big" if storage.big_endian else "little", signed=True)

    def storages(self) -> Iterator[Storage]:
        if self.storage is not None:
            yield self.storage
        for part in self.parts:
            if isinstance(part, StoredTensor):
                yield from part.storages()


def dtype_of(tensor: Any) -> str:
    """The name of a live or a stored tensor's dtype, such as ``"float32"``."""
    return str(tensor.dtype).removeprefix("torch.")


def contiguous_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    strides = accumulate((max(n, 1) for n in reversed(shape)), mul, initial=1)
    return tuple(strides)[-2::-1]


def leaves(data: Any) -> Iterator[Any]:
    """Every value in nested plain data that is not a container."""
    pending = [data]
    while pending:
        value = pending.pop()
        if isinstance(value, dict):
            pending.extend(reversed(value.values()))
        elif type(value) in (list, tuple):
            pending.extend(reversed(value))
        else:
            yield value


def find_with_paths(
    data: Any, is_wanted: Callable[[Any], bool], path: tuple[Any, ...] = ()
) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """The wanted values in nested plain data, each after the keys that lead to it."""
    if is_wanted(data):
        yield path, data
    elif isinstance(data, dict | list | tuple):
        for key, value in data.items() if isinstance(data, dict) else enumerate(data):
            yield from find_with_paths(value, is_wanted, (*path, key))


def map_leaves(
    data: Any, change: Callable[[Any], Any], is_leaf: Callable[[Any], bool] | None = None
) -> Any:
    """A copy of nested plain data with each leaf changed. Module versions come along."""
    if is_leaf and is_leaf(data):
        return change(data)
    if isinstance(data, dict):
        copy = OrderedDict() if isinstance(data, OrderedDict) else type(data)()
        for key, value in data.items():
            copy[key] = map_leaves(value, change, is_leaf)
        if isinstance(data, OrderedDict):
            vars(copy).update(vars(data))
        return copy
    if type(data) in (list, tuple):
        return type(data)([map_leaves(value, change, is_leaf) for value in data])
    return change(data)
