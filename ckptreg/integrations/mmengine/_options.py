"""The arguments that the Hook adds to the stock hook's."""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import dataclass

from mmengine.hooks import CheckpointHook
from mmengine.runner import Runner

from ckptreg import ConfigError, Layout
from ckptreg._errors import suggestion
from ckptreg._policy.registry import Plugins
from ckptreg._session.preemption import Cadence
from ckptreg.integrations import _stock
from ckptreg.integrations.mmengine import _files
from ckptreg.integrations.mmengine._sources import Source, Sources

_SKIPPABLE = ("model", "optimizer", "param_schedulers", "message_hub", "ema", "rng")


@dataclass(frozen=True)
class Options:
    """``out_dir`` is the stock argument in the form that the core takes."""

    sources: Sources
    out_dir: Source | None
    init_from: Source | None
    init_key: str | None
    skip: list[str]
    strict: bool
    background: bool
    check_finite: bool
    preemption: bool | Iterable[int]
    every_minutes: float | None

    def check(self) -> None:
        """Raise now for what the core would refuse only once the data has loaded."""
        names = [*_SKIPPABLE, *Plugins(self.sources.plugins).by_name]
        Cadence(self.preemption, self.every_minutes).close()
        for name in map(str, self.skip):
            # Single optimizers and schedulers, as in "optimizer.head", are not built yet.
            if name.partition(".")[0] not in names:
                raise ConfigError(f"A resume has no {name!r} to skip. {suggestion(name, names)}")

    def place(self, hook: CheckpointHook, runner: Runner) -> tuple[str, Layout]:
        """The run's directory and layout. ``last_checkpoint`` is always in ``work_dir``."""
        folder = _stock.directory(self.out_dir, runner.work_dir)
        pointer = os.path.abspath(os.path.join(runner.work_dir, _files.POINTER))
        pointer = _files.POINTER if folder == runner.work_dir else pointer
        return folder, _files.layout(hook.filename_tmpl, by_epoch=hook.by_epoch, pointer=pointer)
