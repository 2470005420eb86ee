"""How well remapped weights fit a module: the report, and whether that is good enough."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import torch

from ckptreg._errors import MismatchError, listing, warn
from ckptreg._formats.stored import StoredTensor
from ckptreg._policy.keys import aligning_rule
from ckptreg._policy.report import FILLED, KeyReport, LoadReport
from ckptreg._policy.weights import Purpose
from ckptreg._state.nesting import Nesting
from ckptreg._state.remapping import Remapped
from ckptreg._state.revive import is_tensor
from ckptreg._state.shards import local

_UPGRADED = "by the module's own loading code"


class Fit:
    """A record for each key of a module (``entries``) and each left over in the file (``rest``)."""

    def __init__(
        self,
        weights: Remapped,
        target: Mapping[str, Any],
        name: str,
        file: str,
        buffers: Collection[str] = (),
    ) -> None:
        self._buffers = buffers
        self._weights, self._target, self._name, self._file = weights, target, name, file
        self.entries = {key: self._entry(key) for key in target}
        self.rest = [
            replace(origin, action="unexpected")
            for key, origin in weights.origins.items()
            if key not in target
        ]
        self.nesting = Nesting(weights.values, target)
        self._inner = [
            weights.kept.get(key) or KeyReport(key, None, action, module=name)
            for key, action in self.nesting.gaps
        ]
        self.ties = _ties(target)
        self._upgraded = False
        self._fill_ties()

    def _entry(self, key: str) -> KeyReport:
        if key not in self._weights.values:
            return self._weights.kept.get(key) or KeyReport(key, None, "missing", module=self._name)
        origin = self._weights.origins[key]
        problem = _misfit(self._weights.values[key], self._target[key])
        return replace(origin, action="mismatched", reason=problem) if problem else origin

    def _fill_ties(self) -> None:
        for keys in self.ties:
            if filled := next((k for k in keys if self.entries[k].action in FILLED), None):
                for key in keys:
                    if self.entries[key].action in ("missing", "kept"):
                        source = self.entries[filled].source
                        self.entries[key] = KeyReport(key, source, "tied", module=self._name)

    def having(self, *actions: str) -> list[str]:
        entries = (*self.entries.values(), *self._inner, *self.rest)
        return [entry.key for entry in entries if entry.action in actions]

    def account(self, key: str, reason: str) -> None:
        self.entries[key] = replace(self.entries[key], action="kept", reason=reason)

    def revise(self, missing: Collection[str], unexpected: Collection[str]) -> None:
        """Take in what ``load_state_dict`` said, after the module's own code has had its turn."""
        for key, entry in self.entries.items():
            if key in missing and entry.action in FILLED:
                self.entries[key] = replace(entry, action="missing")
            elif key not in missing and entry.action in ("missing", "mismatched"):
                self.entries[key] = replace(entry, action="upgraded", reason=_UPGRADED)
        known = {entry.key for entry in self.rest}
        self._upgraded = bool(known - set(unexpected))
        self.rest = [
            entry if entry.key in unexpected else replace(entry, action="dropped", reason=_UPGRADED)
            for entry in self.rest
        ]
        known |= {entry.key for entry in self._inner}
        new = (key for key in unexpected if key not in known)
        self.rest += [KeyReport(key, None, "unexpected", module=self._name) for key in new]
        self._fill_ties()

    def report(self) -> LoadReport:
        repeats = {key for keys in self.ties for key in keys[1:]}
        sizes = {
            key: value.numel()
            for key, value in self._target.items()
            if isinstance(value, torch.Tensor) and key not in repeats
            if not torch.nn.parameter.is_lazy(value)
        }
        filled = sum(size for key, size in sizes.items() if self.entries[key].action in FILLED)
        told = {(entry.key, entry.source) for entry in self.entries.values()}
        dropped = [e for e in self._weights.dropped if (e.key, e.source) not in told]
        own = [
            replace(
                e,
                elements=sizes.get(key, 0),
                kind="buffer"
                if key in self._buffers
                else "other"
                if key.endswith("_extra_state")
                else "parameter",
            )
            for key, e in self.entries.items()
        ]
        entries = (*own, *self._inner, *dropped, *self.rest)
        filled += sum(self.nesting.found)
        return LoadReport(self._file, entries, filled, sum(sizes.values()) + self.nesting.total)

    def judge(self, purpose: Purpose, *, strict: bool) -> None:
        """Raise unless this load may go ahead."""
        what = "the model" if self._name == "model" else repr(self._name)
        mismatched = [entry for entry in self.entries.values() if entry.action == "mismatched"]
        matched = len(self.nesting.found) + sum(
            entry.action in FILLED and entry.source is not None
            for key, entry in self.entries.items()
            if isinstance(self._target[key], torch.Tensor) or not self.nesting.total
        )
        hint = self._hint(purpose, matched)
        if self._target and not (matched or self._upgraded or (mismatched and strict)):
            keys = f"The file has {listing(self._weights.values, 3)}"
            hint = hint or f"{keys}, where {what} has {listing(self._target, 3)}."
            count = len(self._weights.values)
            raise MismatchError(
                f"none of the {count} tensors in {self._file} match {what}.\n{hint}"
            )
        problems = [f"{entry.key!r} is {entry.reason}" for entry in mismatched[:6]]
        problems += [f"and {len(mismatched) - 6} more"] if mismatched[6:] else []
        way_out = "To keep the model's own values for these, add the plugin 'drop_mismatched'."
        if purpose != "init":
            found = {kind: self.having(kind) for kind in ("missing", "unexpected")}
            problems += [f"{kind}: {listing(keys)}" for kind, keys in found.items() if keys]
            way_out = (
                f"If the model was changed on purpose, add a plugin with when=[{purpose!r}] that "
                "accounts for these keys, or pass strict=False. To start anew, use init_from."
            )
        if problems and strict:
            lines = [f"{self._file} does not fit {what}:", *(f"  {p}" for p in problems)]
            raise MismatchError("\n".join([*lines, hint or way_out]))
        if hint:
            warn(f"Only {matched} tensors in {self._file} match {what}. {hint}")

    def _hint(self, purpose: Purpose, matched: int) -> str:
        left_over = self.having("unexpected")
        rules, count = aligning_rule(left_over, set(self.having("missing")))
        if count <= matched:
            return ""
        plugin = {"type": "rename", "rules": rules} | (
            {} if purpose == "init" else {"when": [purpose]}
        )
        how_many = f"All {count}" if count == len(self._weights.values) else f"{count} more"
        return f"{how_many} would match with: {json.dumps(plugin, ensure_ascii=False)}"


