"""inspect, verify and diff."""

import json
import math
import os
import shlex
from pathlib import Path

import pytest
import torch
from torch import nn

import ckptreg
from ckptreg import tools
from ckptreg.tools._verify import verify_with_progress
from support.runs import TESTS, network, python, training
from support.shell import BEST, LEGACY, damage


@pytest.mark.parametrize(
    ("file", "origin", "step", "weights", "scores"),
    [
        ("legacy/swin.torch1", "Swin Transformer", 5, "model", {"max_accuracy": 26.04}),
        ("legacy/xclip.torch2", "X-CLIP", 5, "model", {"max_accuracy": 26.04}),
        ("legacy/vificlip.torch1", "ViFi-CLIP", 5, "model", {"max_accuracy": 26.04}),
        ("legacy/softgroup.torch1", "SoftGroup", 5, "net", {}),
        (
            "legacy/ovsegmentor.torch1",
            "OVSegmentor",
            5,
            "model",
            {"max_accuracy": 14.93, "max_miou": 26.04},
        ),
        ("mm/mmengine_epoch_2", "mmengine", 2, "state_dict", {"best_score": 0.625}),
        ("mm/mmcv1_epoch_2", "mmcv 1.x", 2, "state_dict", {}),
    ],
)
def test_inspect_knows_other_projects_files(cli, file, origin, step, weights, scores):
    path = TESTS / "data" / f"{file}.pth"
    found = cli("inspect", path, "--json").json
    assert [found[k] for k in ("origin", "step", "weights", "scores", "size")] == [
        *(origin, step, weights, scores),
        path.stat().st_size,
    ]
    real = ckptreg.read(path)[weights]
    assert {t["key"]: t["shape"] for t in found["tensors"]} == {
        key: list(tensor.shape) for key, tensor in real.items()
    }
    assert f"probably {origin}" in cli("inspect", path).out


def test_inspect_shows_scores_that_came_after_the_save():
    with ckptreg.Checkpointer("run", training(), plugins=[BEST]) as checkpointer:
        checkpointer.save(3)
        checkpointer.record_metrics(3, {"accuracy": 0.5})
    found = tools.inspect("run/best.pth")
    assert (found.origin, found.step, found.scores) == ("ckptreg", 3, {"accuracy": 0.5})


def test_only_layers_that_are_alike_share_a_row(cli):
    layers = nn.Sequential(*(nn.Linear(2, 2) for _ in range(11)), nn.Linear(2, 5))
    torch.save({f"blocks.{k}": v for k, v in sorted(layers.state_dict().items())}, "a.pth")
    rows = [" ".join(line.split()) for line in cli("inspect", "a.pth").out.splitlines()]
    assert rows[-7:] == [
        "blocks 81 324 B",
        "├─ {0..10} x11 66 264 B",
        "│ ├─ bias float32 [2] 2 8 B",
        "│ └─ weight float32 [2, 2] 4 16 B",
        "└─ 11 15 60 B",
        "├─ bias float32 [5] 5 20 B",
        "└─ weight float32 [5, 2] 10 40 B",
    ]
    assert "24 tensors" in cli("inspect", "a.pth", "--depth", 1).out


@pytest.mark.parametrize("data", [{}, [1, 2], 3, torch.ones(2), {"a": {"b": None}}, {1: 2}])
def test_inspect_takes_a_file_with_no_weights(cli, data):
    torch.save(data, "a.pth")
    assert cli("inspect", "a.pth", "--json").json["tensors"] == []
    assert "zip" in cli("inspect", "a.pth").out


def test_reading_commands_import_no_torch(make_run):
    make_run([0.1, 0.2], BEST)
    os.mkdir("swin")
    Path("swin/ckpt_epoch_5.pth").write_bytes((LEGACY / "swin.torch1.pth").read_bytes())
    code = """
        import sys
        from ckptreg._cli import main
        for line in sys.argv[1:]:
            assert main(line.split()) == 0
            assert "torch" not in sys.modules, line
    """
    python(code, "inspect run/best.pth", "ls run", "ls swin", "verify run", "pin run 2")


def test_verify_finds_one_flipped_bit_and_goes_on(cli, make_run):
    make_run([0.1, 0.3, 0.2], BEST | {"k": 3})
    assert "3 files: 3 ok." in cli("verify", "run").out
    damage("run/step_2.pth", 2)
    results = cli("verify", "run", "absent.pth", "--json", code=1).json
    assert {r["path"]: r["status"] for r in results} == {
        "run/step_1.pth": "ok",
        "run/step_2.pth": "damaged",
        "run/step_3.pth": "ok",
        "absent.pth": "unreadable",
    }


