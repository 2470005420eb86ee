"""The hook: the runner's events, turned into calls of the core."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

from mmcv.runner import HOOKS, BaseRunner, CheckpointHook, Hook, IterBasedRunner, allreduce_params
from mmcv.utils import Registry

import ckptreg
from ckptreg._errors import warn
from ckptreg.integrations import _stock, _weights
from ckptreg.integrations._epochs import Generators, recounted
from ckptreg.integrations._relay import relay_to
from ckptreg.integrations.mmcv import _other_hooks
from ckptreg.integrations.mmcv._state import RunnerState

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
        incremental: Store a tensor that does not change once, and have checkpoints refer to it.
        check_finite: False to take a checkpoint as sound although the model is NaN or infinite.
        preemption: On SIGTERM or SIGUSR1, or the signals listed, save and exit once the optimizer
            has stepped. Within an epoch, that checkpoint is a temporary one.
        every_minutes: Also save in that way, this long after the last save.
        storage_options: For fsspec, where ``out_dir`` or a source is a URL.

    Raises:
        ConfigError: An argument or a plugin is wrong.
    """

    def __init__(
        self,
        *args: Any,
        filename_tmpl: str | None = None,
        create_symlink: bool = True,
        meta: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self.options = _stock.take_options(self, but=["init_key", "adopt"])
        if self.file_client_args and self.file_client_args.get("backend") != "disk":
            raise ckptreg.ConfigError(
                "file_client_args can only name the 'disk' backend. For other storage, give a URL "
                "that fsspec knows as out_dir, and storage_options."
            )
        template = filename_tmpl or ("epoch_{}.pth" if self.by_epoch else "iter_{}.pth")
        layout = ckptreg.Layout(
            _stock.numbered_name(template),
            first_step=1,
            latest="latest.pth" if create_symlink else None,
            keys={"model": "state_dict"},
            # A stock `iter_4.pth` says 3 in its meta, so by iteration the name is what counts.
            step_key=("meta", "epoch") if self.by_epoch else None,
        )
        self._training = _Training(self, layout, meta or {})

    def before_run(self, runner: BaseRunner) -> None:
        _stock.check_only_one(self, runner, CheckpointHook, "checkpoint_config")
        if self.by_epoch and isinstance(runner, IterBasedRunner):
            raise ckptreg.ConfigError("An IterBasedRunner has no epochs: set by_epoch=False.")
        if runner.work_dir is None:
            raise ckptreg.ConfigError("MMCVHook needs a runner that has a work_dir.")
        if self._training not in runner.hooks:
            runner.register_hook(self._training, priority=_BEFORE_LOGGERS)

    def after_train_epoch(self, runner: BaseRunner) -> None:
        self._started().data.end_epoch()
        if self.by_epoch:
            regular = self.every_n_epochs(runner, self.interval)
            self._training.end_step(runner, regular, self.is_last_epoch(runner))

    def after_train_iter(self, runner: BaseRunner) -> None:
        self._started().run.defer_stop(_other_hooks.is_accumulating(runner))
        if not self.by_epoch:
            regular = self.every_n_iters(runner, self.interval)
            self._training.end_step(runner, regular, self.is_last_iter(runner))

    def after_run(self, runner: BaseRunner) -> None:
        self._started().run.close()
        relay_to(None)

    def _started(self) -> _Training:
        if not hasattr(self._training, "run"):
            raise ckptreg.ConfigError(
                "MMCVHook has not had its before_run call, so it cannot save. Register it before "
                "the run begins, and start that with runner.run()."
            )
        return self._training


class _Training(Hook):  # type: ignore[misc]
    """Starts or resumes the run, and saves it. It is a second hook, which follows the others.

    A load needs the EMA hooks' buffers, a save within an epoch their update, and scores an
    ``EvalHook``.
    """

    def __init__(self, hook: MMCVHook, layout: ckptreg.Layout, meta: Mapping[str, Any]) -> None:
        self._hook, self._layout, self._meta, self._by_epoch = hook, layout, meta, hook.by_epoch
        self._before_evaluation = Generators()
        self._saves_within_epochs = False

    def before_run(self, runner: BaseRunner) -> None:
        """Open the run, and resume or warm-start it."""
        relay_to(runner.logger.log)
        hook, options = self._hook, self._hook.options
        self._state = state = RunnerState(runner, hook)
        folder, self.data = _stock.directory(hook.out_dir, runner.work_dir), state.data
        self.run = _stock.open_run(hook, folder, self._layout, state)
        if runner.iter:  # The script has resumed by itself.
            return
        if options.resume:
            source = None if options.resume is True else options.resume
            resumed = self.run.resume_as_configured(source, skip=options.skip)
            if resumed.path is not None:
                self._continue(runner, resumed)
                return
        if options.init_from:
            averages = _other_hooks.average_keys(runner)
            _weights.fill(state.model, options.init_from, options, "init", averages=averages)
            self.run.note_warm_start()
            _other_hooks.after_warm_start(runner)

    def _continue(self, runner: BaseRunner, resumed: ckptreg.Resumed) -> None:
        stored, done, batches = resumed.extra["meta"], resumed.next_step - 1, self.data.position
        if self._by_epoch:
            epochs, iterations = done, _iterations(runner, done, stored["iter"] - batches) + batches
        else:  # Such a file counts its unfinished epoch too.
            epochs, iterations = stored["epoch"] - bool(batches), done
        _other_hooks.after_resume(runner, stored, epochs, iterations)
        unswapped = []
        if batches:
            unswapped = _other_hooks.ema_hooks(runner)
            self.data.generators.remember()
        elif self._by_epoch and not stored.get("ema_swapped"):
            unswapped = _other_hooks.ema_hooks(runner, after=self._hook)
        elif not self._by_epoch and not isinstance(runner, IterBasedRunner):
            unswapped = _other_hooks.ema_hooks(runner)
            warn(f"This file has no place in epoch {runner.epoch}, so the next epoch starts.")
        # EMA hooks swap the average into the model as an epoch ends, and out as the next begins.
        # If the file is from before the first swap, training would go on from the average.
        for hook in unswapped:
            hook.after_train_epoch(runner)
        if not self._hook.save_optimizer:
            warn("The optimizer starts afresh, since save_optimizer is off.")

    def before_train_epoch(self, runner: BaseRunner) -> None:
        if not isinstance(runner, IterBasedRunner):
            stored = self.data.position
            skipped = self.data.replace_loader(runner, "data_loader", runner.epoch)
            if self._by_epoch:
                runner._iter += skipped - stored  # They differ with another batch size.

    def before_train_iter(self, runner: BaseRunner) -> None:
        self.data.hand_back()
        if position := self.data.position:
            runner._inner_iter = position - 1  # The runner counts from 0, also after a skip.

    def after_train_iter(self, runner: BaseRunner) -> None:
        self._saves_within_epochs = self._by_epoch and self.data.position > 0
        if self._saves_within_epochs and self.run.due():
            extra = {"meta": {**self._prepare_save(runner)["meta"], "iter": runner.iter + 1}}
            self.run.save(runner.epoch + 1, extra=extra, temporary=True)
        self._take_scores(runner)

    def end_step(self, runner: BaseRunner, regular: bool, last: bool) -> None:
        """Save if that is called for. This comes at the Hook's own place among the hooks."""
        regular = regular or (last and self._hook.save_last)
        if regular or (not self._saves_within_epochs and self.run.due()):
            self.run.save(self._finished(runner), extra=self._prepare_save(runner))
        if _other_hooks.evaluates(runner, by_epoch=self._by_epoch):
            self._before_evaluation.remember()

    def _finished(self, runner: BaseRunner) -> int:
        return int(runner.epoch if self._by_epoch else runner.iter) + 1

    def _prepare_save(self, runner: BaseRunner, *, is_late: bool = False) -> dict[str, Any]:
        """Give a file's extra entries. A save for a best score is late: it follows all hooks."""
        if self._hook.sync_buffer:
            allreduce_params(runner.model.buffers())
        meta = {**self._meta, **self._state.meta(runner.iter + (0 if self._by_epoch else 1))}
        if is_late and self._by_epoch and _other_hooks.ema_hooks(runner, after=self._hook):
            meta["ema_swapped"] = True
        return {"meta": meta}

    def _take_scores(self, runner: BaseRunner) -> None:
        # A resume does not repeat an evaluation, so its random draws must not affect training.
        if self._before_evaluation.put_back():
            extra = partial(self._prepare_save, runner, is_late=True)
            self.run.record_validation(self._finished(runner), _other_hooks.scores(runner), extra)

    after_train_epoch = _take_scores


def _iterations(runner: BaseRunner, epochs: int, stored: int) -> int:
    """The iterations in so many epochs. Epochs of unequal length cannot be counted anew."""
    then = stored // epochs if epochs and stored % epochs == 0 else 0
    return recounted(stored, then, (runner.max_iters or 0) // (runner.max_epochs or 1))


# The child registry is what gives configs the name `ckptreg.MMCVHook`.
for _registry in (HOOKS, Registry("hook", parent=HOOKS, scope="ckptreg")):
    _registry.register_module(module=MMCVHook)
