"""An evaluator beside the trainer: watching a run, and giving it scores and pins."""

import contextlib
import errno
import itertools
import math
import os
import random
import signal
import threading
from pathlib import Path

import pytest
import torch

import ckptreg
from ckptreg import hookimpl, tools
from support import faults
from support.faults import BEST, Run, fork, outcome, surroundings, value_in
from support.runs import fill, names, small, steps

TOP_TWO = BEST | {"k": 2}


def save(ckpt, state, step, metrics=None):
    fill(state, step)
    ckpt.save(step, metrics)


def scores_in(directory, **options):
    return {c.step: c.scores.get("score") for c in tools.ls(directory, **options).checkpoints}


def test_watch_yields_each_sound_checkpoint_once_oldest_first(tmp_path):
    state = small()
    with ckptreg.Checkpointer(tmp_path, state) as ckpt:
        for step in range(3):
            save(ckpt, state, step)
        damaged = (tmp_path / "step_1.pth").read_bytes().replace(b"\0\0\x80\x3f" * 6, b"\0" * 24)
        (tmp_path / "step_1.pth").write_bytes(damaged)
        with pytest.warns(ckptreg.CheckpointWarning, match="marked"):
            fill(state, math.nan), ckpt.save(3)
        seen = []
        for checkpoint in ckptreg.watch(tmp_path, timeout=0):
            seen.append(checkpoint.step)
            if checkpoint.step == 2:
                save(ckpt, state, 4)
    assert seen == [0, 2, 4]


def test_watch_waits_for_a_directory_that_does_not_exist_yet(tmp_path):
    def train():
        with ckptreg.Checkpointer(tmp_path / "run", small()) as ckpt:
            ckpt.save(7)

    assert list(ckptreg.watch(tmp_path / "run", timeout=0.1)) == []
    threading.Timer(0.1, train).start()
    assert next(ckptreg.watch(tmp_path / "run", timeout=60)).step == 7


def test_a_restarted_evaluator_skips_what_is_scored_even_before_the_trainer_knows(tmp_path):
    with ckptreg.Checkpointer(tmp_path, small()) as ckpt:
        ckpt.save(0), ckpt.save(1)
        ckptreg.record_metrics(tmp_path, 0, {"score": 1})
        assert [c.step for c in ckptreg.watch(tmp_path, timeout=0, unless_scored="score")] == [1]
        assert names(tmp_path) == ["latest.pth", "step_0.pth", "step_1.pth"]


@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(n, marks=pytest.mark.slow) for n in (2, 3))])
def test_late_scores_in_any_order_leave_what_scores_on_time_would(seed, tmp_path):
    noise, state = random.Random(seed), small()
    scores = [noise.random() for _ in range(8)]
    with ckptreg.Checkpointer(tmp_path / "on time", state, plugins=[TOP_TWO]) as ckpt:
        for step, score in enumerate(scores):
            save(ckpt, state, step, {"score": score})
    late, waiting = tmp_path / "late", []
    with ckptreg.Checkpointer(late, state, plugins=[TOP_TWO], background=seed % 2) as ckpt:
        for step in range(8):
            save(ckpt, state, step, {"loss": 1.0})
            ckpt.wait()
            waiting.append(step)
            noise.shuffle(waiting)
            while waiting and (step == 7 or noise.random() < 0.4):
                scored = waiting.pop()
                assert ckptreg.record_metrics(late, scored, {"score": scores[scored]})
    assert names(late) == names(tmp_path / "on time")
    assert os.readlink(late / "best.pth") == os.readlink(tmp_path / "on time/best.pth")
    assert not os.listdir(late / ".ckptreg.inbox")


