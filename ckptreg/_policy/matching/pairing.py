"""Pair the source's stacks with the target's, then their blocks, then the layers in those.

Every step takes only what its evidence settles. The order of the keys is never evidence: a
safetensors file sorts them, and models register q, k and v in any order.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import TypeVar

from ckptreg._policy.matching.layers import (
    Block,
    Layer,
    Shape,
    Shapes,
    Side,
    Stack,
    fusions,
    grouped,
    numbers,
    template,
)
from ckptreg._policy.matching.words import PLACES, Words, opposed, turn, words_of

Item = TypeVar("Item", bound=Hashable)
Family = tuple[Layer, ...]  # Layers of one kind whose names differ only in numbers, in order.
Pairs = list[tuple[Layer, Layer]]

_MAX_COMPARISONS = 100_000
_MAX_CANDIDATES = 8
_HALVES = frozenset(["encoder", "decoder"])


@dataclass(frozen=True)
class Link:
    """Source tensors, and the target tensors that they fill.

    Attributes:
        blocks: The paths of the source's and the target's block.
        dim: The source's axis along which several tensors are joined, or one is cut.
        axes: How the result's axes must be reordered, if at all.
        fits: False if the names agree but the sizes differ, so that the link fills nothing.
    """

    sources: tuple[str, ...]
    targets: tuple[str, ...]
    blocks: tuple[str, str] = ("", "")
    dim: int = 0
    axes: Shape | None = None
    fits: bool = True


class Pairing:
    """The ``links`` between two sides, and the ``candidates`` for the other target keys."""

    def __init__(self, source: Shapes, target: Shapes) -> None:
        theirs, ours = Side(source), Side(target)
        stacks = list(_paired_stacks(theirs.stacks, ours.stacks))
        scopes = [_Scope(*blocks) for a, b in stacks for blocks in _paired_blocks(a, b)]
        rest = theirs.outside(a for a, _ in stacks), ours.outside(b for _, b in stacks)
        scopes.append(_Scope(*rest, [(a.name, b.name) for a, b in stacks]))
        self.links = [link for scope in scopes for link in scope.links]
        used = {key for link in self.links for key in link.sources}
        filled = {key for link in self.links for key in link.targets}
        # A load takes a tensor of the same name and shape, whatever is proposed.
        same = (key for key in target if source.get(key) == target[key])
        self.links += [Link((key,), (key,)) for key in same if not (key in used or key in filled)]
        self.candidates = {key: found for scope in scopes for key, found in scope.candidates()}


def _paired_stacks(theirs: list[Stack], ours: list[Stack]) -> Iterator[tuple[Stack, Stack]]:
    def evidence(a: Stack, b: Stack) -> Words | None:
        if opposed(a.words, b.words) or not _paired_blocks(a, b):
            return None
        if name_other_halves and _HALVES.isdisjoint(a.words | b.words):
            return None
        if len(a.blocks) != len(b.blocks) and not (a.words & b.words or alone):
            return None
        facts = {
            "same depth": len(a.blocks) == len(b.blocks),
            "same size": _size(a.blocks[0]) == _size(b.blocks[0]),
            "same words": a.words == b.words,
            "same name": a.name == b.name,
        }
        return a.words & b.words | {fact for fact, holds in facts.items() if holds}

    alone = len(theirs) == len(ours) == 1
    # Plain `blocks` are the encoder beside `decoder_blocks`, and the decoder beside an `encoder`.
    halves = [_HALVES & {word for x in side for word in x.words} for side in (theirs, ours)]
    name_other_halves = opposed(*halves)
    while found := _each_others_best(theirs, ours, evidence):
        yield from found
        theirs = [stack for stack in theirs if stack not in dict(found)]
        ours = [stack for stack in ours if stack not in dict(found).values()]


def _paired_blocks(theirs: Stack, ours: Stack) -> list[tuple[Block, Block]]:
    """In order if the stacks are equally deep, and otherwise by their sizes or their numbers."""
    pairs = list(zip(theirs.blocks, ours.blocks, strict=False))
    numbered = {numbers(block.path): block for block in theirs.blocks}
    if len(theirs.blocks) != len(ours.blocks):
        if shifted := _shifted(theirs.blocks, ours.blocks):
            return shifted
        if numbers(pairs[0][0].path) != numbers(pairs[0][1].path):
            return []
        pairs = [(numbered[n], b) for b in ours.blocks if (n := numbers(b.path)) in numbered]
    return pairs if all(_widths(a) == _widths(b) or _overlap(a, b) for a, b in pairs) else []


def _shifted(theirs: list[Block], ours: list[Block]) -> list[tuple[Block, Block]]:
    """The pairs at the one offset where all sizes agree, as when one side's stem has a block."""
    first, second = list(map(_size, theirs)), list(map(_size, ours))
    if len(first) < len(second):
        return [(a, b) for b, a in _shifted(ours, theirs)]
    spare = len(first) - len(second)
    offsets = [i for i in range(spare + 1) if first[i : i + len(second)] == second]
    return list(zip(theirs[offsets[0] :], ours, strict=False)) if len(offsets) == 1 else []


