"""A copy of a module or another object as it is, for undoing a load that ran its own code."""

from __future__ import annotations

import copy
from collections import Counter, OrderedDict, defaultdict, deque
from contextlib import nullcontext
from itertools import chain
from typing import Any

import torch

from ckptreg import _torch_private
from ckptreg._formats.memory import size_of
from ckptreg._formats.stored import map_leaves
from ckptreg._formats.tensors import memory_key
from ckptreg._state.casts import same, without_subclass
from ckptreg._state.objects import cloned, copy_of, is_wrapper_tensor, refill
from ckptreg._state.shards import local
from ckptreg._state.wrappers import Unwrapped

_CONTAINERS = frozenset([dict, OrderedDict, defaultdict, Counter, list, set, deque, tuple])
_WORTH_MOVING = 2**16  # Bytes. A smaller tensor takes no room to speak of on a GPU.


class Backup:
    """Each layer's attributes, the containers among them, and each tensor's shape and values.

    All of that is needed, since loading code may write, resize, replace or add tensors, and may set
    any attribute. The values are kept on the CPU.

    Attributes:
        state: A copy of the module's state dict, which shares those values.
    """

    def __init__(self, module: Unwrapped) -> None:
        self._module, live = module, module.state_dict()
        self._containers: dict[int, tuple[Any, Any]] = {}
        self._tensors: dict[int, tuple[torch.Tensor, type, torch.Tensor]] = {}
        self._values: dict[Any, tuple[torch.Tensor, torch.Tensor]] = {}
        pending = [*module.module.modules(), *module.tensors().values()]
        self._record([*map(vars, pending), *pending, *live.values()])
        self.state = map_leaves(live, self._copy)

    def _record(self, pending: list[Any]) -> None:
        for value in pending:
            if isinstance(value, torch.Tensor) and id(value) not in self._tensors:
                self._tensors[id(value)] = (value, type(value), value.data)
                pending.append(vars(value))  # A quantized subclass keeps its parts there.
                self._copy(value)
            elif type(value) in _CONTAINERS and id(value) not in self._containers:
                items = list(value.items() if isinstance(value, dict) else value)
                self._containers[id(value)] = (value, items)
                pending += value.values() if isinstance(value, dict) else items

    def _copy(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            # A quantized layer's packed weights are replaced by a load, and never written.
            return value if isinstance(value, torch.ScriptObject) else copy.deepcopy(value)
        if torch.nn.parameter.is_lazy(value) or is_wrapper_tensor(local(value)) or value.is_meta:
            return value
        view = without_subclass(local(value).detach())
        place = memory_key(view) or id(value)
        if place not in self._values:
            self._values[place] = (view, view.to("cpu", copy=True))
        return self._values[place][1]

    def restore(self) -> None:
        # `load_state_dict` may be the very code that has just failed, so it is the last resort.
        self._put_back()
        live = self._module.state_dict()
        changed = [key for key, value in self.state.items() if not same(live.get(key), value)]
        # What still differs is inside objects of the module's own, which only its code can reach.
        try:
            if not all(key.endswith("_extra_state") for key in changed):
                self._module.load(
                    live | {k: self.state[k] for k in changed}, _torch_private.versions(self.state)
                )
            else:
                for key in changed:
                    owner = self._module.parts[key.rpartition(".")[0]]
                    owner.set_extra_state(self.state[key])
        finally:
            if changed:
                self._put_back()

    @torch.no_grad()
    def _put_back(self) -> None:
        for container, items in self._containers.values():
            if _has_changed(container, items):
                refill(container, items)
        for tensor, kind, data in self._tensors.values():
            if type(tensor) is not kind:  # A lazy tensor changes its class when it gets a shape.
                tensor.data, tensor.__class__ = data, kind
            elif _has_moved(tensor, data):
                tensor.data = data
        for view, values in self._values.values():
            if not same(view, values):
                with torch.inference_mode() if view.is_inference() else nullcontext():
                    view.copy_(values)


class StateBackup:
    """A copy of an object's state dict. Large tensors from a GPU wait on the CPU."""

    def __init__(self, state: Any) -> None:
        self._devices: dict[int, torch.device] = {}  # By the id of each copy that waits.
        self._state = copy_of(state, self._copy)

    def state(self) -> Any:
        """The state dict as it was, with each tensor on its own device."""
        devices = self._devices
        return copy_of(self._state, lambda t: t.to(devices[id(t)]) if id(t) in devices else t)

    def _copy(self, tensor: torch.Tensor) -> torch.Tensor:
        is_plain = type(tensor) is torch.Tensor and not (tensor.requires_grad or tensor.is_meta)
        if not is_plain or tensor.is_cpu or size_of(tensor) < _WORTH_MOVING:
            return cloned(tensor)
        self._devices[id(on_cpu := tensor.cpu())] = tensor.device
        return on_cpu


def _has_changed(container: Any, items: list[Any]) -> bool:
    """Whether a container no longer holds these very objects. A dict's are given as pairs."""
    now = list(container)
    if isinstance(container, dict):
        now, items = list(chain(*container.items())), list(chain(*items))
    return len(now) != len(items) or any(a is not b for a, b in zip(now, items, strict=True))


def _has_moved(tensor: torch.Tensor, data: torch.Tensor) -> bool:
    """Whether a tensor was resized, or was given other memory, since ``data`` was taken from it."""
    if torch.nn.parameter.is_lazy(tensor) or is_wrapper_tensor(tensor):
        return False
    ours, old = without_subclass(tensor.data), without_subclass(data)
    return (ours.shape, ours.dtype, memory_key(ours)) != (old.shape, old.dtype, memory_key(old))
