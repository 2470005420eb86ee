"""A run's checkpoints, and why each is there. This only reads."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from ckptreg._policy.history import Mode
from ckptreg._policy.retention import UNOPPOSED, Verdict
from ckptreg._policy.specs import PluginSpec
from ckptreg._run.catalog import SET_ASIDE
from ckptreg._run.directory import Directory
from ckptreg._storage.sources import Source, StorageOptions
from ckptreg.tools._folders import other_checkpoints
from ckptreg.tools._runs import open_run, saved_plugin_state, shared_size, size_of


@dataclass(frozen=True)
class ListedStep:
    """One checkpoint.

    Attributes:
        files: The names that hold it, the numbered one first.
        links: The links that lead to those.
        time: When ckptreg saved it, in seconds since the epoch.
        best_so_far: What a file from elsewhere gives as the run's best scores up to this step.
        kept_by: The plugins that want it, then the core's reasons. Empty if nothing does.
    """

    step: int
    files: tuple[str, ...]
    links: tuple[str, ...]
    size: int
    time: float | None
    scores: Mapping[str, float]
    best_so_far: Mapping[str, float]
    kept_by: tuple[str, ...]


@dataclass(frozen=True)
class Listing:
    """What ``ls`` found.

    Attributes:
        origin: What probably wrote the directory.
        plugins: The names of the plugins listed, or else of those that the run last had.
        tracked: The scores whose best is followed, and which way is better.
        scores: Every step's, including those of checkpoints that are gone.
        damaged: What is wrong with each file that cannot be opened. Tensors are not checked.
        others: Checkpoint files outside the layout, and with a slash the folders that hold any.
        set_aside: The size of what has been set aside.
        shared: The size of the tensors that incremental checkpoints share, and so do not count.
    """

    directory: str
    origin: str | None
    plugins: tuple[str, ...]
    tracked: Mapping[str, Mode]
    checkpoints: tuple[ListedStep, ...]
    scores: Mapping[int, Mapping[str, float]]
    damaged: Mapping[str, str]
    others: tuple[str, ...]
    set_aside: int
    shared: int


def ls(
    directory: Source,
    *,
    plugins: Iterable[PluginSpec] = (),
    storage_options: StorageOptions = None,
) -> Listing:
    """List a run, even a live one.

    Args:
        directory: The run directory, whoever wrote it.
        plugins: A policy whose reasons are shown in place of the run's own.
        storage_options: For fsspec, where the directory is a URL.

    Returns:
        Each checkpoint with its files, its scores and why it is kept, and what else is there.
    """
    run = open_run(directory, plugins, storage_options)
    catalog, items = run.catalog, run.scan.items
    steps = run.catalog.files_by_step()

    def listed(verdict: Verdict) -> ListedStep:
        step = verdict.checkpoint.step
        names = tuple(file.name for file in steps[step])
        return ListedStep(
            step=step,
            files=names,
            links=tuple(sorted(link for link, to in catalog.links.items() if to in names)),
            size=sum(size_of(run.store, name, items[name]) for name in names),
            time=verdict.checkpoint.time or None,
            scores=dict(verdict.checkpoint.metrics),
            best_so_far=catalog.inherited.get(step, {}),
            kept_by=_reasons(run, verdict),
        )

    damaged = {name: file.damage for name, file in catalog.files.items() if file.damage}
    for link, target in catalog.links.items():
        if target not in items:
            damaged[link] = f"{run.store.locate(link)} is a link to {target}, which is not there."
    with saved_plugin_state(run):
        verdicts = run.verdicts()
    return Listing(
        directory=str(run.store.locate()),
        origin=run.policy.origin,
        plugins=tuple(run.policy.plugins.by_name or catalog.policy.get("plugins", ())),
        tracked={track.metric: track.mode for track in run.policy.tracks},
        checkpoints=tuple(map(listed, verdicts)),
        scores={step: scores for step, scores in sorted(catalog.scores.items()) if scores},
        damaged=damaged,
        others=other_checkpoints(run),
        set_aside=size_of(run.store, SET_ASIDE, items[SET_ASIDE]) if SET_ASIDE in items else 0,
        shared=shared_size(run.store),
    )


def _reasons(run: Directory, verdict: Verdict) -> tuple[str, ...]:
    then = run.catalog.reasons.get(verdict.checkpoint.step)
    if run.policy.plugins.by_name or then is None:
        return verdict.reasons if verdict.keep else ()
    # The plugins' votes are as of the last save. The core's reasons, such as a pin, are today's.
    votes = [reason for reason in then if reason in run.catalog.policy.get("plugins", ())]
    was_opposed = verdict.reasons == UNOPPOSED != tuple(then)
    return (*votes, *(() if was_opposed else verdict.reasons))
