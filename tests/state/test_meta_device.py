import pytest
import torch
from torch import nn

import ckptreg
from support.commands import in_an_empty_directory  # noqa: F401

pytestmark = pytest.mark.skipif(not hasattr(torch.utils, "swap_tensors"), reason="old torch")


def network(device="cpu", *, tied=True):
    with torch.device(device):
        model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4))
    if tied:
        model[2].weight = model[0].weight
    return model.eval()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_warm_start_keeps_ties_dtypes_and_the_optimizers_parameters(dtype):
    source, model = network(), network("meta").to(dtype)
    torch.save({k: v for k, v in source.state_dict().items() if k != "0.weight"}, "a.pth")
    model[0].bias.requires_grad_(False).note = "kept"
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    with ckptreg.Checkpointer("run", {"model": model, "optimizer": optimizer}) as checkpointer:
        checkpointer.resume(init_from="a.pth")
    x = torch.randn(2, 4, dtype=dtype)
    assert torch.equal(model(x), source.to(dtype)(x))
    assert model[0].weight is model[2].weight
    assert (model[0].bias.requires_grad, model[0].bias.note) == (False, "kept")
    model(x).sum().backward()
    optimizer.step()
    assert not torch.equal(model[0].weight, source[0].weight)


def test_the_model_shares_memory_with_nothing():
    state = network().state_dict()
    torch.save(state, "a.pth")
    for source in (state, "a.pth"):
        ckptreg.load_weights(model := network("meta", tied=False), source)
        assert (
            len({w.data_ptr() for w in (model[0].weight, model[2].weight, state["0.weight"])}) == 3
        )


def test_what_would_stay_empty_is_refused_and_nothing_changes():
    model, state = network("meta"), network().state_dict()
    ckptreg.load_weights(model, state, dry_run=True)
    with pytest.raises(ckptreg.MismatchError, match="to_empty"):
        ckptreg.load_weights(model, state, purpose="resume")
    with pytest.raises(ckptreg.MismatchError, match="would become inf"):
        ckptreg.load_weights(model.half(), {**state, "1.running_var": torch.full([4], 1e9)})
    model.register_buffer("table", torch.ones(2, device="meta"), persistent=False)
    with pytest.raises(ckptreg.MismatchError, match="nothing for 'table'"):
        ckptreg.load_weights(model, state)
    assert all(value.is_meta for value in model.state_dict().values())
    with pytest.warns(ckptreg.CheckpointWarning, match="'table'"):
        ckptreg.load_weights(model, state, strict=False)
    assert not any(value.is_meta for value in model.state_dict().values())


def test_a_modules_own_loading_code_runs_and_can_be_undone():
    def swap(module, state, prefix, *_):
        state["1.weight"], state["1.bias"] = state["1.bias"], state["1.weight"]

    def refuse(*_):
        raise ValueError("no")

    model = network("meta")
    torch.save(network().state_dict(), "a.pth")
    with model[2].register_load_state_dict_pre_hook(refuse), pytest.raises(ckptreg.MismatchError):
        ckptreg.load_weights(model, "a.pth")
    assert all(value.is_meta for value in model.state_dict().values())
    model[1].register_load_state_dict_pre_hook(swap)
    assert ckptreg.load_weights(model, "a.pth", purpose="eval").coverage == 1
    assert (model[1].weight.tolist(), model[1].bias.tolist()) == ([0] * 4, [1] * 4)
