"""Which of a directory's files to resume from."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from pathlib import Path

from ckptreg._errors import (
    ConfigError,
    CorruptCheckpointError,
    DivergedError,
    NotFoundError,
    advice,
    listing,
    warn,
)
from ckptreg._formats.locate import TORCH_SUFFIXES
from ckptreg._policy.layout import Layout
from ckptreg._policy.policy import Policy
from ckptreg._policy.specs import PluginSpec
from ckptreg._run import temporary
from ckptreg._run.catalog import File
from ckptreg._run.directory import Directory
from ckptreg._storage.sources import Source, StorageOptions, as_text, is_url, store_at


def find_latest(
    directory: Source,
    *,
    plugins: Iterable[PluginSpec] = (),
    layout: Layout | None = None,
    storage_options: StorageOptions = None,
) -> Path | str | None:
    """Find a run's newest sound checkpoint, and verify it. Nothing is changed.

    A damaged or marked one is passed over with a warning.

    Args:
        directory: The run's directory: a path or a URL.
        plugins: The run's plugins, if one of them offers its layout.
        layout: The files' names, if not the plugins' or the default.
        storage_options: For fsspec, where the directory is a URL.

    Returns:
        The checkpoint's path, or None if the run has none.

    Raises:
        CorruptCheckpointError: Every checkpoint is damaged.
        DivergedError: Every checkpoint is marked.
    """
    return verified(newest_sound, directory_at(directory, plugins, layout, storage_options))


def directory_at(
    path: Source,
    plugins: Iterable[PluginSpec],
    layout: Layout | None = None,
    options: StorageOptions = None,
) -> Directory:
    """A run's directory, to be read."""
    return Directory(store_at(path, options), Policy.of(plugins, layout))


def verified(find: Callable[[Directory], File | None], run: Directory) -> Path | str | None:
    """The path of the first file that ``find`` gives and whose every byte is sound."""
    while file := find(run):
        try:
            run.files.verify(file)
        except (CorruptCheckpointError, NotFoundError) as error:
            # If a live writer has moved on, the next scan has neither the file nor its damage.
            run.catalog.add_damage(file, error)
        else:
            warn_of_fallback(run, file)
            return run.store.locate(file.name)
    return None


def newest_sound(directory: Directory) -> File | None:
    """The newest file that is not marked, nor known to be damaged. None only if there is none."""
    scan, where, layout = directory.refresh(), directory.store.locate(), directory.policy.layout
    files = list(reversed(directory.catalog.primary_files().values()))
    # A best file that leaves out the optimizer is the last resort, however new it is.
    files.sort(key=lambda file: file.role == "best" and bool(layout.best_omits))
    if files:
        return files[0]
    if damage := [file.damage for file in directory.catalog.files.values() if file.damage]:
        lines = "\n".join(f"  {line}" for line in damage[:8])
        raise CorruptCheckpointError(
            f"No checkpoint in {where} is sound:\n{lines}\nRestore one from a copy or, to start "
            "afresh, move them out of the directory."
        )
    if marked := directory.catalog.marked():
        raise DivergedError(
            f"The only checkpoint to resume in {where} is {marked[-1].name}, which is marked: "
            f"{marked[-1].mark}. To load it all the same, resume it by its path. To start afresh, "
            "move it out of the directory."
        )
    if scan.strays:
        raise ConfigError(
            f"{where} has the checkpoints {listing(scan.strays)}, saved under another layout than "
            f"{layout.numbered!r}. Resume one by its path"
            f"{advice(', or list the plugins that wrote them')}."
        )
    if temporary.NAME in scan.items:  # The run has begun, and no step has ended.
        return None
    others = sorted(n for n in scan.items if n.endswith(TORCH_SUFFIXES) and not layout.match(n))
    if scan.gone:
        directory.warn_of_gone(scan.gone, "The run starts from the beginning.")
    elif others:
        warn(
            f"{where} has {listing(others)} but nothing like {layout.numbered!r}, so the "
            "run starts from the beginning. To use one of those, resume it by its path."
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
                f"that. Then resume a checkpoint by its path, or move {marked.name} out of the "
                "directory."
            )
    return file


def newest_or_temporary(directory: Directory) -> File | None:
    """As ``newest_to_resume``, unless the run has got further in its temporary checkpoint."""
    unreadable = directory.files.catalog.files.get(temporary.NAME)  # If a load found damage.
    try:
        newest, failure = newest_to_resume(directory), None
    except CorruptCheckpointError as error:
        newest, failure = None, error
    item = directory.scan.items.get(temporary.NAME)
    file = unreadable or temporary.current(directory.files, item)
    if file and not file.damage:
        return file
    if file and not (newest or failure):
        failure = CorruptCheckpointError(
            f"{file.damage}\nThe run has no other checkpoint. Restore it from a copy or, to start "
            "afresh, move it out of the directory."
        )
    if failure:
        directory.forget_damage()  # The user may restore a file before the next call.
        raise failure
    if file:
        directory.catalog.add(file)  # So that the fallback's warning names its damage.
    return newest


def named(directory: Directory, source: Source) -> File | None:
    """The file of this directory that a source names, or None if that is somewhere else."""
    directory.refresh()
    if source == "best":
        return _best(directory)
    source = as_text(source)
    real = str if is_url(source) else lambda path: os.path.realpath(os.path.expanduser(path))
    folder, name = os.path.split(real(source.rstrip("/")))
    if folder != real(str(directory.store.locate())):
        return None
    file = directory.catalog.files.get(name)
    return file if file and not file.damage else None


def _best(directory: Directory) -> File:
    catalog, policy = directory.catalog, directory.policy
    steps, tracks = catalog.primary_files(), policy.named_tracks() or policy.tracks
    best = catalog.history.best(tracks[0].metric, tracks[0].mode) if tracks else None
    for name in [*catalog.links, *catalog.files]:
        file, match = catalog.resolve(name), policy.layout.match(name)
        if file and not file.mark and match and match.role == "best":
            if file.damage and file.step not in steps:
                raise CorruptCheckpointError(file.damage)
            if not best:  # With no scores to go by, the best name decides.
                return steps[file.step or 0]
    if best:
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
