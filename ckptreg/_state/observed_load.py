"""Run a module's own loading code, and observe which of the file's values it really takes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import nn

from ckptreg import _torch_private
from ckptreg._formats.tensors import memory_key
from ckptreg._state.casts import cast_problem, same
from ckptreg._state.misfits import Misfit, misfit
from ckptreg._state.shards import local
from ckptreg._state.wrappers import Unwrapped, key_of


class ObservedLoad:
    """One load, seen at each layer just before torch copies values into its tensors.

    By then the module's code has renamed, converted and resized whatever it wants to. What
    ``load_state_dict`` returns says less, since that code may edit or withhold it.

    Attributes:
        module: The module that was loaded.
        given: The state dict that was loaded.
        before: A copy of the module's state dict from before the load.
        after: Its state dict afterwards.
        copied: The keys of the tensors that torch filled.
        left_out: The keys whose values did not fit, and were held back.
        bad_casts: The keys whose values would not survive the module's dtype.
        missing: What the load returned as missing, or None if it returned no lists of keys.
        unexpected: The same for unexpected keys.
    """

    def __init__(
        self,
        module: Unwrapped,
        given: Mapping[str, Any],
        before: Mapping[str, Any],
        load: Callable[[], Any],
    ) -> None:
        self.module, self.given, self.before = module, given, before
        self.copied: set[str] = set()
        self.left_out: dict[str, Misfit] = {}
        self.bad_casts: dict[str, str] = {}
        self._used: dict[int, Any] = {}
        paths = defaultdict(list)  # A layer that is shared has several.
        for path, part in module.parts.items():
            paths[id(part)].append(path)
        with ExitStack() as hooks:
            for names in paths.values():
                part = module.parts[names[0]]
                hook = partial(self._before_copy, part, names)
                hooks.enter_context(_torch_private.before_copying(part, hook))
            result = load()
        self.missing = self.unexpected = None
        if isinstance(result, tuple | list) and len(result) == 2:
            self.missing, self.unexpected = ({*map(module.bare_key, keys)} for keys in result)
        # A state dict may hide tensors that a load fills, as that of a LoRA model does.
        seen, shown = self.copied | self.left_out.keys(), module.state_dict()
        hidden = (seen & given.keys()) - shown.keys()
        self.after = {**shown, **{k: v for k, v in module.tensors().items() if k in hidden}}
        for key, value in given.items():
            now = self.after.get(key)
            if key not in seen and (problem := cast_problem(value, now, before=before.get(key))):
                self.bad_casts[key] = problem

    def _before_copy(
        self, part: nn.Module, paths: list[str], state: dict[str, Any], prefix: str
    ) -> None:
        for name, tensor in _torch_private.own_tensors(part).items():
            if prefix + name not in state or _is_itself(value := state[prefix + name], tensor):
                continue
            keys = [key_of(path, name) for path in paths]
            self._used[id(value)] = value
            if problem := misfit(value, tensor):
                self.left_out.update(dict.fromkeys(keys, problem))
                state[prefix + name] = tensor
                if isinstance(tensor, nn.Parameter):
                    _keep_sizes_of_helpers(part, state, prefix)
            elif cast := cast_problem(value, tensor, before=tensor):
                self.bad_casts[keys[0]] = cast
            else:
                self.copied.update(keys)

    def was_used(self, value: Any) -> bool:
        """Whether this very value was offered to one of the module's tensors, under any key."""
        return id(value) in self._used

    def excuses(self, key: str) -> bool:
        """Whether the load has said that it does not miss this key.

        The word of a module that has its own ``load_state_dict`` is not taken for that.
        """
        trusted = not _torch_private.overrides_loading(self.module.module)
        return trusted and self.missing is not None and key not in self.missing

    def took(self, key: str) -> bool:
        """Whether the load filled this key of the module."""
        if key in self.copied or key in self.left_out:
            return key in self.copied
        now, refused = self.after[key], key in (self.unexpected or ())
        changed = key not in self.before or not same(now, self.before[key])
        if key not in self.given:
            return changed and isinstance(now, torch.Tensor) and not nn.parameter.is_lazy(now)
        if same(now, self.given[key]):
            return True
        if isinstance(now, torch.Tensor) and not key.endswith("_extra_state"):
            return changed and not refused  # The module's code has converted it, or passed it over.
        return not refused and key not in (self.missing or ())


def _is_itself(value: Any, tensor: torch.Tensor) -> bool:
    """Whether loading code has passed on the live tensor, which skips a key with no complaint."""
    if value is tensor or not isinstance(value, torch.Tensor):
        return value is tensor
    place = memory_key(local(value))
    return place is not None and place == memory_key(local(tensor))


def _keep_sizes_of_helpers(layer: nn.Module, state: dict[str, Any], prefix: str) -> None:
    """Keep the quantization observers of a layer at their size, since its weight is left out."""
    for name, child in layer.named_children():
        if next(child.parameters(), None) is None:
            for key, buffer in child.named_buffers(prefix + name):
                if key in state and misfit(state[key], buffer):
                    state[key] = buffer
