"""Objects inside a state, taken apart for storage and put together again.

A stored object is an ``Inert``, just as one in a file from ``torch.save`` is. The file never
chooses code to run: the class is that of the live object in the same place. Where there is none,
it must be a class that the program has already defined, and whose instances only hold data.
"""

from __future__ import annotations

import copy
import copyreg
import dataclasses
import enum
import inspect
import sys
import sysconfig
import types
from collections import ChainMap, UserDict, defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import torch

from ckptreg._formats.stored import Inert

# These are made by calling the class. Any other object is made empty, and then given its state.
_VALUES = frozenset(
    [
        *("builtins.range", "builtins.slice", "decimal.Decimal", "fractions.Fraction"),
        *(f"datetime.{name}" for name in ("date", "datetime", "time", "timedelta", "timezone")),
        *("random.Random", "torch._C.Generator"),
    ]
)
_NUMPY_GENERATORS = ("numpy.random._generator.Generator", "numpy.random.mtrand.RandomState")
_CONTAINERS = (tuple, list, dict, set, frozenset, bytearray, UserDict, ChainMap)
_HOLDERS = (enum.Enum, types.SimpleNamespace, types.MappingProxyType, *_CONTAINERS)


def class_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def is_named(kind: type, name: str) -> bool:
    """Whether a stored name means this class, which may have moved to another module since."""
    return kind.__name__ == name.rpartition(".")[2]


def is_wrapper_tensor(value: Any) -> bool:
    """Whether this is a tensor subclass that computes in its own way, as quantized ones do."""
    plain = torch.Tensor.__torch_dispatch__
    return isinstance(value, torch.Tensor) and type(value).__torch_dispatch__ is not plain


def is_unused_lazy(value: Any) -> bool:
    """Whether this is a lazy layer's tensor before its first use, live or stored."""
    if isinstance(value, Inert):
        return value.name.startswith("torch.nn.parameter.Uninitialized")
    return torch.nn.parameter.is_lazy(value)


def without_lazy(state: Mapping[str, Any]) -> dict[str, Any]:
    """A state dict without the lazy tensors that have no shape yet."""
    return {key: value for key, value in state.items() if not is_unused_lazy(value)}


def torch_dtype(tensor: Any) -> torch.dtype | None:
    """The dtype of a live or a stored tensor. None if it has none that this torch knows."""
    return getattr(torch, str(getattr(tensor, "dtype", "")).removeprefix("torch."), None)


def take_apart(value: Any) -> Inert | None:
    """An object as its class's name and its parts, or None if that would not describe it.

    Raises:
        Exception: Whatever the object raises when it cannot be pickled.
    """
    kind, name = type(value), class_name(type(value))
    if is_unused_lazy(value):
        return Inert(__inert__=name)
    if isinstance(value, torch.Tensor):
        if not hasattr(value, "__tensor_flatten__") or value.is_nested:
            return None
        names, context = value.__tensor_flatten__()
        inner = {key: getattr(value, key) for key in names}
        return Inert(__inert__=name, args=[inner, context, value.shape, value.stride()])
    if name == _NUMPY_GENERATORS[0]:
        seeds = getattr(getattr(value.bit_generator, "seed_seq", None), "state", None)
        return Inert(__inert__=name, args=[seeds], state=value.bit_generator.state)
    if name == _NUMPY_GENERATORS[1]:
        return Inert(__inert__=name, args=[None], state=value.get_state(legacy=False))
    reduced = value.__reduce_ex__(2)
    if kind is object or isinstance(reduced, str) or any(part is not None for part in reduced[3:]):
        return None
    make, args, state = reduced[0], reduced[1], reduced[2] if reduced[2:] else None
    if make is vars(copyreg)["__newobj__"] and args[0] is kind:
        return Inert(__inert__=name, args=list(args[1:]), state=state)
    return Inert(__inert__=name, args=list(args), state=state) if name in _VALUES else None


def put_together(kind: Any, parts: Mapping[str, Any], twin: Mapping[str, Any] | None) -> Any:
    """The reverse of ``take_apart``. It also takes what ``torch.save`` stores for an object.

    ``twin`` has the parts of the live object in the same place, if there is one.
    """
    args = parts.get("args", ())
    state: Any = parts.get("state")
    if kind is torch.ScriptObject and not (twin and state[1] == twin["state"][1]):
        raise TypeError(f"its C++ class is {state[1]}")  # The state chooses that class by name.
    if issubclass(kind, enum.Enum):
        return kind(args[0])
    if issubclass(kind, torch.Tensor):
        return kind.__tensor_unflatten__(*args)
    if class_name(kind) in _NUMPY_GENERATORS:
        random, (seeds,) = sys.modules["numpy.random"], args
        source = {k.__name__: k for k in random.BitGenerator.__subclasses__()}
        bits = source[state["bit_generator"]](seeds and random.SeedSequence(**seeds))
        bits.state = state
        value = kind(bits)
        if kind is random.RandomState:  # It also remembers half of a pair of normal samples.
            value.set_state(state)
        return value
    value = kind(*args) if class_name(kind) in _VALUES else kind.__new__(kind, *args)
    if state is not None and hasattr(kind, "__setstate__"):
        value.__setstate__(state)
    elif state is not None:
        for attributes in state if isinstance(state, tuple) else [state]:  # A dict, and slots.
            for key, item in (attributes or {}).items():
                object.__setattr__(value, key, item)
    return value


