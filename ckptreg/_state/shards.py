"""DTensors: this rank's block of one, on the way out and on the way in."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from ckptreg import _torch_private
from ckptreg._errors import ConfigError
from ckptreg._formats.tensors import TensorReader


@dataclass
class Block:
    """The part of a sharded tensor that this rank holds."""

    values: torch.Tensor
    start: tuple[int, ...]
    whole: tuple[int, ...]


def is_sharded(value: Any) -> bool:
    # By name, since importing the class would take a second, and it has moved between releases.
    return type(value).__name__ == "DTensor"


def local(tensor: Any) -> Any:
    return tensor.to_local() if is_sharded(tensor) else tensor


def block_of(tensor: Any) -> Block:
    _check_supported(tensor)
    return Block(tensor.to_local(), _torch_private.local_block(tensor)[0], tuple(tensor.shape))


def sharded_like(live: Any, stored: Any, reader: TensorReader) -> torch.Tensor:
    """A stored tensor as a DTensor laid out like a live one. Only this rank's block is kept."""
    _check_supported(live)
    values = reader.region(stored, *_torch_private.local_block(live)).to(live.device)
    result: torch.Tensor = type(live).from_local(
        values, live.device_mesh, live.placements, shape=live.shape, stride=live.stride()
    )
    return result


def _check_supported(tensor: Any) -> None:
    if not hasattr(tensor, "__create_chunk_list__"):
        raise ConfigError(
            f"Sharded state needs torch 2.5 or newer, and this is {torch.__version__}. Upgrade "
            "torch, or gather the state into ordinary tensors first."
        )
    if any(placement.is_partial() for placement in tensor.placements):
        raise ConfigError("A DTensor in the state is Partial. Redistribute it before saving.")