def test_an_evaluator_in_another_process_scores_a_live_run(tmp_path):
    def evaluate():
        for checkpoint in itertools.islice(ckptreg.watch(tmp_path, timeout=60), 5):
            score = -abs(value_in(checkpoint.path) - 1)
            assert ckptreg.record_metrics(tmp_path, checkpoint.step, {"score": score})

    with surroundings("default"):
        Run(tmp_path.with_name("warm")).save(0)
        pid = fork(evaluate)
        with Run(tmp_path) as run:
            for step in range(5):
                run.save(step)
            assert outcome(pid) == 0
    assert names(tmp_path) == ["best.pth", "latest.pth", "step_1.pth", "step_4.pth"]
    assert value_in(tmp_path / "best.pth") == 1


@pytest.mark.parametrize("policy", ["default", "no_symlinks", "pointer", "xclip"])
def test_with_no_trainer_the_best_name_changes_at_once_and_nothing_is_deleted(policy, tmp_path):
    with surroundings(policy):
        with Run(tmp_path, policy) as run:
            run.save(0, 0.5), run.save(1), run.save(2)
        before = set(scores_in(tmp_path))
        newest = max(before)
        ckptreg.record_metrics(tmp_path, newest, {"score": 0.9})
        assert set(scores_in(tmp_path)) == before
        assert [value_in(path) for path in tmp_path.glob("best*")] == [newest]
        assert Run(tmp_path, policy).resume("best") == (newest, newest)


def test_with_no_trainer_the_evaluators_plugins_may_prune(tmp_path):
    with Run(tmp_path) as run:
        run.save(0), run.save(1), run.save(2)
    for step in range(3):
        ckptreg.record_metrics(tmp_path, step, {"score": -step}, plugins=[BEST])
    assert scores_in(tmp_path) == {0: 0, 2: -2}


@pytest.mark.parametrize("sent", ["before the rollback", "after it"])
@pytest.mark.filterwarnings("ignore::ckptreg.CheckpointWarning")
def test_a_score_for_the_old_file_does_not_rank_the_new_one(sent, tmp_path):
    with Run(tmp_path) as run:
        run.save(0, 0.1), run.save(1)
        assert [c.step for c in ckptreg.watch(tmp_path, timeout=0)] == [0, 1]
        if sent == "before the rollback":
            assert ckptreg.record_metrics(tmp_path, 1, {"score": 0.9})
        run.resume(tmp_path / "step_0.pth")
        run.save(1, value=10)
        if sent == "after it":
            assert not ckptreg.record_metrics(tmp_path, 1, {"score": 0.9})
    assert scores_in(tmp_path) == {0: 0.1, 1: None}
    assert value_in(tmp_path / "best.pth") == 0


@pytest.mark.parametrize("background", [False, True])
def test_a_score_and_a_pin_count_while_their_step_is_saved_again(background, tmp_path):
    class SendsFromOutside:
        @hookimpl
        def on_save(self, checkpoint):
            if "loss" in checkpoint.metrics:
                assert ckptreg.record_metrics(tmp_path, 1, {"score": 0.9})
                tools.pin(tmp_path, 1)

    plugins = [faults.LAST, BEST, SendsFromOutside()]
    with ckptreg.Checkpointer(tmp_path, small(), plugins=plugins, background=background) as ckpt:
        ckpt.save(0, {"score": 0.5}), ckpt.save(1), ckpt.wait()
        ckptreg.record_metrics(tmp_path, 1, {"loss": 7.0, "other": 3.0})
        ckpt.save(1, {"loss": 2.0})
        assert ckpt.history.at(1).metrics == {"loss": 2.0, "other": 3.0, "score": 0.9}
        ckpt.save(2, {"score": 1.0})
        assert steps(ckpt) == [1, 2]


def test_saving_a_step_again_leaves_other_steps_their_scores_and_pins(tmp_path):
    state = {"model": small()["model"]}
    for step in range(3):  # Another program's files have no id, and are all of one size.
        torch.save({"model": state["model"].state_dict()}, tmp_path / f"step_{step}.pth")
    with ckptreg.Checkpointer(tmp_path, state, plugins=[faults.LAST]) as ckpt:
        ckpt.resume(), ckpt.adopt([2]), ckpt.save(2), ckpt.adopt([0, 1])
        assert ckptreg.record_metrics(tmp_path, 1, {"score": 0.9})
        tools.pin(tmp_path, 1)
        ckpt.save(3)
        assert steps(ckpt) == [1, 3]
        assert ckpt.history.at(1).metrics == {"score": 0.9}