def _widths(block: Block) -> set[Shape]:
    """The sizes of the matrices' inputs, which fusing does not change."""
    return {layer.shape[1:] for layer in block.layers if len(layer.shape) > 1}


def _overlap(a: Block, b: Block) -> bool:
    """Whether most of the smaller block's layers have a shape that the other has too."""
    first, second = (Counter(layer.shape for layer in block.layers) for block in (a, b))
    return 2 * (first & second).total() > min(first.total(), second.total())


def _size(block: Block) -> int:
    matrices = (layer for layer in block.layers if "weight" in layer.keys and layer.shape[1:])
    return sum(math.prod(layer.shape) for layer in matrices)


def _each_others_best(
    theirs: Sequence[Item], ours: Sequence[Item], evidence: Callable[[Item, Item], Words | None]
) -> list[tuple[Item, Item]]:
    """The pairs that have all the evidence that any rival pair has, and more.

    There are no scores to weigh, so two rivals with different evidence both stay unpaired.
    """
    if len(theirs) * len(ours) > _MAX_COMPARISONS:
        return []
    rows: dict[Item, dict[Item, Words]] = defaultdict(dict)
    columns: dict[Item, dict[Item, Words]] = defaultdict(dict)
    for a in theirs:
        for b in ours:
            if (found := evidence(a, b)) is not None:
                rows[a][b] = columns[b][a] = found

    def best(options: Mapping[Item, Words]) -> Item | None:
        first = max(options, key=lambda item: len(options[item]))
        return first if all(options[i] < options[first] for i in options if i != first) else None

    choices = ((a, best(options)) for a, options in rows.items())
    return [(a, b) for a, b in choices if b is not None and best(columns[b]) == a]


