"""What a resume would pick, for callers that have no state to give."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

from ckptreg._errors import CorruptCheckpointError, NotFoundError
from ckptreg._policy.layout import Layout
from ckptreg._policy.registry import Plugins
from ckptreg._policy.specs import PluginSpec
from ckptreg._run import finding
from ckptreg._run.directory import Directory
from ckptreg._storage.sources import Source, StorageOptions, open_in, store_at


def find_latest(
    directory: Source,
    *,
    plugins: Iterable[PluginSpec] = (),
    layout: Layout | None = None,
    storage_options: StorageOptions = None,
) -> Path | str | None:
    """A run's newest sound checkpoint, verified, or None if it has none. Nothing is changed.

    A damaged one is passed over with a warning. If all are damaged, this raises.
    """
    registry = Plugins(plugins)
    run = Directory(store_at(directory, storage_options), registry, registry.layout(layout))
    while file := finding.newest_sound(run):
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
