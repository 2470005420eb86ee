"""What a save writes, what it keeps, and what it refuses."""

import argparse
import collections
import dataclasses
import errno
import math
import os
import pathlib
import shutil
import threading

import filelock
import numpy as np
import pytest
import torch

import ckptreg
from support.clocks import skipped_sleeps
from support.reference import Attributes
from support.runs import assert_same, fill, filled_with, names, snapshot, steps, train, training

BEST = {"type": "keep_best", "metric": "mAP", "mode": "max"}


def last(n):
    return {"type": "keep_last", "n": n}


def run(directory, saves, plugins=(), *, resume=False, **options):
    """Open the directory, save each step or (step, score), and close it."""
    state = training()
    with ckptreg.Checkpointer(directory, state, plugins=plugins, **options) as ckpt:
        if resume:
            ckpt.resume()
        for save in saves:
            step, score = save if isinstance(save, tuple) else (save, None)
            fill(state, step)
            ckpt.save(step, None if score is None else {"mAP": score})
    return ckpt


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("mmap", [False, True])
def test_a_checkpoint_is_an_ordinary_file(background, mmap, tmp_path):
    if mmap and torch.__version__ < "2.1":
        pytest.skip("this torch cannot map a file")
    state = train(training())
    with ckptreg.Checkpointer(tmp_path / "é [1]", state, background=background) as ckpt:
        path = ckpt.save(0, {"loss": torch.tensor(0.5)}, {"note": "hello"}).path
    payload = torch.load(path, weights_only=True, **({"mmap": True} if mmap else {}))
    header = payload.pop("ckptreg")
    assert_same(payload, {**snapshot(state), "note": "hello"})
    assert payload["model"]._metadata == state["model"].state_dict()._metadata
    assert (header["format"], header["step"], header["metrics"]) == (1, 0, {"loss": 0.5})
    assert names(path.parent) == ["latest.pth", "step_0.pth"]
    assert os.readlink(path.parent / "latest.pth") == "step_0.pth"


@dataclasses.dataclass
class Options:
    depth: int = 3


@pytest.mark.parametrize(
    ("given", "stored"),
    [
        (
            argparse.Namespace(out=pathlib.Path("a/b"), lr=np.float32(0.5)),
            {"out": "a/b", "lr": 0.5},
        ),
        (Options(), {"depth": 3}),
        (np.arange(6, dtype=">i4").reshape(2, 3).T, torch.arange(6).reshape(2, 3).T.int()),
        (np.array(["a", "bc"]), ["a", "bc"]),
        ({np.int64(1): (b"", b"\xff", None, 2**70)}, {1: (b"", b"\xff", None, 2**70)}),
        (collections.Counter([1, 1]), collections.Counter([1, 1])),
        (collections.defaultdict(list, a=[{1}]), {"a": [{1}]}),
        (torch.nn.Parameter(torch.ones(2)), torch.ones(2)),
        (torch.arange(12.0).reshape(3, 4)[:, ::2], torch.tensor([[0.0, 2], [4, 6], [8, 10]])),
        (torch.tensor([1j]).conj(), torch.tensor([-1j])),
        ([torch.float16, torch.Size([2]), torch.device("cuda:1")],) * 2,
    ],
)
def test_extras_are_stored_as_plain_data(given, stored, tmp_path):
    with ckptreg.Checkpointer(tmp_path, training()) as ckpt:
        path = ckpt.save(0, extra={"x": given}).path
    safely = torch.__version__ >= "2.6"  # Before, it refused Python's bytes, sets and Counters.
    for loaded in (torch.load(path, weights_only=safely)["x"], ckptreg.read(path)["x"]):
        assert type(loaded) is type(stored)
        assert_same(loaded, stored)


def test_configs_are_stored_unresolved(tmp_path):
    from omegaconf import OmegaConf
    from yacs.config import CfgNode

    plain = {"a": {"b": [1, 2]}, "c": "${a.b}", "d": "???"}
    ckptreg.write({"omega": OmegaConf.create(plain), "yacs": CfgNode(plain)}, tmp_path / "x.pth")
    assert torch.load(tmp_path / "x.pth", weights_only=True) == {"omega": plain, "yacs": plain}


def test_tied_weights_are_stored_once_and_a_view_without_its_base(tmp_path):
    large = torch.randn(100_000)
    ckptreg.write({"a": large, "b": large, "c": torch.randn(100_000)[:2]}, tmp_path / "x.pth")
    assert (tmp_path / "x.pth").stat().st_size < 405_000
    loaded = torch.load(tmp_path / "x.pth", weights_only=True)
    assert loaded["a"].data_ptr() == loaded["b"].data_ptr()


