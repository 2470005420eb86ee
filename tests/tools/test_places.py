"""Runs in an object store, and sharded checkpoints."""

import json
from pathlib import Path

import pytest
import torch

import ckptreg
from support.ranks import on_ranks
from support.runs import assert_same, filled_with, names, network, train, training
from support.s3 import SECRET
from support.shell import BEST


def test_a_run_in_s3(cli, make_run, s3, monkeypatch):
    Path("s3.json").write_text(json.dumps(s3.options))
    run, options = "s3://runs/cli", ["--storage-options", "s3.json"]
    make_run([0.9, 0.1, 0.2], BEST | {"k": 3}, directory=run, storage_options=s3.options)
    assert "best 0.9 at step 1" in cli("ls", run, *options).out
    monkeypatch.setenv("CKPTREG_STORAGE_OPTIONS", "s3.json")
    assert cli("inspect", f"{run}/best.pth", "--json").json["step"] == 1
    assert "5 files: 5 ok." in cli("verify", run).out
    cli("average", run, "--last", 2, "-o", "s3://runs/cli-mean.pth")
    cli("convert", "s3://runs/cli-mean.pth", "mean.pth")
    cli("convert", f"{run}/best.pth", f"{run}/best.pth", "--overwrite", code=2)
    assert torch.load("mean.pth", weights_only=True)["0.bias"].tolist() == [2.5] * 4

    s3.fs.rm("runs/cli/.ckptreg.lease", recursive=True)  # As if its writer took no lease.
    s3.fs.pipe("runs/cli/.ckptreg.lock", mark := b"a writer's token")
    cli("score", run, 2, "accuracy=0.15")
    assert "--take-over" in cli("prune", run, "-p", "keep_last:n=1", "--yes", code=2).err
    assert s3.fs.cat("runs/cli/.ckptreg.lock") == mark  # Or a live run would have been stopped.
    cli("prune", run, "-p", "keep_last:n=1", "--yes", "--take-over")
    assert [c["step"] for c in cli("ls", run, "--json").json["checkpoints"]] == [1, 3]
    cli("ls", "s3://runs/cli-absent", code=1)
    assert "cli-mean.pth" in cli("ls", "s3://runs", "--json").json["others"]


@pytest.mark.parametrize("given", [json.dumps({"secret": SECRET}), "broken.json", "list.json"])
def test_storage_options_are_never_printed(cli, given):
    Path("broken.json").write_text(f'{{"secret": {SECRET}}}')
    Path("list.json").write_text(f'["{SECRET}"]')
    outcome = cli("ls", ".", "--storage-options", given, code=2)
    assert "one JSON object" in outcome.err
    assert SECRET not in outcome.out + outcome.err


def save_sharded(rank, directory):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    state = train(training(fully_shard(network(), mesh=init_device_mesh("cpu", (1,)))))
    with ckptreg.Checkpointer(directory, state) as checkpointer:
        for step in (1, 2, 3):
            for parameter in state["model"].parameters():
                parameter.data.fill_(step)
            checkpointer.save(step)


def test_sharded_checkpoints(cli):
    pytest.importorskip("torch.distributed.fsdp._fully_shard")
    on_ranks(1, save_sharded, Path("run").resolve())
    assert Path("run/step_3.pth").is_dir()
    size = sum(part.stat().st_size for part in Path("run/step_1.pth").iterdir())
    assert cli("ls", "run", "--json").json["checkpoints"][0]["size"] == size
    assert cli("inspect", "run/latest.pth", "--json").json["format"] == "sharded"
    assert "4 files: 4 ok." in cli("verify", "run", "run/step_1.pth", "--finite").out

    cli("convert", "run/step_3.pth", "run/step_3.pth/manifest.pth", "--overwrite", code=2)
    cli("convert", "run/step_3.pth", "whole.pth")
    assert_same(torch.load("whole.pth", weights_only=True), ckptreg.read("run/step_3.pth"))
    state = training()
    assert ckptreg.Checkpointer("other", state).resume("whole.pth").step == filled_with(state) == 3
    cli("diff", "whole.pth", "run/latest.pth")

    cli("average", "run", "--last", 3, "-o", "mean.pth")
    ckptreg.load_weights(model := network(), "mean.pth", purpose="eval")
    assert filled_with({"model": model}) == 2
    cli("prune", "run", "-p", "keep_last:n=1", "--yes")
    assert names("run") == ["latest.pth", "step_3.pth"]
    next(Path("run/step_3.pth").glob("*.distcp")).unlink()
    assert "damaged" in cli("verify", "run", code=1).out
