"""The Hook under DDP, on two gloo processes."""

import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.runs import python

RANK = """
import signal, sys
from pathlib import Path

import pytest, torch
from support.runners import EMA, files, outcome, train
from support.runs import assert_same

import ckptreg

torch.distributed.init_process_group("gloo")
root, rank = Path(sys.argv[1]), torch.distributed.get_rank()
options = dict(
    launcher="pytorch",
    model_wrapper_cfg=dict(type="MMDistributedDataParallel", device_ids=None),
    env_cfg=dict(dist_cfg=dict(backend="gloo")),
    randomness=dict(seed=0, diff_rank_seed=True),
    custom_hooks=[EMA],
    by_epoch=sys.argv[2] == "epoch",
    train_dataloader__batch_size=4,
)
hook = dict(preemption=True, background=True, max_keep_ckpts=2, save_best="toy/accuracy")
unbroken = train(root / "unbroken", hook, **options)

witness = dict(stop=6, signal=signal.SIGTERM) if rank == 1 else {}
with pytest.raises(ckptreg.Preempted) as stop:
    train(root / "run", hook, witness=witness, **options)
resumed = train(root / "run", hook, **options)
began = stop.value.step, resumed.witness.iterations[0]
assert began == ((1, 6) if options["by_epoch"] else (6, 6))
assert_same(outcome(resumed), outcome(unbroken))
assert files(root / "run")[0] == files(root / "unbroken")[0]

source = root / ("missing.pth" if rank else "run/" + files(root / "run")[0])
with pytest.raises(ckptreg.CheckpointError, match="missing.pth"):
    train(root / "warm", {"init_from": str(source)}, **options)
torch.distributed.destroy_process_group()
"""


@pytest.mark.slow
@pytest.mark.parametrize("unit", ["epoch", "iteration"])
def test_a_signal_to_one_rank_stops_both_and_they_resume_exactly(tmp_path, unit):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": "2"}
    shared.update(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")

    def run(rank):
        environment = {**shared, "RANK": rank, "LOCAL_RANK": rank}
        return python(RANK, tmp_path, unit, env=environment, check=False)

    with ThreadPoolExecutor() as pool:
        done = list(pool.map(run, "01"))
    assert [rank.returncode for rank in done] == [0, 0], "".join(r.stderr[-3000:] for r in done)
