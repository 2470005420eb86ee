"""convert and average."""

import math
import os
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import ckptreg
from ckptreg import tools
from support.runs import TESTS, assert_same, filled_with, network, snapshot, training
from support.shell import BEST, LEGACY, damage

PREFIX = 'rename:rules={"^": "backbone."}'
WARM = TESTS / "data" / "warmstart"


def load(path):
    return torch.load(path, weights_only=True)


@pytest.mark.parametrize(
    "source", [LEGACY / "swin.torch1.pth", TESTS / "data/mm/mmengine_epoch_2.pth"]
)
@pytest.mark.skipif(torch.__version__ < "2.6", reason="weights_only refused Counters")
def test_an_old_pickle_becomes_one_that_torch_opens_safely(cli, source):
    with pytest.raises(Exception, match="[Ww]eights.only"):
        load(source)
    cli("convert", source, "safe.pth")
    old, new = ckptreg.read(source), load("safe.pth")
    assert list(new) == list(old)
    for entry in {"model", "state_dict", "optimizer", "config", "meta"} & old.keys():
        assert_same(new[entry], old[entry])


def test_a_files_code_is_not_run(cli):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, ("ran",)

    torch.save({"model": network().state_dict(), "hook": MakesAFolder()}, "a.pth")
    assert "mkdir" in cli("inspect", "a.pth").out
    assert "mkdir" in cli("convert", "a.pth", "b.pth").out
    assert load("b.pth")["hook"]["args"] == ["ran"]
    assert not os.path.exists("ran")


@pytest.mark.parametrize("options", [[], ["-p", "drop:patterns=absent"], ["--dtype", "float32"]])
def test_a_checkpoint_whose_weights_did_not_change_still_resumes(cli, make_run, options):
    saved = snapshot(make_run([None]))
    warning = cli("convert", "run/step_1.pth", "copy.pth", *options).err
    assert ("changed nothing" in warning) == ("-p" in options)
    state = training()
    assert ckptreg.Checkpointer("other", state).resume("copy.pth").step == 1
    assert_same(snapshot(state), saved)


@pytest.mark.parametrize("options", [["-p", PREFIX], ["--dtype", "float16"]])
def test_changed_weights_are_not_left_beside_their_old_optimizer(cli, make_run, options):
    make_run([None], "vificlip")
    outcome = cli("convert", "run/ckpt_epoch_1.pth", "new.pth", *options, "--json")
    assert list(outcome.json["left_out"]) == ["optimizer", "ckptreg"]
    assert "not a resume" in outcome.err
    new = load("new.pth")
    assert list(new) == ["model", "max_accuracy", "epoch"]
    prefix = "backbone." if "-p" in options else "module."
    assert list(new["model"]) == [prefix + key for key in network().state_dict()]
    assert new["model"]._metadata[prefix + "1"] == {"version": 2}


def test_other_copies_of_changed_weights_go_and_other_modules_stay(cli):
    state = training()
    weights, critic = state["model"].state_dict(), {"head.weight": torch.ones(1)}
    nested = {
        "model": weights,
        "teacher": {f"module.{key}": value + 1 for key, value in weights.items()},
        "ema": {"shadow_params": list(weights.values())},
        "optimizers": [state["optimizer"].state_dict()],
        "critic": critic,
    }
    torch.save({"state": nested, "epoch": 3}, "a.pth")
    result = cli("convert", "a.pth", "b.pth", "-p", PREFIX, "--json").json
    assert list(result["left_out"]) == ["state.teacher", "state.ema", "state.optimizers"]
    renamed = {f"backbone.{key}": value for key, value in weights.items()}
    assert_same(load("b.pth"), {"state": {"model": renamed, "critic": critic}, "epoch": 3})


