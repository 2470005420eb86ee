"""The hook: the Runner's events, turned into calls of the core."""

from __future__ import annotations

import difflib
import inspect
import os
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from mmengine.hooks import CheckpointHook, Hook
from mmengine.registry import HOOKS
from mmengine.runner import Runner

import ckptreg
from ckptreg.integrations.mmengine import _backends, _files, _log, _private, _progress
from ckptreg.integrations.mmengine._pointer import Pointer
from ckptreg.integrations.mmengine._sources import Source, Sources
from ckptreg.integrations.mmengine._training import Training

_SKIPPABLE = ("model", "optimizer", "param_schedulers", "message_hub", "ema", "ema_steps")


class MMEngineHook(CheckpointHook):  # type: ignore[misc]
    """Replaces ``CheckpointHook``, and takes all of its arguments with their usual meaning.

    Args:
        plugins: Names, ``dict(type=name, ...)`` mappings or instances.
        init_from: Weights for the first start. Later starts resume the newest sound checkpoint.
        init_key: The entry that holds the weights for a warm start, if the file has several.
        skip: What a resume leaves alone, such as ``"optimizer"`` or ``"param_schedulers"``.
        strict: False to load what fits, and report the rest instead of raising.
        background: Go on training once the state is copied, and write on a thread.
        preemption: On SIGTERM or SIGUSR1, or the signals listed, save after this step and exit.
        every_minutes: Also save at the first step that ends this long after the last save.
        storage_options: For fsspec, where ``out_dir`` or a source is a URL.
    """

    out_dir: Any
    sources: Sources

    def __init__(
        self,
        *args: Any,
        plugins: Sequence[Any] = (),
        init_from: str | os.PathLike[str] | None = None,
        init_key: str | None = None,
        skip: str | Iterable[str] = (),
        strict: bool = True,
        background: bool = False,
        preemption: bool | Iterable[int] = False,
        every_minutes: float | None = None,
        storage_options: Mapping[str, Any] | None = None,
        **stock: Any,
    ) -> None:
        try:
            super().__init__(*args, **stock)
        except (AssertionError, KeyError, TypeError, ValueError) as error:
            raise ckptreg.ConfigError(f"MMEngineHook: {error}") from error
        self.init_from, self.init_key, self.strict = init_from, init_key, strict
        self.background, self.preemption, self.every_minutes = background, preemption, every_minutes
        self._check_arguments(skip, storage_options)
        self.skip = [skip] if isinstance(skip, str) else list(skip)
        backend_args = self.backend_args or self.file_client_args
        self._storage, options = _backends.storage(self.out_dir, backend_args, storage_options)
        self.sources = Sources(plugins, options)
        self._rehearse()
        self.sources.serve_scheme()
        self._first = _First(self)
        self._training: Training | None = None
        self._has_weights = self._hands_off = False
        self._before_validation = _progress.Generators()

    def _check_arguments(self, skip: object, storage_options: object) -> None:
        constructors = (MMEngineHook.__init__, CheckpointHook.__init__)
        known = [name for init in constructors for name in inspect.signature(init).parameters]
        for name in self.args:
            hints = [
                f" Did you mean {near!r}?" for near in difflib.get_close_matches(name, known, 1)
            ]
            raise ckptreg.ConfigError(f"MMEngineHook has no argument {name!r}.{''.join(hints)}")
        for name in ("interval", "max_keep_ckpts", "save_begin"):
            if type(value := getattr(self, name)) is not int:
                raise ckptreg.ConfigError(f"{name} must be a whole number, not {value!r}.")
        for name, value, kind, wanted in (
            ("init_from", self.init_from, str | os.PathLike | None, "a path or a URL"),
            ("init_key", self.init_key, str | None, "an entry's name"),
            ("skip", skip, Iterable, "a list of names"),
            ("strict", self.strict, bool, "True or False"),
            ("background", self.background, bool, "True or False"),
            ("storage_options", storage_options, Mapping | None, "a dict"),
        ):
            if not isinstance(value, kind):  # The value itself may be a secret.
                raise ckptreg.ConfigError(f"{name} must be {wanted}, not {type(value).__name__}.")

    def _rehearse(self) -> None:
        """Have the core check its arguments now, and not once the data has loaded."""
        layout = _files.layout(self.filename_tmpl, by_epoch=self.by_epoch)
        # The names of single optimizers and schedulers are not known until they are built.
        skip = [name for name in self.skip if str(name).partition(".")[0] not in _SKIPPABLE]
        state = {name: ckptreg.GlobalRNG() for name in _SKIPPABLE}
        with (
            tempfile.TemporaryDirectory() as empty,
            self.open(empty, layout, state, distributed=False) as checkpointer,
        ):
            checkpointer.resume(skip=skip)

    def place(self, runner: Runner) -> tuple[str, ckptreg.Layout]:
        """The run's directory and layout. ``last_checkpoint`` is always in ``work_dir``."""
        folder = _files.directory(self._storage, runner.work_dir)
        pointer = os.path.abspath(os.path.join(runner.work_dir, _files.POINTER))
        pointer = _files.POINTER if folder == runner.work_dir else pointer
        return folder, _files.layout(self.filename_tmpl, by_epoch=self.by_epoch, pointer=pointer)

    def open(
        self,
        folder: str,
        layout: ckptreg.Layout,
        state: Mapping[str, Any],
        translator: ckptreg.Translator | None = None,
        plugins: Sequence[Any] = (),
        *,
        distributed: bool = True,
    ) -> ckptreg.Checkpointer:
        listed = self.sources.plugins
        if not isinstance(listed, list | tuple):
            raise ckptreg.ConfigError(f"plugins must be a list, as in plugins=[{listed!r}].")
        newest = (
            [{"type": "keep_last", "n": self.max_keep_ckpts}] if self.max_keep_ckpts > 0 else []
        )
        return ckptreg.Checkpointer(
            folder,
            state,
            plugins=[*listed, *newest, *plugins],
            layout=layout,
            background=self.background,
            preemption=self.preemption,
            every_minutes=self.every_minutes,
            storage_options=self.sources.storage_options,
            distributed=distributed,
            translator=translator,
        )

    def before_run(self, runner: Runner) -> None:
        if not isinstance(runner, Runner):
            raise ckptreg.ConfigError(f"MMEngineHook needs a Runner, not {type(runner).__name__}.")
        if any(isinstance(hook, CheckpointHook) and hook is not self for hook in runner.hooks):
            raise ckptreg.ConfigError(
                "The Runner has a second checkpoint hook, which would write the same files. "
                "Give MMEngineHook as default_hooks.checkpoint, not in custom_hooks."
            )
        _log.forward_to(runner.logger)
        self.sources.serve_scheme(runner.model)
        if crashed := self._training:
            self._training = None
            crashed.checkpointer.close()
        if self._first not in runner.hooks:
            self._hands_off = self._has_weights = _private.take_over_loading(runner)
            runner.register_hook(self._first)
            runner.hooks.remove(self._first)
            runner.hooks.insert(0, self._first)  # Before others of the same priority, too.

    def load_for_training(self, runner: Runner) -> None:
        self._training = training = Training(self, runner)
        self.out_dir = str(training.checkpointer.directory)
        _log.logger.info("Checkpoints will be saved to %s.", self.out_dir)
        try:
            if not (self._hands_off or runner.iter):
                training.start()
        except BaseException:
            training.checkpointer.close()
            raise
        self._has_weights = True

    def load_for_evaluation(self, runner: Runner) -> None:
        if self._training:
            # Training must not notice validation, which comes after the save and is not repeated.
            self._before_validation.hold()
        if self._has_weights:
            return
        load = partial(self.sources.load, runner, purpose="eval", key=None, strict=self.strict)
        if source := _private.load_from(runner):
            load(source)
            self._has_weights = True
        elif _private.resumes(runner) or self.init_from:
            self._has_weights = self._load_newest(runner, load)

    def _load_newest(self, runner: Runner, load: Callable[[Source], None]) -> bool:
        (folder, layout), options = self.place(runner), self.sources.storage_options
        pointer = Pointer(runner.work_dir)
        with self.open(folder, layout, {"rng_": ckptreg.GlobalRNG()}) as checkpointer:
            stock = pointer.before_leftovers(checkpointer.history)
        if source := stock or ckptreg.find_latest(folder, layout=layout, storage_options=options):
            load(source)
        elif not pointer.follow(layout, load):
            _log.warn(
                f"{folder} has no checkpoint and load_from is not set, so the model is evaluated "
                "as it was built."
            )
            return False
        return True

    def before_train(self, runner: Runner) -> None:
        if self._training and self._training.owes_validation:
            _progress.validate_again(runner)

    def begin_epoch(self, runner: Runner) -> None:
        if self._training:
            self._training.generators.put_back_for_first_batch(runner)

    def begin_iteration(self) -> None:
        if self._training:
            self._training.generators.put_back()  # For a loop that skips no batches.

    def after_train_epoch(self, runner: Runner) -> None:
        if self.by_epoch:
            regular = self.every_n_epochs(runner, self.interval, self.save_begin)
            self._step(runner.epoch + 1, regular, self.is_last_train_epoch(runner))

    def after_train_iter(self, runner: Runner, *args: Any, **kwargs: Any) -> None:
        if not self.by_epoch:
            regular = self.every_n_train_iters(runner, self.interval, self.save_begin)
            self._step(runner.iter + 1, regular, self.is_last_train_iter(runner))

    def _step(self, step: int, regular: bool, last: bool) -> None:
        if self._training and (
            regular or (last and self.save_last) or self._training.checkpointer.due()
        ):
            self._training.save(step)

    def after_val_epoch(self, runner: Runner, metrics: Mapping[str, Any] | None = None) -> None:
        if self._training:
            self._before_validation.put_back()
            self._training.validated(runner.epoch if self.by_epoch else runner.iter, metrics or {})

    def after_train(self, runner: Runner) -> None:
        if training := self._training:
            self._training = None
            training.finish()

    def after_run(self, runner: Runner) -> None:
        _log.forward_to(None)
        if _private.load_from(runner) and not self._has_weights:
            raise ckptreg.ConfigError(
                "load_from was never loaded, so these results mean nothing. Have the custom loop "
                "call the hook point before_train, before_val or before_test."
            )


class _First(Hook):  # type: ignore[misc]
    """Saving has to follow all other hooks, and loading to precede them, so it takes two.

    Loading waits until a loop starts, since only then is it known which: ``before_run`` is the
    same for training and for testing, and comes before ``init_weights``.
    """

    priority = "HIGHEST"

    def __init__(self, owner: MMEngineHook) -> None:
        self._owner = owner

    def before_train(self, runner: Runner) -> None:
        self._owner.load_for_training(runner)

    def before_val(self, runner: Runner) -> None:
        self._owner.load_for_evaluation(runner)

    before_test = before_val

    def before_train_epoch(self, runner: Runner) -> None:
        self._owner.begin_epoch(runner)

    def before_train_iter(self, runner: Runner, *args: Any, **kwargs: Any) -> None:
        self._owner.begin_iteration()


HOOKS.register_module(module=MMEngineHook, force=True)
