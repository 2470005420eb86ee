"""Reordering and selecting, which move values without changing them."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

from ckptreg._errors import MismatchError, warn
from ckptreg._policy.weights import Purpose, Weights
from ckptreg.hookspecs import hookimpl
from ckptreg.surgery._base import (
    Edit,
    Shape,
    axis_of,
    check_numbers,
    differing_axes,
)


class Permute(Edit):
    """Reorder the axes of tensors; by default, transpose matrices.

    Args:
        patterns: Regexes for the keys. Tensors with another number of axes are passed over.
        axes: The new order, as for ``torch.permute``.
        view: Reorder rows instead: see the first axis as these axes (one may be -1), put those in
            the order ``axes``, and flatten them again.
        when: The purposes of the loads to act on.

    Raises:
        ValueError: A regex cannot be used, or ``axes`` and ``view`` do not agree.
    """

    def __init__(
        self,
        patterns: Sequence[str],
        axes: Sequence[int] = (1, 0),
        view: Sequence[int] | None = None,
        when: Sequence[Purpose] = ("init",),
    ) -> None:
        super().__init__(patterns, when)
        if sorted(axes) != list(range(len(view or axes))):
            raise ValueError(f"axes must have each of 0 to {len(view or axes) - 1} once: {axes!r}.")
        check_numbers("view", [size for size in view or () if size != -1], least=1)
        if list(view or ()).count(-1) > 1:
            raise ValueError(f"view may have only one -1, not {view!r}.")
        self.axes, self.view = tuple(axes), view

    @hookimpl
    def remap_keys(self, weights: Weights, target: Mapping[str, Any], purpose: Purpose) -> None:
        # A square matrix that a pattern misses still fits, so nothing else would show the mistake.
        for pattern in self.patterns if purpose in self.when else ():
            if not any(map(pattern.search, weights)):
                warn(
                    f"permute's pattern {pattern.pattern!r} matches no key. After a rename, it "
                    "must match the new names."
                )
        super().remap_keys(weights, target, purpose)

    def _edit(self, weights: Weights, key: str, shape: Shape, wanted: Shape) -> None:
        if self.view:
            import torch

            size = math.prod(self.view)  # Negative if one of the sizes is left open.
            if shape[0] != size and (size > 0 or shape[0] % size):
                raise MismatchError(
                    f"The {shape[0]} rows of {key!r} cannot be seen as {list(self.view)}. Correct "
                    "permute's view, or narrow its patterns."
                )
            rows = torch.arange(shape[0]).view(*self.view).permute(self.axes).flatten()
            weights.put(key, weights[key][rows], "rows reordered")
        elif len(shape) == len(self.axes):
            tensor = weights[key].permute(self.axes).contiguous()
            weights.put(key, tensor, f"axes reordered to {self.axes}")

    def reversed(self) -> Permute:
        """Undo this plugin, for ``convert --reverse``.

        Returns:
            The ``permute`` that restores the first order.
        """
        back = [self.axes.index(axis) for axis in range(len(self.axes))]
        view = self.view and [self.view[axis] for axis in self.axes]
        return Permute([pattern.pattern for pattern in self.patterns], back, view)


class SelectRows(Edit):
    """Keep some rows of a head or an embedding, such as those of the model's classes.

    Args:
        patterns: Regexes for the keys.
        rows: For each of the model's rows, its number in the file. By default the first ones.
        dim: The axis of the rows. A tensor with one axis, such as a bias, uses that one.
        when: The purposes of the loads to act on.

    Raises:
        ValueError: A regex cannot be used, or ``rows`` is not a list of row numbers.
    """

    def __init__(
        self,
        patterns: Sequence[str],
        rows: Sequence[int] | None = None,
        dim: int = 0,
        when: Sequence[Purpose] = ("init",),
    ) -> None:
        super().__init__(patterns, when)
        self.rows, self.dim = None if rows is None else list(rows), dim
        check_numbers("rows and dim", [*(self.rows or ()), dim], least=0)
        if self.rows == []:
            raise ValueError("rows is empty.")

    def _edit(self, weights: Weights, key: str, shape: Shape, wanted: Shape) -> None:
        dim, rows = axis_of(self.dim, shape, key), self.rows
        if rows is None:
            if differing_axes(shape, wanted) != [dim] or wanted[dim] > shape[dim]:
                return
            rows = list(range(wanted[dim]))
        if max(rows) >= shape[dim]:
            raise MismatchError(f"Row {max(rows)} is selected, but {key!r} has {shape[dim]} rows.")
        selected = weights[key].movedim(dim, 0)[rows].movedim(0, dim)
        weights.put(key, selected, f"{len(rows)} of {shape[dim]} rows selected")