@pytest.mark.parametrize("count", ["steps", "n_averaged"])
def test_an_averaged_model_is_a_wrapper_like_any_other(cli, count):
    weights = network().state_dict()
    ema = {count: torch.tensor(7), **{f"module.{key}": value for key, value in weights.items()}}
    for name in ("a.pth", "b.pth"):
        torch.save({"state_dict": weights, "ema_state_dict": ema}, name)
    key = ["--key", "ema_state_dict"]
    cli("diff", "a.pth", "a.pth", *key, "--key-b", "state_dict")
    cli("convert", "a.pth", "bare.pth", *key, "--weights-only")
    cli("average", "a.pth", "b.pth", "-o", "mean.pth", *key)
    read, report = ckptreg.read_weights("a.pth", key="ema_state_dict")
    assert report[count].action == "dropped"
    torch.save({"ema_state_dict": {**ema, count: torch.tensor(8)}}, "later.pth")
    later = tools.diff("a.pth", "later.pth", key_a=key[1], key_b=key[1])
    assert [change.key for change in later.changed] == [count]
    for found in (load("bare.pth"), load("mean.pth"), read):
        assert_same(dict(found), dict(weights))
    cli("convert", "a.pth", "half.pth", *key, "--dtype", "float16")
    half = {k: value.half() if value.is_floating_point() else value for k, value in ema.items()}
    assert_same(dict(load("half.pth")["ema_state_dict"]), half)


def test_spconv1_gives_what_softgroups_own_script_gave(cli):
    name = WARM / "softgroup_spconv_convert"
    cli("convert", f"{name}.source.pth", "b.pth", "-p", "spconv1")
    assert_same(load("b.pth")["net"], ckptreg.read_weights(f"{name}.expected.pth")[0])


def test_swin_to_mm_as_safetensors(cli):
    source = TESTS / "data/swin_mm/official.pth"
    cli("convert", source, "b.safetensors", "-p", "swin_to_mm:prefix=")
    plugins = [{"type": "swin_to_mm", "prefix": ""}]
    assert_same(load_file("b.safetensors"), ckptreg.read_weights(source, plugins=plugins)[0])


def test_a_target_gives_the_shapes_and_a_bad_fit_is_shown_but_not_written(cli, disk):
    name = WARM / "swin_window_up"
    command = ["convert", f"{name}.source.pth", "b.pth", "--target", f"{name}.initial.pth"]
    assert "mismatched" in cli(*command, "--dry-run").out
    assert "does not fit" in cli(*command, code=1).err
    assert disk() == {}
    assert "resized" in cli(*command, "-p", "swin", "--weights-only").out
    expected = ckptreg.read_weights(f"{name}.expected.pth")[0]
    tables = [key for key in expected if "bias_table" in key]
    assert tables
    for key in tables:
        torch.testing.assert_close(load("b.pth")[key], expected[key])


def test_a_cast_keeps_integers_and_ties_and_refuses_an_overflow(cli):
    tied = torch.tensor([1.5, -math.inf, 1e6])
    torch.save({"a": tied, "b": tied, "count": torch.tensor(70001)}, "a.pth")
    assert "too large" in cli("convert", "a.pth", "b.pth", "--dtype", "float16", code=1).err
    expected = {"a": tied.bfloat16(), "b": tied.bfloat16(), "count": torch.tensor(70001)}
    cli("convert", "a.pth", "b.pth", "--dtype", "bfloat16")
    assert_same(new := load("b.pth"), expected)
    assert new["a"].data_ptr() == new["b"].data_ptr()
    cli("convert", "b.pth", "c.safetensors")
    assert_same(load_file("c.safetensors"), expected)


def test_safetensors_drops_nothing_silently(cli):
    torch.save({"w": torch.ones(1), "_extra_state": {"n": 1}}, "a.pth")
    assert "_extra_state" in cli("convert", "a.pth", "b.safetensors", code=2).err


@pytest.mark.parametrize(
    "output", ["run/step_2.pth", "run/../run/step_2.pth", "run/latest.pth", "alias/step_2.pth"]
)
def test_an_input_is_never_overwritten(cli, make_run, disk, output):
    make_run([None, None])
    os.symlink("run", "alias")
    before = disk()
    for command in (
        ["convert", "run/latest.pth", output],
        ["convert", "run/step_1.pth", output, "--target", "run/step_2.pth"],
        ["average", "run", "--last", 2, "-o", output],
    ):
        assert "overwrite an input" in cli(*command, "--overwrite", code=2).err
    assert disk() == before


