"""A runner's objects as named state, and that state in the shape of mmcv's files."""

from __future__ import annotations

import time
from collections.abc import Mapping
from typing import Any

import mmcv
from mmcv.parallel import is_module_wrapper
from mmcv.runner import BaseRunner, CheckpointHook

from ckptreg import Checkpoint, ConfigError, ResumePlan, hookimpl
from ckptreg.integrations import _epochs, _stock


class RunnerState:
    """The state, its ``Translator``, and a plugin that checks a file and announces a save."""

    outgoing = staticmethod(_stock.to_stock)
    incoming = staticmethod(_stock.from_stock)

    def __init__(self, runner: BaseRunner, hook: CheckpointHook) -> None:
        self._runner, self._hook = runner, hook
        self.model = runner.model.module if is_module_wrapper(runner.model) else runner.model
        optimizers = _stock.named_optimizers(runner.optimizer) if hook.save_optimizer else {}
        self.data = _epochs.EpochData()
        self.objects = {"model": self.model, _epochs.ENTRY: self.data, **optimizers}

    def meta(self, iterations: int) -> dict[str, Any]:
        runner = self._runner
        entry = {**(runner.meta or {}), "epoch": runner.epoch + 1, "iter": iterations}
        entry.update(mmcv_version=mmcv.__version__, time=time.asctime())
        if (classes := getattr(self.model, "CLASSES", None)) is not None:
            entry["CLASSES"] = classes
        return entry

    @hookimpl
    def after_save(self, checkpoint: Checkpoint) -> None:
        if self._runner.meta is not None:
            self._runner.meta.setdefault("hook_msgs", {})["last_ckpt"] = str(checkpoint.path)

    @hookimpl
    def on_resume(self, payload: Mapping[str, Any], plan: ResumePlan) -> None:
        stored = payload.get("meta")
        if not isinstance(stored, Mapping) or not {"epoch", "iter"} <= stored.keys():
            raise ConfigError(
                "The file has no epoch and iter in its meta, so a runner cannot resume it. To take "
                "its weights and start anew, use init_from."
            )
        if plan.step is None and not self._hook.by_epoch:  # A stock file under another name.
            plan.next_step = stored["iter"] + 2
