"""Tiny training state, and ways to look at it and at a run directory."""

import copy
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import torch
from torch import nn

TESTS = Path(__file__).parents[1]
ROOT = TESTS.parent


def network(classes=2):
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, classes))


def training(model=None):
    model = network() if model is None else model
    return {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), lr=0.1)}


def small():
    """The state that the frozen runs in format 1 hold."""
    return training(torch.nn.Linear(2, 3))


def train(state):
    """One optimizer step that changes every parameter, each in its own way."""
    state["optimizer"].zero_grad()
    sum((p**2 + p).sum() for p in state["model"].parameters()).backward()
    state["optimizer"].step()
    return state


def fill(state, value):
    """Make the weights say which step they are from."""
    with torch.no_grad():
        for parameter in state["model"].parameters():
            parameter.fill_(value)


def filled_with(state):
    (value,) = {v for p in state["model"].parameters() for v in p.flatten().tolist()}
    return value


def snapshot(state):
    return copy.deepcopy({name: value.state_dict() for name, value in state.items()})


def assert_same(actual, expected, path="value"):
    """Equal bit for bit, through any nesting."""
    if isinstance(expected, torch.Tensor):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), path
        assert torch.equal(actual, expected), path
    elif isinstance(expected, dict):
        assert actual.keys() == expected.keys(), path
        for key in expected:
            assert_same(actual[key], expected[key], f"{path}[{key!r}]")
    elif isinstance(expected, list | tuple):
        assert (type(actual), len(actual)) == (type(expected), len(expected)), path
        for index, item in enumerate(expected):
            assert_same(actual[index], item, f"{path}[{index}]")
    else:
        assert actual == expected, path


def names(directory):
    """What `ls` shows."""
    return sorted(name for name in os.listdir(directory) if not name.startswith("."))


def steps(checkpointer):
    return [checkpoint.step for checkpoint in checkpointer.history]


def python(code, *arguments, check=True, **options):
    """Run code in a new interpreter, in which `support` can be imported."""
    environment = {**os.environ, "PYTHONPATH": str(TESTS), **options.pop("env", {})}
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    done = subprocess.run(
        command, capture_output=True, text=True, env=environment, timeout=200, **options
    )
    assert not (check and done.returncode), done.stdout + done.stderr
    return done
