"""The commands for run directories: ls, prune, score, pin and unpin."""

from __future__ import annotations

import math
import time
from collections.abc import Iterable
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn

import click
from rich.text import Text

from ckptreg import ConfigError, NotFoundError, record_metrics, tools
from ckptreg._cli import options
from ckptreg._cli.terminal import (
    View,
    complain,
    console,
    counted,
    draw,
    joined,
    path,
    show,
    size,
    some,
    sparkline,
    table,
    text,
)

if TYPE_CHECKING:
    from ckptreg.tools._ls import Listing
    from ckptreg.tools._prune import Pruning

_COLUMNS_OF_SCORES = 2
_SECONDS_BETWEEN_LOOKS = 1.0
_CORE_REASONS = {
    "newest": "blue",
    "best": "green",
    "pinned": "magenta",
    "not written by this run": "dim",
    "no plugin objects": "dim",
}


@click.command()
@click.argument("directory")
@options.plugins
@click.option("--metric", metavar="NAME", multiple=True, help="A score to show. May repeat.")
@click.option("--follow", is_flag=True, help="List it again whenever it changes, until Ctrl-C.")
@options.as_json
@options.storage
def ls(metric: tuple[str, ...], follow: bool, as_json: bool, **arguments: Any) -> int:
    """List a run's checkpoints, and why each is kept.

    It changes nothing, and is safe beside a live run.
    """
    if follow:
        _follow(metric, arguments, as_json=as_json)
    found = tools.ls(**arguments)
    scored = _metrics_of(found)
    if unknown := [name for name in metric if name not in scored]:
        raise ConfigError(
            f"The run has no score {unknown[0]!r}. It has: {some(scored, 12) or 'none'}."
        )
    show(found, partial(_listing, metrics=list(metric)), as_json=as_json)
    return 1 if found.damaged else 0


def _follow(metrics: tuple[str, ...], arguments: dict[str, Any], *, as_json: bool) -> NoReturn:
    shown = None
    while True:
        try:
            found = tools.ls(**arguments)
        except NotFoundError as error:
            if shown != str(error):
                complain("warning", f"{error} Waiting for it to appear.")
            shown = str(error)
        else:
            if shown != repr(found):  # By its text, since a NaN score is not equal to itself.
                if not as_json:
                    console().clear()  # Only on a terminal.
                show(found, partial(_listing, metrics=list(metrics)), as_json=as_json)
            shown = repr(found)
        time.sleep(_SECONDS_BETWEEN_LOOKS)


def _metrics_of(found: Listing) -> list[str]:
    """The metrics that the run has scores for, the tracked ones first."""
    scored = dict.fromkeys(name for scores in found.scores.values() for name in scores)
    return sorted(scored, key=lambda name: name not in found.tracked)


def _listing(found: Listing, metrics: list[str]) -> View:
    total = sum(checkpoint.size for checkpoint in found.checkpoints)
    origin = None if found.origin in (None, "ckptreg") else f"probably from {found.origin}"
    shared = f"plus {size(found.shared)} of shared tensors" if found.shared else None
    facts = joined(counted(len(found.checkpoints), "checkpoint"), size(total), shared, origin)
    yield joined(text(path(found.directory), "bold"), facts, separator=": ")
    if found.checkpoints:
        yield ""
        yield from _checkpoints(found, metrics or _metrics_of(found)[:_COLUMNS_OF_SCORES])
    notes = [text(f"damaged: {problem}", "red") for problem in found.damaged.values()]
    if found.others:
        notes.append(text(f"Outside the layout: {some(found.others)}.", "dim"))
    if found.set_aside:
        notes.append(text(f"Set aside: {size(found.set_aside)}; see prune --set-aside.", "dim"))
    if notes:
        yield ""
        yield from notes


def _checkpoints(found: Listing, metrics: list[str]) -> View:
    inherited = list(dict.fromkeys(name for c in found.checkpoints for name in c.best_so_far))
    scores = {
        f">{name}": _scores([c.scores.get(name) for c in found.checkpoints])
        for name in metrics
        if name not in inherited
    }
    for name in inherited:
        bests = [c.best_so_far.get(name, c.scores.get(name)) for c in found.checkpoints]
        scores[f">best {name}"] = _scores(bests)
    rows: list[tuple[Text | str, ...]] = [
        (
            text(checkpoint.step, "bold"),
            joined(*checkpoint.files, *(text(link, "cyan") for link in checkpoint.links)),
            size(checkpoint.size),
            *(column[row] for column in scores.values()),
            reasons(checkpoint.kept_by) or text("nothing", "red"),
        )
        for row, checkpoint in enumerate(found.checkpoints)
    ]
    yield table([">step", "files", ">size", *scores, "kept by"], rows)
    # A best so far says neither at which step it was reached nor, from mmengine, which way is up.
    curves, modes = [], {m: mode for m, mode in found.tracked.items() if m not in inherited}
    for name in dict.fromkeys([*metrics, *inherited]):
        series = {c.step: c.best_so_far[name] for c in found.checkpoints if name in c.best_so_far}
        series |= {step: scores[name] for step, scores in found.scores.items() if name in scores}
        if len(series) > 1:
            curves.append(_curve(name, dict(sorted(series.items())), modes.get(name)))
    if curves:
        yield ""
        yield table(["", "", ""], curves)


