"""What a resume would pick, for callers that have no state to give."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from pathlib import Path

from ckptreg._errors import CorruptCheckpointError, NotFoundError
from ckptreg._policy.layout import Layout
from ckptreg._policy.registry import Plugins
from ckptreg._policy.specs import PluginSpec
from ckptreg._run import finding
from ckptreg._run.catalog import File
from ckptreg._run.directory import Directory
from ckptreg._storage.sources import Source, StorageOptions, open_in, store_at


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
    return _verified(finding.newest_sound, _open(directory, plugins, layout, storage_options))


def newest_to_resume(
    directory: Source,
    *,
    plugins: Iterable[PluginSpec] = (),
    layout: Layout | None = None,
    storage_options: StorageOptions = None,
) -> Path | str | None:
    """As ``find_latest``, but like ``resume`` it refuses to fall back to one checkpoint twice."""
    return _verified(finding.newest_to_resume, _open(directory, plugins, layout, storage_options))


def _open(
    directory: Source, plugins: Iterable[PluginSpec], layout: Layout | None, options: StorageOptions
) -> Directory:
    registry = Plugins(plugins)
    return Directory(store_at(directory, options), registry, registry.layout(layout))


def _verified(find: Callable[[Directory], File | None], run: Directory) -> Path | str | None:
    while file := find(run):
        try:
            with open_in(run.store, file.name, folder=file.folder) as contents:
                contents.verify()
        except (CorruptCheckpointError, NotFoundError) as error:
            # If a live writer has moved on, the next look has neither the file nor this mark.
            run.files.mark_damaged(file, str(error))
        else:
            finding.warn_of_fallback(run, file)
            return run.store.locate(file.name)
    return None
