"""The helpers that SoftGroup keeps beside its checkpoint functions."""

from __future__ import annotations

import copy
import functools
import math
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch

from ckptreg_compat.ranks import over_ranks

T = TypeVar("T")


def cosine_lr_after_step(
    optimizer: torch.optim.Optimizer,
    base_lr: float,
    epoch: float,
    step_epoch: float,
    total_epochs: float,
    clip: float = 1e-6,
) -> None:
    """Hold ``base_lr`` until ``step_epoch``, then fall by a half cosine to ``clip`` and stay there.

    Epochs count from 0. Groups keep the proportions that their rates had at the first call: each
    gets an ``lr_scale``, which is saved with the optimizer.

    Args:
        optimizer: The optimizer whose rates are set.
        base_lr: The rate at the start.
        epoch: The epoch that is about to be trained.
        step_epoch: The epoch at which the rate begins to fall.
        total_epochs: The epoch at which it reaches ``clip``.
        clip: The lowest rate.
    """
    if epoch < step_epoch:
        rate = base_lr
    elif epoch >= total_epochs:
        rate = clip
    else:
        progress = (epoch - step_epoch) / (total_epochs - step_epoch)
        rate = clip + (base_lr - clip) * (1 + math.cos(math.pi * progress)) / 2
    groups = optimizer.param_groups
    rates = [float(group["lr"]) for group in groups if "lr_scale" not in group]
    unit = base_lr if base_lr in rates or len(rates) < len(groups) else max(rates)
    for group in groups:
        group["lr"] = rate * group.setdefault("lr_scale", float(group["lr"]) / unit if unit else 1)


def weights_to_cpu(state_dict: Mapping[str, Any]) -> OrderedDict[str, Any]:
    """A copy on the CPU that further training does not change, with the modules' versions.

    Args:
        state_dict: A module's state dict, on any device.

    Returns:
        The copy.
    """
    copied = OrderedDict(
        (key, value.detach().to("cpu", copy=True) if torch.is_tensor(value) else value)
        for key, value in state_dict.items()
    )
    if versions := getattr(state_dict, "_metadata", None):
        vars(copied)["_metadata"] = copy.deepcopy(versions)
    return copied


def get_max_memory() -> int:
    """The peak of allocated CUDA memory in whole MiB, on the rank where it is highest."""
    peak = torch.cuda.max_memory_allocated() if torch.cuda.is_available() else 0
    return int(over_ranks(peak, maximum=True)[0]) // 2**20


def cuda_cast(func: Callable[..., T]) -> Callable[..., T]:
    """Decorate a function so that the tensors among its arguments arrive on the GPU, if any.

    Args:
        func: The function to decorate.

    Returns:
        The decorated function.
    """

    def moved(value: Any) -> Any:
        return value.cuda() if torch.is_tensor(value) and torch.cuda.is_available() else value

    @functools.wraps(func)
    def on_gpu(*args: Any, **kwargs: Any) -> T:
        return func(*map(moved, args), **{name: moved(value) for name, value in kwargs.items()})

    return on_gpu
