"""Runs in format 1 open, whole, in every later release. Never write these files again.

`python tests/project/test_format1.py FOLDER`, with `tests` on the path, made them.
"""

import shutil
import sys
from pathlib import Path

import pytest
import torch

import ckptreg
from support.reference import DATA
from support.runs import fill, filled_with, names, small, steps, train, training

BEST = {"type": "keep_best", "metric": "accuracy", "mode": "max"}
MM_LAYOUT = ckptreg.Layout(
    "epoch_{step}.pth",
    first_step=1,
    latest="last_checkpoint",
    latest_kind="pointer",
    best="best_{metric}_epoch_{step}.pth",
    best_kind="file",
    best_omits=("optimizer",),
    keys={"model": "state_dict"},
    step_key=("meta", "epoch"),
)
RUNS = {
    "default": {"plugins": [BEST]},
    "sharded": {"plugins": [BEST]},
    "mmengine": {"plugins": [BEST], "layout": MM_LAYOUT},
    "swin": {"plugins": ["swin", BEST]},
    "softgroup": {"plugins": ["softgroup", BEST]},
    "ovsegmentor": {"plugins": [{"type": "ovsegmentor", "metric": "accuracy"}]},
    "xclip": {"plugins": ["xclip"]},
    "vificlip": {"plugins": ["vificlip"]},
}


def write_run(directory, state, options):
    with ckptreg.Checkpointer(directory, state, **options) as ckpt:
        for step, score in [(1, 10), (2, 30), (3, 20)]:
            fill(train(state), step)
            for moments in state["optimizer"].state.values():
                moments["exp_avg"].fill_(-step)
            torch.manual_seed(step)
            ckpt.save(step, extra={"note": f"step {step}"})
            ckpt.record_metrics(step, {"accuracy": score})
            if step == 1:
                ckpt.pin(1)


def write_sharded(rank, directory):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    model = fully_shard(torch.nn.Linear(2, 3), mesh=init_device_mesh("cpu", (2,)))
    write_run(directory, training(model), RUNS["sharded"])


@pytest.mark.filterwarnings("ignore:.*from 2 ranks")
@pytest.mark.parametrize("name", RUNS)
def test_a_frozen_run_resumes_and_carries_on(name, tmp_path):
    directory = shutil.copytree(DATA / "format1" / name, tmp_path / name, symlinks=True)
    state, before = small(), names(directory)
    plugins = [*RUNS[name]["plugins"], {"type": "keep_last", "n": 1}]
    with ckptreg.Checkpointer(directory, state, **{**RUNS[name], "plugins": plugins}) as ckpt:
        resumed = ckpt.resume()
        assert (resumed.step, resumed.metrics["accuracy"], filled_with(state)) == (3, 20, 3)
        assert resumed.extra["note"] == "step 3"
        moments = state["optimizer"].state[state["model"].weight]
        assert (moments["step"], moments["exp_avg"].unique().tolist()) == (3, [-3])
        assert torch.rand(1) == torch.rand(1, generator=torch.Generator().manual_seed(3))
        assert names(directory) == before
        ckpt.save(4, {"accuracy": 25})
        assert steps(ckpt) == [1, 2, 4]  # Pinned, best and newest: step 3 was known to be ours.
        assert (ckpt.resume("best").step, filled_with(state)) == (2, 2)


if __name__ == "__main__":
    from support.ranks import on_ranks

    folder = Path(sys.argv[1])
    for name in RUNS.keys() - {"sharded"}:
        write_run(folder / name, small(), RUNS[name])
    on_ranks(2, write_sharded, folder / "sharded")
    (folder / "mmengine" / "last_checkpoint").write_text("/moved/from/here/epoch_3.pth")
    for lock in folder.glob("*/.ckptreg.lock"):
        lock.unlink()
