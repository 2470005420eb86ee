"""From a pickle's description of objects to plain data."""

from __future__ import annotations

from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from ckptreg._formats import numpy_objects, torch_objects
from ckptreg._formats.limits import MAX_DEPTH, Budget, LimitError, MalformedError, check_collisions
from ckptreg._formats.pickles import DICT, PERSISTENT, Call, Name, raw
from ckptreg._formats.stored import Inert, Storage, StoredTensor, TorchValue

_ATOMS = {float, bool, type(None)}
_MAPPINGS: dict[str, type[dict[Any, Any]]] = {
    "builtins.dict": dict,
    "collections.defaultdict": dict,
    "collections.OrderedDict": OrderedDict,
    "collections.Counter": Counter,
}
_COLLECTIONS: dict[str, Callable[[Iterable[Any]], Any]] = {
    "builtins.list": list,
    "builtins.tuple": tuple,
    "builtins.set": set,
    "builtins.frozenset": frozenset,
    "collections.deque": list,
}
_MAX_KEY_TEXT = 1000
_NAMESPACES = {"Namespace", "SimpleNamespace"}
_EMPTY_CONFIGS = {"CfgNode", "ConfigDict", "EasyDict", "AttributeDict"}
# Config classes, by package, and the attribute that holds their content. The others lead back to
# the parent, and from there to the whole config.
_CONTENT = {"omegaconf": ("_content", "_val"), "ml_collections": ("_fields", "_value")}
_MM_CONFIGS = {"mmengine.config.config.Config", "mmcv.utils.config.Config"}


class Interpreter:
    """Turns one file's parsed pickles into plain data, within the limits.

    ``persistent`` resolves a persistent id, and ``nested`` parses a storage that was pickled as
    a little file of its own. ``scripted`` lists the state of each TorchScript class.
    """

    def __init__(
        self,
        budget: Budget,
        persistent: Callable[[Any], Any],
        nested: Callable[[bytes], Any] | None = None,
        scripted: Mapping[str, set[str]] | None = None,
    ) -> None:
        self._persistent, self._nested, self._scripted = persistent, nested, scripted or {}
        self.budget = budget
        self._done: dict[int, tuple[Any, int, int, int, Any]] = {}
        self._open: set[int] = set()
        self._deepest = 0

    def plain(self, node: Any) -> Any:
        kind, budget = type(node), self.budget
        budget.values -= 1
        if kind is int:
            budget.bytes -= node.bit_length() >> 3
            return node
        if kind is str or kind is bytes:
            budget.bytes -= len(node)
            return node
        if kind in _ATOMS:
            return node
        if kind is Name:
            budget.bytes -= len(node.path)
            return torch_objects.constant(node.path) or Inert(__inert__=node.path)
        if id(node) in self._open:
            return Inert(__inert__="<a reference to an object around this one>")
        depth = len(self._open) + 1
        if id(node) in self._done:
            # Shared, so it costs nothing here; but whoever walks the result pays each time.
            result, values, size, height, _ = self._done[id(node)]
            budget.spend(values, size)
            self._deepest = max(self._deepest, depth + height)
        else:
            if depth > MAX_DEPTH:
                raise LimitError(f"its values are nested more than {MAX_DEPTH} deep")
            values, size, deepest, self._deepest = budget.values, budget.bytes, self._deepest, depth
            self._open.add(id(node))
            result = self._call(node) if kind is Call else kind([self.plain(v) for v in node])
            self._open.remove(id(node))
            cost = (values - budget.values, size - budget.bytes, self._deepest - depth)
            self._done[id(node)] = (result, *cost, node)  # The node keeps its id from reuse.
            self._deepest = max(self._deepest, deepest)
            budget.spend()
        if self._deepest > MAX_DEPTH:
            raise LimitError(f"its values are nested more than {MAX_DEPTH} deep")
        return result

    def _usual_tensor(self, call: Call) -> StoredTensor | None:
        """The one call that a state dict repeats, without the bookkeeping for each of its parts.

        Nothing in it can nest or loop, and the tensor checks every number.
        """
        if type(call.args) is not tuple or len(call.args) != 6:
            return None
        data, offset, shape, stride = call.args[:4]
        if not (type(data) is Call and data.function is PERSISTENT and type(data.args) is tuple):
            return None
        kinds = (type(offset), type(shape), type(stride), *map(type, data.args[:6]))
        if kinds != (int, tuple, tuple, str, Name, str, str, int):
            return None
        tag, dtype, key, *rest = data.args
        storage = self._persistent((tag, torch_objects.constant(dtype.path), key, *rest))
        if type(storage) is not Storage:
            return None
        tensor = StoredTensor(storage.dtype, shape, storage, stride, storage.offset + offset)
        self.budget.spend(16 + 2 * len(shape), len(key) + _copied_bytes(tensor))
        return tensor

    def _call(self, call: Call) -> Any:
        function, args = call.function, call.args
        if function is PERSISTENT:
            return self._persistent(self.plain(args))
        if function is DICT and call.state is None:  # Each module's version is in one.
            pairs = [self.plain(value) for value in call.pairs or ()]
            self.budget.spend()
            return _mapping(dict, [], pairs, None)
        name = _class_name(function)
        if name == "torch._utils._rebuild_tensor_v2" and (tensor := self._usual_tensor(call)):
            return tensor
        if name == "copyreg._reconstructor":  # How protocols 0 and 1 make an object.
            self.budget.spend(len(args))
            name, args = _class_name(args[0]), [arg for arg in args[2:] if arg is not None]
        if name == "torch._tensor._rebuild_from_type_v2":  # A subclass: the values are enough.
            return self.plain(Call(args[0], args[2]))
        package = name.partition(".")[0]
        if package in _CONTENT and isinstance(call.state, Call):
            attributes = call.state.pairs or []
            self.budget.spend(len(attributes))
            for key, value in zip(attributes[::2], attributes[1::2], strict=True):
                if key in _CONTENT[package]:
                    return self.plain(value)
        args, state = [self.plain(arg) for arg in args], self.plain(call.state)
        pairs = [self.plain(value) for value in call.pairs or ()]
        items = [self.plain(value) for value in call.items or ()]
        self.budget.spend()  # Before anything is made of them.
        made = None
        if package == "torch":
            made = torch_objects.build(name, args, state)
        elif package == "numpy":
            made = numpy_objects.build(name, args, state, self.budget)
        if made is not None:
            self.budget.spend(size=_copied_bytes(made) if isinstance(made, StoredTensor) else 0)
            return made
        if name == "torch.storage._load_from_bytes" and self._nested:
            return self._nested(raw(args[0]))
        if name in _MAPPINGS or call.pairs is not None:
            return _mapping(_MAPPINGS.get(name, dict), args, pairs, state)
        if name in _COLLECTIONS or call.items is not None:
            given = args[0] if args and name in _COLLECTIONS else ()
            if isinstance(given, str | bytes):
                raise MalformedError("it makes a collection out of text")
            values = [*given, *items]
            return _COLLECTIONS.get(name, list)(_hashable(values) if "set" in name else values)
        return self._object(name, args, state)

    def _object(self, name: str, args: list[Any], state: Any) -> Any:
        package, short = name.partition(".")[0], name.rpartition(".")[2]
        if name == "_codecs.encode" and args[1:] == ["latin1"]:
            return str.encode(args[0], "latin1")
        if name in ("builtins.bytes", "builtins.bytearray"):
            return str.encode(args[0], "latin1") if args[1:] else b"".join(map(raw, args))
        if name == "builtins.complex":
            return complex(*args)
        if package == "pathlib":
            return _path(args, "\\" if "Windows" in short else "/")
        if name in _MM_CONFIGS and isinstance(state, tuple):
            return state[0]
        if short in _EMPTY_CONFIGS:  # With no items, a dict's subclass looks like any object.
            return {}
        if short in _NAMESPACES and isinstance(state, dict | None):
            return state or {}
        if package == "__torch__" and isinstance(state, dict):
            return torch_objects.flattened_state(state, self._scripted.get(name), self.budget)
        if isinstance(state, dict) and {"_parameters", "_buffers", "_modules"} <= state.keys():
            return torch_objects.module_state(state, self.budget)
        parts = {"__inert__": name, "args": args or None, "state": state}
        return Inert({key: value for key, value in parts.items() if value is not None})


