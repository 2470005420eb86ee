"""Real mmcv 1.x runners around a tiny model. Importing this skips the test where there are none."""

import importlib.util
import logging
import sys
import types

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

pytest.importorskip("mmcv")
if importlib.util.find_spec("torchvision") is None:  # mmcv wants it only for its model zoo.
    sys.modules["torchvision"] = types.ModuleType("torchvision")
runners = pytest.importorskip("mmcv.runner")
importlib.import_module("ckptreg.integrations.mmcv")


class Model(nn.Module):
    CLASSES = ("no", "yes")

    def __init__(self, dropout=0.5):
        super().__init__()
        self.fc1, self.bn, self.head = nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 2)
        self.drop = nn.Dropout(dropout)

    def train_step(self, x, optimizer):
        output = self.head(self.drop(self.bn(self.fc1(x)).relu()))
        loss = nn.functional.cross_entropy(output, (x[:, 0] > 0).long())
        if isinstance(optimizer, dict):
            self.zero_grad()
            loss.backward()
            for one in optimizer.values():
                one.step()
        return {"loss": loss, "log_vars": {"loss": loss.item()}, "num_samples": len(x)}


class Scored(list):
    """A validation set that gives each step the score that it was told to."""

    def evaluate(self, results, logger):
        return {"acc": self.score(), "summary": "text"}


def build(
    work_dir,
    length,
    *,
    by_epoch=True,
    several=False,
    scores=None,
    hooks=(),
    seed=0,
    lr=0.01,
    **hook,
):
    torch.manual_seed(seed)
    model = Model()
    optimizer = torch.optim.AdamW(model.parameters(), lr=lr)
    if several:
        optimizer = {n: torch.optim.Adam(getattr(model, n).parameters()) for n in ("fc1", "head")}
    kind = runners.EpochBasedRunner if by_epoch else runners.IterBasedRunner
    runner = kind(
        model,
        optimizer=optimizer,
        work_dir=str(work_dir),
        logger=logging.getLogger("runner"),
        meta={"seed": seed, "exp_name": "test"},
        **{"max_epochs" if by_epoch else "max_iters": length},
    )
    runner.register_training_hooks(
        lr_config={"policy": "step", "step": [1, 3]},
        optimizer_config=None if several else {},
        checkpoint_config={"type": "ckptreg.MMCVHook", "interval": 1, **hook},
        log_config={"interval": 1, "hooks": [{"type": "TextLoggerHook"}]},
        custom_hooks_config=list(hooks),
    )
    if scores:
        data = Scored([0])
        data.score = lambda: scores[runner.epoch if by_epoch else runner.iter]
        evaluation = runners.EvalHook(
            DataLoader(data), by_epoch=by_epoch, test_fn=lambda model, loader: list(loader)
        )
        runner.register_hook(evaluation, priority="LOW")
    return runner


def run(*arguments, **options):
    return finish(build(*arguments, **options))


def finish(runner, batch_size=4):
    data = torch.randn(16, 4, generator=torch.Generator().manual_seed(0))
    runner.run([DataLoader(data, batch_size=batch_size, shuffle=True)], [("train", 1)])
    return runner
