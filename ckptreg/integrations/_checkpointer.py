"""The ``Checkpointer`` as the adapters to other trainers use it."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Mapping
from typing import Any

from ckptreg._policy.history import Checkpoint, Track
from ckptreg._run.directory import Directory
from ckptreg._session.checkpointer import Checkpointer
from ckptreg._session.incremental import note_start
from ckptreg._session.job import Translator
from ckptreg._session.payload import check_state
from ckptreg._session.resuming import Request, Resumed
from ckptreg._storage.sources import Source


class TrainerCheckpointer(Checkpointer):
    """Adds what only a trainer's adapter needs. ``options`` are the ``Checkpointer``'s.

    Attributes:
        saved_step: The step whose numbered file holds the live state, as far as this knows.
    """

    saved_step: int | None = None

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

    @property
    def run(self) -> Directory:
        """The run's directory, for an adapter to read."""
        return self._job.directory

    def follow(self, track: Track) -> None:
        """Follow one more metric, whose name the trainer has only learned at a first validation."""
        with self._changing():
            self._job.directory.policy.add_track(track)
            check_state(self._job)
            self._job.directory.refresh()

    def note_warm_start(self) -> None:
        """Take the model's weights, which the trainer has just loaded, as the run's first."""
        note_start(self._job, is_new_run=True)

    def defer_stop(self, is_deferred: bool) -> None:
        """While gradients are being accumulated, have nothing be due and no save stop the job."""
        self._job.cadence.is_deferred = is_deferred

    def resume_as_configured(
        self, source: Source | None, *, skip: Collection[str], strict: bool, pin: bool = True
    ) -> Resumed:
        """Resume, with any setting that the config has changed in place of the stored one."""
        return self._resume(Request(source, skip=skip, strict=strict, settings="edited", pin=pin))

    def save(self, step: int, *args: Any, **options: Any) -> Checkpoint | None:
        saved = super().save(step, *args, **options)
        if saved and os.path.basename(saved.path) == self.layout.name(step):
            self.saved_step = step
        return saved

    def record_validation(
        self,
        step: int,
        scores: Mapping[str, Any],
        extra: Callable[[], Mapping[str, Any]] = dict,
        *,
        rewrite: bool = False,
    ) -> None:
        """Give a step's file its scores or, if it has none, save the step if it is a new best.

        ``extra`` is called only for a save. ``rewrite`` treats the step as if it had no file.
        """
        if self.saved_step == step and not rewrite:
            self.record_metrics(step, scores)
        elif scores and self.tracks:
            self.save(step, scores, extra(), only_if_best=True)