class _Scope:
    """Pairs the layers of two blocks or, given the paired ``stacks``, the layers outside those."""

    def __init__(
        self, theirs: Block, ours: Block, stacks: list[tuple[str, str]] | None = None
    ) -> None:
        self._blocks, self._stacks = (theirs.path, ours.path), stacks
        self._theirs = [*theirs.layers, *fusions(theirs.layers, ours.layers)]
        self._ours = [*ours.layers, *fusions(ours.layers, theirs.layers)]
        roots = [] if stacks is None else stacks or [(_root(theirs), _root(ours))]
        self._prefixes = [*(_differing_start(*names) for names in roots), ("", "")]
        # The words above a whole model, such as `backbone`, say nothing about one of its layers.
        self._root_words = frozenset().union(*(words_of(name) for names in roots for name in names))
        self.links: list[Link] = []
        self._pairs: Pairs = []
        # The surest step comes first, and each success starts the steps again.
        steps = self._by_name, self._by_words, self._by_turn, self._by_shared_words
        while (
            any(self._take(self._each_kind(step)) for step in steps)
            or self._take(self._by_elimination())
            or self._take(self._each_kind(self._by_neighbour))
        ):
            pass
        if stacks is None and self._is_transposed():
            self.links = [link for link in self.links if link.sources[0] not in _matrices(theirs)]
            self._theirs, self._ours = theirs.layers, ours.layers
        self._link_other_sizes()

    def _each_kind(self, step: Callable[[list[Family], list[Family]], Pairs]) -> Pairs:
        """The pairs that a step finds among the layers that are left, one kind at a time."""
        theirs, ours = _families(self._theirs), _families(self._ours)
        pairs: Pairs = []
        for kind in filter(theirs.__contains__, ours):
            doubtful = _numbered_apart(theirs[kind], ours[kind])
            pairs += [(a, b) for a, b in step(theirs[kind], ours[kind]) if a not in doubtful]
        return pairs

    def _by_name(self, theirs: list[Family], ours: list[Family]) -> Pairs:
        """The layers whose names are the same, but for their numbers and the model's prefix."""
        named = {template(family[0].name): family for family in ours}
        for old, new in self._prefixes:
            pairs = []
            for a in theirs:
                name = template(a[0].name)
                if name.startswith(old) and (b := named.get(new + name[len(old) :])):
                    numbered = {numbers(layer.name): layer for layer in a}
                    same = [(numbered[n], x) for x in b if (n := numbers(x.name)) in numbered]
                    whole = len(same) == min(len(a), len(b))
                    pairs += _zipped(a, b) if len(a) == len(b) else same if whole else []
            if pairs:
                return pairs
        return []

    def _by_words(self, theirs: list[Family], ours: list[Family]) -> Pairs:
        """The layers whose names mean the same, where no other name means that."""
        first, second = (grouped(side, lambda f: f[0].words) for side in (theirs, ours))
        # A plain `norm` is the last one, unless it stands beside a `final_norm`.
        last = [any(f[0].words & {"late", "out"} for f in side) for side in (theirs, ours)]
        if self._stacks is not None and last[0] != last[1]:
            first.pop(frozenset(["norm"]), None)
        alone = (words for words in first if len(first[words]) == len(second.get(words, ())) == 1)
        return [pair for words in alone for pair in _zipped(first[words][0], second[words][0])]

    def _by_turn(self, theirs: list[Family], ours: list[Family]) -> Pairs:
        """The layers that run in the same order, as norm1 and norm2 do with ln_attn and ln_mlp."""
        if len(theirs) == len(ours) == 1:
            return []
        pairs = _zipped(_in_turn(theirs), _in_turn(ours))
        return [] if any(opposed(a.words, b.words) for a, b in pairs) else pairs

    def _by_shared_words(self, theirs: list[Family], ours: list[Family]) -> Pairs:
        """The layers whose names share more words with each other than with any rival."""
        found = _each_others_best(theirs, ours, _shared_words)
        return [pair for a, b in found if self._agree(a[0], b[0]) for pair in _zipped(a, b)]

    def _by_neighbour(self, theirs: list[Family], ours: list[Family]) -> Pairs:
        """A norm that shares its parent with just one other layer goes where that went."""
        first, second = (
            grouped((x for family in side for x in family if "norm" in x.words), _parent)
            for side in (theirs, ours)
        )
        sizes = [Counter(_parent(pair[side]) for pair in self._pairs) for side in (0, 1)]
        parents = ((_parent(a), _parent(b)) for a, b in self._pairs if a.shape[1:])
        return [
            (first[old][0], second[new][0])
            for old, new in parents
            if old and new and sizes[0][old] == sizes[1][new] == 1
            if len(first.get(old, ())) == len(second.get(new, ())) == 1
            if not opposed(first[old][0].words, second[new][0].words)
        ]

    def _agree(self, a: Layer, b: Layer) -> bool:
        """Whether the words in two names show that they are the same layer."""
        shared = a.words & b.words - self._root_words
        if shared - {"norm"}:
            return not self._differ(a, b)
        unshared = (a.words ^ b.words) - self._root_words
        # A layer norm with a bare name is usually the last one, and a batch norm the stem's.
        places = PLACES if "mean" in a.keys else PLACES - {"embed", "early"}
        return unshared <= places if shared else not unshared

    def _differ(self, a: Layer, b: Layer) -> bool:
        """Whether each name says something that the other does not."""
        own = [x.words - y.words - self._root_words - PLACES for x, y in ((a, b), (b, a))]
        # Heads for different tasks often have one shape, so any further word tells them apart.
        return any(own) if "head" in a.words & b.words else all(own) and not a.role

    def _by_elimination(self) -> Pairs:
        """The last layers of their kind, unless they may well be two unrelated extras."""
        pairs = self._each_kind(
            lambda theirs, ours: (
                _zipped(theirs[0], ours[0])
                if len(theirs) == len(ours) == 1 and _shared_words(theirs[0], ours[0]) is not None
                else []
            )
        )
        # Where all the other layers have kept their names, another name means another layer.
        if self._pairs and all(a.name == b.name for a, b in self._pairs):
            pairs = [(a, b) for a, b in pairs if not self._differ(a, b)]
        sizes = [sum("weight" in x.keys for x in side) for side in (self._theirs, self._ours)]
        if self._stacks is None and len(pairs) in sizes:
            return pairs
        if self._stacks == []:  # Nothing shows yet that the two are the same model.
            if len(pairs) + len(self._pairs) < max(2, min(sizes) - len(pairs)):
                return []
            if len(pairs) == max(sizes):
                return pairs
        # Square matrices and vectors of the model's width are common, so they prove nothing.
        oblong = [(a, b) for a, b in pairs if len(set(a.shape) - {1}) > 1]
        return [(a, b) for a, b in oblong if self._stacks is None or not self._differ(a, b)]

    def _take(self, pairs: Pairs) -> bool:
        """Link the tensors of these pairs of layers, and say whether there were any."""
        used, filled = set[str](), set[str]()
        for a, b in pairs:
            # A projection takes part both by itself and in a fusion, but is used only once.
            if used.isdisjoint(a.keys[a.main]) and filled.isdisjoint(b.keys[b.main]):
                self._pairs.append((a, b))
                for leaf in a.keys:
                    if a.shapes[leaf] == b.shapes.get(leaf):
                        self.links += self._links(a, b, leaf)
                        used.update(a.keys[leaf])
                        filled.update(b.keys[leaf])
        self._theirs = list(_remainders(self._theirs, used))
        self._ours = list(_remainders(self._ours, filled))
        return bool(used)

    def _links(self, a: Layer, b: Layer, leaf: str) -> list[Link]:
        sources, targets, dim, axes = a.keys[leaf], b.keys[leaf], 0, None
        if leaf == "weight" and a.axes and b.axes:
            dim = a.axes[0]
            if a.axes != b.axes:
                axes = tuple(a.axes[b.axes.index(axis)] for axis in range(len(b.axes)))
        if len(sources) != len(targets):  # They are to be joined, or it is to be cut.
            return [Link(sources, targets, self._blocks, dim, axes)]
        pairs = zip(sources, targets, strict=True)
        return [Link((old,), (new,), self._blocks, dim, axes) for old, new in pairs]

    def _is_transposed(self) -> bool:
        """Whether the leftovers show that one side stores matrices the other way round.

        No bias has said so, and the matrices that did pair up may then be the wrong ones.
        """
        theirs, ours = (
            [x for x in side if len(x.shape) == 2] for side in (self._theirs, self._ours)
        )
        turned = {x.shape[::-1] for x in theirs if x.shape[0] != x.shape[1]}
        narrow = any(x.role == "qkv" and x.shape[0] < x.shape[1] for x in theirs + ours)
        return narrow or any(x.shape in turned for x in ours)

    def _link_other_sizes(self) -> None:
        """Name a new head or a larger position table as the target does, ready to be resized."""

        def evidence(a: Layer, b: Layer) -> Words | None:
            comparable = a.kind[1:] == b.kind[1:] and a.axes == b.axes and a.shape != b.shape
            if comparable and not opposed(a.words, b.words) and self._agree(a, b):
                return a.words & b.words or None
            return None

        theirs, ours = (
            [x for x in side if not x.keys[x.main][1:]] for side in (self._theirs, self._ours)
        )
        self.links += [
            Link(a.keys[leaf], b.keys[leaf], self._blocks, fits=False)
            for a, b in _each_others_best(theirs, ours, evidence)
            for leaf in a.keys
            if leaf in b.keys and a.shapes[leaf] != b.shapes[leaf]
        ]

    def candidates(self) -> Iterator[tuple[str, tuple[str, ...]]]:
        """For each target key that is left, the source keys that might belong there."""
        by_shape: dict[Hashable, list[str]] = defaultdict(list)
        projections: dict[str, list[str]] = defaultdict(list)
        for layer in self._theirs:
            for leaf, keys in layer.keys.items():
                by_shape[(leaf, *sorted(layer.shapes[leaf]))] += keys
                projections[leaf] += keys if layer.role else ()
        for layer in self._ours:
            for leaf, keys in layer.keys.items():
                found = by_shape[(leaf, *sorted(layer.shapes[leaf]))]
                if layer.role and not found:  # Attention's projections may be fused in other ways.
                    found = projections[leaf]
                yield from ((key, tuple(dict.fromkeys(found[:_MAX_CANDIDATES]))) for key in keys)
        yield from ((link.targets[0], link.sources) for link in self.links if not link.fits)


