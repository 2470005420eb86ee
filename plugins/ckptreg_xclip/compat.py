"""A drop-in for ``utils/tools.py`` of X-CLIP and of ViFi-CLIP."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ckptreg import MismatchError
from ckptreg_compat.configs import apex_amp, option
from ckptreg_compat.loading import Loader, find_newest
from ckptreg_compat.meter import AverageMeter
from ckptreg_compat.ranks import is_first_rank, reduce_tensor
from ckptreg_compat.saving import FilePath, ScriptEntries, report_best, writer
from ckptreg_xclip._policy import XCLIP, ViFiCLIP

__all__ = [
    "AverageMeter",
    "auto_resume_helper",
    "epoch_saving",
    "generate_text",
    "load_checkpoint",
    "reduce_tensor",
]


def epoch_saving(
    config: Any,
    epoch: int,
    model: nn.Module,
    max_accuracy: float,
    optimizer: Any,
    lr_scheduler: Any,
    logger: logging.Logger,
    working_dir: FilePath,
    is_best: bool,
) -> None:
    """Write ``ckpt_epoch_{epoch}.pth`` and, if ``is_best``, a copy as ``best.pth``."""
    if not is_first_rank():
        return
    # ViFi-CLIP passes its wrapper, and so expects `module.` in its files. X-CLIP does neither.
    wrapped = isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel)
    policy = ViFiCLIP() if wrapped else XCLIP()
    state = {"model": model, **_training_state(config, optimizer, lr_scheduler)}
    with writer(working_dir, state, [policy, ScriptEntries({"max_accuracy": max_accuracy})]) as run:
        # Only for a best epoch is the running maximum the epoch's own score.
        run.save(epoch, {"accuracy": max_accuracy} if is_best else None, {"config": config})
        logger.info(f"Saved {run.history[-1].path}")
        if is_best:
            report_best(policy.tracks[0], run.history, epoch, logger)


def load_checkpoint(
    config: Any, model: nn.Module, optimizer: Any, lr_scheduler: Any, logger: logging.Logger
) -> tuple[int, float]:
    """Resume ``config.MODEL.RESUME``, and give the next epoch and the best accuracy.

    With no optimizer, here or in the file, only the weights load and this gives ``(0, 0.0)``.
    """
    source = config.MODEL.RESUME
    file = Loader(source, model, XCLIP(), logger)
    if file.can_resume(optimizer, lr_scheduler):
        best = file.best_scores()["max_accuracy"]
        try:
            state = _training_state(config, optimizer, lr_scheduler)
            # ViFi-CLIP starts new runs this way too, and those must follow their own seed.
            file.resume(state, rng=_is_in(source, option(config, "OUTPUT")))
        except MismatchError as error:
            if not option(config, "TEST.ONLY_TEST"):
                raise MismatchError(
                    f"{error}\nIf the weights fit and this is a new run, give load_checkpoint "
                    "None for the optimizer."
                ) from error
            logger.warning(f"A test needs only the weights, so this is passed over: {error}")
        else:
            return file.next_epoch, best
    file.load_weights("eval")
    return 0, 0.0


def auto_resume_helper(output_dir: FilePath) -> str | None:
    """The sound checkpoint with the highest epoch, or None."""
    return find_newest(output_dir, XCLIP())


def generate_text(
    data: Any, *, tokenize: Callable[[list[str]], torch.Tensor] | None = None
) -> torch.Tensor:
    """The tokens of the names in ``data.classes``, a list of (id, name): 77 for each class.

    ``tokenize`` defaults to that of the ``clip`` package, which both projects bring along.
    """
    if tokenize is None:
        try:
            import clip
        except ImportError as error:
            raise ImportError(
                f"generate_text needs CLIP's tokenizer: {error}. Run from the project's directory, "
                "which has the clip package, or pass one, as in tokenize=open_clip.tokenize."
            ) from error
        tokenize = clip.tokenize
    return tokenize([str(name) for _, name in data.classes])


def _training_state(config: Any, optimizer: Any, lr_scheduler: Any) -> dict[str, Any]:
    amp = apex_amp(config, "TRAIN.OPT_LEVEL")
    return {"optimizer": optimizer, "lr_scheduler": lr_scheduler, "amp": amp}


def _is_in(source: FilePath, directory: FilePath | None) -> bool:
    folder = os.path.realpath(os.path.dirname(source))
    return directory is not None and folder == os.path.realpath(directory)
