"""A drop-in for ``utils/tools.py`` of X-CLIP and of ViFi-CLIP."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ckptreg import LoadReport, MismatchError
from ckptreg._errors import listing
from ckptreg_compat.configs import option, training_state
from ckptreg_compat.loading import Loader, opened, require_filled
from ckptreg_compat.meter import AverageMeter
from ckptreg_compat.ranks import is_first_rank, reduce_tensor
from ckptreg_compat.saving import ScriptEntries, report_best, report_save, writer
from ckptreg_compat.searching import FilePath, find_newest
from ckptreg_xclip._policy import XCLIP, ViFiCLIP

__all__ = [
    "AverageMeter",
    "auto_resume_helper",
    "epoch_saving",
    "generate_text",
    "load_checkpoint",
    "reduce_tensor",
]

_AMP_LEVEL = "TRAIN.OPT_LEVEL"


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
    """Write ``ckpt_epoch_{epoch}.pth`` and, if ``is_best``, a copy as ``best.pth``.

    Args:
        config: The script's config.
        epoch: The epoch that has just been trained.
        model: The model, which may be wrapped.
        max_accuracy: The best accuracy so far.
        optimizer: Its optimizer.
        lr_scheduler: Its scheduler.
        logger: The script's logger.
        working_dir: The run's directory.
        is_best: Whether ``max_accuracy`` is this epoch's own score.

    Raises:
        StorageError: The file cannot be written. Earlier checkpoints are intact.
    """
    if not is_first_rank():
        return
    # ViFi-CLIP passes its wrapper, and so expects `module.` in its files. X-CLIP does neither.
    wrapped = isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel)
    policy = ViFiCLIP() if wrapped else XCLIP()
    state = {"model": model, **training_state(config, _AMP_LEVEL, optimizer, lr_scheduler)}
    plugins = [policy, ScriptEntries({"max_accuracy": max_accuracy})]
    with writer(working_dir, state, plugins, logger) as run:
        # Only for a best epoch is the running maximum the epoch's own score.
        saved = run.save(epoch, {"accuracy": max_accuracy} if is_best else None, {"config": config})
        if report_save(saved, logger) and is_best:
            report_best(policy.tracks[0], run.history, epoch, logger)


def load_checkpoint(
    config: Any, model: nn.Module, optimizer: Any, lr_scheduler: Any, logger: logging.Logger
) -> tuple[int, float]:
    """Resume ``config.MODEL.RESUME``, and give the next epoch and the best accuracy.

    Both projects also start new runs this way, as ViFi-CLIP's prompting stage does. Only the
    weights load, and this gives ``(0, 0.0)``, if there is no optimizer here or in the file, if the
    model has gained or lost trained parameters, or if another run's optimizer does not fit.

    Args:
        config: The script's config.
        model: The model, which may be wrapped.
        optimizer: Its optimizer, or None to take only the weights.
        lr_scheduler: Its scheduler.
        logger: The script's logger.

    Returns:
        The epoch to go on with, and the best accuracy so far.

    Raises:
        MismatchError: The weights do not fit; or they leave a parameter unfilled in a test; or the
            file is this run's own, and its optimizer does not fit.
    """
    source, testing = config.MODEL.RESUME, option(config, "TEST.ONLY_TEST")
    policy, is_own = XCLIP(), bool(source) and _is_in(source, option(config, "OUTPUT"))
    weights_option = None if testing else "--resume"
    state = training_state(config, _AMP_LEVEL, optimizer, lr_scheduler)
    with opened(source, model, policy, logger, weights_option=weights_option) as file:
        if file.can_resume(optimizer, lr_scheduler):
            fit, best = file.fit(), file.best_scores()["max_accuracy"]
            if testing:
                require_filled(fit)
            try:
                if not (why := _sign_of_new_run(file, fit, optimizer, is_own=is_own)):
                    # A new run of the same model may start this way too, with its own seed.
                    file.resume(state, fit, rng=is_own)
                    return file.next_epoch, best
            except MismatchError as error:
                if is_own and not testing:
                    raise MismatchError(
                        f"{error}\nIf this is a new run, give it a new --output, or give "
                        "load_checkpoint None for the optimizer."
                    ) from error
                why = str(error)
            logger.warning(f"Only the weights are loaded, and training starts at epoch 0. {why}")
        if testing:
            file.evaluate()
        else:
            file.warm_start([policy])
    return 0, 0.0


def _sign_of_new_run(file: Loader, fit: LoadReport, optimizer: Any, *, is_own: bool) -> str | None:
    """Why the file's optimizer and schedule are not for this run, if that shows beforehand."""
    other_groups = not file.has_groups_of(optimizer)
    if fit.missing_parameters and (other_groups or fit.unexpected or not is_own):
        return f"The model has gained {listing(fit.missing_parameters, 3)}."
    if other_groups and (fit.unexpected or not is_own):
        return "The file's optimizer trained other parameters."
    return None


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
    return find_newest(output_dir, XCLIP())


def generate_text(
    data: Any, *, tokenize: Callable[[list[str]], torch.Tensor] | None = None
) -> torch.Tensor:
    """The tokens of the names in ``data.classes``, a list of (id, name): 77 for each class.

    Args:
        data: A data set with ``classes``.
        tokenize: Turns names into tokens. By default it is that of the project's ``clip`` package.

    Returns:
        A row of tokens for each class.

    Raises:
        ImportError: There is neither a ``tokenize`` nor a ``clip`` package.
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


def _is_in(source: FilePath, directory: FilePath | None) -> bool:
    folder = os.path.realpath(os.path.dirname(source))
    return directory is not None and folder == os.path.realpath(directory)
