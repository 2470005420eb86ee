"""Replaying a recorded run gives the project's directory after every epoch."""

import pytest

import ckptreg
from support import reference
from support.runs import fill, filled_with, names, steps, training
from support.traces import look, recorded_listings

MENDED = ["ovsegmentor_freq1_restart", "vificlip_freq1_restart", "vificlip_freq10", "xclip_freq5"]


def start(trace, directory):
    state = training()
    if "lr_scheduler" in trace["payload_keys"]:
        state["lr_scheduler"] = reference.Attributes(t_initial=40)
    if "scaler" in trace["payload_keys"]:
        state["scaler"] = reference.Attributes(scale=65536.0)
    options = {"save_freq": trace["save_freq"]} if trace["project"] == "softgroup" else {}
    plugins = [{"type": trace["project"], **options}]
    return state, ckptreg.Checkpointer(directory, state, plugins=plugins)


def finish_epoch(trace, ckpt, epoch):
    """Save and validate in the order of the project's script."""
    project = trace["project"]
    if project == "softgroup":
        ckpt.save(epoch)
        return
    due = epoch % trace["save_freq"] == 0 or epoch == trace["num_epochs"] - 1
    extra, scores = {"config": {"OUTPUT": "out"}}, {"accuracy": trace["metric"][epoch]}
    if project == "ovsegmentor":
        scores = {"accuracy": trace["accuracy"][epoch], "miou": trace["metric"][epoch]}
    if due and project in ("swin", "ovsegmentor"):
        ckpt.save(epoch, extra=extra)
        ckpt.record_metrics(epoch, scores)
    elif due or project != "vificlip":  # ViFi-CLIP validates only when a save is due.
        ckpt.save(epoch, scores, extra, only_if_best=not due)


def replay(trace, directory):
    state, ckpt = start(trace, directory)
    listings, seen = [], {}
    assert ckpt.resume().next_step == trace["first_epoch"]
    for epoch in range(trace["first_epoch"], trace["first_epoch"] + trace["num_epochs"]):
        fill(state, epoch)
        finish_epoch(trace, ckpt, epoch)
        listings.append(look(trace, directory, seen))
        if trace["restart"] and epoch == trace["restart"]["after_epoch"]:
            ckpt.close()
            state, ckpt = start(trace, directory)
            assert (ckpt.resume().next_step, filled_with(state)) == (epoch + 1, epoch)
    ckpt.close()
    return listings


@pytest.mark.parametrize("case", [c for c in reference.cases("traces") if c not in MENDED])
def test_the_directory_is_the_projects_after_every_epoch(case, tmp_path):
    trace = reference.recorded("traces", case)
    # Swin forgets the last validation over a restart; a mended restart is the unbroken run.
    assert replay(trace, tmp_path) == recorded_listings(case.removesuffix("_restart"))


@pytest.mark.parametrize("case", ["ovsegmentor_freq1", "vificlip_freq1"])
def test_a_restart_no_longer_costs_the_best_file(case, tmp_path):
    assert recorded_listings(f"{case}_restart") != recorded_listings(case)
    assert replay(reference.recorded("traces", f"{case}_restart"), tmp_path) == recorded_listings(
        case
    )


def test_vificlip_ranks_the_epochs_that_it_validates(tmp_path):
    trace = reference.recorded("traces", "vificlip_freq10")
    assert replay(trace, tmp_path) == recorded_listings("vificlip_freq10")


def test_xclip_saves_a_best_that_falls_between_saves(tmp_path):
    listings = replay(reference.recorded("traces", "xclip_freq5"), tmp_path)
    every_epoch = recorded_listings("xclip_freq1")
    for ours, theirs, full in zip(
        listings, recorded_listings("xclip_freq5"), every_epoch, strict=True
    ):
        assert ours == {**theirs, "best.pth": full["best.pth"]}
    assert listings[-1]["best.pth"] == {"epoch": 37, "max_accuracy": 74.25}


@pytest.mark.parametrize("plugin", ["swin", "xclip"])
def test_keep_last_works_beside_a_policy_that_never_deletes(plugin, tmp_path):
    plugins = [plugin, {"type": "keep_last", "n": 2}]
    with ckptreg.Checkpointer(tmp_path, training(), plugins=plugins) as ckpt:
        for epoch, score in enumerate([1, 9, 2, 3, 4]):
            ckpt.save(epoch, {"accuracy": score})
    best = ["best.pth"] if plugin == "xclip" else []
    assert names(tmp_path) == [*best, "ckpt_epoch_3.pth", "ckpt_epoch_4.pth"]
    assert ckptreg.read(tmp_path / "ckpt_epoch_4.pth")["max_accuracy"] == 9


def test_keep_last_beside_ovsegmentor_gets_its_numbered_files(tmp_path):
    plugins = ["ovsegmentor", {"type": "keep_last", "n": 2}]
    with ckptreg.Checkpointer(tmp_path, training(), plugins=plugins) as ckpt:
        for epoch in range(4):
            ckpt.save(epoch)
        assert steps(ckpt) == [2, 3]
    assert names(tmp_path) == ["checkpoint.pth", "ckpt_epoch_2.pth", "ckpt_epoch_3.pth"]


def test_a_score_of_zero_is_never_the_best(tmp_path):
    with ckptreg.Checkpointer(tmp_path, training(), plugins=["xclip"]) as ckpt:
        ckpt.save(0, {"accuracy": 0.0})
    assert names(tmp_path) == ["ckpt_epoch_0.pth"]


def test_ovsegmentor_takes_its_two_scores_one_at_a_time(tmp_path):
    with ckptreg.Checkpointer(tmp_path, training(), plugins=["ovsegmentor"]) as ckpt:
        ckpt.save(0)
        ckpt.record_metrics(0, {"accuracy": 8.5})
        ckpt.record_metrics(0, {"miou": 19.5})
    assert ckptreg.read(tmp_path / "best_miou.pth")["metrics"] == {
        "max_accuracy": 8.5,
        "max_miou": 19.5,
    }


@pytest.mark.parametrize(
    ("plugin", "scores"),
    [("ovsegmentor", {"accuracy": 1, "mIoU": 2}), ("swin", {"acuracy": 1}), ("xclip", {"top1": 1})],
)
def test_a_mistyped_metric_raises_once_the_step_is_safe(plugin, scores, tmp_path):
    with ckptreg.Checkpointer(tmp_path, training(), plugins=[plugin]) as ckpt:
        with pytest.raises(ckptreg.ConfigError, match=list(scores)[-1]):
            ckpt.save(3, scores, only_if_best=True)
        assert ckpt.resume().step == 3