def test_an_existing_output_is_replaced_only_on_request_and_only_by_a_sound_file(cli, make_run):
    make_run([None, None])
    Path("out.pth").write_text("mine")
    assert "--overwrite" in cli("convert", "run/step_1.pth", "out.pth", code=2).err
    damage("run/step_2.pth", 2)
    cli("convert", "run/step_2.pth", "out.pth", "--overwrite", code=1)
    assert Path("out.pth").read_text() == "mine"
    cli("convert", "run/step_1.pth", "out.pth", "--overwrite")
    assert "model" in load("out.pth")


@pytest.mark.parametrize(
    ("arguments", "mean"),
    [
        (["run/step_1.pth", "run/step_4.pth"], 2.5),
        (["run", "--last", 3], 3),
        (["run", "--best", 2], 2),
        (["run", "--best", 2, "--metric", "accuracy", "--mode", "min"], 3),
    ],
)
def test_average(cli, make_run, arguments, mean):
    make_run([0.9, 0.1, 0.8, 0.2], BEST | {"k": 4})
    cli("average", *arguments, "-o", "mean.pth")
    model = network()
    model.load_state_dict(load("mean.pth"))
    assert filled_with({"model": model}) == mean


def test_average_sums_in_double_precision_and_keeps_dtypes_counters_and_true_ties(cli):
    for n in (1, 2):
        tied = torch.tensor([60000.0, n]).half()
        once = tied if n == 2 else tied * 0
        torch.save({"a": tied, "b": tied, "c": once, "count": torch.tensor(n)}, f"{n}.pth")
    assert cli("average", "1.pth", "2.pth", "-o", "m.pth", "--json").json["copied"] == ["count"]
    mean, both = load("m.pth"), torch.tensor([60000.0, 1.5]).half()
    half = torch.tensor([30000.0, 1]).half()
    assert_same(mean, {"a": both, "b": both, "c": half, "count": torch.tensor(2)})
    assert mean["a"].data_ptr() == mean["b"].data_ptr()


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        (["run/step_1.pth", "run/step_2.pth", "run/latest.pth"], 2, "count twice"),
        (["run/step_1.pth", "wider.pth"], 1, "'2.weight', '2.bias'"),
        (["run", "--last", 3], 2, "only 2 checkpoints"),
        (["run", "--last", 0], 2, "1 or more"),
        (["run", "--best", 2], 2, "(--metric)"),
        (["run", "--best", 2, "--metric", "accuracy"], 2, "(--mode)"),
        (["run"], 2, "(--last, --best)"),
    ],
)
def test_average_refuses_what_it_would_get_wrong(cli, make_run, arguments, code, message):
    make_run([0.1, 0.2])
    torch.save(network(classes=5).state_dict(), "wider.pth")
    assert message in cli("average", *arguments, "-o", "mean.pth", code=code).err
    assert not os.path.exists("mean.pth")


def test_averaging_the_best_names_the_checkpoints_without_a_score(cli, make_run):
    make_run([0.1, None, 0.3])
    best = ("--best", 2, "--metric", "accuracy", "--mode", "max")
    assert "no 'accuracy' for steps 2" in cli("average", "run", *best, "-o", "out.pth").err


def test_a_marked_checkpoint_is_shown_as_such_and_never_chosen_for_an_average(cli, make_run):
    class MarksTheThird:
        @ckptreg.hookimpl
        def on_save(self, checkpoint, mark):
            if checkpoint.step == 3:
                mark("the loss spiked")

    with pytest.warns(ckptreg.CheckpointWarning, match="spiked"):
        make_run([0.1, 0.2, 0.9], MarksTheThird())
    assert "the loss spiked" in cli("inspect", "run/step_3.pth").out
    assert cli("inspect", "run/step_2.pth", "--json").json["mark"] is None
    for choice in (["--last", 2], ["--best", 2, "--metric", "accuracy", "--mode", "max"]):
        inputs = cli("average", "run", *choice, "-o", "x.pth", "--overwrite", "--json").json[
            "inputs"
        ]
        assert [os.path.basename(path) for path in inputs] == ["step_1.pth", "step_2.pth"]
    assert "spiked" in cli("average", "run/step_2.pth", "run/step_3.pth", "-o", "y.pth").err