def _copied_bytes(tensor: StoredTensor) -> int:
    """The memory that a tensor may take beyond its data. A tie, or a plain view, takes none."""
    if tensor.storage is None:
        return 4 * sum(part.nbytes for part in tensor.parts if isinstance(part, StoredTensor))
    if tensor.kind == "quantized":
        return 8 * tensor.numel
    size = tensor.nbytes
    return size * len(tensor.flags) or (size if size > tensor.storage.record.size else 0)


def _class_name(node: Any) -> str:
    if isinstance(node, Call) and node.function is PERSISTENT:
        # Before 1.6, a module's class was stored together with its source text.
        node = next((part for part in node.args[:2] if isinstance(part, Name)), None)
    return node.path if isinstance(node, Name) else "<the result of a call>"


def _mapping(kind: type[dict[Any, Any]], args: list[Any], pairs: list[Any], state: Any) -> Any:
    keys, values = pairs[::2], pairs[1::2]
    for arg in args[:1]:  # Python 2 passed an OrderedDict its items, and a Counter still gets its.
        if isinstance(arg, list | dict) and not isinstance(arg, Inert):
            given = list(arg.items()) if isinstance(arg, dict) else arg
            keys, values = [k for k, _ in given] + keys, [v for _, v in given] + values
    result = Inert() if "__inert__" in keys[:1] else kind()
    for key, value in zip(_hashable(keys), values, strict=True):
        result[key] = value
    if isinstance(result, OrderedDict) and isinstance(state, dict) and "_metadata" in state:
        vars(result)["_metadata"] = state["_metadata"]
    return result


def _hashable(values: list[Any]) -> list[Any]:
    """Keys as they are, or as text where they were objects, such as the members of an enum."""
    keys = [value if type(value) is str else _key(value) for value in values]
    check_collisions(keys)
    return keys


def _key(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_key, value))
    if isinstance(value, TorchValue):
        return f"torch.{value.value}" if value.kind == "dtype" else value.value
    if isinstance(value, StoredTensor | Storage):
        return f"<tensor {id(value)}>"
    if isinstance(value, dict | list | set):
        return repr(value) if _is_short(value) else f"<object {id(value)}>"
    return value


def _is_short(value: Any) -> bool:
    """Whether its ``repr`` is. That of keys within keys would double at each level."""
    pending, room = [value], _MAX_KEY_TEXT
    while pending and room > 0:
        value = pending.pop()
        if isinstance(value, dict | list | tuple | set | frozenset):
            room -= len(value)
            pending += [*value, *value.values()] if isinstance(value, dict) else value
        else:
            room -= len(value) if isinstance(value, str | bytes) else len(repr(value))
    return room > 0


def _path(parts: list[Any], separator: str) -> str:
    if not all(isinstance(part, str) for part in parts):
        raise MalformedError("a path in it is not text")
    root = parts.pop(0) if parts and parts[0].endswith(separator) else ""
    return root + separator.join(parts) or "."
