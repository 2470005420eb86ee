"""What a save will do to the one line of history, worked out before anything is written."""

from __future__ import annotations

import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from ckptreg._policy.history import Checkpoint, History, Track
from ckptreg._policy.layout import Layout
from ckptreg._run.catalog import Catalog, File
from ckptreg._run.header import Header
from ckptreg._run.scan import best_owners

# How many earlier scores each file repeats, so that they outlive the index.
_RECENT, _TOP = 256, 16


@dataclass
class Position:
    """Where this process is in the run, and what it knows that the index does not yet."""

    step: int | None = None
    scores: dict[int, dict[str, float]] = field(default_factory=dict)
    inherited: dict[int, dict[str, float]] = field(default_factory=dict)
    pins: set[int] = field(default_factory=set)
    elsewhere: bool = False  # Whether `step` was resumed from outside this directory.
    attempt: File | None = None  # A save that failed, perhaps with its file already in place.


@dataclass
class Draft:
    """A save that is about to happen. ``catalog`` and ``history`` are as they will be after it."""

    file: File
    header: Header
    catalog: Catalog
    history: History
    wanted: bool

    @property
    def checkpoint(self) -> Checkpoint:
        return self.history[-1]


def draft_save(
    known: Catalog,
    position: Position,
    step: int,
    metrics: Mapping[str, float],
    *,
    only_if_best: bool,
    layout: Layout,
    tracks: Sequence[Track],
    history_of: Callable[[Catalog], History],
) -> Draft:
    catalog = known.copy()
    follows = step - 1 if position.step is None else min(position.step, step - 1)
    later = [f for f in known.files.values() if f.step is not None and f.step > follows]
    # Saving the newest step again replaces it. That is no going back, unless a file would be lost
    # that is not ours to lose.
    same = position.step == step and not position.elsewhere
    replacing = same or (position.step is None and step not in known.pins)
    replacing &= all(f.step == step and _replaceable(f, known) for f in later)
    catalog.go_back(follows, () if replacing else (file.name for file in later))
    catalog.scores.update({s: held for s, held in position.scores.items() if s <= step})
    if same:  # The same weights, so the scores that they already have still hold.
        catalog.scores.setdefault(step, known.scores.get(step, {}))
        catalog.pins |= known.pins & {step}
    catalog.scores[step] = {**catalog.scores.get(step, {}), **metrics}
    catalog.serial += 1

    save_id, now = uuid.uuid4().hex, time.time()
    file = File(layout.name(step), "numbered", step, 0, False, save_id, catalog.run, now)
    catalog.files[file.name] = file
    history = history_of(catalog)
    won = [t for t in tracks if t.keep and (best := t.winner(history)) and best.step == step]
    named = [track for track in best_owners(layout, tracks) if track in won]
    # A best file that stands alone is whole, so where bests omit entries only the first ones may.
    numbered = any(f.role == "numbered" for f in catalog.files.values() if f is not file)
    replaced = replacing and any(f.role != "best" for f in later)
    alone = not ((layout.best_omits and numbered) or replaced)
    if only_if_best and named and layout.best_kind == "file" and alone:
        del catalog.files[file.name]
        name = str(layout.best_name(named[0].metric, step))
        file = catalog.files[name] = File(name, "best", step, 0, False, save_id, catalog.run, now)
        history = history_of(catalog)

    header = Header(catalog.run, save_id, step, now, dict(catalog.scores[step]), catalog.serial)
    header.follows, header.pins = follows, sorted(catalog.pins)
    header.abandons = {name: old.fingerprint for name, old in catalog.abandoned.items()}
    header.scores = _worth_repeating(catalog, history, tracks)
    return Draft(file, header, catalog, history, wanted=bool(won) or not only_if_best)


def _replaceable(file: File, catalog: Catalog) -> bool:
    return not file.damage and (file.run == catalog.run or file.role != "numbered")


def _worth_repeating(
    catalog: Catalog, history: History, tracks: Sequence[Track]
) -> dict[int, dict[str, float]]:
    steps = {checkpoint.step for checkpoint in history[-_RECENT:]}
    steps.update(sorted(step for step, held in catalog.scores.items() if held)[-_RECENT:])
    for track in tracks:
        steps.update(c.step for c in history.ranked(track.metric, track.mode)[:_TOP])
        # Each score that was once the best, since going back can make it the best again.
        records, best = [], None
        for step, held in sorted(catalog.scores.items()):
            if track.metric in held and track.beats(held[track.metric], best):
                records.append(step)
                best = held[track.metric]
        steps.update(records[-_RECENT:])
    return {step: dict(catalog.scores[step]) for step in sorted(steps) if catalog.scores.get(step)}
