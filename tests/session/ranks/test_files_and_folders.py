"""A run whose checkpoints change from files to folders and back, as when FSDP is switched on."""

import warnings

import pytest
import torch

import ckptreg
from support.ranks import on_ranks


def alternate(rank, directory, options):
    warnings.filterwarnings("ignore", "A rollback|.* is from . rank")
    model = torch.nn.Linear(2, 2, bias=False)
    layout = ckptreg.Layout(latest_kind="file", best_kind="file")
    arguments = {"layout": layout, "storage_options": options}
    arguments["plugins"] = [{"type": "keep_best", "metric": "acc", "mode": "max", "k": 9}]
    saves = [(0, False), (1, True), (2, False), (2, True), (2, False)]
    with ckptreg.Checkpointer(directory, {"model": model}, **arguments) as ckpt:
        for number, (step, ranks_differ) in enumerate(saves):
            value = number + (rank / 2 if ranks_differ else 0)
            model.weight.data.fill_(value)
            ckpt.save(step, {"acc": number})
            for name in (f"step_{step}.pth", "latest.pth", "best.pth"):
                model.weight.data.fill_(-1)
                reader = ckptreg.Checkpointer(directory, {"model": model}, **arguments)
                assert reader.resume(f"{directory}/{name}").step == step
                assert model.weight.unique().tolist() == [value]


def test_on_a_disk(tmp_path):
    on_ranks(2, alternate, tmp_path, None)


@pytest.mark.slow
def test_in_an_object_store(s3):
    on_ranks(2, alternate, "s3://runs/alternating", s3.options)
