"""What the command line does, as functions of the same names. None runs a file's code."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ckptreg.tools._average import Average, average
    from ckptreg.tools._convert import Conversion, convert
    from ckptreg.tools._diff import Change, Difference, diff
    from ckptreg.tools._inspect import Entry, Inspection, TensorInfo, inspect
    from ckptreg.tools._ls import ListedStep, Listing, ls
    from ckptreg.tools._plugins import PluginInfo, plugins
    from ckptreg.tools._prune import PrunedFile, Pruning, pin, prune, unpin
    from ckptreg.tools._simulate import Forecast, simulate
    from ckptreg.tools._verify import Verification, verify

__all__ = [
    "Average",
    "Change",
    "Conversion",
    "Difference",
    "Entry",
    "Forecast",
    "Inspection",
    "ListedStep",
    "Listing",
    "PluginInfo",
    "PrunedFile",
    "Pruning",
    "TensorInfo",
    "Verification",
    "average",
    "convert",
    "diff",
    "inspect",
    "ls",
    "pin",
    "plugins",
    "prune",
    "simulate",
    "unpin",
    "verify",
]

# Imported on first use: the last three need torch, which takes seconds.
_MODULES = {
    "_inspect": ("Entry", "Inspection", "TensorInfo", "inspect"),
    "_ls": ("ListedStep", "Listing", "ls"),
    "_plugins": ("PluginInfo", "plugins"),
    "_prune": ("PrunedFile", "Pruning", "pin", "prune", "unpin"),
    "_simulate": ("Forecast", "simulate"),
    "_verify": ("Verification", "verify"),
    "_average": ("Average", "average"),
    "_convert": ("Conversion", "convert"),
    "_diff": ("Change", "Difference", "diff"),
}

if not TYPE_CHECKING:  # Or type checkers would take any name to exist.

    def __getattr__(name: str) -> Any:
        for module, names in _MODULES.items():
            if name in names:
                return getattr(importlib.import_module(f"{__name__}.{module}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
