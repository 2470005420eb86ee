"""Keep the dtype, memory format and device of moments: an optimizer's state for one parameter."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from ckptreg._formats.memory import is_dense
from ckptreg._formats.stored import leaves, map_leaves
from ckptreg._state.casts import same
from ckptreg._state.shards import is_sharded, local

# torch's optimizers keep these in the shape and the dtype of their parameter.
LIKE_PARAMETER = frozenset(
    [
        "exp_avg",
        "exp_avg_sq",
        "max_exp_avg_sq",
        "exp_inf",
        "momentum_buffer",
        "square_avg",
        "grad_avg",
        "acc_delta",
        "sum",
        "ax",
        "prev",
        "step_size",
    ]
)
# Each row: an option, a moment that shows the algorithm, and the moment that the option needs.
_NEEDS = (
    ("amsgrad", "exp_avg_sq", "max_exp_avg_sq"),
    ("centered", "square_avg", "grad_avg"),
    ("momentum", "square_avg", "momentum_buffer"),
)


def is_for_another_algorithm(optimizer: Any, state: Any) -> bool:
    """Adamax has Adam's options, so only its state tells the two apart."""
    if not isinstance(state, Mapping) or "exp_avg" not in state:
        return False
    is_torchs = type(optimizer).__module__.startswith("torch.optim.")
    return is_torchs and ("exp_inf" in state) != isinstance(optimizer, torch.optim.Adamax)


def laid_out_like(parameter: torch.Tensor, state: Any) -> Any:
    """The state in its parameter's memory format, since fused kernels pair elements by address."""
    if not isinstance(state, dict) or not _is_ordinary(parameter) or parameter.dim() < 2:
        return state
    strides = torch.empty_like(parameter, device="meta").stride()
    for key, value in state.items():
        if _is_ordinary(value) and value.shape == parameter.shape and value.stride() != strides:
            state[key] = value.new_empty_strided(value.shape, strides).copy_(value)
    return state


def _is_ordinary(value: Any) -> bool:
    return type(value) in (torch.Tensor, torch.nn.Parameter) and is_dense(value)


def on_gpus(moments: Mapping[Any, Any]) -> dict[torch.Tensor, dict[Any, Any]]:
    """Those entries of an optimizer's ``state`` that are on their parameter's GPU, or the like."""
    return {
        parameter: entry
        for parameter, entry in moments.items()
        if isinstance(parameter, torch.Tensor) and parameter.device.type not in ("cpu", "meta")
        if isinstance(entry, dict)
        if all(value.device == parameter.device for value in filter(_can_move, leaves(entry)))
    }


def move(entries: Mapping[torch.Tensor, dict[Any, Any]], device: str | None = None) -> None:
    """Move moments, within their entries, to a device or else back to their parameter's."""
    for parameter, entry in entries.items():
        entry.update(map_leaves(entry, partial(_moved, device or parameter.device)))


def _moved(device: str | torch.device, value: Any) -> Any:
    return value.to(device) if _can_move(value) else value


def _can_move(value: Any) -> bool:
    """A scalar, such as the count of steps, stays on the device that the optimizer chose for it."""
    return (type(value) is torch.Tensor or is_sharded(value)) and value.dim() > 0


def undo_writes_with(undo: ExitStack, entries: Any) -> None:
    """Have ``undo`` give these moments the values that they have now, from a copy on the host."""
    tensors = (local(leaf.detach()) for leaf in leaves(entries) if torch.is_tensor(leaf))
    for tensor in filter(_is_ordinary, tensors):
        if not tensor.is_meta:
            undo.callback(_write_back, tensor, tensor.to("cpu", copy=True))


def _write_back(tensor: torch.Tensor, values: torch.Tensor) -> None:
    if not same(tensor, values):  # One that was left alone may not be writable.
        tensor.copy_(values)


def undo_all_casts(old: Mapping[Any, Any], loaded: Mapping[Any, Any]) -> None:
    """``undo_casts`` for an optimizer that has just loaded its own ``old`` moments."""
    for parameter, entry in old.items():
        if isinstance(parameter, torch.Tensor):
            undo_casts(parameter, entry, loaded.get(parameter), parameter.dtype)


def undo_casts(parameter: torch.Tensor, given: Any, loaded: Any, old_dtype: Any) -> None:
    """Put back in ``loaded`` what torch's ``load_state_dict`` has changed in ``given``.

    torch casts every tensor to its parameter's dtype, though the optimizer may have kept it as
    integers or in a wider type, and it turns a string into the description of a generator. A
    floating type is put back only if the parameter still has ``old_dtype``, as in the stored run.
    """

    def restored(before: Any, after: Any) -> Any:
        if isinstance(before, torch.Tensor) and isinstance(after, torch.Tensor):
            on_purpose = old_dtype == parameter.dtype or not before.is_floating_point()
            cast = before.dtype != after.dtype == parameter.dtype
            return before.to(after.device) if cast and on_purpose else after
        if type(before) in (list, tuple) and type(after) is type(before):
            same_length = len(before) == len(after)
            return type(after)(map(restored, before, after)) if same_length else after
        if isinstance(before, dict) and isinstance(after, dict):
            return {key: restored(before.get(key), value) for key, value in after.items()}
        return before if isinstance(before, str) else after

    for key in _common_keys(given, loaded):
        loaded[key] = restored(given[key], loaded[key])


def narrowed(given: Any, loaded: Any) -> tuple[torch.dtype, torch.dtype] | None:
    """The stored and the loaded dtype of some moment that has lost precision, if there is any."""
    for key in _common_keys(given, loaded):
        before, after = given[key], loaded[key]
        both = torch.is_tensor(before) and torch.is_tensor(after)
        if both and after.element_size() < before.element_size():
            return before.dtype, after.dtype
    return None


def _common_keys(given: Any, loaded: Any) -> set[Any]:
    """The moments that both have. torch has rules of its own for the count of steps."""
    are_dicts = isinstance(given, dict) and isinstance(loaded, dict)
    return (given.keys() & loaded.keys()) - {"step"} if are_dicts else set()


def start_what_is_needed(moments: Mapping[Any, Any], group: Mapping[str, Any], option: str) -> None:
    """Give a group's parameters the running average that an option, just switched on, needs."""
    for name, like, needed in _NEEDS:
        for parameter in group["params"] if name == option and group.get(option) else ():
            state = moments.get(parameter, {})
            if like in state and needed not in state:
                state[needed] = torch.zeros_like(state[like])
