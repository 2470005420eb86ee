"""X-CLIP's files and best score, and the entries that it never loads."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from ckptreg import Layout, ResumePlan, Track, Weights, hookimpl
from ckptreg_compat.resuming import best_scores, skip_absent_scalers

if TYPE_CHECKING:
    from torch import Tensor

_PROMPT_BUFFERS = ("token_prefix", "token_suffix", "complete_text_embeddings")
_CLIP_SIZES = ("input_resolution", "context_length", "vocab_size")


class XCLIP:
    """Keep every epoch and a copy of the best; never load what the class names determine.

    Args:
        metric: The metric that chooses ``best.pth``.
    """

    layout = Layout("ckpt_epoch_{step}.pth", latest=None, best_kind="file", step_key="epoch")

    def __init__(self, metric: str = "accuracy") -> None:
        self.tracks = [Track(metric, baseline=0.0, entries=("max_accuracy",))]

    @hookimpl
    def on_resume(self, payload: Mapping[str, Any], plan: ResumePlan) -> None:
        plan.metrics.update(best_scores(self.tracks, payload, plan.history, plan.step))
        skip_absent_scalers(payload, plan, "X-CLIP's own files have no mixed-precision state")

    @hookimpl
    def remap_keys(self, weights: Weights, target: Mapping[str, Tensor]) -> None:
        for name in _PROMPT_BUFFERS:
            weights.keep_target(f"prompt_learner.{name}", "derived from the class names")
        for key in _CLIP_SIZES:
            if key in weights and key not in target:
                weights.drop(key, "one of CLIP's sizes, not a weight")


class ViFiCLIP(XCLIP):
    """As X-CLIP, with ``module.`` before the keys in its files, as its scripts expect.

    Args:
        metric: The metric that chooses ``best.pth``.
    """

    layout = replace(XCLIP.layout, key_prefix="module.")
