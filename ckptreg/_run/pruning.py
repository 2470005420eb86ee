"""What retention may not touch whatever the votes, and the deleting of the rest."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import nullcontext

from ckptreg._errors import CorruptCheckpointError, NotFoundError, later_if_in_use, warn
from ckptreg._policy.history import Checkpoint
from ckptreg._policy.retention import Verdict, verdict
from ckptreg._run.catalog import MARKED, File
from ckptreg._run.files import Files
from ckptreg._run.header import header_of
from ckptreg._storage.sources import open_in

FOREIGN = "not written by this run"


def judge(files: Files) -> list[Verdict]:
    """A verdict on each checkpoint, oldest first. One that is not kept loses its numbered file."""
    protections = defaultdict(list)
    for step, reason in _protections(files):
        protections[step].append(reason)
    # All votes are on the same history, so that no deletion can sway a later one.
    history, plugins = files.catalog.history, files.policy.plugins
    judged = [verdict(plugins, c, history, protections.get(c.step, ())) for c in history]
    return sorted(judged + _judge_marked(files), key=lambda verdict: verdict.checkpoint.step)


def _protections(files: Files) -> Iterator[tuple[int | None, str]]:
    """The core's own reasons to keep a step."""
    catalog, layout, tracks = files.catalog, files.policy.layout, files.policy.tracks
    primary = catalog.primary_files()
    kinds = {"latest": layout.latest_kind, "best": layout.best_kind}
    # A numbered file may go if the latest or best name is a full copy, and is meant to be one.
    copied = {
        (file.step, file.role)
        for file in catalog.files.values()
        if kinds.get(file.role) == "file" and file.is_sound and file.step in primary
        if primary[file.step or 0].role == "numbered"
    }
    newest = catalog.newest()
    if newest and (newest.step, "latest") not in copied:
        yield newest.step, "newest"
    bests = {step for step in catalog.winners(tracks).values() if (step, "best") not in copied}
    links = catalog.links.items()
    linked = {target for name, target in links if (m := layout.match(name)) and m.role == "best"}
    for step, file in primary.items():
        if file.name in files.linked and step != next(reversed(primary)):
            yield step, "Linked"
        if step in bests or file.role == "best" or file.name in linked:
            yield step, "best"
        if step in catalog.pins or step == catalog.named:
            yield step, "pinned"
        if not files.owns(file):
            yield step, FOREIGN
    for step in primary if catalog.awaited else ():
        for metric in catalog.missing_scores(step, tracks):
            yield step, f"waiting for its {metric}"
    for track, step in catalog.former_winners(tracks).items():
        yield step, f"the best by {track.metric}, until unpin({step})"
    for step, reason in () if files.release_held else catalog.held.items():
        yield step, f"{reason}, until unpin({step})"


def _judge_marked(files: Files, newest_name: str | None = None) -> list[Verdict]:
    """A verdict on each marked checkpoint. Only the newest stays, besides the pinned ones."""
    catalog, marked, judged = files.catalog, files.catalog.marked(), []
    if marked and newest_name is None:
        newest_name = max(marked, key=lambda file: file.time).name
    for file in marked:
        reasons = {
            f"the newest that is marked ({file.mark})": file.name == newest_name,
            "pinned": catalog.is_protected(file.step),
            FOREIGN: not files.owns(file),
        }
        kept_by = tuple(reason for reason, applies in reasons.items() if applies)
        checkpoint = Checkpoint(
            file.step or 0, {}, file.time, catalog.path_of(file.name), file.mark
        )
        judged.append(Verdict(checkpoint, bool(kept_by), kept_by or ("the rule for marked files",)))
    return judged


def files_to_delete(files: Files, judged: list[Verdict]) -> list[tuple[File, Verdict]]:
    """The files that these verdicts delete, oldest first."""
    unkept = {(v.checkpoint.step, v.checkpoint.mark): v for v in judged if not v.keep}
    found = [
        (file, unkept[file.step, file.mark])
        for file in files.catalog.files.values()
        if file.step is not None and (file.step, file.mark) in unkept
        if file.role == "numbered" and not file.damage and files.owns(file)
    ]
    return sorted(found, key=lambda pair: pair[1].checkpoint.step)


def prune(files: Files, take_late_pins: Callable[[], bool], *, now: bool) -> list[Verdict]:
    """Delete what the policy lets go. Gives the verdicts, if any plugin votes.

    ``take_late_pins`` is called just before anything is deleted, and says whether it has pinned
    a step. On Windows, a file that is in use waits for the next save or, with ``now``, raises.
    """
    votes = files.policy.plugins.implements("should_keep")
    judge_all = judge if votes else _judge_marked
    judged = judge_all(files)
    if files_to_delete(files, judged) and take_late_pins():
        judged = judge_all(files)
    _delete(files, judged, now=now)
    return judged if votes else []


def prune_marked(files: Files, newest_name: str) -> None:
    """Delete the marked checkpoints that a new one outdates, those that were set aside too."""
    _delete(files, _judge_marked(files, newest_name), now=False)
    for name in files.store.list(MARKED):
        if f"{MARKED}/{name}" != newest_name and files.policy.layout.match(name):
            with later_if_in_use():
                files.delete(f"{MARKED}/{name}", "a newer checkpoint is marked")


def _delete(files: Files, judged: list[Verdict], *, now: bool) -> None:
    for file, why in files_to_delete(files, judged):
        # The index knows a file by name and size only, which is too little to delete it on.
        try:
            with open_in(files.store, file.name, folder=file.folder) as contents:
                header = header_of(contents)
        except NotFoundError:
            files.catalog.remove(file.name)
        except CorruptCheckpointError as error:
            warn(f"{error} It is left where it is.")
            files.catalog.add_damage(file, error)
        else:
            if (header and header.id) == file.id:
                with nullcontext() if now else later_if_in_use():
                    files.delete(file.name, f"not kept by {' or '.join(why.reasons)}")
            else:
                files.catalog.remove(file.name)  # The next scan finds out what it is.