def loop():
    values = []
    values.append(values)
    return values


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"extra": {"cfg": {"hooks": [object()]}}}, r"cfg\['hooks'\]\[0\] cannot be stored"),
        ({"extra": {"fn": print}}, "fn cannot be stored"),
        ({"extra": {"x": loop()}}, "contains itself"),
        ({"extra": {"model": 1}}, "'model'"),
        ({"extra": {"net": 1}}, "'net'"),
        ({"extra": {"epoch": 1}}, "'epoch'"),
        ({"extra": {"ckptreg": 1}}, "'ckptreg'"),
        ({"metrics": {"name": "resnet"}}, "'name' must be one named number"),
        ({"metrics": {"ious": torch.ones(3)}}, "'ious'"),
        ({"metrics": 0.5}, "metrics must map"),
        ({"step": 1.5}, "whole number"),
        ({"step": -1}, "whole number"),
    ],
)
def test_what_cannot_be_saved_is_named_and_changes_nothing(arguments, message, tmp_path):
    with ckptreg.Checkpointer(tmp_path, training(), plugins=["softgroup"]) as ckpt:
        ckpt.save(1)
        with pytest.raises(ckptreg.ConfigError, match=message):
            ckpt.save(**{"step": 2, **arguments})
        assert names(tmp_path) == ["epoch_1.pth", "latest.pth"]
        assert ckpt.save(2).step == 2


@pytest.mark.parametrize(
    ("state", "message"),
    [
        (torch.nn.Linear(1, 1), "must map names"),
        ({"model": None}, "nothing but None"),
        ({"model": torch.nn.Linear(1, 1).state_dict()}, "not its state dict"),
        ({"ckptreg": Attributes()}, "is taken"),
    ],
)
def test_a_bad_state_fails_at_construction(state, message, tmp_path):
    with pytest.raises(ckptreg.ConfigError, match=message):
        ckptreg.Checkpointer(tmp_path / "run", state)
    assert not (tmp_path / "run").exists()


def test_links_fall_back_to_copies(tmp_path, monkeypatch):
    def refuse(*args, **kwargs):
        raise OSError(errno.EOPNOTSUPP, "Operation not supported")

    monkeypatch.setattr(os, "symlink", refuse)
    monkeypatch.setattr(os, "link", refuse)
    run(tmp_path, [(0, 0.9), (1, 0.1), (2, 0.2)], [BEST])
    assert names(tmp_path) == ["best.pth", "latest.pth", "step_0.pth", "step_2.pth"]
    for name, step in [("latest.pth", 2), ("best.pth", 0)]:
        assert torch.load(tmp_path / name, weights_only=True)["model"]["0.bias"][0] == step


@pytest.mark.parametrize("call", ["open", "fsync"])
def test_a_directory_that_cannot_be_synced_is_no_error(call, tmp_path, monkeypatch):
    real = getattr(os, call)

    def refuse_directories(target, *args, **kwargs):
        if os.path.isdir(target):
            raise PermissionError(errno.EACCES, "Access is denied")
        return real(target, *args, **kwargs)

    monkeypatch.setattr(os, call, refuse_directories)
    run(tmp_path, [0])
    assert ckptreg.Checkpointer(tmp_path, training()).resume().step == 0


def test_a_file_that_cannot_be_synced_raises(tmp_path, monkeypatch):
    def refuse(fd):
        raise PermissionError(errno.EACCES, "Access is denied")

    monkeypatch.setattr(os, "fsync", refuse)
    with pytest.raises(ckptreg.StorageError, match="Could not write") as caught:
        run(tmp_path, [0])
    assert caught.value.errno == errno.EACCES
    assert os.listdir(tmp_path) in ([], [".ckptreg.lock"])


def test_modification_times_decide_nothing(tmp_path):
    run(tmp_path, [0, 1], [last(2)])
    os.utime(tmp_path / "step_0.pth", (2**31, 2**31))
    os.utime(tmp_path / "step_1.pth", (1, 1))
    assert steps(run(tmp_path, [2], [last(2)])) == [1, 2]


def test_a_lower_step_sets_the_later_ones_aside(tmp_path):
    run(tmp_path, [5, 6, 7], [last(3)])
    with pytest.warns(ckptreg.CheckpointWarning, match="A rollback"):
        run(tmp_path, [1], [last(3)])
    state = training()
    assert ckptreg.Checkpointer(tmp_path, state).resume().step == filled_with(state) == 1
    aside = sorted(path.name for path in tmp_path.glob("set_aside/*/*"))
    assert aside == ["step_5.pth", "step_6.pth", "step_7.pth"]


