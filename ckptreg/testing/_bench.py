"""What the trials share: fresh copies of the plugin, a tiny run, and ways to see a change."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from ckptreg._errors import PluginError, listing
from ckptreg._policy.registry import Plugins
from ckptreg._policy.specs import PluginSpec, build
from ckptreg._session.checkpointer import Checkpointer
from ckptreg._storage.sources import Source
from ckptreg.hookspecs import hookimpl
from ckptreg.testing._copies import copy_of

# One for each save, and whether it comes late. The best changes hands under either mode.
_SCORES = [
    (None, False),
    (0.5, False),
    (0.75, True),
    (math.nan, False),
    (0.25, True),
    (0.75, False),
]


class Bench:
    """One trial's plugin and directory."""

    def __init__(
        self,
        spec: PluginSpec,
        folder: Path,
        model: nn.Module | None,
        source: Source | Mapping[str, Any] | None,
        metrics: Collection[str],
        rebuilt: Collection[str],
    ) -> None:
        self._spec, self._model = spec, model
        self.folder, self.source, self.rebuilt = folder, source, rebuilt
        self.name, self.plugin = self._build()
        # What a resume has to name to get the last save: its path if that was marked, else nothing.
        self._marked_last: Source | None = None
        registry = Plugins([self.plugin])
        self.layout = registry.layout()
        self._metrics = [*metrics, *(track.metric for track in registry.tracks())] or ["loss"]

    def _build(self) -> tuple[str, Any]:
        return build(copy_of(self._spec))

    def fresh_plugin(self) -> Any:
        """The plugin as a new process would have it."""
        return self._build()[1]

    def fresh_state(self) -> dict[str, Any]:
        model = self._model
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
            for step, (score, late) in enumerate(_SCORES, self.layout.first_step):
                _train(state)
                metrics = None if score is None else dict.fromkeys(self._metrics, score)
                saved = checkpointer.save(step, None if late else metrics)
                self._marked_last = saved.path if saved and saved.mark else None
                if late and metrics:
                    checkpointer.record_metrics(step, metrics)
        return state

    def resume(self, state: Mapping[str, Any], *plugins: Any) -> list[str]:
        """Resume from the run's last save, even a marked one, and give the names left out."""
        with self.checkpointer(state, *plugins) as checkpointer:
            return list(checkpointer.resume(self._marked_last, skip=["rng"]).report.skipped)

    def watched(self, look: Callable[[], Any], *hooks: str) -> tuple[list[Any], list[str]]:
        """The plugin between two witnesses, and a list that gains each change to ``look()``."""
        changes: list[str] = []
        seen: dict[str, Any] = {}

        def witnesses(hook: str) -> tuple[Any, Any]:
            @hookimpl(tryfirst=True, specname=hook)
            def before() -> None:
                seen[hook] = values(look())

            @hookimpl(trylast=True, specname=hook)
            def after() -> None:
                if changed := differences(seen[hook], values(look())):
                    changes.append(f"{hook} changed {listing(changed, 3)}.")

            return SimpleNamespace(before=before), SimpleNamespace(after=after)

        first, last = zip(*map(witnesses, hooks), strict=True)
        return [*first, self.plugin, *last], changes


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


def differences(before: Mapping[str, Any], after: Mapping[str, Any]) -> list[str]:
    return [path for path in {**before, **after} if before.get(path) != after.get(path)]


@contextmanager
def unchanged(data: Any, fault: str) -> Iterator[None]:
    before = values(data)
    yield
    require_same(before, values(data), fault)


def require_same(before: Mapping[str, Any], after: Mapping[str, Any], fault: str) -> None:
    if changed := differences(before, after):
        raise PluginError(f"{fault}: {listing(changed, 3)}.")


def state_dicts(state: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value.state_dict() for name, value in state.items()}


def _train(state: Mapping[str, Any]) -> None:
    for parameter in state["model"].parameters():
        parameter.grad = parameter.detach() + 1 if parameter.requires_grad else None
    state["optimizer"].step()
    for buffer in state["model"].buffers():
        if buffer.is_floating_point():
            buffer.add_(1)
