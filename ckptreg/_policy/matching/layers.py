"""One side of a match: its tensors grouped into layers, and its layers into repeated blocks."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import TypeVar

from ckptreg._policy.matching.words import Words, role_of, words_of

Item = TypeVar("Item")
Key = TypeVar("Key", bound=Hashable)
Shape = tuple[int, ...]
Shapes = Mapping[str, Shape]

_LEAVES = {
    spelling: leaf
    for leaf, spellings in {
        "weight": "weight kernel embedding gamma scale w g",
        "bias": "bias beta b",
        "mean": "running_mean moving_mean mean _mean",
        "var": "running_var moving_variance var _variance",
        "count": "num_batches_tracked",
    }.items()
    for spelling in spellings.split()
}
_FUSED = {"qkv": ("q", "k", "v"), "kv": ("k", "v"), "gateup": ("gate", "up")}
_NUMBER = re.compile(r"[0-9]+")
_NUMBERED_PARENT = re.compile(r"[0-9][./]")


@dataclass(frozen=True, eq=False)
class Layer:
    """The tensors of one module, or a parameter that stands alone.

    Attributes:
        name: Its path, less that of its block.
        keys: The key of its weight, its bias and so on. A layer that stands for several fused ones
            has the keys of all of them.
        shapes: Their shapes, with the output axis first.
        axes: The order of the stored weight's axes that gives that shape, or None if it is a
            square matrix that may be stored either way round.
    """

    name: str
    keys: Mapping[str, tuple[str, ...]]
    shapes: Mapping[str, Shape]
    axes: Shape | None
    words: Words
    role: str | None

    @property
    def main(self) -> str:
        return "weight" if "weight" in self.keys else min(self.keys)

    @property
    def shape(self) -> Shape:
        return self.shapes[self.main]

    @property
    def kind(self) -> tuple[object, ...]:
        """What two layers must have in common to be paired."""
        return self.shape, self.main, self.role, "mean" in self.keys, self.axes is None


@dataclass(frozen=True)
class Block:
    path: str  # With its final dot.
    layers: list[Layer]


@dataclass(frozen=True, eq=False)
class Stack:
    """Blocks whose paths differ only in their numbers, in the order of those."""

    name: str
    blocks: list[Block]
    words: Words


class Side:
    """The source's or the target's tensors, grouped into ``stacks`` of blocks of layers."""

    def __init__(self, shapes: Shapes) -> None:
        self._shapes, self._modules = shapes, _modules(shapes)
        matrices = [p for p, keys in self._modules.items() if len(shapes[_main(keys)]) > 1]
        blocks = _blocks(matrices)
        self._block_of = {
            path: next((parent for parent in _parents(path) if parent in blocks), "")
            for path in self._modules
        }
        members = grouped(self._modules, self._block_of.__getitem__)
        self.stacks = [
            Stack(name, [self._block(path, members[path]) for path in paths], words_of(name))
            for name, paths in sorted(grouped(sorted(blocks, key=numbers), template).items())
        ]

    def outside(self, stacks: Iterable[Stack]) -> Block:
        """All the layers that are in none of these stacks, as one block with no path."""
        inside = {block.path for stack in stacks for block in stack.blocks}
        return self._block("", [p for p in self._modules if self._block_of[p] not in inside])

    def _block(self, block: str, paths: list[str]) -> Block:
        """The block at the path ``block``, with a layer for the module at each of ``paths``."""
        shapes = {
            path: {leaf: self._shapes[key] for leaf, key in self._modules[path].items()}
            for path in paths
        }
        # A square matrix is taken to be stored the same way round as its neighbours.
        ways = {_is_input_first(own) for own in shapes.values()} - {None}
        names = {path: path[len(block) :] for path in paths}
        present = {word for name in names.values() for word in words_of(name)}
        unnamed = {"up", "down"} - present
        layers = []
        for path, name in names.items():
            keys, own, words = self._modules[path], shapes[path], words_of(name)
            axes = _axes(path, keys, own, ways if block or "bias" in keys else set())
            if axes:
                own["weight"] = tuple(own["weight"][axis] for axis in axes)
            if len(own.get("weight", ())) == 1 and "bias" in own:
                words |= {"norm"}
            if "cross" in present and "attn" in words and "cross" not in words:
                words |= {"self"}
            if words == {"mlp"} and len(unnamed) == 1:  # Such as `ffn` beside `ffn_output`.
                words |= unnamed
            if path.endswith(("w1", "w3")) and self._feed_a_gated_unit(path[:-1]):
                name += ".gate" if path.endswith("1") else ".up"
                words |= words_of(name)
            tensors = {leaf: (key,) for leaf, key in keys.items()}
            layers.append(Layer(name, tensors, own, axes, words, role_of(name)))
        return Block(block, _with_sandwich_roles(layers) if block else layers)

    def _feed_a_gated_unit(self, stem: str) -> bool:
        """Whether w1 and w3 are the gate and the up projection, as they are if only w2 differs."""
        keys = (self._modules.get(stem + number, {}).get("weight", "") for number in "123")
        first, second, third = map(self._shapes.get, keys)
        return first == third != second


def _with_sandwich_roles(layers: list[Layer]) -> list[Layer]:
    """Set apart the norms after the attention and the MLP, in a block that also has them before.

    Elsewhere the same names mean the MLP's only norm, so the two kinds must not be paired.
    """
    norms = [layer for layer in layers if "norm" in layer.words and not layer.role]
    after_mlp = [layer for layer in norms if {"late", "mlp"} <= layer.words]
    after_attention = [layer for layer in norms if "postattn" in layer.words]
    if len(norms) < 4 or not after_mlp:
        return layers
    # Where two norms are "after the attention", one of them is the MLP's first.
    late = after_mlp if after_attention[1:] else after_mlp + after_attention
    return [replace(layer, role="sandwich") if layer in late else layer for layer in layers]


def grouped(items: Iterable[Item], by: Callable[[Item], Key]) -> defaultdict[Key, list[Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[by(item)].append(item)
    return groups


def template(name: str) -> str:
    """A name with ``#`` in place of each number."""
    return _NUMBER.sub("#", name)


