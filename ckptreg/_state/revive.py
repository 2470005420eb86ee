"""Turn a file's plain data back into the enums, arrays and objects that it was made from."""

from __future__ import annotations

import argparse
import enum
import functools
import pathlib
import sys
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable, Mapping
from types import SimpleNamespace
from typing import Any

import torch

from ckptreg._errors import CheckpointError, MismatchError, advice, warn
from ckptreg._formats.stored import Inert, StoredTensor
from ckptreg._formats.tensors import TensorReader
from ckptreg._state import objects
from ckptreg._state.plain import ATTRIBUTES, FACTORIES, KEY, Path, describe, function_name, is_code
from ckptreg._state.shards import is_sharded, sharded_like

ABSENT: Any = object()
_NO_CLASS = "can be rebuilt only if the live state has one in the same place"


class Unrevivable(MismatchError):
    """A stored value cannot be made into the object that it was. ``reason`` says why not."""

    reason = ""


class Reviver:
    """Undoes a ``Flattener``'s conversions. The live state fills in what no file can hold.

    A stored value's twin is the live value in the same place, or ``ABSENT``. Twins are only
    looked at: what comes back is made of new objects.
    """

    def __init__(self, name: str, notes: Iterable[tuple[Path, str, Any]] = ()) -> None:
        self.name, self.reader = name, TensorReader(name)
        self._notes = {tuple(path): (kind, detail) for path, kind, detail in notes}
        self._warned_of: set[Any] = set()
        self._find_class = functools.cache(objects.find_class)
        self._left_out: dict[Path, list[Any]] = defaultdict(list)
        for path, (kind, _) in self._notes.items():
            if kind == "function":
                self._left_out[path[:-1]].append(path[-1])

    def revive(self, stored: Any, live: Any, path: Path) -> Any:
        """The value that was saved at ``path``, with its tensors read. ``live`` is its twin."""
        kind, detail = self._notes.get(path, (None, None))
        if kind == "function":
            return self._function(None if live is ABSENT else live, path)
        if isinstance(stored, Inert):
            return self._object(stored, live, path)
        if isinstance(stored, dict):
            value = self._mapping(stored, live, path)
        elif type(stored) in (list, tuple):
            value = self._sequence(stored, live, path)
        elif isinstance(stored, set):
            value = {self._key(member, live, path) for member in stored}
        elif is_sharded(live) and tuple(live.shape) == tuple(getattr(stored, "shape", [-1])):
            return sharded_like(live, stored, self.reader)
        else:
            value = stored if type(stored) in (int, float, str) else self.reader.load(stored)
        if kind == "class" and detail != "defaultdict":  # Older files note that as a class.
            return self._instance(value, live, path, str(detail))
        return _converted(value, live, kind, detail)

    def _sequence(self, stored: Any, live: Any, path: Path) -> Any:
        twins = list(live) if isinstance(live, list | tuple | deque) else []
        twins += [ABSENT] * (len(stored) - len(twins))
        return type(stored)(self.revive(v, twins[i], (*path, i)) for i, v in enumerate(stored))

    def _mapping(self, stored: dict[Any, Any], live: Any, path: Path) -> Any:
        twins = vars(live) if isinstance(live, argparse.Namespace | SimpleNamespace) else live
        twins = twins if isinstance(twins, Mapping) else {}
        kind, factory = self._notes.get(path, (None, None))
        result = type(stored)()
        if isinstance(live, defaultdict):
            result = defaultdict(live.default_factory)
        elif kind == "defaultdict" or factory == "defaultdict":
            result = defaultdict(FACTORIES.get(str(factory)))
            if factory and factory not in FACTORIES:
                self._warn_once("factory", f"{describe(path)} comes back with no default_factory.")
        elif isinstance(stored, OrderedDict):
            vars(result).update(vars(stored))
        members: dict[Any, Any] = {key.value: key for key in twins if isinstance(key, enum.Enum)}
        make = getattr(result, "default_factory", None)
        for key, item in stored.items():
            own = members[key] if key in members else self._key(key, (), path)
            twin = twins[own] if own in twins else make() if make else ABSENT
            result[own] = self.revive(item, twin, (*path, key))
        for key in self._left_out.get(path, ()):
            if key in twins:
                result[key] = self._function(twins[key], (*path, key))
        return result

    def _function(self, live: Any, path: Path) -> Any:
        """Keep the live function, since no file holds code. Warn if the run had another."""
        name = self._notes[path][1]
        if name and name != function_name(live):
            self._warn_once(
                describe(path),
                f"{describe(path)} was the function {name!r} when {self.name} was saved, and stays "
                f"{function_name(live) or live!r}. If training sets it, set it before the resume.",
            )
        return live

    def _key(self, key: Any, live: Any, path: Path) -> Any:
        """A mapping's key or a set's member, which may have been an enum's member or a path."""
        if (*path, KEY, key) not in self._notes:
            return key
        twin = next(iter(live), ABSENT) if isinstance(live, set | frozenset) else ABSENT
        return self.revive(key, twin, (*path, KEY, key))

    def _instance(self, value: Any, live: Any, path: Path, name: str) -> Any:
        """Give plain data the class that it had: an enum, a named tuple or another container."""
        if objects.is_named(type(value), name):
            return value
        kind = type(live) if objects.is_named(type(live), name) else self._find_class(name)
        if kind is None or not (kind is type(live) or objects.may_convert(kind)):
            if type(live) is type(value):  # The program now keeps plain data here.
                return value
            if "." in name:
                raise self._refusal(path, name, _NO_CLASS)
            # Older files give a class without its module, which may not be enough to find it.
            self._warn_once(name, f"{describe(path)} was a {name}, and comes back as plain data.")
            return value
        _, attributes = self._notes.get((*path, ATTRIBUTES), (None, {}))
        try:
            return objects.convert(kind, value, live, attributes)
        except Exception as error:
            raise self._refusal(path, name, f"refused the stored value ({error!r})") from error

    def _object(self, stored: Inert, live: Any, path: Path) -> Any:
        """Rebuild an object from its parts. Its class is the twin's, or a harmless one."""
        name = stored.name
        # torch.save stores a copy of the optimizer inside an object that drives it, and the
        # reader stands in for a reference to an enclosing object with a name in angle brackets.
        reference = isinstance(live, torch.optim.Optimizer) or name.startswith("<a reference")
        if is_code(live) or (reference and live is not ABSENT):
            return live
        if isinstance(live, Inert):  # One file is being compared with another.
            return self.reader.load(stored)
        if objects.is_unused_lazy(stored) and objects.is_unused_lazy(live):
            return live
        kind: type | None = type(live)
        has_twin = objects.is_named(type(live), name)
        if not has_twin:
            kind, ours = self._find_class(name), path in self._notes
            # No file holds code, so only a twin could supply the object's functions.
            had_functions = any(at[: len(path)] == path for at in self._left_out)
            if kind is None or had_functions or not objects.may_put_together(kind, ours=ours):
                raise self._refusal(path, name, _NO_CLASS)
        try:
            twin = objects.take_apart(live) if has_twin else None
            if has_twin and twin is None and not objects.may_put_together(kind, ours=False):
                raise TypeError("it has its own way of being pickled")
            return objects.put_together(kind, self._mapping(stored, twin, path), twin)
        except (CheckpointError, MemoryError):
            raise
        except Exception as error:
            raise self._refusal(path, name, f"refused the stored value ({error!r})") from error

    def _refusal(self, path: Path, name: str, why: str) -> Unrevivable:
        error = Unrevivable(
            f"{describe(path)} in {self.name} is a {name}, which {why}."
            + advice(f" To go on without {path[0]!r}, pass skip=[{path[0]!r}].")
        )
        error.reason = f"made from a {name}, which {why}"
        return error

    def _warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned_of:
            self._warned_of.add(topic)
            warn(message)


