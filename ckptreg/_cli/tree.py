"""Dotted keys as a tree, in which numbered layers that are alike take one row."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import TYPE_CHECKING

from rich.table import Table

from ckptreg._cli.terminal import counted, drawn, joined, size, table, text

if TYPE_CHECKING:
    from ckptreg.tools._inspect import TensorInfo

_ROWS = 32
_DEEPEST = 32


@dataclass(frozen=True)
class _Node:
    """``tensors`` are those of one of its ``repeats``."""

    name: str
    tensors: Sequence[TensorInfo]
    children: tuple[_Node, ...] = ()
    repeats: int = 1

    def form(self) -> object:
        if not self.children:
            return [(tensor.dtype, tensor.shape) for tensor in self.tensors]
        return [(child.name, child.form()) for child in self.children]


def tensor_tree(tensors: Sequence[TensorInfo], depth: int | None) -> Table:
    """Without a ``depth``, as deep as fits on a screen."""
    top = _nodes(tensors, 0)
    if depth is None:
        fitting = (d for d in range(_DEEPEST, 1, -1) if len(list(_walk(top, d))) <= _ROWS)
        depth = next(fitting, 1)
    rows = []
    for guide, node, opened in _walk(top, depth):
        first, times = node.tensors[0], f"x{node.repeats}" if node.repeats > 1 else None
        leaf = len(node.tensors) == 1 and not node.children
        name = text(node.name, "" if leaf else "bold")
        label = text(guide, "dim").append_text(joined(name, times, separator=" "))
        label.stylize("not dim", len(guide))
        what = f"{first.dtype} {list(first.shape)}" if leaf else ""
        what = what or ("" if opened else counted(len(node.tensors), "tensor"))
        elements = sum(math.prod(tensor.shape) for tensor in node.tensors) * node.repeats
        total = sum(tensor.size for tensor in node.tensors) * node.repeats
        rows.append((label, text(what, "cyan" if leaf else "dim"), f"{elements:,}", size(total)))
    return table(["key", "", ">elements", ">size"], rows)


def _nodes(tensors: Sequence[TensorInfo], level: int) -> tuple[_Node, ...]:
    groups: dict[tuple[str, bool], list[TensorInfo]] = defaultdict(list)
    for tensor in tensors:
        parts = tensor.key.split(".", _DEEPEST)
        groups[parts[level], len(parts) > level + 1].append(tensor)
    nodes = [
        _Node(name, group, _nodes(group, level + 1) if deeper else ())
        for (name, deeper), group in groups.items()
    ]
    if all(_is_number(node.name) for node in nodes):
        nodes.sort(key=lambda node: int(node.name))
    merged = []
    for _, alike in groupby(enumerate(nodes), key=lambda pair: _likeness(*pair)):
        first, *rest = (node for _, node in alike)
        name = f"{{{first.name}..{rest[-1].name}}}" if rest else first.name
        merged.append(_shortened(_Node(name, first.tensors, first.children, 1 + len(rest))))
    return tuple(merged)


def _is_number(name: str) -> bool:
    return name.isdecimal() and len(name) < 10


def _likeness(position: int, node: _Node) -> object:
    """Equal for neighbours with consecutive numbers and the same contents."""
    return (int(node.name) - position, node.form()) if _is_number(node.name) else position


def _shortened(node: _Node) -> _Node:
    """An only child shares its parent's row."""
    if len(node.children) != 1:
        return node
    (child,) = node.children
    name = f"{node.name}.{child.name}"
    return _Node(name, child.tensors, child.children, node.repeats * child.repeats)


def _walk(
    nodes: Sequence[_Node], depth: int, indent: str | None = None
) -> Iterator[tuple[str, _Node, bool]]:
    tee, corner, pipe, dash = list(drawn("├└│─", "+`|-"))
    for node in nodes:
        last, opened = node is nodes[-1], depth > 1 and bool(node.children)
        yield "" if indent is None else f"{indent}{corner if last else tee}{dash} ", node, opened
        if opened:
            below = "" if indent is None else indent + ("   " if last else f"{pipe}  ")
            yield from _walk(node.children, depth - 1, below)
