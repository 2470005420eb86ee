"""From stored data to what a live object expects to be given."""

from __future__ import annotations

import argparse
import enum
import pathlib
import sys
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from ckptreg._errors import MismatchError, warn
from ckptreg._formats.stored import Inert, StoredTensor
from ckptreg._formats.tensors import TensorReader
from ckptreg._state.plain import Path, describe, is_function
from ckptreg._state.shards import is_sharded, sharded_like

ABSENT: Any = object()


class Reviver:
    """Undoes a ``Flattener``'s conversions. The live state fills in what no file can hold."""

    def __init__(self, name: str, notes: Iterable[tuple[Path, str, Any]] = ()) -> None:
        self.name, self.reader = name, TensorReader(name)
        self._notes = {tuple(path): (kind, detail) for path, kind, detail in notes}
        self._told: set[Any] = set()
        self._left_out: dict[Path, list[Any]] = defaultdict(list)
        for path, (kind, _) in self._notes.items():
            if kind == "function":
                self._left_out[path[:-1]].append(path[-1])

    def revive(self, stored: Any, live: Any, path: Path) -> Any:
        value = self._revived(stored, live, path)
        kind, name = self._notes.get(path, (None, None))
        if kind == "class" and type(value).__name__ != name:
            if type(live).__name__ == name:
                return type(live)(value)
            if name not in self._told:
                self._told.add(name)
                warn(f"{describe(path)} was a {name}, and comes back as a {type(value).__name__}.")
        return value

    def _revived(self, stored: Any, live: Any, path: Path) -> Any:
        kind, detail = self._notes.get(path, (None, None))
        if kind == "function":
            return None if live is ABSENT else live
        if isinstance(stored, Inert):
            return self._instead_of(stored, live, path)
        if isinstance(stored, dict):
            return self._mapping(stored, live, path, namespace=kind == "namespace")
        if type(stored) in (list, tuple):
            twins = list(live) if isinstance(live, list | tuple) else []
            twins += [ABSENT] * (len(stored) - len(twins))
            items = [self.revive(item, twins[i], (*path, i)) for i, item in enumerate(stored)]
            if kind == "deque" or isinstance(live, deque):
                return deque(items, detail if kind else live.maxlen)
            if hasattr(live, "_fields") and len(live) == len(items):
                return type(live)(*items)
            value = type(stored)(items)
        elif is_sharded(live) and tuple(live.shape) == tuple(getattr(stored, "shape", [-1])):
            return sharded_like(live, stored, self.reader)
        else:
            value = stored if type(stored) in (int, float, str) else self.reader.load(stored)
        return _converted(value, live, kind, detail)

    def _mapping(self, stored: dict[Any, Any], live: Any, path: Path, *, namespace: bool) -> Any:
        twins = vars(live) if isinstance(live, argparse.Namespace) else live
        twins = twins if isinstance(twins, Mapping) else {}
        result = type(stored)()
        if isinstance(live, defaultdict):
            result = defaultdict(live.default_factory)
        elif isinstance(stored, OrderedDict):
            vars(result).update(vars(stored))
        members: dict[Any, Any] = {key.value: key for key in twins if isinstance(key, enum.Enum)}
        for key, item in stored.items():
            own: Any = members.get(key, key)
            result[own] = self.revive(item, twins.get(own, ABSENT), (*path, key))
        for key in self._left_out.get(path, ()):
            if key in twins:
                result[key] = twins[key]
        if namespace or isinstance(live, argparse.Namespace):
            return argparse.Namespace(**result)
        return result

    def _instead_of(self, inert: Inert, live: Any, path: Path) -> Any:
        what = f"{describe(path)} in {self.name} is a {inert.name}, which only its code can rebuild"
        if live is ABSENT:
            raise MismatchError(f"{what}. To go on without it, pass skip=[{path[0]!r}].")
        if not is_function(live):
            warn(f"{what}. The live value stays.")
        return live


def _converted(value: Any, live: Any, kind: str | None, detail: Any) -> Any:
    numpy = sys.modules.get("numpy")
    if kind is None and numpy and isinstance(live, numpy.ndarray):
        kind, detail = ("array", live.dtype) if isinstance(value, torch.Tensor) else (None, None)
    if kind in ("array", "scalar"):
        import numpy as np

        array = np.array(value.numpy() if isinstance(value, torch.Tensor) else value, dtype=detail)
        return array if kind == "array" else array[()]
    if isinstance(value, str) and (kind == "path" or isinstance(live, pathlib.PurePath)):
        return pathlib.Path(value)
    if isinstance(value, torch.Tensor) and getattr(live, "requires_grad", False):
        return (
            torch.nn.Parameter(value)
            if type(live) is torch.nn.Parameter
            else value.requires_grad_()
        )
    return value


def is_tensor(value: Any) -> bool:
    return isinstance(value, StoredTensor | torch.Tensor)
