"""From stored tensors to real ones, in memory of their own."""

from __future__ import annotations

import sys
from collections.abc import Hashable, Iterable, Sequence
from contextlib import closing
from operator import add, sub
from typing import Any

import torch

from ckptreg._errors import CheckpointError
from ckptreg._formats import threads
from ckptreg._formats.blob import Record, by_blob
from ckptreg._formats.contents import no_collection, reading
from ckptreg._formats.device import PinnedRing
from ckptreg._formats.limits import MalformedError
from ckptreg._formats.memory import Pager, allocate, memory_of
from ckptreg._formats.stored import (
    ITEM_SIZES,
    Storage,
    StoredTensor,
    TorchValue,
    leaves,
    map_leaves,
)

_WORTH_A_THREAD = 2**18
# Lazy devices, such as XLA, give many tensors one pointer. Other vendors' make no promise.
_ADDRESSABLE = frozenset(["cpu", "cuda", "xpu", "mps"])
_ORDINARY = (torch.Tensor, torch.nn.Parameter)


def memory_key(tensor: torch.Tensor) -> Hashable | None:
    """A key that two live tensors share only if they are the same view of the same memory.

    It is None where that cannot be known: for a subclass other than ``Parameter``, for a sparse,
    nested, quantized or empty tensor, and on a device without data pointers. Two Nones are no
    sign of a tie. Memory is used again once it is freed, so keep the tensor with its key.
    """
    start = memory_start(tensor)
    if start is None:
        return None
    return (start, tensor.shape, tensor.stride(), tensor.is_conj(), tensor.is_neg())


def memory_start(tensor: torch.Tensor) -> Hashable | None:
    """The part of ``memory_key`` that tells where the first element is, and its dtype."""
    if type(tensor) not in _ORDINARY or tensor.layout != torch.strided:
        return None
    device = tensor.device
    if device.type not in _ADDRESSABLE or tensor.is_quantized or tensor.is_nested:
        return None
    try:
        pointer = tensor.data_ptr()
    except RuntimeError:  # A wrapper made by `torch.func` has no storage.
        return None
    # On MPS a pointer is a buffer's handle plus an offset, so only the two together are unique.
    offset = tensor.storage_offset()
    if pointer <= offset * tensor.element_size():  # There is no memory behind it.
        return None
    return (device, pointer, offset, tensor.dtype)


