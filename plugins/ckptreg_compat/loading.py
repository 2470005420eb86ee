"""A load as the scripts make it: on every rank, each alone, from any directory.

So nothing here waits for another rank, takes a lock or changes a run's directory.
"""

from __future__ import annotations

import logging
import os
import shlex
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import nn

from ckptreg import ConfigError, History, LoadReport, MismatchError
from ckptreg._errors import listing
from ckptreg._run.finding import directory_at
from ckptreg._secrets import scrub
from ckptreg._session.loading import load_module
from ckptreg._session.opened import open_weights
from ckptreg._session.ranks import world_size
from ckptreg._session.stateful import resume_file
from ckptreg._state.requirements import Requirements
from ckptreg_compat.configs import option
from ckptreg_compat.messages import messages_to
from ckptreg_compat.resuming import best_scores
from ckptreg_compat.searching import FilePath, log_search

_SMALL_ENTRIES = ("epoch", "config", "metrics", "max_accuracy", "max_miou", "scaler", "amp")
_CHECK_CONFIG = "Check that the config builds the model that this file was trained with."


@contextmanager
def opened(
    source: FilePath,
    model: nn.Module,
    policy: Any,
    logger: logging.Logger,
    *,
    weights_option: str | None,
) -> Iterator[Loader]:
    """A file to load, while the core's messages go to the script's log.

    ``weights_option`` is how the script takes weights to start from, or None in an evaluation.
    """
    way_out = _CHECK_CONFIG
    if weights_option:
        way_out += (
            " To start a new run from its weights, give the result of `ckptreg convert "
            f"{shlex.quote(scrub(source))} weights.pth --weights-only` as {weights_option}, with a "
            "new output directory. Add -p 'drop:patterns=[\"NAME\"]' to leave out tensors."
        )
    with messages_to(logger, way_out, MismatchError):
        if not source:
            raise ConfigError("No checkpoint is named, so the weights are random. Give --resume.")
        log_search(os.path.dirname(source), logger)
        yield Loader(source, model, policy, logger)


