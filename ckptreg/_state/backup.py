"""A copy of a module's state, for undoing a load that ran the module's own code."""

from __future__ import annotations

import copy
from typing import Any

import torch

from ckptreg import _torch_private
from ckptreg._state.shards import local
from ckptreg._state.wrappers import Unwrapped


class Backup:
    def __init__(self, module: Unwrapped) -> None:
        self._module, state = module, module.state_dict()
        self._versions = _torch_private.versions(state)
        self._values = {
            key: local(value).detach().to("cpu", copy=True)
            if isinstance(value, torch.Tensor)
            else copy.deepcopy(value)
            for key, value in state.items()
            if not torch.nn.parameter.is_lazy(value)
        }
        again = module.state_dict()
        # Quantized layers, for one, hand out copies, so writing into those would change nothing.
        self._packed = not all(_is_live(key, state[key], again[key]) for key in self._values)

    @torch.no_grad()
    def restore(self) -> None:
        module = self._module
        if self._packed:
            module.load(self._values, self._versions)
            return
        # Not through `load_state_dict`, which may be the very code that has just failed.
        live = module.state_dict()
        for key, value in self._values.items():
            owner, _, leaf = key.rpartition(".")
            if leaf == "_extra_state":
                module.parts[owner].set_extra_state(value)
            elif local(live[key]).shape != value.shape and owner in module.parts:
                getattr(module.parts[owner], leaf).data = value.to(live[key].device)
            else:
                local(live[key]).copy_(value)


def _is_live(key: str, value: Any, again: Any) -> bool:
    if key.endswith("_extra_state") or not isinstance(value, torch.Tensor):
        return key.endswith("_extra_state")
    return value.layout != torch.strided or local(value).data_ptr() == local(again).data_ptr()
