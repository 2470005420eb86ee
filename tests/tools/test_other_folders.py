"""The tools on the folders of transformers, accelerate, peft, Lightning and anyone's script."""

import json
import math
import os
from pathlib import Path

import fsspec
import pytest
import torch
from safetensors.torch import save_file

import ckptreg
from ckptreg import tools
from support.runs import names

ONE, TWO = "model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"
INDEX = "model.safetensors.index.json"


def put(path, content=None, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, bytes):
        Path(path).write_bytes(content)
    else:
        torch.save(content or {"w": torch.ones(64)}, path, **options)


def statuses(source, **options):
    results = tools.verify(source, **options)
    return {result.path.removeprefix(f"{source}/"): result.status for result in results}


def sharded(folder):
    put(f"{folder}/{INDEX}", json.dumps({"weight_map": {"a": ONE, "b": TWO}}).encode())
    save_file({"a": torch.ones(2)}, f"{folder}/{ONE}")
    save_file({"b": torch.ones(2)}, f"{folder}/{TWO}")


def test_verify_accounts_for_every_name_under_a_folder(cli):
    put("out/checkpoint-500/optimizer.bin")
    put("out/checkpoint-500/config.json", b"{}")
    put("out/checkpoint-1000/random_states_0.pkl")
    put("out/old.weights", _use_new_zipfile_serialization=False)
    put("out/tokens.bin", bytes(range(256)))
    put("out/runs/today/events.out.tfevents.1", b"\x18")
    put("out/.cache/partial.pth", b"")
    os.symlink("..", "out/checkpoint-500/up")
    assert list(statuses("out").items()) == [
        ("checkpoint-500/config.json", "skipped"),
        ("checkpoint-500/optimizer.bin", "ok"),
        ("checkpoint-500/up", "skipped"),
        ("checkpoint-1000/random_states_0.pkl", "ok"),
        ("old.weights", "unverified"),
        ("runs", "skipped"),
        ("tokens.bin", "skipped"),
    ]
    out = cli("verify", "out").out
    assert "Not checked, being no checkpoints: config.json, tokens.bin." in out
    assert "3 files: 2 ok, 1 unverified. 4 more skipped." in out
    assert "no checkpoints" in cli("verify", "out/runs", code=1).out


@pytest.mark.parametrize("name", ["pytorch_model.bin", "adapter_model.bin", "mine.bin", "a/b/net"])
def test_verify_finds_a_cut_file_of_any_name_at_any_depth(name):
    put("out/scheduler.pt")
    put(f"out/{name}")
    os.truncate(f"out/{name}", 300)
    assert statuses("out") == {"scheduler.pt": "ok", name: "damaged"}


@pytest.mark.parametrize("content", [b"", b"version https://git-lfs.github.com/spec/v1"])
def test_verify_finds_a_bin_that_never_arrived(content):
    put("out/model.bin", content)
    assert statuses("out") == {"model.bin": "damaged"}


FAULTS = {
    "shards that are missing": lambda: os.remove(f"out/{TWO}"),
    "cannot be read": lambda: os.truncate(f"out/{TWO}", 20),
    "lacks 'b'": lambda: save_file({"c": torch.ones(1)}, f"out/{TWO}"),
    "does not hold a JSON object": lambda: os.truncate(f"out/{INDEX}", 20),
    "outside its folder": lambda: put(f"out/{INDEX}", b'{"weight_map": {"a": "../a.bin"}}'),
    "absent|No such file": lambda: os.remove(f"out/{INDEX}"),
}


@pytest.mark.parametrize("source", ["out", f"out/{INDEX}"])
@pytest.mark.parametrize("fault", FAULTS)
def test_verify_holds_shards_to_their_index(cli, source, fault):
    sharded("out")
    assert "3 files: 3 unverified." in cli("verify", source).out
    FAULTS[fault]()
    out = cli("verify", source, code=1).out
    assert any(words in out for words in fault.split("|"))


def test_verify_looks_into_a_stores_folders(tmp_path):
    sharded("out/checkpoint-5")
    os.remove(f"out/checkpoint-5/{ONE}")
    fsspec.filesystem("memory").put("out", f"/{tmp_path.name}", recursive=True)
    assert statuses(f"memory://{tmp_path.name}") == {
        f"checkpoint-5/{TWO}": "unverified",
        f"checkpoint-5/{INDEX}": "damaged",
    }


