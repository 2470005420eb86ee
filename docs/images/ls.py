"""Draws ls.svg from the real output of `ckptreg ls`: python docs/images/ls.py"""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from rich.console import Console
from rich.text import Text
from torch import nn

import ckptreg

PLUGINS = [
    {"type": "keep_last", "n": 2},
    {"type": "keep_every", "n": 10},
    {"type": "keep_best", "metric": "accuracy", "mode": "max", "k": 2},
]


def train(directory):
    """A small classifier on noisy labels, which it learns and then overfits."""
    torch.manual_seed(0)
    inputs = torch.randn(3000, 32)
    labels = (inputs @ torch.randn(32, 10) + 2 * torch.randn(3000, 10)).argmax(1)
    model = nn.Sequential(nn.Linear(32, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU())
    model.append(nn.Linear(512, 10))
    optimizer = torch.optim.AdamW(model.parameters(), lr=6e-4)
    state = {"model": model, "optimizer": optimizer}
    with ckptreg.Checkpointer(directory, state, plugins=PLUGINS) as checkpointer:
        for epoch in range(1, 39):
            for batch in torch.randperm(1000).split(200):
                optimizer.zero_grad()
                loss = nn.functional.cross_entropy(model(inputs[batch]), labels[batch])
                loss.backward()
                optimizer.step()
            right = model(inputs[1000:]).argmax(1) == labels[1000:]
            accuracy = round(100 * right.float().mean().item(), 1)
            checkpointer.save(epoch, {"accuracy": accuracy, "loss": round(loss.item(), 3)})
            if epoch == 5:
                checkpointer.pin(epoch)


with tempfile.TemporaryDirectory() as folder:
    train(Path(folder, "runs/a"))
    output = subprocess.run(
        [sys.executable, "-m", "ckptreg", "ls", "runs/a"],
        cwd=folder,
        env={**os.environ, "FORCE_COLOR": "1", "NO_COLOR": "", "TERM": "xterm", "COLUMNS": "80"},
        capture_output=True,
        encoding="utf-8",
        check=True,
    ).stdout
console = Console(record=True, width=80)
console.print(
    Text.assemble(("$ ", "dim"), "ckptreg ls runs/a"), Text.from_ansi(output), sep="\n", end=""
)
# Without rich's web fonts, so that looking at the picture fetches nothing.
picture = re.sub(
    r"@font-face \{.*?\}", "", console.export_svg(title="", unique_id="ls"), flags=re.S
)
Path(__file__).with_suffix(".svg").write_text(picture, encoding="utf-8")
