"""The commands that write a file: convert and average."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import click

from ckptreg import tools
from ckptreg._cli import options
from ckptreg._cli.terminal import View, console, counted, joined, path, show, some, table, text
from ckptreg._policy.report import report_heading, report_rows

if TYPE_CHECKING:
    from ckptreg.tools._average import Average
    from ckptreg.tools._convert import Conversion

_COLOURS = {"missing": "red", "unexpected": "red", "mismatched": "red", "left out": "yellow"}


@click.command()
@click.argument("source")
@click.argument("output")
@options.plugins
@click.option("--reverse", is_flag=True, help="Undo what the plugins do.")
@click.option("--target", metavar="FILE", help="Weights of the model to fit.")
@options.key
@click.option("--weights-only", is_flag=True, help="Write a bare state dict.")
@click.option("--changed-only", is_flag=True, help="Only the weights that training has changed.")
@click.option("--dtype", metavar="NAME", help="float16, bfloat16, float32 or float64.")
@click.option("--shard-size", metavar="SIZE", help="Of a folder's files. The default is 5GB.")
@click.option("--config", metavar="FILE", help="The folder's config.json.")
@click.option("--dry-run", is_flag=True, help="Only print the report.")
@options.overwrite
@options.as_json
@options.storage
def convert(as_json: bool, **arguments: Any) -> None:
    """Make a checkpoint safe; remap, strip or cast its weights.

    OUTPUT is a .pth, a .safetensors or a folder/ that from_pretrained opens. It never replaces
    an input.
    """
    show(tools.convert(**arguments), _conversion, as_json=as_json)


def _conversion(result: Conversion) -> View:
    rows = report_rows(result.report) if result.report else []
    rows += [("cast", counted(result.cast, "tensor"), "")] if result.cast else []
    rows += [("left out", entry, why) for entry, why in result.left_out.items()]
    between = "\n  " if any(len("  ".join(row)) + 8 > console().width for row in rows) else "  "
    cells = [
        (
            text(action, _COLOURS.get(action, "cyan")),
            joined(keys, text(note, "dim"), separator=between),
        )
        for action, keys, note in rows
    ]
    if result.report:
        yield text(path(report_heading(result.report)), "bold")
    if cells:
        yield table([">", ""], cells)
    if result.inert:
        yield text(f"Objects are now plain dicts, for: {some(result.inert)}.", "yellow")
    yield text(f"{'Wrote' if result.written else 'Would write'} {path(result.output)}.", "bold")


@click.command()
@click.argument("sources", metavar="FILE...", nargs=-1, required=True)
@click.option("-o", "--output", metavar="FILE", required=True, help="A .pth or a .safetensors.")
@click.option("--last", type=int, metavar="K", help="Take a run directory's newest K.")
@click.option("--best", type=int, metavar="K", help="Take a run directory's best K.")
@click.option("--metric", metavar="NAME", help="For --best, if not the run's own.")
@click.option("--mode", type=click.Choice(["max", "min"]), help="Which way --metric is better.")
@options.key
@options.overwrite
@options.as_json
@options.storage
def average(as_json: bool, **arguments: Any) -> None:
    """Average the weights of files, or of a run's best or last."""
    show(tools.average(**arguments), _average, as_json=as_json)


def _average(result: Average) -> View:
    yield text(f"Averaged {counted(result.averaged, 'tensor')} of:")
    yield from (text(f"  {path(name)}") for name in result.inputs)
    if result.copied:
        yield text(f"Taken from the last, having no mean: {some(result.copied, 2)}.", "dim")
    yield text(f"Wrote {path(result.output)}.", "bold")
