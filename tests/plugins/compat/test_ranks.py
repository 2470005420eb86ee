"""Two real processes, calling the drop-ins as the scripts do."""

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import ckptreg
from support.ranks import on_ranks
from support.runs import assert_same, fill, filled_with, names, train, training
from support.scripts import SCRIPTS, XCLIP, SoftGroup, ovsegmentor, softgroup, xclip


def reduce_everything(rank):
    count = torch.tensor([1, 10]) * (rank + 1)
    synced, idle, reducing = (
        xclip.AverageMeter(),
        xclip.AverageMeter(),
        softgroup.AverageMeter(True),
    )
    synced.update(*[(10.0, 1), (torch.tensor(2.0), 3)][rank])
    idle.update(7.0, 2**24 + 1 if rank else 0)
    reducing.update(0.0)
    reducing.update(4.0 * (rank + 1))
    synced.sync()
    idle.sync()
    return {
        "mean": ovsegmentor.reduce_tensor(count).tolist(),
        "sum": xclip.reduce_tensor(count.float(), n=1).tolist(),
        "unchanged": (count // (rank + 1)).tolist(),
        "synced": (synced.val, synced.sum, synced.count, synced.avg),
        "idle": (idle.count, idle.avg),
        "reduced": (reducing.get_val(), reducing.get_avg()),
        "memory": softgroup.get_max_memory(),
    }


def test_the_reductions():
    expected = {
        "mean": [1.5, 15],
        "sum": [3, 30],
        "unchanged": [1, 10],
        "synced": (6, 16, 4, 4),
        "idle": (2**24 + 1, 7),
        "reduced": (6, 3),
        "memory": 0,
    }
    assert on_ranks(2, reduce_everything) == [expected, expected]


def save_alone_and_load_together(rank, root):
    outcomes = {}
    for name, kind in SCRIPTS.items():
        script = kind(root / name)
        for epoch in (1, 2):
            fill(train(script.state), epoch + 10 * rank)
            if rank == 0 or kind is SoftGroup:  # Its script leaves the check to the function.
                script.end_epoch(epoch, score=epoch)
            # Were the save to wait for rank 1, or to talk to it, this would hang or be wrong.
            assert xclip.reduce_tensor(torch.tensor(rank)) == 0.5
        script = kind(root / name)
        seeded = torch.manual_seed(rank + 1).get_state()
        script.load(script.find())
        assert_same(torch.get_rng_state(), seeded)
        outcomes[name] = (script.start, filled_with(script.state), len(script.optimizer.state))
    return outcomes


def test_rank_0_saves_alone_and_each_rank_resumes_with_its_own_generators(tmp_path):
    expected = dict.fromkeys(SCRIPTS, (3, 2, 6))
    assert on_ranks(2, save_alone_and_load_together, tmp_path) == [expected, expected]


def save_wrapped_on_every_rank(rank, root):
    state = training()
    state["model"] = DistributedDataParallel(state["model"])
    fill(state, rank)
    for kind in (XCLIP, SoftGroup):
        kind(root / kind.__name__, state).end_epoch(1)
    dist.barrier()
    fill(state, 5)
    script = XCLIP(root / "XCLIP", state)
    return script.load(script.find()), filled_with(state)


def test_a_wrapper_leaves_its_prefix_where_the_project_did_and_only_rank_0_writes(tmp_path):
    assert on_ranks(2, save_wrapped_on_every_rank, tmp_path) == [([2, 1.0], 0)] * 2
    assert names(tmp_path / "XCLIP") == ["best.pth", "ckpt_epoch_1.pth"]
    assert "module.0.bias" in ckptreg.read(tmp_path / "XCLIP" / "best.pth")["model"]
    assert "0.bias" in ckptreg.read(tmp_path / "SoftGroup" / "latest.pth")["net"]
