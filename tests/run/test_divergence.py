"""A model that has become NaN or infinite never costs its run a good checkpoint."""

import math
import os
import warnings

import pytest
import torch
from torch import nn

import ckptreg
from ckptreg import tools
from support.faults import POLICIES, Run, surroundings, value_in
from support.runs import fill, filled_with, names, steps, training

NAN = math.nan
LAST = {"type": "keep_last", "n": 2}

pytestmark = pytest.mark.filterwarnings("ignore:.*is marked")


def job(directory, values, source=None, **options):
    """Resume, and then save one step with each of these weights."""
    state = training()
    with ckptreg.Checkpointer(directory, state, plugins=[LAST], **options) as ckpt:
        for step, value in enumerate(values, start=ckpt.resume(source).next_step):
            fill(state, value)
            ckpt.save(step)
    return ckpt


def mark_of(model, directory, change=lambda: None, **options):
    with ckptreg.Checkpointer(directory, {"model": model}, **options) as ckpt:
        with torch.no_grad():
            change()
        return ckpt.save(0).mark


def all_files(directory):
    return sorted(str(p.relative_to(directory)) for p in directory.rglob("step_*.pth"))


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("policy", POLICIES)
def test_a_diverged_run_keeps_its_files_and_names(policy, background, tmp_path):
    with surroundings(policy), Run(tmp_path, policy, background) as run:
        run.save(1, 0.5), run.save(2, 0.25)
        before = names(tmp_path)
        run.save(3, 0.9, NAN)
        run.save(4, None, NAN), run.record(4, 0.95)
        run.save(5, 0.99, math.inf, only_if_best=policy != "swin")  # Swin has no best file.
        assert names(tmp_path) == sorted([*before, run.ckpt.layout.name(5)])
        assert run.ckpt.history.best_score("score") == 0.5
        run.assert_names_right()
    with surroundings(policy), Run(tmp_path, policy) as run:
        assert run.resume() == (2, 2)
        assert run.resume(tmp_path / run.ckpt.layout.name(5)) == (5, math.inf)


@pytest.mark.parametrize("indexed", [True, False])
def test_a_resume_and_find_latest_say_what_they_pass_over(indexed, tmp_path):
    job(tmp_path, [0, 1, NAN])
    if not indexed:
        (tmp_path / ".ckptreg.json").unlink()
    with pytest.warns(ckptreg.CheckpointWarning, match="step_2.pth is marked: NaN.*Using step_1"):
        assert ckptreg.find_latest(tmp_path).name == "step_1.pth"
    with pytest.warns(ckptreg.CheckpointWarning, match="step_2.pth is marked"):
        assert ckptreg.Checkpointer(tmp_path, training()).resume().step == 1


def test_divergence_is_told_once_and_explained(tmp_path):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        ckpt = job(tmp_path, [0, NAN, NAN, NAN])
    assert len(caught) == 1
    assert steps(ckpt) == [0]
    verdict = ckpt.explain()[-1]
    assert (verdict.checkpoint.step, verdict.keep) == (3, True)
    assert "'0.weight'" in verdict.checkpoint.mark
    assert tools.ls(tmp_path).checkpoints[-1].kept_by == verdict.reasons


def test_with_nothing_else_to_resume_it_raises(tmp_path):
    job(tmp_path, [NAN])
    for find in (lambda: job(tmp_path, []), lambda: ckptreg.find_latest(tmp_path)):
        with pytest.raises(ckptreg.DivergedError, match="resume it by its path"):
            find()


