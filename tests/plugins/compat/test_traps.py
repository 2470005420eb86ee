"""Where the projects' functions lost or misread state, the drop-ins do not."""

import functools
import http.server
import inspect
import os
import threading
from types import SimpleNamespace

import pytest
import torch

import ckptreg
from support import reference
from support.runs import (
    assert_same,
    fill,
    filled_with,
    names,
    network,
    python,
    snapshot,
    train,
    training,
)
from support.scripts import (
    SCRIPTS,
    XCLIP,
    OVSegmentor,
    Swin,
    SwinApex,
    contents,
    install_apex,
    ovsegmentor,
    run,
    softgroup,
    swin,
    warned,
    xclip,
)

every_script = pytest.mark.parametrize("kind", SCRIPTS.values(), ids=SCRIPTS)
searching = pytest.mark.parametrize("kind", [Swin, OVSegmentor, XCLIP])


@pytest.mark.parametrize(
    ("function", "arguments"),
    {
        ovsegmentor.load_checkpoint_stage1: "config model",
        ovsegmentor.load_checkpoint: "config model optimizer lr_scheduler",
        ovsegmentor.save_checkpoint: "config epoch model metrics optimizer lr_scheduler suffix",
        ovsegmentor.get_grad_norm: "parameters norm_type",
        ovsegmentor.auto_resume_helper: "output_dir",
        softgroup.cosine_lr_after_step: "optimizer base_lr epoch step_epoch total_epochs clip",
        softgroup.checkpoint_save: "epoch model optimizer work_dir save_freq",
        softgroup.load_checkpoint: "checkpoint logger model optimizer strict",
        softgroup.is_multiple: "num multiple",
        xclip.reduce_tensor: "tensor n",
        xclip.epoch_saving: "config epoch model max_accuracy optimizer lr_scheduler logger "
        "working_dir is_best",
        xclip.load_checkpoint: "config model optimizer lr_scheduler logger",
        xclip.generate_text: "data",
        swin.load_checkpoint: "config model optimizer lr_scheduler loss_scaler logger",
        swin.load_pretrained: "config model logger",
        swin.save_checkpoint: "config epoch model max_accuracy optimizer lr_scheduler loss_scaler "
        "logger",
    }.items(),
)
def test_arguments_can_be_given_by_the_projects_names(function, arguments):
    parameters = inspect.signature(function).parameters.values()
    assert [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD] == arguments.split()


@every_script
def test_a_restart_in_one_process_is_the_unbroken_run(kind, tmp_path):
    first = run(kind(tmp_path), 1, 2)
    draw, second = torch.rand(3), kind(tmp_path)
    before = contents(tmp_path)
    second.load(second.find())
    assert_same(torch.rand(3), draw)
    assert_same(snapshot(train(second.state)), snapshot(train(first.state)))
    assert contents(tmp_path) == before


@every_script
def test_a_failed_save_costs_nothing(kind, tmp_path, monkeypatch):
    script = run(kind(tmp_path), 1)

    def full(descriptor):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        patch.setattr(os, "fdatasync", full, raising=False)
        with pytest.raises(ckptreg.StorageError, match="No space"):
            script.end_epoch(script.start + 1)
    again = kind(tmp_path)
    again.load(again.find())
    assert again.start == script.start + 1


@every_script
def test_a_mistyped_path_raises(kind, tmp_path):
    with pytest.raises(FileNotFoundError, match="nope.pth"):
        kind(tmp_path).load(tmp_path / "nope.pth")


@every_script
def test_a_file_of_another_model_raises(kind, tmp_path):
    torch.save({"model": {"other.weight": torch.ones(1)}, "epoch": 3}, tmp_path / "other.pth")
    with pytest.raises(ckptreg.MismatchError, match="none of the 1 tensors"):
        kind(tmp_path).load(tmp_path / "other.pth")


@every_script
@pytest.mark.parametrize("changed", ["shape", "optimizer"])
def test_a_resume_that_does_not_fit_changes_nothing(kind, changed, tmp_path):
    path = run(kind(tmp_path), 1).find()
    state = training(network(classes=5 if changed == "shape" else 2))
    if changed == "optimizer":
        state["optimizer"] = torch.optim.SGD([*state["model"].parameters(), torch.ones(1)], lr=1)
    script = kind(tmp_path, state)
    before = snapshot(state)
    with pytest.raises(ckptreg.MismatchError):
        script.load(path)
    assert_same({name: snapshot(state)[name] for name in before}, before)
    assert script.start == kind.first_epoch


@every_script
@pytest.mark.parametrize("evaluating", [False, True])
def test_missing_and_unexpected_keys_are_logged_not_refused(kind, evaluating, tmp_path, caplog):
    first, second = kind(tmp_path), kind(tmp_path)
    first.model.register_buffer("retired", torch.zeros(1))
    second.model.register_buffer("added", torch.zeros(1))
    second.load(run(first, 1, 2).find(), evaluating)
    assert filled_with(second.state) == kind.first_epoch + 1
    assert "retired" in warned(caplog)
    assert "added" in warned(caplog)


