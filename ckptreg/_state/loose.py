"""Loose parameters: trained ones that are in no module of the state, as a learnt temperature is.

No state dict holds their values, so the file's header does, by their place in their optimizer.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from ckptreg._errors import ConfigError
from ckptreg._formats.stored import leaves
from ckptreg._formats.tensors import memory_key
from ckptreg._state.optimizers import moments_of, parameters_of
from ckptreg._state.shards import is_sharded, local


def outside_modules(optimizer: Any, names: Mapping[int, Any]) -> list[torch.Tensor]:
    return [parameter for parameter in parameters_of(optimizer) if id(parameter) not in names]


def unsaved(optimizer: Any, names: Mapping[int, Any], states: Any) -> dict[int, torch.Tensor]:
    """Of the parameters outside the modules, those that are trained and are not in ``states``."""
    if not (found := outside_modules(optimizer, names)):
        return {}
    held = {_identity(value) for value in leaves(states) if isinstance(value, torch.Tensor)}
    moments = moments_of(optimizer) or {}
    return {
        number: parameter
        for number, parameter in enumerate(found)
        if parameter.requires_grad or parameter.grad is not None or parameter in moments
        if _identity(parameter) not in held
    }


def capture(name: str, optimizer: Any, names: Mapping[int, Any], states: Any) -> dict[int, Any]:
    """The values that the header is to hold for one optimizer."""
    found = unsaved(optimizer, names, states)
    if any(map(is_sharded, found.values())):
        raise ConfigError(
            f"{name!r} trains a sharded parameter that belongs to no module in the state. Add its "
            "module to the state. Nothing was written."
        )
    return {number: parameter.detach() for number, parameter in found.items()}


def _identity(tensor: torch.Tensor) -> Any:
    """What a parameter shares with its entry in a state dict."""
    return memory_key(local(tensor)) or id(tensor)
