"""Warm-start, train, get killed, resume by itself, and show what was kept. Run: `make demo`."""

from __future__ import annotations

import multiprocessing
import shutil
from multiprocessing.synchronize import Event
from pathlib import Path

import torch
from sklearn.datasets import load_digits
from torch import nn

import ckptreg

FOLDER = Path("runs/demo")
EPOCHS, KILLED_AFTER = 20, 11
PLUGINS = [
    {"type": "softgroup", "save_freq": 10},
    {"type": "keep_best", "metric": "accuracy", "mode": "max"},
]


def digits() -> tuple[torch.Tensor, torch.Tensor]:
    images, labels = load_digits(return_X_y=True)
    return torch.tensor(images, dtype=torch.float32) / 16, torch.tensor(labels)


def network(classes: int) -> nn.Module:
    model = nn.Sequential()
    model.body = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Dropout(0.2), nn.Linear(64, 32))
    model.act = nn.ReLU()
    model.head = nn.Linear(32, classes)
    return model


def train_epoch(
    model: nn.Module, optimizer: torch.optim.Optimizer, images: torch.Tensor, labels: torch.Tensor
) -> None:
    model.train()
    for batch in torch.randperm(len(images)).split(64):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
        optimizer.step()


def pretrain() -> None:
    """Somebody else's model, with another head: it tells odd digits from even ones."""
    (images, labels), model = digits(), network(classes=2)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(3):
        train_epoch(model, optimizer, images[:1400], labels[:1400] % 2)
    torch.save({"state_dict": nn.DataParallel(model).state_dict()}, FOLDER / "pretrained.pth")


def job(halfway: Event | None = None) -> None:
    """The training script. The first start and the one after the kill run the same code."""
    torch.set_num_threads(1)
    torch.manual_seed(0)
    (images, labels), model = digits(), network(classes=10)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    state = {"model": model, "optimizer": optimizer}

    with ckptreg.Checkpointer(FOLDER / "run", state, plugins=PLUGINS) as ckpt:
        resumed = ckpt.resume(init_from=FOLDER / "pretrained.pth")
        print("Resumed from" if resumed.path else "Warm start from", resumed.report, flush=True)
        for epoch in range(resumed.next_step, EPOCHS + 1):
            train_epoch(model, optimizer, images[:1400], labels[:1400])
            accuracy = (model.eval()(images[1400:]).argmax(1) == labels[1400:]).float().mean()
            ckpt.save(epoch, metrics={"accuracy": accuracy})
            print(f"  epoch {epoch:2}  accuracy {accuracy:.3f}", flush=True)
            if halfway and epoch == KILLED_AFTER:
                halfway.set()

        print("\nWhat was kept, and why:")
        for verdict in ckpt.explain():
            name, score = Path(verdict.checkpoint.path).name, verdict.checkpoint.metrics["accuracy"]
            print(f"  {name:13} accuracy {score:.3f}  {', '.join(verdict.reasons)}")


def main() -> None:
    if FOLDER.exists():
        shutil.rmtree(FOLDER)
    FOLDER.mkdir(parents=True)
    torch.manual_seed(0)
    pretrain()

    processes = multiprocessing.get_context("spawn")
    halfway = processes.Event()
    first = processes.Process(target=job, args=[halfway])
    first.start()
    while not halfway.wait(1):
        if not first.is_alive():
            raise SystemExit("The job failed before it could be killed.")
    first.kill()
    first.join()
    print("\nKilled without warning. Starting the same job again.\n")
    job()


if __name__ == "__main__":
    main()