def _misfit(source: Any, target: Any) -> str | None:
    """Why ``target.copy_(source)`` would fail, or lose more than precision."""
    if not isinstance(target, torch.Tensor) or torch.nn.parameter.is_lazy(target):
        return None
    if not is_tensor(source):
        return f"a {type(source).__name__} in the file, but a tensor in the model"
    shape, wanted = tuple(source.shape), tuple(target.shape)
    if shape != wanted and (shape, wanted) != ((1,), ()):  # Before torch 0.4, scalars were 1-D.
        return f"{shape} in the file, but {wanted} in the model"
    if _kind(source) != _kind(target) and (_kind(source), _kind(target)) != ("dense", "complex"):
        return f"{_kind(source)} in the file, but {_kind(target)} in the model"
    return None


def _kind(tensor: StoredTensor | torch.Tensor) -> str:
    if isinstance(tensor, StoredTensor):
        kind = "dense" if tensor.kind == "sharded" else tensor.kind
    elif tensor.is_meta or tensor.is_quantized:
        kind = "meta" if tensor.is_meta else "quantized"
    else:
        kind = "dense" if tensor.layout == torch.strided else str(tensor.layout).split(".")[1]
    return "complex" if kind == "dense" and "complex" in str(tensor.dtype) else kind


def _ties(target: Mapping[str, Any]) -> list[list[str]]:
    """The groups of keys that name one and the same tensor."""
    places = defaultdict(list)
    for key, value in target.items():
        if isinstance(value, torch.Tensor) and not torch.nn.parameter.is_lazy(value):
            value = local(value)
            if value.layout == torch.strided and value.numel() and not value.is_meta:
                places[value.device, value.data_ptr(), value.shape, value.stride()].append(key)
    return [keys for keys in places.values() if keys[1:]]
