"""What a save will do to the run's history, worked out before anything is written."""

from __future__ import annotations

import time
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from ckptreg._errors import listing
from ckptreg._policy.history import Checkpoint, Track
from ckptreg._policy.policy import Policy
from ckptreg._run.catalog import MARKED, Catalog, File
from ckptreg._run.files import Files
from ckptreg._run.header import Header
from ckptreg._run.position import Lineage, Position
from ckptreg._run.scan import home_of

# How many earlier scores each file repeats, so that they outlive the index.
_RECENT, _TOP = 256, 16


@dataclass
class Draft:
    """A save that is about to happen.

    Attributes:
        catalog: The run as it will be after the save.
        wanted: False for a save that was only to be made if it is the best, and is not.
        name_is_free: False if an older checkpoint may have the new one's name.
    """

    file: File
    header: Header
    catalog: Catalog
    checkpoint: Checkpoint
    wanted: bool
    name_is_free: bool = False


def draft_save(
    files: Files, position: Position, step: int, scores: Mapping[str, float], *, only_if_best: bool
) -> Draft:
    policy, catalog = files.policy, files.catalog.for_next_save()
    follows = step - 1 if position.step is None else min(position.step, step - 1)
    _hold_what_only_old_files_have(catalog, files, position.lineage, follows)
    replaced = _roll_back(catalog, position, step, follows)

    save_id, now = uuid.uuid4().hex, time.time()
    file = File(policy.layout.name(step), "numbered", step, 0, False, save_id, catalog.run, now)
    catalog.add(file)
    catalog.add_scores(step, scores)
    won = [track for track, best in catalog.winners(policy.tracks).items() if best == step]
    if only_if_best and (name := _best_only_name(policy, catalog, file, won, replaced)):
        catalog.remove(file.name)
        catalog.add(file := replace(file, name=name, role="best"))

    header = Header(catalog.run, save_id, step, now, dict(catalog.scores[step]), catalog.serial)
    header.home, header.follows = home_of(files.store), follows
    header.abandons = {name: old.fingerprint for name, old in catalog.abandoned.items()}
    _repeat_index(header, catalog, policy.tracks)
    wanted, name_is_free = bool(won) or not only_if_best, file.name not in files.catalog.files
    return Draft(file, header, catalog, catalog.history[-1], wanted, name_is_free)


def draft_marked(files: Files, lineage: Lineage, draft: Draft, reason: str) -> Draft:
    """The same save as a marked one, which leaves the history as it is and replaces nothing."""
    catalog, step = files.catalog.for_next_save(), draft.header.step
    name = files.policy.layout.name(step)
    rivals = (f for f in catalog.files.values() if f.name == name or f.step == step)
    if not all(f.mark and files.owns(f) and step not in catalog.pins for f in rivals):
        name = f"{MARKED}/{name}"
    retried = _retried_step(catalog, lineage)
    file = replace(draft.file, name=name, role="numbered", mark=reason, retried=retried)
    header = replace(draft.header, mark=reason, retried=retried, follows=None, abandons={})
    _repeat_index(header, catalog, files.policy.tracks)
    checkpoint = replace(draft.checkpoint, path=catalog.path_of(name), mark=reason)
    return Draft(file, header, catalog, checkpoint, wanted=True)


def _retried_step(catalog: Catalog, lineage: Lineage) -> int | None:
    """The checkpoint from which the run has now diverged for a second time, if it has."""
    earlier = catalog.marked_since_newest()
    own = [step for step, file in catalog.primary_files().items() if file in lineage]
    if own and any(file not in lineage for file in earlier):
        return own[-1]
    return next((file.retried for file in earlier if file.retried is not None), None)


def _hold_what_only_old_files_have(
    catalog: Catalog, files: Files, lineage: Lineage, follows: int
) -> None:
    """Hold the checkpoints that have state which the model that is being saved does not have."""
    found = catalog.primary_files()
    for (step, save_id), names in lineage.left_out.items():
        if step is not None and step in found and found[step].id == save_id:
            catalog.hold(step, f"the last with {listing(names)}")
    newest = next(reversed(found), None)
    if newest is None or found[newest] in lineage:
        return
    if newest <= follows or not any(file in lineage for file in found.values()):
        bests = catalog.winners([*files.policy.tracks, *catalog.followed]).values()
        for step, what in [(newest, "newest"), *((best, "best") for best in bests)]:
            # Another program's numbered file stays in any case, until it is adopted.
            if files.owns(found[step]) or found[step].role != "numbered":
                catalog.hold(step, f"the {what} before a start that did not resume")


def _roll_back(catalog: Catalog, position: Position, step: int, follows: int) -> list[File]:
    """Take out of the catalog what no longer comes before ``step``. Gives the files it replaces.

    Saving a model's newest step again replaces it. In any other case, later files are set aside.
    """
    later = [
        file
        for file in catalog.files.values()
        if file.step is not None and file.step > (step - 1 if file.mark else follows)
    ]
    same_weights = position.is_at(step)
    scores, pinned = catalog.scores.get(step, {}), step in catalog.pins
    replacing = same_weights or (position.step is None and not pinned)
    replacing &= step not in catalog.held and all(
        file.step == step
        and file in position.lineage
        and file.is_sound
        and (file.run == catalog.run or file.role != "numbered")
        for file in later
    )
    catalog.roll_back(follows, () if replacing else (file.name for file in later))
    if same_weights:
        catalog.add_scores(step, scores)
        if pinned:
            catalog.pins.add(step)
    for unsaved, waiting in position.scores.items():
        if unsaved <= step:
            catalog.add_scores(unsaved, waiting)
    return later if replacing else []


def _best_only_name(
    policy: Policy, catalog: Catalog, file: File, won: Sequence[Track], replaced: Sequence[File]
) -> str | None:
    """The best name under which a new best can be written, with no numbered file beside it."""
    layout, named = policy.layout, [track for track in policy.named_tracks() if track in won]
    if not named or layout.best_kind != "file" or any(old.role != "best" for old in replaced):
        return None
    # Such a file is written whole. Where best files omit entries, only a run's first ones may be.
    others = (other for other in catalog.files.values() if other is not file and not other.mark)
    if layout.best_omits and any(other.role == "numbered" for other in others):
        return None
    return layout.best_name(named[0].metric, file.step or 0)


def _repeat_index(header: Header, catalog: Catalog, tracks: Sequence[Track]) -> None:
    """Put in a header what the index can be rebuilt from."""
    history, scored = catalog.history, {s: held for s, held in catalog.scores.items() if held}
    steps = {*(checkpoint.step for checkpoint in history[-_RECENT:]), *sorted(scored)[-_RECENT:]}
    for track in tracks:
        steps.update(c.step for c in history.ranked(track.metric, track.mode)[:_TOP])
        # Each score that was once the best, since a rollback can make it the best again.
        records, best = [], None
        for step, scores in sorted(scored.items()):
            if track.metric in scores and track.beats(scores[track.metric], best):
                records.append(step)
                best = scores[track.metric]
        steps.update(records[-_RECENT:])
    header.scores = {step: dict(scored[step]) for step in sorted(steps & scored.keys())}
    header.pins, header.held = sorted(catalog.pins), dict(catalog.held)
