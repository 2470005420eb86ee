"""FSDP2 and DTensor state: a folder that behaves as one checkpoint."""

import os
import shutil
import signal

import pytest
import torch
import torch.distributed as dist
from torch import nn

import ckptreg
from support.ranks import on_ranks
from support.runs import assert_same, fill, names, steps, train, training

fsdp = pytest.importorskip("torch.distributed.fsdp")
pytestmark = pytest.mark.skipif(not hasattr(fsdp, "fully_shard"), reason="this torch has no FSDP2")


def network():
    # Uneven sizes, and a last layer too small for every rank to get a part of it.
    return nn.Sequential(nn.Linear(3, 7), nn.BatchNorm1d(7), nn.Dropout(0.5), nn.Linear(7, 1))


def sharded(seed=0, shape=None):
    from torch.distributed.device_mesh import init_device_mesh

    torch.manual_seed(seed)
    axes = ("replicas", "shards") if shape else None
    mesh = init_device_mesh("cpu", shape or (dist.get_world_size(),), mesh_dim_names=axes)
    model = network()
    for module in (model[0], model):
        fsdp.fully_shard(module, mesh=mesh)
    torch.manual_seed(seed + dist.get_rank())
    return training(model)


def learn(state):
    state["optimizer"].zero_grad()
    state["model"](torch.randn(4, 3)).square().sum().backward()
    state["optimizer"].step()


def whole(state):
    """The parameters and their moments, gathered."""
    return {
        name: [
            (t.full_tensor() if hasattr(t, "full_tensor") else t).detach().clone()
            for t in (parameter, *state["optimizer"].state[parameter].values())
        ]
        for name, parameter in state["model"].named_parameters()
    }


def run(rank, directory, seed, until, options):
    state = sharded(seed, options.pop("mesh", None))
    with ckptreg.Checkpointer(directory, state, **options) as ckpt:
        first = ckpt.resume().next_step
        for step in range(first, until):
            learn(state)
            ckpt.save(step)
    return first, whole(state)


def broken_and_unbroken(rank, directory, background):
    options = {"background": background}
    unbroken = run(rank, directory / "unbroken", 1, 4, options)
    run(rank, directory / "broken", 1, 2, options)
    return unbroken, run(rank, directory / "broken", 9, 4, options)


@pytest.mark.parametrize("background", [False, True])
def test_a_sharded_run_resumes_bit_for_bit(background, tmp_path):
    for (_, unbroken), (first, resumed) in on_ranks(2, broken_and_unbroken, tmp_path, background):
        assert first == 2
        assert_same(resumed, unbroken)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    directory = tmp_path_factory.mktemp("sharded")
    return directory, on_ranks(2, run, directory, 1, 2, {})[0][1]


def resume_resized(rank, directory):
    state = sharded(5)
    with pytest.warns(ckptreg.CheckpointWarning, match="not exact"):
        step = ckptreg.Checkpointer(directory, state).resume().step
    before = whole(state)
    learn(state)
    return step, before


def test_it_resumes_at_another_world_size_and_unsharded(saved):
    directory, expected = saved
    assert_same(on_ranks(3, resume_resized, directory), [(1, expected)] * 3)
    state = training(network())
    with pytest.warns(ckptreg.CheckpointWarning, match="not exact"):
        ckptreg.Checkpointer(directory, state).resume()
    assert_same(whole(state), expected)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_both_torch_and_read_open_the_folder(saved, tmp_path):
    import torch.distributed.checkpoint as dcp

    directory, expected = saved
    theirs = {"model": {"0.weight": torch.zeros(7, 3)}}
    dcp.load(theirs, checkpoint_id=directory / "step_1.pth")
    copy = shutil.copytree(directory / "latest.pth", tmp_path / "copy")
    (copy / ".metadata").write_bytes(b"never unpickled")
    for loaded in (theirs, ckptreg.read(copy)):
        assert_same(loaded["model"]["0.weight"], expected["0.weight"][0])


