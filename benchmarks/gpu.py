"""Saves and restarts of state that is on a GPU, beside torch.save and DCP's async save.

python benchmarks/gpu.py [--size 0.5] [--folder /a/disk/to/test]
"""

from __future__ import annotations

import argparse
import itertools
import os
import statistics
import tempfile
from pathlib import Path
from typing import Any

import restart
import torch
import torch.distributed.checkpoint as dcp
from harness import SIZES, flat_tensors, fsync, race, state_dicts, trained, transformer
from measures import KEEP_ONE

import ckptreg


def saves(gigabytes: float, folder: Path, device: str) -> dict[str, float]:
    state, steps = trained(transformer(gigabytes).to(device)), itertools.count()
    getattr(torch, device).synchronize()

    def ours(turn: Path, overlap: str) -> None:
        os.environ["CKPTREG_OVERLAP"] = overlap
        with ckptreg.Checkpointer(turn, state) as ckpt:
            ckpt.save(0)
        del os.environ["CKPTREG_OVERLAP"]

    def with_torch(turn: Path) -> None:
        torch.save(state_dicts(state), turn / "file")
        fsync(turn / "file")

    def with_dcp(turn: Path) -> Any:
        return dcp.async_save(flat_tensors(state), checkpoint_id=turn).result

    with ckptreg.Checkpointer(folder / "saves", state, plugins=KEEP_ONE, background=True) as ckpt:

        def in_background(turn: Path) -> Any:
            ckpt.save(next(steps))
            return ckpt.wait

        contenders = {
            "ckptreg": lambda turn: ours(turn, ""),
            "ckptreg, overlapped": lambda turn: ours(turn, "cuda"),
            "torch.save": with_torch,
            "DCP async, until done": lambda turn: with_dcp(turn)(),
            "ckptreg, stall": in_background,
            "DCP async, stall": with_dcp,
        }
        return race(contenders, folder, 5)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=float, choices=SIZES, default=0.5)
    parser.add_argument("--device", default="cuda", help="cpu only tries the script out")
    parser.add_argument("--folder", type=Path, default=Path("runs"))
    options = parser.parse_args()
    if not getattr(torch, options.device).is_available():
        parser.error(f"torch finds no {options.device} device")
    options.folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=options.folder) as name:
        saved = saves(options.size, Path(name), options.device)
        names = ["ckptreg", "ckptreg, overlapped", "torch.load"]
        runs = restart.restarts(names, options.size, Path(name), cached=True, device=options.device)
    resumed = {name: statistics.median(seconds) for name, seconds in runs.items()}
    print("| Measure | Contender | Seconds | Ratio | Aim: at most |\n" + "|---" * 5 + "|")
    for measure, figures, other, aim in [
        ("Synced save", saved, "torch.save", 0.35),
        ("Verified restart", resumed, "torch.load", 0.6),
    ]:
        for name, seconds in figures.items():
            limit = aim if name in names[:2] else ""
            print(
                f"| {measure} | {name} | {seconds:.3f} | {seconds / figures[other]:.2f} | {limit} |"
            )


if __name__ == "__main__":
    main()
