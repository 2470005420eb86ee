"""The callback: the Trainer's events, turned into calls of the core."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from ckptreg._errors import ConfigError
from ckptreg._formats import trainer_folder
from ckptreg._policy.history import Track
from ckptreg._policy.layout import Layout
from ckptreg._session.checkpointer import Checkpointer
from ckptreg._storage.sources import Source, StorageOptions, as_text, is_url
from ckptreg.integrations import _weights
from ckptreg.integrations._checkpointer import StateHolder, TrainerCheckpointer, scores_among
from ckptreg.integrations._options import Options
from ckptreg.integrations.transformers import _limits, _loading
from ckptreg.integrations.transformers._private import RunningTrainer

# The Trainer passes over `checkpoint-best` when it looks for the newest, and when it pushes.
_LAYOUT = Layout(
    trainer_folder.NAME, first_step=1, latest=None, best="checkpoint-best", step_key="global_step"
)


@dataclass
class BestModel:
    """The plugin that stands for ``metric_for_best_model``."""

    tracks: list[Track]


class TransformersCallback(TrainerCallback):  # type: ignore[misc]
    """Seals, ranks and prunes a ``Trainer``'s checkpoints. Its arguments say when to save.

    Args:
        output_dir: The run's directory, as a rule the Trainer's own: a path or a URL.
        plugins: Names, instances, or ``dict(type=..., ...)``.
        init_from: Weights for a start at which nothing is resumed.
        init_key: The entry of that file that holds them.
        strict: False to take what fits of them, and report the rest instead of raising.
        adopt: Let retention delete the checkpoints that the Trainer wrote without ckptreg.
        check_finite: False to take a checkpoint as sound although the model is NaN or infinite.
        preemption: On SIGTERM or SIGUSR1, or the signals listed, save after the step and exit.
        every_minutes: Also save at the first step that ends this long after the last save.
        storage_options: For fsspec, where the directory or a source is a URL.

    Raises:
        ConfigError: An argument or a plugin is wrong.

    Example:
        >>> callback = TransformersCallback("run", plugins=[{"type": "keep_last", "n": 3}])
        >>> trainer = Trainer(model, args, callbacks=[callback], train_dataset=data)
        >>> trainer.train(resume_from_checkpoint=callback.resume_path())
    """

    def __init__(
        self,
        output_dir: Source,
        *,
        plugins: Sequence[Any] = (),
        init_from: Source | None = None,
        init_key: str | None = None,
        strict: bool = True,
        adopt: bool = False,
        check_finite: bool = True,
        preemption: bool | Iterable[int] = False,
        every_minutes: float | None = None,
        storage_options: StorageOptions = None,
    ) -> None:
        self._options = Options.among(locals())
        self._directory = as_text(output_dir)
        self._checkpointer: TrainerCheckpointer | None = None
        self._trainer: RunningTrainer | None = None
        self._newest: str | None = None
        self._scores: dict[int, dict[str, float]] = {}
        self._limit: int | None = None

    @property
    def checkpointer(self) -> TrainerCheckpointer:
        """The run's ``Checkpointer``, once training has begun."""
        if self._checkpointer is None:
            raise ConfigError("TransformersCallback has no Checkpointer until train() is called.")
        return self._checkpointer

    def resume_path(self) -> str | None:
        """Find and verify the newest sound checkpoint. All ranks must make the call.

        Returns:
            A local folder for ``resume_from_checkpoint``, or None if the run has none yet.

        Raises:
            CorruptCheckpointError: Every checkpoint is damaged.
            DivergedError: Every checkpoint is marked, or the run has diverged twice from one.
        """
        self._newest = self._verified(None)
        return self._newest

    def on_train_begin(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        if state.is_hyper_param_search or (args.push_to_hub and is_url(self._directory)):
            raise ConfigError(
                "TransformersCallback serves neither hyperparameter_search, whose trials are runs "
                "of their own, nor push_to_hub from a directory at a URL."
            )
        if self._checkpointer:  # An earlier `train` may have ended with an exception.
            self._checkpointer.close()
        options, model, self._scores = self._options, objects["model"], {}
        self._trainer = trainer = RunningTrainer()
        self._state, plugins = _limits.ReadOnlyState(), [*self._plugins_for(args), *options.plugins]
        self._checkpointer = TrainerCheckpointer(
            self._directory, _LAYOUT, self._state, options, plugins
        )
        if trainer.source:
            self._resume(os.fspath(trainer.source), model, is_sharded=trainer.is_sharded)
            self._name_best(args, state)
        elif options.init_from:
            if trainer.uses_deepspeed:
                raise ConfigError(
                    "DeepSpeed has already copied the model's weights, so its first step would "
                    "undo init_from. Call ckptreg.load_weights before you make the Trainer."
                )
            _weights.fill(model, options.init_from, options, "init", options.init_key)
        self.checkpointer.watch(model)
        save = partial(self._save, args, state, objects)
        trainer.take_over(save, partial(self._load_best, state, model))

    def on_step_end(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        if self.checkpointer.due():
            control.should_save = True

    def on_evaluate(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        if self._trainer is None:  # `evaluate()` was called outside of training.
            return
        step, scores = state.global_step, scores_among(objects["metrics"])
        scores.pop("epoch", None)
        self._scores = {step: self._scores.get(step, {}) | scores}  # Each data set gives its own.
        if step != self.checkpointer.saved_step and self.checkpointer.is_new_best(scores):
            control.should_save = True

    def on_step_begin(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        self._record_late_scores()

    def on_train_end(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        assert self._trainer is not None
        self._record_late_scores()
        self._name_best(args, state)
        self._trainer.hand_back()
        args.save_total_limit, self._limit = self._limit, None
        self._trainer = self._newest = None
        self.checkpointer.close()

    def _plugins_for(self, args: Any) -> list[Any]:
        """The Trainer's own retention as plugins. Its limit is cleared until training ends."""
        self._limit, args.save_total_limit = args.save_total_limit or self._limit, None
        last = [{"type": "keep_last", "n": self._limit}] if (self._limit or 0) > 0 else []
        return [BestModel([track]), *last] if (track := _best_track(args)) else last

    def _verified(self, source: str | None) -> str | None:
        """Check a checkpoint, or the newest, and give a local path to it."""
        options: Any = {"layout": _LAYOUT, "storage_options": self._options.storage_options}
        with Checkpointer(self._directory, {"trainer": StateHolder()}, **options) as reader:
            resumed = reader.resume(source, skip=["trainer", "rng"])
        return str(resumed.path) if resumed.path else None

    def _resume(self, path: str, model: Any, *, is_sharded: bool) -> None:
        """The Trainer has loaded its state from ``path``. The plugins' and the run's follow."""
        ckpt, is_newest = self.checkpointer, path == self._newest
        source = f"{ckpt.directory}/{os.path.basename(path)}" if is_newest else path
        resumed = ckpt.resume_with_trainer(
            source, skip=["rng"], pin=not is_newest, verified=is_newest
        )
        _limits.refuse_skips(resumed.report)
        refuse_remapping = partial(_limits.refuse_remapping, ckpt, model)
        if is_sharded:
            refuse_remapping(dict(model.named_parameters()))
        else:
            _loading.refuse_weights_alone(path)
            _loading.finish_load(model, path, refuse_remapping)

    def _load_best(self, state: Any, model: Any, stock_load: Callable[[], None]) -> None:
        state.best_model_checkpoint = self._verified(state.best_model_checkpoint)
        stock_load()
        if self._trainer and not self._trainer.is_sharded:
            _loading.finish_load(model, state.best_model_checkpoint)

    def _save(
        self, args: Any, state: Any, objects: Mapping[str, Any], write: Callable[[Path], None]
    ) -> Path | str | None:
        step, extra = state.global_step, None
        if self.checkpointer.run.policy.plugins.implements("on_save"):
            model, optimizer, scheduler = map(objects.get, ("model", "optimizer", "lr_scheduler"))
            extra = self._state.show(model=model, optimizer=optimizer, scheduler=scheduler)
        scores = self._scores.pop(step, None)
        self._name_best(args, state, step if state.best_global_step == step else None)
        best = state.best_model_checkpoint
        with self.checkpointer.save_folder(step, scores, extra) as folder:
            write(folder)
            if state.best_model_checkpoint != best:  # The Trainer has named the staging folder.
                state.best_model_checkpoint = best
                if args.should_save:
                    state.save_to_json(folder / trainer_folder.STATE)
        self.checkpointer.saved_step = step
        self._name_best(args, state)
        saved = self.checkpointer.history.at(step)
        return saved.path if saved else None

    def _record_late_scores(self) -> None:
        """An evaluation at an epoch's end may follow the save of the epoch's last step."""
        step = self.checkpointer.saved_step
        if step is not None and (scores := self._scores.pop(step, None)):
            self.checkpointer.record_metrics(step, scores)

    def _name_best(self, args: Any, state: Any, step: int | None = None) -> None:
        """Point the Trainer at the best checkpoint, or at the step that is about to be."""
        if track := _best_track(args):
            best = track.winner(self.checkpointer.history)
            step = best.step if step is None and best else step
            name = step is not None and f"{self.checkpointer.directory}/{_LAYOUT.name(step)}"
            state.best_model_checkpoint = name or None


def _best_track(args: Any) -> Track | None:
    if (metric := args.metric_for_best_model) is None:
        return None
    return Track(f"eval_{metric.removeprefix('eval_')}", "max" if args.greater_is_better else "min")
