"""The commands that look at files: inspect, verify and diff."""

from __future__ import annotations

import json
import shlex
import time
from collections import Counter
from functools import partial
from typing import TYPE_CHECKING, Any

import click

from ckptreg import tools
from ckptreg._cli import options
from ckptreg._cli.terminal import (
    View,
    console,
    counted,
    joined,
    path,
    show,
    size,
    some,
    table,
    text,
)
from ckptreg._cli.tree import tensor_tree

if TYPE_CHECKING:
    from ckptreg.tools._diff import Difference
    from ckptreg.tools._inspect import Inspection
    from ckptreg.tools._verify import Verification

_COLOURS = {"ok": "green", "unverified": "yellow", "skipped": "dim"}


@click.command()
@click.argument("source", metavar="FILE")
@options.key
@click.option("--depth", type=click.IntRange(1), metavar="N", help="Levels of keys to show.")
@options.as_json
@options.storage
def inspect(depth: int | None, as_json: bool, **arguments: Any) -> None:
    """Show what is in a checkpoint, without reading its tensors."""
    show(tools.inspect(**arguments), partial(_inspection, depth=depth), as_json=as_json)


def _inspection(found: Inspection, depth: int | None) -> View:
    checksums = "with checksums" if found.checksummed else "without checksums"
    yield text(path(found.path), "bold")
    facts = {
        "format": f"{found.format}, {size(found.size)}, {checksums}",
        "origin": found.origin if found.time else found.origin and f"probably {found.origin}",
        "step": None if found.step is None else str(found.step),
        "saved": found.time and time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(found.time)),
        "marked": found.mark,
        "scores": ", ".join(f"{name} {score:.5g}" for name, score in found.scores.items()),
        "classes": found.classes and f"{some(found.classes)} (not run)",
    }
    yield table(["", ""], [(text(k, "dim"), str(fact)) for k, fact in facts.items() if fact])
    if found.entries:
        yield ""
        rows = [
            (text(e.name, "bold"), f"{e.tensors:,}", size(e.size), text(e.summary, "dim"))
            if e.tensors
            else (text(e.name, "bold"), "", "", text(e.summary, "dim"))
            for e in found.entries
        ]
        yield table(["entry", ">tensors", ">size", ""], rows)
    if found.tensors:
        dtypes = Counter(tensor.dtype for tensor in found.tensors)
        held = (f"{count} {dtype}" for dtype, count in dtypes.most_common())
        yield ""
        yield joined(text(found.weights or "weights", "bold"), ", ".join(held), separator=": ")
        yield tensor_tree(found.tensors, depth)


@click.command()
@click.argument("sources", metavar="PATH...", nargs=-1, required=True)
@click.option("--finite", is_flag=True, help="Also look for NaN and Inf.")
@options.as_json
@options.storage
def verify(as_json: bool, **arguments: Any) -> int:
    """Check files, or all the checkpoints under a folder, against their checksums."""
    from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn

    from ckptreg.tools._verify import verify_with_progress

    errors = console(stderr=True)
    columns = ("Verifying", BarColumn(), DownloadColumn(), TimeRemainingColumn())
    with Progress(*columns, console=errors, transient=True, disable=not errors.is_terminal) as bar:
        task = bar.add_task("", total=None)
        results = verify_with_progress(
            progress=lambda done, total: bar.update(task, completed=done, total=total), **arguments
        )
    show(results, _verifications, as_json=as_json)
    return 0 if all(result.sound for result in results) else 1


def _verifications(results: list[Verification]) -> View:
    rows = []
    others = [r.path for r in results if r.status == "skipped" and not r.problem]
    for result in (r for r in results if r.status != "skipped" or r.problem):
        rows.append((text(result.status, _COLOURS.get(result.status, "bold red")), result.path))
        counts = [f"{key} ({count:,})" for key, count in (result.non_finite or {}).items()]
        if note := some(counts) or result.problem:
            rows.append((text(""), note))
    yield table([">", ""], rows)
    if others:  # Each of a run's folders has the same few, so a name is given once.
        names = list(dict.fromkeys(other.rpartition("/")[2] for other in others))
        yield text(f"Not checked, being no checkpoints: {some(names, 12)}.", "dim")
    statuses = Counter(result.status for result in results)
    skipped = statuses.pop("skipped", 0)
    tally = ", ".join(f"{count} {status}" for status, count in statuses.items())
    notes = f" {skipped:,} more skipped." if skipped else ""
    notes += " Unverified files have no checksums." if "unverified" in statuses else ""
    yield text(f"{counted(statuses.total(), 'file')}: {tally}.{notes}")


@click.command()
@click.argument("a")
@click.argument("b")
@options.plugins
@options.key
@click.option("--key-b", metavar="ENTRY", help="The same for B, if it differs.")
@click.option("--top", type=click.IntRange(1), default=8, metavar="N", help="Rows of each kind.")
@options.as_json
@options.storage
def diff(key: str | None, key_b: str | None, top: int, as_json: bool, **arguments: Any) -> int:
    """Compare two checkpoints' weights.

    Plugins remap A first. Exits with 1 if the weights differ.
    """
    found = tools.diff(key_a=key, key_b=key_b or key, **arguments)
    show(found, partial(_difference, top=top), as_json=as_json)
    return 1 if found else 0


def _difference(found: Difference, top: int) -> View:
    if not found:
        yield text(f"The weights are the same, in all of {counted(found.same, 'key')}.", "green")
        return
    groups = {
        "only in A": [(key, "", "", "") for key in found.only_a],
        "only in B": [(key, "", "", "") for key in found.only_b],
    }
    for change in found.changed:
        numbers = ("" if n is None else f"{n:.3g}" for n in (change.largest, change.relative))
        largest, relative = numbers
        kinds = f"{change.a} -> {change.b}" if change.a else ""
        groups.setdefault(change.kind, []).append((change.key, kinds, largest, relative))
    rows = []
    for kind, group in groups.items():
        label = text(kind, {"only in A": "red", "only in B": "green"}.get(kind, "yellow"))
        rows += [(label, *row) for row in group[:top]]
        rows += [(label, f"... and {len(group) - top} more", "", "", "")] if group[top:] else []
    yield table([">", "key", "A -> B", ">largest", ">relative"], rows)
    words = {kind: f"differing in {kind}" for kind in ("shape", "dtype", "values")}
    tally = (f"{len(group)} {words.get(kind, kind)}" for kind, group in groups.items() if group)
    yield ""
    yield text(f"Keys: {', '.join([f'{found.same} the same', *tally])}.")
    if found.rules:
        rules = json.dumps(found.rules, ensure_ascii=False, separators=(",", ":"))
        yield text(f"{counted(found.aligned, 'more key')} of A would match with:")
        yield text(f"  -p {shlex.quote(f'rename:rules={rules}')}", "bold")
