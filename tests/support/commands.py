"""Fixtures for the tests of the tools and of the command line that calls them."""

import json
import os
from dataclasses import dataclass

import pytest

import ckptreg
from ckptreg._cli import main
from support.runs import fill, train, training


@dataclass
class Outcome:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out, parse_constant=pytest.fail)


@pytest.fixture(autouse=True)
def in_an_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("COLUMNS", "FORCE_COLOR", "NO_COLOR", "CKPTREG_STORAGE_OPTIONS"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def cli(capsys):
    """Run a command, and check its exit code."""

    def run(*arguments, code=0):
        capsys.readouterr()
        outcome = Outcome(main([str(argument) for argument in arguments]), *capsys.readouterr())
        assert outcome.code == code, outcome.out + outcome.err
        return outcome

    return run


@pytest.fixture
def make_run():
    """Save steps 1, 2, ... with these accuracies. Each step's weights are its number."""

    def make(accuracies, *plugins, directory="run", **options):
        state = train(training())
        with ckptreg.Checkpointer(directory, state, plugins=plugins, **options) as checkpointer:
            for step, accuracy in enumerate(accuracies, start=1):
                fill(state, step)
                checkpointer.save(step, None if accuracy is None else {"accuracy": accuracy})
        return state

    return make


@pytest.fixture
def disk():
    """Every name under the working directory, with its bytes or its link's target."""

    def look():
        paths = [
            os.path.join(top, n) for top, folders, files in os.walk(".") for n in folders + files
        ]
        return {path: _content(path) for path in paths}

    return look


def _content(path):
    if os.path.islink(path):
        return os.readlink(path)
    if os.path.isfile(path):
        with open(path, "rb") as file:
            return file.read()
    return None
