"""A load as the scripts make it: on every rank, each alone, from any directory.

So nothing here waits for another rank, takes a lock or changes a run's directory.
"""

from __future__ import annotations

import logging
import os
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn

import ckptreg
from ckptreg import Checkpointer, History, LoadReport, MismatchError, ResumePlan, Weights, hookimpl
from ckptreg_compat.bests import best_scores
from ckptreg_compat.configs import option
from ckptreg_compat.ranks import world_size
from ckptreg_compat.saving import FilePath


def find_newest(output_dir: FilePath, policy: Any) -> str | None:
    """Print a directory's checkpoints, and give the newest sound one under the caller's path."""
    names = os.listdir(output_dir) if os.path.isdir(output_dir) else []
    print(f"Checkpoints in {output_dir}: {sorted(filter(policy.layout.match, names))}")
    newest = ckptreg.find_latest(output_dir, plugins=[policy])
    return None if newest is None else os.path.join(output_dir, os.path.basename(newest))


class Loader:
    """One file, one model. ``entries`` is what the file holds beside weights and optimizer."""

    def __init__(
        self, source: FilePath, model: nn.Module, policy: Any, logger: logging.Logger
    ) -> None:
        self._source, self._model, self._policy, self._logger = source, model, policy, logger
        data = ckptreg.read(source)
        data = data if isinstance(data, Mapping) else {}
        key = policy.layout.keys.get("model", "model")
        self._key = key if isinstance(data.get(key), Mapping) else None
        self._held = {name for name, value in data.items() if value is not None}
        self.entries = {n: v for n, v in data.items() if n not in (key, "optimizer")}

    @property
    def next_epoch(self) -> int:
        epoch = self.entries.get("epoch")
        return int(self._policy.layout.first_step if epoch is None else epoch + 1)

    def can_resume(self, optimizer: Any, lr_scheduler: Any) -> bool:
        """Whether there is training state to restore. If the file lacks it, that is logged."""
        if optimizer is None:
            return False
        needed = {"optimizer", "epoch"} | (set() if lr_scheduler is None else {"lr_scheduler"})
        if absent := sorted(needed - self._held):
            self._logger.warning(
                f"The file has no {' or '.join(absent)}, so only its weights are loaded."
            )
        return not absent

    def saved_with_apex(self, level: str) -> bool:
        """False if the stored config says that apex was off, so that its state means nothing."""
        return bool(option(self.entries.get("config"), level) != "O0")

    def load_weights(self, purpose: ckptreg.Purpose, *, strict: bool = False) -> None:
        """Fill the model. Only with ``strict`` are missing and unexpected keys refused."""
        fit = self._rehearse(purpose, strict=strict)
        plugins = [self._policy, _NonStrict(fit)]
        ckptreg.load_weights(
            self._model, self._source, plugins=plugins, purpose=purpose, key=self._key
        )
        log_report(fit, self._logger)

    def resume(self, state: Mapping[str, Any], *, strict: bool = False, rng: bool = True) -> None:
        """Restore the model and the rest of the state, all or nothing."""
        fit = self._rehearse("resume", strict=strict)
        state = {"model": self._model, **state}
        scalers = [name for name in ("scaler", "amp") if state.get(name) is not None]
        skip = [name for name in scalers if not self.entries.get(name)]
        for name in skip:
            self._logger.warning(f"The file has no {name} state, so the loss scale starts afresh.")
        # The file has rank 0's generators only. In every rank, they would make all draw alike.
        skip += [] if rng and world_size() == 1 else ["rng"]
        plugins = [self._policy, _NonStrict(fit)]
        # In the run's own directory a resume would tidy up, and the ranks would race to do so.
        with (
            tempfile.TemporaryDirectory() as nowhere,
            Checkpointer(nowhere, state, plugins=plugins, distributed=False) as checkpointer,
        ):
            checkpointer.resume(self._source, skip=skip)
        log_report(fit, self._logger)
        self._logger.info(f"Resumed: training goes on at epoch {self.next_epoch}")

    def best_scores(self) -> dict[str, float]:
        """The file's best scores or, where they lag, those of the best file beside it."""
        folder, name = os.path.split(os.path.expanduser(self._source))
        match, history = self._policy.layout.match(name), History()
        if match and os.path.isdir(folder or "."):
            state, plugins = {"model": self._model}, [self._policy]
            with Checkpointer(folder or ".", state, plugins=plugins, distributed=False) as run:
                history = run.history
        # A best that came between two saves is newer than the latest file, and stays in its run.
        up_to = None if match and match.role == "latest" else self.next_epoch - 1
        return best_scores(self._policy.tracks, self.entries, history, up_to)

    def _rehearse(self, purpose: ckptreg.Purpose, *, strict: bool) -> LoadReport:
        fit = ckptreg.load_weights(
            self._model,
            self._source,
            plugins=[self._policy],
            purpose=purpose,
            key=self._key,
            strict=False,
            dry_run=True,
        )
        if strict and (fit.missing or fit.unexpected):
            raise MismatchError(f"strict=True, but the model's keys are not those of {fit}")
        return fit


def log_report(report: LoadReport, logger: logging.Logger) -> None:
    whole = report.coverage == 1 and not report.unexpected
    (logger.info if whole else logger.warning)(f"Loaded {report}")


@dataclass(frozen=True)
class _NonStrict:
    """Let a load go ahead where the projects' did.

    The core's ``strict=False`` would also pass over a shape that differs, and over an optimizer
    that does not fit. A resume must refuse both.
    """

    fit: LoadReport

    @hookimpl(trylast=True)
    def remap_keys(self, weights: Weights) -> None:
        for entry in self.fit.entries:
            if entry.action == "missing":
                weights.keep_target(entry.key, "not in the file")
            elif entry.action == "unexpected" and entry.key in weights:
                weights.drop(entry.key, "not in the model")

    @hookimpl
    def on_resume(self, plan: ResumePlan) -> None:
        if plan.step is None:  # Any answer from a plugin will do: the script gets `next_epoch`.
            plan.next_step += 1
