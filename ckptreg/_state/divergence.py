"""Whether a model has become NaN or infinite, as opposed to holding such values on purpose.

Only parameters and the running statistics of norm layers are looked at. Other buffers hold masks,
sentinels and counters, and one that matters to training spoils the parameters within a step.
"""

from __future__ import annotations

import cmath
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from ckptreg._errors import listing, warn
from ckptreg._state.objects import is_wrapper_tensor
from ckptreg._state.shards import local
from ckptreg._state.wrappers import Unwrapped

_STATISTICS = ("running_mean", "running_var")
_BLOCK = 2**22  # Elements that are counted at a time, so that counting takes little memory.


@dataclass
class _Baseline:
    """What is known of one module.

    Attributes:
        allowed: For each key that is checked, how many of its elements may be other than finite.
        seen: The keys that have been sorted into those that are checked and those that are not.
    """

    allowed: dict[str, int] = field(default_factory=dict)
    seen: set[str] = field(default_factory=set)


# A module's name in the state, its tensors that show divergence by their keys, and its baseline.
Watched = tuple[str, dict[str, torch.Tensor], _Baseline]

# A baseline stays with its module, since a script may make a new Checkpointer for each save.
_baselines: Any = WeakIdKeyDictionary()


def remember_start(module: nn.Module) -> None:
    """Count the infinities that a module starts with, such as a mask's, unless that is known."""
    if module not in _baselines:
        _baselines[module] = _Baseline()
        _raise_baseline(module)


def remember_loaded(modules: Iterable[nn.Module], file: str) -> None:
    """Count them again after a load, and warn if the file has brought weights that diverged."""
    for module in modules:
        if module in _baselines and (ruined := _raise_baseline(module)):
            warn(
                f"After loading {file}, the model has NaN or infinite values in "
                f"{listing(ruined, 2)}. The run that wrote it had probably diverged, so load an "
                "earlier checkpoint."
            )


def watched(modules: Mapping[str, nn.Module], payload: Mapping[str, Any]) -> list[Watched]:
    """The tensors of a payload that show divergence. None of them is read yet.

    Training waits for this, so a module is walked only if its state dict has a new key.
    """
    found: list[Watched] = []
    for name, module in modules.items():
        stored, baseline = payload.get(name), _baselines.setdefault(module, _Baseline())
        if not isinstance(stored, Mapping):
            continue
        if not baseline.seen.issuperset(stored):
            for key, _ in _learned(module):
                baseline.allowed.setdefault(key, 0)
            baseline.seen.update(stored)
        keys = (key for key in baseline.allowed if isinstance(stored.get(key), torch.Tensor))
        found.append((name, {key: local(stored[key]) for key in keys}, baseline))
    return found


def watched_live(module: nn.Module) -> list[Watched]:
    """The same for a model that a trainer stores by itself. Its own tensors are looked at."""
    return watched({"model": module}, {"model": dict(_learned(module))})


def diverged(modules: Iterable[Watched]) -> str | None:
    """The reason to mark a checkpoint that holds these tensors, if there is one."""
    spoiled = [
        key if name == "model" else f"{name}:{key}"
        for name, tensors, baseline in modules
        for key, tensor in tensors.items()
        if _count_nonfinite(tensor) > baseline.allowed[key]
    ]
    return f"NaN or infinite values in {listing(spoiled, 2)}" if spoiled else None


def _learned(module: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """The parameters and the running statistics, by their keys in the state dict."""
    bare = Unwrapped(module)
    keys = bare.parameter_keys()
    yield from ((keys[id(parameter)], parameter) for parameter in bare.module.parameters())
    yield from (item for item in bare.buffers().items() if item[0].endswith(_STATISTICS))


def _raise_baseline(module: nn.Module) -> list[str]:
    """Allow the values that are not finite on purpose. Gives the keys that have other such."""
    allowed, ruined = _baselines[module].allowed, []
    for key, tensor in _learned(module):
        count = 0 if torch.nn.parameter.is_lazy(tensor) else _count_nonfinite(local(tensor))
        if count and _has_diverged(tensor, count):
            ruined.append(key)
            count = 0
        allowed[key] = max(allowed.get(key, 0), count)
    return ruined


def _has_diverged(tensor: torch.Tensor, nonfinite: int) -> bool:
    """Nobody trains from NaN, or from nothing but infinities. A frozen tensor may hold anything."""
    if isinstance(tensor, nn.Parameter) and not tensor.requires_grad:
        return False
    return bool(local(tensor).isnan().any()) or nonfinite == local(tensor).numel() > 1


def _count_nonfinite(tensor: torch.Tensor) -> int:
    if tensor.is_meta or not (tensor.is_floating_point() or tensor.is_complex()):
        return 0
    if is_wrapper_tensor(tensor):
        return 0  # Packed or quantized in its own way, so that these operations may not exist.
    tensor = tensor.detach()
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
        return all(cmath.isfinite(bound.item()) for bound in bounds)
    return cmath.isfinite(tensor.sum().item())
