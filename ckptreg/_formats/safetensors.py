"""safetensors: a JSON header, then the bytes. It has no checksums.

The library of that name reads only local files, and only into torch or numpy. It writes only
tensors that are all in memory at once.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from ckptreg._errors import ConfigError, listing
from ckptreg._formats.blob import Blob, Record
from ckptreg._formats.contents import Contents, reading
from ckptreg._formats.limits import MAX_HEADER_BYTES, LimitError, MalformedError
from ckptreg._formats.stored import ITEM_SIZES, Storage, StoredTensor, contiguous_strides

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
_CODES = {dtype: code for code, dtype in _DTYPES.items()}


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


def check(weights: Mapping[str, Any]) -> None:
    """Raise unless the format can hold all of these. It keeps one key for itself."""
    unfit = [
        key
        for key, value in weights.items()
        if not isinstance(value, StoredTensor) or value.dtype not in _CODES or key == "__metadata__"
    ]
    if unfit:
        raise ConfigError(
            f"safetensors cannot hold {listing(unfit)}: it takes only dense tensors of the usual "
            "dtypes. Write a .pth, or leave them out with the drop plugin."
        )


def encode(tensors: Mapping[str, StoredTensor]) -> tuple[Iterable[bytes], int]:
    """A file's pieces, which are read as they are iterated, and its size.

    Each tensor's record must hold just its elements, in order.
    """
    # The widest types go first, so that every tensor is aligned for a reader that maps the file.
    ordered = sorted(tensors, key=lambda key: -ITEM_SIZES[tensors[key].dtype])
    entries, end = {}, 0
    for key in ordered:
        code, shape = _CODES[tensors[key].dtype], tensors[key].shape
        if code == "F4":
            shape = (*shape[:-1], shape[-1] * 2)
        start, end = end, end + tensors[key].nbytes
        entries[key] = {"dtype": code, "shape": shape, "data_offsets": (start, end)}
    listed = {"__metadata__": {"format": "pt"}, **{key: entries[key] for key in tensors}}
    header = json.dumps(listed, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    if len(header) > MAX_HEADER_BYTES:
        raise ConfigError("These are too many tensors for one safetensors file. Write shards.")

    def pieces() -> Iterator[bytes]:
        yield len(header).to_bytes(8, "little") + header
        for storage in (s for key in ordered for s in tensors[key].storages()):
            with reading(storage.record.blob.name):
                yield from storage.record.chunks()

    return pieces(), 8 + len(header) + end
