"""Which of a directory's files to resume from."""

from __future__ import annotations

import os

from ckptreg._errors import (
    ConfigError,
    CorruptCheckpointError,
    DivergedError,
    NotFoundError,
    listing,
    warn,
)
from ckptreg._formats.locate import TORCH_SUFFIXES
from ckptreg._run.catalog import File
from ckptreg._run.directory import Directory
from ckptreg._run.scan import best_owners
from ckptreg._storage.sources import is_url


def newest_sound(directory: Directory) -> File | None:
    """The newest file that is not marked, nor known to be damaged. None only if there is none."""
    scan, where = directory.refresh(), directory.store.locate()
    files = list(reversed(directory.catalog.firsts().values()))
    # A best file that leaves out the optimizer is the last resort, however new it is.
    files.sort(key=lambda file: file.role == "best" and bool(directory.layout.best_omits))
    if files:
        return files[0]
    if damage := [file.damage for file in directory.catalog.files.values() if file.damage]:
        lines = "\n".join(f"  {line}" for line in damage[:8])
        directory.catalog.files.clear()  # The next call looks again: one may have been restored.
        raise CorruptCheckpointError(
            f"No checkpoint in {where} is sound:\n{lines}\nRestore one from a copy or, to start "
            "afresh, move them out of the directory."
        )
    if marked := directory.catalog.marked():
        raise DivergedError(
            f"The only checkpoint to resume in {where} is {marked[-1].name}, which is marked: "
            f"{marked[-1].mark}. To load it all the same, name it as the source. To start afresh, "
            "move it out of the directory."
        )
    if scan.strays:
        raise ConfigError(
            f"{where} has the checkpoints {listing(scan.strays)}, saved under another layout than "
            f"{directory.layout.numbered!r}. List the plugins that wrote them, or name one as the "
            "source."
        )
    others = sorted(
        n for n in scan.items if n.endswith(TORCH_SUFFIXES) and not directory.layout.match(n)
    )
    if scan.gone:
        directory.warn_of_gone(scan.gone, "The run starts from the beginning.")
    elif others:
        warn(
            f"{where} has {listing(others)} but nothing like {directory.layout.numbered!r}, so the "
            "run starts from the beginning. To resume one of those, name it as the source."
        )
    return None


def newest_to_resume(directory: Directory) -> File | None:
    """As ``newest_sound``, unless the run has already fallen back to that and diverged again."""
    file = newest_sound(directory)
    for marked in directory.catalog.marked_since_newest():
        if file and marked.retried == file.step:
            raise DivergedError(
                f"The run has already fallen back to {directory.store.locate(file.name)}, and has "
                f"diverged again: {marked.name} is marked for {marked.mark}. Change what causes "
                f"that. Then name a checkpoint to resume, or move {marked.name} out of the "
                "directory."
            )
    return file


def named(directory: Directory, source: str, *, is_best: bool) -> File | None:
    """The file of this directory that a source names, or None if that is somewhere else."""
    directory.refresh()
    catalog = directory.catalog
    if is_best:
        return _best(directory)
    real = str if is_url(source) else lambda path: os.path.realpath(os.path.expanduser(path))
    folder, name = os.path.split(real(source.rstrip("/")))
    if folder != real(str(directory.store.locate())):
        return None
    file = catalog.files.get(name)
    return file if file and not file.damage else None


def _best(directory: Directory) -> File:
    catalog, layout = directory.catalog, directory.layout
    steps = catalog.firsts()
    tracks = best_owners(layout, directory.tracks) or directory.tracks
    for name in [*catalog.links, *catalog.files]:
        file = catalog.files.get(catalog.links.get(name, name))
        if file and not file.mark and (match := layout.match(name)) and match.role == "best":
            if file.damage and (file.step is None or file.step not in steps):
                raise CorruptCheckpointError(file.damage)
            if not (tracks and directory.history.best(tracks[0].metric, tracks[0].mode)):
                return steps[file.step or 0]
    if tracks and (best := directory.history.best(tracks[0].metric, tracks[0].mode)):
        return steps[best.step]
    raise NotFoundError(
        f"{directory.store.locate()} has no best checkpoint. That takes a plugin such as "
        "keep_best, and a save with its metric."
    )


def warn_of_fallback(directory: Directory, resumed: File) -> None:
    """Say why a file that was picked as the newest is not the run's last save."""
    instead = f"Using {resumed.name}, of step {resumed.step}, instead."
    for file in directory.catalog.files.values():
        if file.damage and (file.step is None or file.step >= (resumed.step or 0)):
            warn(f"{file.damage}\n{instead}")
    for file in directory.catalog.marked_since_newest():
        warn(f"{directory.store.locate(file.name)} is marked: {file.mark}. {instead}")
    directory.warn_of_gone(directory.scan.newest_gone, instead)
