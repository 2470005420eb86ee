"""Swin's files and best score, and what it does to weights that it fine-tunes."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ckptreg import Layout, MismatchError, Purpose, ResumePlan, Track, Weights, hookimpl
from ckptreg.surgery import ResizePositions, SelectRows
from ckptreg_compat.resuming import best_scores, skip_absent_scalers
from ckptreg_swin._class_map import read_class_map

if TYPE_CHECKING:
    from torch import Tensor

_DERIVED = ("relative_position_index", "relative_coords_table", "attn_mask")
_RESIZE = ResizePositions(
    ["relative_position_bias_table", "absolute_pos_embed"], dims=2, extra_tokens=0
)
IMAGENET_22K_TO_1K = (21841, 1000)


class Swin:
    """Keep every epoch; warm-start at another window size, resolution or class count.

    Args:
        class_map: For each of the model's classes, its row in the source's head: a list, or a text
            file with one number a line. Without it, a head of another size starts at zero.
        metric: The metric whose best score each file holds as ``max_accuracy``.
    """

    layout = Layout("ckpt_epoch_{step}.pth", latest=None, best=None, step_key="epoch")

    def __init__(
        self,
        class_map: Sequence[int] | str | os.PathLike[str] | None = None,
        metric: str = "accuracy",
    ) -> None:
        self.class_map = None if class_map is None else read_class_map(class_map)
        self.tracks = [Track(metric, baseline=0.0, entries=("max_accuracy",), keep=False)]

    @hookimpl
    def on_resume(self, payload: Mapping[str, Any], plan: ResumePlan) -> None:
        plan.metrics.update(best_scores(self.tracks, payload, plan.history, plan.step))
        skip_absent_scalers(
            payload, plan, "Swin's files have a scaler or apex's state, by their age"
        )

    @hookimpl
    def remap_keys(self, weights: Weights, target: Mapping[str, Tensor], purpose: Purpose) -> None:
        if purpose != "init":
            return
        for key in [*weights, *target]:
            if any(name in key for name in _DERIVED):
                weights.keep_target(key, "derived from the model's own geometry")
        _RESIZE.remap_keys(weights, target, purpose)
        self._fit_head(weights, target)

    def _fit_head(self, weights: Weights, target: Mapping[str, Tensor]) -> None:
        keys = [key for key in ("head.weight", "head.bias") if key in weights and key in target]
        if not keys:
            return
        theirs, ours = len(weights[keys[0]]), len(target[keys[0]])
        if theirs == ours:
            return
        if (rows := self._rows(theirs, ours)) is not None:
            SelectRows([r"^head\.(weight|bias)$"], rows).remap_keys(weights, target, "init")
        else:
            for key in keys:
                zeros = target[key].new_zeros(target[key].shape)
                weights.put(key, zeros, f"zeroed: {theirs} classes there, {ours} here")

    def _rows(self, theirs: int, ours: int) -> list[int] | None:
        """The source's row for each of the model's classes, or None for a new head."""
        rows = self.class_map
        if rows is None and (theirs, ours) == IMAGENET_22K_TO_1K:
            raise MismatchError(
                "Going from ImageNet-22K's head to ImageNet-1K's takes the rows of the 1,000 "
                "classes. Give a class_map, such as the path of Swin's data/map22kto1k.txt; or, "
                "for a new head, list {'type': 'drop', 'patterns': ['^head']} before swin."
            )
        # A config that names ImageNet's map for good may fine-tune on any other data set.
        if rows is None or (len(rows) == IMAGENET_22K_TO_1K[1] and len(rows) != ours):
            return None
        if len(rows) != ours:
            raise MismatchError(
                f"class_map has {len(rows)} rows, but the model has {ours} classes."
            )
        if max(rows) >= theirs:
            raise MismatchError(f"class_map has row {max(rows)}, but the head has {theirs} rows.")
        return rows
