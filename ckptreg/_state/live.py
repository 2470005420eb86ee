"""The objects that a ``Checkpointer`` looks after."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from ckptreg._errors import ConfigError
from ckptreg._policy.registry import Plugins
from ckptreg._state import loose, optimizers, zero
from ckptreg._state.edits import notes
from ckptreg._state.shards import is_sharded
from ckptreg._state.wrappers import Unwrapped


class LiveState:
    """The caller's state, sorted by kind.

    Attributes:
        objects: All of it, by name. ``modules``, ``optimizers`` and ``others`` divide it up.
        plugins: The plugins that have state, under names that cannot clash with the objects'.
        units: Each optimizer with its schedulers, which are among the ``others``.
    """

    def __init__(self, state: Mapping[str, Any], plugins: Plugins) -> None:
        if not isinstance(state, Mapping):
            raise ConfigError("state must map names to objects, as in {'model': model}.")
        self.objects = {
            name: _stateful(name, value) for name, value in state.items() if value is not None
        }
        if not self.objects:
            raise ConfigError("state has nothing but None. Give it the model: {'model': model}.")
        self.modules = {n: v for n, v in self.objects.items() if isinstance(v, nn.Module)}
        rest = {n: v for n, v in self.objects.items() if n not in self.modules}
        self.optimizers = {n: v for n, v in rest.items() if optimizers.groups_of(v) is not None}
        # Generators are loaded last, since a loader that uses one draws from it as it loads.
        others = sorted(rest.items(), key=lambda item: isinstance(item[1], _GeneratorState))
        self.others = {n: v for n, v in others if n not in self.optimizers}
        self.plugins = plugins.stateful()
        self.units = notes.units_of(self.optimizers, self.others)
        self.note_settings("open")

    def note_settings(self, occasion: notes.Occasion) -> None:
        """Note what the optimizers and schedulers were built with, if that is not known yet."""
        for unit in self.units:
            unit.take_notes(occasion)

    def capture(self, *, many_ranks: bool) -> tuple[dict[str, Any], dict[str, Any]]:
        """Every object's state dict, and the header's description of them for a resume."""
        modules = {name: Unwrapped(module) for name, module in self.modules.items()}
        # ZeRO comes first, so that no rank fails elsewhere while the others wait for it here.
        gathered = {
            name: zero.gathered_state(value, many_ranks=many_ranks)
            for name, value in self.optimizers.items()
            if zero.inside(value)
        }
        payload = {
            name: gathered[name] if name in gathered else modules.get(name, value).state_dict()
            for name, value in self.objects.items()
        }
        names = parameter_names(modules) if self.optimizers else {}
        self.note_settings("save")
        rest = [state for name, state in payload.items() if name not in self.optimizers]
        return payload, {
            "names": list(payload),
            "modules": list(modules),
            "parameters": {n: optimizers.describe(v, names) for n, v in self.optimizers.items()},
            "settings": {n: each for unit in self.units for n, each in unit.described().items()},
            "loose": {n: loose.capture(n, v, names, rest) for n, v in self.optimizers.items()},
        }

    def main_object(self) -> object:
        """The main module without its wrappers or, if there is no module, the first object."""
        name = min(self.modules, key=lambda name: (name != "model", name), default=None)
        return Unwrapped(self.modules[name]).module if name else next(iter(self.objects.values()))

    def is_sharded(self) -> bool:
        return any(is_sharded(p) for module in self.modules.values() for p in module.parameters())


def parameter_names(modules: Mapping[str, Unwrapped]) -> dict[int, tuple[str, str]]:
    """Each parameter's module and key, by its ``id``. A shared one is named as in ``model``."""
    return {
        parameter: (name, key)
        for name in sorted(modules, key=lambda name: (name == "model", name))
        for parameter, key in modules[name].parameter_keys().items()
    }


class _GeneratorState:
    def __init__(self, generator: torch.Generator) -> None:
        self._generator = generator

    def state_dict(self) -> dict[str, torch.Tensor]:
        return {"state": self._generator.get_state()}

    def load_state_dict(self, state: Mapping[str, torch.Tensor]) -> None:
        self._generator.set_state(state["state"].clone())


def _stateful(name: object, value: Any) -> Any:
    if not isinstance(name, str):
        raise ConfigError(f"The names in state must be strings, not {name!r}.")
    if isinstance(value, torch.Generator):
        return _GeneratorState(value)
    methods = (getattr(value, method, None) for method in ("state_dict", "load_state_dict"))
    if isinstance(value, type) or not all(map(callable, methods)):
        raise ConfigError(
            f"state[{name!r}] is a {type(value).__name__}, with no state_dict and load_state_dict. "
            "Give the object itself, not its state dict; plain values go in save(extra=...)."
        )
    return value