def _converted(value: Any, live: Any, kind: str | None, detail: Any) -> Any:
    """A value in the form that its note names. Other programs' files go by the live value."""
    if isinstance(value, dict) and (kind == "namespace" or isinstance(live, argparse.Namespace)):
        plain = isinstance(live, SimpleNamespace)
        return SimpleNamespace(**value) if plain else argparse.Namespace(**value)
    if type(value) in (list, tuple):
        if kind == "deque" or isinstance(live, deque):
            return deque(value, detail if kind == "deque" else live.maxlen)
        if hasattr(live, "_fields") and len(live) == len(value):
            return type(live)(*value)
    numpy = sys.modules.get("numpy")
    if kind is None and numpy and isinstance(live, numpy.ndarray) and is_tensor(value):
        return value.numpy()
    if kind in ("array", "scalar"):
        import numpy as np

        array = np.array(value.numpy() if isinstance(value, torch.Tensor) else value, dtype=detail)
        return array if kind == "array" else array[()]
    if isinstance(value, str) and (kind == "path" or isinstance(live, pathlib.PurePath)):
        return type(live)(value) if isinstance(live, pathlib.PurePath) else pathlib.Path(value)
    if isinstance(value, torch.Tensor) and isinstance(live, torch.Tensor):
        value = value.detach().to(live.device)
        learns = live.requires_grad and (value.is_floating_point() or value.is_complex())
        if type(live) is torch.nn.Parameter:
            return torch.nn.Parameter(value, learns)
        return value.requires_grad_(learns)
    return value


def is_tensor(value: Any) -> bool:
    return isinstance(value, StoredTensor | torch.Tensor)
