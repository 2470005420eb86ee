"""The rules that take a file's naming scheme to a model's."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import nn

from ckptreg._policy.matching import Match, propose
from ckptreg._session.opened import open_weights
from ckptreg._state.objects import without_lazy
from ckptreg._state.wrappers import Unwrapped
from ckptreg._storage.sources import Source, StorageOptions


def match(
    source: Source | Mapping[str, Any],
    target: nn.Module | Source | Mapping[str, Any],
    *,
    key: str | None = None,
    target_key: str | None = None,
    storage_options: StorageOptions = None,
) -> Match:
    """Propose the rules that load ``source`` into ``target``, from names and shapes alone.

    No tensor is read. Candidates that cannot be told apart are left unresolved.

    Args:
        source: Anything that ``load_weights`` takes.
        target: The model, which may be on the meta device; or its state dict, or a file of that.
        key: The source's entry that holds the weights, if not the main one.
        target_key: The same for a target that is a file.
        storage_options: For fsspec, where either is a URL.

    Returns:
        ``plugins`` for ``load_weights``, and the keys that are ``matched``, ``unresolved`` and
        ``unused``.

    Raises:
        CorruptCheckpointError: A file is damaged, or is not a checkpoint.
        StorageError: A file is missing, or cannot be read.
    """
    tensors: Mapping[str, Any] = {}
    if isinstance(target, nn.Module):
        module = Unwrapped(target)
        wanted = without_lazy(module.state_dict())
        tensors = module.tensors()
    else:
        with open_weights(target, storage_options) as file:
            wanted = without_lazy(file.remap(target_key).values)
    with open_weights(source, storage_options) as file:
        found = propose(without_lazy(file.remap(key, target=wanted).values), wanted)
    # A tied tensor is filled through any one of its keys.
    filled = {id(tensors[name]) for name in found.matched if name in tensors}
    unresolved = {k: v for k, v in found.unresolved.items() if id(tensors.get(k)) not in filled}
    return replace(found, unresolved=unresolved)
