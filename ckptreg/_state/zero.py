"""``ZeroRedundancyOptimizer``, of whose state each rank holds a share."""

from __future__ import annotations

from typing import Any

import torch

from ckptreg._errors import ConfigError


def inside(optimizer: Any) -> Any:
    """The ZeRO optimizer that this is or wraps, or None."""
    inner = getattr(optimizer, "optimizer", optimizer)
    return inner if hasattr(inner, "consolidate_state_dict") else None


def gathered_state(optimizer: Any, *, many_ranks: bool) -> Any:
    """All ranks' state on rank 0. A rank that saves alone must have consolidated it itself."""
    zero = inside(optimizer)
    if many_ranks and zero.world_size != torch.distributed.get_world_size():
        raise ConfigError(
            "A ZeroRedundancyOptimizer over only some of the ranks is not supported. Use an "
            "ordinary optimizer on each rank, or shard the model with fully_shard."
        )
    if not type(zero).state_dict.__module__.startswith("torch."):
        return optimizer.state_dict()  # mmengine's subclass consolidates in there.
    if many_ranks or zero.world_size == 1:
        zero.consolidate_state_dict(to=0)
    return optimizer.state_dict() if zero.rank == 0 else {}


def own_state(optimizer: Any) -> Any:
    """Any optimizer's state dict. ZeRO's comes without its moments, which take all the ranks."""
    zero = inside(optimizer)
    return torch.optim.Optimizer.state_dict(zero) if zero else optimizer.state_dict()
