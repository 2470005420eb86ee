"""Turn state dicts into plain data, which ``torch.load(weights_only=True)`` can open.

Each conversion is noted in the file's header, so that ``revive`` can undo it.
"""

from __future__ import annotations

import argparse
import dataclasses
import enum
import functools
import inspect
import logging
import os
import sys
import types
import weakref
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch

from ckptreg import _torch_private
from ckptreg._errors import ConfigError
from ckptreg._formats.encoding import AsPickled, EmptyBytes
from ckptreg._formats.stored import Inert, StoredTensor
from ckptreg._state.objects import attributes_of, class_name, is_wrapper_tensor, take_apart
from ckptreg._state.shards import is_sharded

Path = tuple[Any, ...]

_SAME = {str, float, bool, type(None), complex, torch.dtype, torch.device, torch.Size}
_SAME |= {EmptyBytes, StoredTensor, AsPickled}
_CONTAINERS = (Mapping, tuple, list, set, frozenset, bytearray, types.SimpleNamespace)
_SIMPLE = (str, int, float, bool, type(None))
_MAX_DEPTH = 100
_MAX_BITS = 2000  # `weights_only` reads integers of up to 255 bytes.
_LEFT_OUT = object()

# In a note's path, this comes before a mapping's key or a set's member that was itself converted.
KEY = "<key>"
ATTRIBUTES = "<attributes>"
FACTORIES = {
    kind.__name__: kind for kind in (bool, dict, float, int, list, set, str, deque, Counter)
}


def is_code(value: Any) -> bool:
    """Whether this is a part of the program, which a resume keeps, and not of its state."""
    kinds = (functools.partial, staticmethod, weakref.WeakMethod, type, logging.Logger)
    return inspect.isroutine(value) or inspect.ismodule(value) or isinstance(value, kinds)


def function_name(value: Any) -> str | None:
    value = value.func if isinstance(value, functools.partial) else value
    return getattr(value, "__name__", None) if inspect.isroutine(value) else None


def describe(path: Path) -> str:
    return str(path[0]) + "".join(f"[{key!r}]" for key in path[1:])


