"""A drop-in for Swin Transformer's ``utils.py``, of today or of its apex days."""

from __future__ import annotations

import logging
import os
from collections.abc import Sequence
from typing import Any

from torch import nn

from ckptreg import MismatchError
from ckptreg_compat.configs import assign, option, training_state
from ckptreg_compat.gradients import ampscaler_get_grad_norm, get_grad_norm
from ckptreg_compat.loading import opened, require_filled
from ckptreg_compat.ranks import is_first_rank, reduce_tensor
from ckptreg_compat.saving import ScriptEntries, report_save, writer
from ckptreg_compat.searching import FilePath, find_newest
from ckptreg_swin._class_map import read_class_map
from ckptreg_swin._policy import IMAGENET_22K_TO_1K, Swin
from ckptreg_swin._scaler import NativeScalerWithGradNormCount

__all__ = [
    "NativeScalerWithGradNormCount",
    "ampscaler_get_grad_norm",
    "auto_resume_helper",
    "get_grad_norm",
    "load_checkpoint",
    "load_pretrained",
    "reduce_tensor",
    "save_checkpoint",
]

_AMP_LEVEL = "AMP_OPT_LEVEL"
_PROJECT_MAP = os.path.join("data", "map22kto1k.txt")


def save_checkpoint(
    config: Any,
    epoch: int,
    model: nn.Module,
    max_accuracy: float,
    optimizer: Any,
    lr_scheduler: Any,
    loss_scaler: Any = None,
    logger: logging.Logger | None = None,
) -> None:
    """Write ``ckpt_epoch_{epoch}.pth`` in ``config.OUTPUT``.

    Args:
        config: The script's config.
        epoch: The epoch that has just been trained.
        model: The model, which may be wrapped.
        max_accuracy: The best accuracy so far.
        optimizer: Its optimizer.
        lr_scheduler: Its scheduler.
        loss_scaler: The loss scaler. Scripts of the apex days pass the logger here.
        logger: The script's logger.

    Raises:
        StorageError: The file cannot be written. Earlier checkpoints are intact.
    """
    if not is_first_rank():
        return
    state, logger = _state_and_logger(config, optimizer, lr_scheduler, loss_scaler, logger)
    plugins = [Swin(), ScriptEntries({"max_accuracy": max_accuracy})]
    with writer(config.OUTPUT, {"model": model, **state}, plugins, logger) as run:
        report_save(run.save(epoch, extra={"config": config}), logger)


def load_checkpoint(
    config: Any,
    model: nn.Module,
    optimizer: Any,
    lr_scheduler: Any,
    loss_scaler: Any = None,
    logger: logging.Logger | None = None,
) -> float:
    """Resume ``config.MODEL.RESUME``, set ``TRAIN.START_EPOCH``, and give the best accuracy.

    In ``EVAL_MODE``, or from a file with no training state, only weights load and this gives 0.0.

    Args:
        config: The script's config.
        model: The model, which may be wrapped.
        optimizer: Its optimizer.
        lr_scheduler: Its scheduler.
        loss_scaler: The loss scaler. Scripts of the apex days pass the logger here.
        logger: The script's logger.

    Returns:
        The best accuracy so far.

    Raises:
        MismatchError: The file does not fit or, in ``EVAL_MODE``, leaves a parameter unfilled.
    """
    state, logger = _state_and_logger(config, optimizer, lr_scheduler, loss_scaler, logger)
    source, weights_option = config.MODEL.RESUME, None if config.EVAL_MODE else "--pretrained"
    with opened(source, model, Swin(), logger, weights_option=weights_option) as file:
        if not file.load_as_asked(state, evaluating=config.EVAL_MODE, amp_level=_AMP_LEVEL):
            return 0.0
        assign(config.TRAIN, "START_EPOCH", file.next_epoch)
        return file.best_scores()["max_accuracy"]


def load_pretrained(
    config: Any,
    model: nn.Module,
    logger: logging.Logger,
    *,
    class_map: Sequence[int] | FilePath | None = None,
) -> None:
    """Warm-start from ``config.MODEL.PRETRAINED``, resizing position tables and the head.

    Args:
        config: The script's config.
        model: The model to fill.
        logger: The script's logger.
        class_map: The source's row for each of the model's classes, or a file that lists them.
            From ImageNet-22K to ImageNet-1K it defaults to ``data/map22kto1k.txt``.

    Raises:
        MismatchError: The file does not fit or, in ``EVAL_MODE``, leaves a parameter unfilled.
    """
    policy = _SwinInItsRepository(class_map)
    policy.evaluating = option(config, "EVAL_MODE")
    source, weights_option = config.MODEL.PRETRAINED, None if policy.evaluating else "--pretrained"
    with opened(source, model, policy, logger, weights_option=weights_option) as file:
        file.warm_start([policy], require_filled if policy.evaluating else None)


def auto_resume_helper(output_dir: FilePath) -> str | None:
    """The sound checkpoint with the highest epoch, or None.

    Args:
        output_dir: The run's directory.

    Returns:
        The path to resume, or None if the run has no checkpoint.

    Raises:
        CorruptCheckpointError: Every checkpoint is damaged.
        DivergedError: Every checkpoint is marked, or the run keeps diverging.
    """
    return find_newest(output_dir, Swin())


class _SwinInItsRepository(Swin):
    """Finds the project's class map, and refuses to zero a head that is about to be scored."""

    evaluating = False

    def _rows(self, theirs: int, ours: int) -> list[int] | None:
        if self.class_map is None and (theirs, ours) == IMAGENET_22K_TO_1K:
            if not os.path.exists(_PROJECT_MAP):
                raise MismatchError(
                    "Going from ImageNet-22K's head to ImageNet-1K's takes the rows of the 1,000 "
                    f"classes from {_PROJECT_MAP}, which is not there. Run from Swin's directory."
                )
            self.class_map = read_class_map(_PROJECT_MAP)
        rows = super()._rows(theirs, ours)
        if rows is None and self.evaluating:
            raise MismatchError(
                f"The file's head has {theirs} classes and the model's has {ours}, so the "
                "evaluation would score an untrained head."
            )
        return rows


def _state_and_logger(
    config: Any, optimizer: Any, lr_scheduler: Any, scaler: Any, logger: Any
) -> tuple[dict[str, Any], logging.Logger]:
    """Scripts of the apex days have no scaler, so they pass the logger in its place."""
    state = training_state(config, _AMP_LEVEL, optimizer, lr_scheduler)
    if hasattr(scaler, "state_dict"):
        return {**state, "amp": None, "scaler": scaler}, logger or logging.getLogger(__name__)
    return state, logger or scaler or logging.getLogger(__name__)