@pytest.mark.parametrize("way_out", ["name", "move"])
@pytest.mark.parametrize("second_try", [[NAN], [NAN] * 4])
def test_a_requeued_job_cannot_loop(second_try, way_out, tmp_path):
    job(tmp_path, [0, 1, NAN, NAN])
    job(tmp_path, [])  # An evaluation is no attempt.
    marked = job(tmp_path, second_try).explain()[-1].checkpoint
    with pytest.raises(ckptreg.DivergedError, match="already fallen back to .*step_1.pth"):
        job(tmp_path, [])
    assert ckptreg.find_latest(tmp_path).name == "step_1.pth"
    if way_out == "move":
        marked.path.unlink()
    job(tmp_path, [2], source=tmp_path / "step_1.pth" if way_out == "name" else None)
    assert steps(job(tmp_path, [3]))[-2:] == [2, 3]


def test_a_run_that_got_further_may_fall_back_again(tmp_path):
    job(tmp_path, [0, NAN, NAN])
    job(tmp_path, [1, 2, NAN])
    assert all_files(tmp_path) == ["step_1.pth", "step_2.pth", "step_3.pth"]
    assert steps(job(tmp_path, [3])) == [2, 3]
    assert all_files(tmp_path) == ["set_aside/marked/step_3.pth", "step_2.pth", "step_3.pth"]


def test_a_pinned_marked_checkpoint_stays(tmp_path):
    state = training()
    with ckptreg.Checkpointer(tmp_path, state, plugins=[LAST]) as ckpt:
        ckpt.save(0)
        fill(state, NAN)
        ckpt.pin(ckpt.save(1).step)
        ckpt.save(2), ckpt.save(3)
    assert all_files(tmp_path) == ["step_0.pth", "step_1.pth", "step_3.pth"]
    with pytest.warns(ckptreg.CheckpointWarning, match="A rollback"):
        job(tmp_path, [1, NAN])
    assert [os.path.basename(p) for p in all_files(tmp_path / "set_aside")] == ["step_1.pth"]


@pytest.mark.parametrize("step", [1, 2])
def test_a_marked_save_neither_replaces_nor_goes_back(step, tmp_path):
    with Run(tmp_path) as run:
        run.save(1, 0.9), run.save(2, 0.1)
        before = names(tmp_path)
        for _ in range(2):
            path = run.save(step, 1.0, math.inf).path
        run.record(step, 2.0)
        assert names(tmp_path) == sorted([*before, "set_aside"])
        assert all_files(tmp_path / "set_aside") == [f"marked/step_{step}.pth"]
        assert value_in(path) == math.inf
        assert run.ckpt.history.best_score("score") == 0.9
    assert Run(tmp_path).resume() == (2, 2)


@pytest.mark.parametrize("value", [NAN, math.inf, -math.inf])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.complex64])
def test_one_element_is_enough(dtype, value, tmp_path):
    model = nn.ParameterList([torch.ones(1000, dtype=dtype)])
    assert mark_of(model, tmp_path, lambda: model[0][777].fill_(value))


def test_statistics_and_other_modules_are_watched(tmp_path):
    state = {"model": nn.DataParallel(nn.BatchNorm1d(2)), "critic": nn.Linear(1, 1)}
    with ckptreg.Checkpointer(tmp_path, state) as ckpt:
        state["model"].module.running_var.fill_(math.inf)
        state["critic"].bias.data.fill_(NAN)
        assert ckpt.save(0).mark == "NaN or infinite values in 'running_var', 'critic:bias'"


def test_a_model_that_was_nan_before_the_checkpointer_is_marked(tmp_path):
    model = nn.Linear(2, 2)
    model.bias.data[0] = NAN
    assert mark_of(model, tmp_path / "checked")
    assert mark_of(model, tmp_path / "unchecked", check_finite=False) is None


def test_values_that_are_not_finite_on_purpose(tmp_path):
    causal = torch.full((3, 3), -math.inf).triu(1)
    model = nn.Module()
    model.transitions = nn.Parameter(causal.clone())
    model.unset = nn.Parameter(torch.full((2,), NAN), requires_grad=False)
    model.large = nn.Parameter(torch.full((9,), 3e38))  # Its sum overflows.
    model.observer = torch.ao.quantization.MinMaxObserver()
    model.register_buffer("mask", torch.zeros(3, 3))
    assert mark_of(model, tmp_path / "a", lambda: model.mask.copy_(causal)) is None
    assert mark_of(model, tmp_path / "b", lambda: model.transitions[2, 0].fill_(math.inf))
    assert mark_of(model, tmp_path / "c")  # A new Checkpointer remembers how the model began.


