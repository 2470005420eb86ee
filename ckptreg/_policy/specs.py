"""From an item of a ``plugins`` list to a plugin object."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from functools import cache
from typing import TYPE_CHECKING, Any

from ckptreg._errors import ConfigError, PluginError, suggestion

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

GROUP = "ckptreg.plugins"

PluginSpec = str | Mapping[str, Any] | object


def installed() -> dict[str, list[EntryPoint]]:
    """The installed plugins by name. Nothing is imported."""
    from importlib.metadata import entry_points  # Slow to import, and only names need it.

    found: dict[str, dict[str, EntryPoint]] = {}
    for point in entry_points(group=GROUP):
        found.setdefault(point.name, {})[point.value] = point
    return {name: list(points.values()) for name, points in found.items()}


def build(spec: PluginSpec) -> tuple[str, object]:
    """The plugin that a name, a mapping or an instance stands for, and what to call it."""
    if inspect.isclass(spec):
        raise PluginError(
            f"The class {spec.__name__} was listed as a plugin. List an instance, as in "
            f"{spec.__name__}(...), or dict(type={spec.__name__}, ...)."
        )
    if not isinstance(spec, str | Mapping):
        return spec.__name__ if inspect.ismodule(spec) else type(spec).__name__, spec
    options = {"type": spec} if isinstance(spec, str) else dict(spec)
    kind = options.pop("type", None)
    if isinstance(kind, str):
        name, make = kind, factory(kind)
    elif callable(kind):
        name, make = getattr(kind, "__name__", type(kind).__name__), kind
    else:
        raise ConfigError(
            f"The plugin {spec!r} needs a 'type': the name of an installed plugin, or a class."
        )
    _check_options(name, make, options, bare=isinstance(spec, str))
    try:
        return name, make(**options)
    except (TypeError, ValueError, OSError) as error:
        raise ConfigError(f"Plugin {name!r}: {error}") from error
    except Exception as error:
        raise PluginError(f"Plugin {name!r} could not be built: {error!r}") from error


@cache  # Entry points are slow to list, and what a name has resolved to cannot change.
def factory(name: str) -> Any:
    """Import the one plugin of this name."""
    available = installed()
    if name not in available:
        raise ConfigError(f"No plugin named {name!r} is installed. {suggestion(name, available)}")
    point, *rivals = available[name]
    if rivals:
        raise ConfigError(
            f"Two packages offer the plugin {name!r}: {point.value} and {rivals[0].value}. "
            "Uninstall one, or list an instance instead of the name."
        )
    try:
        make = point.load()
    except Exception as error:
        raise PluginError(
            f"Plugin {name!r} is installed but cannot be imported from {point.value}: {error!r}"
        ) from error
    if not callable(make):
        raise PluginError(f"Plugin {name!r} must point to a class or a function: {point.value}")
    return make


def _check_options(name: str, make: Any, options: Mapping[str, Any], *, bare: bool) -> None:
    """``bare`` says that the plugin was listed by its name alone."""
    signature = inspect.signature(make)
    parameters = signature.parameters
    if not any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
        for option in options:
            if option not in parameters:
                hint = suggestion(str(option), parameters) if parameters else "It takes none."
                raise ConfigError(f"Plugin {name!r} has no option {option!r}. {hint}")
    try:
        signature.bind(**options)
    except TypeError as error:
        how = f" Give options as {{'type': {name!r}, ...}}, or as -p {name}:option=value."
        raise ConfigError(f"Plugin {name!r}: {error}.{how if bare else ''}") from error