def _families(layers: list[Layer]) -> Mapping[tuple[object, ...], list[Family]]:
    """The layers in their families, and those by their kind."""
    ordered = sorted(layers, key=lambda layer: numbers(layer.name))
    families = grouped(ordered, lambda layer: (layer.kind, template(layer.name), layer.words))
    return grouped(map(tuple, families.values()), lambda family: family[0].kind)


def _parent(layer: Layer) -> str:
    return layer.name.rpartition(".")[0]


def _zipped(theirs: Family, ours: Family) -> Pairs:
    """Two families paired in order, or nothing if that order cannot be trusted."""
    if len(theirs) != len(ours):
        return []
    if _side_by_side(theirs) and list(map(_own_name, theirs)) != list(map(_own_name, ours)):
        return []
    return list(zip(theirs, ours, strict=True))


def _own_name(layer: Layer) -> str:
    return layer.name.rpartition(".")[2]


def _side_by_side(family: Family) -> bool:
    """Whether these are like the two inputs of a gated unit, which are numbered in either order.

    Two matrices of one shape that is not square cannot run one after the other.
    """
    if len(family) != 2 or _parent(family[0]) != _parent(family[1]):
        return False
    first = family[0]
    if len(first.shape) != 2 or _own_name(first).isdecimal():
        return False
    return first.shape[0] != first.shape[1] or "up" in first.words


