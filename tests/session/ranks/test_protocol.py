"""Ranks that are late, absent, dead, frozen or restarted."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist

import ckptreg
from support.clocks import early_timers
from support.ranks import on_ranks
from support.reference import Attributes
from support.runs import names, training


def with_loader(position):
    torch.manual_seed(0)
    return {**training(), "loader": Attributes(position=position)}


def come_late(rank, directory, seconds):
    with ckptreg.Checkpointer(directory, with_loader(rank)) as ckpt:
        time.sleep(seconds * rank)
        ckpt.save(0)
    ckptreg.Checkpointer(directory, state := with_loader(None)).resume()
    return state["loader"].position


@pytest.mark.slow
def test_a_late_ranks_state_is_saved(tmp_path):
    assert on_ranks(2, come_late, tmp_path, 21) == [0, 1]


def save_on_rank_0_only(rank, directory):
    state = with_loader(rank)
    if rank == 0:
        with pytest.raises(ckptreg.CheckpointError, match="waited 0.2 s.*distributed=False"):
            ckptreg.Checkpointer(directory, state, timeout=0.2).save(0)
        assert not directory.exists()
        with ckptreg.Checkpointer(directory, state, distributed=False) as ckpt:
            ckpt.save(1)
    dist.barrier()
    dist.barrier(dist.new_group())  # The call that only rank 0 made has not upset torch.
    with pytest.warns(ckptreg.CheckpointWarning, match="no state of rank 1"):
        resumed = ckptreg.Checkpointer(directory, state).resume()
    return resumed.step, list(resumed.report.skipped)


def test_saving_on_rank_0_alone_is_refused_and_the_advice_works(tmp_path):
    assert on_ranks(2, save_on_rank_0_only, tmp_path / "run") == [(1, []), (1, ["rng"])]


def work_alone_on_every_rank(rank, directory):
    state = with_loader(rank)
    torch.manual_seed(rank)
    saved = torch.get_rng_state()
    for folder, saves in [(directory / f"own{rank}", True), (directory / "shared", rank == 0)]:
        with ckptreg.Checkpointer(folder, state, distributed=False) as ckpt:
            if saves:
                ckpt.save(0)
            dist.barrier()
            torch.rand(1)
            expected = saved if saves else torch.get_rng_state()
            with nullcontext() if saves else pytest.warns(match="no state of rank 1.*rank 0's"):
                ckpt.resume()
            assert torch.equal(torch.get_rng_state(), expected)


def test_a_rank_that_works_alone_never_takes_another_ranks_generators(tmp_path):
    on_ranks(2, work_alone_on_every_rank, tmp_path)


def wait_in_vain(rank, directory):
    if rank == 0:
        with (
            early_timers(),
            pytest.warns(match=r"still waiting .* save\(\).*distributed=False"),
            pytest.raises(ckptreg.CheckpointError, match="waited"),
        ):
            ckptreg.Checkpointer(directory, training(), timeout=0.5).save(0)


def test_rank_0_says_early_what_it_is_waiting_for(tmp_path):
    on_ranks(2, wait_in_vain, tmp_path)


class Spike(ckptreg.DivergedError):
    def __init__(self, step, loss):
        super().__init__(f"the loss is {loss} at step {step}")


class Failing:
    def __init__(self, fails):
        self.fails = fails

    def state_dict(self):
        if self.fails:
            raise Spike(3, 99)
        return {}

    def load_state_dict(self, state):
        """It holds nothing."""


def disagree(rank, directory):
    with ckptreg.Checkpointer(directory / f"rank{rank}", training()) as ckpt:
        for call in (ckpt.resume, lambda: ckpt.save(0)):
            with pytest.raises(ckptreg.ConfigError, match="rank 1 has .*rank1.*distributed=False"):
                call()
    with ckptreg.Checkpointer(directory / "run", {"other": Failing(rank == 1)}) as ckpt:
        with pytest.raises(ckptreg.ConfigError, match=r"in save\(\) while rank 1 is in resume"):
            ckpt.resume() if rank else ckpt.save(0)
        with pytest.raises(Spike if rank else ckptreg.DivergedError, match="the loss is 99"):
            ckpt.save(0)
    with ckptreg.Checkpointer(directory / ("link" if rank else "run"), with_loader(0)) as ckpt:
        ckpt.save(0)
    # A rank that comes after the others have given up fails too, and the next call works for all.
    hasty = ckptreg.Checkpointer(directory / "run", with_loader(0), timeout=0.2)
    dist.barrier() if rank else None
    with pytest.raises(ckptreg.CheckpointError, match="lost touch" if rank else "waited"):
        hasty.save(1)
    None if rank else dist.barrier()
    with ckptreg.Checkpointer(directory / "run", with_loader(0)) as ckpt:
        return ckpt.save(ckpt.resume().next_step).step


def test_ranks_that_disagree_all_get_an_error_and_can_go_on(tmp_path):
    (tmp_path / "link").symlink_to("run")
    assert on_ranks(2, disagree, tmp_path) == [1, 1]
    assert names(tmp_path) == ["link", "run"]


def lose_a_rank(rank, directory, victim):
    ckpt = ckptreg.Checkpointer(directory, training())
    ckpt.save(0)
    if rank == victim:
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(ckptreg.CheckpointError, match="lost touch"):
        ckpt.save(1)
    return "raised"


@pytest.mark.parametrize(("size", "victim"), [(2, 0), (3, 1)])
def test_a_dead_rank_is_an_error_on_all_others_without_a_wait(size, victim, tmp_path):
    assert on_ranks(size, lose_a_rank, tmp_path, victim).count("raised") == size - 1


def freeze_rank_0(rank, directory, connected):
    if connected:
        ckptreg.Checkpointer(directory, training()).resume()
    processes = [None, None]
    dist.all_gather_object(processes, os.getpid())
    if rank == 0:
        return None
    os.kill(processes[0], signal.SIGSTOP)  # It hosts torch's store.
    try:
        with pytest.raises(ckptreg.CheckpointError, match="waited 0.5 s"):
            ckptreg.Checkpointer(directory, training(), timeout=0.5).save(0)
    finally:
        os.kill(processes[0], signal.SIGCONT)
    return "raised"


@pytest.mark.parametrize("connected", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_the_timeout_holds_when_rank_0_is_frozen(connected, tmp_path):
    assert on_ranks(2, freeze_rank_0, tmp_path, connected)[1] == "raised"


def overlap(rank, directory):
    options = {"background": True, "every_minutes": 60}
    states = [with_loader((rank, name)) for name in "ab"]
    both = [ckptreg.Checkpointer(directory / n, s, **options) for n, s in zip("ab", states)]  # noqa: B905
    for step in range(3):
        for ckpt in both:
            ckpt.save(step)
        assert not any(ckpt.due() for ckpt in both * 5)
    for ckpt, state in zip(both, states, strict=True):
        state["loader"].position = None
        ckpt.resume()
        ckpt.close()
    return [state["loader"].position for state in states]


def test_two_background_saves_and_other_calls_do_not_get_mixed_up(tmp_path):
    assert on_ranks(2, overlap, tmp_path) == [[(rank, "a"), (rank, "b")] for rank in (0, 1)]


RESTARTED = """
import os, sys, torch, ckptreg
torch.distributed.init_process_group("gloo")
torch.manual_seed(0)
first_attempt = os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"
with ckptreg.Checkpointer(sys.argv[1], {"model": torch.nn.Linear(2, 2)}, timeout=60) as ckpt:
    start = ckpt.resume().next_step
    assert start == (0 if first_attempt else 2)
    for step in range(start, 4):
        if first_attempt and step == 2 and torch.distributed.get_rank() == 0:
            os._exit(1)
        ckpt.save(step)
"""


@pytest.mark.slow
def test_a_job_that_torchrun_restarts_carries_on(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    (tmp_path / "train.py").write_text(RESTARTED)
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc_per_node=2"]
    command += ["--max_restarts=1", "--master_addr=127.0.0.1", f"--master_port={port}"]
    # A group that connects at once can itself trip over the first attempt's keys. NCCL's is lazy.
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "TORCH_GLOO_LAZY_INIT": "1"}
    command += [tmp_path / "train.py", tmp_path / "run"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr[-3000:]
    assert "step_3.pth" in names(tmp_path / "run")
