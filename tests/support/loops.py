"""A training loop that uses every source of randomness that a resume has to get right."""

import random

import numpy as np
import torch
from torch import nn
from torchdata.stateful_dataloader import StatefulDataLoader

import ckptreg


class Augmented(torch.utils.data.Dataset):
    def __len__(self):
        return 12

    def __getitem__(self, index):
        noise = random.random() + np.random.rand() + torch.rand(3)
        return noise + index, index % 2


def seed_all(seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def build(seed, *, device="cpu", stateful=False, wrap=lambda model: model):
    seed_all(seed)
    model = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Dropout(0.5), nn.Linear(8, 2))
    model = wrap(model.to(device))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    kind = StatefulDataLoader if stateful else torch.utils.data.DataLoader
    loader = kind(Augmented(), batch_size=4, shuffle=True)
    state = {"model": model, "optimizer": optimizer, "lr_scheduler": scheduler}
    return {**state, "loader": loader} if stateful else state, loader


def learn(state, batch):
    device = next(state["model"].parameters()).device
    inputs, labels = (tensor.to(device) for tensor in batch)
    state["optimizer"].zero_grad()
    nn.functional.cross_entropy(state["model"](inputs), labels).backward()
    state["optimizer"].step()
    state["lr_scheduler"].step()


def by_epoch(directory, state, loader, until, **options):
    """Train up to an epoch, and give the first that this call trained."""
    with ckptreg.Checkpointer(directory, state, **options) as ckpt:
        first = ckpt.resume().next_step
        for epoch in range(first, until):
            for batch in loader:
                learn(state, batch)
            ckpt.save(epoch)
    return first


def by_iteration(directory, state, loader, until, **options):
    with ckptreg.Checkpointer(directory, state, **options) as ckpt:
        first = step = ckpt.resume().next_step
        while step < until:
            for batch in loader:
                learn(state, batch)
                ckpt.save(step)
                step += 1
                if step == until:
                    break
    return first


def outcome(state):
    return {name: state[name].state_dict() for name in ("model", "optimizer", "lr_scheduler")}
