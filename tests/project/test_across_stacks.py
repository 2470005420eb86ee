"""A run moves between the oldest supported stack and the newest, in both directions."""

import os
import subprocess
import sys

import pytest
import torch

from support.runs import TESTS

OLDEST = os.environ.get("OLDEST_PYTHON")
pytestmark = pytest.mark.skipif(not OLDEST, reason="`make test-oldest` runs this")

ONE_STEP = """if True:
    import sys, torch, ckptreg
    from support.runs import train, training
    torch.manual_seed(0)
    state = training()
    state["lr_scheduler"] = torch.optim.lr_scheduler.StepLR(state["optimizer"], 1, 0.5)
    with ckptreg.Checkpointer(sys.argv[1], state, plugins=[{"type": "keep_last", "n": 1}]) as ckpt:
        resumed = ckpt.resume()
        if resumed.path:
            torch.load(resumed.path, weights_only=True)
        train(state)["lr_scheduler"].step()
        ckpt.save(resumed.next_step, extra={"noise": torch.rand(1)})
    print(resumed.next_step, *sys.version_info[:2], torch.__version__[:3])
"""


def one_step(interpreter, directory):
    command = [interpreter, "-W", "error::UserWarning:ckptreg._errors", "-c", ONE_STEP, directory]
    environment = {**os.environ, "PYTHONPATH": str(TESTS)}
    return subprocess.check_output(command, env=environment, text=True).split()


def test_a_run_that_alternates_ends_where_one_that_stays_does(tmp_path):
    outputs = [one_step(p, tmp_path / "moved") for p in (OLDEST, sys.executable, OLDEST)]
    assert [outputs[0], outputs[1][0], outputs[2][0]] == [["0", "3", "10", "2.0"], "1", "2"]
    for _ in range(3):
        one_step(sys.executable, tmp_path / "stayed")
    moved, stayed = (
        torch.load(tmp_path / name / "step_2.pth", weights_only=True)
        for name in ("moved", "stayed")
    )
    torch.testing.assert_close(moved["model"], stayed["model"])
    assert moved["noise"] == stayed["noise"]
    assert not (tmp_path / "moved" / "step_1.pth").exists()
