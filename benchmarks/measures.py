"""Each measure gives a figure for ckptreg and for whatever it is compared with."""

from __future__ import annotations

import cProfile
import gc
import itertools
import mmap
import os
import pstats
import statistics
import threading
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import restart
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from harness import (
    Contender,
    counter,
    extra_memory,
    flat_tensors,
    fsync,
    race,
    state_dicts,
    trained,
    transformer,
)
from store import distant_s3
from torch import nn
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

import ckptreg

Figures = dict[str, float]
KEEP_ONE = [{"type": "keep_last", "n": 1}]


def synced_save(gigabytes: float, folder: Path, rounds: int) -> Figures:
    state = trained(transformer(gigabytes))
    size = sum(tensor.nbytes for tensor in flat_tensors(state).values())

    def ours(turn: Path, **options: bool) -> None:
        with ckptreg.Checkpointer(turn, state, **options) as ckpt:
            ckpt.save(0)

    def with_safetensors(turn: Path) -> None:
        safetensors.torch.save_file(flat_tensors(state), turn / "file")
        fsync(turn / "file")

    def with_torch(turn: Path) -> None:
        torch.save(state_dicts(state), turn / "file")
        fsync(turn / "file")

    block = mmap.mmap(-1, 2**23, flags=mmap.MAP_PRIVATE)
    block.madvise(mmap.MADV_HUGEPAGE)  # As ckptreg's buffers are; small pages slow direct I/O.
    block.write(os.urandom(len(block)))

    def raw(turn: Path) -> None:
        fd = os.open(turn / "file", os.O_WRONLY | os.O_CREAT | os.O_DIRECT)
        os.posix_fallocate(fd, 0, size)
        for _ in range(size // len(block)):
            os.write(fd, block)
        os.fsync(fd)
        os.close(fd)

    contenders = {
        "ckptreg": ours,
        "ckptreg, unchecked": lambda turn: ours(turn, check_finite=False),
        "safetensors": with_safetensors,
        "torch.save": with_torch,
        "torch DCP": lambda turn: dcp.save(flat_tensors(state), checkpoint_id=turn),
        "raw write, direct": raw,
    }
    # A disk's speed varies by more than these two differ, so they get more rounds.
    close = {name: contenders[name] for name in ("ckptreg", "raw write, direct")}
    beside_raw = race(close, folder, 3 * rounds if gigabytes < 1 else rounds)
    del contenders["raw write, direct"]
    return race(contenders, folder, rounds) | {
        "ckptreg, beside raw": beside_raw["ckptreg"],
        "raw write, direct": beside_raw["raw write, direct"],
    }


def stall(gigabytes: float, folder: Path, rounds: int) -> Figures:
    state, steps = trained(transformer(gigabytes)), itertools.count()
    tensors = list(flat_tensors(state).values())
    buffers = [tensor.clone() for tensor in tensors]
    stager = DefaultStager(StagingOptions(False, False, False, False))  # It reuses its buffers too.

    def bare(turn: Path) -> None:
        for buffer, tensor in zip(buffers, tensors, strict=True):
            buffer.copy_(tensor)

    def with_dcp(turn: Path) -> Any:
        return dcp.async_save(flat_tensors(state), async_stager=stager, checkpoint_id=turn).result

    def saver(name: str, **options: bool) -> Contender:
        ckpt = ckptreg.Checkpointer(
            folder / name, state, plugins=KEEP_ONE, background=True, **options
        )
        savers.enter_context(ckpt)

        def save(turn: Path) -> Any:
            ckpt.save(next(steps))
            return ckpt.wait

        return save

    # Each contender keeps a copy of the state, so a large one leaves room for two at a time.
    with ExitStack() as savers:
        ours = saver("checked")
        figures = race({"ckptreg": ours, "bare copy": bare}, folder, 2 * rounds)
        buffers.clear()
        pair = {"checked": ours, "unchecked": saver("unchecked", check_finite=False)}
        figures |= race(pair, folder, 2 * rounds)
    del ours, pair
    gc.collect()
    return figures | race({"torch DCP, async": with_dcp}, folder, 3)


def cached_restart(gigabytes: float, folder: Path, rounds: int) -> Figures:
    return _restart(gigabytes, folder, cached=True)


def cold_restart(gigabytes: float, folder: Path, rounds: int) -> Figures:
    return _restart(gigabytes, folder, cached=False)


def _restart(gigabytes: float, folder: Path, *, cached: bool) -> Figures:
    """Each contender's median and range, and the range of ckptreg's ratio to a run's best peer."""
    names = ["ckptreg", *restart.PEERS, "bare read"]
    runs = restart.restarts(names, gigabytes, folder, cached=cached)
    best = map(min, *(runs[peer] for peer in restart.PEERS))
    runs["ratio"] = [ours / theirs for ours, theirs in zip(runs["ckptreg"], best, strict=True)]
    figures = {}
    for name, values in runs.items():
        figures[name] = statistics.median(values)
        figures[f"{name}: least"], figures[f"{name}: most"] = min(values), max(values)
    return figures


def object_store(gigabytes: float, folder: Path, rounds: int) -> Figures:
    """A run with the default layout, so that a save also makes the latest name's copy."""
    import s3fs

    rounds, steps = min(rounds, 3 if gigabytes < 1 else 1), itertools.count()
    with distant_s3(folder) as options:
        state, fs = trained(transformer(gigabytes)), s3fs.S3FileSystem(**options)
        opened = partial(ckptreg.Checkpointer, "s3://runs/run", storage_options=options)

        def with_torch(turn: Path) -> None:
            with fs.open("runs/plain.pth", "wb") as file:
                torch.save(state_dicts(state), file)

        def upload(turn: Path) -> None:
            ckptreg.write(state_dicts(state), "s3://runs/plain.pth", storage_options=options)

        def resume(turn: Path) -> Any:
            live = {"model": state["model"]}
            live["optimizer"] = torch.optim.AdamW(state["model"].parameters())
            assert opened(live).resume().path
            return live.clear

        def download(turn: Path) -> None:
            fs.get_file("runs/plain.pth", os.devnull, max_concurrency=1)

        with opened(state, plugins=KEEP_ONE) as ckpt:
            figures = {"extra MB": extra_memory(lambda: ckpt.save(next(steps)))}
            saves = {"ckptreg, save": lambda turn: ckpt.save(next(steps)), "torch.save": with_torch}
            figures |= race({**saves, "ckptreg.write": upload}, folder, rounds, warm_up=False)
        resumes = {"ckptreg, resume": resume, "download": download}
        return figures | race(resumes, folder, rounds, warm_up=False)


def hook_save(gigabytes: float, folder: Path, rounds: int) -> Figures:
    """What each hook's `after_train_epoch` takes in a real Runner, once its write has ended."""
    from mmengine.hooks import CheckpointHook
    from mmengine.model import BaseModel
    from mmengine.runner import Runner

    state = trained(transformer(gigabytes))

    class Model(BaseModel):
        def __init__(self) -> None:
            super().__init__()
            self.layers = state["model"]

        def forward(self) -> None:
            """Nothing is computed."""

        init_weights = forward

        def train_step(self, data: Any, optim_wrapper: Any) -> dict[str, torch.Tensor]:
            for thread in threading.enumerate():
                if thread.name == "ckptreg":  # An epoch outlasts a write.
                    thread.join()
            os.sync()
            return {"loss": torch.tensor(1.0)}

    def timed(name: str, kind: Any, **options: Any) -> float:
        seconds = []

        class Timed(kind):
            def after_train_epoch(self, runner: Any) -> None:
                start = time.perf_counter()
                super().after_train_epoch(runner)
                seconds.append(time.perf_counter() - start)

        Runner(
            Model(),
            str(folder / name),
            train_dataloader=torch.utils.data.DataLoader([0]),
            train_cfg={"by_epoch": True, "max_epochs": rounds + 1},
            optim_wrapper={"optimizer": state["optimizer"]},
            default_hooks={"checkpoint": Timed(interval=1, max_keep_ckpts=1, **options)},
            log_level="ERROR",
            experiment_name=name,
        ).train()
        return statistics.median(seconds[1:])

    return {
        "ckptreg": timed("ours", ckptreg.MMEngineHook),
        "ckptreg, background": timed("background", ckptreg.MMEngineHook, background=True),
        "stock hook": timed("stock", CheckpointHook),
    }


def footprint(gigabytes: float, folder: Path, rounds: int) -> Figures:
    state = trained(transformer(gigabytes))
    weights = sum(tensor.nbytes for tensor in state["model"].state_dict().values())
    with ckptreg.Checkpointer(folder, state, plugins=KEEP_ONE) as ckpt:
        memory = extra_memory(lambda: ckpt.save(0))
    ckptreg.load_weights(nn.Linear(1, 1), nn.Linear(1, 1).state_dict())  # Imports are reads too.
    before = counter("io", "rchar")
    ckptreg.load_weights(state["model"], folder / "latest.pth")
    read = (counter("io", "rchar") - before) / weights

    freeze, work = 0.0, torch.ones(64, 64)
    with ckptreg.Checkpointer(folder, state, plugins=KEEP_ONE, background=True) as ckpt:
        for step in range(1, rounds + 1):
            ckpt.save(step)
            last = time.perf_counter()
            while any(thread.name == "ckptreg" for thread in threading.enumerate()):
                work @ work
                freeze, last = max(freeze, time.perf_counter() - last), time.perf_counter()
    return {"extra MB": memory, "longest freeze, ms": freeze * 1000, "bytes read / weights": read}


def _small_tensors() -> nn.Module:
    return nn.Sequential(*(nn.Linear(16, 16) for _ in range(10_000)))


def small_save(gigabytes: float, folder: Path, rounds: int) -> Figures:
    model = _small_tensors()

    def ours(turn: Path) -> None:
        with ckptreg.Checkpointer(turn, {"model": model}) as ckpt:
            ckpt.save(0)

    contenders = {
        "ckptreg": ours,
        "torch.save": lambda turn: torch.save(model.state_dict(), turn / "file"),
    }
    return race(contenders, folder, rounds)


def small_read(gigabytes: float, folder: Path, rounds: int) -> Figures:
    with ckptreg.Checkpointer(folder / "run", {"model": _small_tensors()}) as ckpt:
        path = ckpt.save(0).path
    contenders = {
        "ckptreg": lambda turn: ckptreg.read(path),
        "torch.load": lambda turn: torch.load(path, weights_only=True),
    }
    return race(contenders, folder, rounds)


def long_run(gigabytes: float, folder: Path, rounds: int) -> Figures:
    """The median of the 21 saves up to the 1,000th and up to the 10,000th, and the work in one.

    All 10,000 are real, but each untimed one's file waits in another folder until the timed ones
    begin, since filling the directory in place would take quadratic time.
    """
    run, waiting, steps, figures = folder / "run", folder / "waiting", itertools.count(), {}
    waiting.mkdir()
    with ckptreg.Checkpointer(run, {"model": nn.Linear(4, 4)}) as ckpt:
        for last in (1000, 10_000):
            while (step := next(steps)) < last - 24:
                for path in run.glob("step_*"):
                    path.rename(waiting / path.name)
                ckpt.save(step)
            for path in waiting.iterdir():
                path.rename(run / path.name)
            ckpt.save(step)  # This one opens the files that have come back.
            with cProfile.Profile() as profile:
                ckpt.save(next(steps))
            figures[f"calls {last:,}"] = pstats.Stats(profile).total_calls
            figures |= race({f"save {last:,}": lambda _: ckpt.save(next(steps))}, folder, 21)
            assert len(ckpt.history) == last
    return figures
