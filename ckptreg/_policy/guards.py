"""What pluggy calls in place of a plugin's method, so that what it does bears the plugin's name."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Generator
from typing import Any

from ckptreg import hookspecs
from ckptreg._errors import CheckpointError, PluginError, logger

_YIELDED = object()


def guarded(
    plugin: str, hook: str, method: Callable[..., Any], votes: list[tuple[str, bool]], **style: Any
) -> Callable[..., Any]:
    """A function for pluggy that takes all of a hook's arguments, and calls one plugin's method.

    The method's votes are appended to ``votes``. ``style`` has pluggy's ``wrapper`` and
    ``hookwrapper`` options.
    """
    spec = getattr(hookspecs, hook)
    offered, wanted = (inspect.signature(function).parameters for function in (spec, method))
    taken = [(i, name) for i, name in enumerate(offered) if name in wanted]

    def run(arguments: tuple[Any, ...], code: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Run a plugin's code, with its name on the edits that it makes and on its errors."""
        if hook == "remap_keys":
            arguments[0]._editor = plugin
        try:
            return code(*args, **kwargs)
        except CheckpointError as error:
            # A wrapper lets another plugin's error through, and that has its name already.
            if not isinstance(error, PluginError) or error in args:
                raise
            raise PluginError(f"Plugin {plugin!r}, in {hook}: {error}") from error
        except Exception as error:
            raise PluginError(f"Plugin {plugin!r} failed in {hook}: {error!r}") from error

    def call(*arguments: Any) -> bool | None:
        result = run(arguments, method, **{name: arguments[i] for i, name in taken})
        if hook == "should_keep" and getattr(result, "shape", None) == ():
            result = result.item()  # A numpy or torch comparison.
        logger.debug("Plugin %r answered %s with %r", plugin, hook, result)
        if hook == "should_keep" and isinstance(result, bool):
            votes.append((plugin, result))
            return result
        if result is None:
            return None
        allowed = "True, False or None" if hook == "should_keep" else "None: edit the argument"
        raise PluginError(
            f"Plugin {plugin!r} returned a {type(result).__name__} from {hook}, "
            f"which must return {allowed}."
        )

    def wrap(*arguments: Any) -> Generator[None, Any, Any]:
        """Run a wrapper's two halves, with the other plugins' methods between them."""
        logger.debug("Plugin %r wraps %s", plugin, hook)
        halves = method(**{name: arguments[i] for i, name in taken})
        if run(arguments, _advance, halves.send, None) is _YIELDED:
            try:
                second_half = (halves.send, (yield))
            except BaseException as error:  # The wrapper may handle it, or let it through.
                second_half = (halves.throw, error)
            if (result := run(arguments, _advance, *second_half)) is not _YIELDED:
                return result
        raise PluginError(f"Plugin {plugin!r} must yield exactly once in {hook}.")

    function = functools.wraps(spec)(wrap if any(style.values()) else call)
    return hookspecs.hookimpl(function, **style)


def _advance(resume: Callable[[Any], object], value: object) -> Any:
    """Run a generator on. Gives what it returns, or ``_YIELDED``."""
    try:
        resume(value)
    except StopIteration as end:
        return end.value
    return _YIELDED
