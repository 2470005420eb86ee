"""The object that owns a run's checkpoints."""

from __future__ import annotations

import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from ckptreg._errors import CheckpointError, ConfigError, DirectoryBusyError, Preempted, logger
from ckptreg._policy.history import Checkpoint, History, Track
from ckptreg._policy.layout import Layout
from ckptreg._policy.registry import Plugins
from ckptreg._policy.retention import Verdict
from ckptreg._policy.scores import as_metrics, mistyped_metric, warn_if_unranked
from ckptreg._policy.specs import PluginSpec
from ckptreg._run.directory import Directory
from ckptreg._run.names import check_best_names
from ckptreg._session import ranks
from ckptreg._session.background import Background
from ckptreg._session.leading import lead
from ckptreg._session.lineage import lineage_of
from ckptreg._session.payload import PayloadBuilder
from ckptreg._session.preemption import Cadence
from ckptreg._session.resuming import Resumed, Resumer, warm_sources
from ckptreg._session.saving import Save, as_step
from ckptreg._session.translator import Translator
from ckptreg._state.edits import Choice
from ckptreg._state.live import LiveState
from ckptreg._state.snapshot import Snapshotter
from ckptreg._storage.sources import Source, StorageOptions, store_at


class Checkpointer:
    """Saves, prunes and resumes one training run.

    It becomes the directory's one writer at its first save, so an evaluation job may resume from
    a live run. With several ranks, every rank makes the same calls and rank 0 writes. Calls
    from several threads take turns.

    Args:
        directory: A path, or an fsspec URL such as ``s3://bucket/run``.
        state: Names to objects with ``state_dict`` and ``load_state_dict``, or to
            ``torch.Generator``s. ``"model"`` is the main weights. None values are left out.
        plugins: Names, ``{"type": name, **options}`` mappings or instances.
        layout: The files' names, if not the plugins' or the default.
        background: Return from ``save`` once the state is copied, and write on a thread.
        adopt: Let retention delete files of the layout that this run did not write.
        preemption: On SIGTERM or SIGUSR1, or on the signals listed, make ``due`` true and have
            the next ``save`` raise ``Preempted``.
        every_minutes: Make ``due`` true this long after the last save.
        storage_options: For fsspec, where the directory or a source is a URL.
        distributed: False for a process that works alone although there is a process group.
        timeout: Seconds for which a rank waits for another.
        lock_timeout: Seconds for which a save waits for another writer to finish.
        check_finite: False to take a checkpoint as sound although the model is NaN or infinite.
        translator: For adapters to other trainers.
    """

    def __init__(
        self,
        directory: Source,
        state: Mapping[str, Any],
        *,
        plugins: Iterable[PluginSpec] = (),
        layout: Layout | None = None,
        background: bool = False,
        adopt: bool = False,
        preemption: bool | Iterable[int] = False,
        every_minutes: float | None = None,
        storage_options: StorageOptions = None,
        distributed: bool = True,
        timeout: float = 1800.0,
        lock_timeout: float = 0.0,
        check_finite: bool = True,
        translator: Translator | None = None,
    ) -> None:
        registry = Plugins(plugins)
        layout = registry.layout(layout)
        check_best_names(layout, registry.tracks())
        store = store_at(directory, storage_options)
        store.patience = lock_timeout
        self._state = LiveState(state, registry)
        self._translator, self._options = translator, storage_options
        self._distributed, self._timeout = distributed, timeout
        self._snapshotter = Snapshotter() if background else None
        self._background = Background(str(store.locate()))
        self._background.join_all()
        self._closed: CheckpointError | None = None
        self._lock = threading.RLock()
        self._saving = self._gathering = False
        self._directory = Directory(
            store,
            registry,
            layout,
            adopt=adopt,
            take_over=self._give_way,
            lineage=lineage_of(self._state),
        )
        self._new_builder = partial(
            PayloadBuilder,
            self._state,
            self._directory,
            translator,
            check_finite=check_finite,
            storage_options=storage_options,
        )
        self._builder = self._new_builder()
        self._cadence = Cadence(preemption, every_minutes)
        weakref.finalize(self, self._cadence.close)  # Or its handlers would swallow signals.

    @property
    def directory(self) -> Path | str:
        return self._directory.store.locate()

    @property
    def layout(self) -> Layout:
        return self._directory.layout

    @property
    def history(self) -> History:
        """The checkpoints as of the last call, once any write in flight has ended.

        Marked checkpoints are not among them; ``explain`` lists those too.
        """
        with self._turn():
            self._background.join()
            return self._directory.history

    @property
    def tracks(self) -> tuple[Track, ...]:
        """The scores whose best is followed."""
        return tuple(self._directory.tracks)

    def follow(self, track: Track) -> None:
        """Follow one more score, for a trainer that learns its name only at a first validation."""
        with self._changing():
            check_best_names(self.layout, [*self.tracks, track])
            self._directory.tracks.append(track)
            self._builder = self._new_builder()
            self._directory.refresh()

    def explain(self) -> list[Verdict]:
        """Each checkpoint, oldest first, with the reasons why it is kept."""
        with self._turn():
            self._background.join()
            return self._directory.verdicts()

    def resume(
        self,
        source: Source | None = None,
        *,
        init_from: Source | Mapping[str, Source] | None = None,
        init_key: str | Mapping[str, str] | None = None,
        skip: Iterable[str] = (),
        strict: bool = True,
        min_coverage: float | None = None,
        settings: Choice = None,
        pin: bool = True,
    ) -> Resumed:
        """Load ``source``, else the newest sound checkpoint, else ``init_from``, else nothing.

        Args:
            source: A path, a URL or ``"best"``.
            init_from: Weights for a warm start: one source, or one for each module by name.
            init_key: The entry of those files that holds the weights: one, or one for each module.
            skip: Names in the state to leave alone; ``"rng"`` is the random generators.
            strict: False to load what fits, and report the rest instead of raising.
            min_coverage: The least share of a module's elements that a warm start must fill. It
                replaces the default check, so it can lower the bar as well as raise it.
            settings: Which settings win if an optimizer or a scheduler was built with others than
                the stored run's: ``"new"`` or ``"stored"``. By default that raises.
            pin: Whether the next save pins a ``source`` that is in this directory.

        Returns:
            The step to go on with, and what was loaded.

        Raises:
            MismatchError: The file does not fit the state, which is unchanged.
            CorruptCheckpointError: ``source`` is damaged, or every checkpoint is.
            DivergedError: Every checkpoint is marked, or the run has already fallen back to the
                newest sound one and diverged again.
            NotFoundError: ``source`` or ``init_from`` does not exist.
        """
        with self._changing():
            self._refuse_inside_save("resume")
            self._background.join_all()
            sources = warm_sources(init_from, self._state)
            resumer = Resumer(
                self._directory,
                self._state,
                self._ranks,
                self._translator,
                self._options,
                skip=skip,
                strict=strict,
                min_coverage=min_coverage,
                settings=settings,
            )
            if source is not None:
                return resumer.from_source(source, pin=pin)
            if resumed := resumer.from_newest():
                return resumed
            if not sources:
                return Resumed(self.layout.first_step)
            keys = init_key if isinstance(init_key, Mapping) else dict.fromkeys(sources, init_key)
            return resumer.warm_start(sources, keys)

    def due(self) -> bool:
        """Whether ``every_minutes`` or a signal calls for a save. All ranks get the same answer."""
        return self._cadence.active and self._ranks.agree("due", self._cadence.is_due, any)

    def save(
        self,
        step: int,
        metrics: Mapping[str, Any] | None = None,
        extra: Mapping[str, Any] | None = None,
        *,
        only_if_best: bool = False,
    ) -> Checkpoint | None:
        """Record that ``step`` is finished.

        If the model has become NaN or infinite, the checkpoint is marked and replaces no other.

        Args:
            step: The step that has just been trained.
            metrics: Its scores, by name.
            extra: Anything else to store, at the file's top level.
            only_if_best: Write a file only for a new best. The scores count in any case.

        Returns:
            The checkpoint, or None if no file was called for.

        Raises:
            Preempted: A signal has asked the job to stop. The step is safely saved.
            StorageError: The disk or the server refused. Earlier checkpoints are intact.
            DirectoryBusyError: Another writer has the directory.
        """
        with self._turn():
            self._refuse_inside_save("save")
            if self._cadence.signal and self._ranks.size == 1 and not self._closed:
                self._background.join()  # An earlier write's error must not cost the last save.
            else:
                self._check_open()
            try:
                self._saving = True
                checkpoint, signal = self._save(step, metrics, extra, only_if_best=only_if_best)
            finally:
                self._saving = self._gathering = False
            if signal:
                logger.info("Stopping after step %d, on signal %d", step, signal)
                self._cadence.answer()
                self.close()
                raise Preempted(as_step(step), signal)
            return checkpoint

    def _save(
        self,
        step: int,
        metrics: Mapping[str, Any] | None,
        extra: Mapping[str, Any] | None,
        *,
        only_if_best: bool,
    ) -> tuple[Checkpoint | None, int | None]:
        """The checkpoint, and the signal on which the job is now to stop."""
        group = self._ranks
        self._gathering = True
        save = Save(
            self._directory,
            self._builder,
            group,
            self._snapshotter,
            step=step,
            metrics=metrics,
            extra=extra,
            only_if_best=only_if_best,
            signal=self._cadence.signal,
        )
        self._gathering = False
        full = save.draft.wanted and save.draft.file.role == "numbered"
        if full:
            self._cadence.restart()
        if self._snapshotter and save.draft.wanted and not save.signal:
            checkpoint = save.draft.checkpoint
            self._background.start(save.finish)
            return checkpoint, None
        written = save.finish()
        # Alone, a signal that came during the write need not wait for another step.
        return written, save.signal or (self._cadence.signal if full and group.size == 1 else None)

    def record_metrics(self, step: int, metrics: Mapping[str, Any]) -> None:
        """Add scores to a saved step, and update the best files and retention."""
        directory, step = self._directory, as_step(step)

        def record() -> None:
            scores = as_metrics(metrics)
            directory.record(step, scores)
            if not scores:
                warn_if_unranked(directory.tracks, step)
            if problem := mistyped_metric(directory.tracks, scores, directory.history, step):
                raise ConfigError(problem)

        self._change("record_metrics", record)

    def pin(self, step: int) -> None:
        """Protect a step from retention, over restarts too."""
        self._change("pin", lambda: self._directory.pin(as_step(step), pinned=True))

    def unpin(self, step: int) -> None:
        """Leave a step to the plugins again, from the next save on.

        This also releases a step that ckptreg holds for a reason of its own; see ``explain``.
        """
        self._change("pin", lambda: self._directory.pin(as_step(step), pinned=False))

    def adopt(self, steps: Iterable[int]) -> None:
        """Let retention delete these steps although this run did not write them."""
        self._change("adopt", lambda: self._directory.adopt(set(steps)))

    def wait(self) -> None:
        """Return once the last save is durable, or raise what stopped it."""
        with self._turn():
            self._background.wait()

    def close(self) -> None:
        """Wait for the last save, and release the directory's lock.

        Raises:
            Preempted: A signal has asked the job to stop, and no save has answered it.
        """
        failing = sys.exc_info()[1] is not None
        with self._turn():
            self._background.join()  # If a Ctrl-C ends this, the write goes on and keeps the lock.
            was_open = self._closed is None
            try:
                self.wait()
            finally:
                self._closed = self._closed or ConfigError("This Checkpointer is closed.")
                self._snapshotter = None
                self._directory.release()
                self._cadence.close()
        # An error that is on its way out stays visible, and the next Checkpointer gets the signal.
        if was_open and (signal := self._cadence.pass_on()) and not failing:
            self._cadence.answer()
            history = self._directory.history
            raise Preempted(history[-1].step if history else None, signal)

    def __enter__(self) -> Checkpointer:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def _ranks(self) -> ranks.Ranks:
        # Looked up at each call, since the process group may be made after this object.
        return ranks.current(distributed=self._distributed, timeout=self._timeout)

    def _turn(self) -> AbstractContextManager[object]:
        # A hook on the writing thread needs no turn, since every other call waits for that thread.
        return nullcontext() if self._background.is_this_thread else self._lock

    @contextmanager
    def _changing(self) -> Iterator[None]:
        with self._turn():
            if self._gathering:  # The save that is under way would undo the change.
                raise ConfigError(
                    "A run cannot be changed while a save gathers its state, as in on_save. Do it "
                    "in after_save, or once save() has returned."
                )
            self._check_open()
            yield

    def _change(self, call: str, change: Callable[[], None]) -> None:
        with self._changing():
            lead(self._ranks, self._directory, call, change)

    def _refuse_inside_save(self, call: str) -> None:
        if self._saving or self._background.is_this_thread:
            raise ConfigError(
                f"{call}() was called from inside a save, by a hook or a signal handler. To save "
                "on a signal, pass preemption=True."
            )

    def _check_open(self) -> None:
        self._background.wait()
        if self._closed:
            raise self._closed

    def _give_way(self) -> None:
        with self._turn():
            self._background.join()
            self._closed = DirectoryBusyError(
                f"A newer Checkpointer in this process has taken over {self.directory}."
            )
            self._cadence.close()
            self._directory.release()
