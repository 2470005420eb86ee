"""Interpolating a table of positions to another size."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from ckptreg._errors import MismatchError
from ckptreg._policy.weights import Purpose, Weights
from ckptreg.surgery._base import (
    Edit,
    Shape,
    check_numbers,
    differing_axes,
    precise,
)

if TYPE_CHECKING:
    from torch import Tensor

_MAX_EXTRA_TOKENS = 8


class ResizePositions(Edit):
    """Interpolate position tables to the model's number of positions.

    Args:
        patterns: Regexes for the keys. A table is ``(..., positions, width)``, or has four axes,
            with the grid's two side by side.
        dims: 2 for a square grid, which is resized bicubically, or 1 for a sequence, which is
            resized linearly. The default is 2, but sizes that are usual for both are refused.
        extra_tokens: How many rows come before the positions, such as a class token's. They are
            kept. By default, as many as leave both grids square.
        grids: The file's and the model's ``[height, width]``, if either is not square.
        when: The purposes of the loads to act on.

    Raises:
        ValueError: A regex cannot be used, or an option is out of range.
    """

    def __init__(
        self,
        patterns: Sequence[str],
        dims: int | None = None,
        extra_tokens: int | None = None,
        grids: Sequence[Sequence[int]] | None = None,
        when: Sequence[Purpose] = ("init",),
    ) -> None:
        super().__init__(patterns, when)
        if dims not in (None, 1, 2):
            raise ValueError(f"dims must be 1 or 2, not {dims!r}.")
        if extra_tokens is not None:
            check_numbers("extra_tokens", [extra_tokens], least=0)
        if grids is not None:
            if [len(grid) for grid in grids] != [2, 2]:
                raise ValueError(f"grids must be like [[14, 14], [16, 8]], not {grids!r}.")
            check_numbers("grids", [*grids[0], *grids[1]], least=1)
        self.dims, self.extra_tokens, self.grids = dims, extra_tokens, grids

    def _edit(self, weights: Weights, key: str, shape: Shape, wanted: Shape) -> None:
        import torch

        differing = differing_axes(shape, wanted)
        if len(shape) == 4 and differing in ([1, 2], [2], [2, 3]):
            channels = 1 if differing[0] == 2 else 3
            size = wanted[2:] if channels == 1 else wanted[1:3]
            resized = _interpolated(weights[key].movedim(channels, 1), size).movedim(1, channels)
            weights.put(key, resized, f"resized bicubically from {shape} to {wanted}")
        elif differing == [len(shape) - 2] and (found := self._grids(key, shape[-2], wanted[-2])):
            old, new = found
            extra = shape[-2] - math.prod(old)
            tokens, table = weights[key].split([extra, shape[-2] - extra], -2)
            images = table.movedim(-2, -1).reshape(1, -1, *old)
            table = _interpolated(images, new).reshape(*shape[:-2], shape[-1], -1).movedim(-1, -2)
            how = "bicubically" if len(new) == 2 else "linearly"
            reason = f"resized {how} from {shape[-2]} to {wanted[-2]} positions"
            weights.put(key, torch.cat([tokens.to(table.dtype), table], -2), reason)

    def _grids(self, key: str, old: int, new: int) -> tuple[Sequence[int], Sequence[int]] | None:
        """The sides of the file's and the model's grid, if they account for both sizes."""
        if self.grids:
            before, after = self.grids
            return (
                (before, after) if old - math.prod(before) == new - math.prod(after) >= 0 else None
            )
        if self.dims is None and old.bit_count() == new.bit_count() == 1:
            raise MismatchError(
                f"The {old} positions of {key!r} may be a sequence or a square grid. Give "
                "resize_positions dims=1 for a sequence, or dims=2 for a grid."
            )
        counts = range(_MAX_EXTRA_TOKENS + 1) if self.extra_tokens is None else [self.extra_tokens]
        for extra in (count for count in counts if count < min(old, new)):
            if self.dims == 1:
                return [old - extra], [new - extra]
            sides = math.isqrt(old - extra), math.isqrt(new - extra)
            if (sides[0] ** 2, sides[1] ** 2) == (old - extra, new - extra):
                return [sides[0]] * 2, [sides[1]] * 2
        return None


def _interpolated(images: Tensor, size: Sequence[int]) -> Tensor:
    from torch.nn.functional import interpolate

    mode = "bicubic" if len(size) == 2 else "linear"
    resized: Tensor = interpolate(precise(images), tuple(size), mode=mode, align_corners=False)
    return resized
