"""Whether a model has become NaN or infinite, as opposed to holding such values on purpose.

Only parameters and the running statistics of norm layers are looked at. Other buffers hold masks,
sentinels and counters, and one that matters to training spoils the parameters within a step.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from ckptreg._errors import listing
from ckptreg._state.shards import local
from ckptreg._state.wrappers import Unwrapped

# A tensor's name for messages, the tensor, and how many of its elements may be other than finite.
Watched = tuple[str, torch.Tensor, int]

_STATISTICS = ("running_mean", "running_var")
_BLOCK = 2**22  # Elements that are counted at a time, so that counting takes little memory.

# By a module's `id`. It outlives a Checkpointer, since a script may make a new one for each save.
_ON_PURPOSE: dict[int, dict[str, int]] = {}


def remember_start(module: nn.Module) -> None:
    """Count the infinities that a module starts with, such as a mask's, unless that is known."""
    if id(module) not in _ON_PURPOSE:
        _ON_PURPOSE[id(module)] = {}
        weakref.finalize(module, _ON_PURPOSE.pop, id(module), None)
        remember_loaded([module])


def remember_loaded(modules: Iterable[nn.Module]) -> None:
    """Count them again for the modules that are watched, since a file may have brought more."""
    for module in modules:
        if (counts := _ON_PURPOSE.get(id(module))) is not None:
            for key, tensor in _learned(Unwrapped(module)):
                counts[key] = max(counts.get(key, 0), _count_on_purpose(tensor))


def watched(modules: Mapping[str, nn.Module], payload: Mapping[str, Any]) -> list[Watched]:
    """The tensors of a payload that show divergence. None of them is read yet."""
    found: list[Watched] = []
    for name, module in modules.items():
        stored, allowed = payload.get(name), _ON_PURPOSE.get(id(module), {})
        for key, _ in _learned(Unwrapped(module)) if isinstance(stored, Mapping) else ():
            if isinstance(tensor := stored.get(key), torch.Tensor):  # type: ignore[union-attr]
                label = key if name == "model" else f"{name}:{key}"
                found.append((label, local(tensor), allowed.get(key, 0)))
    return found


def diverged(tensors: Iterable[Watched]) -> str | None:
    """The reason to mark a checkpoint that holds these tensors, if there is one."""
    spoiled = [label for label, tensor, allowed in tensors if _count_nonfinite(tensor) > allowed]
    return f"NaN or infinite values in {listing(spoiled, 2)}" if spoiled else None


def _learned(module: Unwrapped) -> Iterator[tuple[str, torch.Tensor]]:
    keys = module.parameter_keys()
    yield from ((keys[id(parameter)], parameter) for parameter in module.module.parameters())
    for name, buffer in module.module.named_buffers():
        if name.endswith(_STATISTICS):
            yield module.bare_key(name).replace("_checkpoint_wrapped_module.", ""), buffer


def _count_on_purpose(tensor: torch.Tensor) -> int:
    if torch.nn.parameter.is_lazy(tensor) or not (count := _count_nonfinite(local(tensor))):
        return 0
    if isinstance(tensor, nn.Parameter) and not tensor.requires_grad:
        return count
    # Nobody trains from NaN, or from nothing but infinities: that model has diverged already.
    ruined = bool(local(tensor).isnan().any()) or count == local(tensor).numel() > 1
    return 0 if ruined else count


@torch.no_grad()
def _count_nonfinite(tensor: torch.Tensor) -> int:
    if tensor.is_meta or not (tensor.is_floating_point() or tensor.is_complex()):
        return 0
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return 0  # Packed or quantized in its own way, so that these operations may not exist.
    if tensor.layout != torch.strided:
        tensor = tensor.coalesce().values() if tensor.is_sparse else tensor.values()
    if not tensor.numel() or "float4" in str(tensor.dtype):  # That type has no NaN or infinity.
        return 0
    if tensor.element_size() > 1 and _surely_finite(tensor):
        return 0
    blocks = tensor.reshape(-1).split(_BLOCK)
    widened = (block.float() if block.element_size() == 1 else block for block in blocks)
    return sum(block.numel() - int(block.isfinite().sum()) for block in widened)


def _surely_finite(tensor: torch.Tensor) -> bool:
    """One quick pass: a sum is finite only if all its terms are. It may also just overflow."""
    if tensor.dtype == torch.float16:  # Its sums overflow all the time.
        in_one_pass = torch.__version__ >= "2.5"  # Old releases lack that for float16 on a CPU.
        bounds = tensor.aminmax() if in_one_pass else (tensor.amin(), tensor.amax())
        return all(math.isfinite(bound) for bound in bounds)
    return bool(tensor.sum().isfinite())
