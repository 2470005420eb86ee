"""Write links between tensors as a few plugins. Each rule is tried on all the keys first."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import combinations
from typing import Any

from ckptreg._policy.matching.layers import Shapes, grouped
from ckptreg._policy.matching.pairing import Link
from ckptreg._policy.patterns import as_replacement, inverted

Plugin = dict[str, Any]
Rule = tuple[list[str], list[str]]  # A regex for each source, and a replacement for each target.

_NUMBER = re.compile(r"([0-9]+)")
_MAX_GROUPS = 4


def plugins_for(links: list[Link], source: Shapes, target: Shapes) -> list[Plugin]:
    """The plugins that make these links, and put no other tensor where the target would take it."""
    renames = _Renames(links, source, target, blocks_first=False)
    if len(renames.rules) > 12:
        # Where blocks are numbered differently, each rule would be repeated for each number.
        factored = _Renames(links, source, target, blocks_first=True)
        renames = factored if 3 * len(factored.rules) < 2 * len(renames.rules) else renames
    unique = len(dict(renames.rules)) == len(renames.rules)
    rules = dict(renames.rules) if unique else [list(rule) for rule in renames.rules]
    plugins: list[Plugin] = [{"type": "rename", "rules": rules}] if rules else []
    plugins += _surgery(links, renames.names, source, target)
    plugins += _permutes(links)
    used = {key for link in links if link.fits for key in link.sources}
    if any(name in target for key, name in renames.names.items() if key not in used):
        plugins.append({"type": "drop_mismatched"})
    return plugins


class _Renames:
    """The ``rules`` for a rename plugin, and the ``names`` that the source's keys have after it."""

    def __init__(
        self, links: list[Link], source: Shapes, target: Shapes, blocks_first: bool
    ) -> None:
        self.rules: list[tuple[str, str]] = []
        self.names = {key: key for key in source}
        self._source, self._target = source, target
        self._filled = {key for link in links for key in link.targets}
        self._linked = {key for link in links for key in link.sources}
        final = {x.sources[0]: x.targets[0] for x in links if len(x.sources + x.targets) == 2}
        # A tensor that has the name which another is to get must make way.
        in_the_way = self._filled - self._linked
        self._move({key: f"unused.{key}" for key in source if key in in_the_way})
        if blocks_first:
            blocks = {key: link.blocks for link in links for key in link.sources if link.blocks[0]}
            moved = {key: new + key[len(old) :] for key, (old, new) in blocks.items()}
            if len(set((final | moved).values())) == len(final | moved):
                self._move(final | moved)
        self._move(final)

    def _move(self, wanted: Mapping[str, str]) -> None:
        """Add rules until each of these source keys has the name that is wanted for it."""
        while left := [key for key, name in self.names.items() if wanted.get(key, name) != name]:
            before = len(self.rules)
            for key in left:
                if self.names[key] != wanted[key]:
                    self._add_best_rule(key, wanted)
            if len(self.rules) == before:  # Each waits for another's name, as in a swap.
                waiting = {wanted[key] for key in left}
                blockers = {k: f"old.{name}" for k, name in self.names.items() if name in waiting}
                assert blockers, "a rule for one key alone fails only if its name is taken"
                self._move(blockers)

    def _add_best_rule(self, key: str, wanted: Mapping[str, str]) -> None:
        """Of the harmless rules that rename this key, add the one that serves the most keys."""
        owners = {name: owner for owner, name in self.names.items()}
        best: tuple[int, str, str, dict[str, str]] | None = None
        for (pattern,), (new,) in _generalized([self.names[key]], [wanted[key]]):
            regex, moves = re.compile(pattern), {}
            for name in filter(regex.match, owners):
                moves[owners[name]] = result = regex.sub(new, name)
                if result in owners or not self._may_move(owners[name], result, wanted):
                    break
            else:
                count = sum(owner in wanted for owner in moves)
                distinct = len(set(moves.values())) == len(moves)
                if distinct and (not best or count > best[0]):
                    # The rule can be reversed if no other key will look like one of its results.
                    others = (wanted.get(k, self.names[k]) for k in self._linked - moves.keys())
                    lookalikes = filter(re.compile(inverted(regex, new)[0]).match, others)
                    one_layer = new and "." not in regex.sub("", self.names[key])
                    if one_layer or not any(lookalikes):
                        best = count, pattern, new, moves
        if best:
            self.rules.append(best[1:3])
            self.names.update(best[3])

    def _may_move(self, key: str, name: str, wanted: Mapping[str, str]) -> bool:
        """Whether a key may get this name: it is the wanted one, or no load would take it."""
        if key in wanted:
            return name == wanted[key]
        if name not in self._target:
            return True
        resized = self._target[name] != self._source[key]
        return resized and name not in self._filled and key not in self._linked