def test_a_score_that_a_rollback_drops_is_in_the_log(tmp_path, caplog):
    with Run(tmp_path) as run:
        run.save(0), run.save(1)
        ckptreg.record_metrics(tmp_path, 1, {"score": 0.9})
        run.resume(tmp_path / "step_0.pth")
        with pytest.warns(ckptreg.CheckpointWarning, match="A rollback"):
            run.save(1, value=10)
    assert caplog.text.count("for step 1 is dropped") == 1


def test_a_pin_that_comes_during_a_save_counts_at_once(tmp_path):
    class PinsFromOutside:
        @hookimpl
        def after_save(self, checkpoint):
            if checkpoint.step == 1:
                tools.pin(tmp_path, 0)

    with ckptreg.Checkpointer(tmp_path, small(), plugins=[faults.LAST, PinsFromOutside()]) as ckpt:
        ckpt.save(0), ckpt.save(1), ckpt.save(2)
        assert steps(ckpt) == [0, 2]
        tools.unpin(tmp_path, 0)
        ckpt.pin(2)
        tools.unpin(tmp_path, 2)
        ckpt.pin(2)  # It is the later word.
        ckpt.save(3)
        assert steps(ckpt) == [2, 3]


@pytest.mark.parametrize("victim", ["trainer", "evaluator"])
@pytest.mark.filterwarnings("ignore::ckptreg.CheckpointWarning")
def test_a_kill_at_any_moment_loses_no_acknowledged_score(victim, tmp_path):
    def work(directory, number):
        run = Run(directory)
        if victim == "trainer":
            run.resume(), run.ckpt.pin(1)
        assert ckptreg.record_metrics(directory, 0, {"score": 0.9})
        with faults.fault_at(number, faults.die):
            if victim == "trainer":
                run.save(2), run.ckpt.close()
            else:
                ckptreg.record_metrics(directory, 1, {"score": 0.1})

    with surroundings("default"):
        for number in itertools.count():
            with Run(directory := tmp_path / str(number)) as run:
                run.save(0), run.save(1)
            status = outcome(fork(lambda: work(directory, number)))  # noqa: B023
            assert status in (0, -signal.SIGKILL)
            assert scores_in(directory)[0] == 0.9
            with Run(directory) as run:
                run.resume(), run.save(3)
            assert value_in(directory / "best.pth") == 0
            if status == 0:
                break
    assert number > 5


def test_plugins_hear_of_late_scores_and_deletions_and_cannot_cost_the_save(tmp_path):
    events = []

    class Listener:
        @hookimpl
        def after_score(self, checkpoint, metrics):
            events.append(("score", checkpoint.step, metrics))
            if metrics["score"] < 0:
                raise ConnectionError("the tracker is down")

        @hookimpl
        def after_delete(self, checkpoint):
            events.append(("delete", checkpoint.step, checkpoint.path.exists()))

    with ckptreg.Checkpointer(tmp_path, small(), plugins=[BEST, Listener()]) as ckpt:
        ckpt.save(0), ckpt.save(1)
        ckpt.record_metrics(0, {"score": 1})
        ckptreg.record_metrics(tmp_path, 1, {"score": 2})
        ckpt.save(2)
        assert events == [
            ("score", 0, {"score": 1}),
            ("score", 1, {"score": 2}),
            ("delete", 0, False),
        ]
        ckptreg.record_metrics(tmp_path, 2, {"score": -1})
        with pytest.raises(ckptreg.PluginError, match="tracker is down"):
            ckpt.save(3)
    assert scores_in(tmp_path) == {1: 2, 2: -1, 3: None}


