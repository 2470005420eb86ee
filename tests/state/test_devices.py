"""Devices other than the CPU. There is no GPU here, so CPU generators stand in for theirs."""

import random

import pytest
import torch
from torch import nn

import ckptreg
from ckptreg._state.snapshot import packed_buffers
from support.reference import Attributes
from support.runs import assert_same, python, training


class Gpus:
    """The calls of `torch.cuda` or `torch.xpu`, which queue their work until the backend starts."""

    def __init__(self, monkeypatch, kind, *, count=2, current=0, started=True):
        self.generators = [torch.Generator().manual_seed(number) for number in range(count)]
        self.started, self.queued, self.queued_seed = started, [], None
        calls = {
            "is_available": lambda: True,
            "is_initialized": lambda: self.started,
            "init": self.start,
            "device_count": lambda: count,
            "current_device": lambda: current,
            "get_rng_state_all": lambda: [each.get_state() for each in self.generators],
            "set_rng_state": self.set_state,
        }
        for name, call in calls.items():
            monkeypatch.setattr(getattr(torch, kind), name, call)

    def set_state(self, state, device):
        if self.started:
            self.generators[device].set_state(state)
        else:
            self.queued.append((state, device))

    def start(self):
        if not self.started:
            self.started = True
            for call in self.queued:
                self.set_state(*call)
            for generator in self.generators:  # torch runs a queued seed after all other calls.
                generator.manual_seed(7)

    def draw(self, device):
        self.start()
        return torch.rand(3, generator=self.generators[device])


@pytest.mark.parametrize("kind", [kind for kind in ("cuda", "xpu") if hasattr(torch, kind)])
@pytest.mark.parametrize(
    "later", [{"current": 1}, {"current": 0}, {"count": 1}, {"current": 2, "count": 4}]
)
@pytest.mark.parametrize("started", [True, False])
def test_a_generator_follows_the_job_to_another_gpu(kind, later, started, monkeypatch, tmp_path):
    state, gpus = {"model": nn.Linear(2, 2)}, Gpus(monkeypatch, kind, current=1)
    gpus.draw(1)
    with ckptreg.Checkpointer(tmp_path, state) as ckpt:
        ckpt.save(0)
        expected = gpus.draw(1)
        gpus = Gpus(monkeypatch, kind, started=started, **later)
        ckpt.resume()
    assert_same(gpus.draw(later.get("current", 0)), expected)


def test_tensors_come_back_on_the_device_of_the_live_ones(tmp_path):
    def build(device):
        state, one = training(), torch.ones((), device=device)
        state["optimizer"].param_groups[0]["lr"] = one / 10
        return {**state, "average": Attributes(value=one, nested={"values": [one + 1]})}

    with ckptreg.Checkpointer(tmp_path, build("cpu")) as ckpt:
        ckpt.save(0)
    ckptreg.Checkpointer(tmp_path, state := build("meta")).resume()  # It stands in for a GPU.
    assert state["optimizer"].param_groups[0]["lr"].is_meta
    assert state["average"].value.is_meta
    assert state["average"].nested["values"][0].is_meta


def test_the_mps_generator_is_saved(monkeypatch, tmp_path):
    generator, state = torch.Generator(), training()
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.mps, "get_rng_state", generator.get_state)
    monkeypatch.setattr(torch.mps, "set_rng_state", generator.set_state)
    with ckptreg.Checkpointer(tmp_path, state) as ckpt:
        ckpt.save(0)
        expected = torch.rand(3, generator=generator)
        ckpt.resume()
        assert_same(torch.rand(3, generator=generator), expected)
        monkeypatch.undo()
        with pytest.warns(ckptreg.CheckpointWarning, match="used mps.*not exact"):
            ckpt.resume()


@pytest.mark.parametrize("seed", range(5))
def test_snapshot_buffers_are_separate_and_waste_little_to_torchs_rounding(seed):
    chance = random.Random(seed)
    # Sizes just over a power of two are the worst for torch's pinned allocator.
    counts = [2 ** chance.randrange(19) + 1 for _ in range(chance.randrange(1, 60))]
    tensors = [torch.full((n, 2), i, dtype=torch.int32).t() for i, n in enumerate(counts)]
    tensors += [torch.ones(()), torch.ones(0, 3), torch.ones(3, dtype=torch.bool)]
    buffers = packed_buffers(tensors, pin_memory=False)
    for buffer, tensor in zip(buffers, tensors, strict=True):
        buffer.copy_(tensor)
    assert_same(buffers, tensors)
    storages = {buffer.untyped_storage().data_ptr(): buffer for buffer in buffers}
    sizes = [buffer.untyped_storage().nbytes() for buffer in storages.values()]
    needed = sum(tensor.numel() * tensor.element_size() for tensor in tensors)
    assert sum(sizes) <= needed * 8 / 7 + 2**21


def test_nearly_all_of_a_transformers_state_fits_the_slabs():
    with torch.device("meta"):
        tensors = list(nn.TransformerEncoderLayer(96, 2, 384).parameters()) * 12 * 3
    buffers = packed_buffers(tensors, pin_memory=False)
    alone = [b.numel() for b in buffers if b.untyped_storage().nbytes() == 4 * b.numel()]
    assert sum(alone) < 0.05 * sum(tensor.numel() for tensor in tensors)


LAZY = """
import sys, torch, torch._lazy.ts_backend, ckptreg
torch._lazy.ts_backend.init()
model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Linear(3, 3))
expected = {key: value.clone() for key, value in model.state_dict().items()}
with ckptreg.Checkpointer(sys.argv[1], {"model": model.to("lazy")}, background=True) as ckpt:
    path = ckpt.save(0).path
stored = ckptreg.read(path)["model"]
assert all(torch.equal(stored[key], value) for key, value in expected.items())
"""


