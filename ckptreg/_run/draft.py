"""What a save will do to the run's history, worked out before anything is written."""

from __future__ import annotations

import time
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from ckptreg._errors import listing
from ckptreg._policy.history import Checkpoint, History, Track
from ckptreg._run.catalog import MARKED, Catalog, File
from ckptreg._run.header import Header
from ckptreg._run.position import Lineage, Position
from ckptreg._run.scan import best_owners

if TYPE_CHECKING:
    from ckptreg._run.files import Files

# How many earlier scores each file repeats, so that they outlive the index.
_RECENT, _TOP = 256, 16


@dataclass
class Draft:
    """A save that is about to happen. ``catalog`` and ``history`` are as they will be after it."""

    file: File
    header: Header
    catalog: Catalog
    history: History
    checkpoint: Checkpoint
    wanted: bool


def draft_save(
    files: Files,
    position: Position,
    lineage: Lineage,
    step: int,
    metrics: Mapping[str, float],
    *,
    only_if_best: bool,
) -> Draft:
    layout, tracks, catalog = files.layout, files.tracks, files.catalog.for_next_save()
    follows = step - 1 if position.step is None else min(position.step, step - 1)
    _hold_what_only_old_files_have(catalog, files, lineage, follows)
    replaced = _go_back(catalog, position, lineage, step, follows)
    catalog.scores[step] = {**catalog.scores.get(step, {}), **metrics}

    save_id, now = uuid.uuid4().hex, time.time()
    file = File(layout.name(step), "numbered", step, 0, False, save_id, catalog.run, now)
    catalog.files[file.name] = file
    history = files.history_of(catalog)
    won = [t for t in tracks if t.keep and (best := t.winner(history)) and best.step == step]
    named = [track for track in best_owners(layout, tracks) if track in won]
    # A best file that stands alone is written whole. Where best files omit entries, that is
    # allowed only until the run has a numbered file.
    others = any(
        f.role == "numbered" and not f.mark for f in catalog.files.values() if f is not file
    )
    needs_number = (layout.best_omits and others) or any(f.role != "best" for f in replaced)
    if only_if_best and named and layout.best_kind == "file" and not needs_number:
        del catalog.files[file.name]
        name = str(layout.best_name(named[0].metric, step))
        file = catalog.files[name] = replace(file, name=name, role="best")
        history = files.history_of(catalog)

    header = Header(catalog.run, save_id, step, now, dict(catalog.scores[step]), catalog.serial)
    header.follows, header.pins, header.held = follows, sorted(catalog.pins), dict(catalog.held)
    header.abandons = {name: old.fingerprint for name, old in catalog.abandoned.items()}
    header.scores = _worth_repeating(catalog, history, tracks)
    return Draft(file, header, catalog, history, history[-1], bool(won) or not only_if_best)


def draft_marked(files: Files, lineage: Lineage, draft: Draft, reason: str) -> Draft:
    """The same save as a marked one, which leaves the history as it is and replaces nothing."""
    catalog, step = files.catalog.for_next_save(), draft.header.step
    name = files.layout.name(step)
    rivals = (f for f in catalog.files.values() if f.name == name or f.step == step)
    if not all(f.mark and files.owns(f) and step not in catalog.pins for f in rivals):
        name = f"{MARKED}/{name}"
    retried = _retried_step(catalog, lineage)
    file = replace(draft.file, name=name, role="numbered", mark=reason, retried=retried)
    header = replace(draft.header, mark=reason, retried=retried, follows=None, abandons={})
    header.pins, header.held = sorted(catalog.pins), dict(catalog.held)
    header.scores = _worth_repeating(catalog, files.history, files.tracks)
    checkpoint = replace(draft.checkpoint, path=files.store.locate(name), mark=reason)
    return Draft(file, header, catalog, files.history, checkpoint, wanted=True)


def _retried_step(catalog: Catalog, lineage: Lineage) -> int | None:
    """The checkpoint from which the run has now diverged for a second time, if it has."""
    earlier = catalog.marked_since_newest()
    own = [step for step, file in catalog.firsts().items() if file in lineage]
    if own and any(file not in lineage for file in earlier):
        return own[-1]
    return next((file.retried for file in earlier if file.retried is not None), None)


def _hold_what_only_old_files_have(
    catalog: Catalog, files: Files, lineage: Lineage, follows: int
) -> None:
    """The model that is being saved does not contain these, so its files cannot replace them."""
    found = catalog.firsts()
    for (step, save_id), names in lineage.left_out.items():
        if step is not None and step in found and found[step].id == save_id:
            catalog.held.setdefault(step, f"the last with {listing(names)}")
    newest = next(reversed(found), None)
    if newest is None or found[newest] in lineage:
        return
    if newest <= follows or not any(file in lineage for file in found.values()):
        for step, what in [(newest, "newest"), *((best, "best") for best in files.winners())]:
            # Another program's numbered file stays in any case, until it is adopted.
            if step is not None and (files.owns(found[step]) or found[step].role != "numbered"):
                catalog.held.setdefault(step, f"the {what} before a start that did not resume")


def _go_back(
    catalog: Catalog, position: Position, lineage: Lineage, step: int, follows: int
) -> list[File]:
    """Take out of the catalog what no longer comes before ``step``. Gives the files it replaces.

    Saving a model's newest step again replaces it. In any other case, later files are set aside.
    """
    later = [
        file
        for file in catalog.files.values()
        if file.step is not None and file.step > (step - 1 if file.mark else follows)
    ]
    same_weights = position.step == step and not position.elsewhere
    scores, pinned = catalog.scores.get(step, {}), step in catalog.pins
    replacing = same_weights or (position.step is None and not pinned)
    replacing &= step not in catalog.held and all(
        file.step == step and file in lineage and _is_replaceable(file, catalog) for file in later
    )
    catalog.go_back(follows, () if replacing else (file.name for file in later))
    catalog.scores.update({s: held for s, held in position.scores.items() if s <= step})
    if same_weights:
        catalog.scores.setdefault(step, scores)
        catalog.pins |= {step} if pinned else set()
    return later if replacing else []


def _is_replaceable(file: File, catalog: Catalog) -> bool:
    return not (file.damage or file.mark) and (file.run == catalog.run or file.role != "numbered")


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
