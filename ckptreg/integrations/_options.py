"""The options that the Hooks and the callbacks have in common."""

from __future__ import annotations

import os
import pydoc
from collections.abc import Iterable, Mapping, MutableSequence, Sequence
from dataclasses import dataclass, fields
from typing import Any

from ckptreg._errors import ConfigError
from ckptreg._policy.registry import Plugins
from ckptreg._session.preemption import Cadence
from ckptreg._storage.sources import Source, StorageOptions

_KINDS: dict[str, tuple[Any, str]] = {
    "plugins": (MutableSequence | tuple, "a list"),  # Hydra's lists are not of the type list.
    "init_from": (str | os.PathLike | None, "a path or a URL"),
    "init_key": (str | None, "an entry's name"),
    "resume": (bool | str | os.PathLike | None, "True, False, a path or a URL"),
    "skip": (Iterable, "a list of names"),
    "storage_options": (Mapping | None, "a dict"),
    **dict.fromkeys(
        ["strict", "background", "incremental", "adopt", "check_finite"], (bool, "True or False")
    ),
}


@dataclass
class Options:
    """Each adapter takes some of these as arguments, and its docstring describes them.

    A wrong one raises here, when the adapter is built, and not once the data has loaded.
    """

    plugins: Sequence[Any] = ()
    storage_options: StorageOptions = None
    init_from: Source | None = None
    init_key: str | None = None
    resume: bool | Source = True
    skip: Any = ()
    strict: bool = True
    background: bool = False
    incremental: bool = False
    adopt: bool = False
    check_finite: bool = True
    preemption: bool | Iterable[int] = False
    every_minutes: float | None = None

    def __post_init__(self) -> None:
        for name, (kind, wanted) in _KINDS.items():
            if not isinstance(value := getattr(self, name), kind):  # It may be a secret.
                raise ConfigError(f"{name} must be {wanted}, not {type(value).__name__}.")
        self.skip = [self.skip] if isinstance(self.skip, str) else list(self.skip)
        self.plugins = [_with_class(plugin) for plugin in self.plugins]
        self.plugin_names = list(Plugins(self.plugins).by_name)
        Cadence(self.preemption, self.every_minutes)

    @classmethod
    def among(cls, arguments: Mapping[str, Any]) -> Options:
        """Those of a constructor's arguments that are options."""
        return cls(**{f.name: arguments[f.name] for f in fields(cls) if f.name in arguments})


def _with_class(plugin: Any) -> Any:
    """mmengine dumps a class in a pure Python config as its dotted name. Import that again."""
    name = plugin.get("type") if isinstance(plugin, Mapping) else None
    if isinstance(name, str) and "." in name and (found := pydoc.locate(name)):
        return {**plugin, "type": found}
    return plugin
