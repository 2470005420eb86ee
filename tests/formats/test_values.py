"""Values come back as they were stored, or the load is refused."""

import collections
import dataclasses
import datetime
import enum
import fractions
import math
import pathlib
import random
import threading
import types

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

import ckptreg
from support.reference import Attributes
from support.runs import network


def save(directory, state):
    with ckptreg.Checkpointer(directory, state) as ckpt:
        return ckpt.save(0).path


def resume(directory, state):
    with ckptreg.Checkpointer(directory, state) as ckpt:
        return ckpt.resume()


def holding(tensor, *, coded):
    model = nn.Linear(1, 1)
    model.register_buffer("x", tensor)
    if coded:
        model.register_load_state_dict_post_hook(lambda *_: None)
    return model


@pytest.mark.parametrize("coded", [False, True])
@pytest.mark.parametrize(
    ("value", "stored", "live", "survives"),
    [
        (1e6, "float32", "float16", False),
        (-1e300, "float64", "float32", False),
        (1e6, "bfloat16", "float16", False),
        (1e300j, "complex128", "complex64", False),
        (1000, "float32", "float8_e4m3fn", False),
        (0.5, "float32", "int64", False),
        (math.nan, "float32", "int32", False),
        (2**24 + 1, "int64", "float32", False),
        (2**53 + 1, "int64", "float64", False),
        (300, "int64", "uint8", False),
        (-1, "int8", "uint8", False),
        (2, "int64", "bool", False),
        (0.1, "float32", "float16", True),
        (1e-30, "float32", "float16", True),
        (65510, "float32", "float16", True),
        (-math.inf, "float32", "float16", True),
        (math.nan, "float64", "bfloat16", True),
        (3, "float32", "int64", True),
        (3, "int64", "float16", True),
        (1, "uint8", "bool", True),
        (2, "float32", "complex64", True),
    ],
)
def test_a_cast_may_round_and_do_nothing_else(value, stored, live, survives, coded, tmp_path):
    if not hasattr(torch, live):
        pytest.skip(f"this torch has no {live}")
    tensor = torch.tensor([0, value], dtype=getattr(torch, stored))
    model = holding(torch.zeros(2).to(getattr(torch, live)), coded=coded)
    torch.save(holding(tensor, coded=False).state_dict(), path := tmp_path / "x.pth")
    if survives:
        ckptreg.load_weights(model, path)
        torch.testing.assert_close(model.x, tensor.to(model.x.dtype), equal_nan=True)
        return
    before = model.weight.clone()
    for options in ({}, {"dry_run": True}, {"strict": False}):
        with pytest.raises(ckptreg.MismatchError, match="'x' has the .* which would become"):
            ckptreg.load_weights(model, path, **options)
    assert torch.equal(model.weight, before)
    assert not model.x.view(torch.uint8).any()


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("base", [object, nn.Module])
@pytest.mark.filterwarnings("ignore:.*lose precision")
def test_code_that_copies_by_hand_cannot_overflow_a_value(base, nested, tmp_path):
    class Average(base):
        def __init__(self, value):
            super().__init__()
            self.value = value

        def state_dict(self):
            return {"x": [self.value] if nested else self.value}

        def load_state_dict(self, state, strict=True):
            self.value.copy_(state["x"][0] if nested else state["x"])

    save(tmp_path, {"average": Average(torch.tensor([1e6]))})
    with pytest.raises(ckptreg.MismatchError, match="would become inf"):
        resume(tmp_path, {"average": (live := Average(torch.ones(1).half()))})
    assert live.value == 1


def test_a_mask_that_overflowed_in_the_model_too_is_no_change():
    source, model = (holding(torch.tensor([0, -1e9]), coded=False) for _ in range(2))
    assert ckptreg.load_weights(model.half(), source.state_dict()).coverage == 1


def test_tensors_come_back_on_the_device_of_their_live_twins(tmp_path):
    def build(device):
        ones = torch.ones(2, device=device)
        return Attributes(by_name={"a": ones}, recent=collections.deque([ones]), host=torch.ones(1))

    save(tmp_path, {"x": build("cpu")})
    resume(tmp_path, {"x": (live := build("meta"))})
    assert (live.by_name["a"].is_meta, live.recent[0].is_meta, live.host.is_meta) == (1, 1, 0)


class Phase(enum.Enum):
    WARM, HOT = 1, 2


Point = collections.namedtuple("Point", "x y")


class Table(dict):
    pass


class Recent(list):
    def __init__(self, limit):
        super().__init__(range(limit))
        self.limit = limit

    def __repr__(self):
        return f"{self.limit} of {list(self)}"


@dataclasses.dataclass(frozen=True, slots=True)
class Record:
    phase: Phase
    score: float


class Tracker:
    def __init__(self, seen):
        self.seen = seen

    def __eq__(self, other):
        return vars(self) == vars(other)


@pytest.mark.parametrize("twin", [False, True])
@pytest.mark.parametrize(
    "make",
    [
        Phase,
        Recent,
        lambda n: {Phase(n): {pathlib.Path(f"{n}"): n}},
        lambda n: frozenset([Phase(n)]),
        lambda n: [Point(n, Point(n, n))],
        lambda n: Table(a=Table(b=n)),
        lambda n: collections.defaultdict(list, a=[n]),
        lambda n: types.SimpleNamespace(a=n),
        lambda n: bytearray([n]),
        lambda n: Record(Phase(n), n / 2),
        lambda n: Tracker([Tracker(n)]),
        lambda n: datetime.datetime(2020, 1, n, tzinfo=datetime.timezone.utc),
        lambda n: (range(n), fractions.Fraction(n, 3)),
    ],
)
def test_a_value_comes_back_with_its_class(make, twin, tmp_path):
    path = save(tmp_path, {"x": Attributes(value=make(2))})
    resume(tmp_path, {"x": (live := Attributes(value=make(1) if twin else None))})
    assert (live.value, type(live.value)) == (make(2), type(make(2)))
    assert isinstance(live.value, Tracker) or repr(live.value) == repr(make(2))
    if torch.__version__ >= "2.6":
        assert "x" in torch.load(path, weights_only=True)


