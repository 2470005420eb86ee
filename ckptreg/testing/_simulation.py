"""A run with no bytes: the core's own naming and pruning, over a store that holds nothing."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import cast

from ckptreg._errors import ConfigError
from ckptreg._policy.layout import Layout
from ckptreg._policy.policy import Policy
from ckptreg._policy.retention import Verdict
from ckptreg._policy.scores import as_metrics, mistyped_metric
from ckptreg._policy.specs import PluginSpec
from ckptreg._run import aliases, pruning
from ckptreg._run.catalog import Catalog
from ckptreg._run.draft import draft_save
from ckptreg._run.files import Files
from ckptreg._run.position import Lineage, Position
from ckptreg._storage.store import Store


@dataclass(frozen=True)
class Simulation:
    """What a run would leave behind.

    Attributes:
        kept: The steps that still have a checkpoint, oldest first.
        deleted: For each other step, the step after whose save it went.
        files: Each name in the directory, links included, and the step that it holds.
        verdicts: Why each checkpoint is there, as ``Checkpointer.explain`` would say.
    """

    kept: list[int]
    deleted: dict[int, int]
    files: dict[str, int]
    verdicts: list[Verdict]


def simulate(
    plugins: Iterable[PluginSpec],
    steps: Iterable[int],
    scores: Mapping[str, Sequence[float | None]] | None = None,
    *,
    layout: Layout | None = None,
    late: bool = False,
    seconds_per_step: float = 1.0,
) -> Simulation:
    """Save each of ``steps`` under a policy, with no I/O. Of the hooks, only ``should_keep`` runs.

    Args:
        plugins: As for a ``Checkpointer``.
        steps: The steps that are saved, in increasing order.
        scores: For each metric, one score for each of ``steps``. None is no score.
        layout: As for a ``Checkpointer``.
        late: Scores arrive after their save, as with ``record_metrics``.
        seconds_per_step: A checkpoint's ``time`` is its step times this.

    Returns:
        What the run would leave behind, and when the rest would go.

    Raises:
        ConfigError: The steps do not rise, or the scores do not fit them or the plugins.

    Example:
        >>> simulate([{"type": "keep_last", "n": 2}], range(5)).kept
        [3, 4]
    """
    policy, steps, store = Policy.of(plugins, layout), list(steps), cast(Store, _NoStore())
    if policy.layout.latest_kind == "pointer":  # It holds no step, and may be in another directory.
        policy.layout = replace(policy.layout, latest=None)
    files = _SimulatedFiles(store, policy, Catalog(store.locate()))
    deleted: dict[int, int] = {}
    for step, metrics in _saves(steps, scores or {}):
        before = {step, *files.catalog.primary_files()}
        if problem := mistyped_metric(policy.tracks, metrics, files.catalog.history, step):
            raise ConfigError(problem)
        files.save(step, {} if late else metrics, time=step * seconds_per_step)
        if late and metrics:
            files.catalog.add_scores(step, metrics)
            files.name_and_prune()
        deleted.update(dict.fromkeys(before - files.catalog.primary_files().keys(), step))
    kept = list(files.catalog.primary_files())
    return Simulation(kept, dict(sorted(deleted.items())), files.listing(), pruning.judge(files))


def _saves(
    steps: Sequence[int], scores: Mapping[str, Sequence[float | None]]
) -> Iterable[tuple[int, dict[str, float]]]:
    for previous, step in pairwise([-1, *steps]):
        if not hasattr(step, "__index__") or step <= previous:
            raise ConfigError(f"steps must be whole numbers that rise from 0 or more: {step!r}.")
    if not isinstance(scores, Mapping) or not all(
        isinstance(metric, str) and hasattr(values, "__len__") for metric, values in scores.items()
    ):
        raise ConfigError("scores must map metrics to lists, as in {'accuracy': [0.1, 0.4]}.")
    for metric, values in scores.items():
        if len(values) != len(steps):
            raise ConfigError(f"{metric!r} has {len(values)} scores for {len(steps)} steps.")
    for index, step in enumerate(steps):
        yield int(step), as_metrics({metric: values[index] for metric, values in scores.items()})


class _SimulatedFiles(Files):
    """Does what ``Directory`` does at a save, less the reading and writing."""

    def save(self, step: int, metrics: Mapping[str, float], time: float) -> None:
        lineage = Lineage({(file.step, file.id) for file in self.catalog.files.values()})
        draft = draft_save(self, Position(lineage), step, metrics, only_if_best=False)
        self.catalog = draft.catalog
        self.catalog.add(replace(draft.file, id=None, time=time))  # With no id, no copy reads it.
        self.name_and_prune()

    def name_and_prune(self) -> None:
        aliases.update(self)
        for file, _ in pruning.files_to_delete(self, pruning.judge(self)):
            self.catalog.remove(file.name)

    def delete(self, name: str, why: str) -> None:
        self.catalog.remove(name)  # Without the line in the log, which would be untrue.

    def listing(self) -> dict[str, int]:
        held = {name: file.step or 0 for name, file in self.catalog.files.items()}
        linked = {name: held[target] for name, target in self.catalog.links.items()}
        return dict(sorted({**held, **linked}.items(), key=lambda item: item[::-1]))


class _NoStore:
    """What ``Files`` asks of a store. It keeps nothing: the catalog alone knows what there is."""

    def locate(self, name: str = "") -> Path:
        return Path("simulated", name)

    def link(self, name: str, target: str) -> bool:
        return True

    def copy(self, name: str, new: str, *, folder: bool) -> None: ...

    move = copy
