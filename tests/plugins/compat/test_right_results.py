"""Under the drop-ins, a run trains as configured, scores real weights, and keeps its good files."""

import logging
import math
import os
import re
import shlex
import warnings

import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import CosineAnnealingLR

import ckptreg
from ckptreg._cli import main
from support.runs import assert_same, fill, filled_with, names, network, snapshot, train, training
from support.scripts import (
    LOGGER,
    SCRIPTS,
    XCLIP,
    OVSegmentor,
    SoftGroup,
    Swin,
    ViFiCLIP,
    contents,
    run,
)

every_script = pytest.mark.parametrize("kind", SCRIPTS.values(), ids=SCRIPTS)
searching = pytest.mark.parametrize("kind", [Swin, OVSegmentor, XCLIP])
by_any_writer = pytest.mark.parametrize("ours", [True, False], ids=["our file", "their file"])
pytestmark = pytest.mark.filterwarnings("ignore::ckptreg.CheckpointWarning")


@pytest.fixture
def log(caplog):
    """What the script's own loggers were given. None of it may be advice for the library."""

    def read():
        records = [r for r in caplog.records if r.levelno >= logging.WARNING]
        assert "ckptreg" not in {record.name for record in records}
        text = "\n".join(record.getMessage() for record in records)
        assert not re.search(r"skip=|strict=False|init_from|settings=|min_coverage|source", text)
        return text

    return read


def scheduled(model, rate, epochs=10):
    optimizer = torch.optim.AdamW(model.parameters(), lr=rate)
    schedule = CosineAnnealingLR(optimizer, epochs)
    return {"model": model, "optimizer": optimizer, "lr_scheduler": schedule}


def train_for(script, epochs):
    for epoch in range(script.start, script.start + epochs):
        for parameter in script.model.parameters():
            parameter.grad = torch.ones_like(parameter) if parameter.requires_grad else None
        script.optimizer.step()
        script.scheduler.step()
        script.end_epoch(epoch, epoch + 1.0)
    return script


def file_of(script, *, ours):
    path = script.find()
    if not ours:
        torch.save({k: v for k, v in ckptreg.read(path).items() if k != "ckptreg"}, path)
    return path


def clip(*, prompts):
    model = nn.ModuleDict({"prompt_learner": nn.Module(), "image_encoder": nn.Linear(4, 4)})
    if prompts:
        model.image_encoder.requires_grad_(False)
        model.prompt_learner.ctx = nn.Parameter(torch.randn(2, 4))
    buffer = "token_prefix" if prompts else "complete_text_embeddings"
    model.prompt_learner.register_buffer(buffer, torch.randn(3))
    return model


@by_any_writer
@pytest.mark.parametrize("output", ["first", "second"])
def test_vificlips_prompting_stage_starts_anew_and_then_resumes(ours, output, tmp_path, log):
    first = train_for(ViFiCLIP(tmp_path / "first", scheduled(clip(prompts=False), 2e-6)), 3)
    second = ViFiCLIP(tmp_path / output, scheduled(clip(prompts=True), 0.04))
    before = snapshot(second.state)
    assert second.load(file_of(first, ours=ours)) == [0, 0.0]
    assert_same(second.model.image_encoder.state_dict(), first.model.image_encoder.state_dict())
    for name in ("optimizer", "lr_scheduler"):
        assert_same(snapshot(second.state)[name], before[name])
    assert "gained 'prompt_learner.ctx'" in log()

    train_for(second, 2)
    again = ViFiCLIP(tmp_path / output, scheduled(clip(prompts=True), 0.04))
    assert again.load(again.find()) == [2, 2.0]
    for name in ("optimizer", "lr_scheduler"):
        assert_same(snapshot(again.state)[name], snapshot(second.state)[name])


@by_any_writer
@pytest.mark.parametrize("change", ["lost parameters", "trains fewer"])
def test_xclip_starts_anew_from_any_run_that_trained_other_parameters(ours, change, tmp_path):
    first = train_for(XCLIP(tmp_path / "a", scheduled(clip(prompts=True), 0.04)), 2)
    model = clip(prompts=change == "trains fewer")
    state = scheduled(model.prompt_learner if change == "trains fewer" else model, 0.5)
    second = XCLIP(tmp_path / "b", {**state, "model": model})
    assert second.load(file_of(first, ours=ours)) == [0, 0.0]
    assert (second.optimizer.param_groups[0]["lr"], second.optimizer.state) == (0.5, {})


