"""Files that the source projects wrote resume in place."""

import shutil

import pytest
import torch

import ckptreg
from support import reference
from support.runs import assert_same, names, python, snapshot

CASES = reference.cases("legacy")


def in_place(case, directory, **options):
    record = reference.recorded("legacy", case)
    shutil.copy(reference.DATA / "legacy" / record["file"], directory / record["original_name"])
    model = reference.build_model(record["model"])
    state = {"model": model, "optimizer": reference.build_optimizer(record["optimizer"], model)}
    for name in {"lr_scheduler", "scaler", "amp"} & record["payload_types"].keys():
        state[name] = reference.Attributes()
    plugins = [reference.plugin_name(record), *options.pop("plugins", [])]
    return record, state, ckptreg.Checkpointer(directory, state, plugins=plugins, **options)


@pytest.mark.parametrize("case", CASES)
def test_the_next_step_lands_where_the_projects_did(case, tmp_path):
    record, state, ckpt = in_place(case, tmp_path)
    model, optimizer, expected = state["model"], state["optimizer"], record["expected"]["resume"]
    fresh, want = snapshot(state)["model"], reference.tensors("legacy", record["tensors"])
    resumed = ckpt.resume()

    assert resumed.next_step == expected["start_epoch"]
    assert resumed.path == tmp_path / record["original_name"]
    for key, value in model.state_dict().items():
        assert_same(
            value, fresh[key] if key in expected["keys_not_loaded"] else want[f"model/{key}"]
        )
    assert [group["lr"] for group in optimizer.param_groups] == expected["lr"]
    values = record["payload_values"]
    for name in state.keys() - {"model", "optimizer"}:
        assert state[name].state_dict() == values[name]
    for key in {"max_accuracy", "max_miou"} & values.keys():
        assert resumed.metrics[key] == values[key]
    assert resumed.extra.get("config", {}).keys() == values.get("config", {}).keys()

    reference.take_step(model, optimizer)
    for key, parameter in model.named_parameters():
        if parameter.requires_grad:
            torch.testing.assert_close(parameter, want[f"after_step/{key}"], atol=1e-6, rtol=0)
    ckpt.save(resumed.next_step, extra={"config": resumed.extra.get("config")})
    assert torch.load(ckpt.history[-1].path, weights_only=True)["epoch"] == resumed.next_step


def as_json(value):
    if isinstance(value, dict):
        return {key: as_json(item) for key, item in value.items()}
    return [as_json(item) for item in value] if isinstance(value, list | tuple) else value


@pytest.mark.parametrize("case", CASES)
def test_configs_and_scores_come_back_as_plain_values(case):
    record = reference.recorded("legacy", case)
    data = ckptreg.read(reference.DATA / "legacy" / record["file"])
    assert list(data) == list(record["payload_types"])
    assert {key: as_json(data[key]) for key in record["payload_values"]} == record["payload_values"]
    assert type(data.get("config", {})) is dict
    assert type(data["optimizer"]["param_groups"][0]["betas"]) in (list, tuple)


@pytest.mark.slow
def test_all_resume_where_the_packages_that_wrote_them_are_absent(tmp_path):
    code = """
        import pathlib, runpy, sys
        sys.modules.update(dict.fromkeys(["yacs", "omegaconf", "numpy", "mmengine", "mmcv"]))
        module = runpy.run_path(sys.argv[1])
        for case in module["CASES"]:
            (directory := pathlib.Path(sys.argv[2], case)).mkdir()
            record, state, ckpt = module["in_place"](case, directory)
            assert ckpt.resume().next_step == record["expected"]["resume"]["start_epoch"]
            ckpt.save(50)
            print(case)
        import ckptreg
        stock = ckptreg.read(module["reference"].DATA / "mm" / "mmengine_epoch_2.pth")
        history = stock["message_hub"]["log_scalars"]["train/loss"]
        assert isinstance(history, ckptreg.Inert) and len(history["state"]["_log_history"]) == 8
    """
    assert python(code, __file__, tmp_path).stdout.split() == CASES


def test_the_best_score_of_a_legacy_best_file_counts(tmp_path):
    _, _, ckpt = in_place("ovsegmentor_best.torch2", tmp_path)
    ckpt.resume()
    before = (tmp_path / "best_miou.pth").read_bytes()
    ckpt.save(3, {"miou": 26.04})
    assert (tmp_path / "best_miou.pth").read_bytes() == before
    ckpt.save(4, {"miou": 26.05})
    assert ckptreg.read(tmp_path / "best_miou.pth")["epoch"] == 4


def test_a_legacy_files_best_so_far_counts_with_no_best_file(tmp_path):
    _, _, ckpt = in_place("xclip.torch2", tmp_path)
    ckpt.resume()
    ckpt.save(6, {"accuracy": 20})
    assert "best.pth" not in names(tmp_path)
    ckpt.save(7, {"accuracy": 30})
    assert ckptreg.read(tmp_path / "best.pth")["epoch"] == 7


def test_the_best_so_far_comes_along_from_another_directory(tmp_path):
    record, state, _ = in_place("swin.torch2", tmp_path)
    with ckptreg.Checkpointer(tmp_path / "new", state, plugins=["swin"]) as ckpt:
        assert ckpt.resume(tmp_path / record["original_name"]).metrics == {"max_accuracy": 26.04}
        assert ckptreg.read(ckpt.save(6, {"accuracy": 1}).path)["max_accuracy"] == 26.04


@pytest.mark.parametrize("adopt", [False, True])
def test_legacy_files_are_pruned_only_if_adopted(adopt, tmp_path):
    _, _, ckpt = in_place("softgroup.torch2", tmp_path, adopt=adopt)
    ckpt.save(ckpt.resume().next_step)
    assert ("epoch_5.pth" in names(tmp_path)) is not adopt


@pytest.mark.parametrize("case", ["softgroup.torch2", "swin_apex.torch1", "xclip.torch2"])
def test_a_scaler_that_the_project_never_saved_is_reported_not_refused(case, tmp_path):
    record, state, _ = in_place(case, tmp_path)
    state["scaler"] = reference.Attributes(scale=1.0)
    ckpt = ckptreg.Checkpointer(tmp_path, state, plugins=[reference.plugin_name(record)])
    assert "scaler" in ckpt.resume().report.skipped
