"""The hook: the Runner's events, turned into calls of the core."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from mmengine.hooks import CheckpointHook, Hook
from mmengine.registry import HOOKS
from mmengine.runner import Runner

from ckptreg import ConfigError, NotFoundError
from ckptreg._errors import suggestion
from ckptreg._run import finding
from ckptreg._storage.sources import Source
from ckptreg.integrations import _stock
from ckptreg.integrations._relay import relay_to
from ckptreg.integrations.mmengine import (
    _backends,
    _files,
    _init_cfg,
    _private,
    _progress,
    _sources,
)
from ckptreg.integrations.mmengine._training import Training

_SKIPPABLE = ("model", "optimizer", "param_schedulers", "message_hub", "ema", "rng")


class MMEngineHook(CheckpointHook):  # type: ignore[misc]
    """Replaces ``CheckpointHook``, and takes all of its arguments with their usual meaning.

    Args:
        *args: The stock hook's arguments, which may also be given by name.
        plugins: Names, instances, or ``dict(type=..., ...)`` with a name or a class as the type.
        init_from: Weights for the first start. Later starts resume the newest sound checkpoint.
        init_key: The entry that holds the weights for a warm start, if the file has several.
        skip: What a resume leaves alone, such as ``"optimizer"`` or ``"param_schedulers"``.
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

    out_dir: Any

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        try:
            super().__init__(*args, **kwargs)
        except (AssertionError, KeyError, TypeError, ValueError) as error:
            raise ConfigError(f"MMEngineHook: {error}") from error
        self.options = options = _stock.take_options(self, but=["resume", "adopt"])
        backend_args = self.backend_args or self.file_client_args
        self.out_url, options.storage_options = _backends.storage(
            self.out_dir, backend_args, options.storage_options
        )
        _files.place(self, "")  # Checks filename_tmpl.
        names = [*_SKIPPABLE, *options.plugin_names]
        for name in map(str, options.skip):
            # Single optimizers and schedulers, as in "optimizer.head", are not built yet.
            if name.partition(".")[0] not in names:
                raise ConfigError(f"A resume has no {name!r} to skip. {suggestion(name, names)}")
        _init_cfg.latest_options = options
        self._first = _First(self)
        self.training: Training | None = None
        self._has_weights = False

    def before_run(self, runner: Runner) -> None:
        if crashed := self.training:
            self.training = None
            crashed.close()
        self._take_over(runner)

    def _take_over(self, runner: Runner) -> None:
        """Take over the Runner's loading. A loop that is run by hand has had no before_run."""
        if not isinstance(runner, Runner):
            raise ConfigError(f"MMEngineHook needs a Runner, not {type(runner).__name__}.")
        _stock.check_only_one(self, runner, CheckpointHook, "default_hooks.checkpoint")
        relay_to(runner.logger.log)
        if self._first not in runner.hooks:
            self._has_weights = False
            _private.take_over_loading(runner)
            runner.hooks.insert(0, self._first)  # Before others of the same priority, too.
            runner.hooks.append(_Last(self))

    def load_for_training(self, runner: Runner) -> None:
        """Open the run, and resume or warm-start it unless the script has done so itself."""
        if self.training:
            return
        training = self.training_of(runner)
        try:
            if not (_private.script_has_loaded(runner) or runner.iter):
                training.start()
        except BaseException:
            self.training = None
            training.close()
            raise
        self._has_weights = True

    def load_for_evaluation(self, runner: Runner) -> None:
        """Load the weights that the config names, unless the model has its weights already."""
        if self._has_weights or self.training or _private.script_has_loaded(runner):
            return
        if self._asks_for_weights(runner):
            source = _private.load_from(runner) or self._newest_checkpoint(runner)
            _sources.load(runner, source, self.options, "eval")
            self._has_weights = True

    def _asks_for_weights(self, runner: Runner) -> bool:
        return bool(
            _private.load_from(runner) or _private.resumes(runner) or self.options.init_from
        )

    def _newest_checkpoint(self, runner: Runner) -> Source:
        folder, layout = _files.place(self, runner.work_dir)
        run = finding.directory_at(folder, (), layout, self.options.storage_options)
        pointed = _files.pointed_to(runner.work_dir, run, self.options.storage_options)
        if source := pointed or finding.verified(finding.newest_sound, run):
            return source
        raise NotFoundError(
            f"{folder} has no checkpoint to evaluate. Give one as load_from. To evaluate the model "
            "as it was built, set resume=False and leave out init_from."
        )

    def before_train(self, runner: Runner) -> None:
        self._take_over(runner)
        self.load_for_training(runner)

    def before_val(self, runner: Runner) -> None:
        self._take_over(runner)
        self.load_for_evaluation(runner)

    before_test = before_val

    def after_train_epoch(self, runner: Runner) -> None:
        if self.by_epoch:
            regular = self.every_n_epochs(runner, self.interval, self.save_begin)
            self._step(runner, runner.epoch + 1, regular, self.is_last_train_epoch(runner))

    def after_train_iter(self, runner: Runner, *args: Any, **kwargs: Any) -> None:
        self.training_of(runner).after_iteration()
        if not self.by_epoch:
            regular = self.every_n_train_iters(runner, self.interval, self.save_begin)
            self._step(runner, runner.iter + 1, regular, self.is_last_train_iter(runner))

    def _step(self, runner: Runner, step: int, regular: bool, last: bool) -> None:
        training = self.training_of(runner)
        if regular or (last and self.save_last) or training.is_due():
            training.save(step)

    def training_of(self, runner: Runner) -> Training:
        # The Hook may have been registered in the middle of the run.
        self.training = self.training or Training(self, runner)
        return self.training

    def after_val_epoch(self, runner: Runner, metrics: Mapping[str, Any] | None = None) -> None:
        if self.training:
            self.training.validated(runner.epoch if self.by_epoch else runner.iter, metrics or {})

    def after_train(self, runner: Runner) -> None:
        if training := self.training:
            self.training, self._has_weights = None, True
            training.finish()

    def after_run(self, runner: Runner) -> None:
        relay_to(None)
        is_loaded = self._has_weights or _private.script_has_loaded(runner)
        if self._asks_for_weights(runner) and not is_loaded:
            raise ConfigError(
                "No weights were loaded, so these results mean nothing. Have the custom loop call "
                "the hook point before_train, before_val or before_test."
            )


