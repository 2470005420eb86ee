"""Tensors that are read, cast and written one at a time, so that a conversion needs little memory.

The writers copy a ``StoredTensor`` from its record, piece by piece. A tensor that needs work first
gets a record that does the work when its turn comes.
"""

from __future__ import annotations

import tempfile
from collections.abc import Hashable, Iterator
from typing import Any

import torch

from ckptreg._errors import MismatchError, storage_error
from ckptreg._formats.blob import Blob, LazyRecord, Record
from ckptreg._formats.memory import memory_of
from ckptreg._formats.stored import (
    ITEM_SIZES,
    Storage,
    StoredTensor,
    TorchValue,
    contiguous_strides,
    dtype_of,
)
from ckptreg.tools._tensors import StreamingReader, place_in_file

_PIECE = 2**18  # Elements that are cast at a time.


def is_dense(value: Any) -> bool:
    """Whether this is an ordinary array of numbers, in a file or in memory."""
    if isinstance(value, StoredTensor):
        return value.kind in ("dense", "sharded")
    strided = isinstance(value, torch.Tensor) and value.layout == torch.strided
    return strided and not (value.is_quantized or value.is_meta)


class Preparer:
    """Prepares one source's tensors for writing. Close it once they are written.

    With ``contiguous``, each record has its elements in row-major order, as safetensors needs.
    """

    def __init__(self, name: str, *, contiguous: bool) -> None:
        self.reader = StreamingReader(name)
        self._name, self._contiguous = name, contiguous
        self._prepared: dict[Hashable, tuple[Any, StoredTensor]] = {}
        self._spilled: Blob | None = None

    def prepare(self, value: Any, dtype: str | None = None, key: str = "") -> Any:
        """A dense tensor as a ``StoredTensor`` whose record holds just its elements.

        It is cast to ``dtype``, if that is given. Tied tensors stay tied. Other values are read.
        """
        if isinstance(value, Storage | TorchValue):
            return self.reader.load(value)
        if not isinstance(value, StoredTensor | torch.Tensor):
            return value
        if not is_dense(value):
            value = self.reader.load(value)
            return _cast(value, dtype, key, self._name) if dtype else value
        dtype, shape = dtype or dtype_of(value), tuple(value.shape)
        if isinstance(value, StoredTensor) and dtype == value.dtype and _fills_its_record(value):
            in_order = value.stride == contiguous_strides(shape)
            if in_order or not self._contiguous:
                return value
        place = (place_in_file(value) if isinstance(value, StoredTensor) else id(value), dtype)
        if place not in self._prepared:
            size = torch.Size(shape).numel() * ITEM_SIZES[dtype]
            record = LazyRecord(
                Blob.of(b"", self._name), size, lambda: self._bytes(value, dtype, key)
            )
            stored = StoredTensor(dtype, shape, Storage(record, dtype), contiguous_strides(shape))
            self._prepared[place] = value, stored  # The value keeps its id from being used again.
        return self._prepared[place][1]

    def spill(self, value: Any) -> Any:
        """Move a tensor that a plugin has made to a temporary file, until it is written."""
        if not (isinstance(value, torch.Tensor) and is_dense(value)):
            return value
        dtype, shape = dtype_of(value), tuple(value.shape)
        try:
            if self._spilled is None:
                self._spilled = Blob(tempfile.TemporaryFile(), self._name)  # noqa: SIM115
            blob = self._spilled
            start = blob.file.seek(blob.size)
            blob.file.writelines(self._bytes(value, dtype, ""))
        except OSError as error:
            what = f"Could not keep the plugins' results in {tempfile.gettempdir()}"
            raise storage_error(what, error, "Set TMPDIR to a folder with room.") from error
        blob.size = blob.file.tell()
        storage = Storage(Record(blob, start, blob.size - start), dtype)
        return StoredTensor(dtype, shape, storage, contiguous_strides(shape))

    def close(self) -> None:
        if self._spilled:
            self._spilled.close()

    def _bytes(self, value: Any, dtype: str, key: str) -> Iterator[bytes]:
        tensor = self.reader.load(value).detach().resolve_conj().resolve_neg()
        for part in tensor.reshape(-1).split(_PIECE):
            piece = _cast(part.cpu(), dtype, key, self._name).contiguous()
            yield bytes(memory_of(piece))


def _fills_its_record(tensor: StoredTensor) -> bool:
    storage = tensor.storage
    if storage is None or storage.big_endian or tensor.flags or tensor.offset:
        return False
    return storage.record.size == tensor.nbytes


def _cast(old: torch.Tensor, dtype: str, key: str, file: str) -> torch.Tensor:
    if dtype_of(old) == dtype:
        return old
    new = old.to(getattr(torch, dtype))
    if is_dense(new) and new.isinf().any() and (new.isinf() & old.double().isfinite()).any():
        raise MismatchError(
            f"{key!r} in {file} has values that are too large for {new.dtype}. Nothing was "
            "written; bfloat16 has the range of float32."
        )
    return new