class Loader:
    """Loads a file into a model. ``entries`` has its epoch, config, scores and loss scales."""

    def __init__(
        self, source: FilePath, model: nn.Module, policy: Any, logger: logging.Logger
    ) -> None:
        self._source, self._model, self._policy, self._logger = source, model, policy, logger
        with open_weights(source, None) as file:
            self.entries = {name: file[name] for name in _SMALL_ENTRIES if name in file}
        epoch = self.entries.get("epoch")
        self.next_epoch = int(policy.layout.first_step if epoch is None else epoch + 1)
        self._name, data = file.name, file.data if isinstance(file.data, Mapping) else {}
        self._names = {name for name, value in data.items() if value is not None}
        self._group_sizes = _sizes(option(data, "optimizer.param_groups"))
        key = policy.layout.keys.get("model", "model")
        key = key if isinstance(data.get(key), Mapping) else None
        self._load = partial(load_module, model, source, key=key)
        if file.header and file.header.mark:
            logger.warning(f"{file.name} is marked: {file.header.mark}. It is loaded as you ask.")

    def can_resume(self, optimizer: Any, lr_scheduler: Any) -> bool:
        """Whether there is training state to restore. If the file lacks it, that is logged."""
        if optimizer is None:
            return False
        needed = {"optimizer", "epoch"} | (set() if lr_scheduler is None else {"lr_scheduler"})
        if absent := sorted(needed - self._names):
            self._logger.warning(
                f"The file has no {' or '.join(absent)}, so only its weights are loaded."
            )
        return not absent

    def load_as_asked(self, state: dict[str, Any], *, evaluating: bool, amp_level: str) -> bool:
        """Evaluate, resume, or failing that take the weights. Gives whether it was a resume.

        ``amp_level`` is where the config has apex's level.
        """
        if evaluating:
            self.evaluate()
        elif not self.can_resume(state["optimizer"], state["lr_scheduler"]):
            self.warm_start([])  # A policy's changes are only for weights that are given as such.
        else:
            if option(self.entries.get("config"), amp_level) == "O0":
                state["amp"] = None  # apex was off, so its stored state means nothing.
            self.resume(state, self.fit())
            return True
        return False

    def has_groups_of(self, optimizer: Any) -> bool:
        """Whether the stored optimizer has as many parameters in each group. torch asks no more."""
        return self._group_sizes == _sizes(getattr(optimizer, "param_groups", None))

    def evaluate(self) -> None:
        """Fill the model for an evaluation, which must not run on any random weights."""
        lenient = Requirements("eval", strict=False)
        log_report(self._load([self._policy], lenient, accept=require_filled), self._logger)

    def warm_start(
        self, plugins: Iterable[Any], accept: Callable[[LoadReport], None] | None = None
    ) -> LoadReport:
        """Fill the model for a new run. ``accept`` gets the report, and may raise to refuse it."""
        report = self._load(plugins, Requirements("init"), accept=accept)
        log_report(report, self._logger)
        return report

    def fit(self) -> LoadReport:
        """How a resume would fill the model. Nothing is changed, and other shapes are refused."""
        lenient = Requirements("resume", strict=False)
        return self._load([self._policy], lenient, accept=_require_same_shapes, dry_run=True)

    def resume(self, state: Mapping[str, Any], fit: LoadReport, *, rng: bool = True) -> None:
        """Restore the model and the rest of the state, all or nothing."""
        if "optimizer" not in self._names:
            raise MismatchError(f"{self._name} has no 'optimizer', so it cannot be resumed.")
        # The projects let missing and unexpected keys pass. The core does so only if it is not
        # strict, and would then also start an unfit optimizer afresh.
        strict = not (fit.missing or fit.unexpected)
        if not strict and not self.has_groups_of(state["optimizer"]):
            raise MismatchError(f"The optimizer trains other parameters than that in {fit}")
        state = {"model": self._model, **state}
        scalers = [name for name in ("scaler", "amp") if state.get(name) is not None]
        skip = [name for name in scalers if not self.entries.get(name)]
        for name in skip:
            self._logger.warning(f"The file has no {name} state, so the loss scale starts afresh.")
        # The file has rank 0's generators only. In every rank, they would make all draw alike.
        skip += [] if rng and world_size() == 1 else ["rng"]
        resume_file(self._source, state, plugins=[self._policy], skip=skip, strict=strict)
        log_report(fit, self._logger)
        self._logger.info(f"Resumed: training goes on at epoch {self.next_epoch}")

    def best_scores(self) -> dict[str, float]:
        """The file's best scores or, where they lag, those of the best file beside it."""
        folder, name = os.path.split(os.path.expanduser(self._source))
        match, history = self._policy.layout.match(name), History()
        if match and os.path.isdir(folder or "."):
            history = directory_at(folder or ".", [self._policy]).history
        # A best that came between two saves is newer than the latest file, and stays in its run.
        up_to = None if match and match.role == "latest" else self.next_epoch - 1
        return best_scores(self._policy.tracks, self.entries, history, up_to)


def log_report(report: LoadReport, logger: logging.Logger) -> None:
    whole = report.coverage == 1 and not report.unexpected
    (logger.info if whole else logger.warning)(f"Loaded {report}")


def require_filled(report: LoadReport) -> None:
    """Refuse a load after which an evaluation would score random weights."""
    _require_same_shapes(report)
    if unfilled := report.missing_parameters:
        raise MismatchError(
            f"The evaluation would run on random values of {listing(unfilled)}, since they are not "
            f"in {report}"
        )


def _require_same_shapes(report: LoadReport) -> None:
    if report.mismatched:
        raise MismatchError(f"{listing(report.mismatched)} in the model do not fit {report}")


def require_same_keys(report: LoadReport) -> None:
    """What SoftGroup's ``strict=True`` asks for."""
    if report.missing or report.unexpected:
        raise MismatchError(f"strict=True, but the model's keys are not those of {report}")


def _sizes(groups: Any) -> list[int] | None:
    if not isinstance(groups, list):
        return None
    return [len(option(group, "params") or ()) for group in groups]
