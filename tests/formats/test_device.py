"""Overlapped copies to and from a GPU: on a simulated one, and on a real one if there is any."""

import pytest
import torch
from torch import nn

import ckptreg
from support import gpu
from support.runs import assert_same

real = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
pytestmark = pytest.mark.skipif(torch.__version__ < "2.1", reason="a resume overlaps from 2.1 on")


@pytest.fixture
def simulated(monkeypatch):
    return gpu.SimulatedGpu(monkeypatch)


def trained(steps=1, device="cpu"):
    """More tensors than the ring has slots, so that each slot is used again."""
    model = nn.Sequential(*(nn.Linear(256, 256) for _ in range(4))).to(device)
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(steps):
        model(torch.randn(2, 256, device=device)).sum().backward()
        optimizer.step()
    return {"model": model, "optimizer": optimizer}


def saved(directory, state):
    with ckptreg.Checkpointer(directory, state) as ckpt:
        return ckpt.save(0).path


def stored_after_late_update(simulated, directory):
    """What a save stores of a weight whose last update is still queued."""
    weight = (state := trained())["model"][3].weight
    simulated.training.work.append(lambda: weight.data.fill_(5))
    return ckptreg.read(saved(directory, state))["model"]["3.weight"]


def moments_after_resume(directory, device="cpu"):
    ckptreg.Checkpointer(directory, state := trained(0, device)).resume()
    return state["optimizer"].state_dict()["state"]


def odd_tensors(device):
    base = torch.arange(2_200_000, dtype=torch.float32, device=device)  # More than one slot.
    data = {"large": base, "tied": base, "strided": base[::3], "turned": base[:6].view(2, 3).t()}
    return data | {"none": base[:0], "one": base[5], "mask": base[:9] > 3, "half": base[:7].half()}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=real)])
def test_the_file_is_the_same_as_without_overlap(device, tmp_path, monkeypatch):
    monkeypatch.delenv("CKPTREG_OVERLAP", raising=False)
    ckptreg.write(odd_tensors(device), tmp_path / "plain.pth")
    simulated = gpu.SimulatedGpu(monkeypatch) if device == "cpu" else None
    monkeypatch.setenv("CKPTREG_OVERLAP", device)
    ckptreg.write(odd_tensors(device), tmp_path / "x.pth")
    assert (tmp_path / "x.pth").read_bytes() == (tmp_path / "plain.pth").read_bytes()
    assert simulated is None or simulated.most_in_flight == 4


def test_a_save_follows_the_work_that_training_has_queued(simulated, tmp_path):
    assert stored_after_late_update(simulated, tmp_path).eq(5).all()


def test_a_resume_ends_with_every_moment_in_place(simulated, tmp_path):
    saved(tmp_path, state := trained())
    simulated.most_in_flight = 0
    simulated.training.work.append(lambda: None)
    assert_same(moments_after_resume(tmp_path), state["optimizer"].state_dict()["state"])
    assert simulated.most_in_flight == 4
    assert simulated.training.done == 1  # It might have been using the moments' new memory.


def test_moments_wait_on_the_host_if_the_optimizer_has_some(simulated, tmp_path):
    saved(tmp_path, state := trained())
    simulated.most_in_flight = 0
    ckptreg.Checkpointer(tmp_path, state).resume()
    assert simulated.most_in_flight == 0


def test_a_damaged_moment_changes_nothing(simulated, tmp_path):
    path = saved(tmp_path, trained())
    data = bytearray(path.read_bytes())
    data[len(data) * 3 // 4] ^= 1
    path.write_bytes(data)
    with pytest.raises(ckptreg.CorruptCheckpointError, match="checksum"):
        ckptreg.Checkpointer(tmp_path, state := trained(0)).resume(path)
    assert not state["optimizer"].state


@pytest.mark.parametrize(
    ("owner", "wait"),
    [(gpu.Stream, "wait_stream"), (gpu.Event, "synchronize"), (gpu.Stream, "synchronize")],
)
def test_the_simulation_shows_each_missing_wait(owner, wait, simulated, tmp_path, monkeypatch):
    saved(tmp_path / "first", state := trained())
    monkeypatch.setattr(owner, wait, lambda *args: None)
    moments, expected = moments_after_resume(tmp_path / "first"), state["optimizer"].state_dict()
    is_resumed = all(
        torch.equal(moments[number][key], value)
        for number, values in expected["state"].items()
        for key, value in values.items()
    )
    is_saved = bool(stored_after_late_update(simulated, tmp_path / "second").eq(5).all())
    assert (is_saved, is_resumed) == {
        (gpu.Stream, "wait_stream"): (False, True),
        (gpu.Event, "synchronize"): (False, False),
        (gpu.Stream, "synchronize"): (True, False),
    }[owner, wait]


@real
@pytest.mark.parametrize("overlap", ["", "cuda"])
def test_cuda_holds_no_second_copy_in_a_save_or_a_resume(overlap, tmp_path, monkeypatch):
    monkeypatch.setenv("CKPTREG_OVERLAP", overlap)
    state, weights = trained(device="cuda"), 4 * 256 * 257 * 4
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    saved(tmp_path, state)
    assert torch.cuda.max_memory_allocated() - before < weights / 2
    moments = moments_after_resume(tmp_path, "cuda")
    assert torch.cuda.max_memory_allocated() - before < 3.5 * weights  # A model and its moments.
    assert_same(moments, state["optimizer"].state_dict()["state"])