def test_a_tool_that_is_given_one_shard_says_so(cli):
    sharded("out")
    shard = f"out/{ONE}"
    for command in (["inspect", shard], ["diff", shard, shard], ["convert", shard, "x.pth"]):
        assert "is shard 1 of 2" in cli(*command).err


SERIES = {
    "Lightning": lambda e: f"epoch={e}-step={4 * e + 4}.ckpt",
    "with a score": lambda e: f"epoch={e:02d}-val_loss={1 / (e + 1):.2f}.ckpt",
    "with a bare score": lambda e: f"resnet50_epoch_{e}_{-1 / (e + 1):.3f}.pth",
    "steps within an epoch": lambda e: f"epoch_{e}_step_{100 - e}.pt",
    "padded": lambda e: f"checkpoint-{e:04d}.pth.tar",
}


def series(name, epochs=range(12)):
    for epoch in epochs:
        weights = {"w": torch.full((2,), float(epoch))}
        put(f"run/{name(epoch)}", {"state_dict": weights, "pytorch-lightning_version": "2.6"})


@pytest.mark.parametrize("kind", SERIES)
def test_names_with_several_numbers_are_put_in_order(cli, kind):
    series(name := SERIES[kind])
    put("run/last.ckpt")
    listed = cli("ls", "run", "--json").json["checkpoints"]
    assert [checkpoint["files"] for checkpoint in listed] == [[name(e)] for e in range(12)]
    assert "last.ckpt" in cli("average", "run", "--last", 2, "-o", "mean.pth").err
    assert ckptreg.read("mean.pth")["w"].tolist() == [10.5, 10.5]
    cli("pin", "run", listed[3]["step"])
    cli("prune", "run", "-p", "keep_last:n=1", "--adopt", "--yes")
    assert set(names("run")) == {name(3), name(11), "last.ckpt"}


@pytest.mark.parametrize(
    "pair",
    [
        ("epoch={0}-step={0}.ckpt", "epoch={0}-step={0}-v1.ckpt"),
        ("fold1_epoch_{}.pth", "fold2_epoch_{}.pth"),
        ("lr0.1_epoch_{}.pth", "lr0.01_epoch_{}.pth"),
        ("epoch={}-loss=0.1.ckpt", "epoch={}-loss=0.2.ckpt"),
        ("checkpoint-{}/pytorch_model.bin", "checkpoint-{}/optimizer.pt"),
    ],
)
def test_average_does_not_guess_which_files_are_the_run(cli, pair):
    series(pair[0].format, range(3))
    series(pair[1].format, range(2))
    assert "Name the files" in cli("average", "run", "--last", 1, "-o", "mean.pth", code=2).err


def test_average_says_that_it_passes_over_a_damaged_file(cli, make_run):
    make_run([None] * 3)
    os.truncate("run/step_3.pth", 100)
    assert "step_3.pth" in cli("average", "run", "--last", 2, "-o", "mean.pth").err


def test_lightnings_step_is_its_global_step_and_its_sentinels_are_no_divergence():
    data = {"epoch": 1, "global_step": 8, "pytorch-lightning_version": "2.6"}
    data |= {"callbacks": {"EarlyStopping": {"best_score": torch.tensor(math.inf)}}}
    put("run/epoch=1-step=8.ckpt", data)
    assert tools.inspect("run/epoch=1-step=8.ckpt").step == 8
    assert statuses("run", finite=True) == {"epoch=1-step=8.ckpt": "ok"}


@pytest.mark.parametrize("output", ["export/", "export.safetensors/", "memory://bucket/export/"])
def test_an_average_is_not_written_to_a_folders_name(cli, disk, output):
    put("a.pth")
    put("b.pth")
    before = disk()
    assert "names a folder" in cli("average", "a.pth", "b.pth", "-o", output, code=2).err
    assert disk() == before


def test_weights_that_safetensors_cannot_hold_are_refused(cli):
    put("a.pth", {"w": torch.ones(2, dtype=torch.complex128)})
    assert "Write a .pth" in cli("convert", "a.pth", "b.safetensors", code=2).err
    assert not os.path.exists("b.safetensors")
