"""Teach mmengine the ``ckptreg://`` scheme as soon as both packages are imported.

A Runner builds its model before its hooks, and some models load their ``init_cfg`` while they are
built, so the Hook cannot do this. Importing mmengine here would bring in torch, which is slow.
"""

from __future__ import annotations

import importlib
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

SCHEME = "ckptreg://"
_LOADERS = "mmengine.runner.checkpoint"


def register() -> None:
    """Register the scheme now, or else when mmengine's loaders are imported."""
    if loaders := sys.modules.get(_LOADERS):
        _register_with(loaders)
    elif sys.modules.get("mmengine") or importlib.util.find_spec("mmengine"):
        sys.meta_path.insert(0, _AfterImport())


def load_from_ckptreg(filename: str, map_location: Any = None) -> Any:
    """The scheme's loader. mmengine logs what follows ``load_from_`` as the backend's name."""
    return importlib.import_module("ckptreg.integrations.mmengine._init_cfg").read(filename)


def _register_with(loaders: ModuleType) -> None:
    loaders.CheckpointLoader.register_scheme(SCHEME, load_from_ckptreg, force=True)


class _AfterImport:
    """An import finder that lets the other finders do the work, and then registers the scheme."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != _LOADERS:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def exec_module(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == _LOADERS:  # One loader may serve a whole archive.
                    _register_with(module)

            spec.loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec
