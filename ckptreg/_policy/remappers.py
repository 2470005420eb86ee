"""The generic remap plugins."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ckptreg._errors import suggestion
from ckptreg._policy.weights import PURPOSES, Purpose, Weights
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
        self.rules = [(_compiled(pattern, new), new) for pattern, new in pairs]
        self.when = _purposes(when)

    @hookimpl
    def remap_keys(self, weights: Weights, purpose: Purpose) -> None:
        if purpose in self.when:
            weights.rename({key: self._renamed(key) for key in weights})

    def _renamed(self, key: str) -> str:
        for pattern, replacement in self.rules:
            key = pattern.sub(replacement, key)
        return key


class Drop:
    """Leave out the keys in which any of the regexes is found; the model's own values stay."""

    def __init__(self, patterns: Sequence[str], when: Sequence[Purpose] = ("init",)) -> None:
        self.patterns = [_compiled(pattern) for pattern in _listed(patterns)]
        self.when = _purposes(when)

    @hookimpl
    def remap_keys(self, weights: Weights, target: Mapping[str, Any], purpose: Purpose) -> None:
        if purpose in self.when:
            for key in [*weights, *target]:
                if found := next((p for p in self.patterns if p.search(key)), None):
                    weights.keep_target(key, f"matches {found.pattern}")


class DropMismatched:
    """Leave out the tensors whose shape differs from the model's."""

    def __init__(self, when: Sequence[Purpose] = ("init",)) -> None:
        self.when = _purposes(when)

    @hookimpl(trylast=True)  # Last, so that it never pre-empts a plugin that can resize.
    def remap_keys(self, weights: Weights, target: Mapping[str, Any], purpose: Purpose) -> None:
        if purpose in self.when:
            weights.drop_mismatched(target)


def _listed(values: Sequence[str]) -> list[str]:
    return [values] if isinstance(values, str) else list(values)


def _purposes(when: Sequence[Purpose]) -> list[str]:
    for purpose in _listed(when):
        if purpose not in PURPOSES:
            raise ValueError(f"when has no {purpose!r}. {suggestion(str(purpose), PURPOSES)}")
    return _listed(when)


def _compiled(pattern: str, replacement: str = "") -> re.Pattern[str]:
    try:
        compiled = re.compile(pattern)
        compiled.sub(replacement, "")  # Fails now on a reference to a group that is not there.
    except (re.error, IndexError) as error:
        raise ValueError(f"the regex {pattern!r} cannot be used: {error}.") from error
    return compiled
