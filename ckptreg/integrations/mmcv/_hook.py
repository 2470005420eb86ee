"""The hook: the runner's events, turned into calls of the core."""

from __future__ import annotations

import logging
import logging.handlers
import os
import tempfile
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from mmcv.runner import HOOKS, BaseRunner, CheckpointHook, Hook, IterBasedRunner, allreduce_params
from mmcv.utils import Registry

import ckptreg
from ckptreg.integrations.mmcv import _files, _neighbours

_logger = logging.getLogger("ckptreg")
_BEFORE_LOGGERS = 89  # They are VERY_LOW, which is 90, and clear the scores that they log.


class MMCVHook(CheckpointHook):  # type: ignore[misc]
    """Replaces mmcv's ``CheckpointHook``, and takes all of its arguments.

    Args:
        plugins: Names, ``dict(type=name, ...)`` mappings or instances.
        resume: True for the run's newest sound checkpoint, if any; or a path, a URL or ``"best"``.
        init_from: Weights for a start at which nothing is resumed.
        skip: What a resume leaves alone, such as ``"optimizer"``.
        strict: False to load what fits, and report the rest instead of raising.
        background: Go on training once the state is copied, and write on a thread.
        storage_options: For fsspec, where ``out_dir`` or a source is a URL.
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
        storage_options: Mapping[str, Any] | None = None,
        filename_tmpl: str | None = None,
        create_symlink: bool = True,
        meta: Mapping[str, Any] | None = None,
        **stock: Any,
    ) -> None:
        super().__init__(*args, **stock)
        self._check(plugins)
        self._resume, self._init_from, self._skip, self._strict = resume, init_from, skip, strict
        self._background, self._storage_options, self._meta = background, storage_options, meta
        self._layout = _files.layout(
            filename_tmpl, by_epoch=self.by_epoch, create_symlink=create_symlink
        )
        self._plugins = [*plugins, _files.StockProgress(by_epoch=self.by_epoch)]
        if self.max_keep_ckpts > 0:
            self._plugins.append({"type": "keep_last", "n": self.max_keep_ckpts})
        with tempfile.TemporaryDirectory() as empty:  # A bad plugin fails now, and not in `run`.
            self._open(empty, {"generators": ckptreg.GlobalRNG()}).close()
        self._late = _Late(self)
        self._saved: int | None = None
        self._generators: dict[str, Any] | None = None

    def _check(self, plugins: object) -> None:
        for name in self.args:
            raise ckptreg.ConfigError(f"There is no argument {name!r}.")
        for name in ("interval", "max_keep_ckpts"):
            if type(value := getattr(self, name)) is not int:
                raise ckptreg.ConfigError(f"{name} must be a whole number, not {value!r}.")
        if not isinstance(plugins, list | tuple):
            raise ckptreg.ConfigError(f"plugins must be a list, as in plugins=[{plugins!r}].")
        if self.file_client_args and self.file_client_args.get("backend") != "disk":
            raise ckptreg.ConfigError(
                "file_client_args can only name the 'disk' backend. For other storage, give a URL "
                "that fsspec knows as out_dir, and storage_options."
            )

    def _open(self, folder: str, state: Mapping[str, Any]) -> ckptreg.Checkpointer:
        return ckptreg.Checkpointer(
            folder,
            state,
            plugins=self._plugins,
            layout=self._layout,
            background=self._background,
            storage_options=self._storage_options,
            translator=_files.NestedOptimizers(),
        )

    def before_run(self, runner: BaseRunner) -> None:
        if any(isinstance(hook, CheckpointHook) and hook is not self for hook in runner.hooks):
            raise ckptreg.ConfigError(
                "The runner has a second checkpoint hook, which would write the same files. "
                "Give MMCVHook as checkpoint_config, not in custom_hooks."
            )
        if self.by_epoch and isinstance(runner, IterBasedRunner):
            raise ckptreg.ConfigError("An IterBasedRunner has no epochs: set by_epoch=False.")
        if self._late not in runner.hooks:
            runner.register_hook(self._late, priority=_BEFORE_LOGGERS)

    def _start(self, runner: BaseRunner) -> None:
        _log_to(runner.logger)
        optimizers = _files.optimizers(runner) if self.save_optimizer else {}
        state = {"model": _files.model(runner), **optimizers}
        self.checkpointer = self._open(_files.directory(self.out_dir, runner.work_dir), state)
        _logger.info("Checkpoints will be saved to %s.", self.checkpointer.directory)
        later = runner.hooks[runner.hooks.index(self) :]
        if self.by_epoch and any(hook in later for hook in _neighbours.averagers(runner)):
            _warn(
                "The EMA hook runs after the checkpoint hook, so a resume would swap the averaged "
                "and the trained weights. Give it priority='HIGH'."
            )
        if not runner.iter:  # Else the script has resumed by itself.
            self._load(runner)

    def _load(self, runner: BaseRunner) -> None:
        if self._resume:
            source = None if self._resume is True else self._resume
            resumed = self.checkpointer.resume(
                source, init_from=self._init_from, skip=self._skip, strict=self._strict
            )
            if resumed.path is not None:
                return self._continue(runner, resumed)
        elif self._init_from:
            ckptreg.load_weights(
                _files.model(runner),
                self._init_from,
                plugins=self._plugins,
                strict=self._strict,
                storage_options=self._storage_options,
            )
        return _neighbours.after_warm_start(runner) if self._init_from else None

    def _continue(self, runner: BaseRunner, resumed: ckptreg.Resumed) -> None:
        stored, done = resumed.extra["meta"], resumed.next_step - 1
        if self.by_epoch:
            _neighbours.after_resume(runner, {**stored, "epoch": done}, stored["iter"])
        else:
            _neighbours.after_resume(runner, stored, done)
            if not isinstance(runner, IterBasedRunner):
                _warn(f"This runner cannot go back into epoch {runner.epoch}; it starts the next.")
        if not self.save_optimizer:
            _warn("The optimizer starts afresh, since save_optimizer is off.")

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
        step = self._finished(runner)
        meta = _files.meta(runner, self._meta or {}, runner.iter if self.by_epoch else step)
        saved = self.checkpointer.save(step, scores, {"meta": meta}, only_if_best=bool(scores))
        self._saved = step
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
            self.checkpointer.close()
        finally:
            _log_to(None)


class _Late(Hook):  # type: ignore[misc]
    """Loads once EMA hooks have added their buffers, and takes scores once they are there."""

    def __init__(self, owner: MMCVHook) -> None:
        self._owner = owner

    def before_run(self, runner: BaseRunner) -> None:
        self._owner._start(runner)

    def after_train_epoch(self, runner: BaseRunner) -> None:
        self._owner._take_scores(runner)

    after_train_iter = after_train_epoch


def _log_to(target: logging.Logger | None) -> None:
    """Replaces the last target, since a runner that crashes never says that it has ended."""
    _logger.handlers = [handler for handler in _logger.handlers if handler.name != __name__]
    if target is not None:
        relay = logging.handlers.MemoryHandler(1, target=target)  # type: ignore[arg-type]
        relay.name, relay.level = __name__, target.getEffectiveLevel()
        _logger.addHandler(relay)
        _logger.setLevel(_logger.level or logging.INFO)


def _warn(message: str) -> None:
    _logger.warning("%s", message)
    warnings.warn(message, ckptreg.CheckpointWarning, stacklevel=2)


# The child registry is what gives configs the name `ckptreg.MMCVHook`.
for _registry in (HOOKS, Registry("hook", parent=HOOKS, scope="ckptreg")):
    _registry.register_module(module=MMCVHook)
