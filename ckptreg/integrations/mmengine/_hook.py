"""The hook: the Runner's events, turned into calls of the core."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from mmengine.hooks import CheckpointHook, Hook
from mmengine.registry import HOOKS
from mmengine.runner import Runner

from ckptreg import ConfigError, NotFoundError, find_latest
from ckptreg._errors import logger
from ckptreg._policy.policy import Policy
from ckptreg._run.directory import Directory
from ckptreg._storage.sources import store_at
from ckptreg.integrations import _stock
from ckptreg.integrations._relay import relay_to
from ckptreg.integrations.mmengine import _backends, _files, _init_cfg, _private
from ckptreg.integrations.mmengine._options import Options
from ckptreg.integrations.mmengine._pointer import Pointer
from ckptreg.integrations.mmengine._sources import Source, Sources
from ckptreg.integrations.mmengine._training import Training


class MMEngineHook(CheckpointHook):  # type: ignore[misc]
    """Replaces ``CheckpointHook``, and takes all of its arguments with their usual meaning.

    Args:
        plugins: Names, instances, or ``dict(type=..., ...)`` with a name or a class as the type.
        init_from: Weights for the first start. Later starts resume the newest sound checkpoint.
        init_key: The entry that holds the weights for a warm start, if the file has several.
        skip: What a resume leaves alone, such as ``"optimizer"`` or ``"param_schedulers"``.
        strict: False to load what fits, and report the rest instead of raising.
        background: Go on training once the state is copied, and write on a thread.
        check_finite: False to take a checkpoint as sound although the model is NaN or infinite.
        preemption: On SIGTERM or SIGUSR1, or the signals listed, save after this step and exit.
        every_minutes: Also save at the first step that ends this long after the last save.
        storage_options: For fsspec, where ``out_dir`` or a source is a URL.

    Raises:
        ConfigError: An argument or a plugin is wrong.
    """

    out_dir: Any

    def __init__(
        self,
        *args: Any,
        plugins: Sequence[Any] = (),
        init_from: Source | None = None,
        init_key: str | None = None,
        skip: str | Iterable[str] = (),
        strict: bool = True,
        background: bool = False,
        check_finite: bool = True,
        preemption: bool | Iterable[int] = False,
        every_minutes: float | None = None,
        storage_options: Mapping[str, Any] | None = None,
        **stock: Any,
    ) -> None:
        try:
            super().__init__(*args, **stock)
        except (AssertionError, KeyError, TypeError, ValueError) as error:
            raise ConfigError(f"MMEngineHook: {error}") from error
        plain: dict[str, Any] = {
            "init_from": init_from,
            "init_key": init_key,
            "strict": strict,
            "background": background,
            "check_finite": check_finite,
        }
        _stock.check_arguments(
            self, plugins=plugins, skip=skip, storage_options=storage_options, **plain
        )
        _files.layout(self.filename_tmpl, by_epoch=self.by_epoch)
        backend_args = self.backend_args or self.file_client_args
        out_dir, storage_options = _backends.storage(self.out_dir, backend_args, storage_options)
        self.sources = Sources.of(plugins, storage_options)
        self._options = Options(
            self.sources,
            out_dir,
            skip=[skip] if isinstance(skip, str) else list(skip),
            preemption=preemption,
            every_minutes=every_minutes,
            **plain,
        )
        self._options.check()
        _init_cfg.serve_with(self.sources)
        self._first = _First(self)
        self.training: Training | None = None
        self._has_weights = False

    def before_run(self, runner: Runner) -> None:
        if crashed := self.training:
            self.training = None
            crashed.close()
        self._join(runner)

    def _join(self, runner: Runner) -> None:
        """Take over the Runner's loading. A loop that is run by hand has had no before_run."""
        if not isinstance(runner, Runner):
            raise ConfigError(f"MMEngineHook needs a Runner, not {type(runner).__name__}.")
        if any(isinstance(hook, CheckpointHook) and hook is not self for hook in runner.hooks):
            raise ConfigError(
                "The Runner has a second checkpoint hook, which would write the same files. "
                "Give MMEngineHook as default_hooks.checkpoint, not in custom_hooks."
            )
        relay_to(runner.logger)
        if self._first not in runner.hooks:
            self._has_weights = False
            _private.take_over_loading(runner)
            runner.hooks.insert(0, self._first)  # Before others of the same priority, too.

    def load_for_training(self, runner: Runner) -> None:
        """Open the run, and resume or warm-start it unless the script has done so itself."""
        if self.training:
            return
        training = self._open(runner)
        try:
            if not (_private.script_has_loaded(runner) or runner.iter):
                training.start()
        except BaseException:
            self.training = None
            training.close()
            raise
        self._has_weights = True

    def _open(self, runner: Runner) -> Training:
        self.training = training = Training(self, self._options, runner)
        self.out_dir = str(training.checkpointer.directory)
        logger.info("Checkpoints will be saved to %s.", self.out_dir)
        return training

    def load_for_evaluation(self, runner: Runner) -> None:
        """Load the weights that the config names, unless the model has its weights already."""
        if self._has_weights or self.training or _private.script_has_loaded(runner):
            return
        load = partial(self.sources.load, runner, purpose="eval", strict=self._options.strict)
        if source := _private.load_from(runner):
            load(source)
        elif _private.resumes(runner) or self._options.init_from:
            folder, layout = self._options.place(self, runner)
            options, pointer = self.sources.storage_options, Pointer(runner.work_dir)
            history = Directory(store_at(folder, options), Policy.of(layout=layout)).history
            source = pointer.before_leftovers(history)
            if source := source or find_latest(folder, layout=layout, storage_options=options):
                load(source)
            elif not pointer.follow(layout, load):
                raise NotFoundError(
                    f"{folder} has no checkpoint to evaluate. Give one as load_from. To evaluate "
                    "the model as it was built, set resume=False and leave out init_from."
                )
        else:
            return
        self._has_weights = True

    def before_train(self, runner: Runner) -> None:
        self._join(runner)
        self.load_for_training(runner)

    def before_val(self, runner: Runner) -> None:
        self._join(runner)
        self.load_for_evaluation(runner)

    before_test = before_val

    def after_train_epoch(self, runner: Runner) -> None:
        if self.by_epoch:
            regular = self.every_n_epochs(runner, self.interval, self.save_begin)
            self._step(runner, runner.epoch + 1, regular, self.is_last_train_epoch(runner))

    def after_train_iter(self, runner: Runner, *args: Any, **kwargs: Any) -> None:
        if not self.by_epoch:
            regular = self.every_n_train_iters(runner, self.interval, self.save_begin)
            self._step(runner, runner.iter + 1, regular, self.is_last_train_iter(runner))

    def _step(self, runner: Runner, step: int, regular: bool, last: bool) -> None:
        training = self.training or self._open(runner)  # It may have been registered mid-run.
        if regular or (last and self.save_last) or training.checkpointer.due():
            training.save(step)

    def after_val_epoch(self, runner: Runner, metrics: Mapping[str, Any] | None = None) -> None:
        if self.training:
            self.training.validated(runner.epoch if self.by_epoch else runner.iter, metrics or {})

    def after_train(self, runner: Runner) -> None:
        if training := self.training:
            self.training, self._has_weights = None, True
            training.finish()

    def after_run(self, runner: Runner) -> None:
        relay_to(None)
        asked = _private.load_from(runner) or _private.resumes(runner) or self._options.init_from
        if asked and not (self._has_weights or _private.script_has_loaded(runner)):
            raise ConfigError(
                "No weights were loaded, so these results mean nothing. Have the custom loop call "
                "the hook point before_train, before_val or before_test."
            )


