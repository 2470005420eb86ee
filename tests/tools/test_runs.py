"""ls, prune, pin and unpin."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import pytest
import torch

import ckptreg
from support.runs import TESTS, names, training
from support.shell import BEST, LEGACY, damage

LAST = {"type": "keep_last", "n": 2}


def kept_by(cli, *arguments):
    return {c["step"]: c["kept_by"] for c in cli("ls", *arguments, "--json").json["checkpoints"]}


def foreign(source, files):
    """A directory as another project leaves it: `files` gives each name's epoch."""
    os.mkdir("run")
    data = ckptreg.read(source)
    for name, epoch in files.items():
        (data.get("meta") or data)["epoch"] = epoch
        torch.save(data, f"run/{name}")


def test_ls_explains_a_run_untold_and_changes_nothing(cli, make_run, disk):
    make_run([0.1, 0.9, 0.3, 0.4, 0.5], LAST, BEST)
    Path("run/.ckptreg-tmp-in-flight").write_bytes(b"a live run's next file")
    before = disk()
    assert kept_by(cli, "run") == {
        2: ["keep_best", "best"],
        4: ["keep_last"],
        5: ["keep_last", "newest"],
    }
    assert "▁█▃▄▅  best 0.9 at step 2" in cli("ls", "run").out
    assert kept_by(cli, "run", "-p", "keep_last:n=1")[4] == []
    cli("prune", "run", "-p", "keep_last:n=1")
    assert disk() == before


def test_ls_needs_none_of_the_runs_plugins(cli, make_run):
    class Odd:
        layout = ckptreg.Layout("odd-{step:03d}.bin", latest=None)

        @ckptreg.hookimpl
        def should_keep(self, checkpoint):
            return checkpoint.step % 2 == 1

    make_run([None] * 4, Odd())
    assert kept_by(cli, "run") == {1: ["Odd"], 3: ["Odd"], 4: ["newest"]}


def test_ls_without_the_index(cli, make_run):
    make_run([0.1, 0.9, 0.3], BEST)
    os.remove("run/.ckptreg.json")
    found = cli("ls", "run", "--json").json["checkpoints"]
    assert [(c["step"], c["links"], c["scores"]) for c in found] == [
        (2, ["best.pth"], {"accuracy": 0.9}),
        (3, ["latest.pth"], {"accuracy": 0.3}),
    ]


@pytest.mark.parametrize(
    ("source", "origin", "numbered", "named"),
    [
        ("legacy/swin.torch1", "Swin Transformer", "ckpt_epoch_{}.pth", {}),
        ("legacy/xclip.torch1", "X-CLIP", "ckpt_epoch_{}.pth", {"best.pth": 2}),
        ("legacy/vificlip.torch1", "ViFi-CLIP", "ckpt_epoch_{}.pth", {"best.pth": 2}),
        ("legacy/softgroup.torch1", "SoftGroup", "epoch_{}.pth", {}),
        (
            "legacy/ovsegmentor.torch1",
            "OVSegmentor",
            "ckpt_epoch_{}.pth",
            {"checkpoint.pth": 10, "best_miou.pth": 2},
        ),
        ("mm/mmengine_epoch_2", "mmengine", "epoch_{}.pth", {"best_acc_epoch_2.pth": 2}),
        ("mm/mmengine_epoch_2", "mmengine", "iter_{}.pth", {"best_mIoU_iter_2.pth": 2}),
        ("mm/mmcv1_epoch_2", "mmcv 1.x", "epoch_{}.pth", {}),
        ("swin_mm/official", None, "net_step{:04d}.pt", {}),
    ],
)
def test_other_projects_directories_are_recognised_and_pruned_only_if_adopted(
    cli, disk, source, origin, numbered, named
):
    files = {numbered.format(step): step for step in (1, 2, 9, 10)} | named
    foreign(TESTS / "data" / f"{source}.pth", files | {"fold_1.pth": 1})
    found = cli("ls", "run", "--json").json
    assert (found["origin"], found["others"]) == (origin, ["fold_1.pth"])
    assert {name: c["step"] for c in found["checkpoints"] for name in c["files"]} == files
    assert "10" in cli("ls", "run").out

    before = names("run")
    assert "With --adopt, 2 files" in cli("prune", "run", "-p", "keep_last:n=2", "--yes").out
    cli("prune", "run", "-p", "keep_last:n=2", "--adopt")
    assert names("run") == before
    cli("prune", "run", "-p", "keep_last:n=2", "--adopt", "--yes")
    assert set(before) - set(names("run")) == {numbered.format(1), numbered.format(2)}
    assert "./run/.ckptreg.json" not in disk()


