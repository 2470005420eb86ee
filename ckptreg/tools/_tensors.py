"""A file's tensors one at a time, so that a tool needs little more memory than the largest."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from typing import Any

import torch

from ckptreg._formats.contents import Contents
from ckptreg._formats.stored import StoredTensor, find_with_paths
from ckptreg._formats.tensors import TensorReader
from ckptreg._run.header import KEY

_CHUNK = 2**22


class StreamingReader(TensorReader):
    """A reader that keeps nothing in memory but the last tensor's storage."""

    def build(self, data: Any) -> Any:
        storage = data.storage if isinstance(data, StoredTensor) else None
        # Views of one flat buffer come in a row, and must not each read all of it.
        if storage is None or storage.record not in self._buffers:
            self._buffers.clear()
            self._typed.clear()
        return super().build(data)


def place_in_file(tensor: StoredTensor) -> Hashable:
    """A key that two stored tensors share only if they are tied."""
    where = tensor.storage.record if tensor.storage else tensor
    return (where, tensor.dtype, tensor.offset, tensor.shape, tensor.stride, tensor.flags)


def dense(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor's values in a form that arithmetic works on."""
    if tensor.is_meta:
        return torch.empty(0)
    tensor = tensor.dequantize() if tensor.is_quantized else tensor
    return tensor if tensor.layout == torch.strided else tensor.to_dense()


def wide_chunks(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """The elements in double precision, a few at a time."""
    wide = torch.complex128 if tensor.is_complex() else torch.float64
    return (chunk.to(wide) for chunk in dense(tensor).reshape(-1).split(_CHUNK))


def non_finite(contents: Contents) -> dict[str, int]:
    """How many NaN and Inf values each tensor has, for those that have any."""
    stream, counts = StreamingReader(contents.name), {}
    for path, stored in find_with_paths(contents.data, lambda v: isinstance(v, StoredTensor)):
        # The header is no training state. Lightning's callbacks start their bests at infinity.
        if path[:1] == (KEY,) or (path[:1] == ("callbacks",) and not stored.shape):
            continue
        if "float" in stored.dtype or "complex" in stored.dtype:
            chunks = wide_chunks(stream.load(stored))
            if count := sum(int((~chunk.isfinite()).sum()) for chunk in chunks):
                counts[".".join(map(str, path))] = count
    return counts
