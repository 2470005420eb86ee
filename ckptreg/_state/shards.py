"""DTensors: find the part that this rank holds, and fill that part from a file."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ckptreg import _torch_private
from ckptreg._errors import ConfigError
from ckptreg._formats.tensors import TensorReader
from ckptreg._state.objects import is_wrapper_tensor, torch_dtype

# The ranges of indices that a rank holds of one dimension, in their order in the local tensor.
Ranges = list[range]


@dataclass(eq=False)
class LocalShard:
    """This rank's part of a DTensor. Unlike a DTensor, it can be a snapshot on the CPU.

    ``mesh`` lists the ranks that hold the tensor between them. ``has_replicas`` is whether
    another rank may hold the same part.
    """

    values: torch.Tensor
    ranges: list[Ranges] | None  # None on a rank that is outside the mesh.
    shape: tuple[int, ...]
    mesh: tuple[int, ...]
    has_replicas: bool

    def blocks(self) -> Iterator[tuple[tuple[int, ...], torch.Tensor]]:
        """Each unbroken block's start in the whole tensor, and its values."""
        for start, index in _blocks(self.ranges):
            yield start, self.values[index]


def is_sharded(value: Any) -> bool:
    # The class is known by name, since importing it takes a second and its module varies.
    return type(value).__name__ == "DTensor"


def local(tensor: Any) -> Any:
    """A DTensor's values on this rank, in place. Anything else is given back as it is."""
    if not is_sharded(tensor):
        return tensor
    values = tensor.to_local()
    # For float8 training, FSDP2 keeps each shard in a wrapper around one ordinary tensor.
    if hasattr(values, "__tensor_flatten__"):
        wrapper = values.detach()  # This leaves out what the wrapper has only cached.
        inner = [getattr(wrapper, name) for name in wrapper.__tensor_flatten__()[0]]
        if [(each.shape, each.dtype) for each in inner] == [(values.shape, values.dtype)]:
            return inner[0]
    return values


def local_shard(tensor: Any) -> LocalShard:
    ranges, mesh = _ranges(tensor), tensor.device_mesh
    ranks = tuple(mesh.mesh.flatten().tolist())
    copied = any(p.is_replicate() and mesh.size(i) > 1 for i, p in enumerate(tensor.placements))
    has_replicas = copied or len(ranks) < torch.distributed.get_world_size()
    return LocalShard(local(tensor), ranges, tuple(tensor.shape), ranks, has_replicas)


def sharded_like(
    live: Any, stored: Any, reader: TensorReader, *, device: str | None = None
) -> torch.Tensor:
    """A stored tensor as a DTensor laid out like a live one. Only this rank's part is kept.

    The result is on ``device``, which by default is that of the live tensor. A value that is
    only going to be copied into the live one should stay on the CPU, to spare the GPU's memory.
    """
    dtype = torch_dtype(stored) or live.dtype
    blocks = list(_blocks(_ranges(live)))
    # `from_local` would move real values to the mesh's device, even under CPU offload. It leaves
    # a meta tensor alone, and `empty_like` then gives a DTensor on any device.
    outline = type(live).from_local(
        torch.empty(local(live).shape, dtype=dtype, device="meta"),
        live.device_mesh,
        live.placements,
        shape=live.shape,
        stride=live.stride(),
    )
    result = torch.empty_like(outline, device=device or local(live).device)
    for start, index in blocks:
        target = local(result)[index]
        target.copy_(reader.region(stored, start, target.shape))
    return result


def refuse_fsdp1(name: str, module: nn.Module) -> None:
    """FSDP1 trains flat buffers, so its optimizer's state matches none of the stored weights."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    if fsdp is None or not torch.distributed.is_initialized():
        return
    for part in module.modules():
        # A trainer may have taken the outer wrapper off, which leaves the flat buffer.
        if isinstance(part, fsdp.FullyShardedDataParallel) or any(
            map(_torch_private.is_flattened, part.parameters(recurse=False))
        ):
            raise ConfigError(
                f"{name!r} is sharded with FSDP1 (FullyShardedDataParallel), which ckptreg does "
                "not support. Shard it with FSDP2 (torch.distributed.fsdp.fully_shard). Or load "
                "its weights before you wrap it, and store what FSDP1's own calls gather with "
                "ckptreg.write."
            )


def _ranges(tensor: Any) -> list[Ranges] | None:
    """What this rank holds of each dimension, or a refusal if that cannot be worked out.

    torch's own answer is one block for each rank, which is wrong for a strided shard.
    """
    if not hasattr(tensor, "__create_chunk_list__"):
        raise ConfigError(
            f"Sharded state needs torch 2.5 or newer, and this is {torch.__version__}. Upgrade "
            "torch, or gather the state into ordinary tensors first."
        )
    values, mesh = local(tensor), tensor.device_mesh
    if is_wrapper_tensor(values):
        raise ConfigError(
            f"A DTensor's shards are of the class {type(values).__name__}, which ckptreg cannot "
            "store or fill. Convert them to ordinary tensors first."
        )
    coordinate = mesh.get_coordinate()
    ranges = [[range(length)] for length in tensor.shape]
    for axis, placement in enumerate(tensor.placements):
        kind = type(placement).__name__
        if kind not in ("Replicate", "Shard", "_StridedShard"):
            raise ConfigError(f"A DTensor in the state is {kind}. Redistribute it first.")
        if kind != "Replicate" and coordinate is not None:
            # A strided shard is cut into `split_factor` sections, and takes its share of each.
            count = int(getattr(placement, "split_factor", 1))
            sections = (_chunk(ranges[placement.dim], index, count) for index in range(count))
            shares = (_chunk(section, coordinate[axis], mesh.size(axis)) for section in sections)
            ranges[placement.dim] = [span for share in shares for span in share]
    if coordinate is None:
        return None
    expected = tuple(sum(map(len, each)) for each in ranges)
    if expected != tuple(values.shape) and (values.numel() or 0 not in expected):
        raise ConfigError(
            f"A DTensor of shape {tuple(tensor.shape)} has a shard of {tuple(values.shape)}, where "
            f"its placements {tensor.placements} give {expected}. Cut it as torch.chunk does."
        )
    return ranges


def _chunk(ranges: Ranges, index: int, count: int) -> Ranges:
    """One of ``count`` chunks of these ranges laid end to end, cut as ``torch.chunk`` cuts."""
    size = -(-sum(map(len, ranges)) // count)
    first, result = index * size, []
    for span in ranges:
        result.append(span[max(first, 0) : max(first + size, 0)])
        first -= len(span)
    return [span for span in result if span]


def _blocks(ranges: list[Ranges] | None) -> Iterator[tuple[tuple[int, ...], tuple[slice, ...]]]:
    """Each block's start in the whole tensor, and its place in the local one."""
    if ranges is None:
        return
    dimensions = []
    for each in ranges:
        ends = itertools.accumulate(map(len, each))
        pairs = zip(each, ends, strict=True)
        dimensions.append([(r.start, slice(end - len(r), end)) for r, end in pairs if r])
    for block in itertools.product(*dimensions):
        yield tuple(start for start, _ in block), tuple(place for _, place in block)
