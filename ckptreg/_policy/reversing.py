"""A policy run backwards, to publish weights under their original names."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ckptreg._errors import ConfigError, MismatchError, listing
from ckptreg._policy.patterns import inverted
from ckptreg._policy.registry import Plugins
from ckptreg._policy.specs import PluginSpec
from ckptreg._policy.weights import Weights
from ckptreg.hookspecs import hookimpl

_MAX_ORIGINS = 4096


def reversed_plugins(plugins: Iterable[PluginSpec]) -> list[object]:
    """The plugins that undo what these do in a warm start, the last one first.

    A plugin can be undone if it has a method ``reversed()``, which gives another plugin.

    Raises:
        ConfigError: A plugin, or one of its rules, loses information.
    """
    policy, result = Plugins(plugins), []
    for name in reversed(policy.implementers("remap_keys")):
        plugin: Any = policy.by_name[name]
        if "init" not in getattr(plugin, "when", ["init"]):
            continue
        if not hasattr(plugin, "reversed"):
            raise ConfigError(
                f"Plugin {name!r} cannot be reversed: it loses information, or has no reversed() "
                "method. Leave it out of the policy."
            )
        try:
            result.append(plugin.reversed())
        except ValueError as error:
            raise ConfigError(f"Plugin {name!r} cannot be reversed: {error}.") from error
    return result


class ReversedRename:
    """Give each key the name that a list of rename rules would have turned into it."""

    def __init__(self, rules: Sequence[tuple[re.Pattern[str], str]]) -> None:
        self._rules = [(regex, new, *inverted(regex, new)) for regex, new in reversed(rules)]

    @hookimpl
    def remap_keys(self, weights: Weights, target: Mapping[str, Any]) -> None:
        weights.rename({key: self._original(key, target) for key in weights})

    def _original(self, key: str, target: Mapping[str, Any]) -> str:
        # Each name that the rules turn into the key, with the rules that change it on the way.
        origins = {key: frozenset[int]()}
        for number, (regex, new, back_regex, back) in enumerate(self._rules):
            earlier = {name: used for name, used in origins.items() if regex.sub(new, name) == name}
            for name, used in origins.items():
                old = re.sub(back_regex, back, name)
                if old != name and regex.sub(new, old) == name:
                    earlier[old] = used | {number}
            origins = earlier
            if len(origins) > _MAX_ORIGINS:
                raise MismatchError(f"Too many rename rules apply to {key!r} to reverse them.")
        # A key that looks like a rule's result is taken to be one, unless the target knows better.
        names = [name for name in origins if name in target] or [
            name for name, used in origins.items() if not any(used < u for u in origins.values())
        ]
        if not names:
            raise MismatchError(
                f"The rename cannot be reversed for {key!r}: its rules turn no name into that. "
                "Narrow the rules, or first leave the key out with the 'drop' plugin."
            )
        if names[1:]:
            raise MismatchError(
                f"The rename loses information: it turns each of {listing(names)} into {key!r}. "
                "Narrow the rules, or give the original file as the target."
            )
        return names[0]
