"""What is particular to one project's drop-in."""

import os
import shutil
from types import SimpleNamespace

import pytest
import torch
from omegaconf import OmegaConf
from torch import nn

import ckptreg
from ckptreg import tools
from support import reference
from support.runs import (
    assert_same,
    fill,
    filled_with,
    names,
    network,
    snapshot,
    train,
    training,
)
from support.scripts import (
    LOGGER,
    XCLIP,
    OVSegmentor,
    SoftGroup,
    Swin,
    SwinApex,
    ViFiCLIP,
    contents,
    ovsegmentor,
    run,
    softgroup,
    swin,
    warned,
)


def test_swin_takes_a_class_map_and_says_when_it_needs_one(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    record = reference.recorded("warmstart", "swin_22k_to_1k")
    model = reference.build_model(record["target"])
    config = Swin(tmp_path).config(reference.DATA / "warmstart" / record["source"])
    with pytest.raises(ckptreg.MismatchError, match="map22kto1k.txt"):
        swin.load_pretrained(config, model, LOGGER)
    swin.load_pretrained(config, model, LOGGER, class_map=record["class_map"])
    expected = reference.tensors("warmstart", record["expected"])
    assert_same(model.head.bias.data, expected["head.bias"])


def test_an_unfrozen_config_stays_so_and_the_logger_may_be_named(tmp_path):
    script = Swin(tmp_path)
    config = script.config(run(SwinApex(tmp_path), 1).find())
    config.defrost()
    swin.load_checkpoint(config, script.model, script.optimizer, script.scheduler, logger=LOGGER)
    assert (config.TRAIN.START_EPOCH, config.TRAIN.is_frozen()) == (1, False)


@pytest.mark.parametrize("name", ["epoch", "model", "config", "metrics", "amp"])
def test_ovsegmentor_refuses_a_metric_that_would_overwrite_an_entry(name, tmp_path):
    with pytest.raises(ckptreg.ConfigError, match=name):
        OVSegmentor(tmp_path).save(0, {name: 1.0})
    assert names(tmp_path) == []


@pytest.mark.parametrize("suffix", ["best_miou", "_best_miou", "best_acc1"])
@pytest.mark.parametrize("epoch", [0, 1])
def test_an_ovsegmentor_best_suffix_writes_only_its_file(suffix, epoch, tmp_path):
    script, best = OVSegmentor(tmp_path), f"{suffix.lstrip('_')}.pth"
    script.save(0, {"max_miou": 0.0})
    before = (tmp_path / "checkpoint.pth").read_bytes()
    script.save(epoch, {"max_miou": 5.0}, suffix)
    assert names(tmp_path) == [best, "checkpoint.pth"]
    assert (tmp_path / "checkpoint.pth").read_bytes() == before
    assert (script.load(tmp_path / best), script.start) == ({"max_miou": 5.0}, epoch + 1)


@pytest.mark.parametrize("suffix", ["ema", "_ema"])
def test_another_ovsegmentor_suffix_is_in_the_milestones_name_only(suffix, tmp_path):
    script = OVSegmentor(tmp_path)
    for epoch in (9, 10, 11):
        script.save(epoch, {}, suffix)
    assert names(tmp_path) == ["checkpoint.pth", "ckpt_epoch_10_ema.pth"]
    script.load(script.find())
    assert script.start == 12


@pytest.mark.parametrize(("weight", "loss"), [(2, 3.0), (1, 0.5)])
def test_ovsegmentors_best_is_what_was_passed_even_if_that_has_changed(
    weight, loss, tmp_path, caplog
):
    script = OVSegmentor(tmp_path)
    fill(script.state, 1)
    script.save(0, {"max_miou": 0.0, "min_loss": 3.0})
    fill(script.state, weight)
    script.save(0, {"max_miou": 5.0, "min_loss": loss}, "best_miou")
    again = OVSegmentor(tmp_path)
    assert again.load(tmp_path / "best_miou.pth") == {"max_miou": 5.0, "min_loss": loss}
    assert filled_with(again.state) == weight
    assert "has changed since its save" in warned(caplog)


def test_ovsegmentor_redoes_an_epoch_that_only_its_best_file_had(tmp_path):
    script = run(OVSegmentor(tmp_path), 1)
    script.end_epoch(1, 8, due=False)
    script = OVSegmentor(tmp_path)
    assert (script.load(script.find())["max_miou"], script.start) == (8, 1)
    fill(script.state, 42)
    with pytest.warns(ckptreg.CheckpointWarning, match="'best_miou.pth', in .*set_aside"):
        script.end_epoch(1, 9, due=False)
    assert script.load(tmp_path / "best_miou.pth")["max_miou"] == 9
    assert filled_with(script.state) == 42


def test_an_accuracy_that_ovsegmentor_never_measured_is_no_score(tmp_path):
    script = OVSegmentor(tmp_path)
    script.end_epoch(0, 3, accuracy=0.0)
    script.end_epoch(1, 7, accuracy=0.0, due=False)
    assert tools.ls(tmp_path).scores == {0: {"miou": 3}, 1: {"miou": 7}}
    assert script.load(script.find()) == {"max_miou": 7, "max_accuracy": 0}
    script.end_epoch(2, 8, accuracy=50.0)
    assert tools.ls(tmp_path).scores[2] == {"miou": 8, "max_accuracy": 50}


def test_ovsegmentor_takes_the_score_of_an_old_best_file_beside_the_checkpoint(tmp_path):
    script = run(OVSegmentor(tmp_path / "source"), 3, 7)
    for name in names(tmp_path / "source"):
        data = ckptreg.read(tmp_path / "source" / name)
        torch.save({k: v for k, v in data.items() if k != "ckptreg"}, tmp_path / name)
    assert ckptreg.read(tmp_path / "checkpoint.pth")["max_miou"] == 3
    assert script.load(tmp_path / "checkpoint.pth")["max_miou"] == 7


def test_ovsegmentor_passes_over_a_checkpoint_pth_that_a_crash_left_behind(tmp_path):
    script = OVSegmentor(tmp_path)
    script.save(9, {})
    shutil.copy(tmp_path / "checkpoint.pth", tmp_path / "old")
    script.save(10, {})
    os.replace(tmp_path / "old", tmp_path / "checkpoint.pth")
    assert script.find() == str(tmp_path / "ckpt_epoch_10.pth")


def test_ovsegmentor_resumes_a_swin_file_and_evaluates_with_no_optimizer(tmp_path):
    path = run(Swin(tmp_path), 6, 1).find()
    script = OVSegmentor(tmp_path)
    best = script.load(path)
    assert (best["max_accuracy"], best["max_miou"], script.start) == (6, 0, 2)
    state, config = training(), script.config(path, evaluating=True)
    assert ovsegmentor.load_checkpoint(config, state["model"], None, None) == {}
    assert filled_with(state) == 1


def test_omegaconf_betas_and_interpolations_are_stored_as_plain_data(tmp_path):
    def script():
        state = training()
        state["optimizer"].param_groups[0]["betas"] = OmegaConf.create({"b": [0.8, 0.9]}).b
        return OVSegmentor(tmp_path, state)

    path = run(script(), 1).find()
    data = torch.load(path, weights_only=True)
    assert (data["config"]["log_dir"], data["config"]["image_folder"]) == ("${output}/logs", "???")
    again = script()
    again.load(path)
    assert list(again.optimizer.param_groups[0]["betas"]) == [0.8, 0.9]


def test_softgroup_considers_only_the_previous_epoch(tmp_path):
    script = SoftGroup(tmp_path / "a run; ls", save_freq=16)
    for epoch in (3, 5, 6, 7):
        script.end_epoch(epoch)
    assert names(script.directory) == ["epoch_3.pth", "epoch_7.pth", "latest.pth"]


def test_softgroup_mends_a_dangling_link_and_keeps_a_file_from_before_the_move(tmp_path):
    shutil.copy(reference.DATA / "legacy" / "softgroup.torch1.pth", tmp_path / "epoch_5.pth")
    (tmp_path / "latest.pth").symlink_to("epoch_3.pth")
    with pytest.warns(ckptreg.CheckpointWarning, match="gone: 'epoch_3.pth'"):
        SoftGroup(tmp_path, save_freq=16).end_epoch(6)
    assert os.readlink(tmp_path / "latest.pth") == "epoch_6.pth"
    assert names(tmp_path) == ["epoch_5.pth", "epoch_6.pth", "latest.pth"]


def test_softgroup_refuses_a_save_freq_of_zero(tmp_path):
    with pytest.raises(ValueError, match="save_freq"):
        SoftGroup(tmp_path, save_freq=0).end_epoch(1)


def test_softgroups_strict_refuses_missing_keys_but_not_skipped_ones(tmp_path, caplog):
    path, model = run(SoftGroup(tmp_path), 1).find(), network(classes=5)
    assert softgroup.load_checkpoint(path, LOGGER, model, strict=True) == 2
    assert "(2, 4) does not fit (5, 4)" in warned(caplog)
    model = network().append(nn.Linear(2, 2))
    before = snapshot({"model": model})
    with pytest.raises(ckptreg.MismatchError, match="3.weight"):
        softgroup.load_checkpoint(path, LOGGER, model, strict=True)
    assert_same(snapshot({"model": model}), before)


def test_softgroup_resumes_without_an_epoch_but_not_without_an_optimizer(tmp_path):
    state, script = snapshot(train(training())), SoftGroup(tmp_path)
    torch.save({"net": state["model"], "epoch": 3}, tmp_path / "a.pth")
    with pytest.raises(ckptreg.MismatchError, match="no 'optimizer'"):
        script.load(tmp_path / "a.pth")
    torch.save({"net": state["model"], "optimizer": state["optimizer"]}, tmp_path / "a.pth")
    assert script.load(tmp_path / "a.pth") == 1
    assert_same(script.optimizer.state_dict(), state["optimizer"])


def test_a_script_that_goes_back_to_epoch_0_overwrites_nothing(tmp_path):
    script = run(ViFiCLIP(tmp_path), 5, 9, 2)
    before = {name: (tmp_path / name).read_bytes() for name in names(tmp_path)}
    script.load(script.find())
    script.best = 0
    with pytest.warns(ckptreg.CheckpointWarning, match="A rollback"):
        script.end_epoch(0, 1)
    (aside,) = (tmp_path / "set_aside").iterdir()
    assert contents(aside) == before


def test_a_worse_model_never_replaces_the_best_file(tmp_path, caplog):
    script = run(XCLIP(tmp_path), 9)
    script.best = 0
    script.end_epoch(1, 4)
    assert ckptreg.read(tmp_path / "best.pth")["epoch"] == 0
    assert "does not beat this directory's 9" in warned(caplog)


def test_xclip_keeps_a_best_between_saves_once_the_script_reports_it(tmp_path):
    trace, script = reference.recorded("traces", "xclip_freq5"), XCLIP(tmp_path)
    for epoch, score in enumerate(trace["metric"]):
        script.end_epoch(epoch, score, due=epoch % 5 == 0 or score > script.best)
    assert script.load(tmp_path / "best.pth") == [38, 74.25]


def test_xclip_tests_or_starts_anew_from_a_file_with_another_optimizer(tmp_path):
    path, state = run(XCLIP(tmp_path), 1, 2).find(), training()
    state["optimizer"] = torch.optim.SGD([*state["model"].parameters(), torch.ones(1)], lr=1)
    script = XCLIP(tmp_path, state)
    with pytest.raises(ckptreg.MismatchError, match="None for the optimizer"):
        script.load(path)
    assert (script.load(path, evaluating=True), filled_with(state)) == ([0, 0.0], 1)
    fill(state, 0)
    script.optimizer = None
    assert (script.load(path), filled_with(state)) == ([0, 0.0], 1)


def test_a_new_xclip_run_from_an_old_file_follows_its_own_seed(tmp_path):
    path, script = run(ViFiCLIP(tmp_path / "old"), 1).find(), ViFiCLIP(tmp_path / "new")
    seeded = torch.manual_seed(123).get_state()
    script.load(path)
    assert_same(torch.get_rng_state(), seeded)


def test_xclip_does_not_swallow_an_interrupt(tmp_path):
    def interrupt(state):
        if state:
            raise KeyboardInterrupt

    first = XCLIP(tmp_path, {**training(), "lr_scheduler": reference.Attributes(t=1)})
    scheduler = SimpleNamespace(state_dict=dict, load_state_dict=interrupt)
    script = XCLIP(tmp_path, {**training(), "lr_scheduler": scheduler})
    before = snapshot(script.state)
    with pytest.raises(KeyboardInterrupt):
        script.load(run(first, 1).find())
    assert_same(snapshot(script.state), before)
