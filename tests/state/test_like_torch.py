"""Whatever ``torch.save`` and ``load_state_dict`` resume, ckptreg resumes, and bit for bit."""

import io
import random

import pytest
import torch
from torch import nn, optim
from torch.nn.utils import parametrizations, prune

import ckptreg
from support.runs import assert_same
from support.schedules import SCHEDULERS, WarmUp, advance

WIDTH = 4


class Through(nn.Module):
    """Gives a layer the input that it needs, and takes a batch of vectors from its output."""

    def __init__(self, layer, call):
        super().__init__()
        self.layer, self.call = layer, call

    def forward(self, x):
        return self.call(self.layer, x).reshape(x.shape)


def linear():
    return nn.Linear(WIDTH, WIDTH)


def tied():
    first, second = linear(), linear()
    second.weight = first.weight
    return nn.Sequential(first, second)


def convolution():
    layer = nn.Conv2d(2, 2, 3, padding=1).to(memory_format=torch.channels_last)
    return Through(layer, lambda layer, x: layer(x.reshape(-1, 2, 2, 1)))


def with_unused():
    layer = linear()
    layer.unused = nn.Parameter(torch.ones(2))
    return layer


LAYERS = {
    "linear": linear,
    "tied": tied,
    "reused": lambda: nn.Sequential(*[linear()] * 2),
    "frozen": lambda: linear().requires_grad_(False),
    "unused": with_unused,
    "lazy": lambda: nn.LazyLinear(WIDTH),
    "dropout": lambda: nn.Dropout(0.3),
    "batch_norm": lambda: nn.BatchNorm1d(WIDTH, momentum=None),
    "layer_norm": lambda: nn.LayerNorm(WIDTH),
    "prelu": nn.PReLU,
    "convolution": convolution,
    "lstm": lambda: Through(nn.LSTM(WIDTH, WIDTH), lambda layer, x: layer(x)[0]),
    "attention": lambda: Through(nn.MultiheadAttention(WIDTH, 2), lambda m, x: m(x, x, x)[0]),
    "embedding": lambda: Through(nn.Embedding(WIDTH, WIDTH), lambda m, x: x + m(x.argmax(1))),
    "weight_norm": lambda: nn.utils.weight_norm(linear()),
    "spectral_norm": lambda: parametrizations.spectral_norm(linear()),
    "old_spectral_norm": lambda: nn.utils.spectral_norm(linear()),
    "orthogonal": lambda: parametrizations.orthogonal(linear()),
    "pruned": lambda: prune.random_unstructured(linear(), "weight", 0.3),
    "double": lambda: Through(linear().double(), lambda m, x: m(x.double()).float()),
    "complex": lambda: Through(
        nn.Linear(WIDTH, WIDTH, dtype=torch.cfloat), lambda m, x: m(x + 0j).real
    ),
}
OPTIMIZERS = [
    ("SGD", {}),
    ("SGD", {"momentum": 0.9, "nesterov": True}),
    ("Adam", {"amsgrad": True}),
    ("AdamW", {"foreach": True}),
    ("RMSprop", {"centered": True, "momentum": 0.5, "eps": 0.01}),
    ("LBFGS", {"max_iter": 2}),
    *((name, {}) for name in ["Adagrad", "Adadelta", "Adamax", "NAdam", "RAdam", "ASGD", "Rprop"]),
    *([("Adafactor", {})] if hasattr(optim, "Adafactor") else []),
]
# These take real parameters of one dtype only, and LBFGS also needs contiguous gradients.
CANNOT_TRAIN = {"LBFGS": ("complex", "double", "convolution"), "Adafactor": ("complex", "double")}
if torch.__version__ < "2.1":
    CANNOT_TRAIN["Adam"] = ("complex",)  # With amsgrad.
SCHEDULES = {
    **SCHEDULERS,
    "plateau": lambda o, _: optim.lr_scheduler.ReduceLROnPlateau(o, patience=0),
    "none": lambda o, _: None,
}


def build(case, seed):
    """The run that a case number stands for. Each optimizer and schedule comes up in turn."""
    draw = random.Random(case)
    torch.manual_seed(seed)
    kind, options = OPTIMIZERS[case % len(OPTIMIZERS)]
    schedule = list(SCHEDULES)[(case + case // len(SCHEDULES)) % len(SCHEDULES)]
    names = [name for name in LAYERS if name not in CANNOT_TRAIN.get(kind, ())]
    model = nn.Sequential(linear(), *(LAYERS[name]() for name in draw.sample(names, 3)))
    model(torch.randn(3, WIDTH))
    parameters = list(model.parameters())
    draw.shuffle(parameters)
    cut = len(parameters) if kind == "LBFGS" else draw.randint(1, len(parameters))
    groups = [{"params": parameters[:cut]}, {"params": parameters[cut:], "lr": 0.003}]
    optimizer = getattr(optim, kind)([g for g in groups if g["params"]], lr=0.01, **options)
    state = {"model": model, "optimizer": optimizer, "scheduler": SCHEDULES[schedule](optimizer, 0)}
    return {name: value for name, value in state.items() if value is not None}


def train(state, steps):
    def loss():
        state["optimizer"].zero_grad()
        (value := state["model"](torch.randn(3, WIDTH)).tanh().square().mean()).backward()
        return value

    for step in steps:
        torch.manual_seed(step)
        state["optimizer"].step(loss)
        if "scheduler" in state:
            advance(state["scheduler"], step)
    return [state[name].state_dict() for name in ("model", "optimizer")]


def is_inexact_in_torch(state):
    """torch's own load leaves an inner scheduler driving a copy of the optimizer, and casts the
    float32 scalars that NAdam and ASGD keep to their parameter's dtype."""
    mixed = any(parameter.dtype != torch.float32 for parameter in state["model"].parameters())
    keeps_scalars = isinstance(state["optimizer"], optim.NAdam | optim.ASGD)
    return isinstance(state.get("scheduler"), WarmUp) or (mixed and keeps_scalars)


@pytest.mark.filterwarnings("ignore::UserWarning:torch", "ignore::FutureWarning")
@pytest.mark.parametrize(
    "case", [*range(28), *(pytest.param(case, marks=pytest.mark.slow) for case in range(28, 140))]
)
def test_a_resume_ends_where_torchs_own_does(case, tmp_path):
    draw = random.Random(-case)
    stop, background, late = draw.randint(0, 5), draw.random() < 0.3, draw.random() < 0.5
    old = build(case, seed=1)
    if late:
        train(old, range(stop))
    with ckptreg.Checkpointer(tmp_path, old, background=background) as ckpt:
        if not late:
            train(old, range(stop))
        ckpt.save(stop - 1 if stop else 0)
    torch.save({name: value.state_dict() for name, value in old.items()}, file := io.BytesIO())

    ours = build(case, seed=2)
    with ckptreg.Checkpointer(tmp_path, ours) as ckpt:
        ckpt.resume()
    result = train(ours, range(stop, stop + 3))
    assert_same(result, train(old, range(stop, stop + 3)))
    if is_inexact_in_torch(old):
        return

    theirs = build(case, seed=2)
    for name, state in torch.load(io.BytesIO(file.getvalue()), weights_only=False).items():
        theirs[name].load_state_dict(state)
    assert_same(result[0], train(theirs, range(stop, stop + 3))[0])