def test_saving_the_newest_step_again_replaces_it_and_keeps_its_scores(tmp_path):
    state = training()
    with ckptreg.Checkpointer(tmp_path, state) as ckpt:
        ckpt.save(3, {"a": 1})
        fill(state, 8)
        assert ckpt.save(3, {"b": 2}).metrics == {"a": 1, "b": 2}
    assert names(tmp_path) == ["latest.pth", "step_3.pth"]
    assert ckptreg.read(tmp_path / "step_3.pth")["model"]["0.bias"][0] == 8


@pytest.mark.parametrize("elsewhere", [False, True])
def test_the_source_of_a_resume_is_never_deleted(elsewhere, tmp_path):
    run(tmp_path / "a", [0], [last(1)])
    directory = tmp_path / ("b" if elsewhere else "a")
    with ckptreg.Checkpointer(directory, training(), plugins=[last(1)]) as ckpt:
        ckpt.save(ckpt.resume(tmp_path / "a" / "step_0.pth").next_step)
    assert steps(run(directory, [2], [last(1)], resume=True)) == ([2] if elsewhere else [0, 2])
    assert (tmp_path / "a" / "step_0.pth").exists()


def test_only_this_runs_files_are_deleted_until_others_are_adopted(tmp_path):
    run(tmp_path / "other", [1])
    run(tmp_path / "run", [0])
    shutil.copy(tmp_path / "other" / "step_1.pth", tmp_path / "run")
    torch.save(snapshot(training()), tmp_path / "run" / "step_2.pth")
    (tmp_path / "run" / "step_02.pth").write_text("not of the layout")
    with ckptreg.Checkpointer(tmp_path / "run", training(), plugins=[last(1)]) as ckpt:
        ckpt.save(3)
        assert [v.reasons for v in ckpt.explain()][:2] == [("not written by this run",)] * 2
        ckpt.adopt([2])
    assert steps(run(tmp_path / "run", [4], [last(1)], resume=True)) == [1, 4]
    assert "step_02.pth" in names(tmp_path / "run")


def test_a_file_swapped_in_under_one_of_our_names_is_not_deleted(tmp_path):
    run(tmp_path / "a", [0, 1])
    run(tmp_path / "b", [0])
    shutil.copy(tmp_path / "b" / "step_0.pth", tmp_path / "a")
    run(tmp_path / "a", [2, 3], [last(1)], resume=True)
    assert names(tmp_path / "a") == ["latest.pth", "step_0.pth", "step_3.pth"]


def test_pins_outlive_a_restart_until_unpinned(tmp_path):
    with ckptreg.Checkpointer(tmp_path, training(), plugins=[last(1)]) as ckpt:
        ckpt.pin(ckpt.save(0).step)
        with pytest.raises(ckptreg.ConfigError, match="no checkpoint of step 9"):
            ckpt.pin(9)
    assert steps(run(tmp_path, [1, 2], [last(1)], resume=True)) == [0, 2]
    with ckptreg.Checkpointer(tmp_path, training(), plugins=[last(1)]) as ckpt:
        ckpt.unpin(0)
        ckpt.save(ckpt.resume().next_step)
        assert steps(ckpt) == [3]


@pytest.mark.filterwarnings("ignore:A rollback")
def test_a_rerun_that_diverges_leaves_no_best_name_on_a_nan(tmp_path):
    run(tmp_path, [(0, 0.9), (1, 0.1)], [BEST, last(1)])
    with ckptreg.Checkpointer(tmp_path, training(), plugins=[BEST, last(1)]) as ckpt:
        for step in range(3):
            ckpt.save(step, {BEST["metric"]: math.nan})
    assert names(tmp_path) == ["latest.pth", "set_aside", "step_2.pth"]


def test_nan_never_ranks(tmp_path):
    run(tmp_path, [(0, math.nan)], [BEST])
    assert "best.pth" not in names(tmp_path)
    ckpt = run(tmp_path, [(1, 0.2), (2, 0.1), (3, 0.2)], [BEST], resume=True)
    assert os.readlink(tmp_path / "best.pth") == "step_1.pth"
    assert [(v.checkpoint.step, v.reasons) for v in ckpt.explain()] == [
        (1, ("keep_best", "best")),
        (3, ("newest",)),
    ]


