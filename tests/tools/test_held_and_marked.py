"""The commands on checkpoints that the core holds, and on those of a diverged model."""

import math

import pytest

import ckptreg
from support.runs import fill, names, train, training

KEEP_ONE = ("-p", "keep_last:n=1")
pytestmark = pytest.mark.filterwarnings("ignore::ckptreg.CheckpointWarning")


def numbered():
    return [name for name in names("run") if name.startswith("step_")]


def save_without_resuming(*steps):
    with ckptreg.Checkpointer("run", train(training())) as checkpointer:
        for step in steps:
            checkpointer.save(step)


def test_prune_leaves_a_held_checkpoint_unless_it_adopts(cli, make_run):
    make_run([None] * 2)
    save_without_resuming(3, 4)
    assert "until unpin(2)" in cli("ls", "run").out
    assert "With --adopt, 1 file would go too" in cli("prune", "run", *KEEP_ONE, "--yes").out
    assert numbered() == ["step_2.pth", "step_4.pth"]
    cli("prune", "run", *KEEP_ONE, "--adopt", "--yes")
    assert numbered() == ["step_4.pth"]


def test_only_unpin_releases_the_best_by_an_earlier_metric(cli, make_run):
    state = make_run([0.9, 0.1], {"type": "keep_best", "metric": "accuracy", "mode": "max"})
    by_loss = [{"type": "keep_best", "metric": "loss", "mode": "min"}]
    with ckptreg.Checkpointer("run", state, plugins=by_loss) as checkpointer:
        checkpointer.save(3, {"loss": 1.0})
    cli("prune", "run", *KEEP_ONE, "--adopt", "--yes")
    cli("unpin", "run", 1)
    assert numbered() == ["step_1.pth", "step_3.pth"]
    cli("prune", "run", *KEEP_ONE, "--yes")
    assert numbered() == ["step_3.pth"]


def test_a_marked_checkpoint_is_listed_and_can_be_pinned_but_takes_no_place(cli, make_run):
    fill(state := make_run([None] * 2), math.nan)

    def diverge(step):
        with ckptreg.Checkpointer("run", state) as checkpointer:
            checkpointer.save(step)

    diverge(3)
    assert "NaN" in cli("ls", "run").out
    cli("pin", "run", 3)
    diverge(4)
    cli("prune", "run", *KEEP_ONE, "--adopt", "--yes")
    assert numbered() == ["step_2.pth", "step_3.pth", "step_4.pth"]
    cli("unpin", "run", 3)
    cli("prune", "run", *KEEP_ONE, "--yes")
    assert numbered() == ["step_2.pth", "step_4.pth"]
