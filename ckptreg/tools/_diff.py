"""How two files' weights differ."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import torch

from ckptreg._formats.stored import dtype_of, map_leaves
from ckptreg._policy.matching import propose
from ckptreg._policy.registry import Plugins
from ckptreg._policy.specs import PluginSpec
from ckptreg._session.opened import open_weights
from ckptreg._state.objects import without_lazy
from ckptreg._storage.sources import Source, StorageOptions
from ckptreg.tools._folders import warn_if_shard
from ckptreg.tools._tensors import StreamingReader, dense, wide_chunks


@dataclass(frozen=True)
class Change:
    """A key that both files have, and that differs.

    ``kind`` is the first difference found, of shape, dtype and values; ``a`` and ``b`` are the
    shapes or dtypes. ``largest`` is the greatest absolute difference of an element, and
    ``relative`` the norm of the differences over the larger of the two norms. Both are infinite
    where only one side is NaN or Inf, and None where there is nothing to subtract.
    """

    key: str
    kind: Literal["shape", "dtype", "values"]
    a: str | None = None
    b: str | None = None
    largest: float | None = None
    relative: float | None = None


@dataclass(frozen=True)
class Difference:
    """What ``diff`` found. It is true if anything differs.

    Attributes:
        same: How many keys are equal in shape, dtype and every value.
        changed: Shapes, then dtypes, then values; the largest difference first in each.
        rules: For the ``rename`` plugin, if renames alone would match more of ``a`` to ``b``.
        aligned: How many more keys those rules would match.
    """

    a: str
    b: str
    same: int
    only_a: tuple[str, ...]
    only_b: tuple[str, ...]
    changed: tuple[Change, ...]
    rules: Mapping[str, str]
    aligned: int

    def __bool__(self) -> bool:
        return bool(self.only_a or self.only_b or self.changed)


def diff(
    a: Source,
    b: Source,
    *,
    plugins: Iterable[PluginSpec] = (),
    key_a: str | None = None,
    key_b: str | None = None,
    storage_options: StorageOptions = None,
) -> Difference:
    """Compare two files' weights as a load would see them, without wrappers' prefixes.

    NaN equals NaN here.

    Args:
        a: A path or a URL.
        b: Another.
        plugins: They remap ``a`` first, with ``b`` as their target.
        key_a: The entry of ``a`` that holds the weights, if not the main one.
        key_b: The same for ``b``.
        storage_options: For fsspec, where either file is a URL.

    Returns:
        The keys that differ, and how. The result is true if there are any.

    Raises:
        CorruptCheckpointError: A file is damaged, or is not a checkpoint.
        StorageError: A file is missing, or cannot be read.
    """
    policy = Plugins(plugins)
    with open_weights(a, storage_options) as first, open_weights(b, storage_options) as second:
        warn_if_shard(first.name)
        warn_if_shard(second.name)
        theirs = second.remap(key_b)
        new = theirs.load(theirs.values, {}) if policy.by_name else theirs.values
        # Without plugins no target is given, so that both sides lose the same wrappers.
        ours = first.remap(key_a, policy, new if policy.by_name else None)
        old = ours.values
        if ours.count.keys() == theirs.count.keys():
            old, new = old | ours.count, new | theirs.count
        left, right = StreamingReader(first.name), StreamingReader(second.name)
        compared = [_compare(k, left.load(old[k]), right.load(new[k])) for k in old if k in new]
    changed = sorted(filter(None, compared), key=lambda c: (_ORDER[c.kind], -(c.largest or 0)))
    only_a, only_b = tuple(k for k in old if k not in new), tuple(k for k in new if k not in old)
    rules, aligned = _renames(old, new) if only_a and only_b else ({}, 0)
    same = len(compared) - len(changed)
    return Difference(first.name, second.name, same, only_a, only_b, tuple(changed), rules, aligned)


def _renames(old: Mapping[str, Any], new: Mapping[str, Any]) -> tuple[dict[str, str], int]:
    """The rules that ``match`` proposes, if they need no surgery, and how many keys they add."""
    found = propose(without_lazy(old), without_lazy(new))
    gain = sum(key not in old for key in found.matched)
    edits = [plugin for plugin in found.plugins if plugin["type"] != "drop_mismatched"]
    if gain and len(edits) == 1 and isinstance(edits[0].get("rules"), dict):
        return edits[0]["rules"], gain
    return {}, 0


_ORDER = {"shape": 0, "dtype": 1, "values": 2}


def _compare(key: str, a: Any, b: Any) -> Change | None:
    if not (isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor)):
        return None if _comparable(a) == _comparable(b) else Change(key, "values")
    if a.shape != b.shape:
        return Change(key, "shape", str(list(a.shape)), str(list(b.shape)))
    if a.is_meta != b.is_meta:
        return Change(key, "values")
    if a.dtype != b.dtype:
        return Change(key, "dtype", dtype_of(a), dtype_of(b), *_distance(a, b))
    largest, relative = _distance(a, b)
    # Double precision cannot tell the largest integers apart.
    exact = a.is_floating_point() or a.is_complex() or torch.equal(dense(a), dense(b))
    return Change(key, "values", None, None, largest, relative) if largest or not exact else None


def _comparable(value: Any) -> str:
    return repr(map_leaves(value, lambda v: v.tolist() if isinstance(v, torch.Tensor) else v))


def _distance(a: torch.Tensor, b: torch.Tensor) -> tuple[float, float]:
    largest = error = norm_a = norm_b = 0.0
    for x, y in zip(wide_chunks(a), wide_chunks(b), strict=True):
        gap = (x - y).abs().masked_fill_((x == y) | (x.isnan() & y.isnan()), 0)
        if not gap.isfinite().all():
            return math.inf, math.inf
        largest = max(largest, float(gap.max()) if gap.numel() else 0)
        error = math.hypot(error, float(gap.norm()))
        norm_a = math.hypot(norm_a, float(x.abs().nan_to_num_(0, 0).norm()))
        norm_b = math.hypot(norm_b, float(y.abs().nan_to_num_(0, 0).norm()))
    return largest, error / (max(norm_a, norm_b) or 1)
