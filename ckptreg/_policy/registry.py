"""One list of plugins, checked once and called in order."""

from __future__ import annotations

import inspect
from collections import Counter
from collections.abc import Callable, Container, Iterable, Mapping
from types import MappingProxyType, SimpleNamespace
from typing import Any, NamedTuple

import pluggy

from ckptreg import hookspecs
from ckptreg._errors import CheckpointError, ConfigError, PluginError, suggestion
from ckptreg._policy.history import Checkpoint, History, Track
from ckptreg._policy.layout import Layout
from ckptreg._policy.specs import PluginSpec, build
from ckptreg._policy.weights import Purpose, Weights

HOOKS = ("remap_keys", "should_keep", "on_save", "on_resume", "after_save")


class _Impl(NamedTuple):
    plugin_name: str
    function: Callable[..., Any]
    takes: Container[str]


class Plugins:
    """The plugins of one ``Checkpointer`` or one load, with a pluggy manager of their own."""

    def __init__(self, specs: Iterable[PluginSpec] = ()) -> None:
        if isinstance(specs, str | Mapping) or not isinstance(specs, Iterable):
            raise ConfigError(f"plugins must be a list, as in plugins=[{specs!r}].")
        self.by_name: dict[str, object] = {}
        self._manager = pluggy.PluginManager("ckptreg")
        self._manager.add_hookspecs(hookspecs)
        seen: Counter[str] = Counter()
        for spec in specs:
            name, plugin = build(spec)
            seen[name] += 1
            self._register(name if seen[name] == 1 else f"{name}#{seen[name]}", plugin)
        order = list(self.by_name)
        # pluggy calls the last plugin first, and does not say who answered; so we do the calling.
        self._calls = {
            hook: [
                _Impl(impl.plugin_name, impl.function, inspect.signature(impl.function).parameters)
                for impl in sorted(
                    getattr(self._manager.hook, hook).get_hookimpls(),
                    key=lambda impl: (impl.trylast - impl.tryfirst, order.index(impl.plugin_name)),
                )
            ]
            for hook in HOOKS
        }

    def _register(self, name: str, plugin: object) -> None:
        methods = self._hook_methods(name, plugin)
        if not isinstance(getattr(plugin, "layout", None), Layout | None):
            raise PluginError(f"The layout attribute of plugin {name!r} must be a Layout.")
        if not (methods or _layout(plugin) or _tracks(plugin) or _has_state(plugin)):
            raise PluginError(
                f"{name!r} is not a plugin: none of its methods is marked with @ckptreg.hookimpl."
            )
        try:
            # pluggy compares and hashes plugins, so it gets a stand-in that is only ever itself.
            self._manager.register(_Hooks(**methods), name)
        except pluggy.PluginValidationError as error:
            raise PluginError(" ".join(str(error).splitlines())) from error
        self.by_name[name] = plugin

    def _hook_methods(self, name: str, plugin: object) -> dict[str, Any]:
        methods = {}
        for attribute in dir(plugin):
            if not inspect.isroutine(inspect.getattr_static(plugin, attribute, None)):
                continue  # Looking at a property would run it.
            options = self._manager.parse_hookimpl_opts(plugin, attribute)
            where = f"{attribute} of plugin {name!r}"
            if options is None:
                if attribute in HOOKS:
                    raise PluginError(f"{where} would never run: mark it with @ckptreg.hookimpl.")
                continue
            hook = options.get("specname") or attribute
            if hook not in HOOKS:
                raise PluginError(f"{where} is not a hook. {suggestion(hook, HOOKS)}")
            method = methods[attribute] = getattr(plugin, attribute)
            if (
                options.get("wrapper")
                or options.get("hookwrapper")
                or inspect.isgeneratorfunction(method)
                or inspect.iscoroutinefunction(method)
            ):
                raise PluginError(
                    f"{where} is a wrapper, a generator or a coroutine, which ckptreg does not "
                    "run. Write a plain method, and order it with tryfirst or trylast."
                )
            offered = inspect.signature(getattr(hookspecs, hook)).parameters
            for argument in inspect.signature(method).parameters.values():
                if argument.default is argument.empty and argument.name not in offered:
                    hint = suggestion(argument.name, offered)
                    raise PluginError(f"{where} has no argument {argument.name!r} to take. {hint}")
        return methods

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
        """The plugins that are saved and restored with the rest."""
        return {name: plugin for name, plugin in self.by_name.items() if _has_state(plugin)}

    def implements(self, hook: str) -> bool:
        return bool(self._calls[hook])

    def notify(self, hook: str, **arguments: Any) -> None:
        """Call a hook that has no result."""
        for impl in self._calls[hook]:
            _call(impl, hook, arguments)

    def remap(self, weights: Weights, target: Mapping[str, Any], purpose: Purpose) -> None:
        arguments = {"weights": weights, "target": MappingProxyType(target), "purpose": purpose}
        for impl in self._calls["remap_keys"]:
            weights._editor = impl.plugin_name
            _call(impl, "remap_keys", arguments)

    def votes(self, checkpoint: Checkpoint, history: History) -> list[tuple[str, bool]]:
        """Each plugin that has an opinion, with that opinion."""
        votes = []
        for impl in self._calls["should_keep"]:
            vote = _call(impl, "should_keep", {"checkpoint": checkpoint, "history": history})
            if vote is not None:
                votes.append((impl.plugin_name, vote))
        return votes


class _Hooks(SimpleNamespace):
    __eq__ = object.__eq__
    __hash__ = object.__hash__  # type: ignore[assignment]


def _call(impl: _Impl, hook: str, arguments: Mapping[str, Any]) -> Any:
    try:
        result = impl.function(**{k: v for k, v in arguments.items() if k in impl.takes})
    except PluginError as error:
        raise PluginError(f"Plugin {impl.plugin_name!r}, in {hook}: {error}") from error
    except CheckpointError:
        raise
    except Exception as error:
        raise PluginError(f"Plugin {impl.plugin_name!r} failed in {hook}: {error!r}") from error
    if hook == "should_keep" and getattr(result, "shape", None) == ():
        result = result.item()  # A numpy or torch comparison.
    if result is not None and not (hook == "should_keep" and isinstance(result, bool)):
        wanted = "True, False or None" if hook == "should_keep" else "None: edit the argument"
        raise PluginError(
            f"Plugin {impl.plugin_name!r} returned a {type(result).__name__} from {hook}, "
            f"which must return {wanted}."
        )
    return result


def _layout(plugin: object) -> Layout | None:
    return getattr(plugin, "layout", None)


def _tracks(plugin: object) -> list[Track]:
    tracks = getattr(plugin, "tracks", ())
    if not isinstance(tracks, list | tuple) or not all(isinstance(t, Track) for t in tracks):
        raise PluginError(f"The tracks attribute of {type(plugin).__name__} must list Tracks.")
    return list(tracks)


def _has_state(plugin: object) -> bool:
    return hasattr(plugin, "state_dict") and hasattr(plugin, "load_state_dict")
