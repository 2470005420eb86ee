"""Remap plugins that change tensors: join, split, reorder, resize and select.

List them by name (``{"type": "split", ...}``) or as instances. A plugin of your own can use one by
calling its ``remap_keys``. Patterns are regexes that are searched for in each key.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ckptreg._errors import MismatchError, listing
from ckptreg._policy.patterns import compiled, inverted, listed, purposes
from ckptreg._policy.weights import Purpose, Weights
from ckptreg.hookspecs import hookimpl

if TYPE_CHECKING:  # Listing the plugins must not import torch, which takes seconds.
    from torch import Tensor

__all__ = [
    "AdaptChannels",
    "Concat",
    "Inflate",
    "Permute",
    "ResizePositions",
    "SelectRows",
    "Split",
]

_Shape = tuple[int, ...]
_MAX_EXTRA_TOKENS = 8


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
        dim = _axis(self.dim, shapes[0], keys[0])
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
            dim = _axis(self.dim, shape, key)
            lengths = self._lengths(key, shape[dim], [_shape(target, n) for n in names], dim, sizes)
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
        self, key: str, total: int, wanted: list[_Shape], dim: int, sizes: Sequence[int] | None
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


class _Edit:
    """A plugin that edits each matching tensor by itself.

    A tensor that it cannot make fit is left as it is, so that the load reports both shapes.
    """

    def __init__(self, patterns: Sequence[str], when: Sequence[Purpose] = ("init",)) -> None:
        self.patterns = [compiled(pattern) for pattern in listed(patterns)]
        self.when = purposes(when)

    @hookimpl
    def remap_keys(self, weights: Weights, target: Mapping[str, Any], purpose: Purpose) -> None:
        if purpose in self.when:
            for key in weights:
                if (shape := weights.shape(key)) and any(p.search(key) for p in self.patterns):
                    self._edit(weights, key, shape, _shape(target, key))

    def _edit(self, weights: Weights, key: str, shape: _Shape, wanted: _Shape) -> None:
        raise NotImplementedError


class Permute(_Edit):
    """Reorder the axes of tensors; by default, transpose matrices.

    Args:
        patterns: Regexes for the keys. Tensors with another number of axes are passed over.
        axes: The new order, as for ``torch.permute``.
        view: Reorder rows instead: see the first axis as these axes (one may be -1), put those in
            the order ``axes``, and flatten them again.
        when: The purposes of the loads to act on.

    Raises:
        ValueError: A regex cannot be used, or ``axes`` is not an order of the axes.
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
        self.axes, self.view = tuple(axes), view

    def _edit(self, weights: Weights, key: str, shape: _Shape, wanted: _Shape) -> None:
        if self.view:
            import torch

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


class ResizePositions(_Edit):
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
            _check_numbers("extra_tokens", [extra_tokens], least=0)
        if grids is not None:
            if [len(grid) for grid in grids] != [2, 2]:
                raise ValueError(f"grids must be like [[14, 14], [16, 8]], not {grids!r}.")
            _check_numbers("grids", [*grids[0], *grids[1]], least=1)
        self.dims, self.extra_tokens, self.grids = dims, extra_tokens, grids

    def _edit(self, weights: Weights, key: str, shape: _Shape, wanted: _Shape) -> None:
        import torch

        differing = _differing_axes(shape, wanted)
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


class SelectRows(_Edit):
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
        _check_numbers("rows and dim", [*(self.rows or ()), dim], least=0)
        if self.rows == []:
            raise ValueError("rows is empty.")

    def _edit(self, weights: Weights, key: str, shape: _Shape, wanted: _Shape) -> None:
        dim, rows = _axis(self.dim, shape, key), self.rows
        if rows is None:
            if _differing_axes(shape, wanted) != [dim] or wanted[dim] > shape[dim]:
                return
            rows = list(range(wanted[dim]))
        if max(rows) >= shape[dim]:
            raise MismatchError(f"Row {max(rows)} is selected, but {key!r} has {shape[dim]} rows.")
        selected = weights[key].movedim(dim, 0)[rows].movedim(0, dim)
        weights.put(key, selected, f"{len(rows)} of {shape[dim]} rows selected")


class AdaptChannels(_Edit):
    """Fit a first convolution to the model's input channels; a grey image gives the same output.

    With fewer channels the file's are summed. With more they repeat, and share their weight.

    Args:
        patterns: Regexes for the keys.
        when: The purposes of the loads to act on.

    Raises:
        ValueError: A regex cannot be used.
    """

    def _edit(self, weights: Weights, key: str, shape: _Shape, wanted: _Shape) -> None:
        import torch

        if _differing_axes(shape, wanted) == [1]:
            kernel, old, new = _precise(weights[key]), shape[1], wanted[1]
            if new < old:
                channels = [kernel[:, i::new].sum(1) for i in range(new)]
            else:
                channels = [kernel[:, i % old] / len(range(i % old, new, old)) for i in range(new)]
            weights.put(key, torch.stack(channels, 1), f"adapted from {old} to {new} channels")


class Inflate(_Edit):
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

    def _edit(self, weights: Weights, key: str, shape: _Shape, wanted: _Shape) -> None:
        if len(wanted) == 5 and shape == wanted[:2] + wanted[3:]:
            kernel, frames = _precise(weights[key]), wanted[2]
            inflated = kernel.new_zeros(wanted)
            if self.mode == "center":
                inflated[:, :, frames // 2] = kernel
            else:
                inflated[:] = kernel.unsqueeze(2) / frames
            weights.put(key, inflated, f"inflated to {frames} frames ({self.mode})")


def _shape(target: Mapping[str, Any], key: str) -> _Shape:
    return tuple(getattr(target.get(key), "shape", ()))


def _differing_axes(shape: _Shape, wanted: _Shape) -> list[int] | None:
    if len(shape) != len(wanted):
        return None
    return [axis for axis in range(len(shape)) if shape[axis] != wanted[axis]]


def _axis(dim: int, shape: _Shape, key: str) -> int:
    if len(shape) != 1 and dim >= len(shape):
        raise MismatchError(f"{key!r} has no axis {dim}. Narrow the pattern, or correct dim.")
    return 0 if len(shape) == 1 else dim


def _shares(total: int, sizes: Sequence[int]) -> list[int]:
    return [total * size // sum(sizes) for size in sizes]


def _precise(tensor: Tensor) -> Tensor:
    """Half precision would round each step, and a CPU cannot interpolate in it."""
    return tensor.float() if tensor.element_size() < 4 else tensor


def _interpolated(images: Tensor, size: Sequence[int]) -> Tensor:
    from torch.nn.functional import interpolate

    mode = "bicubic" if len(size) == 2 else "linear"
    resized: Tensor = interpolate(_precise(images), tuple(size), mode=mode, align_corners=False)
    return resized


def _check_parts(count: int, dim: int, sizes: Sequence[int] | None, groups: int) -> None:
    if count < 2:
        raise ValueError("there must be a list of two or more different parts.")
    if sizes is not None and len(sizes) != count:
        raise ValueError(f"sizes must have a number for each of the {count} parts, not {sizes!r}.")
    _check_numbers("dim", [dim], least=0)
    _check_numbers("sizes and groups", [*(sizes or ()), groups], least=1)


def _check_numbers(option: str, values: Sequence[Any], least: int) -> None:
    for value in values:
        if isinstance(value, bool) or not hasattr(value, "__index__") or value < least:
            raise ValueError(f"{option} must be whole numbers from {least} up, not {value!r}.")
