"""Joining separate tensors, such as q, k and v, and cutting fused ones apart."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from ckptreg._errors import MismatchError, listing
from ckptreg._policy.patterns import compiled, inverted, listed, purposes
from ckptreg._policy.weights import Purpose, Weights
from ckptreg.hookspecs import hookimpl
from ckptreg.surgery._base import (
    Shape,
    axis_of,
    check_numbers,
    shape_in,
)


class Concat:
    """Join separate tensors, such as q, k and v, into one.

    Args:
        parts: A regex for each part, in the order in which they are joined.
        into: What replaces each of those in a key, which gives the joined tensor's key.
        dim: The axis to join along. A tensor with one axis, such as a bias, uses that one.
        sizes: The parts' proportions, such as ``[4, 1, 1]``. A reversal needs them.
        groups: Interleave the parts in this many groups, such as one for each attention head.
        when: The purposes of the loads to act on.

    Raises:
        ValueError: A regex cannot be used, or the parts and their sizes do not agree.
    """

    def __init__(
        self,
        parts: Sequence[str],
        into: str,
        dim: int = 0,
        sizes: Sequence[int] | None = None,
        groups: int = 1,
        when: Sequence[Purpose] = ("init",),
    ) -> None:
        self.parts = [compiled(part, into) for part in listed(parts)]
        self.into, self.dim, self.sizes, self.groups = into, dim, sizes, groups
        self.when = purposes(when)
        _check_parts(len(self.parts), dim, sizes, groups)

    @hookimpl
    def remap_keys(self, weights: Weights, purpose: Purpose) -> None:
        if purpose not in self.when:
            return
        found: dict[str, list[list[str]]] = defaultdict(lambda: [[] for _ in self.parts])
        for position, part in enumerate(self.parts):
            for key in filter(part.search, weights):
                found[part.sub(self.into, key)][position].append(key)
        for joined, matches in found.items():
            for part, keys in zip(self.parts, matches, strict=True):
                if len(keys) != 1:
                    raise MismatchError(
                        f"concat needs one tensor for each part of {joined!r}, but "
                        f"{part.pattern!r} gives {listing(keys)}. Correct or narrow the patterns."
                    )
            self._join(weights, [keys[0] for keys in matches], joined)

    def _join(self, weights: Weights, keys: list[str], joined: str) -> None:
        import torch

        shapes = [weights.shape(key) or () for key in keys]
        dim = axis_of(self.dim, shapes[0], keys[0])
        others = {(len(shape), shape[:dim], shape[dim + 1 :]) for shape in shapes}
        if len(others) > 1 or any(shape[dim] % self.groups for shape in shapes):
            raise MismatchError(
                f"concat cannot join {listing(keys)} along axis {dim} with groups={self.groups}: "
                f"their shapes are {listing(shapes)}."
            )
        lengths = [shape[dim] for shape in shapes]
        if self.sizes and _shares(sum(lengths), self.sizes) != lengths:
            raise MismatchError(f"{listing(keys)} have sizes {lengths}, not {self.sizes}.")
        grouped = [weights[key].unflatten(dim, (self.groups, -1)) for key in keys]
        tensor = torch.cat(grouped, dim + 1).flatten(dim, dim + 1)
        for key in keys[1:]:
            weights.drop(key, "joined to another tensor")
        weights.rename({keys[0]: joined})
        weights.put(joined, tensor, f"joined from {len(keys)} tensors")

    def reversed(self) -> Split:
        """Undo this plugin, for ``convert --reverse``.

        Returns:
            The ``split`` that cuts the joined tensors apart.

        Raises:
            ValueError: The new keys do not show what the old ones were.
        """
        patterns, into = zip(*(inverted(part, self.into) for part in self.parts), strict=True)
        return Split(patterns[0], into, self.dim, self.sizes, self.groups)


class Split:
    """Cut a fused tensor, such as qkv, into separate ones of the sizes that the model has.

    Args:
        pattern: A regex for the fused tensors.
        into: For each part, in order, what replaces ``pattern`` in the key.
        dim: The axis to cut. A tensor with one axis, such as a bias, uses that one.
        sizes: The parts' proportions, such as ``[4, 1, 1]``, for when there is no model.
        groups: The parts are interleaved in this many groups, such as one for each attention head.
        when: The purposes of the loads to act on.

    Raises:
        ValueError: A regex cannot be used, or the parts and their sizes do not agree.
    """

    def __init__(
        self,
        pattern: str,
        into: Sequence[str],
        dim: int = 0,
        sizes: Sequence[int] | None = None,
        groups: int = 1,
        when: Sequence[Purpose] = ("init",),
    ) -> None:
        self.pattern, self.into = compiled(pattern, *listed(into)), listed(into)
        self.dim, self.sizes, self.groups, self.when = dim, sizes, groups, purposes(when)
        _check_parts(len(set(self.into)), dim, sizes, groups)

    @hookimpl
    def remap_keys(self, weights: Weights, target: Mapping[str, Any], purpose: Purpose) -> None:
        if purpose not in self.when:
            return
        shapes = {key: weights.shape(key) or () for key in weights if self.pattern.search(key)}
        # Parts that would all be square matrices are equal. Any others may differ, as the
        # projections of grouped-query attention do.
        square = {max(s) == len(self.into) * min(s) for s in shapes.values() if len(s) == 2}
        sizes = self.sizes or ([1] * len(self.into) if square == {True} else None)
        for key, shape in shapes.items():
            names = [self.pattern.sub(part, key) for part in self.into]
            dim = axis_of(self.dim, shape, key)
            lengths = self._lengths(
                key, shape[dim], [shape_in(target, n) for n in names], dim, sizes
            )
            grouped = weights[key].unflatten(dim, (self.groups, -1))
            parts = grouped.split([length // self.groups for length in lengths], dim + 1)
            kept = key if key in names else names[0]
            weights.rename({key: kept})
            for name in names:
                if name != kept:
                    weights.copy(kept, name)
            for number, (name, part) in enumerate(zip(names, parts, strict=True), start=1):
                # A view would carry the whole fused tensor into any file that it is written to.
                own = part.flatten(dim, dim + 1).clone().contiguous()
                weights.put(name, own, f"part {number} of {len(names)}")

    def _lengths(
        self, key: str, total: int, wanted: list[Shape], dim: int, sizes: Sequence[int] | None
    ) -> list[int]:
        known = [shape[dim] if shape[dim:] else None for shape in wanted]
        if known.count(None) <= 1 and not self.sizes:  # Some models have no bias for k.
            rest = total - sum(filter(None, known))
            lengths = [rest if length is None else length for length in known]
        elif sizes:
            lengths = _shares(total, sizes)
        else:
            raise MismatchError(
                f"The sizes of the parts of {key!r} are unknown, since the target lacks their "
                f"keys. Check the names, or give the rule sizes, such as {[1] * len(wanted)}."
            )
        if sum(lengths) != total or any(n <= 0 or n % self.groups for n in lengths):
            raise MismatchError(
                f"split cannot cut {key!r}, of size {total} along axis {dim}, into parts of "
                f"{lengths} with groups={self.groups}."
            )
        return lengths

    def reversed(self) -> Concat:
        """Undo this plugin, for ``convert --reverse``.

        Returns:
            The ``concat`` that joins the parts again.

        Raises:
            ValueError: The new keys do not show what the old ones were.
        """
        parts, into = zip(*(inverted(self.pattern, part) for part in self.into), strict=True)
        return Concat(parts, into[0], self.dim, self.sizes, self.groups)


def _shares(total: int, sizes: Sequence[int]) -> list[int]:
    return [total * size // sum(sizes) for size in sizes]


def _check_parts(count: int, dim: int, sizes: Sequence[int] | None, groups: int) -> None:
    if count < 2:
        raise ValueError("there must be a list of two or more different parts.")
    if sizes is not None and len(sizes) != count:
        raise ValueError(f"sizes must have a number for each of the {count} parts, not {sizes!r}.")
    check_numbers("dim", [dim], least=0)
    check_numbers("sizes and groups", [*(sizes or ()), groups], least=1)
