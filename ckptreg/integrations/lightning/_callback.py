"""The callback: Lightning's events, turned into calls of the core."""

from __future__ import annotations

import os
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from ckptreg._errors import ConfigError, NotFoundError
from ckptreg._policy.lightning_layout import lightning_layout
from ckptreg._run import finding
from ckptreg._run.directory import Directory
from ckptreg._session.loading import read
from ckptreg._state.loader import ResumableLoader, has_own_state
from ckptreg._storage.sources import Source, StorageOptions, as_text, is_url
from ckptreg.integrations import _weights
from ckptreg.integrations._checkpointer import TrainerCheckpointer, scores_among
from ckptreg.integrations._options import Options
from ckptreg.integrations.lightning import _files, _framework
from ckptreg.integrations.lightning._framework import pl
from ckptreg.integrations.lightning._state import TrainerState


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
        self._options = Options.among(locals())
        if not isinstance(by_epoch, bool):
            raise ConfigError(f"by_epoch must be True or False, not {by_epoch!r}.")
        if type(interval) is not int or interval < 1:
            raise ConfigError(f"interval must be a whole number of 1 or more, not {interval!r}.")
        text = as_text(dirpath).rstrip("/")
        self.dirpath = text if is_url(text) else os.path.realpath(os.path.expanduser(text))
        self._by_epoch, self._interval = by_epoch, interval
        self._layout, self._state = lightning_layout(by_epoch=by_epoch), TrainerState()
        self._newest: str | None = None
        self._checkpointer: TrainerCheckpointer | None = None
        self._earlier_metrics: dict[str, Any] = {}  # What was logged before the last batch began.
        self._first_step = self._last_step = self._step_before_batch = self._validated_at = -1

    @property
    def checkpointer(self) -> TrainerCheckpointer:
        """The run's ``Checkpointer``, while ``fit`` is running."""
        if self._checkpointer is None:
            raise ConfigError("LightningCallback has a Checkpointer only while fit() is running.")
        return self._checkpointer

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
        strategy, load = trainer.strategy, partial(self._load, pl_module)
        strategy.checkpoint_io = _framework.Reader(strategy.checkpoint_io, load)
        if stage == "fit":
            _files.check_hyperparameters(pl_module)
            _files.check_hyperparameters(trainer.datamodule)
            self._state, self._validated_at, options = TrainerState(), -1, self._options
            self._checkpointer = TrainerCheckpointer(
                self.dirpath, self._layout, self._state, options, options.plugins
            )

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        options = self._options
        if options.init_from and not self._state.is_resumed and not trainer.global_step:
            _weights.fill(pl_module, options.init_from, options, "init", options.init_key)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if self._by_epoch and self.checkpointer.tracks and not trainer.fast_dev_run:
            _framework.check_validation_ends_epochs(trainer)
        # Only now, since Lightning has just put its own handler of SIGTERM in place.
        self.checkpointer.watch(pl_module)
        self._state.finish_resume(trainer)
        self._first_step = self._last_step = self._step(trainer)

    def on_train_batch_start(self, trainer: Any, *_: Any) -> None:
        _framework.end_restart(trainer)
        self._step_before_batch = trainer.global_step
        self._earlier_metrics = dict(trainer.callback_metrics)

    def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
        # An epoch's last step is saved with the epoch, after its validation.
        if not (self._by_epoch or trainer.is_last_batch) and self._is_due(trainer):
            self._save(trainer, is_due=True)
        elif self._by_epoch and self._can_stop_here(trainer) and self.checkpointer.due():
            with self._state.collecting(trainer) as extra:
                self.checkpointer.save(self._step(trainer) + 1, extra=extra, temporary=True)

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if self._checkpointer and not trainer.sanity_checking:
            self._validated_at = trainer.global_step
            if not (self._by_epoch or trainer.is_last_batch):
                self._save(trainer, is_due=False)

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        is_last = trainer.should_stop or trainer.current_epoch + 1 == trainer.max_epochs
        self._save(trainer, is_due=self._is_due(trainer) or is_last, ends_epoch=True)

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if self._state.collected == {}:
            self._state.collected = checkpoint  # The module's own hook is still to edit it.

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        if self._checkpointer and self._options.background:
            self._tell_loggers(trainer)
        self.teardown(trainer, pl_module, "fit")

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self.teardown(trainer, pl_module, "fit")

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        checkpointer, self._checkpointer = self._checkpointer, None
        if checkpointer:
            checkpointer.close()

    def _look(self) -> Directory:
        plugins, storage_options = self._options.plugins, self._options.storage_options
        return finding.directory_at(self.dirpath, plugins, self._layout, storage_options)

    def _load(self, model: Any, path: str) -> dict[str, Any] | None:
        """A checkpoint for Lightning to apply, or None for one that is left to its own reader."""
        options, checkpointer = self._options, self._checkpointer
        if os.path.basename(path).startswith("."):  # The tuner's, which it goes back to.
            return None
        if checkpointer is None:
            is_ours = os.path.dirname(path) == self.dirpath
            return read(path, storage_options=options.storage_options) if is_ours else None
        resumed = checkpointer.resume_with_trainer(
            path, skip=options.skip, pin=path != self._newest
        )
        checkpoint = self._state.checkpoint_after(resumed)
        # To have Lightning leave the model as it is, it is given the model's own weights.
        if "model" in resumed.report.skipped:
            checkpoint["state_dict"] = model.state_dict()
        elif checkpointer.edits_on_resume(checkpoint["state_dict"], model):
            _weights.fill(model, checkpoint["state_dict"], replace(options, strict=True), "resume")
            checkpoint["state_dict"] = model.state_dict()
        return checkpoint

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
        """Save a step that is due or a new best, or add to the scores of a saved one."""
        ckpt, step = self.checkpointer, self._step(trainer)
        # After a resume, Lightning may end the epoch of the checkpoint once more.
        if trainer.fast_dev_run or step == self._first_step:
            return
        scores = self._scores(trainer, ends_epoch=ends_epoch)
        if step == ckpt.saved_step:
            if self._validated_at == trainer.global_step:
                ckpt.record_metrics(step, scores)
        # The ranks' scores may differ, and rank 0's count.
        elif is_due or (ckpt.tracks and trainer.strategy.broadcast(ckpt.is_new_best(scores))):
            for loader in _framework.train_loaders(trainer) if ends_epoch else ():
                if isinstance(loader, ResumableLoader):
                    loader.end_pass()  # Lightning counts batches, and never reads past the last.
            whole_epoch = ends_epoch and trainer.is_last_batch
            with self._state.collecting(trainer, whole_epoch=whole_epoch) as extra:
                ckpt.save(step, scores or None, extra)
            if not self._options.background:
                self._tell_loggers(trainer)

    def _scores(self, trainer: Any, *, ends_epoch: bool) -> dict[str, float]:
        # Lightning keeps a metric until it is logged again, but an old value is not this step's.
        logged = trainer.callback_metrics.items()
        scores = scores_among({k: v for k, v in logged if self._earlier_metrics.get(k) is not v})
        is_validated = self._validated_at == trainer.global_step
        are_all = is_validated or (ends_epoch and not trainer.enable_validation)
        # A plugin's metric would be taken for mistyped if other scores came before its first value.
        awaited = {track.metric for track in self.checkpointer.tracks}
        return scores if are_all or not awaited or awaited & scores.keys() else {}

    def _tell_loggers(self, trainer: Any) -> None:
        history = self.checkpointer.history
        if history and trainer.is_global_zero:
            self.last_model_path = str(history[-1].path)
            for logger in trainer.loggers:
                logger.after_save_checkpoint(weakref.proxy(self))
