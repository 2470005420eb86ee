"""The command that works out a policy: match."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

import click

from ckptreg import tools
from ckptreg._cli import options
from ckptreg._cli.terminal import complain, counted, show
from ckptreg._errors import printable
from ckptreg._policy.report import key_pattern

if TYPE_CHECKING:
    from ckptreg._policy.matching import Match


@click.command()
@click.argument("source")
@click.argument("target")
@options.key
@click.option("--target-key", metavar="ENTRY", help="The same, for TARGET.")
@options.as_json
@options.storage
def match(as_json: bool, **arguments: Any) -> int:
    """Print the policy that gives SOURCE's weights TARGET's names.

    TARGET is any file of the model's weights, such as torch.save(model.state_dict(), ...) writes.
    The exit status is 1 if some of its tensors are unresolved.
    """
    found = tools.match(**arguments)
    if as_json:
        show(found, lambda _: (), as_json=True)
    else:
        # Not through the console, which would wrap the long lines of what is a file.
        click.echo("\n".join(_policy(found)).encode())
    if found.unresolved:
        complain(
            "warning", f"The policy leaves {counted(len(found.unresolved), 'tensor')} unfilled."
        )
    return int(bool(found.unresolved))


def _policy(found: Match) -> Iterator[str]:
    total = len(found.matched) + len(found.unresolved)
    yield f"# Fills {len(found.matched):,} of the target's {counted(total, 'tensor')}."
    yield "# These rules come from names and shapes alone, so check the model's outputs."
    if found.unresolved:
        yield "#\n# Unresolved, with the source's candidates:"
    for key, more in _first_of_each_pattern(found.unresolved):
        yield printable(f"#   {key}{more}: {' or '.join(found.unresolved[key]) or 'none'}")
    if found.unused:
        yield "#\n# Unused in the source:"
    yield from (printable(f"#   {key}{more}") for key, more in _first_of_each_pattern(found.unused))
    if not found.plugins:
        yield "\nplugins = []"
    for plugin in found.plugins:
        yield "\n[[plugins]]"
        tables = {name: value for name, value in plugin.items() if isinstance(value, dict)}
        yield from (f"{name} = {_toml(plugin[name])}" for name in plugin if name not in tables)
        for name, table in tables.items():
            yield f"[plugins.{name}]"
            yield from (f"{_toml(old)} = {_toml(new)}" for old, new in table.items())


def _first_of_each_pattern(keys: Iterable[str]) -> Iterator[tuple[str, str]]:
    groups = defaultdict(list)
    for key in keys:
        groups[key_pattern(key)].append(key)
    for first, *rest in groups.values():
        yield first, f" (and {len(rest)} like it)" if rest else ""


def _toml(value: Any) -> str:
    """A value as TOML. Regexes go in literal strings, where a backslash needs no escape."""
    if isinstance(value, list):
        items = list(map(_toml, value))
        short = sum(map(len, items)) < 70
        return f"[{', '.join(items)}]" if short else "[\n    " + ",\n    ".join(items) + ",\n]"
    if not isinstance(value, str):
        return str(value)
    if value.isprintable() and "'" not in value:
        return f"'{value}'"
    escaped = (c if c.isprintable() and c not in '"\\' else f"\\U{ord(c):08x}" for c in value)
    return f'"{"".join(escaped)}"'
