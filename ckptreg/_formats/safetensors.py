"""safetensors: a JSON header, then the bytes. It has no checksums.

The library of that name reads only local files, and only into torch or numpy.
"""

from __future__ import annotations

import json

from ckptreg._formats.blob import Blob, Record
from ckptreg._formats.contents import Contents
from ckptreg._formats.limits import MAX_HEADER_BYTES, LimitError, MalformedError
from ckptreg._formats.stored import Storage, StoredTensor, contiguous_strides

_DTYPES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    "F4": "float4_e2m1fn_x2",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}


def parse(blob: Blob) -> Contents:
    length = int.from_bytes(blob.read(0, 8), "little")
    if length > MAX_HEADER_BYTES:
        raise LimitError(f"its header is larger than {MAX_HEADER_BYTES:,} bytes")
    header = json.loads(blob.read(8, length))
    header.pop("__metadata__", None)
    tensors, total = {}, 8 + length
    for key, entry in header.items():
        start, end = map(int.__index__, entry["data_offsets"])
        blob.check(8 + length + start, end - start)
        dtype, shape = _DTYPES.get(entry["dtype"], entry["dtype"]), tuple(entry["shape"][:65])
        StoredTensor(dtype, shape)  # Checks the shape before any arithmetic is done with it.
        if entry["dtype"] == "F4":  # Two to a byte, which torch counts as one element.
            shape = (*shape[:-1], shape[-1] // 2)
        storage = Storage(Record(blob, 8 + length + start, end - start), dtype)
        tensors[key] = StoredTensor(dtype, shape, storage, contiguous_strides(shape))
        if start < 0 or tensors[key].nbytes != end - start:
            raise MalformedError(f"the data of {key!r} does not have the size that it should")
        total += end - start
    if total > blob.size:
        raise MalformedError("its tensors overlap")
    return Contents(blob, "safetensors", tensors)
