"""The generic remap plugins."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ckptreg._policy.patterns import compiled, listed, purposes
from ckptreg._policy.reversing import ReversedRename
from ckptreg._policy.weights import Purpose, Weights
from ckptreg.hookspecs import hookimpl


class Rename:
    """Rewrite each key by ``rules``, regex to replacement, one after the other."""

    def __init__(
        self,
        rules: Mapping[str, str] | Iterable[Sequence[str]],
        when: Sequence[Purpose] = ("init",),
    ) -> None:
        pairs = list(rules.items() if isinstance(rules, Mapping) else rules)
        if any(isinstance(pair, str) or len(pair) != 2 for pair in pairs):
            raise ValueError(f"rules must be a mapping or a list of pairs, not {rules!r}.")
        self.rules = [(compiled(pattern, new), new) for pattern, new in pairs]
        self.when = purposes(when)

    @hookimpl
    def remap_keys(self, weights: Weights, purpose: Purpose) -> None:
        if purpose in self.when:
            weights.rename({key: self.renamed(key) for key in weights})

    def reversed(self) -> ReversedRename:
        """The plugin that undoes this one."""
        return ReversedRename(self.rules)

    def renamed(self, key: str) -> str:
        """What the rules make of one key."""
        for pattern, replacement in self.rules:
            key = pattern.sub(replacement, key)
        return key


class Drop:
    """Leave out the keys in which any of the regexes is found; the model's own values stay."""

    def __init__(self, patterns: Sequence[str], when: Sequence[Purpose] = ("init",)) -> None:
        self.patterns = [compiled(pattern) for pattern in listed(patterns)]
        self.when = purposes(when)

    @hookimpl
    def remap_keys(self, weights: Weights, target: Mapping[str, Any], purpose: Purpose) -> None:
        if purpose in self.when:
            for key in [*weights, *target]:
                if found := next((p for p in self.patterns if p.search(key)), None):
                    weights.keep_target(key, f"matches {found.pattern}")


class DropMismatched:
    """Leave out the tensors whose shape differs from the model's."""

    def __init__(self, when: Sequence[Purpose] = ("init",)) -> None:
        self.when = purposes(when)

    @hookimpl(trylast=True)  # Last, so that it never pre-empts a plugin that can resize.
    def remap_keys(self, weights: Weights, target: Mapping[str, Any], purpose: Purpose) -> None:
        if purpose in self.when:
            weights.drop_mismatched(target)
