"""Describe the installed plugins."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from ckptreg._errors import CheckpointError
from ckptreg._policy.registry import HOOKS
from ckptreg._policy.specs import factory, installed


@dataclass(frozen=True)
class PluginInfo:
    """One installed plugin.

    Attributes:
        package: The distribution that brought it, with its version.
        target: What its entry point names.
        hooks: Unknown, and so empty, where that is a function and not a class.
        options: Each with its default as Python writes it, or None if it is required.
        layout: The numbered name of its layout, if it offers one.
        problem: Why it cannot be used, if it cannot.
    """

    name: str
    package: str
    target: str
    summary: str = ""
    hooks: tuple[str, ...] = ()
    options: Mapping[str, str | None] = field(default_factory=dict)
    layout: str | None = None
    problem: str | None = None


def plugins() -> list[PluginInfo]:
    """Describe every installed plugin. Each is imported for this, but none is built.

    Returns:
        The plugins by name. One that cannot be imported is listed with its ``problem``.
    """
    return [
        _described(PluginInfo(name, f"{p.dist.name} {p.dist.version}" if p.dist else "", p.value))
        for name, points in sorted(installed().items())
        for p in points
    ]


def _described(info: PluginInfo) -> PluginInfo:
    try:
        make = factory(info.name)
    except CheckpointError as error:
        return replace(info, problem=str(error))
    marked = {
        options.get("specname") or name
        for name, member in inspect.getmembers(make)
        if (options := getattr(member, "ckptreg_impl", None))
    }
    first_paragraph = (inspect.getdoc(make) or "").partition("\n\n")[0]
    parameters = inspect.signature(make).parameters.values()
    return replace(
        info,
        summary=" ".join(first_paragraph.replace("``", "").split()),
        hooks=tuple(hook for hook in HOOKS if hook in marked),
        options={
            p.name: None if p.default is p.empty else repr(p.default)
            for p in parameters
            if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)
        },
        layout=getattr(getattr(make, "layout", None), "numbered", None),
    )