@searching
def test_an_edited_config_wins_and_the_log_says_so(kind, tmp_path, log):
    path = train_for(kind(tmp_path, scheduled(network(), 1.0, 4)), 2).find()
    script = kind(tmp_path, scheduled(network(), 0.5, 8))
    script.load(path)
    rate = script.optimizer.param_groups[0]["lr"]
    assert (script.start, rate) == (2, pytest.approx(0.25 * (1 + math.cos(math.pi / 4))))
    assert "T_max was 4 and is now 8" in log()
    assert "lr was 1.0 and is now 0.5" in log()


def test_softgroups_edited_config_wins_too(tmp_path, log):
    def script(decay):
        optimizer = torch.optim.Adam((model := network()).parameters(), weight_decay=decay)
        return SoftGroup(tmp_path, {"model": model, "optimizer": optimizer})

    first = script(0.0)
    first.model(torch.ones(2, 3)).sum().backward()
    first.optimizer.step()
    first.end_epoch(1)
    (second := script(0.1)).load(first.find())
    assert second.optimizer.param_groups[0]["weight_decay"] == 0.1
    assert "weight_decay was 0.0 and is now 0.1" in log()


def test_a_projects_own_file_keeps_its_schedule_and_the_log_says_so(tmp_path, log):
    path = file_of(train_for(Swin(tmp_path, scheduled(network(), 1.0, 4)), 2), ours=False)
    (script := Swin(tmp_path, scheduled(network(), 1.0, 8))).load(path)
    assert script.scheduler.T_max == 4
    assert "T_max" in log()


@searching
@pytest.mark.parametrize("whole_file", [True, False])
def test_an_evaluation_refuses_to_leave_a_parameter_random(kind, whole_file, tmp_path, log):
    path = run(kind(tmp_path), 1).find()
    if not whole_file:
        torch.save({"model": ckptreg.read(path)["model"]}, path)
    script = kind(tmp_path, training(network().append(nn.Linear(2, 2))))
    before = snapshot({"model": script.model})
    with pytest.raises(ckptreg.MismatchError, match="random values of '3.weight', '3.bias'"):
        script.load(path, evaluating=True)
    assert_same(snapshot({"model": script.model}), before)
    assert "3.weight" in log()


@searching
def test_an_evaluation_without_a_checkpoint_is_refused(kind, tmp_path):
    with pytest.raises(ckptreg.ConfigError, match="--resume"):
        kind(tmp_path).load("", evaluating=True)


@pytest.mark.parametrize(
    "model", [lambda: network(classes=5), lambda: network().append(nn.PReLU())]
)
def test_softgroup_trains_from_a_partial_load_but_does_not_test_it(model, tmp_path):
    path, batch = run(SoftGroup(tmp_path), 1).find(), torch.randn(2, 3)
    tested, trained, refilled = (SoftGroup(tmp_path, training(model())) for _ in range(3))
    for script in (tested, trained, refilled):
        script.warm_start(path)
    with pytest.raises(ckptreg.MismatchError, match="random values of '[23].weight'"):
        tested.model.eval()(batch)
    trained.model(batch)
    fill(refilled.state, 3)
    for script in (trained, refilled):
        assert len(script.model.eval()(batch)) == 2


def diverge(script, epoch):
    with torch.no_grad():
        script.model[0].weight.fill_(math.nan)
    script.end_epoch(epoch, 99.0)


@every_script
def test_a_diverged_save_keeps_the_good_files_and_is_passed_over(kind, tmp_path, log):
    script = run(kind(tmp_path, save_freq=16), 1, 2, 3)
    good, last = contents(tmp_path), kind.first_epoch + 2
    for epoch in (last + 1, last + 2):
        diverge(script, epoch)
    after = contents(tmp_path)
    assert all(after[name] == good[name] for name in good if not name.startswith("."))
    assert "NaN" in log()
    again = kind(tmp_path)
    again.load(again.find())
    assert (again.start, filled_with(again.state)) == (last + 1, last)


@searching
def test_a_requeued_script_does_not_diverge_for_ever(kind, tmp_path, log, caplog):
    diverge(run(kind(tmp_path), 1, 2), 2)
    caplog.clear()
    (script := kind(tmp_path)).load(script.find())
    assert "is marked" in log()  # The search said so, when it had no logger.
    diverge(script, 2)
    with pytest.raises(ckptreg.DivergedError, match="--resume"):
        kind(tmp_path).find()


@every_script
def test_a_first_save_that_has_diverged_is_no_crash(kind, tmp_path, log):
    diverge(kind(tmp_path), kind.first_epoch)
    assert not {"best.pth", "best_miou.pth", "checkpoint.pth", "latest.pth"} & {*names(tmp_path)}
    assert "NaN" in log()


def test_nan_does_not_replace_any_of_ovsegmentors_best_files(tmp_path, log):
    (script := OVSegmentor(tmp_path)).save(0, {}, "best_acc1")
    good = contents(tmp_path)
    fill(script.state, math.nan)
    script.save(1, {}, "best_acc1")
    assert contents(tmp_path) == good
    assert "not written" in log()