@pytest.mark.slow
def test_a_snapshot_keeps_tensors_apart_on_a_device_without_pointers(tmp_path):
    python(LAZY, tmp_path)


MOMENTS = """
import gc, sys, torch, torch._lazy.ts_backend, ckptreg
torch._lazy.ts_backend.init()
copies = []

class Counted(torch.optim.SGD):
    def __setstate__(self, state):  # torch calls this once it has made the new moments.
        tensors = [each for each in gc.get_objects() if type(each) is torch.Tensor]
        copies.append(sum(t.device.type == "lazy" and t.shape == (7,) for t in tensors))
        super().__setstate__(state)

class Picky:
    refuses = False
    def state_dict(self): return {"refused": not self.refuses}
    def load_state_dict(self, state): assert not (self.refuses and state["refused"])

def moment():
    return optimizer.state[model.weight]["history"][0]

model, picky = torch.nn.Linear(2, 2).to("lazy"), Picky()
optimizer = Counted(model.parameters(), lr=0.1)
optimizer.state[model.weight]["history"] = [torch.ones(7, device="lazy")]
with ckptreg.Checkpointer(sys.argv[1], {"model": model, "opt": optimizer, "picky": picky}) as ckpt:
    ckpt.save(0)
    moment().add_(1)
    picky.refuses = True
    try:
        ckpt.resume()
    except ckptreg.MismatchError as error:
        assert "'picky' refused" in str(error)
    assert (moment().device.type, moment().tolist()) == ("lazy", [2] * 7)
    picky.refuses = False
    ckpt.resume()
    assert (moment().device.type, moment().tolist()) == ("lazy", [1] * 7)
assert copies == [1, 1, 1], copies  # The refused load, its undo, and the load that succeeds.
"""


def test_a_device_never_holds_the_old_moments_beside_the_stored_ones(tmp_path):
    python(MOMENTS, tmp_path)  # torch's lazy device stands in for a GPU.


INTERRUPTED = """
import gc, sys, torch, torch._lazy.ts_backend, ckptreg
from torch.overrides import TorchFunctionMode
torch._lazy.ts_backend.init()

class SmallDevice(TorchFunctionMode):
    "It has room for three moments, and the move of a given number fails."
    def __init__(self, number, error): self.left, self.error = number, error
    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if function.__name__ == "to" and result is not args[0] and result.shape == (7,):
            self.left -= 1
            if self.left == 0:
                raise self.error()
            tensors = [each for each in gc.get_objects() if type(each) is torch.Tensor]
            if sum(t.device.type == "lazy" and t.shape == (7,) for t in tensors) > 3:
                raise MemoryError()
        return result

def moments():
    return [entry["history"] for entry in optimizer.state.values()]

model = torch.nn.ParameterList(torch.ones(2) for _ in range(3)).to("lazy")
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for parameter in model:
    optimizer.state[parameter]["history"] = torch.ones(7).to("lazy")
with ckptreg.Checkpointer(sys.argv[1], {"model": model, "opt": optimizer}) as ckpt:
    ckpt.save(0)
    [moment.add_(1).shape for moment in moments()]
    for error in (KeyboardInterrupt, MemoryError):
        for number in range(1, 7):  # Three old moments go to the host, and three new ones leave it.
            try:
                with SmallDevice(number, error):
                    ckpt.resume()
            except (KeyboardInterrupt, ckptreg.MismatchError):
                found = [(moment.device.type, moment.tolist()) for moment in moments()]
                assert found == [("lazy", [2] * 7)] * 3, (error, number, found)
            else:
                raise AssertionError(number)
"""


def test_a_load_that_fails_halfway_leaves_room_for_the_old_moments(tmp_path):
    python(INTERRUPTED, tmp_path)


AVERAGE = """
import sys, torch, torch._lazy.ts_backend, ckptreg
from torch.overrides import TorchFunctionMode
torch._lazy.ts_backend.init()

class Average:
    def __init__(self, load): self.values, self.load = torch.ones(2**15).to("lazy"), load
    def state_dict(self): return {"values": self.values}
    def load_state_dict(self, state): self.load(self, state["values"])

class Picky:
    refuses = False
    def state_dict(self): return {"refused": not self.refuses}
    def load_state_dict(self, state): assert not (self.refuses and state["refused"])

class Copies(TorchFunctionMode):
    count = 0
    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if function.__name__ in ("to", "clone", "__deepcopy__") and result is not args[0]:
            self.count += result.device.type == "lazy" and result.numel() == 2**15
        return result

loads = {
    "keeps": lambda self, values: setattr(self, "values", values),
    "copies": lambda self, values: self.values.copy_(values),
    "clears": lambda self, values: setattr(self, "values", self.values.zero_() + values),
}
for name, load in loads.items():
    average, picky = Average(load), Picky()
    state = {"model": torch.nn.Linear(2, 2), "average": average, "picky": picky}
    with ckptreg.Checkpointer(f"{sys.argv[1]}/{name}", state) as ckpt:
        ckpt.save(0)
        average.values.add_(1)
        picky.refuses = True
        try:
            ckpt.resume()
        except ckptreg.MismatchError as error:
            assert "'picky' refused" in str(error)
        assert (average.values.device.type, {*average.values.tolist()}) == ("lazy", {2}), name
        picky.refuses = False
        with Copies() as copies:
            ckpt.resume()
        assert copies.count == 1, (name, copies.count)  # Only the stored values.
        assert (average.values.device.type, {*average.values.tolist()}) == ("lazy", {1}), name
"""


def test_an_objects_backup_waits_on_the_cpu(tmp_path):
    python(AVERAGE, tmp_path)
