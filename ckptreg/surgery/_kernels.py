"""Fitting a convolution's kernel to other input channels, or to video."""

from __future__ import annotations

from collections.abc import Sequence

from ckptreg._policy.weights import Purpose, Weights
from ckptreg.surgery._base import (
    Edit,
    Shape,
    differing_axes,
    precise,
)


class AdaptChannels(Edit):
    """Fit a first convolution to the model's input channels; a grey image gives the same output.

    With fewer channels the file's are summed. With more they repeat, and share their weight.

    Args:
        patterns: Regexes for the keys.
        when: The purposes of the loads to act on.

    Raises:
        ValueError: A regex cannot be used.
    """

    def _edit(self, weights: Weights, key: str, shape: Shape, wanted: Shape) -> None:
        import torch

        if differing_axes(shape, wanted) == [1]:
            kernel, old, new = precise(weights[key]), shape[1], wanted[1]
            if new < old:
                channels = [kernel[:, i::new].sum(1) for i in range(new)]
            else:
                channels = [kernel[:, i % old] / len(range(i % old, new, old)) for i in range(new)]
            weights.put(key, torch.stack(channels, 1), f"adapted from {old} to {new} channels")


class Inflate(Edit):
    """Turn 2D kernels into the model's 3D ones; a still video gives the image's output.

    Args:
        patterns: Regexes for the keys. By default, every kernel that is 3D in the model.
        mode: ``"average"`` spreads the kernel over time. ``"center"`` puts it in the middle frame.
        when: The purposes of the loads to act on.

    Raises:
        ValueError: A regex cannot be used, or there is no such mode.
    """

    def __init__(
        self,
        patterns: Sequence[str] = ("",),
        mode: str = "average",
        when: Sequence[Purpose] = ("init",),
    ) -> None:
        super().__init__(patterns, when)
        if mode not in ("average", "center"):
            raise ValueError(f"mode must be 'average' or 'center', not {mode!r}.")
        self.mode = mode

    def _edit(self, weights: Weights, key: str, shape: Shape, wanted: Shape) -> None:
        if len(wanted) == 5 and shape == wanted[:2] + wanted[3:]:
            kernel, frames = precise(weights[key]), wanted[2]
            inflated = kernel.new_zeros(wanted)
            if self.mode == "center":
                inflated[:, :, frames // 2] = kernel
            else:
                inflated[:] = kernel.unsqueeze(2) / frames
            weights.put(key, inflated, f"inflated to {frames} frames ({self.mode})")