@pytest.mark.parametrize("twin", [False, True])
def test_generators_in_an_objects_state_go_on(twin, tmp_path):
    np = pytest.importorskip("numpy")

    def build(seed):
        made = [random.Random(seed), np.random.default_rng(seed), np.random.RandomState(seed)]
        return Attributes(generators=made)

    save(tmp_path, {"x": (source := build(1))})
    resume(tmp_path, {"x": (live := build(2) if twin else Attributes())})
    assert [g.random() for g in live.generators] == [g.random() for g in source.generators]


class Guarded:
    calls = []

    def __setstate__(self, state):
        self.calls.append(state)
        vars(self).update(state)


def test_a_file_cannot_choose_code_to_run(tmp_path):
    (guarded := Guarded()).size = 3
    save(tmp_path, {"x": Attributes(value=guarded)})
    with pytest.raises(ckptreg.MismatchError, match="only if the live state has one"):
        resume(tmp_path, {"x": Attributes(value=None)})
    assert Guarded.calls == []
    resume(tmp_path, {"x": (live := Attributes(value=Guarded()))})
    assert live.value.size == 3


def test_an_object_of_another_class_does_not_stay_in_silence(tmp_path):
    torch.save({"x": {"value": Tracker(1)}}, tmp_path / "step_0.pth")
    with pytest.raises(ckptreg.MismatchError, match=r"x\['value'\] .* is a .*Tracker"):
        resume(tmp_path, {"x": Attributes(value="another")})


def test_a_function_that_training_replaced_is_pointed_out(tmp_path):
    save(tmp_path, {"x": Attributes(curve=math.cos)})
    with pytest.warns(ckptreg.CheckpointWarning, match="was the function 'cos'.* stays 'sin'"):
        resume(tmp_path, {"x": Attributes(curve=math.sin)})


@pytest.mark.parametrize("value", [threading.Lock(), object(), iter([1]), nn.Linear(1, 1)])
def test_what_could_not_come_back_is_refused_at_the_save(value, tmp_path):
    with pytest.raises(ckptreg.ConfigError, match=r"x\['value'\] cannot be stored"):
        save(tmp_path, {"x": Attributes(value=value)})


class Warmup(lr_scheduler.LRScheduler):
    def __init__(self, optimizer):
        self.after = lr_scheduler.StepLR(optimizer, 2)
        super().__init__(optimizer)

    def get_lr(self):
        if self.last_epoch > 0:
            self.after.step()
        return self.after.get_last_lr()


@pytest.mark.filterwarnings("ignore:.*lr_scheduler.step")
@pytest.mark.parametrize("ours", [False, True])
def test_a_scheduler_inside_a_scheduler_goes_on_with_the_live_optimizer(ours, tmp_path):
    def build():
        optimizer = torch.optim.SGD((model := network()).parameters(), lr=0.1)
        return {"model": model, "optimizer": optimizer, "scheduler": Warmup(optimizer)}

    def rates(state):
        for _ in range(3):
            state["scheduler"].step()
            yield state["optimizer"].param_groups[0]["lr"]

    source, state = build(), build()
    list(rates(source))
    if ours:
        save(tmp_path, source)
    else:
        torch.save({k: v.state_dict() for k, v in source.items()}, tmp_path / "step_0.pth")
    resume(tmp_path, state)
    assert state["scheduler"].after.optimizer is state["optimizer"]
    assert list(rates(state)) == list(rates(source))


class Halved(torch.Tensor):
    """A tensor that keeps its values in another form, as torchao's do."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, halves, factor):
        return torch.Tensor._make_wrapper_subclass(cls, halves.shape)

    def __init__(self, halves, factor):
        self.halves, self.factor = halves, factor

    def __tensor_flatten__(self):
        return ["halves"], self.factor

    @staticmethod
    def __tensor_unflatten__(inner, factor, size, stride):
        return Halved(inner["halves"], factor)

    @classmethod
    def __torch_dispatch__(cls, function, kinds, args=(), kwargs=None):
        inner = function(*(a.halves if isinstance(a, cls) else a for a in args), **(kwargs or {}))
        return args[0] if function is torch.ops.aten.copy_.default else cls(inner, args[0].factor)


def test_a_tensor_subclass_comes_back_from_its_parts(tmp_path):
    def build(value):
        return holding(Halved(torch.full((2,), value), 2), coded=False)

    save(tmp_path, {"model": build(3.0), "x": Attributes(moment=Halved(torch.ones(2), 4))})
    state = {"model": build(0.0), "x": Attributes()}
    ckptreg.load_weights(state["model"], tmp_path / "latest.pth", dry_run=True)
    assert state["model"].x.halves.tolist() == [0, 0]
    resume(tmp_path, state)
    assert state["model"].x.halves.tolist() == [3, 3]
    assert (state["x"].moment.halves.tolist(), state["x"].moment.factor) == ([1, 1], 4)
