"""The recorded behaviour of the source projects; `tests/data/README.md` describes it."""

import json
from pathlib import Path

import torch
from torch import nn

DATA = Path(__file__).parents[1] / "data"
PLUGINS = {"swin_apex": "swin", "softgroup_early": "softgroup"}


def cases(folder):
    return sorted(path.name.removesuffix(".json") for path in (DATA / folder).glob("*.json"))


def recorded(folder, case):
    return json.loads((DATA / folder / f"{case}.json").read_text())


def tensors(folder, name):
    return torch.load(DATA / folder / name, weights_only=True)


def plugin_name(record):
    return PLUGINS.get(record["project"], record["project"])


def build_model(description):
    model = nn.Module()
    for layer in description["layers"]:
        *parents, name = layer["name"].split(".")
        owner = model
        for parent in parents:
            if not hasattr(owner, parent):
                owner.add_module(parent, nn.Module())
            owner = getattr(owner, parent)
        if layer["type"] == "parameter":
            owner.register_parameter(name, nn.Parameter(torch.randn(layer["shape"])))
        elif layer["type"] == "buffer":
            dtype = getattr(torch, layer.get("dtype", "float32"))
            owner.register_buffer(name, torch.full(layer["shape"], 7, dtype=dtype))
        else:
            owner.add_module(name, getattr(nn, layer["type"])(*layer["args"]))
        if layer.get("frozen"):
            getattr(owner, name).requires_grad_(False)
    return model


def build_optimizer(description, model):
    """The recorded optimizer, with other options than the file's, so that a resume shows."""
    parameters = dict(model.named_parameters())
    groups = [{"params": [parameters[n] for n in g["params"]]} for g in description["groups"]]
    return getattr(torch.optim, description["type"])(groups, lr=0.5, betas=(0.5, 0.5))


def take_step(model, optimizer):
    optimizer.zero_grad()
    sum(((p - 0.5) ** 2).sum() for p in model.parameters() if p.requires_grad).backward()
    optimizer.step()


class Attributes:
    """State that is an object's attributes, as with timm's schedulers and apex."""

    def __init__(self, **attributes):
        vars(self).update(attributes)

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)
