"""What retention may not touch whatever the votes, and the deleting of the rest."""

from __future__ import annotations

from collections import defaultdict

from ckptreg._errors import CorruptCheckpointError, NotFoundError, warn
from ckptreg._policy.retention import Verdict, verdicts
from ckptreg._run.catalog import File
from ckptreg._run.files import Files
from ckptreg._run.header import header_of
from ckptreg._run.names import newest
from ckptreg._storage.sources import open_in


def judge(files: Files) -> list[Verdict]:
    """A verdict on each checkpoint. One that is not kept loses its numbered file."""
    catalog, layout = files.catalog, files.layout
    own_files = {"latest": layout.latest_kind == "file", "best": layout.best_kind == "file"}
    last, winners = newest(files), files.winners()
    linked = {target: name for name, target in catalog.links.items()}
    protections = defaultdict(list)
    for step, found in catalog.by_step().items():
        roles = {file.role for file in found}
        # A numbered file may go if the latest or best name is a full copy, and meant to be one.
        spared = {role for role in roles if own_files.get(role) and "numbered" in roles}
        target = layout.match(linked[found[0].name]) if found[0].name in linked else None
        reasons = {
            "newest": last and step == last.step and "latest" not in spared,
            "best": (step in winners and "best" not in spared)
            or (target and target.role == "best")
            or roles == {"best"},
            "pinned": step in catalog.pins,
            "not written by this run": not files.owns(found[0]),
        }
        protections[step] = [reason for reason, holds in reasons.items() if holds]
    return verdicts(files.plugins, files.history, protections)


def doomed(files: Files, judged: list[Verdict]) -> list[tuple[File, Verdict]]:
    """The files that these verdicts delete."""
    steps = files.catalog.by_step()
    return [
        (file, verdict)
        for verdict in judged
        if not verdict.keep
        for file in steps[verdict.checkpoint.step]
        if file.role == "numbered" and files.owns(file)
    ]


def prune(files: Files) -> None:
    judged = judge(files)
    files.catalog.reasons = {v.checkpoint.step: list(v.reasons) for v in judged if v.keep}
    for file, verdict in doomed(files, judged):
        if _is_still(files, file):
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
