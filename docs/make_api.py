"""Write docs/api.md from the docstrings. Run it as `.venv/bin/python docs/make_api.py`."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import griffe

PAGE = Path(__file__).resolve().with_name("api.md")
MODULES = ["ckptreg", "ckptreg.hookspecs", "ckptreg.surgery", "ckptreg.testing", "ckptreg.tools"]
LINE_LENGTH = 100
INTRODUCTION = """\
<!-- Generated from the docstrings. To update it: .venv/bin/python docs/make_api.py -->
# API reference

The public calls and classes, with their arguments, results and errors. The [tutorial](tutorial.md)
shows how they fit together. The [mmengine](mmengine.md) and [mmcv](mmcv.md) Hooks, the
[Lightning](lightning.md) and [transformers](transformers.md) callbacks, the
[built-in plugins](library.md#plugins), the [policies](policies.md) and the [drop-ins](drop-ins.md)
have pages of their own. In the signatures, `Source` is a path or a URL, and `PluginSpec` is a
plugin's name, a `{"type": name, **options}` mapping, or an instance."""


def render() -> str:
    """The text of the page. The source is parsed and not imported, so this needs no torch."""
    package = griffe.load("ckptreg", search_paths=[PAGE.parents[1]], allow_inspection=False)
    blocks = [INTRODUCTION]
    for name in MODULES:
        module = package.modules_collection[name]
        members = public_members(module)
        links = (f"[`{member.name}`](#{anchor(f'{name}.{member.name}')})" for member in members)
        summary = markdown(module.docstring.lines[0])
        blocks += [f"## `{name}`", summary, ",\n".join(links)]
        for member in members:
            blocks += describe(member, f"{name}.{member.name}", "###")
    return "\n\n".join(blocks) + "\n"


def public_members(module: Any) -> list[Any]:
    """What `__all__` lists or, in the module of hooks, the functions. Errors come last."""
    if module.exports is None:
        return [member for member in module.members.values() if is_own_function(member)]
    members = [module[str(name)] for name in module.exports]
    return sorted(members, key=lambda m: (m.name.endswith(("Error", "Warning")), m.name.lower()))


def is_own_function(member: Any) -> bool:
    return not member.is_alias and member.is_function


def describe(member: Any, title: str, heading: str) -> Iterator[str]:
    yield f"{heading} `{title}`"
    yield f"```py\n{signature(member)}\n```"
    if member.docstring:
        # Each result here is one value, whose description may run over several lines.
        sections = member.docstring.parse(
            "google", returns_multiple_items=False, returns_named_value=False, warnings=False
        )
        for section in sections:
            yield from describe_section(section)
    if member.is_class:
        for name, inner in member.members.items():
            if inner.docstring and not name.startswith("_"):
                yield from describe(inner, f"{member.name}.{name}", "####")


def signature(member: Any) -> str:
    if member.is_attribute:
        if member.annotation:
            return f"{member.name}: {member.annotation}"
        return f"{member.name} = {member.value}"
    if member.is_function:
        return call(member.name, member.parameters, f" -> {member.returns}")
    # Users catch or are given these, and do not make them. The surgery's base is a detail.
    if member.bases and str(member.bases[0]) != "Edit":
        return f"class {member.name}({', '.join(map(str, member.bases))})"
    return call(f"class {member.name}", member.parameters, "")


def call(name: str, parameters: Any, result: str) -> str:
    parts: list[str] = []
    for parameter in parameters:
        if parameter.name in ("self", "cls"):
            continue
        if parameter.kind is griffe.ParameterKind.keyword_only and "*" not in parts:
            parts.append("*")
        part = f"{parameter.name}: {parameter.annotation}"
        if parameter.kind is griffe.ParameterKind.var_positional:
            part = f"*{part}"
        elif parameter.kind is griffe.ParameterKind.var_keyword:
            part = f"**{part}"
        elif parameter.default is not None:
            part += f" = {parameter.default}"
        parts.append(part)
    line = f"{name}({', '.join(parts)}){result}"
    if len(line) <= LINE_LENGTH:
        return line
    return "\n".join([f"{name}(", *(f"    {part}," for part in parts), f"){result}"])


def describe_section(section: Any) -> Iterator[str]:
    match section.kind.value:
        case "text":
            yield markdown(section.value)
        case "parameters" | "attributes":
            yield "**Arguments**" if section.kind.value == "parameters" else "**Attributes**"
            yield "\n".join(item(entry.name, entry.description) for entry in section.value)
        case "returns":
            yield f"**Returns:** {one_line(section.value[0].description)}"
        case "raises":
            yield "**Raises**"
            yield "\n".join(item(entry.annotation, entry.description) for entry in section.value)
        case "admonition" if section.title == "Example":
            yield "**Example**"
            yield f"```pycon\n{section.value.description}\n```"
        case _:
            raise ValueError(f"{__file__} cannot yet show a section such as {section.as_dict()}.")


def item(name: object, description: str) -> str:
    return f"- `{name}`: {one_line(description)}"


def one_line(text: str) -> str:
    return " ".join(markdown(text).split())


def markdown(text: str) -> str:
    """Docstrings put code in double backticks, and Markdown in single ones."""
    return text.replace("``", "`")


def anchor(title: str) -> str:
    """The link target that GitHub gives to a heading."""
    return re.sub(r"[^\w-]", "", title.lower())


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
