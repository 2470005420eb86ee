"""Reductions that work on any backend, and without a process group."""

from __future__ import annotations

import torch
import torch.distributed as dist

from ckptreg._session.ranks import world_size


def is_first_rank() -> bool:
    return world_size() == 1 or dist.get_rank() == 0


def reduce_tensor(tensor: torch.Tensor, n: float | None = None) -> torch.Tensor:
    """The sum over the ranks, divided by ``n`` or by their number. ``tensor`` is not changed.

    Args:
        tensor: This rank's value. All ranks must make the call.
        n: The divisor, if not the number of ranks.

    Returns:
        A new tensor, which is the same on all ranks.
    """
    total = tensor.clone(memory_format=torch.contiguous_format)
    if world_size() > 1:
        dist.all_reduce(total)
    return total / (world_size() if n is None else n)


def over_ranks(*numbers: float, maximum: bool = False) -> list[float]:
    """Each number's sum, or maximum, over the ranks."""
    values = [float(number) for number in numbers]
    if world_size() == 1:
        return values
    device = "cuda" if "nccl" in dist.get_backend() else "cpu"
    tensor = torch.tensor(values, dtype=torch.float64, device=device)
    dist.all_reduce(tensor, dist.ReduceOp.MAX if maximum else dist.ReduceOp.SUM)
    return tensor.tolist()
