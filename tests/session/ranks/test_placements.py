"""Kinds of sharding beyond plain FSDP2: each works, or is refused before anything changes."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn

import ckptreg
from support.ranks import on_ranks
from support.reference import Attributes
from support.runs import assert_same, names, train, training

fsdp = pytest.importorskip("torch.distributed.fsdp")
pytestmark = pytest.mark.skipif(not hasattr(fsdp, "fully_shard"), reason="this torch has no FSDP2")

WHOLE = torch.arange(11.0 * 5).view(11, 5)


def mesh_of(*shape):
    from torch.distributed.device_mesh import init_device_mesh

    return init_device_mesh("cpu", shape, mesh_dim_names=("outer", "inner")[: len(shape)])


def holding(tensor):
    model = nn.Module()
    model.weight = nn.Parameter(tensor)
    return model


def parts(state):
    """This rank's shards of the parameters and of their moments."""
    moments = state["optimizer"].state
    tensors = [t for p in state["model"].parameters() for t in (p, *moments[p].values())]
    return [(t.to_local() if hasattr(t, "to_local") else t).detach().clone() for t in tensors]


def save_and_resume(directory, state, fresh, **options):
    with ckptreg.Checkpointer(directory, state, **options) as ckpt:
        ckpt.save(0)
    ckptreg.Checkpointer(directory, fresh).resume()


def place_in_each_way(rank, directory):
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor
    from torch.distributed.tensor.placement_types import _StridedShard

    mesh = mesh_of(2)
    strided = [_StridedShard(dim, split_factor=count) for dim, count in [(0, 2), (0, 3), (1, 2)]]
    for number, placement in enumerate([*strided, Shard(1), Replicate()]):
        placed = (
            distribute_tensor(w, mesh, [placement], src_data_rank=None) for w in (WHOLE, -WHOLE)
        )
        source, fresh = map(holding, placed)
        save_and_resume(directory / str(number), {"model": source}, {"model": fresh})
        assert_same(fresh.weight.to_local(), source.weight.to_local())
        assert_same(ckptreg.read(directory / f"{number}/step_0.pth")["model"]["weight"], WHOLE)
        ckptreg.load_weights(fresh, {"weight": 2 * WHOLE})
        assert_same(fresh.weight.to_local(), 2 * source.weight.to_local())


def test_strided_and_other_placements_keep_every_element_in_its_place(tmp_path):
    on_ranks(2, place_in_each_way, tmp_path)


def shard_within_stages(rank, directory):
    from torch.distributed.tensor import DTensor, Replicate

    mesh = mesh_of(2, 1)["inner"]

    def build(key, seed):
        torch.manual_seed(seed)
        return training(nn.ModuleDict({key: fsdp.fully_shard(nn.Linear(3, 3), mesh=mesh)}))

    cases = {"stages": (f"layer{rank}", rank), "experts": ("a", rank), "replicas": ("a", 0)}
    for name, (key, seed) in cases.items():
        state, fresh = train(build(key, seed)), build(key, 9)
        save_and_resume(directory / name, state, fresh, background=name == "stages")
        assert_same(parts(fresh), parts(state))

    everyone = mesh_of(2)
    drifted, fresh = (
        holding(DTensor.from_local(WHOLE * n, everyone, [Replicate()])) for n in (rank + 1, 0)
    )
    save_and_resume(directory / "drifted", {"model": drifted}, {"model": fresh})
    assert_same(fresh.weight.to_local(), WHOLE * (rank + 1))


def test_dtensors_on_separate_meshes_are_stages_or_replicas_by_their_content(tmp_path):
    on_ranks(2, shard_within_stages, tmp_path)
    assert list(ckptreg.read(tmp_path / "stages" / "step_0.pth")["model"]) == [
        f"layer{rank}.{key}" for rank in (0, 1) for key in ("weight", "bias")
    ]
    for name in ("experts", "drifted"):
        with pytest.raises(ckptreg.MismatchError, match="different parameters"):
            ckptreg.read(tmp_path / name / "step_0.pth")
    state = training(nn.ModuleDict({"a": nn.Linear(3, 3)}))
    with pytest.warns(ckptreg.CheckpointWarning, match="not exact"):
        assert ckptreg.Checkpointer(tmp_path / "replicas", state).resume().step == 0


