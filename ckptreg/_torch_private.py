"""Every private name of torch's that ckptreg uses. A test fails when one of them moves."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn


def rebuild_tensor_v2() -> Any:
    """The function that a ``.pth`` file names for each tensor."""
    return torch._utils._rebuild_tensor_v2


def rebuild_tensor_v3() -> Any:
    """The same for the dtypes that have no storage class. None under torch 2.0, which lacks it."""
    return getattr(torch._utils, "_rebuild_tensor_v3", None)


def untyped(storage: torch.storage.TypedStorage) -> torch.UntypedStorage:
    """``storage.untyped()`` without its deprecation warning."""
    return storage._untyped_storage


def copy_all(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    """Many copies in one call, where torch has that (since 2.1)."""
    if hasattr(torch, "_foreach_copy_") and targets:
        torch._foreach_copy_(targets, sources, non_blocking=True)
    else:
        for target, source in zip(targets, sources, strict=True):
            target.copy_(source, non_blocking=True)


def forget_workers(loader: Any) -> None:
    """Have a ``DataLoader`` with persistent workers start new ones for its next pass."""
    loader._iterator = None


def default_store() -> Any:
    """The key-value store through which the ranks found each other."""
    return torch.distributed.distributed_c10d._get_default_store()


def shard_location(part: str, offset: int, size: int) -> Any:
    """Where a shard is, in the form that ``torch.distributed.checkpoint``'s own reader wants."""
    from torch.distributed.checkpoint.filesystem import _StorageInfo

    return _StorageInfo(part, offset, size)


def is_flattened(parameter: torch.Tensor) -> bool:
    """Whether this is one of FSDP1's flat buffers, or a view of one."""
    return getattr(parameter, "_fsdp_flattened", False)


def children(module: nn.Module) -> Mapping[str, nn.Module | None]:
    """Unlike ``named_children``, this lists a shared child under each of its names."""
    return module._modules


def own_tensors(module: nn.Module) -> dict[str, torch.Tensor]:
    """The parameters and persistent buffers into which torch copies, without the children's."""
    unsaved = module._non_persistent_buffers_set
    members = [*module._parameters.items(), *module._buffers.items()]
    return {name: value for name, value in members if value is not None and name not in unsaved}


def wrapped(module: nn.Module) -> str | None:
    """The name of a wrapper's one child, or None if this is not a wrapper."""
    # Classes go by name, which also finds apex's, mmcv's and mmengine's wrappers.
    if "module" in module._modules and not (module._parameters or module._buffers):
        kinds = {kind.__name__ for kind in type(module).__mro__}
        others = [child for name, child in module._modules.items() if name != "module"]
        # A subclass with state of its own is no wrapper.
        if kinds & {"DataParallel", "DistributedDataParallel"} and not others:
            return "module"
        if "BaseTTAModel" in kinds and not any(c is not None and c.state_dict() for c in others):
            return "module"
    return "_orig_mod" if "_orig_mod" in module._modules else None


def is_norm(module: nn.Module) -> bool:
    """Whether its only loading code is that which supplies an old file's batch count."""
    return type(module)._load_from_state_dict is nn.BatchNorm1d._load_from_state_dict


def has_loading_code(module: nn.Module) -> bool:
    """Whether loading this module, apart from its children, may do more than copy tensors."""
    kind = type(module)
    return bool(
        (kind._load_from_state_dict is not nn.Module._load_from_state_dict and not is_norm(module))
        or "_load_from_state_dict" in vars(module)
        or kind.set_extra_state is not nn.Module.set_extra_state
        or module._load_state_dict_pre_hooks
        or module._load_state_dict_post_hooks
        or module._state_dict_hooks
        or overrides_loading(module)
    )


def overrides_loading(module: nn.Module) -> bool:
    """Whether it has a ``load_state_dict`` of its own, which torch calls only on a root."""
    scripted = isinstance(module, torch.jit.ScriptModule)
    own = type(module).load_state_dict is not nn.Module.load_state_dict
    return (own or "load_state_dict" in vars(module)) and not scripted


@contextmanager
def before_copying(
    module: nn.Module, look: Callable[[dict[str, Any], str], None]
) -> Iterator[None]:
    """Call ``look(state, prefix)`` between a module's own loading code and torch's copying."""
    # The public way to add such a hook is not in torch 2.0, and TorchScript modules refuse it.
    hooks, key = module._load_state_dict_pre_hooks, -id(look)
    hooks[key] = lambda state, prefix, *_: look(state, prefix)
    try:
        yield
    finally:
        hooks.pop(key, None)


def versions(state: Any) -> dict[str, Any]:
    """The module versions that ride on a state dict."""
    found = getattr(state, "_metadata", None)
    if not isinstance(found, Mapping):
        return {}
    # A load with assign=True leaves a flag in the state dict. Any later load would obey it, and
    # replace the parameters that an optimizer holds.
    return {
        path: {key: value for key, value in entry.items() if key != "assign_to_params_buffers"}
        for path, entry in found.items()
        if isinstance(entry, Mapping)
    }


def with_versions(state: Mapping[str, Any], found: Mapping[str, Any]) -> OrderedDict[str, Any]:
    result = OrderedDict(state)
    if found:
        vars(result)["_metadata"] = OrderedDict(found)
    return result
