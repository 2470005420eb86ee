"""The hook: the runner's events, turned into calls of the core."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from mmcv.runner import HOOKS, BaseRunner, CheckpointHook, Hook, IterBasedRunner, allreduce_params
from mmcv.utils import Registry

import ckptreg
from ckptreg._errors import logger, warn
from ckptreg._policy.registry import Plugins
from ckptreg.integrations import _stock, _weights
from ckptreg.integrations._checkpointer import TrainerCheckpointer
from ckptreg.integrations._relay import relay_to
from ckptreg.integrations.mmcv import _files, _neighbours

_BEFORE_LOGGERS = 89  # They are VERY_LOW, which is 90, and clear the scores that they log.


class MMCVHook(CheckpointHook):  # type: ignore[misc]
    """Replaces mmcv's ``CheckpointHook``, and takes all of its arguments.

    Args:
        plugins: Names, instances, or ``dict(type=..., ...)`` with a name or a class as the type.
        resume: True for the run's newest sound checkpoint, if any; or a path, a URL or ``"best"``.
        init_from: Weights for a start at which nothing is resumed.
        skip: What a resume leaves alone, such as ``"optimizer"``.
        strict: False to load what fits, and report the rest instead of raising.
        background: Go on training once the state is copied, and write on a thread.
        check_finite: False to take a checkpoint as sound although the model is NaN or infinite.
        storage_options: For fsspec, where ``out_dir`` or a source is a URL.

    Raises:
        ConfigError: An argument or a plugin is wrong.
    """

    def __init__(
        self,
        *args: Any,
        plugins: Sequence[Any] = (),
        resume: bool | str | os.PathLike[str] = True,
        init_from: str | os.PathLike[str] | None = None,
        skip: Iterable[str] = (),
        strict: bool = True,
        background: bool = False,
        check_finite: bool = True,
        storage_options: Mapping[str, Any] | None = None,
        filename_tmpl: str | None = None,
        create_symlink: bool = True,
        meta: Mapping[str, Any] | None = None,
        **stock: Any,
    ) -> None:
        super().__init__(*args, **stock)
        _stock.check_arguments(
            self,
            plugins=plugins,
            resume=resume,
            init_from=init_from,
            skip=skip,
            strict=strict,
            background=background,
            check_finite=check_finite,
            storage_options=storage_options,
        )
        if self.file_client_args and self.file_client_args.get("backend") != "disk":
            raise ckptreg.ConfigError(
                "file_client_args can only name the 'disk' backend. For other storage, give a URL "
                "that fsspec knows as out_dir, and storage_options."
            )
        Plugins(plugins)  # So that a bad plugin fails now, and not once the data has loaded.
        self._plugins, self._check_finite = plugins, check_finite
        self._resume, self._init_from, self._skip, self._strict = resume, init_from, skip, strict
        self._background, self._storage_options, self._meta = background, storage_options, meta
        self._layout = _files.layout(
            filename_tmpl, by_epoch=self.by_epoch, create_symlink=create_symlink
        )
        self._late = _Late(self)
        self._saved: int | None = None
        self._generators: dict[str, Any] | None = None
        self._checkpointer: TrainerCheckpointer | None = None
        self._unconfirmed: int | None = None

    @property
    def checkpointer(self) -> TrainerCheckpointer:
        """The run's ``Checkpointer``, once the run has begun."""
        if self._checkpointer is None:
            raise ckptreg.ConfigError(
                "MMCVHook has not had its before_run call, so it cannot save. Register it before "
                "the run begins, and start that with runner.run()."
            )
        return self._checkpointer

    def before_run(self, runner: BaseRunner) -> None:
        if any(isinstance(hook, CheckpointHook) and hook is not self for hook in runner.hooks):
            raise ckptreg.ConfigError(
                "The runner has a second checkpoint hook, which would write the same files. "
                "Give MMCVHook as checkpoint_config, not in custom_hooks."
            )
        if self.by_epoch and isinstance(runner, IterBasedRunner):
            raise ckptreg.ConfigError("An IterBasedRunner has no epochs: set by_epoch=False.")
        if runner.work_dir is None:
            raise ckptreg.ConfigError("MMCVHook needs a runner that has a work_dir.")
        if self._late not in runner.hooks:
            runner.register_hook(self._late, priority=_BEFORE_LOGGERS)

    def _start(self, runner: BaseRunner) -> None:
        relay_to(runner.logger)
        optimizers = _files.optimizers(runner) if self.save_optimizer else {}
        self._checkpointer = TrainerCheckpointer(
            _stock.directory(self.out_dir, runner.work_dir),
            {"model": _files.model(runner), **optimizers},
            plugins=[
                *self._plugins,
                _files.StockProgress(by_epoch=self.by_epoch),
                *_stock.retention(self.max_keep_ckpts),
            ],
            layout=self._layout,
            background=self._background,
            check_finite=self._check_finite,
            storage_options=self._storage_options,
            translator=_files.NestedOptimizers(),
        )
        logger.info("Checkpoints will be saved to %s.", self.checkpointer.directory)
        if not runner.iter:  # Else the script has resumed by itself.
            self._load(runner)

    def _load(self, runner: BaseRunner) -> None:
        if self._resume:
            source = None if self._resume is True else self._resume
            resumed = self.checkpointer.resume_as_configured(
                source, skip=self._skip, strict=self._strict
            )
            if resumed.path is not None:
                self._continue(runner, resumed)
                return
        if self._init_from:
            _weights.fill(
                _files.model(runner),
                self._init_from,
                purpose="init",
                plugins=self._plugins,
                strict=self._strict,
                averages=_neighbours.average_keys(runner),
                storage_options=self._storage_options,
            )
            _neighbours.after_warm_start(runner)

    def _continue(self, runner: BaseRunner, resumed: ckptreg.Resumed) -> None:
        stored, done = resumed.extra["meta"], resumed.next_step - 1
        if self.by_epoch:
            iterations = _iterations(runner, done, stored["iter"])
            _neighbours.after_resume(runner, {**stored, "epoch": done}, iterations)
            unswapped = (
                [] if stored.get("ema_swapped") else _neighbours.averagers_after(runner, self)
            )
        else:
            _neighbours.after_resume(runner, stored, done)
            unswapped = []
            if not isinstance(runner, IterBasedRunner):
                unswapped = _neighbours.averagers(runner)
                warn(f"This runner cannot go back into epoch {runner.epoch}; it starts the next.")
        # EMA hooks swap the average into the model as an epoch ends, and out as the next begins.
        # If the file is from before the first swap, training would go on from the average.
        for hook in unswapped:
            hook.after_train_epoch(runner)
        if not self.save_optimizer:
            warn("The optimizer starts afresh, since save_optimizer is off.")

    def after_train_epoch(self, runner: BaseRunner) -> None:
        if self.by_epoch:
            regular = self.every_n_epochs(runner, self.interval)
            self._step(runner, due=regular or (self.save_last and self.is_last_epoch(runner)))

    def after_train_iter(self, runner: BaseRunner) -> None:
        if not self.by_epoch:
            regular = self.every_n_iters(runner, self.interval)
            self._step(runner, due=regular or (self.save_last and self.is_last_iter(runner)))

    def _step(self, runner: BaseRunner, *, due: bool) -> None:
        if due:
            self._save(runner)
        if _neighbours.evaluates(runner, by_epoch=self.by_epoch):
            self._generators = ckptreg.GlobalRNG().state_dict()

    def _finished(self, runner: BaseRunner) -> int:
        return int(runner.epoch if self.by_epoch else runner.iter) + 1

    def _save(self, runner: BaseRunner, scores: Mapping[str, Any] | None = None) -> None:
        if self.sync_buffer:
            allreduce_params(runner.model.buffers())
        self._confirm(runner)
        step = self._finished(runner)
        meta = _files.meta(runner, self._meta or {}, runner.iter if self.by_epoch else step)
        if scores and self.by_epoch and _neighbours.averagers_after(runner, self):
            meta["ema_swapped"] = True  # A save for a best score comes after those hooks too.
        if self.checkpointer.save(step, scores, {"meta": meta}, only_if_best=bool(scores)):
            self._unconfirmed = step
        self._saved = step
        if not self._background:
            self._confirm(runner)

    def _confirm(self, runner: BaseRunner) -> None:
        """Tell the other hooks of the last save, unless it has failed or was marked as diverged."""
        step, self._unconfirmed = self._unconfirmed, None
        saved = None if step is None else self.checkpointer.history.at(step)
        if saved and runner.meta is not None:
            runner.meta.setdefault("hook_msgs", {})["last_ckpt"] = str(saved.path)

    def _take_scores(self, runner: BaseRunner) -> None:
        if self._generators is None:
            return
        # Training must not notice an evaluation, which follows the save and is not repeated.
        ckptreg.GlobalRNG().load_state_dict(self._generators)
        self._generators, scores = None, _neighbours.scores(runner)
        if self._saved == self._finished(runner):
            self.checkpointer.record_metrics(self._saved, scores)
        elif scores and self.checkpointer.tracks:
            self._save(runner, scores)

    def after_run(self, runner: BaseRunner) -> None:
        try:
            self._confirm(runner)
            self.checkpointer.close()
        finally:
            relay_to(None)


class _Late(Hook):  # type: ignore[misc]
    """Loads once EMA hooks have added their buffers, and takes scores once they are there."""

    def __init__(self, owner: MMCVHook) -> None:
        self._owner = owner

    def before_run(self, runner: BaseRunner) -> None:
        self._owner._start(runner)

    def after_train_epoch(self, runner: BaseRunner) -> None:
        self._owner._take_scores(runner)

    after_train_iter = after_train_epoch


def _iterations(runner: BaseRunner, epochs: int, stored: int) -> int:
    """The iterations in so many epochs, which change with the batch size and the number of GPUs."""
    now = epochs * ((runner.max_iters or 0) // (runner.max_epochs or 1))
    if now in (0, stored) or stored % epochs:  # Epochs of unequal length cannot be counted anew.
        return stored
    logger.warning(
        "An epoch has another length now, so the run goes on at iteration %d and not %d.",
        now,
        stored,
    )
    return now


# The child registry is what gives configs the name `ckptreg.MMCVHook`.
for _registry in (HOOKS, Registry("hook", parent=HOOKS, scope="ckptreg")):
    _registry.register_module(module=MMCVHook)
