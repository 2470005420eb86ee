"""One list of plugins: checked once, and registered with pluggy to be called in list order."""

from __future__ import annotations

import inspect
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import MappingProxyType, ModuleType
from typing import Any, NamedTuple

import pluggy

from ckptreg import hookspecs
from ckptreg._errors import ConfigError, PluginError, suggestion
from ckptreg._policy.guards import guarded
from ckptreg._policy.history import Checkpoint, History, Track
from ckptreg._policy.layout import Layout
from ckptreg._policy.specs import PluginSpec, build
from ckptreg._policy.weights import Purpose, Weights

HOOKS = (
    "remap_keys",
    "should_keep",
    "on_save",
    "on_resume",
    "after_save",
    "after_score",
    "after_delete",
)


class _Method(NamedTuple):
    """A plugin's hook method, with the options that ``@hookimpl`` gave it."""

    plugin: str
    hook: str
    function: Callable[..., Any]
    options: Mapping[str, Any]

    @property
    def wraps(self) -> bool:
        return bool(self.options["wrapper"] or self.options["hookwrapper"])


class Plugins:
    """The plugins of one ``Checkpointer`` or one load, with a pluggy manager of their own.

    Attributes:
        by_name: The plugins, in list order.
        hook: pluggy's hook callers, as in ``plugins.hook.on_save(payload=...)``.
    """

    def __init__(self, specs: Iterable[PluginSpec] = ()) -> None:
        if isinstance(specs, str | Mapping) or not isinstance(specs, Iterable):
            raise ConfigError(f"plugins must be a list, as in plugins=[{specs!r}].")
        self._manager = pluggy.PluginManager("ckptreg")
        self._manager.add_hookspecs(hookspecs)
        self.hook: Any = self._manager.hook
        self.by_name: dict[str, object] = {}
        self._votes: list[tuple[str, bool]] = []
        self._methods: list[_Method] = []
        seen: Counter[str] = Counter()
        for name, plugin in map(build, specs):
            seen[name] += 1
            self._add(name if seen[name] == 1 else f"{name}#{seen[name]}", plugin)
        # pluggy calls first what was registered last, so list order takes the reverse.
        self._methods.sort(key=lambda m: m.options["trylast"] - m.options["tryfirst"])
        for number, method in reversed(list(enumerate(self._methods))):
            style = {option: method.options[option] for option in ("wrapper", "hookwrapper")}
            guard = guarded(method.plugin, method.hook, method.function, self._votes, **style)
            holder = ModuleType(f"{method.plugin}:{number}")
            setattr(holder, method.hook, guard)
            self._manager.register(holder)

    def _add(self, name: str, plugin: object) -> None:
        methods = list(self._hook_methods(name, plugin))
        if not isinstance(getattr(plugin, "layout", None), Layout | None):
            raise PluginError(f"The layout attribute of plugin {name!r} must be a Layout.")
        if not (methods or _layout(plugin) or _tracks(plugin) or _has_state(plugin)):
            raise PluginError(
                f"{name!r} is not a plugin: none of its methods is marked with @ckptreg.hookimpl."
            )
        self.by_name[name] = plugin
        self._methods += (method for method in methods if method.hook in HOOKS)

    def _hook_methods(self, name: str, plugin: object) -> Iterator[_Method]:
        for attribute in dir(plugin):
            if not inspect.isroutine(inspect.getattr_static(plugin, attribute, None)):
                continue  # Looking at a property would run it.
            where = f"{attribute} of plugin {name!r}"
            if options := self._manager.parse_hookimpl_opts(plugin, attribute):
                hook = options.get("specname") or attribute
                method = _Method(name, hook, getattr(plugin, attribute), options)
                if hook in HOOKS or not options["optionalhook"]:
                    _check(method, where)
                yield method
            elif attribute in HOOKS:
                raise PluginError(f"{where} would never run: mark it with @ckptreg.hookimpl.")

    def layout(self, chosen: Layout | None = None) -> Layout:
        """The caller's layout, else the one that plugins offer, else the default."""
        if chosen is not None:
            if not isinstance(chosen, Layout):
                raise ConfigError(f"layout must be a ckptreg.Layout, not {chosen!r}.")
            return chosen
        offers = {name: offer for name, p in self.by_name.items() if (offer := _layout(p))}
        first = next(iter(offers.values()), Layout())
        if any(offer != first for offer in offers.values()):
            raise ConfigError(
                f"The plugins {' and '.join(map(repr, offers))} offer different layouts. "
                "List one of them, or choose with layout=."
            )
        return first

    def tracks(self) -> list[Track]:
        """The scores to follow. A layout's owner comes first, since the best name is its own."""
        owners_first = sorted(self.by_name.values(), key=lambda plugin: not _layout(plugin))
        return [track for plugin in owners_first for track in _tracks(plugin)]

    def stateful(self) -> dict[str, Any]:
        """The plugins that have state, under the names by which a header and ``skip`` know them."""
        return {f"plugin:{n}": plugin for n, plugin in self.by_name.items() if _has_state(plugin)}

    def implements(self, hook: str) -> bool:
        return any(method.hook == hook for method in self._methods)

    def implementers(self, hook: str) -> list[str]:
        """The names of the plugins that have a hook, in the order in which they are called."""
        return [method.plugin for method in self._methods if method.hook == hook]

    def remap(self, weights: Weights, target: Mapping[str, Any], purpose: Purpose) -> None:
        self.hook.remap_keys(weights=weights, target=MappingProxyType(target), purpose=purpose)

    def votes(self, checkpoint: Checkpoint, history: History) -> list[tuple[str, bool]]:
        """Each vote on a checkpoint, with the plugin that cast it."""
        self._votes.clear()
        final = self.hook.should_keep(checkpoint=checkpoint, history=history)
        if final == [vote for _, vote in self._votes]:
            return list(self._votes)
        # A wrapper has changed the list, so the votes that no method cast are its own.
        wrappers = ", ".join(m.plugin for m in self._methods if m.wraps and m.hook == "should_keep")
        if not (isinstance(final, list) and all(vote in (True, False, None) for vote in final)):
            raise PluginError(
                f"Plugin {wrappers!r} wraps should_keep, and so must return a list of votes, as in "
                f"`return (yield)`, not {final!r}."
            )
        casters = {keep: iter([p for p, v in self._votes if v is keep]) for keep in (True, False)}
        return [(next(casters[vote], wrappers), bool(vote)) for vote in final if vote is not None]


