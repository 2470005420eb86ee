"""What the trials share: fresh copies of the plugin, a tiny run, and ways to see a change."""

from __future__ import annotations

import copy
import inspect
import math
from collections.abc import Callable, Collection, Generator, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import MemberDescriptorType, SimpleNamespace
from typing import Any

import torch
from torch import nn

from ckptreg._errors import PluginError, listing
from ckptreg._policy.registry import Plugins
from ckptreg._policy.specs import PluginSpec, build
from ckptreg._session.checkpointer import Checkpointer
from ckptreg._storage.sources import Source
from ckptreg.hookspecs import hookimpl

# The score of each save. Under either mode, the best checkpoint changes during the run.
_SCORES = (None, 0.5, 0.75, math.nan, 0.25, 0.75)
_LATE = (2, 4)  # The positions of those that arrive after their save.


@dataclass
class Bench:
    """One trial's plugin and directory. The fields but ``folder`` are as in ``check_plugin``."""

    spec: PluginSpec
    folder: Path
    model: nn.Module | None
    source: Source | Mapping[str, Any] | None
    metrics: Collection[str]
    rebuilt: Collection[str]

    def __post_init__(self) -> None:
        self.name, self.plugin = build(_copy_of(self.spec))
        registry = Plugins([self.plugin])
        self.layout = registry.layout()
        self.metrics = [*self.metrics, *(track.metric for track in registry.tracks())] or ["loss"]
        self._last_save: Source | None = None

    def fresh_plugin(self) -> Any:
        """The plugin as a new process would have it."""
        return build(_copy_of(self.spec))[1]

    def fresh_state(self) -> dict[str, Any]:
        model = self.model
        if model is None:
            model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 2))
        model = copy.deepcopy(model)
        return {"model": model, "optimizer": torch.optim.SGD(model.parameters(), 0.1, 0.9)}

    def checkpointer(self, state: Mapping[str, Any], *plugins: Any) -> Checkpointer:
        return Checkpointer(
            self.folder, state, plugins=plugins, layout=self.layout, distributed=False
        )

    def run(self, *plugins: Any, state: dict[str, Any] | None = None) -> dict[str, Any]:
        """Train and save a few steps under these plugins, and give the final state."""
        state = state or self.fresh_state()
        with self.checkpointer(state, *plugins) as checkpointer:
            for position, score in enumerate(_SCORES):
                step, late = self.layout.first_step + position, position in _LATE
                _train(state)
                metrics = None if score is None else dict.fromkeys(self.metrics, score)
                saved = checkpointer.save(step, None if late else metrics)
                # A resume finds the last save by itself, unless that is marked.
                self._last_save = saved.path if saved and saved.mark else None
                if late and metrics:
                    checkpointer.record_metrics(step, metrics)
        return state

    def resume(self, state: Mapping[str, Any], *plugins: Any) -> list[str]:
        """Resume from the run's last save, even a marked one, and give the names left out."""
        with self.checkpointer(state, *plugins) as checkpointer:
            return list(checkpointer.resume(self._last_save, skip=["rng"]).report.skipped)

    def watched(self, look: Callable[[], Any], *hooks: str) -> list[Any]:
        """The plugin, with witnesses that raise if one of its hooks changes what ``look`` gives."""

        def witness(hook: str) -> Witness:
            @hookimpl(wrapper=True, specname=hook)
            def around() -> Generator[None, Any, Any]:
                with unchanged(look, f"{hook} changed"):
                    return (yield)

            return Witness(around=around)

        return [self.plugin, *map(witness, hooks)]


class Witness(SimpleNamespace):
    """A plugin that only watches. Errors show this name."""


def values(data: Any, path: str = "") -> dict[str, Any]:
    """A comparable copy of each leaf, by its path. Objects that are not data count by type."""
    if isinstance(data, Mapping | list | tuple):
        items = data.items() if isinstance(data, Mapping) else enumerate(data)
        leaves = {} if isinstance(data, Mapping) else {f"len({path})": len(data)}
        for key, item in items:
            leaves.update(values(item, f"{path}/{key}".lstrip("/")))
        return leaves
    if isinstance(data, set | frozenset):
        return {path: sorted(map(repr, data))}
    if hasattr(data, "tolist"):
        return {path: repr(data.tolist())}  # As text, so that NaN equals NaN.
    return {path: repr(data) if isinstance(data, int | float | str | bytes | None) else type(data)}


@contextmanager
def unchanged(look: Callable[[], Any], fault: str) -> Iterator[None]:
    before = values(look())
    yield
    require_same(before, values(look()), fault)


def require_same(before: Mapping[str, Any], after: Mapping[str, Any], fault: str) -> None:
    if changed := [path for path in {**before, **after} if before.get(path) != after.get(path)]:
        raise PluginError(f"{fault} {listing(changed, 3)}.")


def state_dicts(state: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value.state_dict() for name, value in state.items()}


def _train(state: Mapping[str, Any]) -> None:
    for parameter in state["model"].parameters():
        parameter.grad = parameter.detach() + 1 if parameter.requires_grad else None
    state["optimizer"].step()
    for buffer in state["model"].buffers():
        if buffer.is_floating_point():
            buffer.add_(1)


def _copy_of(spec: Any) -> Any:
    """A deep copy, in which any object that refuses to be copied is shared with the original."""
    if inspect.ismodule(spec):
        return spec
    if isinstance(spec, dict) or _can_copy(spec, {}):
        return copy.deepcopy(spec, _share_uncopyable(spec, {}))
    # Filled in by hand, since the plugin's own `__getstate__` may be what refuses.
    kind: Any = type(spec)
    fresh, attributes = kind.__new__(kind), dict(_attributes(spec))
    memo = {id(spec): fresh}
    for name, value in copy.deepcopy(attributes, _share_uncopyable(attributes, memo)).items():
        object.__setattr__(fresh, name, value)
    return fresh


def _share_uncopyable(container: Any, memo: dict[int, Any]) -> dict[int, Any]:
    """Add the members that cannot be copied to a ``deepcopy`` memo, so that it shares them."""
    pending, seen = [container], set()
    while pending:
        value = pending.pop()
        if id(value) in seen or _can_copy(value, memo):
            continue
        seen.add(id(value))
        if isinstance(value, dict):
            pending += [*value, *value.values()]
        elif isinstance(value, list | tuple | set):
            pending += value
        else:
            memo[id(value)] = value
    return memo


def _can_copy(value: Any, memo: dict[int, Any]) -> bool:
    try:
        copy.deepcopy(value, dict(memo))
    except Exception:  # Each kind of object refuses with an error of its own choice.
        return False
    return True


def _attributes(plugin: Any) -> Iterator[tuple[str, Any]]:
    yield from getattr(plugin, "__dict__", {}).items()
    for name, slot in inspect.getmembers(type(plugin)):
        if isinstance(slot, MemberDescriptorType) and name[:2] != "__" and hasattr(plugin, name):
            yield name, getattr(plugin, name)
