"""The workload, and a fair way to time things on it."""

from __future__ import annotations

import os
import random
import re
import shutil
import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

# Gigabytes of weights and AdamW state -> the width and depth that come to about that.
SIZES = {0.05: (256, 5), 0.5: (768, 6), 5: (1536, 15)}

Contender = Callable[[Path], Any]


def transformer(gigabytes: float) -> nn.Module:
    width, depth = SIZES[gigabytes]
    return nn.Sequential(*(nn.TransformerEncoderLayer(width, 8, 4 * width) for _ in range(depth)))


def trained(model: nn.Module) -> dict[str, Any]:
    """The model with an AdamW that has taken a step."""
    optimizer = torch.optim.AdamW(model.parameters())
    for parameter in model.parameters():  # One gradient at a time, to spare memory.
        parameter.grad = torch.rand_like(parameter)
        optimizer.step()
        parameter.grad = None
    return {"model": model, "optimizer": optimizer}


def state_dicts(state: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value.state_dict() for name, value in state.items()}


def flat_tensors(state: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    moments = state["optimizer"].state_dict()["state"]
    flat = {f"{index}.{key}": value for index in moments for key, value in moments[index].items()}
    return {**{f"model.{k}": v for k, v in state["model"].state_dict().items()}, **flat}


def fsync(path: Path) -> None:
    fd = os.open(path, os.O_RDONLY)
    os.fsync(fd)
    os.close(fd)


def race(
    contenders: Mapping[str, Contender], folder: Path, rounds: int, *, warm_up: bool = True
) -> dict[str, float]:
    """Median seconds. Each turn gets an empty folder, in an order shuffled for each round.

    A contender may return a function, which is called once the clock has stopped. Files are deleted
    and synced between turns: ones left in the page cache would slow the buffered writers, and
    flatter direct I/O.
    """
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for number in range(rounds + warm_up):
        for name in random.Random(number).sample(list(contenders), len(contenders)):
            (turn := folder / "turn").mkdir()
            start = time.perf_counter()
            afterwards = contenders[name](turn)
            times[name].append(time.perf_counter() - start)
            if callable(afterwards):
                afterwards()
            del afterwards
            shutil.rmtree(turn)
            os.sync()
    return {name: statistics.median(seconds[-rounds:]) for name, seconds in times.items()}


def counter(file: str, name: str) -> int:
    """One of Linux's counters for this process."""
    return int(re.findall(rf"^{name}:\s*(\d+)", Path("/proc/self", file).read_text(), re.M)[0])


def extra_memory(action: Callable[[], object]) -> float:
    """By how many megabytes the resident memory peaks above where it was."""
    Path("/proc/self/clear_refs").write_text("5")
    before = counter("status", "VmRSS")
    action()
    return (counter("status", "VmHWM") - before) * 1024 / 1e6
