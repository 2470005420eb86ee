"""What holds for every command: text stays text, errors are short, and output fits its place."""

import math
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import ckptreg.tools
from support.runs import ROOT, training
from support.shell import LEGACY

NASTY = "[red]a[/b]:smile:\x1b[2J\n\u202e"
SHOWN = r"[red]a[/b]:smile:\x1b[2J\n\u202e"
COLOUR = re.compile(r"\x1b\[(\d+;)*[39][0-7]m")


@pytest.fixture
def commands():
    torch.save({"model": {NASTY: torch.tensor([math.nan])}, NASTY: 1}, "a.pth")
    torch.save({"w": torch.ones(1)}, "b.pth")
    with ckptreg.Checkpointer("run", training()) as checkpointer:
        checkpointer.save(1, {NASTY: 1})
        checkpointer.save(2, {NASTY: math.nan})
    return [
        (0, "inspect", "a.pth"),
        (0, "ls", "run"),
        (1, "verify", "--finite", "a.pth"),
        (1, "diff", "a.pth", "b.pth"),
        (0, "convert", "a.pth", "c.pth", "--dry-run", "--target", "b.pth"),
    ]


def test_text_from_a_file_stays_text(cli, commands):
    for code, *command in commands:
        out = cli(*command, code=code).out
        assert SHOWN in out
        assert "\x1b" not in out
        assert NASTY in repr(cli(*command, "--json", code=code).json).encode().decode(
            "unicode_escape"
        )
    assert SHOWN in cli("average", "a.pth", "b.pth", "-o", "c.pth", code=1).err


def test_a_terminal_gets_colour_within_its_width_unless_no_color_is_set(cli, commands, monkeypatch):
    for name, value in {"FORCE_COLOR": "1", "TERM": "xterm", "COLUMNS": "80"}.items():
        monkeypatch.setenv(name, value)
    commands += [
        (0, "inspect", LEGACY / "swin.torch1.pth", "--depth", 9),
        (0, "plugins"),
        (0, "simulate", "--steps", 300, "-p", "ovsegmentor"),
        (0, "prune", "run", "-p", "keep_last:n=1"),
    ]
    out = "".join(cli(*command, code=code).out for code, *command in commands)
    assert COLOUR.search(out)
    assert max(map(len, re.sub(r"\x1b\[[\d;]*m", "", out).splitlines())) <= 80
    monkeypatch.setenv("NO_COLOR", "1")
    assert not COLOUR.search("".join(cli(*command, code=code).out for code, *command in commands))


def test_a_pipe_gets_whole_rows(cli):
    torch.save({"k" * 300: torch.ones(1)}, "a.pth")
    lines = cli("inspect", "a.pth").out.splitlines()
    assert lines[-1].startswith("k" * 300)
    assert lines == [line.rstrip() for line in lines]


@pytest.mark.parametrize(
    ("code", "arguments", "message"),
    [
        (2, "inspekt a.pth", "No such command"),
        (2, "inspect", "Missing argument"),
        (2, "inspect a.pth --jsn", "--json"),
        (2, "pin . one", "integer"),
        (2, "ls page.pth", "is a file"),
        (2, "ls . --metric top1", "no score 'top1'"),
        (2, "prune . -p swin", "No plugin that deletes"),
        (2, "convert two.pth out.pth --weights-only", "(--key in a command"),
        (2, "convert two.pth out.pth --dtype fp16", "float16"),
        (2, "convert two.pth out.pth -p keep_last:n=1", "would do nothing"),
        (2, "convert two.pth out.pth --shard-size 1GB", "are for a folder"),
        (2, "simulate --steps 0", "above 0"),
        (1, "inspect a.pth", "a.pth"),
        (1, "inspect page.pth", "HTML"),
        (1, "inspect .", "is a directory"),
        (1, "convert two.pth page.pth/out.pth", "page.pth"),
    ],
)
def test_an_error_is_a_line_or_two_on_stderr(cli, code, arguments, message):
    Path("page.pth").write_text("<html>Sign in</html>")
    torch.save({"model": {"w": torch.ones(1)}, "net": {"w": torch.ones(1)}}, "two.pth")
    outcome = cli(*arguments.split(), code=code)
    assert outcome.out == ""
    assert message in outcome.err
    assert len(outcome.err.splitlines()) <= 2


def test_an_ascii_stream_and_a_closed_pipe_give_no_traceback():
    torch.save({"é.a": torch.ones(1), "é.b": torch.ones(1)}, "a.pth")
    command = [sys.executable, "-m", "ckptreg", "inspect", "a.pth"]
    environment = {**os.environ, "PYTHONIOENCODING": "ascii"}
    assert rb"\xe9" in subprocess.check_output(command, env=environment)
    reader, writer = os.pipe()
    os.close(reader)
    closed = subprocess.run([*command, "--json"], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert closed.stderr == b""


def test_the_manual_has_every_command_and_option(cli):
    manual = (ROOT / "docs" / "cli.md").read_text(encoding="utf-8")
    assert ckptreg.__version__ in cli("--version").out
    for command in filter(str.islower, ckptreg.tools.__all__):
        assert f"ckptreg {command}" in manual
        for option in re.findall(r"--[a-z][a-z-]+", cli(command, "--help").out):
            assert option in manual