@searching
@pytest.mark.parametrize("wrap", [lambda w: w, lambda w: {"model": w, "epoch": 299}])
def test_released_weights_load_through_the_resume_path(kind, wrap, tmp_path, caplog):
    released, script = training(), kind(tmp_path / "new")
    fill(released, 7)
    torch.save(wrap(released["model"].state_dict()), tmp_path / "ckpt_epoch_299.pth")
    script.load(tmp_path / "ckpt_epoch_299.pth")
    assert (filled_with(script.state), script.start) == (7, 0)
    assert not (script.best["max_miou"] if kind is OVSegmentor else script.best)
    assert "only its weights" in warned(caplog)


@searching
def test_the_best_score_comes_along_from_another_directory(kind, tmp_path):
    old = run(kind(tmp_path / "old"), 5, 9, 2)
    script = kind(tmp_path / "new")
    script.load(old.find())
    run(script, 3)
    assert not [name for name in names(tmp_path / "new") if "best" in name]
    again = kind(tmp_path / "new")
    again.load(again.find())
    assert (again.start, again.best) == (4, old.best)


@searching
def test_the_policy_takes_over_a_drop_ins_run_with_its_best_score(kind, tmp_path):
    run(kind(tmp_path), 5, 9, 2)
    plugins = [kind.__name__.lower()]
    with ckptreg.Checkpointer(tmp_path, training(), plugins=plugins) as ckpt:
        resumed = ckpt.resume()
    assert (resumed.next_step, max(resumed.metrics.values())) == (3, 9)


@searching
def test_the_search_goes_by_epoch_and_prints_what_it_saw(kind, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert kind("a run").find() is None
    assert names(tmp_path) == []
    script = run(kind("a run"), 9, *[1] * 10)
    (tmp_path / "a run" / "depth").mkdir()
    (tmp_path / "a run" / "checkpoint.pth").unlink(missing_ok=True)
    os.utime(tmp_path / "a run" / "ckpt_epoch_10.pth", (0, 0))
    assert script.find() == os.path.join("a run", "ckpt_epoch_10.pth")
    assert "'ckpt_epoch_10.pth'" in capsys.readouterr().out


@searching
def test_the_search_falls_back_past_a_broken_file(kind, tmp_path):
    script = run(kind(tmp_path), *[1] * 12)
    os.truncate(script.find(), 100)
    with pytest.warns(ckptreg.CheckpointWarning, match="ckpt_epoch_10.pth"):
        assert script.find() == str(tmp_path / "ckpt_epoch_10.pth")


def test_a_url_resumes(tmp_path, monkeypatch):
    run(Swin(tmp_path / "served"), 4, 1)
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path / "served")
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            script = Swin(tmp_path / "new")
            assert script.load(f"http://127.0.0.1:{server.server_port}/ckpt_epoch_1.pth") == 4
        finally:
            server.shutdown()
    assert (script.start, filled_with(script.state)) == (2, 1)


@pytest.mark.parametrize("kind", [SwinApex, OVSegmentor, XCLIP])
@pytest.mark.parametrize(("then", "now"), [("O1", "O1"), ("O1", "O0"), ("O0", "O1")])
def test_apex_state_is_restored_where_both_runs_use_it(kind, then, now, tmp_path, monkeypatch):
    install_apex(monkeypatch, loss_scaler0={"loss_scale": 8.0})
    path = run(kind(tmp_path, amp=then), 1).find()
    assert ("amp" in ckptreg.read(path)) is (then == "O1")
    amp = install_apex(monkeypatch, loss_scaler0={"loss_scale": 1.0})
    kind(tmp_path, amp=now).load(path)
    assert amp.state_dict()["loss_scaler0"]["loss_scale"] == (8 if then == now else 1)


def test_a_level_of_o1_without_apex_is_no_error(tmp_path):
    script = OVSegmentor(tmp_path, amp="O1")
    script.load(run(OVSegmentor(tmp_path, amp="O1"), 1).find())
    assert script.start == 1


def test_a_disabled_scalers_state_is_not_loaded(tmp_path, caplog):
    path = run(Swin(tmp_path, {**training(), "scaler": reference.Attributes()}), 1).find()
    refusing = SimpleNamespace(state_dict=lambda: {"scale": 2.0}, load_state_dict=pytest.fail)
    Swin(tmp_path, {**training(), "scaler": refusing}).load(path)
    assert "no scaler state" in warned(caplog)


@pytest.mark.parametrize("stored", [torch.tensor(2.5), 2.5])
def test_a_best_score_may_have_been_a_tensor(stored, tmp_path):
    script = Swin(tmp_path)
    script.best = stored
    script.end_epoch(0)
    assert repr(script.load(script.find())) == "2.5"


@pytest.mark.slow
def test_neither_config_library_is_needed(tmp_path):
    code = """
        import sys
        sys.modules.update(dict.fromkeys(["yacs", "omegaconf", "apex", "clip"]))
        from types import SimpleNamespace as Space
        import ckptreg_softgroup.compat, ckptreg_swin.compat, ckptreg_xclip.compat
        from ckptreg_ovsegmentor.compat import *
        from support.runs import network
        config = Space(
            output=sys.argv[1],
            checkpoint=Space(resume=sys.argv[1] + "/checkpoint.pth"),
            evaluate=Space(eval_only=False),
            train=Space(amp_opt_level="O1"),
        )
        from support.reference import Attributes
        save_checkpoint(config, 4, network(), {"max_miou": 2.0}, Attributes(), None)
        scores = load_checkpoint(config, network(), Attributes(), None)
        print(dict(scores), config.train.start_epoch)
    """
    assert python(code, tmp_path).stdout == "{'max_miou': 2.0} 5\n"