def _generalized(sources: Sequence[str], targets: Sequence[str]) -> Iterator[Rule]:
    """Rules that turn these keys into those, by their number of groups, then their length.

    A rule may leave out the segments that all the keys end in, and carry numbers over in groups.
    """
    keys = [key.split(".") for key in (*sources, *targets)]
    shared = 0
    while all(key[shared:] for key in keys) and len({key[-1 - shared] for key in keys}) == 1:
        shared += 1
    for count in range(_MAX_GROUPS + 1):
        for cut in range(shared, -1, -1):
            texts = [".".join([*key[:-cut], ""] if cut else key) for key in keys]
            parts = [_NUMBER.split(text) for text in texts]  # The numbers are at the odd places.
            old, new = parts[: len(sources)], parts[len(sources) :]
            for taken in combinations(_common_numbers(old), count):
                for given in combinations(_common_numbers(new), count):
                    if [old[0][i] for i in taken] == [new[0][i] for i in given]:
                        end = "" if cut else "$"
                        yield (
                            ["^" + _text(p, taken, re.escape, r"(\d+)") + end for p in old],
                            [_text(p, given, as_replacement, r"\{}") for p in new],
                        )


def _common_numbers(keys: list[list[str]]) -> list[int]:
    places = range(1, min(map(len, keys)), 2)
    return [place for place in places if len({key[place] for key in keys}) == 1][:6]


def _text(parts: list[str], groups: Sequence[int], escape: Callable[[str], str], form: str) -> str:
    return "".join(
        form.format(groups.index(place) + 1) if place in groups else escape(part)
        for place, part in enumerate(parts)
    )


def _surgery(
    links: list[Link], names: Mapping[str, str], source: Shapes, target: Shapes
) -> Iterator[Plugin]:
    """The ``concat`` and ``split`` plugins. ``names`` are the source's keys after the rename."""
    left = {
        tuple(names[key] for key in link.sources): link
        for link in links
        if len(link.sources) != len(link.targets)
    }
    present = {*names.values(), *(key for link in left.values() for key in link.targets)}

    def covered(rule: Rule, options: Plugin) -> list[tuple[str, ...]]:
        """The links that a rule makes, or none if it would also touch any other key."""
        regexes = [re.compile(pattern) for pattern in rule[0]]
        found = [
            keys
            for keys, link in left.items()
            if len(keys) == len(regexes) and all(map(re.Pattern.match, regexes, keys))
            if all(
                tuple(regex.sub(new, key) for new in rule[1]) == link.targets
                for regex, key in zip(regexes, keys, strict=True)
            )
            if _options(link, source, target) in (options, {"sizes": options["sizes"], "dim": None})
        ]
        touched = sum(len(list(filter(regex.match, present))) for regex in regexes)
        return found if touched == len(found) * len(regexes) else []

    while left:
        keys, link = max(left.items(), key=lambda item: len(source[item[1].sources[0]]))
        options = _options(link, source, target)
        rule = max(_generalized(keys, link.targets), key=lambda rule: len(covered(rule, options)))
        for done in covered(rule, options) or [keys]:
            del left[done]
        if keys[1:]:
            plugin: Plugin = {"type": "concat", "parts": rule[0], "into": rule[1][0]}
        else:
            plugin = {"type": "split", "pattern": rule[0][0], "into": rule[1]}
        yield plugin | {name: value for name, value in options.items() if value}


def _options(link: Link, source: Shapes, target: Shapes) -> Plugin:
    """The options that join or cut a link's tensors. A bias suits any ``dim``, so has None."""
    if link.sources[1:]:
        lengths = [source[key][link.dim] for key in link.sources]
    else:
        lengths = [
            target[key][link.axes.index(link.dim) if link.axes else link.dim]
            for key in link.targets
        ]
    sizes = [length // (math.gcd(*lengths) or 1) for length in lengths]
    return {"sizes": sizes, "dim": link.dim if source[link.sources[0]][1:] else None}


def _permutes(links: list[Link]) -> Iterator[Plugin]:
    """A ``permute`` for each order of axes. A pattern covers all blocks, if they are alike."""
    axes_of = {key: link.axes for link in links for key in link.targets}
    alike = grouped(axes_of, lambda key: r"\d+".join(map(re.escape, _NUMBER.split(key)[::2])))
    patterns = defaultdict(list)
    for pattern, keys in alike.items():
        uniform = len({axes_of[key] for key in keys}) == 1
        for key in keys:
            if axes := axes_of[key]:
                patterns[axes].append(f"^{pattern if uniform else re.escape(key)}$")
    for axes, found in patterns.items():
        yield {"type": "permute", "patterns": list(dict.fromkeys(found)), "axes": list(axes)}
