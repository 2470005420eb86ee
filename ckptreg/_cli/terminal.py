"""How anything gets printed. Strings are always text: never markup, never control characters."""

from __future__ import annotations

import dataclasses
import json
import math
import os
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from rich.console import Console, RenderableType
from rich.filesize import decimal
from rich.segment import Segment, Segments
from rich.table import Table
from rich.text import Text

from ckptreg._errors import printable

Result = TypeVar("Result")
View = Iterable[RenderableType]

_UNWRAPPED = 100_000


def console(*, stderr: bool = False) -> Console:
    """A pipe gets each row on one line, however long, so that it can be searched."""
    plain = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not (plain.is_terminal or "COLUMNS" in os.environ):
        plain.width = _UNWRAPPED
    return plain


def text(value: object, style: str = "") -> Text:
    return Text(printable(value), style)


def joined(*parts: Text | str | None, separator: str = ", ") -> Text:
    """The parts that are there, in one line."""
    return Text(separator).join(p if isinstance(p, Text) else text(p) for p in parts if p)


def show(result: Result, view: Callable[[Result], View], *, as_json: bool) -> None:
    if as_json:
        # By way of text, which turns NaN and Inf into the strings that strict JSON needs.
        data = json.loads(json.dumps(result, default=dataclasses.asdict), parse_constant=str)
        print(json.dumps(data, indent=2), flush=True)
    else:
        draw(view(result))


def draw(view: View) -> None:
    out = console()
    for part in view:
        for line in out.render_lines(part, pad=False):
            while line and not line[-1].text.strip():
                line.pop()
            last = [Segment(s.text.rstrip(), s.style) for s in line[-1:]]
            out.print(Segments([*line[:-1], *last, Segment.line()]), end="")


def complain(kind: str, message: str) -> None:
    label = Text(f"{kind}: ", "bold red" if kind == "error" else "bold yellow")
    lines = Text("\n").join(map(text, message.split("\n")))
    console(stderr=True).print(Text.assemble(label, lines), soft_wrap=True)


def table(headers: Sequence[str], rows: Iterable[Sequence[Text | str]]) -> Table:
    """A header that starts with ``>`` marks a column of numbers, which are never wrapped."""
    titled = any(header.lstrip(">") for header in headers)
    result = Table(box=None, pad_edge=False, show_header=titled, header_style="dim")
    cells = [[c if isinstance(c, Text) else text(c) for c in row] for row in rows]
    used = [i for i in range(len(headers)) if any(row[i] for row in cells)]
    for header in (headers[i] for i in used):
        number = header.startswith(">")
        title = text(header.removeprefix(">"))
        justify: Any = "right" if number else "left"
        result.add_column(title, justify=justify, no_wrap=number, overflow="fold")
    for row in cells:
        result.add_row(*(row[i] for i in used))
    return result


def path(location: str) -> str:
    """Relative, if it is under the working directory."""
    return location.removeprefix(os.getcwd().rstrip(os.sep) + os.sep)


def size(count: int) -> str:
    return decimal(count) if count >= 1000 else f"{count} B"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def some(names: Sequence[str], limit: int = 4) -> str:
    rest = f" and {len(names) - limit} more" if names[limit:] else ""
    return ", ".join(names[:limit]) + rest


def drawn(unicode: str, plain: str) -> str:
    """Whichever characters the output can hold."""
    return unicode if "utf" in (sys.stdout.encoding or "").lower() else plain


def buckets(values: Sequence[Result], width: int) -> list[Sequence[Result]]:
    """The values in at most ``width`` runs of nearly equal length."""
    count = min(width, len(values))
    return [values[i * len(values) // count : (i + 1) * len(values) // count] for i in range(count)]


def sparkline(values: Sequence[float], width: int, mode: str | None) -> Text:
    """A bar for each value, or for one of each few. Given a ``mode``, the best stands out."""
    pick: Any = {"max": max, "min": min, None: lambda bucket: bucket[-1]}[mode]
    finite = [[v for v in bucket if math.isfinite(v)] for bucket in buckets(values, width)]
    points = [pick(bucket) if bucket else None for bucket in finite]
    known = [point for point in points if point is not None]
    if not known:
        return Text()
    low, span = min(known), max(known) - min(known) or 1.0
    bars = drawn("▁▂▃▄▅▆▇█", "_.-=+*#@")
    line = Text("".join(" " if p is None else bars[round((p - low) / span * 7)] for p in points))
    line.stylize("cyan")
    if mode:
        line.stylize("green", best := points.index(pick(known)), best + 1)
    return line
