"""A save as the scripts make it: by rank 0 alone, with nothing kept from one call to the next."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from ckptreg import Checkpoint, Checkpointer, History, Layout, Track, hookimpl
from ckptreg_compat.messages import messages_to
from ckptreg_compat.searching import FilePath, log_search


@contextmanager
def writer(
    directory: FilePath,
    state: Mapping[str, Any],
    plugins: Iterable[Any],
    logger: logging.Logger,
    layout: Layout | None = None,
) -> Iterator[Checkpointer]:
    """The run's writer for one call, while the core's messages go to the script's log."""
    log_search(directory, logger)
    # The other ranks are not in this call, so it must not wait for them. The directory is free
    # between calls, so a `ckptreg prune` may be at work in it, and must not end the run.
    options: Any = {"plugins": plugins, "layout": layout, "distributed": False, "lock_timeout": 600}
    with messages_to(logger), Checkpointer(directory, state, **options) as run:
        yield run


def report_save(saved: Checkpoint | None, logger: logging.Logger) -> bool:
    """Log a sound save, and give whether it was one. Of a marked one, the core has warned."""
    if saved is None or saved.mark:
        return False
    logger.info(f"Saved {saved.path}")
    return True


@dataclass(frozen=True)
class ScriptEntries:
    """Store the script's own values, where a policy would work them out from the scores."""

    entries: Mapping[str, Any]

    @hookimpl
    def on_save(self, payload: MutableMapping[str, Any]) -> None:
        payload.update(self.entries)


def report_best(track: Track, history: History, epoch: int, logger: logging.Logger) -> None:
    """Say whether an epoch that the script took for the best has become the best file."""
    winner = track.winner(history)
    if winner and winner.step == epoch:
        logger.info(f"Epoch {epoch} is saved as the best so far")
    else:
        logger.warning(
            f"Epoch {epoch} is not saved as the best: its {track.metric} does not beat this "
            f"directory's {track.so_far(history)}."
        )
