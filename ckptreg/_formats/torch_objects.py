"""How torch pickles its tensors, modules and constants, in every era."""

from __future__ import annotations

from collections import OrderedDict
from dataclasses import replace
from functools import lru_cache
from typing import Any

from ckptreg._formats.limits import Budget, MalformedError
from ckptreg._formats.stored import ITEM_SIZES, TYPE_NAMES, Storage, StoredTensor, TorchValue

_STORAGE_DTYPES = {f"{name}Storage": dtype for dtype, name in TYPE_NAMES.items()}
_STORAGE_DTYPES["UntypedStorage"] = _STORAGE_DTYPES["_UntypedStorage"] = "uint8"
_SPARSE = {"sparse_coo", "sparse_csr", "sparse_csc", "sparse_bsr", "sparse_bsc"}
_HOLDERS = {
    "_rebuild_parameter",
    "_rebuild_parameter_with_state",
    "_rebuild_device_tensor_from_numpy",
    "_rebuild_device_tensor_from_cpu_tensor",
    "Parameter",
    "Variable",
}


class ModuleState(OrderedDict[str, Any]):
    """The state dict of a module that was pickled whole."""


@lru_cache(256)
def constant(path: str) -> TorchValue | None:
    """The dtype or storage type that a name stands for, if it is one."""
    package, _, name = path.rpartition(".")
    if package == "torch" and name in ITEM_SIZES:
        return TorchValue("dtype", name)
    if package in ("torch", "torch.cuda", "torch.storage") and name in _STORAGE_DTYPES:
        return TorchValue("dtype", _STORAGE_DTYPES[name])
    return None


def dtype_name(value: Any) -> str:
    if not (isinstance(value, TorchValue) and value.kind == "dtype"):
        raise MalformedError("a tensor in it has a dtype that this ckptreg does not know")
    return str(value.value)


def build(path: str, args: list[Any], state: Any) -> Any:
    """What a call into torch would have made, or None if it is not one that we know."""
    name = path.rpartition(".")[2]
    if name in ("_rebuild_tensor", "_rebuild_tensor_v2"):
        return view(*args[:4], flags=args[6:])
    if name == "_rebuild_tensor_v3":
        return view(*args[:4], dtype=dtype_name(args[6]), flags=args[7:])
    if name in _HOLDERS:
        held = state[0] if name in ("Parameter", "Variable") and state else args[0]
        return held if isinstance(held, StoredTensor) else None
    if name.endswith("Tensor") and isinstance(state, tuple) and isinstance(state[0], Storage):
        return view(*state[:4])
    if name == "_rebuild_qtensor":
        scheme, *parameters = args[4]
        return replace(view(*args[:4]), kind="quantized", parts=(scheme.name, *parameters))
    if name == "_rebuild_sparse_tensor":
        return _sparse(args[0].value, args[1])
    if name == "_rebuild_meta_tensor_no_storage":
        return StoredTensor(dtype_name(args[0]), _sizes(args[1]), kind="meta")
    if path == "torch.serialization._get_layout":
        return TorchValue("layout", str.removeprefix(args[0], "torch."))
    if path == "torch.Size":
        return TorchValue("size", _sizes(args[0]))
    if path == "torch.device" and all(isinstance(arg, str | int) for arg in args):
        return TorchValue("device", ":".join(map(str, args)))
    return None


def view(
    storage: Any, offset: Any, shape: Any, stride: Any, *, dtype: str = "", flags: Any = ()
) -> StoredTensor:
    if not isinstance(storage, Storage):
        raise MalformedError("a tensor in it has no data")
    lazy = tuple(filter(flags[0].get, ("conj", "neg"))) if flags and flags[0] else ()
    dtype, offset = dtype or storage.dtype, storage.offset + offset
    return StoredTensor(dtype, _sizes(shape), storage, _sizes(stride), offset, flags=lazy)


def module_state(attributes: dict[str, Any], budget: Budget) -> ModuleState:
    """What ``state_dict()`` would give for a module with these attributes."""
    left_out = {*attributes.get("_non_persistent_buffers_set", ())}
    members = {**attributes["_parameters"], **attributes["_buffers"], **attributes["_modules"]}
    return flattened_state(members, members.keys() - left_out, budget)


def flattened_state(members: dict[str, Any], saved: set[str] | None, budget: Budget) -> ModuleState:
    """A module's tensors and its children's, under dotted keys.

    ``saved`` names those of its own tensors that are state, or is None if all are. In TorchScript,
    only the code tells a buffer from any other tensor.
    """
    state = ModuleState()
    for name, member in members.items():
        if isinstance(member, ModuleState):
            budget.spend(len(member), len(member) * str.__len__(name) + sum(map(len, member)))
            state.update({f"{name}.{key}": value for key, value in member.items()})
        elif isinstance(member, StoredTensor) and (saved is None or name in saved):
            state[name] = member
    return state


def _sparse(layout: str, data: tuple[Any, ...]) -> StoredTensor:
    count = 2 if layout == "sparse_coo" else 3
    parts = data[:count]
    if layout not in _SPARSE or not all(part.kind == "dense" for part in parts):
        raise MalformedError("a sparse tensor in it is not made of indices and values")
    coalesced = data[count + 1 :] == (True,)
    return StoredTensor(
        parts[-1].dtype, _sizes(data[count]), kind=layout, parts=(*parts, coalesced)
    )


def _sizes(value: Any) -> tuple[int, ...]:
    sizes = value.value if isinstance(value, TorchValue) else value
    if not isinstance(sizes, tuple | list) or {*map(type, sizes)} - {int}:
        raise MalformedError("a tensor in it has an impossible shape")
    return tuple(sizes)
