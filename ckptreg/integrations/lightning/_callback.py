"""The callback: Lightning's events, turned into calls of the core."""

from __future__ import annotations

import os
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

from ckptreg._errors import ConfigError, NotFoundError
from ckptreg._policy.lightning_layout import lightning_layout
from ckptreg._policy.policy import Policy
from ckptreg._run import finding
from ckptreg._run.directory import Directory
from ckptreg._session.loading import read
from ckptreg._session.resuming import as_names
from ckptreg._state.loader import has_own_state
from ckptreg._storage.sources import Source, StorageOptions, as_text, is_url, store_at
from ckptreg.integrations._guest import GuestCheckpointer, check_options
from ckptreg.integrations.lightning import _files, _framework
from ckptreg.integrations.lightning._fit import Fit
from ckptreg.integrations.lightning._framework import pl


class LightningCallback(pl.callbacks.Checkpoint):  # type: ignore[misc]
    """Replaces Lightning's ``ModelCheckpoint``. The logged metrics are the scores.

    Args:
        dirpath: The run's directory: a path or a URL.
        plugins: Names, instances, or ``dict(type=..., ...)``.
        by_epoch: Whether a step is a finished epoch, or else an optimizer step.
        interval: Save after every so many steps, and after the last.
        init_from: Weights for a start at which nothing is resumed.
        init_key: The entry of that file that holds them.
        strict: False to take what fits of them, and report the rest instead of raising.
        skip: What a resume leaves alone: ``"optimizer"``, ``"scheduler"`` or ``"rng"``.
        background: Go on training once the state is copied, and write on a thread.
        adopt: Let retention delete the files that ``ModelCheckpoint`` wrote.
        check_finite: False to take a checkpoint as sound although the model is NaN or infinite.
        preemption: On SIGTERM or SIGUSR1, or the signals listed, save after the step and exit.
        every_minutes: Also save at the first step that ends this long after the last save.
        storage_options: For fsspec, where the directory or a source is a URL.

    Raises:
        ConfigError: An argument or a plugin is wrong.

    Example:
        >>> callback = LightningCallback("run", plugins=[{"type": "keep_last", "n": 3}])
        >>> Trainer(callbacks=[callback]).fit(model, data, ckpt_path=callback.resume_path())
    """

    # Loggers that upload checkpoints read these, as they do of a ModelCheckpoint.
    save_top_k, last_model_path, current_score, best_model_score = 1, "", None, None

    def __init__(
        self,
        dirpath: Source,
        *,
        plugins: Sequence[Any] = (),
        by_epoch: bool = True,
        interval: int = 1,
        init_from: Source | None = None,
        init_key: str | None = None,
        strict: bool = True,
        skip: Iterable[str] = (),
        background: bool = False,
        adopt: bool = False,
        check_finite: bool = True,
        preemption: bool | Iterable[int] = False,
        every_minutes: float | None = None,
        storage_options: StorageOptions = None,
    ) -> None:
        flags = {"background": background, "adopt": adopt, "check_finite": check_finite}
        check_options(plugins, preemption, every_minutes, by_epoch=by_epoch, strict=strict, **flags)
        if type(interval) is not int or interval < 1:
            raise ConfigError(f"interval must be a whole number of 1 or more, not {interval!r}.")
        text = as_text(dirpath).rstrip("/")
        self.dirpath = text if is_url(text) else os.path.realpath(os.path.expanduser(text))
        self._plugins, self._by_epoch, self._interval = plugins, by_epoch, interval
        self._flags, self._cadence = flags, (preemption, every_minutes)
        self._init_from, self._init_options = init_from, {"key": init_key, "strict": strict}
        self._skip = as_names(skip)
        self._layout, self._storage_options = lightning_layout(by_epoch=by_epoch), storage_options
        self._newest: str | None = None
        self._fit: Fit | None = None
        self._first_step = self._last_step = self._step_before_batch = 0

    @property
    def checkpointer(self) -> GuestCheckpointer:
        """The run's ``Checkpointer``, while ``fit`` is running."""
        return self._running.checkpointer

    @property
    def best_model_path(self) -> str:
        """The best checkpoint, which ``ckpt_path="best"`` loads. Empty if there is none."""
        try:
            run = self._look()
            file = finding.named(run, "best")
        except NotFoundError:
            return ""
        return str(run.store.locate(file.name)) if file else ""

    @best_model_path.setter
    def best_model_path(self, path: str) -> None:
        """A spawning strategy copies this from its worker. The directory already tells."""

    def resume_path(self) -> str | None:
        """Find and verify the newest sound checkpoint, which may be a temporary one.

        Returns:
            Its path, for ``ckpt_path``, or None if the run has none yet.

        Raises:
            CorruptCheckpointError: Every checkpoint is damaged.
            DivergedError: Every checkpoint is marked, or the run has diverged twice from one.
        """
        path = finding.verified(finding.newest_or_temporary, self._look())
        self._newest = str(path) if path else None
        return self._newest

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        _framework.check_trainer(trainer, self)
        strategy = trainer.strategy
        strategy.checkpoint_io = _framework.Reader(strategy.checkpoint_io, self._load)
        if stage == "fit":
            _files.check_hyperparameters(pl_module)
            _files.check_hyperparameters(trainer.datamodule)
            options = {"layout": self._layout, "storage_options": self._storage_options}
            self._fit = Fit(
                pl_module, self.dirpath, plugins=self._plugins, **self._flags, **options
            )

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        if self._init_from and self._fit and not self._fit.is_resumed and not trainer.global_step:
            self.checkpointer.fill(pl_module, self._init_from, "init", **self._init_options)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if self._by_epoch and self.checkpointer.tracks and not trainer.fast_dev_run:
            _framework.check_validation_ends_epochs(trainer)
        # Only now, since Lightning has just put its own handler of SIGTERM in place.
        self.checkpointer.begin_training(pl_module, *self._cadence)
        self._running.begin(trainer)
        self._first_step = self._last_step = self._step(trainer)

    def on_train_batch_start(self, trainer: Any, *_: Any) -> None:
        _framework.end_restart(trainer)
        self._step_before_batch = trainer.global_step
        self._running.earlier_metrics = dict(trainer.callback_metrics)

    def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
        # An epoch's last step is saved with the epoch, after its validation.
        if not (self._by_epoch or trainer.is_last_batch) and self._is_due(trainer):
            self._save(trainer, is_due=True)
        elif self._by_epoch and self._can_stop_here(trainer) and self.checkpointer.due():
            self._running.store(trainer, self._step(trainer) + 1, {}, temporary=True)

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if self._fit and not trainer.sanity_checking:
            self._fit.validated_at = trainer.global_step
            if not (self._by_epoch or trainer.is_last_batch):
                self._save(trainer, is_due=False)

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        is_last = trainer.should_stop or trainer.current_epoch + 1 == trainer.max_epochs
        self._save(trainer, is_due=self._is_due(trainer) or is_last, ends_epoch=True)

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if self._fit and self._fit.collected == {}:
            self._fit.collected = checkpoint  # The module's own hook is still to edit it.

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        if self._fit and self._flags["background"]:
            self._tell_loggers(trainer)
        self.teardown(trainer, pl_module, "fit")

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self.teardown(trainer, pl_module, "fit")

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        fit, self._fit = self._fit, None
        if fit:
            fit.checkpointer.close()

    @property
    def _running(self) -> Fit:
        if self._fit is None:
            raise ConfigError("LightningCallback has a Checkpointer only while fit() is running.")
        return self._fit

    def _look(self) -> Directory:
        store = store_at(self.dirpath, self._storage_options)
        return Directory(store, Policy.of(self._plugins, self._layout))

    def _load(self, path: str) -> dict[str, Any] | None:
        """A checkpoint for Lightning to apply, or None for one that is left to its own reader."""
        if os.path.basename(path).startswith("."):  # The tuner's, which it goes back to.
            return None
        if self._fit:
            return self._fit.resume(path, self._skip, pin=path != self._newest)
        is_ours = os.path.dirname(path) == self.dirpath
        return read(path, storage_options=self._storage_options) if is_ours else None

    def _step(self, trainer: Any) -> int:
        epochs = trainer.fit_loop.epoch_progress.total.processed
        return int(epochs if self._by_epoch else trainer.global_step)

    def _can_stop_here(self, trainer: Any) -> bool:
        """Whether the optimizer has just stepped, and a resume would get the next batch."""
        if trainer.is_last_batch or trainer.global_step == self._step_before_batch:
            return False
        # Lightning would start any other loader from its first batch again.
        return all(map(has_own_state, _framework.train_loaders(trainer)))

    def _is_due(self, trainer: Any) -> bool:
        step, last = self._step(trainer), self._last_step
        if step == last:  # Gradients are being accumulated, or the step has been dealt with.
            return False
        self._last_step = step
        regular = step // self._interval > last // self._interval
        return self.checkpointer.due() or regular or 0 <= trainer.max_steps <= trainer.global_step

    def _save(self, trainer: Any, *, is_due: bool, ends_epoch: bool = False) -> None:
        step = self._step(trainer)
        # After a resume, Lightning may end the epoch of the checkpoint once more.
        if trainer.fast_dev_run or step == self._first_step:
            return
        saved = self._running.save(trainer, step, is_due=is_due, ends_epoch=ends_epoch)
        if saved and not self._flags["background"]:
            self._tell_loggers(trainer)

    def _tell_loggers(self, trainer: Any) -> None:
        history = self.checkpointer.history
        if history and trainer.is_global_zero:
            self.last_model_path = str(history[-1].path)
            for logger in trainer.loggers:
                logger.after_save_checkpoint(weakref.proxy(self))
