"""A copy of the state that later training cannot change, in buffers that are used again."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

import torch

from ckptreg import _torch_private
from ckptreg._formats.memory import is_dense, size_of
from ckptreg._formats.stored import leaves, map_leaves
from ckptreg._formats.tensors import memory_key
from ckptreg._state.shards import LocalShard

_ALIGNMENT = 64
_SMALL_SLAB = 2**21  # Bytes. A slab of this size is worth having however little it holds.
_FULL_ENOUGH = 7 / 8


class Snapshotter:
    """A snapshot is good until the next is taken."""

    def __init__(self) -> None:
        self._on_cpu: list[torch.Tensor] = []
        self._pinned: list[torch.Tensor] = []

    @torch.inference_mode(False)
    @torch.no_grad()
    def take(self, data: Any) -> Any:
        """A copy of nested data with its tensors on the CPU. Tied tensors stay tied."""
        found = (leaf.values if type(leaf) is LocalShard else leaf for leaf in leaves(data))
        tensors = {id(leaf): leaf for leaf in found if isinstance(leaf, torch.Tensor)}
        firsts: dict[Hashable, torch.Tensor] = {}
        tied_to = {key: firsts.setdefault(memory_key(t) or key, t) for key, t in tensors.items()}
        dense = [*filter(is_dense, firsts.values())]
        on_cpu, on_cuda = [t for t in dense if t.is_cpu], [t for t in dense if t.is_cuda]
        self._prepare(on_cpu, on_cuda)
        copies = dict(zip(map(id, on_cpu + on_cuda), self._on_cpu + self._pinned, strict=True))
        copies |= {id(t): t.to("cpu", copy=True) for t in firsts.values() if id(t) not in copies}
        shards: dict[LocalShard, LocalShard] = {}

        def copied(value: Any) -> Any:
            if type(value) is LocalShard:
                return shards.setdefault(value, replace(value, values=copied(value.values)))
            return copies[id(tied_to[id(value)])] if id(value) in tied_to else value

        # Before the buffers are filled, which would push all this out of the processor's cache.
        snapshot = map_leaves(data, copied)
        _torch_private.copy_all(self._on_cpu, on_cpu)
        # These copies go on the current stream, so they follow the work that made the values. They
        # are waited for, so that no other stream can change a value while it is being copied.
        _torch_private.copy_all(self._pinned, on_cuda)
        for device in {tensor.device for tensor in on_cuda}:
            torch.cuda.current_stream(device).synchronize()
        return snapshot

    def _prepare(self, on_cpu: list[torch.Tensor], on_cuda: list[torch.Tensor]) -> None:
        """Make a buffer for each tensor, unless the last snapshot has left one that fits."""
        del self._on_cpu[len(on_cpu) :]
        for position, tensor in enumerate(on_cpu):
            if position == len(self._on_cpu) or _form(self._on_cpu[position]) != _form(tensor):
                self._on_cpu[position : position + 1] = [torch.empty_like(tensor, device="cpu")]
        if list(map(_form, self._pinned)) != list(map(_form, on_cuda)):
            self._pinned = []  # First, so that torch can use their memory for the new ones.
            self._pinned = packed_buffers(on_cuda, pin_memory=True)


def _form(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.dtype


def packed_buffers(tensors: Sequence[torch.Tensor], *, pin_memory: bool) -> list[torch.Tensor]:
    """A CPU buffer like each tensor, cut from slabs whose sizes are powers of two.

    torch rounds every pinned allocation up to a power of two, so a buffer for each tensor could
    take twice the state's size. A tensor that fills no slab well gets ordinary memory, to which
    copying is slower but just as right.
    """
    sizes = [-(-size_of(t) // _ALIGNMENT) * _ALIGNMENT for t in tensors]
    left = sorted((i for i, size in enumerate(sizes) if size), key=lambda i: -sizes[i])
    buffers: dict[int, torch.Tensor] = {}
    while left:
        total, largest = sum(sizes[i] for i in left), sizes[left[0]]
        capacity = 1 << max(total.bit_length() - 1, (largest - 1).bit_length())
        offsets, used = {}, 0
        for i in left:
            if used + sizes[i] <= capacity:
                offsets[i], used = used, used + sizes[i]
        if capacity > _SMALL_SLAB and used < _FULL_ENOUGH * capacity:
            del left[0]
            continue
        slab = torch.empty(capacity, dtype=torch.uint8, device="cpu", pin_memory=pin_memory)
        for i, offset in offsets.items():
            like = torch.empty_like(tensors[i], device="meta")
            elements = slab[offset : offset + sizes[i]].view(like.dtype)
            buffers[i] = elements.as_strided(like.shape, like.stride())
        left = [i for i in left if i not in offsets]
    return [
        buffers[i] if i in buffers else torch.empty_like(tensor, device="cpu")
        for i, tensor in enumerate(tensors)
    ]
