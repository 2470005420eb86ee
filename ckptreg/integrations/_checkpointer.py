"""The ``Checkpointer`` as the adapters to other trainers use it."""

from __future__ import annotations

import numbers
import os
import weakref
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from torch import nn

from ckptreg import Checkpoint, Checkpointer, Layout, PluginError, Track
from ckptreg._run import finding
from ckptreg._run.directory import Directory
from ckptreg._session.incremental import note_start
from ckptreg._session.opened import open_weights
from ckptreg._session.payload import check_state
from ckptreg._session.preemption import Cadence
from ckptreg._session.resuming import Request, Resumed
from ckptreg._state import divergence
from ckptreg._state.fit import Fit
from ckptreg._storage.sources import Source
from ckptreg.integrations._options import Options


class TrainerCheckpointer(Checkpointer):
    """Adds what only a trainer's adapter needs.

    Args:
        state: The ``Translator`` of the trainer's files. It has the state as ``objects``, and as
            ``trainers_own`` any names that the trainer loads, which a resume may ask to skip.
        plugins: The user's, with the adapter's own.

    Attributes:
        saved_step: The step whose numbered file holds the live state, as far as this knows.
    """

    saved_step: int | None = None

    def __init__(
        self,
        directory: Source,
        layout: Layout,
        state: Any,
        options: Options,
        plugins: Iterable[Any],
    ) -> None:
        super().__init__(
            directory,
            state.objects,
            plugins=plugins,
            layout=layout,
            background=options.background,
            incremental=options.incremental,
            adopt=options.adopt,
            check_finite=options.check_finite,
            storage_options=options.storage_options,
        )
        self._options, self._job.translator = options, state
        self._job.trainers_own = getattr(state, "trainers_own", ())

    @property
    def tracks(self) -> tuple[Track, ...]:
        """The metrics whose best is followed."""
        return tuple(self.run.policy.tracks)

    @property
    def run(self) -> Directory:
        """The run's directory, for an adapter to read."""
        return self._job.directory

    def watch(self, trainers_model: nn.Module | None = None) -> None:
        """Begin to watch the clock and the signals, and a model that the trainer stores itself."""
        job, options = self._job, self._options
        job.trainers_model = trainers_model
        if trainers_model is not None and options.check_finite:
            divergence.remember_start(trainers_model)
        job.cadence = Cadence(options.preemption, options.every_minutes)
        job.cadence.listen()
        weakref.finalize(self, job.cadence.close)

    def follow(self, track: Track) -> None:
        """Follow one more metric, whose name the trainer has only learned at a first validation."""
        with self._changing():
            self.run.policy.add_track(track)
            check_state(self._job)
            self.run.refresh()

    def note_warm_start(self) -> None:
        """Take the model's weights, which the trainer has just loaded, as the run's first."""
        note_start(self._job, is_new_run=True)

    def defer_stop(self, is_deferred: bool) -> None:
        """While gradients are being accumulated, have nothing be due and no save stop the job."""
        self._job.cadence.is_deferred = is_deferred

    def resume_as_configured(
        self, source: Source | None, *, skip: Collection[str], pin: bool = True
    ) -> Resumed:
        """Resume for a Hook. Any setting that the config has changed replaces the stored one."""
        strict = self._options.strict
        return self._resume(Request(source, skip=skip, strict=strict, settings="edited", pin=pin))

    def resume_with_trainer(
        self, source: Source, *, skip: Collection[str], pin: bool, verified: bool = False
    ) -> Resumed:
        """Resume for a callback, from the checkpoint that its trainer was given and applies.

        The run's newest is never pinned, since a trainer is given that by path at every requeue.
        """

        def is_newest() -> bool:
            file, history = finding.named(self.run, source), self.run.history
            return bool(file and history and file.step == history[-1].step)

        pin = pin and not self._job.on_rank_zero("resume.is_newest", is_newest)
        resumed = self._resume(Request(source, skip=skip, pin=pin, verified=verified))
        if resumed.step is not None and resumed.next_step != resumed.step + 1:
            raise PluginError(
                f"A plugin's on_resume has set next_step to {resumed.next_step}, but this trainer "
                f"counts its own steps, and goes on after {resumed.step}. Leave that plugin out."
            )
        return resumed

    def edits_on_resume(self, weights: Mapping[str, Any], model: nn.Module) -> list[str]:
        """A phrase for each of these stored weights that a plugin would edit on a resume."""
        target, plugins = model.state_dict(), self.run.policy.plugins
        if not plugins.implements("remap_keys"):
            return []
        with open_weights(weights, None) as file:
            report = Fit(file.remap(None, plugins, target, "resume"), target).report()
        return [f"{entry.plugin} edits {entry.key}" for entry in report.entries if entry.plugin]

    def save(self, step: int, *args: Any, **options: Any) -> Checkpoint | None:
        saved = super().save(step, *args, **options)
        if saved and os.path.basename(saved.path) == self.layout.name(step):
            self.saved_step = step
        return saved

    def is_new_best(
        self,
        scores: Mapping[str, float],
        tracks: Iterable[Track] | None = None,
        up_to: int | None = None,
    ) -> bool:
        """Whether a score beats the best so far. By default the tracks that keep a file count."""
        tracks = [track for track in self.tracks if track.keep] if tracks is None else tracks
        scored = (track for track in tracks if track.metric in scores)
        return any(t.beats(scores[t.metric], t.so_far(self.history, up_to)) for t in scored)

    def record_validation(
        self,
        step: int,
        scores: Mapping[str, Any],
        extra: Callable[[], Mapping[str, Any]],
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


class StateHolder:
    """Stands in the state for something that the trainer saves and loads by itself."""

    def __init__(self) -> None:
        self.value: Any = {}

    def state_dict(self) -> Any:
        return self.value

    def load_state_dict(self, state: Any) -> None:
        self.value = state


def scores_among(results: Mapping[str, Any]) -> dict[str, float]:
    """The results of an evaluation that are one number each, and not a table or text."""
    single = {k: v for k, v in results.items() if all(n == 1 for n in getattr(v, "shape", ()))}
    plain = {k: v.item() if hasattr(v, "shape") else v for k, v in single.items()}
    return {name: float(value) for name, value in plain.items() if isinstance(value, numbers.Real)}
