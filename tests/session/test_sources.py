"""Folders of shards, torch's own distributed checkpoints, and a run's directory as sources."""

import json
import os
import pickle
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import ckptreg
from ckptreg import tools
from support.commands import in_an_empty_directory  # noqa: F401
from support.ranks import on_ranks

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def network():
    return nn.Sequential(nn.Linear(3, 5), nn.BatchNorm1d(5), nn.Linear(5, 2))


def assert_loads(source, expected, **options):
    model = network()
    ckptreg.load_weights(model, source, purpose="eval", **options)
    torch.testing.assert_close(model.state_dict(), expected, rtol=0, atol=0)


def save_shards(name="model.safetensors"):
    """One shard for each layer, in the folder `m`."""
    state, (stem, suffix) = network().state_dict(), name.split(".")
    files = {key: f"{stem}-0000{int(key[0]) + 1}-of-00003.{suffix}" for key in state}
    os.makedirs("m", exist_ok=True)
    for file in {*files.values()}:
        save = save_file if suffix == "safetensors" else torch.save
        save({key: value for key, value in state.items() if files[key] == file}, f"m/{file}")
    Path(f"m/{name}.index.json").write_text(json.dumps({"weight_map": files}), "utf-8-sig")
    return state


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin"])
def test_shards_are_one_model_for_every_caller(name):
    state, model = save_shards(name), network()
    assert_loads("m", state)
    assert_loads(f"m/{name}.index.json", state)
    with ckptreg.Checkpointer("run", {"model": model}) as checkpointer:
        checkpointer.resume(init_from="m")
        checkpointer.save(0)
    assert not tools.diff("m", "run@0")
    assert {tensor.key for tensor in tools.inspect("m").tensors} == {*state}
    assert tools.inspect("m").size == sum(file.stat().st_size for file in Path("m").iterdir())
    tools.average(["m", "run@latest"], "mean.pth")
    assert_loads("mean.pth", state)


def test_a_missing_or_foreign_shard_is_named():
    save_shards()
    os.replace("m/model-00002-of-00003.safetensors", "m/model-00003-of-00003.safetensors")
    with pytest.raises(ckptreg.NotFoundError, match="missing: 'model-00002-of-00003.safetensors'"):
        ckptreg.load_weights(network(), "m")
    save_file({"other": torch.ones(1)}, "m/model-00002-of-00003.safetensors")
    with pytest.raises(ckptreg.CorruptCheckpointError, match="00002-of-00003.* lacks '1.weight'"):
        ckptreg.load_weights(network(), "m")


OUTSIDE = ["../a.safetensors", "..\\a.safetensors", "/a", "C:a", "", "a\0", "\ud800", None]


@pytest.mark.parametrize(
    "text",
    ["", "[]", '{"weight_map": 1}', *(json.dumps({"weight_map": {"w": file}}) for file in OUTSIDE)],
)
def test_a_bad_index_is_refused(text):
    os.mkdir("m")
    save_file({"w": torch.ones(1)}, "a.safetensors")
    Path("m/model.safetensors.index.json").write_text(text)
    with pytest.raises(ckptreg.CorruptCheckpointError, match="index.json"):
        ckptreg.read("m")


def test_shards_without_their_index_are_not_offered_one_by_one():
    save_shards()
    os.remove("m/model.safetensors.index.json")
    with pytest.raises(ckptreg.NotFoundError, match="shards but not their index"):
        ckptreg.read("m")


def test_a_state_dict_with_a_lazy_layer_that_has_never_run():
    source, model = (nn.Sequential(nn.Linear(2, 2), nn.LazyLinear(2)) for _ in range(2))
    ckptreg.load_weights(model, source.state_dict())
    assert torch.equal(model[0].weight, source[0].weight)
    assert model[1].has_uninitialized_params()
    assert [*tools.match(source.state_dict(), model).matched] == ["0.weight", "0.bias"]


def test_only_the_needed_tensors_are_read():
    state = save_shards("pytorch_model.bin")
    shard = Path("m/pytorch_model-00003-of-00003.bin")
    values = state["2.weight"].numpy().tobytes()
    shard.write_bytes(shard.read_bytes().replace(values, bytes(len(values))))
    assert ckptreg.load_weights(network()[:2], "m").unexpected == ["2.weight", "2.bias"]
    with pytest.raises(ckptreg.CorruptCheckpointError, match="checksum"):
        ckptreg.load_weights(network(), "m")


def test_a_folder_with_a_model_and_an_adapter_needs_a_file_name():
    save_shards()
    Path("m/adapter_config.json").write_text("{}")
    with pytest.raises(ckptreg.ConfigError, match="both a model and a peft adapter"):
        ckptreg.read("m")


def save_with_dcp(state):
    import torch.distributed.checkpoint as dcp

    save = getattr(dcp, "save", dcp.save_state_dict)  # Its name in torch 2.0.
    save(state, storage_writer=dcp.FileSystemWriter("dcp"), no_dist=True)