def numbers(name: str) -> tuple[int, ...]:
    return tuple(int(digits[:18]) for digits in _NUMBER.findall(name))


def fusions(layers: list[Layer], others: list[Layer]) -> Iterator[Layer]:
    """The layers that separate projections would make, where ``others`` has such a fused one."""
    for fused, jobs in _FUSED.items():
        wanted = {layer.shape for layer in others if fused in layer.words}
        siblings: dict[object, dict[str, list[Layer]]] = defaultdict(lambda: defaultdict(list))
        for layer in layers if wanted else ():
            for job in layer.words.intersection(jobs) if len(layer.shape) > 1 else ():
                place = () if fused == "gateup" else numbers(layer.name)
                siblings[layer.words - {job}, place, layer.shape[1:]][job].append(layer)
        for found in siblings.values():
            if all(len(found[job]) == 1 for job in jobs):
                layer = _fused([found[job][0] for job in jobs], fused)
                if layer.shape in wanted:
                    yield layer


def _fused(parts: list[Layer], job: str) -> Layer:
    first = parts[0]
    leaves = [leaf for leaf in ("weight", "bias") if all(leaf in part.keys for part in parts)]
    # The fused matrix is not square, so it cannot show which way round its parts are stored.
    known = all(part.axes == first.axes is not None for part in parts)
    return replace(
        first,
        name=f"{first.name}.{job}",
        keys={leaf: tuple(part.keys[leaf][0] for part in parts) for leaf in leaves},
        shapes={
            leaf: (sum(part.shapes[leaf][0] for part in parts), *first.shapes[leaf][1:])
            for leaf in leaves
        },
        axes=first.axes if known else None,
        words=first.words - set(_FUSED[job]) | words_of(job),
        role=role_of(job),
    )


