"""A restart as users meet it: in a new process, until the optimizer's state has been written once.

A mapped file pays for its pages only when they are written, which the first training step does.
"""

from __future__ import annotations

import multiprocessing
import os
import random
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from harness import flat_tensors, fsync, trained, transformer

from ckptreg import Checkpointer

PEERS = ("torch.load", "torch.load, mapped", "safetensors")
RUNS = 5


def with_ckptreg(path: Path, state: Mapping[str, Any]) -> None:
    assert Checkpointer(path.parent, state).resume().step == 0


def with_overlap(path: Path, state: Mapping[str, Any]) -> None:
    os.environ["CKPTREG_OVERLAP"] = "cuda"
    with_ckptreg(path, state)


def with_torch(path: Path, state: Mapping[str, Any], *, mmap: bool = False) -> None:
    loaded = torch.load(path, weights_only=True, mmap=mmap)
    for name, value in state.items():
        value.load_state_dict(loaded[name])


def with_safetensors(path: Path, state: Mapping[str, Any]) -> None:
    weights, moments = {}, {}
    for name, tensor in safetensors.torch.load_file(path).items():
        owner, _, key = name.partition(".")
        (weights if owner == "model" else moments.setdefault(int(owner), {}))[key] = tensor
    state["model"].load_state_dict(weights)
    state["optimizer"].load_state_dict({**state["optimizer"].state_dict(), "state": moments})


def bare_read(path: Path, state: Mapping[str, Any]) -> Any:
    """What no restart can do without: every core reads a part of the file into new memory."""
    with path.open("rb") as file, ThreadPoolExecutor(os.cpu_count()) as pool:
        starts = range(0, path.stat().st_size, 2**23)
        return list(pool.map(lambda start: os.pread(file.fileno(), 2**23, start), starts))


LOADERS: dict[str, Callable[..., Any]] = {
    "ckptreg": with_ckptreg,
    "ckptreg, overlapped": with_overlap,
    "torch.load": with_torch,
    "torch.load, mapped": lambda path, state: with_torch(path, state, mmap=True),
    "safetensors": with_safetensors,
    "bare read": bare_read,
}


def one_restart(name: str, path: Path, gigabytes: float, device: str, parent: Connection) -> None:
    with torch.device("meta"):  # Drawing random weights would take longer than all the restarts.
        model = transformer(gigabytes)
    for parameter in model.to_empty(device=device).parameters():
        torch.nn.init.ones_(parameter)
    state = {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}
    parent.send("ready")
    parent.recv()
    start = time.perf_counter()
    kept = LOADERS[name](path, state)
    moments = [t for values in state["optimizer"].state.values() for t in values.values()]
    for tensor in moments:
        tensor.mul_(0.9)
    getattr(torch, device).synchronize()
    parent.send(time.perf_counter() - start)
    assert kept or len(moments) == 3 * len(list(model.parameters()))


def restarts(
    names: list[str], gigabytes: float, folder: Path, *, cached: bool, device: str = "cpu"
) -> dict[str, list[float]]:
    """Each contender's seconds in each run. Their order within a run is shuffled."""
    state = trained(transformer(gigabytes))
    with Checkpointer(folder / "run", state) as ckpt:
        paths = dict.fromkeys(names, Path(ckpt.save(0).path))
    if "safetensors" in names:
        paths["safetensors"] = folder / "state.safetensors"
        safetensors.torch.save_file(flat_tensors(state), paths["safetensors"])
        fsync(paths["safetensors"])
    del state, ckpt
    context, seconds = multiprocessing.get_context("spawn"), {name: [] for name in names}
    # One process at a time. If they started together, each but the first would get the memory that
    # the one before had just freed, which a virtual machine hands out several times faster.
    for run in range(RUNS):
        for name in random.Random(run).sample(names, len(names)):
            ours, theirs = context.Pipe()
            arguments = (name, paths[name], gigabytes, device, theirs)
            (process := context.Process(target=one_restart, args=arguments)).start()
            theirs.close()
            ours.recv()
            set_cached(paths[name], cached=cached)
            ours.send("go")
            seconds[name].append(ours.recv())
            process.join()
            assert process.exitcode == 0
    return seconds


def set_cached(path: Path, *, cached: bool) -> None:
    with path.open("rb") as file:
        if cached:
            while file.read(2**20):
                pass
        else:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
