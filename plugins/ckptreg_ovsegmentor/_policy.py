"""OVSegmentor's files and best scores, and its step from stage 1 to stage 2."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from ckptreg import Checkpoint, Layout, Purpose, ResumePlan, Track, Weights, hookimpl
from ckptreg_compat.resuming import best_scores, skip_absent_scalers

if TYPE_CHECKING:
    from torch import Tensor


class OVSegmentor:
    """Keep the newest, the best and every tenth epoch; start a momentum encoder as its twin.

    Args:
        metric: The metric that chooses ``best_miou.pth``.
        every: Epochs that are a positive multiple of this keep their numbered files.

    Raises:
        ValueError: ``every`` is not a whole number of 1 or more.
    """

    layout = Layout(
        "ckpt_epoch_{step}.pth",
        latest="checkpoint.pth",
        latest_kind="file",
        best="best_miou.pth",
        best_kind="file",
        step_key="epoch",
    )

    def __init__(self, metric: str = "miou", every: int = 10) -> None:
        if type(every) is not int or every < 1:
            raise ValueError(f"every must be a whole number of 1 or more, not {every!r}.")
        self.every = every
        self.tracks = [_track(metric, "max_miou"), _track("accuracy", "max_accuracy", keep=False)]

    @hookimpl
    def should_keep(self, checkpoint: Checkpoint) -> bool:
        return checkpoint.step >= self.every and checkpoint.step % self.every == 0

    @hookimpl
    def on_resume(self, payload: Mapping[str, Any], plan: ResumePlan) -> None:
        plan.metrics.update(best_scores(self.tracks, payload, plan.history, plan.step))
        skip_absent_scalers(payload, plan, "the run was saved without mixed precision")

    @hookimpl
    def remap_keys(self, weights: Weights, target: Mapping[str, Tensor], purpose: Purpose) -> None:
        if purpose != "init":
            return
        weights.keep_target("logit_scale_mask", "stage 2 learns it afresh")
        for key in target:
            online = key.replace("img_encoder_momentum", "img_encoder")
            if key not in weights and online in weights:
                weights.copy(online, key)


def _track(metric: str, entry: str, *, keep: bool = True) -> Track:
    return Track(metric, baseline=0.0, entries=(entry, ("metrics", entry)), keep=keep)