def _check(method: _Method, where: str) -> None:
    if method.hook not in HOOKS:
        raise PluginError(f"{where} is not a hook. {suggestion(method.hook, HOOKS)}")
    if inspect.iscoroutinefunction(method.function):
        raise PluginError(f"{where} is a coroutine, which ckptreg does not run.")
    if method.wraps != inspect.isgeneratorfunction(method.function):
        raise PluginError(f"{where} must yield if, and only if, it is marked with wrapper=True.")
    if method.options["wrapper"] and method.options["hookwrapper"]:
        raise PluginError(f"{where} cannot have both wrapper=True and hookwrapper=True.")
    offered = inspect.signature(getattr(hookspecs, method.hook)).parameters
    for argument in inspect.signature(method.function).parameters.values():
        if argument.default is argument.empty and argument.name not in offered:
            hint = suggestion(argument.name, offered)
            raise PluginError(f"{where} has no argument {argument.name!r} to take. {hint}")


def _layout(plugin: object) -> Layout | None:
    return getattr(plugin, "layout", None)


def _tracks(plugin: object) -> list[Track]:
    tracks = getattr(plugin, "tracks", ())
    if not isinstance(tracks, list | tuple) or not all(isinstance(t, Track) for t in tracks):
        raise PluginError(f"The tracks attribute of {type(plugin).__name__} must list Tracks.")
    return list(tracks)


def _has_state(plugin: object) -> bool:
    return hasattr(plugin, "state_dict") and hasattr(plugin, "load_state_dict")
