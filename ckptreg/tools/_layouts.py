"""The layout of a run directory that nobody has described."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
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
from ckptreg.tools._origins import MM_BESTS, origin_of

SUFFIXES = (".pth", ".pt", ".ckpt", ".pth.tar", ".safetensors")
TRAINERS = ("mmengine", "mmcv 1.x")
_POINTER = "last_checkpoint"

# Only a word for a step makes a number one: `fold_3.pth` and `resnet50.pth` are no run.
_NUMBERED = re.compile(
    r"(?!best|\.)([^{}]*(?:epoch|iter|step|ckpt|checkpoint)[_=-]?)(\d+)(\.pth|\.pt|\.ckpt|\.pth\.tar)"
)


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
    numbered = _numbered(items)
    data = _sample(store, items, numbered)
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
        return Naming(Layout(numbered or Layout.numbered, latest=latest, best=best), origin=name)
    unit = "iter" if "_iter_" in "".join(items) or "iter" in (numbered or "") else "epoch"
    layout = Layout(
        numbered or unit + "_{step}.pth",
        latest=latest,
        best=f"best_{{metric}}_{unit}_{{step}}.pth",
        best_kind="file",
        best_omits=("optimizer",),
    )
    return Naming(layout, (Track("score", entries=MM_BESTS, keep=False),), name)


def _numbered(items: Mapping[str, Item]) -> str | None:
    """The template that the most names follow."""
    found = [match.groups() for name in sorted(items) if (match := _NUMBERED.fullmatch(name))]
    padded = {(start, end): len(n) for start, n, end in found if n.startswith("0") and n[1:]}
    for (start, end), _ in Counter((start, end) for start, _, end in found).most_common(1):
        width = f":0{padded[start, end]}d" if (start, end) in padded else ""
        return f"{start}{{step{width}}}{end}"
    return None


def _sample(store: Store, items: Mapping[str, Item], numbered: str | None) -> Any:
    """The entries of a file that can be read; of a numbered one, if there is any."""
    layout = Layout(numbered or Layout.numbered, latest=None, best=None)
    names = sorted(name for name in items if name.endswith(SUFFIXES))
    for name in sorted(names, key=lambda name: not layout.match(name)):
        try:
            with open_in(store, name, folder=items[name].folder) as contents:
                return contents.data
        except (CorruptCheckpointError, NotFoundError):
            continue  # The scan that follows reports it.
    return None