def attributes_of(container: Any) -> dict[str, Any]:
    """The attributes that a subclass of dict, list or set has besides its items."""
    found = getattr(container, "__dict__", {}) if isinstance(container, dict | list | set) else {}
    mirrored = container if isinstance(container, dict) else ()  # As in an EasyDict.
    return {name: value for name, value in found.items() if name not in mirrored}


def convert(kind: Any, value: Any, twin: Any, attributes: Mapping[str, Any]) -> Any:
    """Turn plain data back into the enum member or the container that it was made from."""
    if kind is types.SimpleNamespace:
        return kind(**value)
    if not issubclass(kind, dict | list | set):
        return kind(*value) if hasattr(kind, "_fields") else kind(value)
    # The constructor may need arguments. So, as pickle does, set the attributes and then the items.
    result = kind.__new__(kind)
    if type(twin) is kind:
        attributes = {**attributes_of(twin), **attributes}
        if isinstance(twin, defaultdict):
            result.default_factory = twin.default_factory
    elif not inspect.isfunction(kind.__init__) or needs_no_arguments(result.__init__):
        result = kind()
    for name, attribute in attributes.items():
        object.__setattr__(result, name, attribute)
    refill(result, list(value.items() if isinstance(value, dict) else value))
    return result


def cloned(tensor: torch.Tensor) -> torch.Tensor:
    return copy.deepcopy(tensor) if tensor.is_leaf else tensor.detach().clone()


def copy_of(state: Any, copy_tensor: Callable[[torch.Tensor], torch.Tensor] = cloned) -> Any:
    """A copy of a state dict that a load into its object cannot change."""
    if type(state) in (list, tuple):
        return type(state)(copy_of(value, copy_tensor) for value in state)
    if isinstance(state, dict):
        result = copy.copy(state)
        for key, value in state.items():
            result[key] = copy_of(value, copy_tensor)
        return result
    if isinstance(state, torch.Tensor):
        return copy_tensor(state)
    return copy.copy(state) if hasattr(state, "__array__") or hasattr(state, "pop") else state


def refill(container: Any, items: list[Any]) -> None:
    """Replace a mutable container's items. Those of a dict are given as pairs."""
    container.clear()
    if isinstance(container, dict):
        for key, value in items:
            container[key] = value
    else:
        (container.update if isinstance(container, set) else container.extend)(items)


def needs_no_arguments(function: Any) -> bool:
    return all(
        argument.default is not argument.empty
        or argument.kind in (argument.VAR_POSITIONAL, argument.VAR_KEYWORD)
        for argument in inspect.signature(function).parameters.values()
    )


def find_class(name: str) -> type | None:
    """The class of this name that the program has defined. Nothing is imported for it."""
    pending, seen, found = [object], {id(object)}, []
    for kind in pending:
        children = [child for child in type.__subclasses__(kind) if id(child) not in seen]
        seen.update(map(id, children))
        pending += children
        found += [child for child in children if is_named(child, name)]
    found = [kind for kind in found if class_name(kind) == name] or found
    # A notebook cell that is run again defines its classes again, and the last are in use.
    return found[-1] if len({class_name(kind) for kind in found}) == 1 else None


def may_convert(kind: type) -> bool:
    """Whether ``convert`` may make this class on a file's word alone, with no live twin."""
    return issubclass(kind, _HOLDERS) or class_name(kind).startswith("omegaconf.")


def may_put_together(kind: Any, *, ours: bool) -> bool:
    """Whether ``put_together`` may do so. ``ours`` says that ckptreg stored the object."""
    if class_name(kind) in (*_VALUES, *_NUMPY_GENERATORS) or issubclass(kind, enum.Enum):
        return True
    if issubclass(kind, torch.Tensor):
        return ours and hasattr(kind, "__tensor_unflatten__")
    if issubclass(kind, tuple):
        return hasattr(kind, "_fields")
    setter = getattr(kind, "__setstate__", None)
    runs_code = hasattr(kind, "__del__") or kind.__new__ is not object.__new__
    if runs_code or (setter and setter.__module__ != "dataclasses"):
        return False
    return dataclasses.is_dataclass(kind) or (ours and not _is_from_a_library(kind))


def _is_from_a_library(kind: type) -> bool:
    """Among thousands of libraries' classes, some would treat an attribute's text as code."""
    module = sys.modules.get(kind.__module__)
    path = getattr(module, "__file__", None)
    if path is None:
        return kind.__module__ != "__main__"
    return "-packages" in path or path.startswith(sysconfig.get_path("stdlib"))
