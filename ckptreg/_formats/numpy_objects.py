"""How numpy pickles its scalars and arrays. Scalars become Python's, and arrays tensors."""

from __future__ import annotations

import math
import struct
from dataclasses import dataclass
from typing import Any

from ckptreg._formats.blob import Blob, Record
from ckptreg._formats.limits import Budget, MalformedError
from ckptreg._formats.pickles import raw
from ckptreg._formats.stored import Inert, Storage, StoredTensor, contiguous_strides

# numpy's code for a dtype -> torch's name for it, and `struct`'s.
_NUMBERS = {
    "b1": ("bool", "?"),
    "i1": ("int8", "b"),
    "i2": ("int16", "h"),
    "i4": ("int32", "i"),
    "i8": ("int64", "q"),
    "u1": ("uint8", "B"),
    "u2": ("uint16", "H"),
    "u4": ("uint32", "I"),
    "u8": ("uint64", "Q"),
    "f2": ("float16", "e"),
    "f4": ("float32", "f"),
    "f8": ("float64", "d"),
    "c8": ("complex64", "2f"),
    "c16": ("complex128", "2d"),
}


@dataclass(frozen=True)
class _Dtype:
    code: str
    big_endian: bool

    @classmethod
    def of(cls, inert: Any) -> _Dtype:
        if not isinstance(inert, Inert) or inert.name != "numpy.dtype":
            return cls("", False)
        return cls(inert["args"][0], inert["state"][1] == ">")

    def value(self, data: bytes) -> Any:
        if self.code in _NUMBERS:
            fields = struct.unpack("<>"[self.big_endian] + _NUMBERS[self.code][1], data)
            return complex(*fields) if fields[1:] else fields[0]
        if self.code.startswith("U"):
            return data.decode("utf-32-be" if self.big_endian else "utf-32-le").rstrip("\0")
        return data.rstrip(b"\0") if self.code.startswith("S") else None


def build(path: str, args: list[Any], state: Any, budget: Budget) -> Any:
    """What a call into numpy would have made, or None if it is not one that we know."""
    name = path.rpartition(".")[2]
    if name == "scalar" and isinstance(args[1], str | bytes):
        return _Dtype.of(args[0]).value(raw(args[1]))
    if name == "_reconstruct" and state is not None:
        shape, dtype, fortran, data = state[-4:]
        return _array(shape, _Dtype.of(dtype), fortran, data, budget)
    if name == "_frombuffer" and len(args) == 4:
        return _array(args[2], _Dtype.of(args[1]), args[3] == "F", args[0], budget)
    return None


def _array(shape: tuple[int, ...], dtype: _Dtype, fortran: bool, data: Any, budget: Budget) -> Any:
    if len(shape) > 64 or not all(type(n) is int and 0 <= n < 2**63 for n in shape):
        raise MalformedError("an array in it has an impossible shape")
    if isinstance(data, list):  # Of objects, and in C order whatever the flag says.
        return _nested(data, shape)
    data = raw(data)
    if dtype.code in _NUMBERS:
        name = _NUMBERS[dtype.code][0]
        stride = contiguous_strides(shape[::-1])[::-1] if fortran else contiguous_strides(shape)
        storage = Storage(Record(Blob.of(data), 0, len(data)), name, dtype.big_endian)
        return StoredTensor(name, tuple(shape), storage, stride)
    if dtype.code[:1] in ("U", "S") and not (fortran and shape[1:]):
        width = max(len(data) // max(math.prod(shape), 1), 1)
        budget.spend(2 * len(data) // width)
        return _nested(
            [dtype.value(data[i : i + width]) for i in range(0, len(data), width)], shape
        )
    return None


def _nested(values: list[Any], shape: tuple[int, ...]) -> Any:
    if len(values) != math.prod(shape):
        raise MalformedError("an array in it does not have the size that it claims")
    if not values:
        return []
    for size in shape[:0:-1]:
        if size > 1:  # Axes of one are dropped: they would let a few bytes make many lists.
            values = [values[i : i + size] for i in range(0, len(values), size)]
    return values if shape else values[0]
