"""What retention may not touch whatever the votes, and the deleting of the rest."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Set
from contextlib import nullcontext

from ckptreg._errors import CorruptCheckpointError, NotFoundError, later_if_in_use, warn
from ckptreg._policy.history import Checkpoint
from ckptreg._policy.retention import Verdict, verdicts
from ckptreg._run.catalog import MARKED, File
from ckptreg._run.files import Files
from ckptreg._run.header import header_of
from ckptreg._run.names import newest
from ckptreg._storage.sources import open_in


def judge(files: Files) -> list[Verdict]:
    """A verdict on each checkpoint. One that is not kept loses its numbered file."""
    catalog, layout, firsts = files.catalog, files.layout, files.catalog.firsts()
    kinds = {"latest": layout.latest_kind, "best": layout.best_kind}
    # A numbered file may go if the latest or best name is a full copy, and meant to be one.
    spared = {
        (file.step, file.role)
        for file in catalog.files.values()
        if kinds.get(file.role) == "file" and not file.damage and file.step in firsts
        if firsts[file.step or 0].role == "numbered"
    }
    last = newest(files)
    linked = {
        target
        for name, target in catalog.links.items()
        if (match := layout.match(name)) and match.role == "best"
    }
    protected: dict[str, Set[int | None]] = {
        "newest": {last.step} if last and (last.step, "latest") not in spared else set(),
        "best": {step for step in files.winners() if (step, "best") not in spared}
        | {step for step, file in firsts.items() if file.role == "best" or file.name in linked},
        "pinned": catalog.pins | {catalog.named},
        "not written by this run": {step for step, file in firsts.items() if not files.owns(file)},
    }
    protections = defaultdict(list)
    for reason, steps in protected.items():
        for step in firsts.keys() & steps:
            protections[step].append(reason)
    for track, step in files.former_winners().items():
        protections[step].append(f"the best by {track.metric}, until unpin({step})")
    for step, reason in () if files.releases_held else catalog.held.items():
        protections[step].append(f"{reason}, until unpin({step})")
    return verdicts(files.plugins, files.history, protections)


def judge_marked(files: Files, newest_name: str | None = None) -> list[Verdict]:
    """A verdict on each marked checkpoint. Only the newest stays, besides the pinned ones."""
    marked, judged = files.catalog.marked(), []
    if marked and newest_name is None:
        newest_name = max(marked, key=lambda file: file.time).name
    for file in marked:
        reasons = {
            f"the newest that is marked ({file.mark})": file.name == newest_name,
            "pinned": files.catalog.is_protected(file.step),
            "not written by this run": not files.owns(file),
        }
        path = files.store.locate(file.name)
        checkpoint = Checkpoint(file.step or 0, {}, file.time, path, file.mark)
        kept_by = tuple(reason for reason, holds in reasons.items() if holds)
        judged.append(Verdict(checkpoint, bool(kept_by), kept_by or ("the rule for marked files",)))
    return judged


def doomed(files: Files, judged: list[Verdict]) -> list[tuple[File, Verdict]]:
    """The files that these verdicts delete, oldest first."""
    unkept = {verdict.checkpoint.step: verdict for verdict in judged if not verdict.keep}
    found = [
        (file, unkept[file.step])
        for file in files.catalog.files.values()
        if file.step in unkept and file.role == "numbered" and not file.damage and files.owns(file)
        if file.mark == unkept[file.step].checkpoint.mark
    ]
    return sorted(found, key=lambda pair: pair[1].checkpoint.step)


def prune(files: Files, *, now: bool = False) -> None:
    """Delete what is not kept. A file that is in use waits for the next save, unless ``now``."""
    judged = judge(files) if files.plugins.implements("should_keep") else []
    files.catalog.reasons = {v.checkpoint.step: v.reasons for v in judged if v.keep}
    _delete_unkept(files, judged + judge_marked(files), now=now)


def prune_marked(files: Files, newest_name: str) -> None:
    """Delete the marked checkpoints that a new one outdates, those that were set aside too."""
    _delete_unkept(files, judge_marked(files, newest_name))
    for name in files.store.list(MARKED):
        if f"{MARKED}/{name}" != newest_name and files.layout.match(name):
            with later_if_in_use():
                files.delete(f"{MARKED}/{name}", "a newer checkpoint is marked")


def _delete_unkept(files: Files, judged: list[Verdict], *, now: bool = False) -> None:
    for file, verdict in doomed(files, judged):
        if _is_still(files, file):
            with nullcontext() if now else later_if_in_use():
                files.delete(file.name, f"not kept by {' or '.join(verdict.reasons)}")


def verify_newest(files: Files) -> None:
    """Before pruning with no new file, see that the one which is left to resume from is sound."""
    while file := newest(files):
        try:
            with open_in(files.store, file.name, folder=file.folder) as contents:
                return contents.verify()
        except CorruptCheckpointError as error:
            warn(f"{error} It does not count as a checkpoint.")
            files.mark_damaged(file, str(error))
    return None


def _is_still(files: Files, file: File) -> bool:
    """The index knows a file by name and size only, which is too little to delete it on."""
    try:
        with open_in(files.store, file.name, folder=file.folder) as contents:
            header = header_of(contents)
    except NotFoundError:
        files.forget(file.name)
        return False
    except CorruptCheckpointError as error:
        warn(f"{error} It is left where it is.")
        files.mark_damaged(file, str(error))
        return False
    if (header and header.id) != file.id:
        files.forget(file.name)  # The next look at the directory finds out what it is.
        return False
    return True
