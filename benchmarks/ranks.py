"""Time and memory of a sharded save at 1, 2 and 4 ranks, beside torch's own. Linux only.

python benchmarks/ranks.py [--size 0.5] [--folder /a/disk/to/test]
"""

from __future__ import annotations

import argparse
import os
import shutil
import statistics
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from harness import SIZES, counter, extra_memory, state_dicts, trained, transformer
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import ckptreg

ROUNDS = 7


def on_rank(rank: int, ranks: int, gigabytes: float, folder: Path) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", world_size=ranks, rank=rank)
    model, mesh = transformer(gigabytes), init_device_mesh("cpu", (ranks,))
    for module in [*model, model]:
        fully_shard(module, mesh=mesh)
    state, turn = trained(model), folder / "turn"

    def ours() -> None:
        with ckptreg.Checkpointer(turn, state) as ckpt:
            ckpt.save(0)

    savers = {"ckptreg": ours, "DCP": lambda: dcp.save(state_dicts(state), checkpoint_id=turn)}
    seconds: dict[str, list[float]] = {name: [] for name in savers}
    extra = dict.fromkeys(savers, 0.0)
    resident = counter("status", "VmRSS") * 1024 / 1e6
    for number in range(ROUNDS + 1):
        for name in sorted(savers, reverse=bool(number % 2)):
            dist.barrier()
            start = time.perf_counter()
            extra[name] = max(extra[name], extra_memory(savers[name]))
            dist.barrier()
            seconds[name].append(time.perf_counter() - start)
            if rank == 0:
                shutil.rmtree(turn)
                os.sync()
    everyone: list[dict[str, float]] = [{}] * ranks
    dist.all_gather_object(everyone, {**extra, "resident": resident})
    if rank == 0:
        mine, theirs = (statistics.median(seconds[name][1:]) for name in savers)
        memory = (", ".join(f"{each[name]:.0f}" for each in everyone) for name in everyone[0])
        print(
            f"| {ranks} | {mine:.2f} | {theirs:.2f} | {mine / theirs:.2f} | {' | '.join(memory)} |"
        )
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=float, choices=SIZES, default=0.5)
    parser.add_argument("--folder", type=Path, default=Path("runs"))
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    print("| Ranks | ckptreg, s | DCP, s | Ratio | Extra MB | DCP's extra MB | MB before |")
    print("|---" * 7 + "|", flush=True)
    for ranks in (1, 2, 4):
        with tempfile.TemporaryDirectory(dir=options.folder) as folder:
            arguments = (ranks, options.size, Path(folder).absolute())
            torch.multiprocessing.spawn(on_rank, arguments, nprocs=ranks)


if __name__ == "__main__":
    main()
