"""The commands about plugins themselves: simulate and plugins."""

from __future__ import annotations

from collections.abc import Collection
from itertools import groupby
from typing import TYPE_CHECKING, Any

import click
from rich.padding import Padding
from rich.text import Text

from ckptreg import tools
from ckptreg._cli import options
from ckptreg._cli.runs import reasons
from ckptreg._cli.terminal import (
    View,
    buckets,
    console,
    counted,
    drawn,
    joined,
    show,
    some,
    sparkline,
    table,
    text,
)

if TYPE_CHECKING:
    from ckptreg.tools._plugins import PluginInfo
    from ckptreg.tools._simulate import Forecast


@click.command()
@options.plugins
@click.option("--steps", type=int, metavar="N", required=True, help="The run's last step.")
@click.option("--every", default=1, metavar="N", help="Steps between saves.")
@click.option("--seconds-per-step", default=60.0, metavar="S", help="For plugins that go by time.")
@options.as_json
def simulate(as_json: bool, **arguments: Any) -> None:
    """Draw what a policy keeps, before any GPU time is spent."""
    show(tools.simulate(**arguments), _forecast, as_json=as_json)


def _forecast(result: Forecast) -> View:
    by_reason: dict[str, list[int]] = {}
    for step, names in result.kept_by.items():
        for name in names:
            by_reason.setdefault(name, []).append(step)
    labels = max(len(name) for name in [*by_reason, *result.scores, "kept"])
    width = min(max(min(console().width, 120) - labels - 2, 10), len(result.steps))
    first, last = str(result.steps[0]), str(result.steps[-1])
    rows = [(text(m, "dim"), sparkline(s, width, None)) for m, s in result.scores.items()]
    rows += [(reasons([n]), _marks(result, set(kept), width, "")) for n, kept in by_reason.items()]
    rows.append((text("kept", "bold"), _marks(result, result.kept_by, width, "green")))
    axis = f"{first} {last:>{max(width - len(first) - 1, 0)}}" if first != last else first
    yield table([">", ""], [*rows, (text("step", "dim"), text(axis, "dim"))])
    yield ""
    left = f"{len(result.kept_by):,} of {counted(len(result.steps), 'checkpoint')}"
    yield text(f"Keeps {left}: {some(_ranges(result.kept_by), 24)}.")
    if result.scores:
        yield text("The scores are made up; yours will put the best elsewhere.", "dim")


def _marks(result: Forecast, kept: Collection[int], width: int, style: str) -> Text:
    mark, gap = list(drawn("█·", "#."))
    held = (any(step in kept for step in bucket) for bucket in buckets(result.steps, width))
    return Text.assemble(*((mark, style) if here else (gap, "dim") for here in held))


def _ranges(steps: Collection[int]) -> list[str]:
    runs = [[s for _, s in run] for _, run in groupby(enumerate(steps), lambda p: p[1] - p[0])]
    return [f"{run[0]}-{run[-1]}" if run[2:] else ", ".join(map(str, run)) for run in runs]


@click.command()
@options.as_json
def plugins(as_json: bool) -> None:
    """List the installed plugins, with their hooks and options."""
    show(tools.plugins(), _plugins, as_json=as_json)


def _plugins(found: list[PluginInfo]) -> View:
    for plugin in found:
        given = (
            k if default is None else f"{k}={default}" for k, default in plugin.options.items()
        )
        parts = [*plugin.hooks, *([f"layout {plugin.layout}"] if plugin.layout else [])]
        name, package = text(plugin.name, "bold yellow"), text(f"({plugin.package})", "dim")
        yield joined(name, text(", ".join(given), "cyan"), package, separator="  ")
        about = text(plugin.problem, "red") if plugin.problem else text(plugin.summary)
        for line in filter(None, [about, text(", ".join(parts), "dim")]):
            yield Padding(line, (0, 0, 0, 2), expand=False)