@every_script
@by_any_writer
def test_a_resumed_script_continues_its_run_with_nothing_held(kind, ours, tmp_path):
    run(kind(tmp_path / "unbroken", save_freq=16), 1, 2, 3, 4, 5)
    path = file_of(run(kind(tmp_path / "a", save_freq=16), 1, 2, 3), ours=ours)
    (script := kind(tmp_path / "a", save_freq=16)).load(path)
    with warnings.catch_warnings():
        warnings.simplefilter("error", ckptreg.CheckpointWarning)
        run(script, 4, 5)
    if ours:  # A file that ckptreg did not write is never deleted.
        assert names(tmp_path / "a") == names(tmp_path / "unbroken")


@every_script
@pytest.mark.parametrize("overlap", [0, 3])
def test_a_script_that_did_not_resume_destroys_neither_the_newest_nor_the_best(
    kind, overlap, tmp_path
):
    def saves(paths):
        return {ckptreg.read(path)["ckptreg"]["id"] for path in paths}

    newest = run(kind(tmp_path, save_freq=16), 1, 9, 3).find()
    before = saves([newest, *tmp_path.glob("best*.pth")])
    script = kind(tmp_path, save_freq=16)
    script.start += 3 - overlap
    run(script, 10, 11, 12, 13)
    assert before <= saves(tmp_path.rglob("*.pth"))


def test_swin_does_not_evaluate_a_warm_start_that_leaves_a_parameter_unfilled(tmp_path):
    path = run(Swin(tmp_path), 1).find()
    script = Swin(tmp_path, training(network().append(nn.PReLU())))
    with pytest.raises(ckptreg.MismatchError, match="random values of '3.weight'"):
        script.module.load_pretrained(script.config(path, evaluating=True), script.model, LOGGER)


def test_swin_does_not_evaluate_a_head_that_it_would_have_to_zero(tmp_path):
    torch.save({"model": nn.ModuleDict({"head": nn.Linear(4, 3)}).state_dict()}, tmp_path / "a.pth")
    model, script = nn.ModuleDict({"head": nn.Linear(4, 2)}), Swin(tmp_path)
    config, before = script.config(tmp_path / "a.pth", evaluating=True), model.head.weight.clone()
    with pytest.raises(ckptreg.MismatchError, match="3 classes and the model's has 2"):
        script.module.load_pretrained(config, model, LOGGER)
    assert torch.equal(model.head.weight, before)
    script.module.load_pretrained(config, model, LOGGER, class_map=[2, 0])
    assert torch.equal(
        model.head.bias, ckptreg.read(tmp_path / "a.pth")["model"]["head.bias"][[2, 0]]
    )


def test_many_epochs_without_a_new_best_are_no_cause_for_a_warning(tmp_path, log):
    run(XCLIP(tmp_path), 9, *[1] * 10)
    assert not log()


def follow(advice, **replacements):
    command = re.search(r"ckptreg (convert [^`\n]*)", advice)[1]
    assert main([replacements.get(word, word) for word in shlex.split(command)]) == 0


@every_script
def test_the_way_out_of_an_unfit_optimizer_works(kind, tmp_path, monkeypatch, log):
    monkeypatch.chdir(tmp_path)
    path, state = run(kind("an old run"), 1, 2).find(), training()
    state["optimizer"] = torch.optim.SGD([*state["model"].parameters(), torch.ones(1)], lr=1)
    with pytest.raises(ckptreg.MismatchError) as refusal:
        kind("an old run", state).load(path)
    assert str(refusal.value) in log()
    follow(str(refusal.value))
    script = kind("new", state)
    (script.load if "as --resume" in log() else script.warm_start)("weights.pth")
    assert (script.start, filled_with(state)) == (kind.first_epoch, kind.first_epoch + 1)


def test_a_rename_is_offered_as_a_command_that_works(tmp_path, monkeypatch, log):
    monkeypatch.chdir(tmp_path)
    fill(source := train(training()), 7)
    weights = {f"student.{k}": v for k, v in source["model"].state_dict().items()}
    torch.save({"model": weights}, "theirs.pth")
    script = Swin("new")
    with pytest.raises(ckptreg.MismatchError):
        script.load("theirs.pth", evaluating=True)
    follow(log(), FILE="theirs.pth")
    script.load("new.pth", evaluating=True)
    assert filled_with(script.state) == 7


def test_a_fall_back_past_damage_reaches_the_log(tmp_path, log):
    os.truncate((script := run(Swin(tmp_path), 1, 2)).find(), 100)
    script.load(script.find())
    assert "Using ckpt_epoch_0.pth" in log()
