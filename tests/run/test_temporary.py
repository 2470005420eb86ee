"""A checkpoint from within a step: outside the policy, resumed first, and gone after the next."""

import itertools
import shutil
import signal
import warnings

import pytest
import torch

import ckptreg
from ckptreg import tools
from support import faults
from support.faults import Run, values_under
from support.ranks import on_ranks
from support.runs import TESTS, fill, filled_with, names, steps, training

TEMPORARY = "ckptreg_temporary.pth"


def stopped_within_step_2(directory, policy="default"):
    with Run(directory, policy) as run:
        run.save(1, score=0.5)
        run.save(2, value=1.5, temporary=True)


def resumed_in(run, *source):
    resumed = run.ckpt.resume(*source)
    return resumed.next_step, resumed.temporary, run.model["w"][0].item()


@pytest.mark.parametrize("policy", ["default", "ovsegmentor", "softgroup", "pointer"])
def test_the_run_ends_with_the_files_of_an_unbroken_one(tmp_path, policy):
    for folder, stops in ("unbroken", False), ("run", True):
        for step in range(1, 5):
            with Run(tmp_path / folder, policy) as run:
                run.ckpt.resume()
                if stops:
                    run.save(step, value=step - 0.7, temporary=True)
                    run.save(step, value=step - 0.5, temporary=True)
            with Run(tmp_path / folder, policy) as run:
                where = resumed_in(run)
                assert not stops or where == (step, True, step - 0.5)
                run.save(step, score=1 / step)
    assert names(tmp_path / "run") == names(tmp_path / "unbroken")


def test_no_policy_tool_or_older_reader_takes_it_for_a_finished_step(tmp_path):
    calls = []

    class Watcher:
        @ckptreg.hookimpl
        def on_save(self, checkpoint, history):
            calls.append((checkpoint.temporary, [c.step for c in history]))

        @ckptreg.hookimpl
        def after_save(self, checkpoint):
            calls.append(checkpoint.step)

    with ckptreg.Checkpointer(tmp_path, training(), plugins=[Watcher(), "softgroup"]) as ckpt:
        ckpt.save(3)
        saved = ckpt.save(4, temporary=True)
        assert (calls, steps(ckpt)) == ([(False, [3]), 3, (True, [3])], [3])
        with pytest.raises(ckptreg.ConfigError, match="takes no metrics"):
            ckpt.save(4, {"loss": 1}, temporary=True)
    data = torch.load(saved.path, weights_only=True)
    assert (data["ckptreg"]["format"], data["epoch"]) == (2, 3)
    assert ckptreg.find_latest(tmp_path, plugins=["softgroup"]).name == "epoch_3.pth"
    assert [c.step for c in ckptreg.watch(tmp_path, timeout=0)] == [3]
    listed = tools.ls(tmp_path)
    assert ([c.step for c in listed.checkpoints], listed.others) == ([3], (TEMPORARY,))
    saved.path.rename(tmp_path / "epoch_4.pth")
    with pytest.warns(ckptreg.CheckpointWarning, match="is a temporary checkpoint"):
        assert ckptreg.Checkpointer(tmp_path, training(), plugins=["softgroup"]).resume().step == 3


@pytest.mark.parametrize("damage", ["cut", "flipped"])
def test_a_damaged_one_is_passed_over_and_set_aside(tmp_path, damage):
    with Run(tmp_path, size=4096) as run:
        run.save(1)
        path = run.save(2, value=1.5, temporary=True).path
    data = path.read_bytes()
    one = torch.tensor(1.5).numpy().tobytes()
    path.write_bytes(data[:900] if damage == "cut" else data.replace(one * 8, bytes(32), 1))
    with Run(tmp_path, size=4096) as run:
        with pytest.warns(ckptreg.CheckpointWarning, match="Using step_1.pth"):
            assert resumed_in(run) == (2, False, 1)
        with pytest.warns(ckptreg.CheckpointWarning, match="set_aside"):
            run.save(2, value=1.7, temporary=True)
        assert resumed_in(run) == (2, True, pytest.approx(1.7))