def _curve(name: str, series: dict[int, float], mode: str | None) -> tuple[Text, Text, Text]:
    numbers = {step: score for step, score in series.items() if not math.isnan(score)}
    note = f"last {series[max(series)]:.5g}"
    if mode and numbers:
        step = (max if mode == "max" else min)(numbers, key=numbers.__getitem__)
        note = f"best {numbers[step]:.5g} at step {step}"
    return text(name, "bold"), sparkline(list(series.values()), 40, mode), text(note, "dim")


def _scores(column: list[float | None]) -> list[str]:
    """Five digits each, with the decimal points in line unless a number needs an exponent."""
    short = [f"{score:.5g}" for score in column if score is not None]
    decimals = max((len(number.partition(".")[2]) for number in short), default=0)
    form = ".5g" if any("e" in number for number in short) else f".{decimals}f"
    return ["" if score is None else format(score, form) for score in column]


def reasons(names: Iterable[str]) -> Text:
    return joined(*(text(name, _CORE_REASONS.get(name, "yellow")) for name in names))


@click.command()
@click.argument("directory")
@options.plugins
@click.option("--set-aside", is_flag=True, help="Also clear what was set aside.")
@click.option("--yes", "delete", is_flag=True, help="Delete, and do not just show.")
@click.option("--adopt", is_flag=True, help="Include held files, and those of other programs.")
@options.take_over
@options.as_json
@options.storage
def prune(as_json: bool, **arguments: Any) -> None:
    """Show what a policy would delete; with --yes, delete it."""
    show(tools.prune(**arguments), _pruning, as_json=as_json)


def _pruning(result: Pruning) -> View:
    gone = text("deleted" if result.done else "delete", "red")
    rows = [(f, gone, text("set aside" if f.step is None else "", "dim")) for f in result.deleted]
    rows += [(f, text("keep", "green"), reasons(f.reasons)) for f in result.kept]
    rows.sort(key=lambda row: (row[0].step is None, row[0].step))
    if rows:
        yield table([">", "", ">", ""], [(a, f.name, size(f.size), why) for f, a, why in rows])
        yield ""
    what = f"{counted(len(result.deleted), 'file')}, freeing {size(result.freed)}"
    if not result.deleted:
        yield text("Nothing to delete.")
    else:
        yield text(
            f"Deleted {what}." if result.done else f"Would delete {what}. To do so, add --yes."
        )
    if result.adoptable:
        more = counted(len(result.adoptable), "file")
        yield text(f"With --adopt, {more} would go too: held, or not written by this run.")


@click.command()
@click.argument("directory")
@click.argument("step", type=int)
@click.argument("scores", metavar="NAME=SCORE...", nargs=-1, required=True)
@options.plugins
@options.storage
def score(step: int, scores: tuple[str, ...], **arguments: Any) -> None:
    """Give a checkpoint its scores, even while the run trains."""
    metrics = {}
    for given in scores:
        name, _, number = given.rpartition("=")
        if not name or name in metrics:
            raise ConfigError(f"Give each metric once, as in accuracy=0.81, not as {given!r}.")
        metrics[name] = click.FLOAT(number)
    record_metrics(step=step, metrics=metrics, **arguments)
    draw([text(f"Step {step} is scored.")])


@click.command()
@click.argument("directory")
@click.argument("step", type=int)
@options.take_over
@options.storage
def pin(step: int, **arguments: Any) -> None:
    """Protect a step from retention."""
    tools.pin(step=step, **arguments)
    draw([text(f"Step {step} is pinned.")])


@click.command()
@click.argument("directory")
@click.argument("step", type=int)
@options.take_over
@options.storage
def unpin(step: int, **arguments: Any) -> None:
    """Leave a pinned or held step to the plugins again."""
    tools.unpin(step=step, **arguments)
    draw([text(f"Step {step} is not pinned or held. The next save or prune may delete it.")])
