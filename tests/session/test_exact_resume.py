"""A stopped and resumed run ends bit for bit where an unbroken one does."""

import pytest
import torch

import ckptreg
from support.loops import build, by_epoch, by_iteration, outcome
from support.runs import assert_same, training

CUDA = pytest.param(
    "cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
)


@pytest.mark.parametrize("device", ["cpu", CUDA])
@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize(
    ("loop", "stop"), [(by_epoch, 2), (by_iteration, 2), (by_iteration, 3), (by_iteration, 4)]
)
def test_bit_for_bit(loop, stop, background, device, tmp_path):
    def run(name, seed, until):
        state, loader = build(seed, device=device, stateful=loop is by_iteration)
        return loop(tmp_path / name, state, loader, until, background=background), outcome(state)

    _, unbroken = run("unbroken", 1, 8)
    run("broken", 1, stop)
    first, resumed = run("broken", 2, 8)  # Another seed, so that only the file can make it equal.
    assert first == stop
    assert_same(resumed, unbroken)


def test_a_generator_in_the_state_is_restored_and_the_global_ones_can_be_skipped(tmp_path):
    state = {**training(), "shuffle": torch.Generator()}
    with ckptreg.Checkpointer(tmp_path, state) as ckpt:
        ckpt.save(0)
        own, shared = torch.rand(1, generator=state["shuffle"]), torch.rand(1)
        ckpt.resume(skip=["rng"])
        assert torch.rand(1, generator=state["shuffle"]) == own
        assert torch.rand(1) != shared
        ckpt.resume()
        assert torch.rand(1) == shared