def _modules(shapes: Shapes) -> dict[str, dict[str, str]]:
    """Each module's keys by their leaf. A parameter with a name of its own counts as a module."""
    parents = {key[: m.start()] for key in shapes for m in re.finditer(r"[./](?=.*[./])", key)}
    modules: dict[str, dict[str, str]] = defaultdict(dict)
    for key in shapes:
        found = re.fullmatch(r"(?s)(?:(.*)[./])?([^./]*)", key)
        assert found is not None
        path, spelling = found[1] or "", found[2]
        if spelling not in _LEAVES and key.endswith(("_weight", "_bias")):
            path, _, spelling = key.rpartition("_")
        elif spelling not in ("weight", "bias") and (path in parents or not path):
            spelling = ""  # A `gamma` beside other modules is a scale, and not a norm's weight.
        if spelling in _LEAVES and _LEAVES[spelling] not in modules[path]:
            modules[path][_LEAVES[spelling]] = key
        else:
            modules[key].setdefault("weight", key)
    return dict(modules)


def _main(keys: Mapping[str, str]) -> str:
    """The key of a module's weight or, if it has none, of another of its tensors."""
    return keys.get("weight") or keys[min(keys)]


def _parents(path: str) -> list[str]:
    """The numbered modules above a path, nearest first."""
    return [path[: found.end()] for found in _NUMBERED_PARENT.finditer(path)][::-1]


def _blocks(matrices: list[str]) -> set[str]:
    """The numbered modules that hold several matrices, and that resemble their neighbours."""
    below: dict[str, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    for path in matrices:
        for parent in _parents(path):
            below[template(parent)][parent].add(path)
    blocks: set[str] = set()
    taken: set[str] = set()
    for name in sorted(below, key=len, reverse=True):  # The innermost first.
        inside = {
            parent: {path[len(parent) :] for path in paths - taken}
            for parent, paths in below[name].items()
        }
        parents = sorted((parent for parent in inside if len(inside[parent]) > 1), key=numbers)
        alike = [
            2 * len(inside[a] & inside[b]) >= len(inside[a] | inside[b])
            for a, b in pairwise(parents)
            if numbers(a)[:-1] == numbers(b)[:-1]
        ]
        if alike:
            is_stack = 2 * sum(alike) >= len(alike)
        else:  # A stack of one block, unless the number is part of a name such as `gpt2`.
            is_stack = f".{name}".endswith(".#.") and name.split(".").count("#") == 1
            is_stack &= all(taken.isdisjoint(below[name][parent]) for parent in parents)
        if is_stack:
            blocks.update(parents)
            taken.update(*(below[name][parent] for parent in parents))
    return blocks


def _is_input_first(shapes: Shapes) -> bool | None:
    """Whether a matrix is stored as (in, out), if its bias shows that."""
    weight, bias = shapes.get("weight", ()), shapes.get("bias")
    if len(weight) != 2 or weight[0] == weight[1] or bias not in (weight[:1], weight[1:]):
        return None
    return bias == weight[1:]


def _axes(
    path: str, keys: Mapping[str, str], shapes: Shapes, ways: set[bool | None]
) -> Shape | None:
    """A layer's ``axes``. ``ways`` has what ``_is_input_first`` says of its neighbours."""
    key, shape = keys.get("weight", ""), shapes.get("weight", ())
    same = tuple(range(len(shape)))
    if key.endswith("kernel") and len(shape) > 1:  # Keras and Flax: (..., in, out).
        return same[-1], same[-2], *same[:-2]
    if len(shape) != 2 or words_of(path[-24:]) & {"vocabulary", "pos", "rel"}:
        return same
    if key == path:  # A matrix that is no module's weight is often used as `x @ matrix`.
        return None if shape[0] == shape[1] else (1, 0) if "proj" in key[-12:] else same
    if (input_first := _is_input_first(shapes)) is None:
        if len(ways) > 1 and shape[0] == shape[1]:
            return None
        input_first = ways == {True}
    return (1, 0) if input_first else same
