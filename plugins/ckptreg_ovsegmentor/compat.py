"""A drop-in for OVSegmentor's ``utils/checkpoint.py``, and for two helpers of its ``utils``."""

from __future__ import annotations

import logging
import os
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import nn

import ckptreg
from ckptreg import ConfigError, CorruptCheckpointError
from ckptreg._errors import warn
from ckptreg._state import divergence
from ckptreg._state.wrappers import Unwrapped
from ckptreg_compat.configs import assign, option, training_state
from ckptreg_compat.gradients import get_grad_norm
from ckptreg_compat.loading import opened
from ckptreg_compat.messages import messages_to
from ckptreg_compat.ranks import is_first_rank, reduce_tensor
from ckptreg_compat.saving import ScriptEntries, report_best, report_save, writer
from ckptreg_compat.searching import FilePath, backlog_of, find_newest
from ckptreg_ovsegmentor._policy import OVSegmentor

__all__ = [
    "auto_resume_helper",
    "get_grad_norm",
    "load_checkpoint",
    "load_checkpoint_stage1",
    "reduce_tensor",
    "save_checkpoint",
]

_AMP_LEVEL = "train.amp_opt_level"
_STAGE_1 = "checkpoint.stage1_checkpoint"
_SCORES = ("max_miou", "max_accuracy")
_RESERVED = ("model", "optimizer", "lr_scheduler", "amp", "metrics", "epoch", "config", "ckptreg")


def save_checkpoint(
    config: Any,
    epoch: int,
    model: nn.Module,
    metrics: Mapping[str, Any],
    optimizer: Any,
    lr_scheduler: Any,
    suffix: str = "",
) -> None:
    """Write ``checkpoint.pth`` in ``config.output``, and every tenth epoch a numbered file.

    A suffix that starts with ``best``, such as ``best_miou``, writes a file of that name instead.
    Any other goes in the numbered file's name.

    Args:
        config: The script's config.
        epoch: The epoch that has just been trained.
        model: The model, which may be wrapped.
        metrics: The best scores so far, such as ``max_miou``.
        optimizer: Its optimizer.
        lr_scheduler: Its scheduler.
        suffix: Which file to write.

    Raises:
        ConfigError: A metric has the name of one of the file's entries.
        StorageError: The file cannot be written. Earlier checkpoints are intact.
    """
    if taken := [name for name in metrics if name in _RESERVED]:
        raise ConfigError(f"A metric cannot be called {taken[0]!r}: the checkpoint uses that name.")
    if not is_first_rank():
        return
    label, layout, logger = suffix.removeprefix("_"), OVSegmentor.layout, _logger(config)
    state = {"model": model, **training_state(config, _AMP_LEVEL, optimizer, lr_scheduler)}
    entries = {"metrics": dict(metrics), "config": config, **metrics}
    if label.startswith("best") and label != "best_miou":
        # The run has one best name. This is a file beside it, which nothing ranks or deletes.
        path = os.path.join(config.output, f"{label}.pth")
        with messages_to(logger):
            _save_beside(path, state, {**entries, "epoch": epoch}, logger)
        return
    if label and label != "best_miou":
        layout = replace(layout, numbered=f"ckpt_epoch_{{step}}_{label}.pth")
    policy = _policy(metrics)
    with writer(config.output, state, [policy, ScriptEntries(entries)], logger, layout) as run:
        if label == "best_miou":
            _save_best(run, epoch, model, metrics, logger)
            report_best(policy.tracks[0], run.history, epoch, logger)
        else:
            report_save(run.save(epoch), logger)


def load_checkpoint(
    config: Any, model: nn.Module, optimizer: Any, lr_scheduler: Any
) -> defaultdict[str, Any]:
    """Resume ``config.checkpoint.resume``, set ``train.start_epoch``, and give the best scores.

    With ``evaluate.eval_only``, or from a file with no training state, only weights load and the
    scores are empty. An absent score reads as 0.0.

    Args:
        config: The script's config.
        model: The model, which may be wrapped.
        optimizer: Its optimizer.
        lr_scheduler: Its scheduler.

    Returns:
        The best scores so far, by name.

    Raises:
        MismatchError: The file does not fit or, with ``eval_only``, leaves a parameter unfilled.
    """
    source, evaluating = config.checkpoint.resume, config.evaluate.eval_only
    policy, weights_option = _policy(_SCORES), None if evaluating else "--resume"
    with opened(source, model, policy, _logger(config), weights_option=weights_option) as file:
        state = training_state(config, _AMP_LEVEL, optimizer, lr_scheduler)
        if not file.load_as_asked(state, evaluating=evaluating, amp_level=_AMP_LEVEL):
            return defaultdict(float)
        metrics: defaultdict[str, Any] = defaultdict(float, file.entries.get("metrics") or {})
        bests = file.best_scores().items()
        metrics.update({name: best for name, best in bests if best > metrics.get(name, 0.0)})
    assign(config.train, "start_epoch", file.next_epoch)
    return metrics