def test_it_stands_in_for_damaged_checkpoints_but_is_not_dropped_in_silence(tmp_path):
    stopped_within_step_2(tmp_path)
    (tmp_path / "step_1.pth").write_bytes(b"nothing")
    with Run(tmp_path) as run:
        assert resumed_in(run) == (2, True, 1.5)
    with Run(tmp_path / "first") as run:
        run.save(0, temporary=True).path.write_bytes(b"nothing")
        with pytest.raises(ckptreg.CorruptCheckpointError, match="no other checkpoint"):
            run.ckpt.resume()


def test_a_diverged_model_does_not_replace_it(tmp_path):
    stopped_within_step_2(tmp_path)
    with Run(tmp_path) as run:
        run.ckpt.resume()
        with pytest.warns(ckptreg.CheckpointWarning, match="No temporary checkpoint"):
            assert run.save(2, value=float("nan"), temporary=True) is None
        with pytest.warns(ckptreg.CheckpointWarning, match="is marked"):
            run.save(2, value=float("nan"))
    with Run(tmp_path) as run, pytest.warns(ckptreg.CheckpointWarning, match="is marked"):
        assert (resumed_in(run), run.save(2, value=float("nan")).step) == ((2, True, 1.5), 2)
    with Run(tmp_path) as run, pytest.raises(ckptreg.DivergedError):
        run.ckpt.resume()


def test_a_start_that_does_not_resume_sets_it_aside(tmp_path):
    stopped_within_step_2(tmp_path)
    with Run(tmp_path) as run, pytest.warns(ckptreg.CheckpointWarning, match="set_aside"):
        run.save(2, value=9)
    assert values_under(tmp_path) == {1, 1.5, 9}
    assert TEMPORARY not in names(tmp_path)


def test_a_later_file_of_another_program_outdates_it(tmp_path):
    stopped_within_step_2(tmp_path)
    torch.save({"model": {"w": torch.full([4], 2.0)}}, tmp_path / "step_2.pth")
    with Run(tmp_path) as run:
        assert run.ckpt.resume(skip=["optimizer"]).step == 2
        run.save(3)
    assert values_under(tmp_path) == {1, 2, 3}


def test_a_rollback_and_its_pin_outlast_the_stop(tmp_path):
    with Run(tmp_path, "swin") as run:
        for step in range(4):
            run.save(step)
        run.ckpt.resume(tmp_path / "ckpt_epoch_1.pth")
        run.save(2, value=1.5, temporary=True)
        assert steps(run.ckpt) == [0, 1, 2, 3]
    with Run(tmp_path, "swin") as run:
        assert resumed_in(run) == (2, True, 1.5)
        with pytest.warns(ckptreg.CheckpointWarning, match="A rollback"):
            run.save(2)
        assert steps(run.ckpt) == [0, 1, 2]
        assert "pinned" in run.ckpt.explain()[1].reasons


def test_it_resumes_in_a_moved_directory_and_from_another_one(tmp_path):
    stopped_within_step_2(tmp_path / "a")
    shutil.move(tmp_path / "a", tmp_path / "b")
    for folder, source in ("c", [tmp_path / "b" / TEMPORARY]), ("b", []):
        with Run(tmp_path / folder) as run:
            assert resumed_in(run, *source) == (2, True, 1.5)
            run.save(2, score=0.9)
        assert names(tmp_path / folder) == ["best.pth", "latest.pth", "step_2.pth"]


@pytest.mark.parametrize("temporary", [True, False])
def test_a_kill_at_any_operation_leaves_the_old_place_or_the_new(tmp_path, temporary):
    new = (2, True, 1.75) if temporary else (3, False, 1.75)
    with faults.surroundings("default"):
        stopped_within_step_2(tmp_path / "start")
        for number in itertools.count():
            directory = shutil.copytree(tmp_path / "start", tmp_path / str(number), symlinks=True)

            def job(directory=directory, number=number):
                with Run(directory) as run:
                    run.ckpt.resume()
                    with faults.fault_at(number, faults.die):
                        run.save(2, value=1.75, temporary=temporary)

            status = faults.outcome(faults.fork(job))
            with Run(directory) as run:
                assert resumed_in(run) in ([new] if status == 0 else [(2, True, 1.5), new])
                run.save(3, score=0.9)
            assert names(directory) == ["best.pth", "latest.pth", "step_3.pth"]
            if status != -signal.SIGKILL:
                break
    assert (status, number > 2) == (0, True)


