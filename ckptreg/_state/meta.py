"""Filling a module that was built on the meta device, with no second copy of its weights.

The tensors that are read from the file become the module's own. Each parameter stays the object
that it was, so ties hold, and an optimizer that was built earlier still trains it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from ckptreg._errors import MismatchError, advice, listing, warn
from ckptreg._formats.stored import StoredTensor
from ckptreg._formats.tensors import TensorReader
from ckptreg._state.casts import cast_problem
from ckptreg._state.objects import torch_dtype
from ckptreg._state.wrappers import Unwrapped

_ORDINARY = (torch.Tensor, nn.Parameter)


class MetaTensors:
    """A module's parameters and buffers that are on the meta device. Usually there are none."""

    def __init__(
        self, module: Unwrapped, target: Mapping[str, Any], file: str, *, resuming: bool
    ) -> None:
        self._file = file
        self._tensors: dict[str, torch.Tensor] = {}
        empty = [key for key, value in target.items() if _is_meta(value)]
        if not empty:
            return
        tensors = module.tensors() | module.buffers()
        self._tensors = {key: tensor for key, tensor in tensors.items() if tensor.is_meta}
        # accelerate keeps offloaded weights elsewhere, and would put those back before each step.
        if any(hasattr(part, "_hf_hook") for part in module.parts.values()):
            raise self._refusal(empty, "accelerate has offloaded them.")
        if unknown := [key for key in empty if key not in self._tensors]:
            raise self._refusal(unknown, "They are neither parameters nor buffers.")
        if special := [k for k, t in self._tensors.items() if type(t) not in _ORDINARY]:
            kind = type(self._tensors[special[0]]).__name__
            raise self._refusal(special, f"A {kind} cannot be filled there.")
        if resuming:
            raise self._refusal(self._tensors, "Only a warm start or an evaluation fills those.")
        if not hasattr(torch.utils, "swap_tensors"):
            raise self._refusal(self._tensors, "Filling those takes torch 2.3 or newer.")

    def read_and_cast(self, values: Mapping[str, Any], keys: Iterable[str]) -> dict[str, Any]:
        """Read and cast tensors one at a time, so that the model is never held in two dtypes."""
        state = {}
        for key in keys:
            stored, live = values.get(key), self._tensors.get(key)
            if live is None or not isinstance(stored, StoredTensor):
                continue
            if torch_dtype(stored) != live.dtype:
                value = TensorReader(self._file).load(stored)
                # A tensor that the cast would change stays as it is, and the load then refuses it.
                state[key] = value if cast_problem(value, live) else value.to(live.dtype)
        return state

    def check_filled(self, filled: Mapping[str, Any], *, strict: bool) -> None:
        """A tensor on the meta device has no initial value to keep, so each needs a source."""
        done = {id(self._tensors.get(key)) for key, value in filled.items() if not _is_meta(value)}
        if unfilled := [key for key, tensor in self._tensors.items() if id(tensor) not in done]:
            problem = f"{self._file} has nothing for {listing(unfilled)}, on the meta device."
            if strict:
                raise MismatchError(
                    f"{problem} Build those on a real device: accelerate.init_empty_weights() does "
                    "so for buffers."
                    + advice(" To leave them for a later load, pass strict=False.")
                )
            warn(f"{problem} They stay there, without values.")

    def fill(
        self, state: Mapping[str, Any], may_take: Callable[[str], bool], undo: ExitStack
    ) -> None:
        """Give each meta tensor its value. That is copied, unless ``may_take`` allows its key."""
        taken: set[int] = set()
        for key, live in self._tensors.items():
            # A tied tensor is no longer on the meta device once its first key has been filled.
            if key not in state or _is_meta(state[key]) or not live.is_meta:
                continue
            value = state[key].detach()
            if may_take(key) and _can_replace(value, live) and value.data_ptr() not in taken:
                taken.add(value.data_ptr())
            else:
                value = torch.empty_like(live.detach(), device=value.device).copy_(value)
            new = nn.Parameter(value, False) if type(live) is nn.Parameter else value
            vars(new.requires_grad_(live.requires_grad)).update(vars(live))
            try:
                torch.utils.swap_tensors(live, new)
            except RuntimeError as error:
                raise self._refusal([key], f"torch cannot replace it: {error}.") from error
            undo.callback(torch.utils.swap_tensors, live, new)

    def _refusal(self, keys: Iterable[str], reason: str) -> MismatchError:
        return MismatchError(
            f"{self._file} cannot be loaded into {listing(keys)}, on the meta device. {reason} "
            "Build the module on a real device. Or call to_empty(device=...) on it, and then tie "
            "and initialize its tensors, before you build its optimizer."
        )


def _is_meta(value: Any) -> bool:
    if isinstance(value, StoredTensor):
        return value.kind == "meta"
    return isinstance(value, torch.Tensor) and value.is_meta


def _can_replace(value: torch.Tensor, live: torch.Tensor) -> bool:
    """Whether a tensor has the form of the module's, and is not a view of something larger."""
    if value.layout != torch.strided or value.stride() != live.stride():
        return False
    is_whole = value.untyped_storage().nbytes() == value.numel() * value.element_size()
    return is_whole and value.dtype == live.dtype