def test_torchs_own_distributed_checkpoint():
    state = network().state_dict()
    rest = {"step": 7, "list": [torch.ones(2), {"a": torch.empty(0, 3)}], "betas": (0.9, 0.99)}
    save_with_dcp({"app": {"model": state, **rest}})
    assert_loads("dcp", state)
    torch.testing.assert_close(ckptreg.read("dcp")["app"], {"model": state, **rest})
    assert [result.status for result in tools.verify(".")] == ["unverified"]
    tools.convert("dcp", "whole.pth")
    assert_loads("whole.pth", state)
    os.rename("dcp/__0_0.distcp", "dcp/__9_0.distcp")
    with pytest.raises(ckptreg.CorruptCheckpointError, match="lacks '__0_0.distcp'"):
        ckptreg.read("dcp")
    os.remove("dcp/.metadata")
    with pytest.raises(ckptreg.CorruptCheckpointError, match="no .metadata"):
        ckptreg.read("dcp")


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def test_no_code_runs_from_a_distributed_checkpoint():
    state, file = network().state_dict(), Path("dcp/.metadata")
    save_with_dcp({"model": state, "note": MakesAFolder()})
    metadata = pickle.loads(file.read_bytes())
    metadata.storage_meta = MakesAFolder()
    file.write_bytes(pickle.dumps(metadata))
    assert_loads("dcp", state)
    file.write_bytes(pickle.dumps(MakesAFolder()))
    with pytest.raises(ckptreg.CorruptCheckpointError):
        ckptreg.read("dcp")
    assert not os.path.exists("ran")


def save_with_fsdp(rank, folder):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict
    from torch.distributed.fsdp import fully_shard

    model = network()
    whole = {key: value.clone() for key, value in model.state_dict().items()}
    optimizer = torch.optim.Adam(fully_shard(model).parameters())
    weights, moments = get_state_dict(model, optimizer)
    dcp.save({"model": weights, "optimizer": moments}, checkpoint_id=folder)
    return whole


@pytest.mark.slow
def test_a_distributed_checkpoint_of_three_ranks(tmp_path):
    assert_loads("dcp", on_ranks(3, save_with_fsdp, tmp_path / "dcp")[0])


def warm_start(rank, folder):
    with ckptreg.Checkpointer(folder / "new", {"model": (model := network())}) as checkpointer:
        checkpointer.resume(init_from=folder / "old@latest")
    return model[0].bias.tolist()


@pytest.mark.slow
def test_every_rank_starts_from_a_runs_latest(tmp_path):
    with ckptreg.Checkpointer("old", {"model": (model := network())}) as checkpointer:
        checkpointer.save(3)
    assert on_ranks(2, warm_start, tmp_path) == [model[0].bias.tolist()] * 2


def test_a_run_with_a_step_or_latest_or_best():
    model, states = network(), {}
    plugins = [{"type": "keep_best", "metric": "loss", "mode": "min", "k": 3}]
    layout = ckptreg.Layout(numbered="e{step}.pt")
    with ckptreg.Checkpointer("run", {"model": model}, plugins=plugins, layout=layout) as run:
        for step, loss in enumerate([3, 1, 2]):
            model.load_state_dict(states.setdefault(step, network().state_dict()))
            run.save(step, {"loss": loss})
    for choice, step in {"0": 0, "best": 1, "latest": 2}.items():
        assert_loads(f"run@{choice}", states[step])
        assert tools.inspect(f"run@{choice}").step == step
        assert tools.verify(f"run@{choice}")[0].path.endswith(f"e{step}.pt")
    with ckptreg.Checkpointer("other", {"model": network()}) as other:
        assert other.resume("run@best").step == 1
    with pytest.raises(ckptreg.NotFoundError, match="@9.*2, 1, 0"):
        ckptreg.read("run@9")
    with pytest.raises(ckptreg.NotFoundError, match="@latest, @best or @STEP"):
        ckptreg.read("run")
    for guess in ("run/best", "run:latest", "run@last"):
        with pytest.raises(ckptreg.NotFoundError, match="write run@best, @latest"):
            ckptreg.read(guess)
    with pytest.raises(ckptreg.ConfigError, match="overwrite an input"):
        tools.convert("run@best", "run/e1.pt", overwrite=True)
    Path("run/e2.pt").write_bytes(b"")
    with pytest.warns(ckptreg.CheckpointWarning, match="Using e1.pt"):
        assert_loads("run@latest", states[1])
    torch.save(states[0], "run@best")
    assert_loads("run@best", states[0])


def test_another_trainers_run():
    os.mkdir("run")
    states = {epoch: network().state_dict() for epoch in (9, 10)}
    for epoch, state in states.items():
        torch.save({"state_dict": state, "meta": {"epoch": epoch}}, f"run/epoch_{epoch}.pth")
    assert_loads("run@9", states[9])
    assert_loads("run@latest", states[10])
    with pytest.raises(ckptreg.NotFoundError, match="no best"):
        ckptreg.read("run@best")
