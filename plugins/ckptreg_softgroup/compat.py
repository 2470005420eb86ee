"""A drop-in for SoftGroup's ``softgroup/util/utils.py``, early or recent."""

from __future__ import annotations

import logging
from dataclasses import dataclass
from typing import Any

from torch import nn

from ckptreg import Checkpoint, hookimpl
from ckptreg_compat.loading import opened, require_same_keys
from ckptreg_compat.meter import AverageMeter
from ckptreg_compat.ranks import is_first_rank
from ckptreg_compat.saving import writer
from ckptreg_compat.searching import FilePath
from ckptreg_softgroup._guard import guard
from ckptreg_softgroup._policy import SoftGroup, is_multiple, is_power2
from ckptreg_softgroup._training import (
    cosine_lr_after_step,
    cuda_cast,
    get_max_memory,
    weights_to_cpu,
)

__all__ = [
    "AverageMeter",
    "checkpoint_save",
    "cosine_lr_after_step",
    "cuda_cast",
    "get_max_memory",
    "is_multiple",
    "is_power2",
    "load_checkpoint",
    "weights_to_cpu",
]

_LOGGER = "softgroup"  # The name that the project's `get_root_logger` uses.


def checkpoint_save(
    epoch: int, model: nn.Module, optimizer: Any, work_dir: FilePath, save_freq: int = 16
) -> None:
    """Write ``epoch_{epoch}.pth``, and point ``latest.pth`` at it.

    The epoch before is then deleted, unless it is a power of two or a multiple of ``save_freq``.

    Args:
        epoch: The epoch that has just been trained, counted from 1.
        model: The model, which may be wrapped.
        optimizer: Its optimizer.
        work_dir: The run's directory.
        save_freq: Epochs that are multiples of this are kept.

    Raises:
        ValueError: ``save_freq`` is not a whole number above 0.
        StorageError: The file cannot be written. Earlier checkpoints are intact.
    """
    plugins = [SoftGroup(save_freq), AllButPrevious(epoch)]  # A bad option stops every rank.
    if is_first_rank():
        state = {"model": model, "optimizer": optimizer}
        with writer(work_dir, state, plugins, logging.getLogger(_LOGGER)) as run:
            run.save(epoch)


def load_checkpoint(
    checkpoint: FilePath,
    logger: logging.Logger,
    model: nn.Module,
    optimizer: Any = None,
    strict: bool = False,
) -> int:
    """Load a file, and give the epoch after its own, or 1 if it has none.

    With an optimizer this is a resume, in which every shape must fit. Without one, tensors of
    another shape are skipped; if that leaves a parameter unfilled, the model refuses to be
    evaluated before it has been trained. ``strict`` refuses missing and unexpected keys.

    Args:
        checkpoint: The file's path.
        logger: The script's logger.
        model: The model, which may be wrapped.
        optimizer: Its optimizer, for a resume.
        strict: True to require the same keys in the file and the model.

    Returns:
        The epoch to go on with.

    Raises:
        MismatchError: The file does not fit the model or the optimizer, which are unchanged.
    """
    policy, option = SoftGroup(), "the config's pretrain"
    with opened(checkpoint, model, policy, logger, weights_option=option) as file:
        if optimizer is None:
            guard(model, file.warm_start([policy], require_same_keys if strict else None))
        else:
            fit = file.fit()
            if strict:
                require_same_keys(fit)
            file.resume({"optimizer": optimizer}, fit)
    return file.next_epoch


@dataclass(frozen=True)
class AllButPrevious:
    """Leave only the epoch before this one to the policy, as SoftGroup does."""

    epoch: int

    @hookimpl
    def should_keep(self, checkpoint: Checkpoint) -> bool:
        return bool(checkpoint.step != self.epoch - 1)