def test_empty_scores_only_warn(tmp_path):
    with ckptreg.Checkpointer(tmp_path, training(), plugins=[BEST]) as ckpt:
        with pytest.warns(ckptreg.CheckpointWarning, match="not ranked"):
            ckpt.save(0, {})
        ckpt.save(1, {"mAP": 0.1})
    assert os.readlink(tmp_path / "best.pth") == "step_1.pth"


def test_a_mistyped_metric_raises_once_the_file_is_safe(tmp_path):
    with ckptreg.Checkpointer(tmp_path, training(), plugins=[BEST]) as ckpt:
        with pytest.raises(ckptreg.ConfigError, match="Did you mean 'map'"):
            ckpt.save(0, {"map": 0.5})
        assert steps(ckpt) == [0]


def test_a_late_score_survives_a_restart(tmp_path):
    for step, score in [(0, 0.9), (1, 0.4), (2, 0.5)]:
        with ckptreg.Checkpointer(tmp_path, training(), plugins=[BEST]) as ckpt:
            assert ckpt.resume().next_step == step
            ckpt.save(step)
            ckpt.record_metrics(step, {"mAP": score})
    assert os.readlink(tmp_path / "best.pth") == "step_0.pth"
    with ckptreg.Checkpointer(tmp_path, training(), plugins=[BEST]) as ckpt:
        assert ckpt.resume("best").metrics == {"mAP": 0.9}
        with pytest.raises(ckptreg.ConfigError, match="no checkpoint of step 1"):
            ckpt.record_metrics(1, {"mAP": 1})


def test_only_if_best_writes_only_a_best(tmp_path):
    with ckptreg.Checkpointer(tmp_path, training(), plugins=[BEST]) as ckpt:
        saved = [ckpt.save(s, {"mAP": m}, only_if_best=True) for s, m in enumerate([2, 1, 3, 3])]
        assert [c and c.step for c in saved] == [0, None, 2, None]
        assert ckpt.history.best_score("mAP", "min") == 1
    assert names(tmp_path) == ["best.pth", "latest.pth", "step_2.pth"]


def test_a_layout_can_name_a_best_for_each_metric_and_point_to_the_latest(tmp_path):
    layout = ckptreg.Layout(
        "e{step:03d}.pth",
        latest="last",
        latest_kind="pointer",
        best="best_{metric}_{step}.pth",
        best_kind="file",
        best_omits=("optimizer",),
        step_key=("meta", "epoch"),
    )
    plugins = [BEST, {"type": "keep_best", "metric": "val/loss", "mode": "min"}]
    with ckptreg.Checkpointer(tmp_path, training(), plugins=plugins, layout=layout) as ckpt:
        for step, (score, loss) in enumerate([(1, 1), (2, 2), (0, 3)]):
            ckpt.save(step, {"mAP": score, "val/loss": loss})
    assert [n for n in names(tmp_path) if "best" in n] == ["best_mAP_1.pth", "best_val_loss_0.pth"]
    assert (tmp_path / "last").read_text() == str(tmp_path / "e002.pth")
    best = ckptreg.read(tmp_path / "best_mAP_1.pth")
    assert (set(best), best["meta"]) == ({"model", "meta", "ckptreg"}, {"epoch": 1})


@pytest.mark.parametrize(
    "options",
    [{"numbered": "x.pth"}, {"numbered": "a/{step}"}, {"numbered": "{epoch}"}, {"best_kind": "x"}],
)
def test_a_bad_layout_is_refused(options):
    with pytest.raises(ckptreg.ConfigError, match=next(iter(options))):
        ckptreg.Layout(**options)


def test_a_new_checkpointer_takes_over_from_an_unclosed_one(tmp_path):
    old = ckptreg.Checkpointer(tmp_path, training())
    old.save(0)
    assert steps(run(tmp_path, [1])) == [0, 1]
    with pytest.raises(ckptreg.DirectoryBusyError, match="taken over"):
        old.save(2)


def test_a_closed_checkpointer_refuses_to_save(tmp_path):
    with pytest.raises(ckptreg.ConfigError, match="closed"):
        run(tmp_path, [0]).save(1)


def test_a_save_can_wait_for_another_writer(tmp_path):
    other = filelock.FileLock(tmp_path / ".ckptreg.lock", thread_local=False)
    other.acquire()
    with skipped_sleeps(), pytest.raises(ckptreg.DirectoryBusyError):
        run(tmp_path, [0])
    threading.Timer(0.2, other.release).start()
    assert steps(run(tmp_path, [0], lock_timeout=60)) == [0]