@pytest.mark.parametrize("damage", ["flip", "cut", "missing", "manifest"])
def test_a_damaged_part_means_a_fall_back(damage, saved, tmp_path):
    directory = shutil.copytree(saved[0], tmp_path / "run", symlinks=True)
    part = next(directory.glob("step_1.pth/*_1.distcp"))
    data = bytearray(part.read_bytes())
    data[len(data) // 2] ^= 1
    part.write_bytes(data[:100] if damage == "cut" else data)
    if damage in ("missing", "manifest"):
        (part if damage == "missing" else part.with_name("manifest.pth")).unlink()
    with pytest.warns(ckptreg.CheckpointWarning) as caught:
        assert ckptreg.Checkpointer(directory, training(network())).resume().step == 0
    assert any("step_1.pth" in str(warning.message) for warning in caught)


def warm_start(rank, path):
    state = sharded()
    plugins = [{"type": "rename", "rules": {r"^encoder\.": ""}}, "drop_mismatched"]
    report = (
        ckptreg.Checkpointer(path.parent / "run", state, plugins=plugins)
        .resume(init_from=path)
        .report
    )
    return report["3.weight"].action, whole(state)["0.weight"][0]


def test_a_sharded_model_warm_starts_from_an_ordinary_file(tmp_path):
    source = {f"encoder.{key}": value for key, value in network().state_dict().items()}
    torch.save({**source, "encoder.3.weight": torch.ones(9, 7)}, tmp_path / "x.pth")
    expected = [("kept", source["encoder.0.weight"])] * 2
    assert_same(on_ranks(2, warm_start, tmp_path / "x.pth"), expected)


def follow_policies(rank, directory):
    results = []
    best = {"type": "keep_best", "metric": "miou", "mode": "max"}
    for name, plugin in [("default", best), ("ovsegmentor", "ovsegmentor")]:
        state = sharded()
        with ckptreg.Checkpointer(directory / name, state, plugins=[plugin]) as ckpt:
            for step, score in [(0, 1), (1, 2), (2, 5), (3, 3), (4, 1), (4, 2)]:
                fill(state, step + score / 8)
                ckpt.save(step)
                ckpt.record_metrics(step, {"miou": score})
                if step == 0:
                    ckpt.pin(0)
            found = [
                (ckpt.resume(s).step, whole(state)["0.bias"][0][0].item()) for s in (None, "best")
            ]
            results.append((steps(ckpt), found))
    return results


def test_retention_best_and_pins_treat_a_folder_like_a_file(tmp_path):
    assert (
        on_ranks(2, follow_policies, tmp_path) == [[([0, 2, 4], [(4, 4.25), (2, 2.625)])] * 2] * 2
    )
    assert names(tmp_path / "ovsegmentor") == [
        "best_miou.pth",
        "checkpoint.pth",
        "ckpt_epoch_0.pth",
    ]
    for folder in tmp_path.glob("*/*.pth"):
        assert len(names(folder)) == 3  # Two parts and the manifest: nothing stale.


def die_in_a_save(rank, directory, victim):
    state = sharded()
    ckpt = ckptreg.Checkpointer(
        directory, state, plugins=[{"type": "keep_last", "n": 1}], timeout=20
    )
    ckpt.save(0)
    if rank == victim:
        os.fsync = lambda fd: os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(ckptreg.CheckpointError):
        ckpt.save(1)
    return "raised"


@pytest.mark.parametrize("victim", [0, 1])
def test_kill_one_rank_in_a_save_and_the_one_before_resumes(victim, tmp_path):
    assert on_ranks(2, die_in_a_save, tmp_path, victim)[1 - victim] == "raised"
    assert names(tmp_path) == ["latest.pth", "step_0.pth"]
    assert [first for first, _ in on_ranks(2, run, tmp_path, 0, 2, {})] == [1, 1]
    assert not list(tmp_path.glob(".ckptreg-tmp*"))


@pytest.mark.slow
def test_replicas_of_a_shard_are_written_once(tmp_path):
    (_, expected), *_ = on_ranks(4, run, tmp_path, 1, 1, {"mesh": (2, 2)})
    assert_same(ckptreg.read(tmp_path / "latest.pth")["model"]["0.weight"], expected["0.weight"][0])


@pytest.mark.slow
def test_a_sharded_run_in_an_object_store(s3):
    options = {"storage_options": s3.options, "plugins": [{"type": "keep_last", "n": 1}]}
    expected = on_ranks(2, run, "s3://runs/sharded", 1, 2, options)[0][1]
    assert_same(on_ranks(2, run, "s3://runs/sharded", 7, 2, options), [(2, expected)] * 2)
    assert not s3.fs.exists("runs/sharded/step_0.pth")


def test_a_torch_too_old_says_so(tmp_path):
    class DTensor(torch.Tensor):
        """What torch 2.0 to 2.4 have: no way to ask for this rank's block."""

    with pytest.raises(ckptreg.ConfigError, match="needs torch 2.5"):
        ckptreg.Checkpointer(tmp_path, train(training())).save(
            0, extra={"x": torch.ones(1).as_subclass(DTensor)}
        )


def save_alone(rank, directory):
    state = sharded()
    if rank == 0:
        with pytest.raises(ckptreg.ConfigError, match="distributed must be True"):
            ckptreg.Checkpointer(directory, state, distributed=False).save(0)
        with pytest.raises(ckptreg.CheckpointError, match="Every rank must"):
            ckptreg.Checkpointer(directory, state, timeout=1).save(0)
        with pytest.raises(ckptreg.ConfigError, match="DTensor"):
            ckptreg.write(state["model"].state_dict(), directory / "x.pth")
    dist.barrier()
    return names(directory)


def test_one_rank_alone_cannot_save_sharded_state_and_does_not_hang(tmp_path):
    assert on_ranks(2, save_alone, tmp_path) == [[], []]