class _First(Hook):  # type: ignore[misc]
    """Loading has to precede all other hooks and saving has to follow them, so it takes two.

    Loading waits until a loop starts, since only then is it known which: ``before_run`` is the
    same for training and for testing, and comes before ``init_weights``.
    """

    priority = "HIGHEST"

    def __init__(self, owner: MMEngineHook) -> None:
        self._owner = owner

    def before_train(self, runner: Runner) -> None:
        self._owner.load_for_training(runner)

    def before_train_epoch(self, runner: Runner) -> None:
        if training := self._owner.training:
            training.repeat_lost_validation()
            training.generators.put_back_for_first_batch(runner)

    def before_train_iter(self, runner: Runner, *args: Any, **kwargs: Any) -> None:
        if training := self._owner.training:
            training.generators.first_batch_has_come()

    def after_train(self, runner: Runner) -> None:
        if training := self._owner.training:
            training.repeat_lost_validation()  # The run may have had no step left to train.

    def before_val(self, runner: Runner) -> None:
        if training := self._owner.training:
            training.before_validation.hold()
        self._owner.load_for_evaluation(runner)

    def before_test(self, runner: Runner) -> None:
        self._owner.load_for_evaluation(runner)

    before_val_epoch = before_test_epoch = before_test  # Some custom loops call only these.


HOOKS.register_module(module=MMEngineHook, force=True)