def try_the_unsupported(rank, directory):
    from torch.distributed.tensor import DTensor, Partial, Shard

    mesh, cpu = mesh_of(2), torch.device("cpu")
    for original in (False, True):
        weights = (inner := nn.Linear(4, 4)).state_dict()
        earlier = ckptreg.Checkpointer(directory, {"model": inner})
        old = fsdp.FullyShardedDataParallel(inner, device_id=cpu, use_orig_params=original)
        for call in (
            partial(ckptreg.Checkpointer, directory, training(old)),
            partial(ckptreg.Checkpointer, directory, training(inner)),
            partial(ckptreg.load_weights, old, weights),
            partial(earlier.save, 0),
        ):
            with pytest.raises(ckptreg.ConfigError, match="FSDP1.*fully_shard"):
                call()
    uneven = DTensor.from_local(torch.ones(1 + 2 * rank), mesh, [Shard(0)], shape=(4,), stride=(1,))
    refused = {
        "Partial": Attributes(total=DTensor.from_local(torch.ones(2), mesh, [Partial()])),
        "torch.chunk": Attributes(values=uneven),
        "do not add up": Attributes(**{"ab"[rank]: DTensor.from_local(WHOLE, mesh, [Shard(0)])}),
    }
    for message, held in refused.items():
        with pytest.raises(ckptreg.ConfigError, match=message):
            ckptreg.Checkpointer(directory, {"held": held}).save(0)
    dist.barrier()


def test_what_cannot_be_stored_is_refused_by_name(tmp_path):
    on_ranks(2, try_the_unsupported, tmp_path)
    assert names(tmp_path) == []


def load_on_a_mesh_of_gpus(rank):
    """This torch has no CUDA, so it raises if anything is moved to the mesh's device."""
    from torch.distributed.tensor import DTensor, Shard

    mesh = mesh_of(2)
    model = holding(DTensor.from_local(torch.zeros(2, 5), mesh, [Shard(0)]))
    # As under CPU offload: the shards are not on the mesh's device.
    type(mesh).device_type = "cuda"
    assert mesh.device_type == "cuda"
    ckptreg.load_weights(model, {"weight": WHOLE[:4]})
    assert_same(model.weight.to_local(), WHOLE[:4].chunk(2)[rank])


@pytest.mark.skipif(torch.cuda.is_available(), reason="a move to the GPU would go unnoticed")
def test_a_load_under_cpu_offload_puts_nothing_on_the_gpu():
    on_ranks(2, load_on_a_mesh_of_gpus)


def shard_in_two_dimensions(rank, directory):
    from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

    mesh = mesh_of(2, 2)

    def build(seed):
        torch.manual_seed(seed)
        model = parallelize_module(nn.Linear(3, 12), mesh["inner"], ColwiseParallel())
        return training(fsdp.fully_shard(model, mesh=mesh["outer"]))

    state, fresh = train(build(0)), build(1)
    save_and_resume(directory, state, fresh)
    assert_same(parts(fresh), parts(state))
    return state["model"].weight.full_tensor().detach()


@pytest.mark.slow
def test_fsdp2_over_tensor_parallelism(tmp_path):
    weight = on_ranks(4, shard_in_two_dimensions, tmp_path)[0]
    assert_same(ckptreg.read(tmp_path / "step_0.pth")["model"]["weight"], weight)


def train_in_float8(rank, directory):
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    def build(seed):
        torch.manual_seed(seed)
        config = Float8LinearConfig(enable_fsdp_float8_all_gather=True, emulate=True)
        model = convert_to_float8_training(nn.Sequential(nn.Linear(32, 32)), config=config)
        return training(fsdp.fully_shard(model, mesh=mesh_of(2)))

    for background in (False, True):
        state, fresh = train(build(0)), build(1)
        save_and_resume(directory / str(background), state, fresh, background=background)
        kinds = [type(each["model"][0].weight.to_local()) for each in (state, fresh)]
        assert kinds[0] is kinds[1] is not torch.Tensor
        assert_same(parts(train(fresh)), parts(train(state)))


@pytest.mark.slow
def test_fsdp2_with_float8_all_gather(tmp_path):
    pytest.importorskip("torchao")
    on_ranks(2, train_in_float8, tmp_path)