@pytest.mark.parametrize("store", ["memory", pytest.param("s3", marks=pytest.mark.slow)])
def test_on_a_store(store, request):
    options = request.getfixturevalue("s3").options if store == "s3" else None
    url, state = f"{store}://runs/temporary", training()
    for step, expected in enumerate([False, True]):
        with ckptreg.Checkpointer(url, state, storage_options=options, background=True) as ckpt:
            assert ckpt.resume().temporary == expected
            assert not expected or filled_with(state) == 0.5
            fill(state, step + 0.5)
            ckpt.save(0, temporary=not expected)
    listed = tools.ls(url, storage_options=options)
    assert ([c.step for c in listed.checkpoints], listed.others) == ([0], ())


def test_the_frozen_one_still_resumes(tmp_path):
    """`stopped_within_step_2` made these files. Never write them again."""
    frozen = TESTS / "data/format2/temporary"
    with Run(shutil.copytree(frozen, tmp_path / "run", symlinks=True)) as run:
        assert resumed_in(run) == (2, True, 1.5)
        run.save(2, score=0.9)
    assert names(tmp_path / "run") == ["best.pth", "latest.pth", "step_2.pth"]


def test_the_shared_tensors_that_only_it_needs_stay(tmp_path):
    def start():
        state = training(torch.nn.Linear(128, 128))
        plugins = [{"type": "keep_last", "n": 1}]
        return state, ckptreg.Checkpointer(tmp_path, state, plugins=plugins, incremental=True)

    state, ckpt = start()
    with ckpt:
        ckpt.save(0)
        for value in 1, 1, 2, 2:  # A tensor is shared once a second save finds it unchanged.
            fill(state, value)
            ckpt.save(1, temporary=True)
    assert len(names(tmp_path / "shared_tensors")) == 2
    tools.prune(tmp_path, plugins=[{"type": "keep_last", "n": 1}], delete=True)
    state, ckpt = start()
    assert (ckpt.resume().temporary, filled_with(state)) == (True, 2)


def stages(rank, directory, options):
    """Each rank holds other parameters, so every checkpoint is a folder."""
    for value in rank, rank + 2:  # The second start does not resume.
        state = training()
        with ckptreg.Checkpointer(directory, state, storage_options=options) as ckpt:
            fill(state, value)
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*set_aside")
                ckpt.save(0, temporary=True)
            ckpt.save(0, temporary=True)
    state = training()
    with ckptreg.Checkpointer(directory, state, storage_options=options) as ckpt:
        found = ckpt.resume().temporary, filled_with(state)
        ckpt.save(0)
    return found


@pytest.mark.slow
@pytest.mark.parametrize("store", ["disk", "s3"])
def test_as_a_folder(tmp_path, store, request):
    options = request.getfixturevalue("s3").options if store == "s3" else None
    directory = "s3://runs/temporary_folder" if options else tmp_path
    assert on_ranks(2, stages, directory, options) == [(True, 2), (True, 3)]
    listed = tools.ls(directory, storage_options=options)
    assert ([c.step for c in listed.checkpoints], listed.others) == ([0], ())
    assert listed.set_aside > 0


def test_an_incremental_one_is_exported_as_temporary_and_pruned_once_set_aside(tmp_path):
    run, exported = tmp_path / "run", tmp_path / "whole.pth"
    with ckptreg.Checkpointer(run, {"model": torch.nn.Linear(128, 128)}, incremental=True) as ckpt:
        ckpt.save(0, temporary=True)
    tools.convert(run / "ckptreg_temporary.pth", exported)
    assert torch.load(exported, weights_only=True)["ckptreg"]["format"] == 2

    ckpt = ckptreg.Checkpointer(run, {"model": torch.nn.Linear(2, 2)})
    with ckpt, pytest.warns(ckptreg.CheckpointWarning, match="does not go on from"):
        ckpt.save(0)
    assert list(run.glob("shared_tensors/*"))
    tools.prune(run, set_aside=True, delete=True)
    assert not [*run.glob("set_aside/*"), *run.glob("shared_tensors/*")]
