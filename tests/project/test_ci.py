"""A check that the Makefile has is run by `.ci/run` and on GitHub."""

import re

import pytest

from support.runs import ROOT


@pytest.mark.parametrize(
    ("file", "pattern"),
    [(".ci/run", r"^make (\S+)$"), (".github/workflows/ci.yml", r"^ +- ([a-z-]+)$")],
)
def test_every_check_is_run(file, pattern):
    checks = re.findall(r"^(lint|test[a-z-]*):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    checks.remove("test-gpu")  # Neither has a GPU.
    assert sorted(re.findall(pattern, (ROOT / file).read_text(), re.MULTILINE)) == sorted(checks)