def _numbered_apart(theirs: list[Family], ours: list[Family]) -> set[Layer]:
    """The source's norms whose numbers may count other norms than the target's do.

    The second of `ln_1` and `ln_2` is the MLP's beside `cross_attn_ln`, but not beside `mlp_ln`.
    """
    numbered, named = [], []
    for side in (theirs, ours):
        norms = [family for family in side if "norm" in family[0].words]
        bare = [family for family in norms if family[1:] and family[0].words == {"norm"}]
        numbered.append({layer for family in bare for layer in family})
        named.append({family[0].words for family in norms if family not in bare})
    if not all(numbered) or named[0] == named[1]:
        return set()
    return numbered[0] if all(named) or len(numbered[0]) != len(numbered[1]) else set()


def _shared_words(theirs: Family, ours: Family) -> Words | None:
    """The words in both names, or None if the names rule out a pair."""
    a, b = theirs[0].words, ours[0].words
    return None if opposed(a, b) else a & b


def _in_turn(families: list[Family]) -> Family:
    """The layers in the order in which they run, or nothing if their names do not show it."""
    if len(families) == 1:
        return families[0]
    turns = {when: f[0] for f in families if not f[1:] and (when := turn(f[0].words)) is not None}
    if not turns and all(not f[1:] and f[0].name[:1].isdecimal() for f in families):
        turns = {numbers(f[0].name)[0]: f[0] for f in families}  # The parts of a Sequential.
    words = frozenset().union(*(layer.words for layer in turns.values()))
    # The norm "after the attention" may come before a cross-attention, or after it.
    if len(turns) < len(families) or {"postattn", "cross"} <= words:
        return ()
    return tuple(turns[when] for when in sorted(turns))


def _remainders(layers: list[Layer], used: set[str]) -> Iterator[Layer]:
    """What is left of each layer. A bias that is left over may have a name of its own elsewhere."""
    for layer in layers:
        keys = {leaf: keys for leaf, keys in layer.keys.items() if used.isdisjoint(keys)}
        if len(keys) == len(layer.keys):
            yield layer
        elif "bias" in keys and len(keys["bias"]) == 1 and layer.role:
            yield replace(layer, keys={"bias": keys["bias"]}, axes=())


def _matrices(block: Block) -> set[str]:
    matrices = (x for x in block.layers if "weight" in x.keys and len(x.shape) == 2)
    return {layer.keys["weight"][0] for layer in matrices}


def _root(block: Block) -> str:
    """The path above all of the layers or, failing that, above most of them."""
    names = [template(layer.name) for layer in block.layers]
    for first, count in Counter(name.partition(".")[0] + "." for name in names).most_common(1):
        if 2 * count > len(names):
            names = [name for name in names if name.startswith(first)]
    levels = zip(*(name.split(".")[:-1] for name in names), strict=False)
    return "".join(f"{level[0]}." for level in takewhile(lambda x: len(set(x)) == 1, levels))


def _differing_start(old: str, new: str) -> tuple[str, str]:
    """Two paths without the segments that both end in."""
    first, second = old.split(".")[:-1], new.split(".")[:-1]
    while first and second and first[-1] == second[-1]:
        del first[-1], second[-1]
    return ".".join([*first, ""]), ".".join([*second, ""])