class Flattener:
    """Copies containers and converts what is in them. Tensors are shared, not copied.

    Values under the ``state`` names have to go back into live objects, so each conversion there
    is listed in ``notes``, and one that could not be undone is refused. If ``state`` maps the
    names to their objects, references from one object's state to another object are left out.
    """

    def __init__(self, state: Collection[str] = ()) -> None:
        self._state = state
        self._saved = {*map(id, state.values())} if isinstance(state, Mapping) else set()
        self.notes: list[tuple[Path, str, Any]] = []
        self.sharded = False

    def payload(self, payload: Mapping[str, Any]) -> dict[str, Any]:
        return self._mapping(payload, ())

    def plain(self, value: Any, path: Path) -> Any:
        kind = type(value)
        if kind in _SAME:
            return value
        if kind is int and value.bit_length() < _MAX_BITS:
            return value
        if isinstance(value, torch.Tensor):
            return self._tensor(value, path)
        if len(path) > _MAX_DEPTH:
            raise _unstorable(path[:4], "it contains itself, or is nested too deep")
        if kind is dict or kind is OrderedDict or kind is Inert:
            return self._mapping(value, path)
        if id(value) in self._saved and path[1:] and path[0] in self._state:
            return self._leave_out(value, path)
        if kind is list or kind is tuple:
            return kind(self._items(value, path))
        if kind.__module__.startswith("omegaconf."):  # Unresolved, as it was written.
            self._note(path, "class", class_name(kind))
            return self.plain(sys.modules["omegaconf"].OmegaConf.to_container(value), path)
        if kind is defaultdict:
            known = (name for name, made in FACTORIES.items() if made is value.default_factory)
            self._note(path, "defaultdict", next(known, value.default_factory and "other"))
        elif kind not in (set, Counter) and isinstance(value, _CONTAINERS):
            self._note(path, "class", class_name(kind))
            # Other attributes, such as a config's link to its parent, are taken from the live one.
            simple = {k: v for k, v in attributes_of(value).items() if type(v) in _SIMPLE}
            if simple:
                self._note((*path, ATTRIBUTES), "attributes", simple)
        if isinstance(value, Mapping):
            return self._mapping(value, path)
        if isinstance(value, list | tuple | deque):
            items = self._items(value, path)
            if isinstance(value, deque):
                self._note(path, "deque", value.maxlen)
            return tuple(items) if isinstance(value, tuple) else items
        if isinstance(value, set | frozenset):
            return {self._key(item, path) for item in value}
        return self._other(value, path)

    def _items(self, value: Iterable[Any], path: Path) -> list[Any]:
        items = (self.plain(item, (*path, i)) for i, item in enumerate(value))
        return [None if item is _LEFT_OUT else item for item in items]

    def _mapping(self, value: Mapping[Any, Any], path: Path) -> dict[Any, Any]:
        result: dict[Any, Any] = Counter() if isinstance(value, Counter) else {}
        result = Inert() if isinstance(value, Inert) else result
        if isinstance(value, OrderedDict):
            versions = _torch_private.versions(value)
            versions = self._mapping(versions, (*path, "_metadata")) if versions else {}
            result = _torch_private.with_versions({}, versions)
        for key, item in value.items():
            key = key if type(key) is str else self._key(key, path)
            if (item := self.plain(item, (*path, key))) is not _LEFT_OUT:
                result[key] = item
        return result

    def _key(self, key: Any, path: Path) -> Any:
        if isinstance(key, tuple):
            return tuple(self._key(part, path) for part in key)
        result = Flattener().plain(key, path or ("payload",))
        if not isinstance(result, str | int | float | bytes | None):
            raise _unstorable(path or ("payload",), f"one of its keys is a {type(key).__name__}")
        if path and isinstance(key, enum.Enum):
            self._note((*path, KEY, result), "class", class_name(type(key)))
        elif path and isinstance(key, os.PathLike):
            self._note((*path, KEY, result), "path")
        return result

    def _tensor(self, tensor: torch.Tensor, path: Path) -> Any:
        if type(tensor) is not torch.Tensor or tensor.requires_grad:
            if torch.nn.parameter.is_lazy(tensor):
                return self._object(tensor, path)
            tensor = tensor.detach()
            if is_sharded(tensor):
                self.sharded = True
                return tensor
            if is_wrapper_tensor(tensor):
                return self._object(tensor, path)
            tensor = tensor.as_subclass(torch.Tensor)
        if tensor.is_meta or tensor.is_nested:
            raise _unstorable(path, "it is a meta or a nested tensor")
        if tensor.is_conj() or tensor.is_neg():
            return tensor.resolve_conj().resolve_neg()
        return tensor

    def _other(self, value: Any, path: Path) -> Any:
        numpy, in_state = sys.modules.get("numpy"), path[0] in self._state
        if numpy and isinstance(value, numpy.ndarray | numpy.generic):
            return self._numpy(value, path)
        if isinstance(value, enum.Enum):
            self._note(path, "class", class_name(type(value)))
            return self.plain(value.value, path)
        if isinstance(value, bytes | bytearray):
            return bytes(value) or EmptyBytes()
        for kind in (str, float, int):
            if isinstance(value, kind) and type(value) is not kind:
                return self.plain(kind(value), path)
        if isinstance(value, os.PathLike):
            self._note(path, "path")
            return os.fsdecode(value)
        if isinstance(value, argparse.Namespace | types.SimpleNamespace):
            if isinstance(value, argparse.Namespace):
                self._note(path, "namespace")
            return self._mapping(vars(value), path)
        # As torch does for its own schedulers, the optimizer that an object drives is left out.
        driven = isinstance(value, torch.optim.Optimizer) and path[-1] == "optimizer"
        if in_state and (is_code(value) or driven):
            return self._leave_out(value, path)
        if not in_state and not isinstance(value, type):  # A config, which only people read.
            if dataclasses.is_dataclass(value):
                fields = dataclasses.fields(value)
                return self._mapping({f.name: getattr(value, f.name) for f in fields}, path)
            if callable(getattr(value, "to_dict", None)):
                return self.plain(value.to_dict(), path)
        return self._object(value, path)

    def _object(self, value: Any, path: Path) -> dict[str, Any]:
        why = f"it is a {class_name(type(value))}"
        if path[0] not in self._state:  # No live object will be there to say what it was.
            raise _unstorable(path, why)
        if isinstance(value, torch.nn.Module | torch.optim.Optimizer):
            raise ConfigError(
                f"{describe(path)} cannot be stored in a checkpoint: {why}. Give it a name of its "
                "own in the Checkpointer's state. Nothing was written."
            )
        try:
            parts = take_apart(value)
        except Exception as error:
            raise _unstorable(path, f"{why}, which cannot be pickled ({error})") from error
        if parts is None:
            raise _unstorable(path, why)
        self._note(path, "object")
        return self._mapping(parts, path)

    def _leave_out(self, value: Any, path: Path) -> Any:
        self._note(path, "function", function_name(value))
        return _LEFT_OUT

    def _numpy(self, value: Any, path: Path) -> Any:
        kind, array = value.dtype.kind, isinstance(value, sys.modules["numpy"].ndarray)
        if kind not in "biufcUSO" or value.dtype.char in "gG":
            raise _unstorable(path, f"torch has no counterpart of numpy's {value.dtype}")
        self._note(path, "array" if array else "scalar", value.dtype.str)
        if not array or kind in "USO" or (kind == "u" and value.size and value.max() >= 2**63):
            return self.plain(value.tolist(), path)
        # torch 2.0 has no unsigned type but uint8.
        native = "int64" if kind == "u" and value.itemsize > 1 else value.dtype.newbyteorder("=")
        return torch.from_numpy(value.astype(native, order="C", subok=False))

    def _note(self, path: Path, kind: str, detail: Any = None) -> None:
        if path[0] in self._state:
            self.notes.append((path, kind, detail))


def _unstorable(path: Path, why: str) -> ConfigError:
    return ConfigError(
        f"{describe(path)} cannot be stored in a checkpoint: {why}. Turn it into tensors, numbers, "
        "strings, lists or dicts. Nothing was written."
    )
