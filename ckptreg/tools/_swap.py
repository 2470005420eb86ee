"""Put converted weights into a checkpoint, and leave out the entries that no longer fit them."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ckptreg import _torch_private
from ckptreg._run.header import KEY

_EMA = re.compile(r"(^|_)ema($|_)", re.IGNORECASE)


@dataclass
class Swap:
    """Puts new weights where the old ones were, and takes out what only fits the old.

    Attributes:
        left_out: It is filled with each entry that is taken out, and the reason.
        same_keys: Whether the weights were only cast, and so keep the keys that the file has.
    """

    old: Mapping[str, Any]
    new: Mapping[str, Any]
    left_out: dict[str, str]
    same_keys: bool

    def applied_to(self, data: Any, at: str = "") -> Any:
        """A copy of a checkpoint, or of its entry with the dotted prefix ``at``, after the swap."""
        if self._is_old(data):
            if not self.same_keys:
                return self.new
            # Any prefix that the file's own scripts expect stays.
            weights = dict(zip(data, self.new.values(), strict=True))
            return _torch_private.with_versions(weights, _torch_private.versions(data))
        result = {}
        for key, value in data.items() if isinstance(data, dict) else enumerate(data):
            if _contains(value, self._is_old):
                result[key] = self.applied_to(value, f"{at}{key}.")
            elif why := self._reason_to_leave_out(key, value):
                self.left_out[f"{at}{key}"] = why
            else:
                result[key] = value
        if isinstance(data, dict):
            return result
        return type(data)(result.get(position) for position in range(len(data)))

    def _reason_to_leave_out(self, key: object, value: Any) -> str | None:
        if key == KEY:
            return "ckptreg's header describes the weights as they were"
        if _contains(value, lambda v: isinstance(v, dict) and "param_groups" in v):
            return "an optimizer's state belongs to the weights as they were"
        averaged = _EMA.search(str(key)) and _contains(value, lambda v: hasattr(v, "shape"))
        if averaged or _contains(value, self._is_another_copy):
            return "another copy of the weights, which was not converted"
        return None

    def _is_old(self, value: Any) -> bool:
        # The values are compared, since `old` is a copy if a layout's prefix was taken off.
        same_size = isinstance(value, dict) and len(value) == len(self.old)
        return same_size and all(
            a is b for a, b in zip(value.values(), self.old.values(), strict=True)
        )

    def _is_another_copy(self, value: Any) -> bool:
        if not isinstance(value, dict):
            return False
        return len(self._old_shapes & _shapes(value)) > len(self._old_shapes) / 2

    @cached_property
    def _old_shapes(self) -> set[tuple[str, Any]]:
        return _shapes(self.old)


def _shapes(weights: Mapping[Any, Any]) -> set[tuple[str, Any]]:
    tensors = ((key, value) for key, value in weights.items() if hasattr(value, "shape"))
    return {(str(key).removeprefix("module."), value.shape) for key, value in tensors}


def _contains(value: Any, test: Callable[[Any], object]) -> bool:
    inside = value.values() if isinstance(value, dict) else value
    nested = isinstance(value, dict | list | tuple) and any(_contains(v, test) for v in inside)
    return bool(test(value) or nested)
