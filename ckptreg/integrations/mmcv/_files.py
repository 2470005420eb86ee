"""What the stock hook calls its files, and what it puts in them."""

from __future__ import annotations

import time
from collections.abc import Mapping
from typing import Any

import mmcv
from mmcv.parallel import is_module_wrapper
from mmcv.runner import BaseRunner

from ckptreg import ConfigError, Layout, ResumePlan, hookimpl
from ckptreg.integrations import _stock


def layout(filename_tmpl: str | None, *, by_epoch: bool, create_symlink: bool) -> Layout:
    template = filename_tmpl or ("epoch_{}.pth" if by_epoch else "iter_{}.pth")
    return Layout(
        _stock.numbered_name(template),
        first_step=1,
        latest="latest.pth" if create_symlink else None,
        keys={"model": "state_dict"},
        # A stock `iter_4.pth` says 3 in its meta, so by iteration the name is what counts.
        step_key=("meta", "epoch") if by_epoch else None,
    )


def model(runner: BaseRunner) -> Any:
    return runner.model.module if is_module_wrapper(runner.model) else runner.model


def optimizers(runner: BaseRunner) -> dict[str, Any]:
    if isinstance(runner.optimizer, dict):
        return _stock.named_optimizers(runner.optimizer.items())
    return {"optimizer": runner.optimizer}


def meta(runner: BaseRunner, given: Mapping[str, Any], iterations: int) -> dict[str, Any]:
    entry = {**given, **(runner.meta or {}), "epoch": runner.epoch + 1, "iter": iterations}
    entry.update(mmcv_version=mmcv.__version__, time=time.asctime())
    if (classes := getattr(model(runner), "CLASSES", None)) is not None:
        entry["CLASSES"] = classes
    return entry


class NestedOptimizers:
    """The core checks each of several optimizers by itself; mmcv stores them as one entry."""

    def outgoing(self, entries: dict[str, Any]) -> None:
        _stock.nest_optimizers(entries)

    def incoming(self, entries: dict[str, Any]) -> None:
        _stock.unnest_optimizers(entries)


class StockProgress:
    """Refuses a file that does not say how far its run had got, while nothing has changed yet."""

    def __init__(self, *, by_epoch: bool) -> None:
        self._by_epoch = by_epoch

    @hookimpl
    def on_resume(self, payload: Mapping[str, Any], plan: ResumePlan) -> None:
        stored = payload.get("meta")
        if not isinstance(stored, Mapping) or not {"epoch", "iter"} <= stored.keys():
            raise ConfigError(
                "The file has no epoch and iter in its meta, so a runner cannot resume it. To take "
                "its weights and start anew, use init_from."
            )
        if plan.step is None and not self._by_epoch:  # A stock file under another name.
            plan.next_step = stored["iter"] + 2
