"""The drop-ins against what the projects' own functions did."""

import os
import shutil

import pytest
import torch

import ckptreg
from support import reference
from support.runs import assert_same, fill, filled_with, snapshot
from support.scripts import install_apex, script_of
from support.traces import look, recorded_listings

WARM = reference.DATA / "warmstart"
REFUSED = ["ovsegmentor_stage1_bad_shape", "swin_bad_embed_width", "swin_bad_num_heads"]
MENDED = ["swin_extra_block", "swin_no_head", "softgroup_prefixed_source"]
MENDED += ["vificlip_unprefixed_bad_shape", "vificlip_unprefixed_same_shape"]


def new_script(trace, directory):
    return script_of(trace)(directory, save_freq=trace["save_freq"])


def replay(trace, directory, after_row=lambda row: None):
    script, listings, seen = new_script(trace, directory), [], {}
    rows = {row["epoch"]: row for row in trace["rows"]}
    for index in range(trace["num_epochs"]):
        epoch = trace["first_epoch"] + index
        fill(script.state, epoch)
        scores = [trace[name][epoch] for name in ("metric", "accuracy") if trace.get(name)]
        due = epoch % trace["save_freq"] == 0 or index == trace["num_epochs"] - 1
        script.end_epoch(epoch, *scores, due=due)
        listings.append(look(trace, directory, seen))
        after_row(rows[epoch])
        if trace["restart"] and epoch == trace["restart"]["after_epoch"]:
            script = new_script(trace, directory)
            script.load(script.find())
            assert (script.start, filled_with(script.state)) == (epoch + 1, epoch)
    return listings


@pytest.mark.parametrize("stride", [13, pytest.param(1, marks=pytest.mark.slow)])
@pytest.mark.parametrize("case", [c for c in reference.cases("traces") if "restart" not in c])
def test_every_epoch_leaves_the_projects_directory_and_resumes_as_it_did(case, stride, tmp_path):
    trace = reference.recorded("traces", case)

    def resume(row):
        if row["epoch"] % stride:
            return
        script, want = new_script(trace, tmp_path), dict(row["resume"])
        if best := row["files"].get("best_miou.pth"):  # The project forgot what only this held.
            want["returned"] = {k: max(v, best[k]) for k, v in want["returned"].items()}
        if want["file"] == "best.pth":  # The same epoch, which is now found by its number.
            want["file"] = f"ckpt_epoch_{want['start_epoch'] - 1}.pth"
        path = script.find()
        assert path == os.path.join(tmp_path, want["file"])
        assert (script.load(path), script.start) == (want["returned"], want["start_epoch"])
        assert filled_with(script.state) == script.start - 1

    assert replay(trace, tmp_path, resume) == recorded_listings(case)


@pytest.mark.parametrize("case", [c for c in reference.cases("traces") if "restart" in c])
def test_a_restart_goes_on_as_the_project_did_or_as_the_unbroken_run(case, tmp_path):
    trace = reference.recorded("traces", case)
    # These two lost their best file. Swin's last validation is in no file, so it still lags.
    mended = trace["project"] in ("ovsegmentor", "vificlip")
    assert replay(trace, tmp_path) == recorded_listings(
        case.removesuffix("_restart") if mended else case
    )


@pytest.mark.parametrize("mode", ["resume", "eval_only"])
@pytest.mark.parametrize("case", reference.cases("legacy"))
def test_an_old_file_loads_as_the_project_loaded_it(case, mode, tmp_path, monkeypatch):
    record = reference.recorded("legacy", case)
    expected, values = record["expected"][mode], record["payload_values"]
    want, amp = reference.tensors("legacy", record["tensors"]), install_apex(monkeypatch)
    path = shutil.copy(
        reference.DATA / "legacy" / record["file"], tmp_path / record["original_name"]
    )
    model = reference.build_model(record["model"])
    optimizer = reference.build_optimizer(record["optimizer"], model)
    script = script_of(record)(tmp_path, {"model": model, "optimizer": optimizer}, amp="O1")
    fresh = snapshot(script.state)["model"]

    assert script.load(path, evaluating=mode == "eval_only") == expected["returned"]
    assert os.listdir(tmp_path) == [record["original_name"]]
    assert script.start == expected["start_epoch"]
    for key, value in model.state_dict().items():
        assert_same(
            value, fresh[key] if key in expected["keys_not_loaded"] else want[f"model/{key}"]
        )
    assert bool(optimizer.state) is expected["optimizer_restored"]
    assert amp.state_dict() == (values["amp"] if expected["apex_state_restored"] else {})
    if mode == "eval_only":
        return
    for name in {"lr_scheduler", "scaler"} & values.keys():
        assert script.state[name].state_dict() == values[name]
    reference.take_step(model, optimizer)
    for key, parameter in model.named_parameters():
        if parameter.requires_grad:
            torch.testing.assert_close(parameter, want[f"after_step/{key}"], atol=1e-6, rtol=0)
    script.end_epoch(script.start)
    written = torch.load(script.find(), weights_only=True)
    assert written["epoch"] == script.start
    assert written.keys() - {"amp"} == {*record["payload_types"], "ckptreg"} - {"amp"}
    assert list(written.get("model", written.get("net"))) == list(
        ckptreg.read(reference.DATA / "legacy" / record["file"])[next(iter(written))]
    )


def warm(case, tmp_path, monkeypatch):
    record = reference.recorded("warmstart", case)
    model = reference.build_model(record["target"])
    model.load_state_dict(reference.tensors("warmstart", record["target"]["initial"]))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()
    rows = reference.recorded("warmstart", "swin_22k_to_1k")["class_map"]
    (tmp_path / "data" / "map22kto1k.txt").write_text("".join(f"{row}\n" for row in rows))
    state = {"model": model, "optimizer": torch.optim.SGD(model.parameters(), lr=1)}
    return record, model, script_of(record)(tmp_path, state)


@pytest.mark.parametrize(
    "case", sorted({*reference.cases("warmstart")} - {*REFUSED, "softgroup_spconv_convert"})
)
def test_a_warm_start_gives_the_projects_tensors(case, tmp_path, monkeypatch):
    record, model, script = warm(case, tmp_path, monkeypatch)
    if case in MENDED:  # The project's result is wrong; the policies' tests check this one.
        twin = reference.build_model(record["target"])
        twin.load_state_dict(model.state_dict())
        ckptreg.load_weights(twin, WARM / record["source"], plugins=[record["project"]])
        expected = twin.state_dict()
    else:
        expected = reference.tensors("warmstart", record["expected"])
    returned = script.warm_start(WARM / record["source"])
    torch.testing.assert_close(dict(model.state_dict()), dict(expected), atol=1e-6, rtol=0)
    assert record.get("returned") in (None, returned)


@pytest.mark.parametrize("case", REFUSED)
def test_a_warm_start_that_cannot_fit_leaves_the_model_alone(case, tmp_path, monkeypatch):
    record, model, script = warm(case, tmp_path, monkeypatch)
    before = snapshot({"model": model})
    with pytest.raises(ckptreg.MismatchError):
        script.warm_start(WARM / record["source"])
    assert_same(snapshot({"model": model}), before)