def test_verify_reports_a_link_that_leads_nowhere_and_an_empty_directory(cli, make_run):
    make_run([None, None])
    os.remove("run/step_2.pth")
    os.mkdir("empty")
    out = cli("verify", "run", "empty", code=1).out
    assert "run/latest.pth" in out
    assert "has no checkpoints" in out


def test_a_file_without_checksums_is_not_called_ok(cli):
    torch.save(network().state_dict(), "old.pth", _use_new_zipfile_serialization=False)
    assert [r["status"] for r in cli("verify", "old.pth", "--json").json] == ["unverified"]


def test_verify_counts_nan_and_inf_only_on_request(cli):
    moments = {"state": {0: {"exp_avg": torch.tensor([math.nan, math.inf, 1]).bfloat16()}}}
    torch.save({"model": network().state_dict(), "optimizer": moments}, "a.pth")
    cli("verify", "a.pth")
    (result,) = cli("verify", "a.pth", "--finite", "--json", code=1).json
    assert result["non_finite"] == {"optimizer.state.0.exp_avg": 2}


def test_progress_moves_within_a_file_and_ends_at_its_size():
    torch.save({"w": torch.ones(2**20)}, "a.pth")
    calls, size = [], os.path.getsize("a.pth")
    verify_with_progress("a.pth", False, None, lambda *call: calls.append(call))
    assert calls == sorted(calls)
    assert calls[-1] == (size, size)
    assert any(size / 3 < done < 2 * size / 3 for done, _ in calls)


def test_diff_tells_each_kind_of_difference(cli):
    same = {"nan": torch.tensor([math.nan, math.inf]), "empty": torch.ones(0)}
    pairs = {
        "shape": (torch.ones(2), torch.ones(3)),
        "dtype": (torch.ones(2), torch.ones(2).half()),
        "diverged": (torch.ones(2), torch.tensor([1, math.nan])),
        "far": (torch.tensor([3.0, 4.0]), torch.tensor([3.0, 0.0])),
        "huge": (torch.tensor(2**62), torch.tensor(2**62 + 1)),
        "x._extra_state": ({"n": 1}, {"n": 2}),
    }
    torch.save({**same, **{k: a for k, (a, _) in pairs.items()}, "old": torch.ones(1)}, "a.pth")
    torch.save({**same, **{k: b for k, (_, b) in pairs.items()}, "new": torch.ones(1)}, "b.pth")
    found = cli("diff", "a.pth", "b.pth", "--json", code=1).json
    assert (found["same"], found["only_a"], found["only_b"]) == (2, ["old"], ["new"])
    assert [tuple(change.values()) for change in found["changed"]] == [
        ("shape", "shape", "[2]", "[3]", None, None),
        ("dtype", "dtype", "float32", "float16", 0, 0),
        ("diverged", "values", None, None, "Infinity", "Infinity"),
        ("far", "values", None, None, 4, 0.8),
        ("huge", "values", None, None, 0, 0),
        ("x._extra_state", "values", None, None, None, None),
    ]
    assert "[2] -> [3]" in cli("diff", "a.pth", "b.pth", code=1).out
    assert "the same" in cli("diff", "a.pth", "a.pth").out


def test_the_suggested_rule_works_when_pasted(cli):
    weights = network().state_dict()
    torch.save({"model": {f"module.encoder.{k}": v for k, v in weights.items()}}, "a.pth")
    torch.save({"state_dict": {f"backbone.{k}": v for k, v in weights.items()}}, "b.pth")
    suggestion = shlex.split(cli("diff", "a.pth", "b.pth", code=1).out.splitlines()[-1])
    assert json.loads(suggestion[1].partition("=")[2]) == {r"^encoder\.": "backbone."}
    cli("diff", "a.pth", "b.pth", *suggestion)


def test_diff_compares_two_entries_of_one_file(cli):
    torch.save({"model": {"w": torch.ones(1)}, "ema": {"w": torch.zeros(1)}}, "a.pth")
    found = cli("diff", "a.pth", "a.pth", "--key-b", "ema", "--json", code=1).json
    assert [change["largest"] for change in found["changed"]] == [1]
