"""A module as it would be without DDP, DataParallel or ``torch.compile`` around any part of it."""

from __future__ import annotations

import inspect
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from ckptreg import _torch_private


class Unwrapped:
    """Translates between a module's own keys and the bare ones that files and plugins use.

    Attributes:
        module: The module inside the outer wrappers.
        parts: It and all the modules in it, by their bare paths.
    """

    def __init__(self, module: nn.Module) -> None:
        while child := _torch_private.wrapped(module):
            module = getattr(module, child)
        self.module = module
        self.parts: dict[str, nn.Module] = {}
        self._bare: dict[str, str] = {}  # The bare path for each of the module's own.
        self._own: dict[str, str] = {}  # The reverse.
        self._walk(module, "", "")
        self._has_no_wrappers = len(self._bare) == len(self._own)

    def _walk(self, module: nn.Module, own: str, bare: str) -> None:
        self._bare[own], self._own[bare], self.parts[bare] = bare, own, module
        inner = _torch_private.wrapped(module)
        for name, child in _torch_private.children(module).items():
            if child is not None:
                path = bare if name == inner else f"{bare}.{name}" if bare else name
                self._walk(child, f"{own}.{name}" if own else name, path)

    def bare_key(self, key: str) -> str:
        return key if self._has_no_wrappers else _translated(key, self._bare)

    def state_dict(self) -> OrderedDict[str, Any]:
        state = self.module.state_dict()
        versions = _torch_private.versions(state)
        if not self._has_no_wrappers:
            versions = {bare: versions[own] for bare, own in self._own.items() if own in versions}
            state = {self.bare_key(key): value for key, value in state.items()}
        return _torch_private.with_versions(state, versions)

    def load(self, state: Mapping[str, Any], versions: Mapping[str, Any]) -> Any:
        """Call ``load_state_dict`` with bare keys, and with ``strict=False`` if it takes that."""
        if not self._has_no_wrappers:
            state = {_translated(key, self._own): value for key, value in state.items()}
            versions = {self._own.get(path, path): version for path, version in versions.items()}
        arguments = inspect.signature(self.module.load_state_dict).parameters.values()
        lenient = any(a.name == "strict" or a.kind is a.VAR_KEYWORD for a in arguments)
        options = {"strict": False} if lenient else {}
        return self.module.load_state_dict(_torch_private.with_versions(state, versions), **options)

    def tensors(self) -> dict[str, torch.Tensor]:
        """The parameters and persistent buffers themselves, whatever the state dict shows."""
        return {
            key_of(path, name): tensor
            for path, part in self.parts.items()
            for name, tensor in _torch_private.own_tensors(part).items()
        }

    def buffers(self) -> dict[str, torch.Tensor]:
        """Each buffer under each of its keys, whether or not the state dict shows it."""
        named = self.module.named_buffers(remove_duplicate=False)
        return {key_of("", self.bare_key(name)): buffer for name, buffer in named}

    def parameter_keys(self) -> dict[int, str]:
        """Each parameter's first key, by its ``id``."""
        return {
            id(parameter): key_of("", self.bare_key(name))
            for name, parameter in self.module.named_parameters()
        }


def key_of(path: str, name: str) -> str:
    """The state dict's key for a tensor of the part at ``path``."""
    # Activation checkpointing wraps a layer, but hides that from the state dict.
    return f"{path}.{name}".lstrip(".").replace("_checkpoint_wrapped_module.", "")


def _translated(key: str, paths: Mapping[str, str]) -> str:
    """A key in which the longest of these paths that it begins with is replaced."""
    owner = key.rpartition(".")[0]
    while owner not in paths:
        owner = owner.rpartition(".")[0]
    return ".".join(filter(None, [paths[owner], key[len(owner) :].lstrip(".")]))