def test_a_number_in_a_name_is_not_always_a_step(cli):
    foreign(LEGACY / "swin.torch1.pth", {"resnet18.pth": 1, "resnet50.pth": 2, "seed_3.pth": 3})
    cli("prune", "run", "-p", "keep_last:n=1", "--adopt", "--yes")
    assert len(names("run")) == 3


def test_unknown_scripts_best_and_latest_are_no_damage_and_a_best_link_protects(cli):
    os.mkdir("run")
    for name in ("epoch_1.pth", "epoch_2.pth", "epoch_3.pth", "latest.pth"):
        torch.save({"w": torch.ones(1)}, f"run/{name}")
    os.symlink("epoch_1.pth", "run/best.pth")
    assert cli("ls", "run", "--json").json["others"] == ["latest.pth"]
    cli("prune", "run", "-p", "keep_last:n=1", "--adopt", "--yes")
    assert names("run") == ["best.pth", "epoch_1.pth", "epoch_3.pth", "latest.pth"]


def test_ls_reports_damage(cli, make_run):
    make_run([None, None])
    os.truncate("run/step_1.pth", 100)
    assert list(cli("ls", "run", "--json", code=1).json["damaged"]) == ["step_1.pth"]


def test_prune_does_what_it_showed_and_spares_the_best_and_the_pinned(cli, make_run):
    make_run([0.1, 0.9, 0.3, 0.4, 0.5], BEST | {"k": 5})
    shutil.copy("run/step_1.pth", "run/step_1_good.pth")
    cli("pin", "run", 3)
    size = os.path.getsize("run/step_1.pth") + os.path.getsize("run/step_4.pth")
    shown = cli("prune", "run", "-p", "keep_last:n=1", "--json").json
    done = cli("prune", "run", "-p", "keep_last:n=1", "--json", "--yes").json
    assert done == shown | {"done": True}
    assert done["freed"] == size
    assert names("run") == [
        *("best.pth", "latest.pth"),
        *("step_1_good.pth", "step_2.pth", "step_3.pth", "step_5.pth"),
    ]


def test_the_shell_leaves_the_runs_policy_and_reasons_alone(cli, make_run):
    make_run([0.1, 0.9, 0.3], "xclip", {"type": "keep_last", "n": 3})

    def policy():
        return json.loads(Path("run/.ckptreg.json").read_text())["index"]["policy"]

    before = policy()
    cli("pin", "run", 2)
    cli("prune", "run", "-p", "keep_every:n=3", "--yes")
    assert policy() == before
    assert kept_by(cli, "run") == {2: ["keep_last", "pinned"], 3: ["keep_last", "newest"]}


def test_a_pin_holds_in_the_next_run_until_it_is_taken_out(cli, make_run):
    state = make_run([None, None], LAST)

    def save(step):
        with ckptreg.Checkpointer("run", state, plugins=[LAST]) as checkpointer:
            checkpointer.resume()
            checkpointer.save(step)
            return [checkpoint.step for checkpoint in checkpointer.history]

    cli("pin", "run", 1)
    assert save(3) == [1, 2, 3]
    cli("unpin", "run", 1)
    assert kept_by(cli, "run")[1] == []
    assert save(4) == [3, 4]
    assert "no checkpoint of step 1" in cli("pin", "run", 1, code=2).err


def test_a_pin_in_a_foreign_directory_does_not_hide_its_best_score_from_the_run(cli):
    foreign(LEGACY / "swin.torch1.pth", {"ckpt_epoch_1.pth": 1, "ckpt_epoch_2.pth": 2})
    cli("pin", "run", 1)
    plugins = [{"type": "swin", "metric": "top1"}]
    with ckptreg.Checkpointer("run", training(), plugins=plugins) as checkpointer:
        assert checkpointer.history.best_score("top1") == 26.04
        assert "pinned" in checkpointer.explain()[0].reasons


@pytest.mark.parametrize("step", [2, 3])
def test_nothing_is_deleted_in_favour_of_a_damaged_best_or_newest(cli, make_run, step):
    make_run([0.1, 0.9, 0.3], BEST | {"k": 3})
    damage(f"run/step_{step}.pth", step)
    assert "Nothing was deleted" in cli("prune", "run", "-p", "keep_last:n=1", "--yes", code=1).err
    assert "step_1.pth" in names("run")


def test_nothing_is_deleted_in_favour_of_a_newest_that_cannot_be_opened(cli, make_run):
    make_run([None] * 3)
    os.truncate("run/step_3.pth", 100)
    cli("prune", "run", "-p", "keep_last:n=1", "--yes")
    assert {"step_2.pth", "step_3.pth"} <= set(names("run"))


