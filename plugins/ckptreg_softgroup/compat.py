"""A drop-in for SoftGroup's ``softgroup/util/utils.py``, early or recent."""

from __future__ import annotations

import logging
from dataclasses import dataclass
from typing import Any

from torch import nn

from ckptreg import Checkpoint, hookimpl
from ckptreg_compat.loading import Loader
from ckptreg_compat.meter import AverageMeter
from ckptreg_compat.ranks import is_first_rank
from ckptreg_compat.saving import FilePath, writer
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


def checkpoint_save(
    epoch: int, model: nn.Module, optimizer: Any, work_dir: FilePath, save_freq: int = 16
) -> None:
    """Write ``epoch_{epoch}.pth``, and point ``latest.pth`` at it.

    The epoch before is then deleted, unless it is a power of two or a multiple of ``save_freq``.
    """
    plugins = [SoftGroup(save_freq), AllButPrevious(epoch)]  # A bad option stops every rank.
    if is_first_rank():
        with writer(work_dir, {"model": model, "optimizer": optimizer}, plugins) as run:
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
    another shape are skipped. ``strict`` refuses missing and unexpected keys.
    """
    file = Loader(checkpoint, model, SoftGroup(), logger)
    if optimizer is None:
        file.load_weights("init", strict=strict)
    else:
        file.resume({"optimizer": optimizer}, strict=strict)
    return file.next_epoch


@dataclass(frozen=True)
class AllButPrevious:
    """Leave only the epoch before this one to the policy, as SoftGroup does."""

    epoch: int

    @hookimpl
    def should_keep(self, checkpoint: Checkpoint) -> bool:
        return bool(checkpoint.step != self.epoch - 1)