class _First(Hook):  # type: ignore[misc]
    """A second hook that runs first, since loading has to precede all other hooks.

    Loading waits until a loop starts, since only then is it known which: ``before_run`` is the
    same for training and for testing, and comes before ``init_weights``.
    """

    priority = "HIGHEST"

    def __init__(self, owner: MMEngineHook) -> None:
        self._owner = owner

    def before_train(self, runner: Runner) -> None:
        self._owner.load_for_training(runner)

    def before_train_epoch(self, runner: Runner) -> None:
        data = self._owner.training_of(runner).data
        if _progress.counts_epochs(runner) and not data.position:
            data.generators.put_back()  # Before the other hooks draw, as in an unbroken run.

    def before_train_iter(self, runner: Runner, *args: Any, **kwargs: Any) -> None:
        data = self._owner.training_of(runner).data
        data.hand_back()
        data.generators.put_back()  # For a custom loop that reads its data elsewhere.

    def after_train_epoch(self, runner: Runner) -> None:
        self._owner.training_of(runner).data.end_epoch()

    def before_val(self, runner: Runner) -> None:
        if training := self._owner.training:
            training.before_validation.remember()
        self._owner.load_for_evaluation(runner)

    def before_test(self, runner: Runner) -> None:
        self._owner.load_for_evaluation(runner)

    before_val_epoch = before_test_epoch = before_test  # Some custom loops call only these.


class _Last(Hook):  # type: ignore[misc]
    """A third hook that runs last.

    The other hooks have to be ready for a repeated validation, and must not meet the stand-in for
    the loader.
    """

    priority = "LOWEST"

    def __init__(self, owner: MMEngineHook) -> None:
        self._owner = owner

    def before_train(self, runner: Runner) -> None:
        self._owner.training_of(runner).repeat_lost_validation()

    def before_train_epoch(self, runner: Runner) -> None:
        self._owner.training_of(runner).data.before_reading()


HOOKS.register_module(module=MMEngineHook, force=True)
