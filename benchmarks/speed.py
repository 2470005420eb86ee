"""Run every speed measure, print the table, and draw the chart. Linux only; about half an hour.

python benchmarks/speed.py [--sizes 0.5] [--only stall] [--folder /a/disk/to/test]

The 5 GB measures hold several copies of the state: 24 GB of memory is tight for them.
"""

from __future__ import annotations

import argparse
import json
import multiprocessing
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import measures
from harness import SIZES


class Target(NamedTuple):
    measure: str
    title: str
    ours: str
    other: str | None
    limit: float


SIZED = [
    Target("stall", "Stall of a background save", "ckptreg", "bare copy", 1.3),
    Target("synced_save", "Synced save", "ckptreg", "safetensors", 0.75),
    Target("verified_resume", "Resume", "ckptreg", "torch.load", 0.8),
    Target("hook_save", "Save under the Hook", "ckptreg", "stock hook", 0.25),
    Target("hook_save", "The same, in the background", "ckptreg, background", "stock hook", 0.05),
    Target("footprint", "Extra memory in a save, MB", "extra MB", None, 64),
    Target("footprint", "Longest freeze of training, ms", "longest freeze, ms", None, 50),
    Target("footprint", "Warm start: bytes read / weights", "bytes read / weights", None, 1.01),
]
UNSIZED = [
    Target("small_save", "20,000 small tensors: save", "ckptreg", "torch.save", 1.5),
    Target("small_read", "20,000 small tensors: read", "ckptreg", "torch.load", 0.5),
    Target("long_run", "10,000th save", "save 10,000", "save 1,000", 10),
    Target("long_run", "Its function calls", "calls 10,000", "calls 1,000", 10),
]

Results = dict[tuple[str, float], dict[str, float]]


def measure(name: str, gigabytes: float, parent: Path) -> dict[str, float]:
    warnings.filterwarnings("ignore", module="torch")
    with tempfile.TemporaryDirectory(dir=parent) as folder:
        return getattr(measures, name)(gigabytes, Path(folder), 7 if gigabytes < 1 else 3)


def table(results: Results) -> str:
    rows = ["| Measure | GB | Figure | At most | Held |", "|---|---|---|---|---|"]
    for target in SIZED + UNSIZED:
        for (name, size), figures in results.items():
            if name == target.measure:
                figure = figures[target.ours] / figures.get(target.other or "", 1)
                title = target.title + (f", to {target.other}" if target.other else "")
                held = "yes" if figure <= target.limit else "no"
                rows.append(f"| {title} | {size or ''} | {figure:.3g} | {target.limit} | {held} |")
    return "\n".join(rows)


def draw(results: Results, size: float, path: Path) -> None:
    import matplotlib.pyplot as plt

    plt.rcParams["svg.fonttype"] = "none"
    figure, axes = plt.subplots(2, 2, figsize=(10, 4.6), layout="constrained")
    figure.suptitle(f"Seconds for {size:g} GB of weights and AdamW state (less is better)")
    for axis, target in zip(axes.flat, SIZED, strict=False):
        names, seconds = zip(
            *sorted(results[target.measure, size].items(), key=lambda p: -p[1]), strict=True
        )
        colours = ["#1f77b4" if name.startswith("ckptreg") else "#b0b0b0" for name in names]
        axis.bar_label(axis.barh(names, seconds, color=colours), fmt="%.2f", padding=3)
        axis.set(title=target.title, xticks=[], xlim=(0, seconds[0] * 1.18))
        axis.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, metadata={"Date": None})


def main() -> None:
    names = list(dict.fromkeys(target.measure for target in SIZED + UNSIZED))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=float, nargs="+", choices=SIZES, default=[0.5, 5])
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument("--folder", type=Path, default=Path("runs"))
    parser.add_argument("--chart", type=Path, default=Path("docs/images/speed.svg"))
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)

    results: Results = {}
    for name in options.only:
        for size in options.sizes if any(t.measure == name for t in SIZED) else [0]:
            # A process each, so that none inherits another's memory or threads.
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                results[name, size] = process.submit(measure, name, size, options.folder).result()
            rounded = {key: float(f"{value:.3g}") for key, value in results[name, size].items()}
            print(name, f"{size:g} GB" if size else "", json.dumps(rounded), flush=True)
    print(table(results))
    if {target.measure for target in SIZED[:4]} <= set(options.only):
        draw(results, max(options.sizes), options.chart)


if __name__ == "__main__":
    main()
