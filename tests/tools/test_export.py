import json
import os
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import ckptreg
from ckptreg import tools
from ckptreg.surgery import Permute, Split


@pytest.fixture(autouse=True)
def state(in_an_empty_directory):
    flat = torch.randn(40)
    state = {
        "flag": torch.tensor([True, False, True]),
        "view": flat[3:9],
        "transposed": torch.randn(3, 4).T,
        "tied": flat,
        "also tied": flat,
        "half": torch.randn(3).bfloat16(),
        "count": torch.tensor(7),
        "empty": torch.empty(0, 2),
        "repeated": torch.ones(1).expand(5),
    }
    torch.save({"model": state, "epoch": 1}, "a.pth")
    Path("config.json").write_text('{"dtype": "float32"}')
    return state


def folder(name="out"):
    return {file.name: file.read_bytes() for file in Path(name).iterdir()}


def test_the_safetensors_library_reads_every_shard(state):
    tools.convert("a.pth", "out", shard_size="0.1kB", config="config.json")
    index = json.loads(folder()["model.safetensors.index.json"])
    shards = {file: load_file(f"out/{file}") for file in index["weight_map"].values()}
    read = {key: shards[file][key] for key, file in index["weight_map"].items()}
    torch.testing.assert_close(read, state, rtol=0, atol=0)
    sizes = [[t.numel() * t.element_size() for t in shard.values()] for shard in shards.values()]
    assert all(sum(shard) <= 100 or len(shard) == 1 for shard in sizes)
    assert index["metadata"]["total_size"] == sum(map(sum, sizes))
    assert not tools.diff("a.pth", "out")


def test_replacing_leaves_no_stale_weights_and_keeps_other_files():
    tools.convert("a.pth", "out/", shard_size=100, config="config.json")
    Path("out/tokenizer.json").write_text("mine")
    with pytest.raises(ckptreg.ConfigError, match="overwrite=True"):
        tools.convert("a.pth", "out")
    with pytest.raises(ckptreg.ConfigError, match="overwrite an input"):
        tools.convert("out", "out", overwrite=True)
    tools.convert("a.pth", "out", overwrite=True)
    assert {*folder()} == {"config.json", "model.safetensors", "tokenizer.json"}
    tools.convert("out", "half/", dtype="float16")
    assert json.loads(folder("half")["config.json"]) == {"dtype": "float16"}


def test_a_failure_in_a_late_shard_changes_nothing():
    torch.save({"a": torch.ones(100), "b": torch.full([100], 1e9)}, "large.pth")
    tools.convert("a.pth", "out/", config="config.json")
    before, options = folder(), {"dtype": "float16", "shard_size": 200, "config": "config.json"}
    for output, dry_run in [("out", False), ("new", False), ("dry", True)]:
        with pytest.raises(ckptreg.MismatchError, match="'b'.* too large"):
            tools.convert("large.pth", output, overwrite=True, dry_run=dry_run, **options)
    assert (folder(), folder("new"), os.path.exists("dry")) == (before, {}, False)


@pytest.mark.parametrize(
    ("output", "options", "message"),
    [
        ("out/", {"shard_size": "5 parsecs"}, "like '5GB'"),
        ("out/", {"reverse": True}, "nothing to reverse"),
        ("out/", {"reverse": True, "plugins": ["drop_mismatched"]}, "loses information"),
        ("out/", {"shard_size": 0}, "like '5GB'"),
        ("out.safetensors", {"shard_size": "5GB"}, "for a folder"),
        ("out/", {"config": "a.pth"}, "JSON object"),
        ("out/", {"config": "absent.json"}, "absent.json"),
    ],
)
def test_bad_options_write_nothing(output, options, message):
    with pytest.raises(ckptreg.CheckpointError, match=message):
        tools.convert("a.pth", output, **options)
    assert not os.path.exists(output)


def test_a_reversed_policy_gives_the_original_back():
    original = {f"blocks.{i}.qkv.weight": torch.randn(6, 2) for i in range(2)}
    torch.save(original, "original.pth")
    plugins = [
        {"type": "rename", "rules": {r"^blocks\.": "layers."}},
        Split(pattern="qkv", into=["q", "k", "v"], sizes=[1, 1, 1]),
        Permute(patterns=[r".*\.v\.weight"]),
    ]
    tools.convert("original.pth", "ours.pth", plugins=plugins)
    assert torch.equal(
        ckptreg.read("ours.pth")["layers.1.v.weight"], original["blocks.1.qkv.weight"][4:].T
    )
    tools.convert("ours.pth", "out/", plugins=plugins, reverse=True, config="config.json")
    torch.testing.assert_close(load_file("out/model.safetensors"), original, rtol=0, atol=0)


def test_a_folder_without_a_config_is_written_with_a_warning():
    with pytest.warns(ckptreg.CheckpointWarning, match="no config.json"):
        tools.convert("a.pth", "out/")
    assert {*folder()} == {"model.safetensors"}


def test_an_object_store(state, tmp_path):
    url = f"memory://{tmp_path.name}/out"
    for size in (100, 200):
        tools.convert("a.pth", url, shard_size=size, config="config.json", overwrite=True)
        torch.testing.assert_close(ckptreg.read(url), state)
