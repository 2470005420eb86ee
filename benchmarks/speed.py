"""Run the speed measures at one size, and print the tables of docs/benchmarks.md. Linux only.

python benchmarks/speed.py [--size 0.5] [--only stall] [--folder /a/disk/to/test]

The 5 GB measures hold several copies of the state: 24 GB of memory is tight for them.
"""

from __future__ import annotations

import argparse
import json
import multiprocessing
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import measures
import restart
from harness import SIZES


class Target(NamedTuple):
    measure: str
    title: str
    ours: str
    other: str | None
    limit: float


SIZED = [
    Target(
        "cached_restart", "Verified restart, cached, to the best peer", "ratio: most", None, 0.75
    ),
    Target(
        "cold_restart", "Verified restart, from disk, to the best peer", "ratio: most", None, 0.6
    ),
    Target(
        "synced_save",
        "Synced save, to a raw direct write",
        "ckptreg, beside raw",
        "raw write, direct",
        1.25,
    ),
    Target("synced_save", "The same, to safetensors with fsync", "ckptreg", "safetensors", 0.75),
    Target(
        "synced_save",
        "The same, to one with no divergence check",
        "ckptreg",
        "ckptreg, unchecked",
        1.15,
    ),
    Target("stall", "Stall of a background save, to a bare copy", "ckptreg", "bare copy", 1.15),
    Target("stall", "The same, to one with no divergence check", "checked", "unchecked", 1),
    Target(
        "object_store",
        "Resume from a store, to one plain download",
        "ckptreg, resume",
        "download",
        0.4,
    ),
    Target("object_store", "Save to a store, to `torch.save`", "ckptreg, save", "torch.save", 0.5),
    Target("object_store", "The same, for the file alone", "ckptreg.write", "torch.save", 0.5),
    Target("hook_save", "Save under the Hook, to the stock hook's", "ckptreg", "stock hook", 0.25),
    Target("hook_save", "The same, in the background", "ckptreg, background", "stock hook", 0.05),
    Target("footprint", "Extra memory in a save to a disk, MB", "extra MB", None, 64),
    Target("object_store", "Extra memory in a save to a store, MB", "extra MB", None, 512),
    Target(
        "footprint", "Longest freeze of training in a write, ms", "longest freeze, ms", None, 50
    ),
    Target(
        "footprint", "Bytes a warm start reads, to the weights'", "bytes read / weights", None, 1.01
    ),
]
UNSIZED = [
    Target(
        "small_save", "20,000 small tensors: save, to `torch.save`", "ckptreg", "torch.save", 1.5
    ),
    Target(
        "small_read", "20,000 small tensors: read, to `torch.load`", "ckptreg", "torch.load", 0.5
    ),
    Target("long_run", "The 10,000th save, to the 1,000th", "save 10,000", "save 1,000", 10),
    Target("long_run", "The function calls in those saves", "calls 10,000", "calls 1,000", 10),
]

RESTARTS = {"cached_restart": "Restart, cached", "cold_restart": "Restart, from disk"}
RESTARTERS = ["ckptreg", *restart.PEERS, "bare read"]
# The chart's title and contenders for each measure that it shows.
CHARTED = {
    **{name: (title, RESTARTERS) for name, title in RESTARTS.items()},
    "synced_save": (
        "Synced save",
        ["ckptreg", "safetensors", "torch.save", "torch DCP", "raw write, direct"],
    ),
    "stall": ("Stall of a background save", ["ckptreg", "torch DCP, async", "bare copy"]),
}

Results = dict[str, dict[str, float]]


def measure(name: str, gigabytes: float, parent: Path) -> dict[str, float]:
    warnings.filterwarnings("ignore", module="torch")
    warnings.filterwarnings("ignore", "Checkpoints that .* are gone")  # The long run moves them.
    with tempfile.TemporaryDirectory(dir=parent) as folder:
        return getattr(measures, name)(gigabytes, Path(folder), 5 if gigabytes < 1 else 3)


def table(results: Results) -> str:
    rows = ["| Measure | Aim: at most | Measured | Met |", "|---|---|---|---|"]
    for target in SIZED + UNSIZED:
        if figures := results.get(target.measure):
            figure = figures[target.ours] / figures.get(target.other or "", 1)
            text = f"{figure:.3g}"
            if target.measure in RESTARTS:
                text = f"{figures['ratio: least']:.2f} to {figure:.2f}"
            elif target.other and not target.other.startswith("calls"):
                text += f" ({figures[target.ours]:.3g} s to {figures[target.other]:.3g} s)"
            met = "yes" if round(figure, 2) <= target.limit else "no"
            rows.append(f"| {target.title} | {target.limit} | {text} | {met} |")
    return "\n".join(rows)


def restart_table(results: Results) -> str:
    rows = ["| Seconds: median (range) | " + " | ".join(RESTARTS.values()) + " |", "|---|---|---|"]
    for name in RESTARTERS:
        keys = (name, f"{name}: least", f"{name}: most")
        cells = ["{:.2f} ({:.2f} to {:.2f})".format(*map(results[m].get, keys)) for m in RESTARTS]
        rows.append(f"| {name} | {' | '.join(cells)} |")
    return "\n".join(rows)


def draw(results: Results, size: float, path: Path) -> None:
    import matplotlib.pyplot as plt

    plt.rcParams["svg.fonttype"] = "none"
    figure, axes = plt.subplots(2, 2, figsize=(10, 4.6), layout="constrained")
    figure.suptitle(f"Seconds for {size:g} GB of weights and AdamW state (less is better)")
    for axis, (name, (title, contenders)) in zip(axes.flat, CHARTED.items(), strict=True):
        names = sorted(contenders, key=results[name].get, reverse=True)
        seconds = [results[name][contender] for contender in names]
        colours = ["#1f77b4" if name.startswith("ckptreg") else "#b0b0b0" for name in names]
        axis.bar_label(axis.barh(names, seconds, color=colours), fmt="%.2f", padding=3)
        axis.set(title=title, xticks=[], xlim=(0, seconds[0] * 1.18))
        axis.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, metadata={"Date": None})


def main() -> None:
    names = list(dict.fromkeys(target.measure for target in SIZED + UNSIZED))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=float, choices=SIZES, default=0.5)
    parser.add_argument("--only", nargs="+", choices=names)
    parser.add_argument("--folder", type=Path, default=Path("runs"))
    parser.add_argument("--chart", type=Path, help="where to draw an SVG of the main measures")
    options = parser.parse_args()
    if options.chart and options.only and not CHARTED.keys() <= set(options.only):
        parser.error(f"the chart needs {', '.join(CHARTED)}")
    options.folder.mkdir(parents=True, exist_ok=True)

    results: Results = {}
    usual = names if options.size < 1 else dict.fromkeys(target.measure for target in SIZED)
    for name in options.only or usual:
        start = time.perf_counter()
        # A process each, so that none inherits another's memory or threads.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            results[name] = process.submit(measure, name, options.size, options.folder).result()
        rounded = {key: float(f"{value:.3g}") for key, value in results[name].items()}
        print(f"{name}, in {time.perf_counter() - start:.0f} s:", json.dumps(rounded), flush=True)
    print(f"\n{table(results)}\n")
    if RESTARTS.keys() <= results.keys():
        print(f"{restart_table(results)}\n")
    if options.chart:
        draw(results, options.size, options.chart)


if __name__ == "__main__":
    main()
