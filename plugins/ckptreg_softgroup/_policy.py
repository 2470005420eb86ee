"""SoftGroup's files, its retention, and its forgiving warm start."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ckptreg import Checkpoint, Layout, Purpose, ResumePlan, Weights, hookimpl
from ckptreg_compat.resuming import skip_absent_scalers

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class SoftGroup:
    """Keep the powers of two and the multiples of ``save_freq``; warm-start from what fits."""

    save_freq: int = 16

    layout = Layout(
        "epoch_{step}.pth", first_step=1, best=None, keys={"model": "net"}, step_key="epoch"
    )

    def __post_init__(self) -> None:
        if type(self.save_freq) is not int or self.save_freq < 1:
            raise ValueError(f"save_freq must be a whole number above 0, not {self.save_freq!r}.")

    @hookimpl
    def should_keep(self, checkpoint: Checkpoint) -> bool:
        return is_power2(checkpoint.step) or is_multiple(checkpoint.step, self.save_freq)

    @hookimpl
    def on_resume(self, payload: Mapping[str, Any], plan: ResumePlan) -> None:
        skip_absent_scalers(payload, plan, "SoftGroup's own files have none")

    @hookimpl(trylast=True)  # After `spconv1`, or any plugin that can make a tensor fit.
    def remap_keys(self, weights: Weights, target: Mapping[str, Tensor], purpose: Purpose) -> None:
        if purpose == "init":
            for key in weights:
                theirs, ours = weights.shape(key), getattr(target.get(key), "shape", None)
                if theirs is not None and ours is not None and theirs != tuple(ours):
                    weights.drop(key, f"{theirs} does not fit {tuple(ours)}")


def is_power2(num: int) -> bool:
    """Whether a number is 1, 2, 4, 8 and so on."""
    return num > 0 and num & (num - 1) == 0


def is_multiple(num: int, multiple: int) -> bool:
    """Whether a number other than 0 is divisible by ``multiple``."""
    return num != 0 and multiple != 0 and num % multiple == 0
