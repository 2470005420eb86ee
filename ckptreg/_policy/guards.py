"""What pluggy calls in place of a plugin's method, so that what it does bears the plugin's name."""

from __future__ import annotations

import functools
import inspect
import logging
from collections.abc import Callable, Generator
from typing import Any

from ckptreg import hookspecs
from ckptreg._errors import CheckpointError, PluginError, logger


class Guard:
    """One hook method of one plugin. Its votes are appended to ``votes``."""

    def __init__(
        self, plugin: str, hook: str, method: Callable[..., Any], votes: list[tuple[str, bool]]
    ) -> None:
        self._plugin, self._hook, self._method, self._votes = plugin, hook, method, votes
        self._spec = getattr(hookspecs, hook)
        offered, taken = (inspect.signature(f).parameters for f in (self._spec, method))
        self._taken = [(i, name) for i, name in enumerate(offered) if name in taken]

    def hookimpl(self, *, wrapper: bool, hookwrapper: bool) -> Callable[..., Any]:
        """A function for pluggy, which takes all of the hook's arguments."""

        def call(*arguments: Any) -> Any:
            return self._call(arguments)

        def wrap(*arguments: Any) -> Generator[None, Any, Any]:
            return (yield from self._wrap(arguments))

        function = functools.wraps(self._spec)(wrap if wrapper or hookwrapper else call)
        return hookspecs.hookimpl(function, wrapper=wrapper, hookwrapper=hookwrapper)

    def _call(self, arguments: tuple[Any, ...]) -> bool | None:
        result = self._run(arguments, self._method, **{n: arguments[i] for i, n in self._taken})
        if self._hook == "should_keep" and getattr(result, "shape", None) == ():
            result = result.item()  # A numpy or torch comparison.
        if logger.isEnabledFor(logging.DEBUG):
            logger.debug("Plugin %r answered %s with %r", self._plugin, self._hook, result)
        if self._hook == "should_keep" and isinstance(result, bool):
            self._votes.append((self._plugin, result))
            return result
        if result is None:
            return None
        wanted = "True, False or None" if self._hook == "should_keep" else "None: edit the argument"
        raise PluginError(
            f"Plugin {self._plugin!r} returned a {type(result).__name__} from {self._hook}, "
            f"which must return {wanted}."
        )

    def _wrap(self, arguments: tuple[Any, ...]) -> Generator[None, Any, Any]:
        """Run a wrapper's two halves, with the other plugins' methods between them."""
        logger.debug("Plugin %r wraps %s", self._plugin, self._hook)
        halves = self._method(**{name: arguments[i] for i, name in self._taken})
        if self._run(arguments, _advance, halves.send, None) is _YIELDED:
            try:
                second_half = (halves.send, (yield))
            except BaseException as error:  # The wrapper may handle it, or let it through.
                second_half = (halves.throw, error)
            if (result := self._run(arguments, _advance, *second_half)) is not _YIELDED:
                return result
        raise PluginError(f"Plugin {self._plugin!r} must yield exactly once in {self._hook}.")

    def _run(self, arguments: tuple[Any, ...], code: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._hook == "remap_keys":
            arguments[0]._editor = self._plugin
        try:
            return code(*args, **kwargs)
        except CheckpointError as error:
            # A wrapper lets another plugin's error through, and that has its name already.
            if not isinstance(error, PluginError) or error in args:
                raise
            raise PluginError(f"Plugin {self._plugin!r}, in {self._hook}: {error}") from error
        except Exception as error:
            raise PluginError(
                f"Plugin {self._plugin!r} failed in {self._hook}: {error!r}"
            ) from error


_YIELDED = object()


def _advance(resume: Callable[[Any], object], value: object) -> Any:
    """Run a generator on. Gives what it returns, or ``_YIELDED``."""
    try:
        resume(value)
    except StopIteration as end:
        return end.value
    return _YIELDED