def test_a_metric_that_never_comes_is_pointed_out_once(tmp_path):
    with ckptreg.Checkpointer(tmp_path, small(), plugins=[BEST]) as ckpt:
        for step in range(12):
            expected = pytest.warns(ckptreg.CheckpointWarning, match="None of the 10")
            with expected if step == 9 else contextlib.nullcontext():
                ckpt.save(step, {"top1": 1.0})


def test_in_a_store_beside_a_live_trainer_and_after_it(s3):
    url, options = "s3://runs/evaluated", {"storage_options": s3.options}
    with ckptreg.Checkpointer(url, small(), plugins=[BEST], **options) as ckpt:
        for step in range(4):
            ckpt.save(step)
        for checkpoint in itertools.islice(ckptreg.watch(url, timeout=0, **options), 3):
            ckptreg.record_metrics(url, checkpoint.step, {"score": checkpoint.step % 2}, **options)
        tools.pin(url, 0, **options)
    assert scores_in(url, **options) == {0: 0, 1: 1, 3: None}
    ckptreg.record_metrics(url, 3, {"score": 5}, **options)
    assert tools.inspect(f"{url}/best.pth", **options).step == 3


@pytest.mark.parametrize(
    ("step", "metrics", "message"),
    [(5, {"score": 1}, "no checkpoint of step 5"), (0, {}, "empty"), (0, {"score": "a"}, "number")],
)
def test_bad_scores_are_refused(step, metrics, message, tmp_path):
    with Run(tmp_path) as run:
        run.save(0)
    with pytest.raises(ckptreg.ConfigError, match=message):
        ckptreg.record_metrics(tmp_path, step, metrics)
    assert not (tmp_path / ".ckptreg.inbox").exists()


def test_an_unscored_checkpoint_outlasts_its_turn_as_the_latest_file(tmp_path):
    class OnlyTheBest:
        tracks = (ckptreg.Track("score", "max"),)

        @hookimpl
        def should_keep(self, checkpoint, history):
            return False

    state, layout = small(), ckptreg.Layout(latest_kind="file", best_kind="file")
    with ckptreg.Checkpointer(tmp_path, state, plugins=[OnlyTheBest()], layout=layout) as ckpt:
        save(ckpt, state, 0, {"score": 0.1})
        save(ckpt, state, 1)  # It is only in latest.pth when the evaluator makes itself known.
        ckptreg.record_metrics(tmp_path, 0, {"score": 0.2})
        save(ckpt, state, 2), save(ckpt, state, 3)
        for checkpoint in ckptreg.watch(tmp_path, timeout=0, unless_scored="score"):
            assert checkpoint.path.name == f"step_{checkpoint.step}.pth"
            ckptreg.record_metrics(tmp_path, checkpoint.step, {"score": 1 / checkpoint.step})
    assert names(tmp_path) == ["best.pth", "latest.pth"]
    assert ckptreg.read(tmp_path / "best.pth")["model"]["bias"][0] == 1


def test_a_pin_or_a_score_leaves_another_programs_names_alone(tmp_path):
    for epoch in (1, 2, 3):
        meta = {"epoch": epoch, "iter": epoch, "mmcv_version": "1.7.2"}
        torch.save({"state_dict": {}, "meta": meta}, tmp_path / f"epoch_{epoch}.pth")
    (tmp_path / "latest.pth").symlink_to("epoch_2.pth")  # Its owner wants to go on from there.
    tools.pin(tmp_path, 1)
    ckptreg.record_metrics(tmp_path, 1, {"score": 0.5})
    assert os.readlink(tmp_path / "latest.pth") == "epoch_2.pth"
    assert scores_in(tmp_path) == {1: 0.5, 2: None, 3: None}


def test_a_score_adds_no_name_to_a_run_that_has_lost_its_index(tmp_path):
    with ckptreg.Checkpointer(tmp_path, small(), layout=ckptreg.Layout(latest=None)) as ckpt:
        ckpt.save(0), ckpt.save(1)
    (tmp_path / ".ckptreg.json").unlink()
    ckptreg.record_metrics(tmp_path, 0, {"score": 0.5})
    assert names(tmp_path) == ["step_0.pth", "step_1.pth"]
    assert scores_in(tmp_path) == {0: 0.5, 1: None}


