"""Which of a directory's files to resume from."""

from __future__ import annotations

import os

from ckptreg._errors import ConfigError, CorruptCheckpointError, NotFoundError, listing, warn
from ckptreg._run.catalog import File
from ckptreg._run.directory import Directory
from ckptreg._run.scan import best_owners
from ckptreg._storage.sources import is_url

_SUFFIXES = (".pth", ".pt", ".ckpt", ".pth.tar")


def newest_sound(directory: Directory) -> File | None:
    """The newest file not known to be damaged. None only if the run has never had any."""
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
    if scan.strays:
        raise ConfigError(
            f"{where} has the checkpoints {listing(scan.strays)}, saved under another layout than "
            f"{directory.layout.numbered!r}. List the plugins that wrote them, or name one as the "
            "source."
        )
    others = sorted(
        n for n in scan.items if n.endswith(_SUFFIXES) and not directory.layout.match(n)
    )
    if scan.vanished:
        warn(f"The checkpoints that {where} had are gone, so the run starts from the beginning.")
    elif others:
        warn(
            f"{where} has {listing(others)} but nothing like {directory.layout.numbered!r}, so the "
            "run starts from the beginning. To resume one of those, name it as the source."
        )
    return None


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
        if file and (match := layout.match(name)) and match.role == "best":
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
    for file in directory.catalog.files.values():
        if file.damage and (file.step is None or file.step >= (resumed.step or 0)):
            warn(f"{file.damage}\nUsing {resumed.name}, of step {resumed.step}, instead.")