def test_a_mistyped_metric_deletes_nothing(cli, make_run):
    make_run([0.1, 0.2])
    error = cli("prune", "run", "-p", "keep_best:metric=acuracy,mode=max", "--yes", code=2).err
    assert "Did you mean 'accuracy'?" in error


def test_clearing_what_was_set_aside(cli, make_run):
    make_run([None] * 3)
    with pytest.warns(ckptreg.CheckpointWarning, match="A rollback"):
        make_run([None])
    (folder,) = Path("run/set_aside").iterdir()
    torch.save({}, folder / "step_9.pth")
    (folder / "notes.txt").write_text("mine")
    assert cli("ls", "run", "--json").json["set_aside"] > 0
    cli("prune", "run", "-p", "keep_last:n=1", "--yes")
    assert len(names(folder)) == 5
    cli("prune", "run", "--set-aside", "--yes")
    assert names(folder) == ["notes.txt", "step_9.pth"]
    (folder / "notes.txt").unlink()
    cli("prune", "run", "--set-aside", "--yes", "--adopt")
    assert names("run") == ["latest.pth", "step_1.pth"]


def test_a_live_run_can_be_looked_at_but_not_changed():
    def shell(*arguments):
        command = [sys.executable, "-m", "ckptreg", *arguments]
        return subprocess.run(command, capture_output=True, text=True, check=False)

    with ckptreg.Checkpointer("run", training()) as checkpointer:
        checkpointer.save(1)
        checkpointer.save(2)
        assert "step_2.pth" in shell("ls", "run").stdout
        refused = shell("prune", "run", "-p", "keep_last:n=1", "--yes")
        assert (refused.returncode, "A run is writing" in refused.stderr) == (1, True)
        checkpointer.save(3)
    assert len(names("run")) == 4


@pytest.mark.parametrize("command", [["ls"], ["pin", 1], ["prune", "-p", "keep_last:n=1", "--yes"]])
def test_a_mistyped_directory_is_not_made(cli, disk, command):
    assert "Check the path" in cli(command[0], "absent", *command[1:], code=1).err
    assert disk() == {}


def test_prune_leaves_no_link_or_pointer_dangling(cli):
    foreign(TESTS / "data/mm/mmengine_epoch_2.pth", {f"epoch_{n}.pth": n for n in (1, 2, 3, 4)})
    os.symlink("epoch_1.pth", "run/best_mAP.pth")
    Path("run/last_checkpoint").write_text("/moved/from/epoch_2.pth")
    cli("prune", "run", "-p", "keep_last:n=1", "--adopt", "--yes")
    assert kept_by(cli, "run").keys() == {1, 2, 4}


def test_mmengines_layout_outranks_a_plugins(cli):
    foreign(TESTS / "data/mm/mmengine_epoch_2.pth", {f"iter_{n}.pth": n for n in (2, 3, 5)})
    found = cli("prune", "run", "-p", "softgroup", "--adopt", "--json").json
    assert [file["name"] for file in found["deleted"]] == ["iter_3.pth"]


def test_score_and_pin_work_while_the_run_trains(cli):
    plugins = [{"type": "keep_best", "metric": "accuracy", "mode": "max"}]
    with ckptreg.Checkpointer("run", training(), plugins=plugins) as checkpointer:
        for step in range(4):
            checkpointer.save(step)
        cli("pin", "run", 0)
        for step, accuracy in enumerate([0.1, 0.9, 0.5]):
            cli("score", "run", step, f"accuracy={accuracy}", "loss=1e-3")
        assert "0.9" in cli("ls", "run").out
    assert [checkpoint.step for checkpoint in checkpointer.history] == [0, 1, 3]
    assert os.readlink("run/best.pth") == "step_1.pth"


@pytest.mark.parametrize("scores", [["0.5"], ["accuracy=high"], ["a=1", "a=2"], []])
def test_score_refuses_what_is_no_score(cli, make_run, scores):
    make_run([None])
    cli("score", "run", 1, *scores, code=2)


def test_ls_follows_a_live_run(cli, monkeypatch):
    with ckptreg.Checkpointer("run", training()) as checkpointer:
        events = iter([lambda: checkpointer.save(0), lambda: None, lambda: checkpointer.save(1)])
        interrupt = partial(signal.default_int_handler, signal.SIGINT, None)
        monkeypatch.setattr(time, "sleep", lambda seconds: next(events, interrupt)())
        outcome = cli("ls", "run", "--follow", code=130)
    assert "Waiting for it" in outcome.err
    assert re.findall(r"(\d) checkpoints?,", outcome.out) == ["1", "2"]
