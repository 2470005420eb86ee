"""A copy of the state that later training cannot change, in buffers that are used again."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch

from ckptreg import _torch_private
from ckptreg._formats.stored import map_leaves
from ckptreg._state.shards import Block


class Snapshotter:
    """A snapshot is good until the next is taken."""

    def __init__(self) -> None:
        self._buffers: list[torch.Tensor] = []

    def take(self, data: Any) -> Any:
        sources: list[torch.Tensor] = []
        seen: dict[Any, torch.Tensor] = {}

        def buffered(value: Any) -> Any:
            if type(value) is Block:
                return replace(value, values=buffered(value.values))
            if not isinstance(value, torch.Tensor):
                return value
            if value.layout != torch.strided or value.is_quantized:
                return value.to("cpu", copy=True)
            place = (value.data_ptr(), value.shape, value.stride(), value.dtype, value.device)
            if place not in seen:  # Tied weights are copied once, and stay tied.
                seen[place] = self._buffer(len(sources), value)
                sources.append(value)
            return seen[place]

        with torch.inference_mode(False), torch.no_grad():
            copy = map_leaves(data, buffered)
            del self._buffers[len(sources) :]
            self._copy(sources)
        return copy

    def _buffer(self, position: int, like: torch.Tensor) -> torch.Tensor:
        if position < len(self._buffers):
            buffer = self._buffers[position]
            if buffer.shape == like.shape and buffer.dtype == like.dtype:
                return buffer
        buffer = torch.empty_like(like, device="cpu", pin_memory=like.is_cuda)
        self._buffers[position : position + 1] = [buffer]
        return buffer

    def _copy(self, sources: list[torch.Tensor]) -> None:
        devices = {source.device for source in sources}
        if any(device.type not in ("cpu", "cuda") for device in devices):
            for buffer, source in zip(self._buffers, sources, strict=True):
                buffer.copy_(source)
            return
        # On the current stream, so after the work that made these values; and waited for, so that
        # no other stream can change them under the copy.
        _torch_private.copy_all(self._buffers, sources)
        for device in devices:
            if device.type == "cuda":
                torch.cuda.current_stream(device).synchronize()
