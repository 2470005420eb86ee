"""The layout of a run directory that nobody has described."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from ckptreg._errors import CorruptCheckpointError, NotFoundError
from ckptreg._policy.history import Checkpoint, History, Track
from ckptreg._policy.layout import Layout
from ckptreg._policy.registry import Plugins
from ckptreg._run.catalog import Catalog
from ckptreg._run.header import KEY
from ckptreg._storage.sources import open_in
from ckptreg._storage.store import Item, Store
from ckptreg.hookspecs import hookimpl
from ckptreg.tools._folders import SUFFIXES as SUFFIXES
from ckptreg.tools._origins import MM_BESTS, origin_of
from ckptreg.tools._series import layout_of, series_in

TRAINERS = ("mmengine", "mmcv 1.x")
_POINTER = "last_checkpoint"


@dataclass(frozen=True)
class Naming:
    """A layout and its tracked scores: a plugin that has no say in what is kept."""

    layout: Layout
    tracks: tuple[Track, ...] = ()
    origin: str | None = None


class Linked:
    """Keeps what a link or ``last_checkpoint`` leads to: deleting it would break that name."""

    def __init__(self, store: Store, items: Mapping[str, Item], layout: Layout) -> None:
        bests = {name for name in items if (match := layout.match(name)) and match.role == "best"}
        targets = [item.target for name, item in items.items() if name not in bests]
        if _POINTER in items and not items[_POINTER].folder and items[_POINTER].size >= 0:
            targets.append(os.fsdecode(store.read(_POINTER)).strip())
        self._names = {os.path.basename(target) for target in targets if target}

    @hookimpl
    def should_keep(self, checkpoint: Checkpoint, history: History) -> bool | None:
        # The newest and the best stay under those reasons.
        older = checkpoint.step < history[-1].step
        return (older and os.path.basename(checkpoint.path) in self._names) or None


def recorded(index: Catalog | None) -> Naming | None:
    """What the run's last writer went by. The plugins that it names are not imported."""
    if index is None or "names" not in index.policy:
        return None
    names = index.policy["names"]
    tracks = (
        Track(**{**track, "entries": tuple(map(_entry, track["entries"]))})
        for track in names["tracks"]
    )
    return Naming(Layout(**names["layout"]), tuple(tracks), "ckptreg")


def _entry(stored: Any) -> Any:
    return tuple(stored) if isinstance(stored, list) else stored


def recognised(store: Store, items: Mapping[str, Item]) -> Naming:
    """Go by the files' names, and by the entries of one of them."""
    series = next(iter(series_in(items)), [])
    guess = layout_of(series) if series else None
    numbered = guess and guess.numbered
    data = _sample(store, items, series)
    origin = origin_of(data)
    name = origin.name if origin else "ckptreg" if isinstance(data, dict) and KEY in data else None
    if origin and origin.plugin:
        policy = Plugins([origin.plugin])
        if numbered in (None, policy.layout().numbered):
            return Naming(policy.layout(), tuple(policy.tracks()), name)
    # In a file of its own, an unknown script's latest or best does not say which step it is.
    latest, best = (
        alias if name == "ckptreg" or (alias in items and items[alias].target) else None
        for alias in ("latest.pth", "best.pth")
    )
    if name not in TRAINERS:
        return Naming(replace(guess or Layout(), latest=latest, best=best), origin=name)
    unit = "iter" if "_iter_" in "".join(items) or "iter" in (numbered or "") else "epoch"
    layout = replace(
        guess or Layout(unit + "_{step}.pth"),
        latest=latest,
        best=f"best_{{metric}}_{unit}_{{step}}.pth",
        best_kind="file",
        best_omits=("optimizer",),
    )
    return Naming(layout, (Track("score", entries=MM_BESTS, keep=False),), name)


def _sample(store: Store, items: Mapping[str, Item], series: list[str]) -> Any:
    """The entries of a file that can be read; of a numbered one, if there is any."""
    names = sorted(name for name in items if name.endswith(SUFFIXES))
    for name in dict.fromkeys([*series, *names]):
        try:
            with open_in(store, name, folder=items[name].folder) as contents:
                return contents.data
        except (CorruptCheckpointError, NotFoundError):
            continue  # The scan that follows reports it.
    return None