def load_checkpoint_stage1(config: Any, model: nn.Module) -> None:
    """Warm-start from ``config.checkpoint.stage1_checkpoint``, momentum encoder included.

    Args:
        config: The script's config.
        model: The model, which may be wrapped.

    Raises:
        MismatchError: The file does not fit the model, which is unchanged.
    """
    policy, source = OVSegmentor(), config.checkpoint.stage1_checkpoint
    with opened(source, model, policy, _logger(config), weights_option=_STAGE_1) as file:
        file.warm_start([policy])


def auto_resume_helper(output_dir: FilePath) -> str | None:
    """``checkpoint.pth`` or, if that is absent, damaged or behind, the newest sound file.

    Args:
        output_dir: The run's directory.

    Returns:
        The path to resume, or None if the run has no checkpoint.

    Raises:
        CorruptCheckpointError: Every checkpoint is damaged.
        DivergedError: Every checkpoint is marked, or the run keeps diverging.
    """
    newest = find_newest(output_dir, OVSegmentor())
    latest = os.path.join(output_dir, "checkpoint.pth")
    if newest in (None, latest) or not os.path.isfile(latest):
        return newest
    try:
        epoch = ckptreg.read(latest).get("epoch")
    except CorruptCheckpointError as error:
        backlog_of(output_dir).log(logging.WARNING, f"{error} Using {newest} instead.")
        return newest
    match = OVSegmentor.layout.match(os.path.basename(str(newest)))
    behind = epoch is None or (match and match.step is not None and match.step > epoch)
    return newest if behind else latest


def _policy(metrics: Collection[str]) -> OVSegmentor:
    """The policy, following the running maximum of the accuracy: the script gives no more."""
    policy = OVSegmentor()
    miou, accuracy = policy.tracks
    running = [replace(accuracy, metric="max_accuracy")] if "max_accuracy" in metrics else []
    policy.tracks = [miou, *running]
    return policy


def _save_beside(
    path: str, state: Mapping[str, Any], entries: Mapping[str, Any], logger: logging.Logger
) -> None:
    """Write a best file that is no part of the run, unless that would put NaN in its place."""
    model = state["model"]
    divergence.remember_start(model)
    weights = {"model": Unwrapped(model).state_dict()}
    if reason := divergence.diverged(divergence.watched({"model": model}, weights)):
        warn(f"{path} is not written, since the model has {reason}.")
        return
    stored = {name: value.state_dict() for name, value in state.items() if value is not None}
    ckptreg.write({**stored, **entries}, path)
    logger.info(f"Saved {path}")


def _save_best(
    run: ckptreg.Checkpointer,
    epoch: int,
    model: nn.Module,
    metrics: Mapping[str, Any],
    logger: logging.Logger,
) -> None:
    if "max_miou" not in metrics:
        raise ConfigError(f"best_miou.pth goes by metrics['max_miou'], not by {list(metrics)}.")
    # A script that never measures the accuracy leaves it at 0, which is no score.
    scores = {"miou": metrics["max_miou"], "max_accuracy": metrics.get("max_accuracy") or None}
    saved = run.history.at(epoch)
    if saved and _holds(ckptreg.read(saved.path), model, metrics):
        run.record_metrics(epoch, scores)
        return
    if saved and os.path.basename(saved.path) != run.layout.best:
        logger.warning(f"Epoch {epoch} has changed since its save, so {saved.path} is replaced.")
    run.save(epoch, scores, only_if_best=True)


def _holds(data: Mapping[str, Any], model: nn.Module, metrics: Mapping[str, Any]) -> bool:
    """Whether a file is this state but for its scores, so that the best can be a copy of it."""
    stored, live = (
        [value.cpu() for value in weights.values() if torch.is_tensor(value)]
        for weights in (data["model"], model.state_dict())
    )
    others = (name for name in metrics if name not in _SCORES)
    return (
        len(stored) == len(live)
        and all(map(torch.equal, stored, live))
        and all(
            isinstance(data.get(n), int | float | str) and data[n] == metrics[n] for n in others
        )
    )


def _logger(config: Any) -> logging.Logger:
    """The script's own logger, which it names after the model."""
    return logging.getLogger(option(config, "model_name") or __name__)
