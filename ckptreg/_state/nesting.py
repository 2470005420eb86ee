"""Pair up the tensors of a module whose state dict has dicts and lists inside it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from ckptreg._state.casts import cast_problem, same
from ckptreg._state.observed_load import ObservedLoad


class Nesting:
    """The tensors below the top level of a state dict, under dotted keys.

    ``filled`` and ``missing`` divide the module's, and ``unexpected`` has the file's that went
    nowhere. A whole branch that only one side has is one key there, with all of its tensors.
    """

    def __init__(
        self, stored: Mapping[str, Any], target: Mapping[str, Any], observed: ObservedLoad | None
    ) -> None:
        self.filled: list[torch.Tensor] = []
        self.missing: dict[str, list[torch.Tensor]] = {}
        self.unexpected: dict[str, list[torch.Tensor]] = {}
        self.bad_casts: dict[str, str] = {}
        self._observed = observed
        for key, ours in target.items():
            if is_nest(key, ours) and key in stored:
                self._walk(stored[key], ours, observed.before.get(key) if observed else ours, key)

    def _walk(self, stored: Any, now: Any, before: Any, path: str) -> None:
        if path.endswith("_extra_state") or torch.nn.parameter.is_lazy(now):
            return
        if isinstance(now, torch.Tensor):
            if problem := cast_problem(stored, now, before=before):
                self.bad_casts[path] = problem
            # Without a load to look at, a tensor that the file has is taken to fit.
            taken = same(now, stored) if self._observed else isinstance(stored, torch.Tensor)
            if taken or not same(now, before):
                self.filled.append(now)
            else:
                self.missing[path] = [now]
            return
        theirs, ours, old = _members(stored), _members(now), _members(before)
        for key, value in ours.items():
            tensors = list(tensors_in(value))
            if key not in theirs and tensors and same(value, old.get(key)):
                self.missing[f"{path}.{key}"] = tensors
            else:
                self._walk(theirs.get(key), value, old.get(key), f"{path}.{key}")
        for key in (key for key in theirs if key not in ours):
            tensors = list(tensors_in(theirs[key]))
            if tensors and not (self._observed and all(map(self._observed.was_used, tensors))):
                self.unexpected[f"{path}.{key}"] = tensors


def is_nest(key: str, value: Any) -> bool:
    """Whether a state dict's entry is a container of tensors, rather than one value."""
    if isinstance(value, torch.Tensor) or key.endswith("_extra_state"):
        return False
    return next(tensors_in(value), None) is not None


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor) and not torch.nn.parameter.is_lazy(value):
        yield value
    for key, member in _members(value).items():
        if not str(key).endswith("_extra_state"):
            yield from tensors_in(member)


def _members(value: Any) -> Mapping[Any, Any]:
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    return value if isinstance(value, Mapping) else {}