class TensorReader:
    """Reads and verifies one file's tensors, each byte once. Shared storage stays shared."""

    def __init__(self, name: str) -> None:
        self._name, self._pager = name, Pager()
        self._buffers: dict[Record, torch.Tensor] = {}
        self._typed: dict[tuple[Record, str], torch.Tensor] = {}
        self._joined: dict[StoredTensor, torch.Tensor] = {}

    def load(self, data: Any) -> Any:
        """A copy of nested data, with real tensors in place of stored ones."""
        with reading(self._name), no_collection():
            return self.build(data)

    def build(self, data: Any) -> Any:
        """The same as ``load``, for a caller that reports a failure in its own words."""
        self._fetch(storage for leaf in leaves(data) for storage in _storages(leaf))
        return map_leaves(data, self._build)

    def read_onto(self, device: torch.device, tensors: Iterable[StoredTensor]) -> None:
        """Read large tensors straight onto a device, where ``load`` then gives them."""
        storages = [tensor.storage for tensor in tensors if tensor.kind == "dense"]
        native = (s.record for s in storages if s and s.big_endian == (sys.byteorder == "big"))
        large = {r for r in native if r.fills_in_turn and r.size >= _WORTH_A_THREAD}
        with closing(PinnedRing(device)) as ring:
            for group, _ in by_blob(large - self._buffers.keys()):
                for record in group:
                    # Outside `reading`, which would take a full device for a damaged file.
                    buffer = torch.empty(record.size, dtype=torch.uint8, device=device)
                    with reading(self._name):
                        record.fill_in_turn(ring.to_device(buffer))
                    self._buffers[record] = buffer

    def region(self, value: Any, start: Sequence[int], shape: Sequence[int]) -> torch.Tensor:
        """A block of a tensor. Whatever else had to be read for it is not kept."""
        if not (isinstance(value, StoredTensor) and value.kind == "sharded"):
            whole: torch.Tensor = TensorReader(self._name).load(value)
            return whole[_block(start, shape)].clone(memory_format=torch.contiguous_format)
        result = torch.empty(tuple(shape), dtype=self._dtype(value.dtype), device="cpu")
        for shard in value.parts:
            first = list(map(max, start, shard.start))
            ends = map(min, map(add, start, shape), map(add, shard.start, shard.shape))
            size = list(map(sub, ends, first))
            if all(length > 0 for length in size):
                with reading(self._name):
                    piece: torch.Tensor = TensorReader(self._name).load(shard.open(to_read=True))
                if piece.shape == result.shape and size == list(shape):
                    return piece
                inside = _block(list(map(sub, first, shard.start)), size)
                result[_block(list(map(sub, first, start)), size)] = piece[inside]
        return result

    def _fetch(self, storages: Iterable[Storage]) -> None:
        wanted = {s.record: s for s in storages if s.record not in self._buffers}
        for records, readers in by_blob(wanted):
            shared = []
            # Allocating waits for any thread that is getting pages, so it is all done first.
            for record in records:
                task = (wanted[record], allocate(record.size))
                if readers > 1 and record.size >= _WORTH_A_THREAD:
                    shared.append(task)
                else:
                    self._fill(task)
            threads.share(self._fill, shared, readers)

    def _fill(self, task: tuple[Storage, torch.Tensor]) -> None:
        storage, buffer = task
        record = storage.record
        self._pager.populate(buffer)
        record.fill(memory_of(buffer))
        if storage.big_endian != (sys.byteorder == "big"):
            width = ITEM_SIZES[storage.dtype] // (2 if "complex" in storage.dtype else 1)
            buffer = buffer.view(-1, width).flip(1).view(-1)
        self._buffers[record] = buffer

    def _build(self, value: Any) -> Any:
        if isinstance(value, StoredTensor):
            return self._tensor(value)
        if isinstance(value, Storage):
            return self._elements(value, value.dtype)[value.offset :]
        if isinstance(value, TorchValue):
            if value.kind == "size":
                return torch.Size(value.value)
            if value.kind == "device":
                return torch.device(value.value) if _is_device(value.value) else value.value
            return self._dtype(value.value) if value.kind == "dtype" else value.value
        return value

    def _tensor(self, stored: StoredTensor) -> torch.Tensor:
        if stored.kind == "meta":
            return torch.empty(stored.shape, dtype=self._dtype(stored.dtype), device="meta")
        if stored.kind == "quantized":
            return self._quantized(stored)
        if stored.kind == "sharded":
            if stored not in self._joined:
                self._joined[stored] = self.region(stored, [0] * len(stored.shape), stored.shape)
            return self._joined[stored].detach()
        if stored.storage is None:
            return self._sparse(stored)
        elements = self._elements(stored.storage, stored.dtype)
        tensor = elements.as_strided(stored.shape, stored.stride, stored.offset)
        tensor = tensor.conj().resolve_conj() if "conj" in stored.flags else tensor
        return tensor.neg() if "neg" in stored.flags else tensor

    def _elements(self, storage: Storage, dtype: str) -> torch.Tensor:
        if (storage.record, dtype) not in self._typed:
            buffer = self._buffers[storage.record]
            if spare := storage.record.size % ITEM_SIZES[dtype]:
                buffer = buffer[:-spare]
            # Viewing bytes as a quantized dtype would make a tensor that crashes torch.
            kind = self._dtype(dtype) if not dtype.startswith("q") else torch.uint8
            self._typed[storage.record, dtype] = (
                buffer.view(kind) if buffer.numel() else buffer.new_empty(0, dtype=kind)
            )
        return self._typed[storage.record, dtype]

    def _sparse(self, stored: StoredTensor) -> torch.Tensor:
        *parts, coalesced = map(self._build, stored.parts)
        if stored.kind == "sparse_coo":
            indices, values = parts
            tensor = torch.sparse_coo_tensor(indices, values, stored.shape, check_invariants=True)
            return tensor.coalesce() if coalesced else tensor
        layout = getattr(torch, stored.kind)
        return torch.sparse_compressed_tensor(
            parts[0], parts[1], parts[2], stored.shape, layout=layout, check_invariants=True
        )

    def _quantized(self, stored: StoredTensor) -> torch.Tensor:
        assert stored.storage is not None
        scheme, scale, zero, *axis = map(self._build, stored.parts)
        zeros = torch.zeros(stored.shape, device="cpu")
        dtype = self._dtype(stored.dtype)
        if scheme == "torch.per_tensor_affine":
            tensor = torch.quantize_per_tensor(zeros, scale, zero, dtype)
        else:
            scale, zero = torch.as_tensor(scale), torch.as_tensor(zero)
            if dtype == torch.qint32 and zero.is_floating_point():  # torch would crash.
                raise MalformedError("a qint32 tensor in it has zero points that are not integers")
            tensor = torch.quantize_per_channel(zeros, scale, zero, axis[0], dtype)
        data = self._buffers[stored.storage.record].untyped_storage()
        return tensor.set_(data, stored.offset, stored.shape, stored.stride)

    def _dtype(self, name: str) -> torch.dtype:
        dtype = getattr(torch, name, None)
        if not isinstance(dtype, torch.dtype):
            raise CheckpointError(
                f"{self._name} holds {name} values, which torch {torch.__version__} lacks. "
                "Read it with a newer torch."
            )
        return dtype


def _block(start: Sequence[int], shape: Sequence[int]) -> tuple[slice, ...]:
    return tuple(slice(first, first + size) for first, size in zip(start, shape, strict=True))


def _storages(leaf: Any) -> Iterable[Storage]:
    if isinstance(leaf, StoredTensor):
        return leaf.storages()
    return [leaf] if isinstance(leaf, Storage) else ()


def _is_device(name: str) -> bool:
    """Vendors' devices, such as ``npu``, exist only once their package is imported."""
    return name.partition(":")[0] in ("cpu", "cuda", "meta", "mps", "xpu", "xla", "hpu")
