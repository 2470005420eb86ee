"""What the surgery plugins share."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ckptreg._errors import MismatchError
from ckptreg._policy.patterns import compiled, listed, purposes
from ckptreg._policy.weights import Purpose, Weights
from ckptreg.hookspecs import hookimpl

if TYPE_CHECKING:
    from torch import Tensor

Shape = tuple[int, ...]


class Edit:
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
                    self._edit(weights, key, shape, shape_in(target, key))

    def _edit(self, weights: Weights, key: str, shape: Shape, wanted: Shape) -> None:
        raise NotImplementedError


def shape_in(target: Mapping[str, Any], key: str) -> Shape:
    return tuple(getattr(target.get(key), "shape", ()))


def differing_axes(shape: Shape, wanted: Shape) -> list[int] | None:
    if len(shape) != len(wanted):
        return None
    return [axis for axis in range(len(shape)) if shape[axis] != wanted[axis]]


def axis_of(dim: int, shape: Shape, key: str) -> int:
    if len(shape) != 1 and dim >= len(shape):
        raise MismatchError(f"{key!r} has no axis {dim}. Narrow the pattern, or correct dim.")
    return 0 if len(shape) == 1 else dim


def precise(tensor: Tensor) -> Tensor:
    """Half precision would round each step, and a CPU cannot interpolate in it."""
    return tensor.float() if tensor.element_size() < 4 else tensor


def check_numbers(option: str, values: Sequence[Any], least: int) -> None:
    for value in values:
        if isinstance(value, bool) or not hasattr(value, "__index__") or value < least:
            raise ValueError(f"{option} must be whole numbers from {least} up, not {value!r}.")
