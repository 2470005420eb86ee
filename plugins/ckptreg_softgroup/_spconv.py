"""Weights from SoftGroup's spconv 1 days, for today's code."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING

from ckptreg import MismatchError, Purpose, Weights, hookimpl
from ckptreg.surgery import Permute

if TYPE_CHECKING:
    from torch import Tensor

_RENAMED = {
    "intra_ins_unet": "tiny_unet",
    "intra_ins_outputlayer": "tiny_unet_outputlayer",
    "score_linear": "iou_score_linear",
}


class Spconv1:
    """Move each kernel's output channels from last to first, and give three layers their new names.

    Weights that are already converted pass unchanged, whatever the purpose.
    """

    @hookimpl
    def remap_keys(self, weights: Weights, target: Mapping[str, Tensor], purpose: Purpose) -> None:
        names = {key: _new_name(key) for key in weights if key not in target}
        weights.rename(names)
        shapes = {key: weights.shape(key) or () for key in weights if "weight" in key}
        kernels = {key: shape for key, shape in shapes.items() if len(shape) == 5}
        # One file has one order, so the kernels that show it speak for those that cannot.
        signs = {_is_old(shape, target.get(key)) for key, shape in kernels.items()} - {None}
        if not signs and kernels:
            signs = {any(old != new for old, new in names.items())}
            if signs == {False} and purpose != "resume":
                raise MismatchError(
                    f"The kernels, such as {next(iter(kernels))!r}, have shapes that do not show "
                    "whether they are converted already. If they are, leave out spconv1."
                )
        old_kernels = [
            f"^{re.escape(key)}$"
            for key, shape in kernels.items()
            if signs == {True} or _is_old(shape, target.get(key))
        ]
        Permute(old_kernels, (4, 0, 1, 2, 3), when=[purpose]).remap_keys(weights, target, purpose)


def _new_name(key: str) -> str:
    return ".".join(_RENAMED.get(part, part) for part in key.split("."))


def _is_old(shape: tuple[int, ...], target: Tensor | None) -> bool | None:
    """Whether a kernel is (k, k, k, in, out) and not (out, k, k, k, in). None if it may be both."""
    if target is not None and tuple(target.shape) in (shape, (shape[-1], *shape[:-1])):
        old, new = (shape[-1], *shape[:-1]) == tuple(target.shape), shape == tuple(target.shape)
    else:
        old, new = len(set(shape[:3])) == 1, len(set(shape[1:4])) == 1
    return None if old == new else old
