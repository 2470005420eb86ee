"""A fresh copy of a plugin for each trial, even of one that holds a file, a lock or a client."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Iterator
from types import MemberDescriptorType
from typing import Any


def copy_of(spec: Any) -> Any:
    """A deep copy, in which any object that refuses to be copied is shared with the original."""
    if inspect.ismodule(spec):
        return spec
    if _can_copy(spec, {}):
        return copy.deepcopy(spec)
    if isinstance(spec, dict):
        return copy.deepcopy(spec, _refusers(spec, {}))
    # Filled in by hand, since the plugin's own `__getstate__` may be what refuses.
    kind: Any = type(spec)
    fresh, attributes = kind.__new__(kind), dict(_attributes(spec))
    memo = {id(spec): fresh}
    for name, value in copy.deepcopy(attributes, _refusers(attributes, memo)).items():
        object.__setattr__(fresh, name, value)
    return fresh


def _refusers(container: Any, memo: dict[int, Any]) -> dict[int, Any]:
    """Enter in a memo for ``deepcopy`` each member that has to stand for itself."""
    pending, seen = [container], set()
    while pending:
        value = pending.pop()
        if id(value) in seen or _can_copy(value, memo):
            continue
        seen.add(id(value))
        if isinstance(value, dict):
            pending += [*value, *value.values()]
        elif isinstance(value, list | tuple | set):
            pending += value
        else:
            memo[id(value)] = value
    return memo


def _can_copy(value: Any, memo: dict[int, Any]) -> bool:
    try:
        copy.deepcopy(value, dict(memo))
    except Exception:  # Each kind of object refuses with an error of its own choice.
        return False
    return True


def _attributes(plugin: Any) -> Iterator[tuple[str, Any]]:
    yield from getattr(plugin, "__dict__", {}).items()
    for name, slot in inspect.getmembers(type(plugin)):
        if isinstance(slot, MemberDescriptorType) and name[:2] != "__" and hasattr(plugin, name):
            yield name, getattr(plugin, name)
