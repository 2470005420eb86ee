"""What retention may not touch whatever the votes, and the deleting of the rest."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Set

from ckptreg._errors import CorruptCheckpointError, NotFoundError, warn
from ckptreg._policy.retention import Verdict, verdicts
from ckptreg._run.catalog import File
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
        if kinds.get(file.role) == "file" and not file.damage and file.step is not None
        if firsts[file.step].role == "numbered"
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
        "pinned": catalog.pins,
        "not written by this run": {step for step, file in firsts.items() if not files.owns(file)},
    }
    protections = defaultdict(list)
    for reason, steps in protected.items():
        for step in firsts.keys() & steps:
            protections[step].append(reason)
    return verdicts(files.plugins, files.history, protections)


def doomed(files: Files, judged: list[Verdict]) -> list[tuple[File, Verdict]]:
    """The files that these verdicts delete, oldest first."""
    unkept = {verdict.checkpoint.step: verdict for verdict in judged if not verdict.keep}
    found = [
        (file, unkept[file.step])
        for file in files.catalog.files.values()
        if file.step in unkept and file.role == "numbered" and not file.damage and files.owns(file)
    ]
    return sorted(found, key=lambda pair: pair[1].checkpoint.step)


def prune(files: Files) -> None:
    judged = judge(files) if files.plugins.implements("should_keep") else []
    files.catalog.reasons = {v.checkpoint.step: v.reasons for v in judged if v.keep}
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
