"""What the command line does, as functions of the same names. None runs a file's code."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ckptreg.tools._average import average
    from ckptreg.tools._convert import convert
    from ckptreg.tools._diff import diff
    from ckptreg.tools._evaluating import pin, unpin
    from ckptreg.tools._inspect import inspect
    from ckptreg.tools._ls import ls
    from ckptreg.tools._match import match
    from ckptreg.tools._plugins import plugins
    from ckptreg.tools._prune import prune
    from ckptreg.tools._simulate import simulate
    from ckptreg.tools._verify import verify

__all__ = [
    "average",
    "convert",
    "diff",
    "inspect",
    "ls",
    "match",
    "pin",
    "plugins",
    "prune",
    "simulate",
    "unpin",
    "verify",
]

if not TYPE_CHECKING:  # Type checkers would take a module with `__getattr__` to have every name.

    def __getattr__(name: str) -> Any:
        """Import a tool on first use, since some of them need torch, which takes seconds."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        module = "evaluating" if name in ("pin", "unpin") else name
        return getattr(importlib.import_module(f"{__name__}._{module}"), name)


def __dir__() -> list[str]:
    return list(__all__)
