"""How a file fits a module that nests its children's state in dicts and lists of its own."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from ckptreg import _torch_private
from ckptreg._policy.report import Action


class Nesting:
    """What lies below the top level of a state dict.

    ``gaps`` are the keys that only one side has. ``total`` counts the elements of the module's
    nested tensors, and ``found`` has the size of each that the file has too.
    """

    def __init__(self, stored: Mapping[str, Any], target: Mapping[str, Any]) -> None:
        self.gaps: list[tuple[str, Action]] = []
        self.found: list[int] = []
        self.total = 0
        for key, ours in target.items():
            if not isinstance(ours, torch.Tensor):
                self._walk(stored.get(key), ours, key)

    def _walk(self, stored: Any, target: Any, path: str) -> None:
        if path.endswith("_extra_state") or torch.nn.parameter.is_lazy(target):
            return
        if isinstance(target, torch.Tensor):
            self.total += target.numel()
            self.found += [target.numel()] if isinstance(stored, torch.Tensor) else []
            return
        theirs, ours = _members(stored), _members(target)
        # Only a module's state dict has versions. The keys of what holds none may come and go.
        if stored is not None and any(map(_torch_private.versions, [target, *ours.values()])):
            self.gaps += [(f"{path}.{key}", "missing") for key in ours if key not in theirs]
            self.gaps += [(f"{path}.{key}", "unexpected") for key in theirs if key not in ours]
        for key, value in ours.items():
            self._walk(theirs.get(key), value, f"{path}.{key}")


def _members(value: Any) -> Mapping[Any, Any]:
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    return value if isinstance(value, Mapping) else {}
