"""The command line: arguments in, one call to ``ckptreg.tools``, a view of its result out."""

from __future__ import annotations

import io
import sys
import warnings
from collections.abc import Sequence

import click

import ckptreg
from ckptreg._cli import files, matching, policies, runs, writing
from ckptreg._cli.terminal import complain
from ckptreg._secrets import scrub


@click.group(
    commands=[
        *(files.inspect, files.verify, files.diff),
        *(matching.match, writing.convert, writing.average),
        *(runs.ls, runs.prune, runs.score, runs.pin, runs.unpin),
        *(policies.simulate, policies.plugins),
    ],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(ckptreg.__version__, message="ckptreg %(version)s")
def _ckptreg() -> None:
    """Look into, check, convert and prune PyTorch checkpoints, running none of their code."""


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command. Gives 0 if all is well, 1 for a finding or a failure, 2 for wrong use."""
    arguments = sys.argv[1:] if arguments is None else arguments
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    with warnings.catch_warnings():
        warnings.simplefilter("always", ckptreg.CheckpointWarning)
        warnings.showwarning = lambda message, *_, **__: complain("warning", str(message))
        try:
            return _ckptreg(list(arguments) or ["--help"], "ckptreg", standalone_mode=False) or 0
        except click.Abort:
            return 130  # Ctrl-C, as shells count it.
        except click.UsageError as error:
            command = error.ctx.command_path if error.ctx else "ckptreg"
            complain("error", f"{scrub(error.format_message())}\nSee: {command} --help")
            return 2
        except ckptreg.CheckpointError as error:
            complain("error", str(error))
            return 2 if isinstance(error, ckptreg.ConfigError) else 1
        except (OSError, MemoryError) as error:
            complain("error", scrub(f"{type(error).__name__}: {error}"))
            return 1
