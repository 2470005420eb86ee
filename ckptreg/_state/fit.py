"""Pair each key of a module with a value from a file, and record what will become of it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from ckptreg._formats.tensors import memory_key
from ckptreg._policy.report import FILLED, Action, KeyReport, Kind, LoadReport
from ckptreg._state.misfits import Misfit, lazy_shape, misfit, packed_misfit
from ckptreg._state.nesting import Nesting, is_nest, tensors_in
from ckptreg._state.objects import is_unused_lazy
from ckptreg._state.observed_load import ObservedLoad
from ckptreg._state.remapping import Remapped
from ckptreg._state.revive import is_tensor
from ckptreg._state.shards import local
from ckptreg._state.wrappers import Unwrapped

_BY_OWN_CODE = "by the module's own loading code"


class Fit:
    """What a load does with each key.

    At first the records go by keys and shapes alone. If the module has loading code of its own,
    ``revise`` then corrects them by what that did. The tools have only a state dict to compare
    with, and give no ``module``.

    Attributes:
        label: What messages call the module.
        entries: A record for each key of the module.
        rest: A record for each key of the file that the module lacks.
        misfits: The keys that both have, but whose stored value cannot go into the tensor.
        ties: The groups of keys that name one and the same tensor.
        nesting: The tensors that are inside containers in the state dict.
    """

    def __init__(
        self, weights: Remapped, target: Mapping[str, Any], module: Unwrapped | None = None
    ) -> None:
        self.weights, self.target, self.module, self.file = weights, target, module, weights.file
        self.label = "the model" if weights.name == "model" else repr(weights.name)
        self._tensors = module.tensors() if module else {}
        self._used: set[str] = set()  # The file's keys whose values loading code has passed on.
        self.misfits = self._find_misfits()
        self.entries = {key: self._entry(key) for key in target}
        self.rest = [
            replace(origin, action="unexpected")
            for key, origin in weights.origins.items()
            if key not in target
        ]
        self.nesting = Nesting(weights.values, target, None)
        self._follow_ties()

    def _find_misfits(self) -> dict[str, Misfit]:
        values, found = self.weights.values, {}
        lazy: dict[str, list[str]] = defaultdict(list)
        for key, ours in self.target.items():
            owner, _, leaf = key.rpartition(".")
            shape = None
            if leaf == "_extra_state":  # The module may keep anything there, of any shape.
                ours = None
            if self.module and is_unused_lazy(ours):
                lazy[owner].append(key)
                shape = lazy_shape(self.module.parts.get(owner), leaf)
            if key in self.weights.unusable and self.module:
                found[key] = Misfit(self.weights.unusable[key], withheld=True)
            elif key in values:
                packed = leaf == "_packed_params" or isinstance(ours, torch.ScriptObject)
                value = values[key]
                if problem := packed_misfit(value, ours) if packed else misfit(value, ours, shape):
                    found[key] = problem
        # A lazy layer of which only some tensors have a shape fails in its first forward pass.
        for keys in lazy.values():
            if unfilled := [key for key in keys if key in found or key not in values]:
                why = f"of no use without {unfilled[0]!r}"
                found |= {k: Misfit(why, why, withheld=True) for k in keys if k not in unfilled}
        return found

    def _entry(self, key: str) -> KeyReport:
        known = self.weights.origins.get(key) or self.weights.kept.get(key)
        entry = known or self._new(key, "missing")
        if not (problem := self.misfits.get(key)):
            return entry
        if problem.shapes and (plugin := self.weights.drops_mismatched):
            return replace(entry, action="kept", plugin=plugin, reason=problem.shapes)
        return replace(entry, action="mismatched", reason=problem.reason)

    def _new(self, key: str, action: Action) -> KeyReport:
        return KeyReport(key, None, action, module=self.weights.name)

    def _follow_ties(self) -> None:
        """Find the keys that name one tensor. If it is filled under one, it is under all."""
        places = defaultdict(list)
        for key, value in self.target.items():
            if isinstance(value, torch.Tensor) and not key.endswith("_extra_state"):
                place = None if is_unused_lazy(value) else memory_key(local(value))
                places[place or id(self._tensors.get(key, key))].append(key)
        self.ties = [keys for keys in places.values() if keys[1:]]
        for keys in self.ties:
            filled = [self.entries[key] for key in keys if self.entries[key].action in FILLED]
            origin = min(filled, key=lambda entry: entry.action == "upgraded", default=None)
            for key in keys:
                if origin and key != origin.key and key not in self.weights.values:
                    self.entries[key] = replace(self._new(key, "tied"), source=origin.source)

    def revise(self, observed: ObservedLoad) -> None:
        """Correct the records by what the module's own loading code did."""
        self.target, self._tensors = observed.after, observed.module.tensors()
        self._used = {key for key, value in observed.given.items() if observed.was_used(value)}
        self.misfits.update(observed.left_out)
        self.entries = {key: self._revised(key, observed) for key in self.target}
        self.nesting = Nesting(observed.given, self.target, observed)
        # An override may return a child's lists of keys, which lack the child's prefix.
        reported, rest = observed.unexpected, []
        for entry in (entry for entry in self.rest if entry.key not in self.target):
            key = entry.key
            unused = key not in self._used if reported is None else reported & _endings(key)
            rest.append(entry if unused else replace(entry, action="dropped", reason=_BY_OWN_CODE))
        known = {*self.entries, *self.weights.offered, *self.nesting.unexpected}
        new = sorted((reported or set()).difference(*map(_endings, known)))
        self.rest = rest + [self._new(key, "unexpected") for key in new]
        self._follow_ties()

    def _revised(self, key: str, observed: ObservedLoad) -> KeyReport:
        entry, value = self.entries.get(key) or self._entry(key), self.target[key]
        if is_unused_lazy(value) and is_unused_lazy(self.weights.values.get(key)):
            return entry
        if observed.took(key):
            self.misfits.pop(key, None)
            if entry.action in FILLED and entry.action != "tied":
                return entry
            origin = self.weights.wrong_shape.get(key, entry)
            return replace(origin, action="upgraded", reason=_BY_OWN_CODE)
        if key in observed.left_out:
            return self._entry(key)
        if entry.action in FILLED:
            reason = None if entry.action == "tied" else "the module did not take it"
            return replace(entry, action="missing", reason=reason)
        if entry.action == "missing" and observed.excuses(key) and self.kind(key) != "parameter":
            return replace(entry, action="kept", reason=_BY_OWN_CODE)
        return entry

    def renamed(self, names: Mapping[str, str]) -> Fit:
        """How the weights would fit under other keys."""
        trial = Fit(self.weights.renamed(names), self.target, self.module)
        for key, entry in self.entries.items():
            if trial.entries[key].action == "missing" and entry.action in ("kept", "upgraded"):
                trial.entries[key] = entry
        return trial

    def kind(self, key: str) -> Kind:
        if key in self._tensors:
            return "parameter" if isinstance(self._tensors[key], nn.Parameter) else "buffer"
        value = self.target[key]
        holds_weights = isinstance(value, torch.Tensor | torch.ScriptObject) or is_nest(key, value)
        return "parameter" if holds_weights and not key.endswith("_extra_state") else "other"

    def having(self, *actions: str) -> list[str]:
        """The keys whose records have one of these actions."""
        entries = (*self.entries.values(), *self._nested_entries(), *self.rest)
        return [entry.key for entry in entries if entry.action in actions]

    def _nested_entries(self) -> Iterator[KeyReport]:
        for key, tensors in self.nesting.missing.items():
            entry = self.weights.kept.get(key) or self._new(key, "missing")
            yield replace(entry, kind="parameter", elements=_size(tensors))
        yield from (self._new(key, "unexpected") for key in self.nesting.unexpected)

    def unused(self) -> dict[str, Any]:
        """The file's tensors that went nowhere, even if the module's code did not report that."""
        values, keys = self.weights.values, (entry.key for entry in self.rest)
        return {k: values[k] for k in keys if is_tensor(values.get(k)) and k not in self._used}

    def takes_anything(self) -> bool:
        """Whether any of the module's tensors is filled from one of the file's."""
        converted = any(entry.action == "dropped" for entry in self.rest)
        for key, value in self.target.items():
            entry = self.entries[key]
            from_file = entry.source or (converted and entry.action == "upgraded")
            # If the weights are in containers, a counter that is loaded beside them is no match.
            counts = not (self.nesting.missing and self.kind(key) == "other")
            if from_file and counts and entry.action in FILLED and not is_nest(key, value):
                return True
        return bool(self.nesting.filled)

    def report(self) -> LoadReport:
        repeats = {key for keys in self.ties for key in keys[1:]}
        own, inner = [], list(self._nested_entries())
        for key, entry in self.entries.items():
            value = self.target[key]
            size = 0 if key in repeats or key.endswith("_extra_state") else _size(value)
            if is_nest(key, value):  # The tensors that it misses have entries of their own.
                size -= sum(e.elements for e in inner if e.key.startswith(f"{key}."))
            own.append(replace(entry, kind=self.kind(key), elements=size))
        reported = {(entry.key, entry.source) for entry in own}
        dropped = [e for e in self.weights.dropped if (e.key, e.source) not in reported]
        entries = (*own, *inner, *dropped, *self.rest)
        filled = sum(entry.elements for entry in entries if entry.action in FILLED)
        return LoadReport(self.file, entries, filled, sum(entry.elements for entry in entries))


def _size(value: Any) -> int:
    return sum(tensor.numel() for tensor in tensors_in(value))


def _endings(key: str) -> set[str]:
    """What each module above a tensor calls it: ``a.b``, and ``b``."""
    parts = key.split(".")
    return {".".join(parts[start:]) for start in range(len(parts))}
