"""The ``Checkpointer`` as the adapters to other trainers use it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from ckptreg._policy.history import Track
from ckptreg._session.checkpointer import Checkpointer
from ckptreg._session.job import Translator
from ckptreg._session.payload import check_state
from ckptreg._session.resuming import Request, Resumed
from ckptreg._storage.sources import Source


class TrainerCheckpointer(Checkpointer):
    """Adds what only a trainer's adapter needs. ``options`` are the ``Checkpointer``'s."""

    def __init__(
        self,
        directory: Source,
        state: Mapping[str, Any],
        *,
        translator: Translator | None = None,
        **options: Any,
    ) -> None:
        super().__init__(directory, state, **options)
        self._job.translator = translator

    @property
    def tracks(self) -> tuple[Track, ...]:
        """The metrics whose best is followed."""
        return tuple(self._job.directory.policy.tracks)

    def follow(self, track: Track) -> None:
        """Follow one more metric, whose name the trainer has only learned at a first validation."""
        with self._changing():
            self._job.directory.policy.add_track(track)
            check_state(self._job)
            self._job.directory.refresh()

    def resume_as_configured(
        self, source: Source | None, *, skip: Iterable[str], strict: bool, pin: bool = True
    ) -> Resumed:
        """Resume, with any setting that the config has changed in place of the stored one."""
        names = (skip,) if isinstance(skip, str) else tuple(skip or ())
        return self._resume(Request(source, skip=names, strict=strict, settings="edited", pin=pin))
