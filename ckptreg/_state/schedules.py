"""Notice when a stored schedule is about to replace one that was edited since."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping
from typing import Any

from ckptreg._errors import warn

# Constructor arguments that say how far a schedule has got, rather than what it is.
_PROGRESS = frozenset(["last_epoch", "last_step", "verbose", "optimizer"])
# Attributes in which schedulers keep a setting under another name than its argument's.
_DERIVED = frozenset(["base_lrs", "base_values", "max_lrs", "min_lrs"])


def warn_if_edited(name: str, scheduler: Any, stored: Any, live: Any, file: str) -> None:
    if not (hasattr(scheduler, "optimizer") or "sched" in name.lower()):
        return
    if changes := list(_changes(scheduler, stored, live)):
        warn(
            f"{name!r} is not the schedule in {file}: {'; '.join(changes)}. The stored one wins. "
            f"To keep the new one, pass skip=[{name!r}] and step it up to the resumed step."
        )


def _changes(scheduler: Any, stored: Any, live: Any) -> Iterator[str]:
    if not (isinstance(stored, Mapping) and isinstance(live, Mapping)):
        return
    constructors = (vars(kind).get("__init__") for kind in type(scheduler).__mro__)
    arguments = {
        argument
        for constructor in constructors
        if inspect.isfunction(constructor)
        for argument in inspect.signature(constructor).parameters
    }
    for key in live:
        setting = str(key).lstrip("_")
        if key not in stored or setting not in (arguments | _DERIVED) - _PROGRESS:
            continue
        if setting == "schedulers" and len(stored[key]) == len(live[key]):
            for inner in zip(getattr(scheduler, key), stored[key], live[key], strict=True):
                yield from _changes(*inner)
        elif _shown(stored[key]) != _shown(live[key]):
            yield f"{setting} is {_shown(live[key])} here and {_shown(stored[key])} there"


def _shown(value: Any) -> str:
    if hasattr(value, "elements"):  # MultiStepLR's milestones are a Counter.
        value = sorted(value.elements())
    return repr(list(value) if isinstance(value, tuple) else value)
