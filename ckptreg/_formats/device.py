"""Copies between a GPU and the host that overlap with checksums and with the disk.

This is the only place that knows of streams, events and pinned buffers. It has run only on a
simulated device, so it is used only for the kind of device that ``CKPTREG_OVERLAP`` names.
"""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import cycle
from typing import Any, NamedTuple

import torch

from ckptreg._errors import CheckpointError
from ckptreg._formats.memory import memory_of, size_of

SLOT_SIZE = 2**23  # A power of two, to which torch would round a pinned allocation anyway.
_SLOTS = 4


def overlaps(device: torch.device) -> bool:
    return os.environ.get("CKPTREG_OVERLAP") == device.type


class _Slot(NamedTuple):
    buffer: torch.Tensor
    copied: Any  # An event that follows the last copy to or from the buffer.


class PinnedRing:
    """A few pinned buffers, which a stream of its own copies in turn. Close it after use."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._backend = device, getattr(torch, device.type)
        self._stream = self._backend.Stream(device)
        pin = device.type != "cpu"
        buffers = torch.empty(_SLOTS, SLOT_SIZE, dtype=torch.uint8, device="cpu", pin_memory=pin)
        self._slots = cycle([_Slot(buffer, self._backend.Event()) for buffer in buffers])

    def to_host(self, blocks: Iterable[torch.Tensor]) -> Iterator[memoryview]:
        """The bytes of each block, which must fit a slot. They last until the next is asked for."""
        self._follow_queued_work()
        started: deque[tuple[_Slot, int]] = deque()
        for block in blocks:
            if len(started) == _SLOTS:
                yield _arrived(*started.popleft())
            slot, size = next(self._slots), size_of(block)
            self._copy(slot.buffer[:size].view(block.dtype).view(block.shape), block.detach(), slot)
            started.append((slot, size))
        while started:
            yield _arrived(*started.popleft())

    def to_device(self, target: torch.Tensor) -> Iterator[memoryview]:
        """Views to fill, one after another, with the content of a new tensor of bytes."""
        self._follow_queued_work()  # That may still use the memory which torch gave to the target.
        for part in target.split(SLOT_SIZE):
            slot = next(self._slots)
            try:
                yield _arrived(slot, len(part))
                self._copy(part, slot.buffer[: len(part)], slot)
            except RuntimeError as error:  # Which would pass for a sign of a damaged file.
                raise CheckpointError(f"A copy to {self._device} has failed: {error}") from error

    def close(self) -> None:
        """Wait for every copy, so that any stream may then use or change the tensors."""
        self._stream.synchronize()

    def _follow_queued_work(self) -> None:
        self._stream.wait_stream(self._backend.current_stream(self._device))

    def _copy(self, target: torch.Tensor, source: torch.Tensor, slot: _Slot) -> None:
        with self._backend.stream(self._stream):
            target.copy_(source, non_blocking=True)
        slot.copied.record(self._stream)


def _arrived(slot: _Slot, size: int) -> memoryview:
    slot.copied.synchronize()
    return memory_of(slot.buffer)[:size]
