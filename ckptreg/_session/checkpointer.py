"""The object that owns a run's checkpoints."""

from __future__ import annotations

import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any, Literal

from ckptreg._errors import CheckpointError, ConfigError, DirectoryBusyError, Preempted, logger
from ckptreg._policy.history import Checkpoint, History
from ckptreg._policy.layout import Layout
from ckptreg._policy.policy import Policy
from ckptreg._policy.retention import Verdict
from ckptreg._policy.scores import as_step
from ckptreg._policy.specs import PluginSpec
from ckptreg._run.directory import Directory
from ckptreg._session import resuming, saving
from ckptreg._session.background import Background
from ckptreg._session.entries import check_extra
from ckptreg._session.folders import Staging
from ckptreg._session.job import Job
from ckptreg._session.preemption import Cadence
from ckptreg._session.resuming import Request, Resumed, as_names
from ckptreg._storage.sources import Source, StorageOptions, store_at

# A program without torch never needs these. One with torch imports them now, with the rest of
# ckptreg, and not in the middle of a resume or of the save that a signal has asked for.
if sys.modules.get("torch"):
    from ckptreg._session import collecting, stateful  # noqa: F401


class Checkpointer:
    """Saves, prunes and resumes one training run.

    It becomes the directory's one writer at its first save, so an evaluation job may resume from
    a live run. With several ranks, every rank makes the same calls and rank 0 writes. Calls
    from several threads take turns.

    Args:
        directory: A path, or an fsspec URL such as ``s3://bucket/run``.
        state: Names to objects with ``state_dict`` and ``load_state_dict``, or to
            ``torch.Generator``s. ``"model"`` is the main weights. None values are left out.
            It may be empty if a framework writes all the files, with ``save_folder``.
        plugins: Names, ``{"type": name, **options}`` mappings or instances.
        layout: The files' names, if not the plugins' or the default.
        background: Return from ``save`` once the state is copied, and write on a thread.
        incremental: Store a tensor that does not change once, and have checkpoints refer to it.
            Only ckptreg opens such a checkpoint, and only beside the run's shared tensors.
        adopt: Let retention delete files of the layout that this run did not write.
        preemption: On SIGTERM or SIGUSR1, or on the signals listed, make ``due`` true and have
            the next ``save`` raise ``Preempted``.
        every_minutes: Make ``due`` true this long after the last save.
        storage_options: For fsspec, where the directory or a source is a URL.
        distributed: False for a process that works alone although there is a process group.
        timeout: Seconds for which a rank waits for another.
        lock_timeout: Seconds for which a save waits for another writer to finish.
        check_finite: False to take a checkpoint as sound although the model is NaN or infinite.

    Raises:
        ConfigError: An argument is wrong, or the state is of a kind that cannot be saved.
        PluginError: A plugin is malformed.

    Example:
        >>> state = {"model": model, "optimizer": optimizer}
        >>> with Checkpointer("run", state, plugins=[{"type": "keep_last", "n": 3}]) as ckpt:
        ...     for epoch in range(ckpt.resume().next_step, 100):
        ...         ckpt.save(epoch, metrics={"loss": train_one_epoch()})
    """

    def __init__(
        self,
        directory: Source,
        state: Mapping[str, Any],
        *,
        plugins: Iterable[PluginSpec] = (),
        layout: Layout | None = None,
        background: bool = False,
        incremental: bool = False,
        adopt: bool = False,
        preemption: bool | Iterable[int] = False,
        every_minutes: float | None = None,
        storage_options: StorageOptions = None,
        distributed: bool = True,
        timeout: float = 1800.0,
        lock_timeout: float = 0.0,
        check_finite: bool = True,
    ) -> None:
        policy, store = Policy.of(plugins, layout), store_at(directory, storage_options)
        store.patience = lock_timeout
        self._job = job = Job(
            Directory(store, policy, take_over=self._give_way),
            Background(str(store.locate())),
            Cadence(preemption, every_minutes),
            background,
            storage_options,
            distributed,
            timeout,
            check_finite,
            incremental,
        )
        job.directory.files.adopt = adopt
        self._closed: CheckpointError | None = None
        self._lock, self._is_saving = threading.RLock(), False
        job.background.join_all()
        if not isinstance(state, Mapping) or state:
            from ckptreg._session.stateful import look_after  # It imports torch.

            look_after(job, state)
        job.cadence.listen()
        weakref.finalize(self, job.cadence.close)  # Or its handlers would swallow signals.

    @property
    def directory(self) -> Path | str:
        """The run's directory: a path, or a URL."""
        return self._job.directory.store.locate()

    @property
    def layout(self) -> Layout:
        """The names of the run's files."""
        return self._job.directory.policy.layout

    @property
    def history(self) -> History:
        """The checkpoints as of the last call, once any write in flight has ended.

        Marked checkpoints are not among them; ``explain`` lists those too.
        """
        with self._turn():
            self._job.background.join()
            return self._job.directory.history

    def explain(self) -> list[Verdict]:
        """Say why each checkpoint is there.

        Returns:
            A verdict on each checkpoint, oldest first.
        """
        with self._turn():
            self._job.background.join()
            return self._job.directory.verdicts()

    def resume(
        self,
        source: Source | None = None,
        *,
        init_from: Source | Mapping[str, Source] | None = None,
        init_key: str | Mapping[str, str] | None = None,
        skip: Iterable[str] = (),
        strict: bool = True,
        min_coverage: float | None = None,
        settings: Literal["new", "stored"] | None = None,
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

        Returns:
            The step to go on with, and what was loaded.

        Raises:
            MismatchError: The file does not fit the state, which is unchanged.
            CorruptCheckpointError: ``source`` is damaged, or every checkpoint is.
            DivergedError: Every checkpoint is marked, or the run has already fallen back to the
                newest sound one and diverged again.
            NotFoundError: ``source`` or ``init_from`` does not exist.

        Example:
            >>> resumed = ckpt.resume(init_from="pretrained.pth")
            >>> for step in range(resumed.next_step, 1000): ...
        """
        return self._resume(
            Request(source, init_from, init_key, as_names(skip), strict, min_coverage, settings)
        )

    def due(self) -> bool:
        """Say whether ``every_minutes`` or a signal calls for a save.

        Returns:
            The same answer on all ranks, which must all make the call.
        """
        cadence = self._job.cadence
        return cadence.active and self._job.ranks.agree("due", cadence.is_due, any)

    def save(
        self,
        step: int,
        metrics: Mapping[str, Any] | None = None,
        extra: Mapping[str, Any] | None = None,
        *,
        only_if_best: bool = False,
        temporary: bool = False,
    ) -> Checkpoint | None:
        """Record that ``step`` is finished.

        If the model has become NaN or infinite, the checkpoint is marked and replaces no other.

        Args:
            step: The step that has just been trained.
            metrics: Its scores, by name.
            extra: Anything else to store, at the file's top level.
            only_if_best: Write a file only for a new best. The scores count in any case.
            temporary: ``step`` is only partly done, and a resume is to go on within it. The one
                temporary checkpoint is outside the policy, and goes once a later one is stored.

        Returns:
            The checkpoint, or None if no file was called for.

        Raises:
            Preempted: A signal has asked the job to stop. The step is safely saved.
            StorageError: The disk or the server refused. Earlier checkpoints are intact.
            DirectoryBusyError: Another writer has the directory.

        Example:
            >>> ckpt.save(epoch, metrics={"accuracy": 0.81}, extra={"seed": 0})
        """
        if self._job.live is None:
            raise ConfigError(
                "state is empty, so save() has nothing to store. Give it the model at least, as in "
                "{'model': model}, or have a framework write the files with save_folder()."
            )
        with self._saving("save"):
            saved = saving.save(
                self._job, step, metrics, extra, only_if_best=only_if_best, temporary=temporary
            )
        return self._stop_if_asked(step, saved, temporary=temporary)

    @contextmanager
    def save_folder(
        self,
        step: int,
        metrics: Mapping[str, Any] | None = None,
        extra: Mapping[str, Any] | None = None,
    ) -> Iterator[Path]:
        """Have a framework write the checkpoint of ``step``, as files in a folder.

        When the block ends, the folder is checksummed, synced and published in one step, with any
        state. An exception or a kill leaves no checkpoint. The files must be complete by then.

        Args:
            step: The step that has just been trained.
            metrics: Its scores, by name.
            extra: Anything else to store, in the folder's manifest.

        Returns:
            A context manager that gives an empty local folder, the same on all ranks.

        Raises:
            ConfigError: The folder is still empty, or holds a link.
            Preempted: A signal has asked the job to stop. The step is safely saved.
            StorageError: The disk or the server refused. Earlier checkpoints are intact.
            DirectoryBusyError: Another writer has the directory.

        Example:
            >>> with ckpt.save_folder(step, metrics={"loss": 0.1}) as path:
            ...     accelerator.save_state(path)
        """
        job = self._job
        with self._saving("save_folder"):
            if job.incremental:
                raise ConfigError(
                    "save_folder() cannot share a framework's files between checkpoints. Leave out "
                    "incremental=True."
                )
            check_extra(job, extra)
            folder, job.is_gathering = Staging(job, as_step(step)), True
            try:
                try:
                    yield folder.path
                except BaseException:
                    job.ranks.give_up()  # The others may be waiting in the framework's own barrier.
                    raise
                saved = saving.save(job, step, metrics, extra, only_if_best=False, folder=folder)
            except BaseException:
                job.background.join()
                folder.discard()
                raise
        self._stop_if_asked(step, saved)

    def record_metrics(self, step: int, metrics: Mapping[str, Any]) -> None:
        """Add scores to a saved step, and update the best files and retention.

        Args:
            step: The step that was evaluated.
            metrics: Its scores, by name.

        Raises:
            ConfigError: The step has no checkpoint, or a plugin's metric seems to be mistyped.
        """
        self._change("record_metrics", saving.record_metrics, self._job, as_step(step), metrics)

    def pin(self, step: int) -> None:
        """Protect a step from retention, over restarts too.

        Args:
            step: A step that has a checkpoint.

        Raises:
            ConfigError: It has none.
        """
        self._change("pin", self._job.directory.set_pin, as_step(step), True)

    def unpin(self, step: int) -> None:
        """Leave a step to the plugins again, from the next save on.

        Args:
            step: One that is pinned, or that ckptreg holds for a reason that ``explain`` gives.

        Raises:
            ConfigError: It has no checkpoint.
        """
        self._change("unpin", self._job.directory.set_pin, as_step(step), False)

    def adopt(self, steps: Iterable[int]) -> None:
        """Let retention delete some checkpoints although this run did not write them.

        Args:
            steps: Their steps. Those that have no checkpoint are ignored.
        """
        self._change("adopt", self._job.directory.adopt, set(steps))

    def wait(self) -> None:
        """Return once the last save is durable.

        Raises:
            CheckpointError: That save has failed in the background.
        """
        with self._turn():
            self._job.background.wait()

    def close(self) -> None:
        """Wait for the last save, take in scores from other processes, and release the lock.

        Raises:
            CheckpointError: That save has failed in the background.
            Preempted: A signal has asked the job to stop, and no save has answered it.
        """
        job, failing = self._job, sys.exc_info()[1] is not None
        with self._turn():
            job.background.join()  # If a Ctrl-C ends this, the write goes on and keeps the lock.
            was_open = self._closed is None
            try:
                self.wait()
                job.directory.finish()
            finally:
                self._shut(self._closed or ConfigError("This Checkpointer is closed."))
        # An error that is on its way out stays visible, and the next Checkpointer gets the signal.
        if was_open and (signal := job.cadence.pass_on()) and not failing:
            job.cadence.answer()
            history = job.directory.history
            raise Preempted(history[-1].step if history else None, signal)

    def __enter__(self) -> Checkpointer:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @contextmanager
    def _saving(self, call: str) -> Iterator[None]:
        job = self._job
        with self._turn():
            self._refuse_inside_save(call)
            if job.cadence.signal and job.ranks.size == 1 and not self._closed:
                job.background.join()  # An earlier write's error must not cost the last save.
            else:
                self._check_open()
            try:
                self._is_saving = True
                yield
            finally:
                self._is_saving = job.is_gathering = False

    def _stop_if_asked(
        self, step: int, saved: saving.Saved, *, temporary: bool = False
    ) -> Checkpoint | None:
        if saved.signal:
            logger.info("Stopping at step %d, on signal %d", step, saved.signal)
            self._job.cadence.answer()
            self.close()
            if temporary:
                last = self._job.directory.history.before(step)
                raise Preempted(last.step if last else None, saved.signal)
            raise Preempted(as_step(step), saved.signal)
        return saved.checkpoint

    def _resume(self, request: Request) -> Resumed:
        with self._changing():
            self._refuse_inside_save("resume")
            self._job.background.join_all()
            return resuming.resume(self._job, request)

    def _change(self, call: str, change: Callable[..., None], *arguments: Any) -> None:
        with self._changing():
            self._job.on_rank_zero(call, lambda: change(*arguments))

    def _turn(self) -> AbstractContextManager[object]:
        # A hook on the writing thread needs no turn, since every other call waits for that thread.
        return nullcontext() if self._job.background.is_this_thread else self._lock

    @contextmanager
    def _changing(self) -> Iterator[None]:
        with self._turn():
            if self._job.is_gathering:  # The save that is under way would undo the change.
                raise ConfigError(
                    "A run cannot be changed while a save gathers its state, as in on_save. Do it "
                    "in after_save, or once save() has returned."
                )
            self._check_open()
            yield

    def _refuse_inside_save(self, call: str) -> None:
        if self._is_saving or self._job.background.is_this_thread:
            raise ConfigError(
                f"{call}() was called from inside a save, by a hook or a signal handler. To save "
                "on a signal, pass preemption=True."
            )

    def _check_open(self) -> None:
        self._job.background.wait()
        if self._closed:
            raise self._closed

    def _give_way(self) -> None:
        with self._turn():
            self._job.background.join()
            newer = f"A newer Checkpointer in this process has taken over {self.directory}."
            self._shut(DirectoryBusyError(newer))

    def _shut(self, error_for_later_calls: CheckpointError) -> None:
        self._closed, self._job.snapshotter = error_for_later_calls, None
        self._job.directory.release()
        self._job.cadence.close()