@pytest.mark.parametrize("warm", [False, True])
def test_a_mask_that_comes_from_a_file_is_on_purpose(warm, tmp_path):
    mark_of(nn.ParameterList([torch.tensor([0, -math.inf])]), tmp_path / "a")
    model = nn.ParameterList([torch.zeros(2)])
    with ckptreg.Checkpointer(tmp_path / ("b" if warm else "a"), {"model": model}) as ckpt:
        ckpt.resume(init_from=tmp_path / "a" / "latest.pth")
        assert ckpt.save(1).mark is None


@pytest.mark.skipif(not hasattr(torch.amp, "GradScaler"), reason="needs a scaler for the CPU")
def test_a_skipped_step_is_not_divergence(tmp_path):
    state = {**training(), "scaler": torch.amp.GradScaler("cpu")}
    with ckptreg.Checkpointer(tmp_path, state) as ckpt:
        loss = state["model"](torch.randn(4, 3)).sum() * math.inf
        state["scaler"].scale(loss).backward()
        state["scaler"].step(state["optimizer"])
        state["scaler"].update()
        assert ckpt.save(0, {"loss": loss}).mark is None


def test_a_plugin_marks_a_loss_spike_and_the_run_recovers(tmp_path):
    class Spike:
        told = []

        @ckptreg.hookimpl
        def on_save(self, checkpoint, mark):
            if checkpoint.metrics["loss"] > 10:
                mark("a loss spike")

        @ckptreg.hookimpl
        def after_save(self, checkpoint):
            self.told.append(checkpoint.step)

    state = training()
    with ckptreg.Checkpointer(tmp_path, state, plugins=[Spike(), LAST]) as ckpt:
        marks = [ckpt.save(step, {"loss": loss}).mark for step, loss in enumerate([2, 99, 1, 1])]
    assert marks == [None, "a loss spike", None, None]
    assert Spike.told == [0, 2, 3]
    assert all_files(tmp_path) == ["step_1.pth", "step_2.pth", "step_3.pth"]


def test_a_background_save_judges_the_weights_that_it_stores(tmp_path):
    state = training()
    with ckptreg.Checkpointer(tmp_path, state, background=True) as ckpt:
        fill(state, 1)
        ckpt.save(0)
        fill(state, NAN)
        ckpt.save(1)
        fill(state, 2)
        assert ckpt.resume().step == 0
    assert filled_with(state) == 1


@pytest.mark.parametrize("warm", [False, True])
def test_loading_diverged_weights_from_an_unmarked_file_warns(warm, tmp_path):
    weights = nn.Linear(2, 2).state_dict()
    weights["bias"][0] = NAN
    torch.save({"model": weights}, path := tmp_path / "step_3.pth")
    with (
        ckptreg.Checkpointer(
            tmp_path / "new" if warm else tmp_path, {"model": nn.Linear(2, 2)}
        ) as ckpt,
        pytest.warns(ckptreg.CheckpointWarning, match=r"step_3\.pth, the model has NaN .* 'bias'"),
    ):
        ckpt.resume(init_from=path)


def test_a_layer_that_is_added_during_training_is_watched(tmp_path):
    model = nn.Sequential(nn.Linear(2, 2))
    with ckptreg.Checkpointer(tmp_path, {"model": model}) as ckpt:
        assert ckpt.save(0).mark is None
        model.append(nn.Linear(2, 2))
        model[1].register_buffer("mask", torch.tensor(-math.inf))
        assert ckpt.save(1).mark is None
        model[1].bias.data.fill_(NAN)
        assert ckpt.save(2).mark == "NaN or infinite values in '1.bias'"
