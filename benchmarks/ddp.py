"""A plain DDP save on two ranks, beside the same save by another version of ckptreg.

mkdir runs/other && git archive COMMIT ckptreg | tar -x -C runs/other
python benchmarks/ddp.py runs/other [--size 0.5] [--rounds 15] [--background] [--unchecked]
"""

from __future__ import annotations

import argparse
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from multiprocessing.connection import Connection
from pathlib import Path

import torch
import torch.distributed as dist
from harness import SIZES, trained, transformer

RANKS = 2
MEASURES = ("Time in save()", "Time until durable", "CPU time, rank 0", "CPU time, rank 1")


def on_rank(
    rank: int, source: Path, folder: Path, options: argparse.Namespace, parent: Connection
) -> None:
    """Save each step that the parent sends, and answer with the times."""
    sys.path.insert(0, str(source))
    import ckptreg

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    torch.manual_seed(0)
    dist.init_process_group("gloo", f"file://{folder}.store", world_size=RANKS, rank=rank)
    state = trained(transformer(options.size).append(norm := torch.nn.BatchNorm1d(512)))
    torch.manual_seed(rank)
    norm(torch.randn(4, 512))  # The ranks' statistics and generators differ, as in training.
    plugins = [{"type": "keep_last", "n": 1}]
    given = {"plugins": plugins, "background": options.background}
    if options.unchecked and folder.name == "this":
        given["check_finite"] = False
    with ckptreg.Checkpointer(folder, state, **given) as ckpt:
        for step in iter(parent.recv, None):
            dist.barrier()
            start, cpu = time.perf_counter(), time.process_time()
            ckpt.save(step)
            stall = time.perf_counter() - start
            ckpt.wait()
            parent.send((stall, time.perf_counter() - start, time.process_time() - cpu))
    dist.destroy_process_group()


def one_save(ranks: list[Connection], step: int) -> tuple[float, ...]:
    for rank in ranks:
        rank.send(step)
    stalls, totals, cpus = zip(*(rank.recv() for rank in ranks), strict=True)
    return max(stalls), max(totals), *cpus


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=Path, help="a folder that holds the other ckptreg package")
    parser.add_argument("--size", type=float, choices=SIZES, default=0.5)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--background", action="store_true")
    parser.add_argument("--unchecked", action="store_true", help="with no divergence check")
    parser.add_argument("--folder", type=Path, default=Path("runs"))
    options = parser.parse_args()
    if not (options.other / "ckptreg").is_dir():
        parser.error(f"{options.other} has no ckptreg package")
    options.folder.mkdir(parents=True, exist_ok=True)
    context = multiprocessing.get_context("fork")
    sources = {"this": Path(__file__).parents[1], "other": options.other}
    jobs: dict[str, list[Connection]] = {name: [] for name in sources}
    times: dict[str, list[tuple[float, ...]]] = {name: [] for name in sources}
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        for name, source in sources.items():
            for rank in range(RANKS):
                ours, theirs = context.Pipe()
                arguments = (
                    rank,
                    source.absolute(),
                    Path(folder, name).absolute(),
                    options,
                    theirs,
                )
                context.Process(target=on_rank, args=arguments, daemon=True).start()
                theirs.close()
                jobs[name].append(ours)
        for step in range(options.rounds + 1):  # The two take turns, and the first is a warm-up.
            for name in sorted(jobs, reverse=bool(step % 2)):
                times[name].append(one_save(jobs[name], step))
        for pipe in [*jobs["this"], *jobs["other"]]:
            pipe.send(None)
        for process in multiprocessing.active_children():
            process.join()
    print("| Median | This, s | Other, s | Ratio | Its quartiles |\n" + "|---" * 5 + "|")
    for column, measure in enumerate(MEASURES):
        this, other = ([row[column] for row in times[name][1:]] for name in sources)
        low, ratio, high = statistics.quantiles(a / b for a, b in zip(this, other, strict=True))
        medians = f"{statistics.median(this):.3f} | {statistics.median(other):.3f}"
        print(f"| {measure} | {medians} | {ratio:.2f} | {low:.2f} to {high:.2f} |")


if __name__ == "__main__":
    main()
