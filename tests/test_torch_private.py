"""Each private name of torch's that we use is where we think, and does what we think."""

import pickletools
import zipfile

import pytest
import torch
from torch import nn

from ckptreg import _torch_private as private
from support.ranks import on_ranks


def test_torch_names_the_same_functions_in_its_own_files(tmp_path):
    functions = {torch.float32: private.rebuild_tensor_v2}
    if hasattr(torch, "uint16"):
        functions[torch.uint16] = private.rebuild_tensor_v3
    for dtype, function in functions.items():
        torch.save(torch.zeros(1, dtype=dtype), tmp_path / "x.pth")
        with zipfile.ZipFile(tmp_path / "x.pth") as archive:
            named = [argument for _, argument, _ in pickletools.genops(archive.read("x/data.pkl"))]
        assert f"{function().__module__} {function().__name__}" in named


@pytest.mark.filterwarnings("ignore:TypedStorage")
def test_storages_and_copies():
    source, target = torch.ones(3), torch.zeros(3)
    assert private.untyped(source.storage()).data_ptr() == source.data_ptr()
    private.copy_all([target], [source])
    assert target.sum() == 3


def test_module_internals():
    shared = nn.Linear(1, 1)
    assert list(private.children(nn.Sequential(shared, shared))) == ["0", "1"]
    assert [private.wrapped(m) for m in (shared, nn.DataParallel(shared))] == [None, "module"]
    assert private.versions(nn.BatchNorm1d(1).state_dict()) == {"": {"version": 2}}
    assert private.is_norm(nn.SyncBatchNorm(1))
    assert not private.is_norm(shared)
    assert not any(map(private.has_loading_code, [shared, nn.BatchNorm2d(1), nn.LSTM(1, 1)]))
    assert private.has_loading_code(nn.utils.spectral_norm(nn.Linear(1, 1)))
    assert private.has_loading_code(nn.InstanceNorm1d(1))
    shared.register_buffer("unsaved", torch.ones(1), persistent=False)
    assert private.own_tensors(shared).keys() == shared.state_dict().keys()


def test_a_look_before_copying_follows_the_modules_own_hooks():
    layer, seen = nn.LazyLinear(1), []
    model, source = nn.Sequential(layer), nn.Sequential(nn.Linear(3, 1))

    def look(state, prefix):
        seen.append((prefix, layer.weight.shape, state[f"{prefix}weight"].shape))

    with private.before_copying(layer, look):
        model.load_state_dict(source.state_dict())
    model.load_state_dict(source.state_dict())
    assert seen == [("0.", (1, 3), (1, 3))]


def distributed_internals(rank):
    private.default_store().set(f"from {rank}", "here")
    place = private.shard_location("part", 1, 2)
    return (
        private.default_store().get(f"from {1 - rank}"),
        (place.relative_path, place.offset, place.length),
    )


@pytest.mark.skipif(torch.__version__ < "2.5", reason="this torch has no public DTensor")
def test_distributed_internals():
    assert on_ranks(2, distributed_internals) == [
        (b"here", ("part", 1, 2)),
        (b"here", ("part", 1, 2)),
    ]