def test_a_message_that_cannot_be_deleted_counts_once_and_fails_no_save(tmp_path, monkeypatch):
    heard, unlink = [], Path.unlink

    class Tracker:
        @hookimpl
        def after_score(self, checkpoint):
            heard.append(checkpoint.step)

    def refuse(path, **options):  # As when the evaluator runs as root, in a container.
        if path.parent.name == ".ckptreg.inbox":
            raise PermissionError(errno.EACCES, "Permission denied")
        unlink(path, **options)

    state = small()
    monkeypatch.setattr(Path, "unlink", refuse)
    with ckptreg.Checkpointer(tmp_path, state, plugins=[BEST, Tracker()]) as ckpt:
        save(ckpt, state, 0)
        ckptreg.record_metrics(tmp_path, 0, {"score": 0.5})
        save(ckpt, state, 1), save(ckpt, state, 2)
        ckptreg.record_metrics(tmp_path, 1, {"score": 0.9})
    assert heard == [0, 1]
    assert ckptreg.read(tmp_path / "best.pth")["model"]["bias"][0] == 1


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize(
    "call", [{"temporary": True}, {"metrics": {"score": 0.1}, "only_if_best": True}]
)
def test_a_save_that_adds_no_checkpoint_takes_scores_in_too(call, background, tmp_path):
    state = small()
    with ckptreg.Checkpointer(tmp_path, state, plugins=[BEST], background=background) as ckpt:
        save(ckpt, state, 0, {"score": 0.5}), save(ckpt, state, 1), ckpt.wait()
        ckptreg.record_metrics(tmp_path, 1, {"score": 0.9})
        ckpt.save(2, **call)
        assert steps(ckpt) == [1]
        assert ckptreg.read(tmp_path / "best.pth")["model"]["bias"][0] == 1


def test_a_score_deletes_nothing_on_the_strength_of_a_damaged_checkpoint(tmp_path):
    state = small()
    with ckptreg.Checkpointer(tmp_path, state) as ckpt:
        save(ckpt, state, 0), save(ckpt, state, 1)
    damaged = (tmp_path / "step_1.pth").read_bytes().replace(b"\0\0\x80\x3f" * 6, b"\0" * 24)
    (tmp_path / "step_1.pth").write_bytes(damaged)
    with pytest.raises(ckptreg.CorruptCheckpointError, match="Nothing was deleted"):
        ckptreg.record_metrics(tmp_path, 0, {"score": 0.5}, plugins=[{"type": "keep_last", "n": 1}])
    assert scores_in(tmp_path) == {0: 0.5, 1: None}


def test_a_score_reaches_a_run_whose_url_has_a_password(tmp_path):
    url = f"memory://me:hunter2@host/{tmp_path.name}"
    with ckptreg.Checkpointer(url, small(), plugins=[BEST]) as ckpt:
        ckpt.save(0)
        ckptreg.record_metrics(url, 0, {"score": 0.5})
    assert ckpt.history[0].metrics == {"score": 0.5}


def test_a_score_read_from_a_replaced_latest_file_is_asked_for_again(tmp_path):
    class KeepNone:
        @hookimpl
        def should_keep(self):
            return False

    state, layout, taken = small(), ckptreg.Layout(latest_kind="file"), []
    with ckptreg.Checkpointer(tmp_path, state, plugins=[KeepNone()], layout=layout) as ckpt:
        save(ckpt, state, 1)
        for checkpoint in ckptreg.watch(tmp_path, timeout=0):
            if not taken:
                tools.pin(tmp_path, 1), save(ckpt, state, 2)
            score = ckptreg.read(checkpoint.path)["model"]["bias"][0]
            taken.append(ckptreg.record_metrics(tmp_path, checkpoint.step, {"score": score}))
    assert taken == [False, True, True]
    assert scores_in(tmp_path) == {1: 1, 2: 2}
