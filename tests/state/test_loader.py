"""A plain loop that a signal stops within an epoch goes on with the very next batch."""

import copy
import os
import random
import signal

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset

import ckptreg
from support import faults
from support.runs import assert_same, names, snapshot, training


class Points(Dataset):
    def __init__(self, augmentation="none"):
        self.augmentation, self.loaded = augmentation, []

    def __len__(self):
        return 14

    def __getitem__(self, index):
        self.loaded.append(index)
        noise = random.random() + torch.rand(1).item() if self.augmentation == "global" else 0
        return torch.tensor([index / 14, noise, 1.0])


class Stream(IterableDataset):
    def __iter__(self):
        return (torch.tensor([index / 14, random.random(), 1.0]) for index in range(14))


def stateful(**options):
    module = pytest.importorskip("torchdata.stateful_dataloader")
    return module.StatefulDataLoader(Points("global"), 4, **options)


def own_generator(**options):
    return DataLoader(Points(), 4, True, generator=torch.Generator().manual_seed(1), **options)


LOADERS = {
    "augmented": lambda: DataLoader(Points("global"), 4, shuffle=True),
    "unbatched": lambda: DataLoader(Points("global"), None, sampler=range(4)),
    "set_epoch": lambda: DataLoader(Points(), 4, sampler=DistributedSampler(Points(), 1, 0)),
    "generator": own_generator,
    "stream": lambda: DataLoader(Stream(), 4),
    "list": lambda: list(torch.eye(3).repeat(4, 1, 1)),
    "stateful": lambda: stateful(shuffle=True),
    "stateful set_epoch": lambda: stateful(sampler=DistributedSampler(Points(), 1, 0)),
    "workers": lambda: DataLoader(Points(), 4, shuffle=True, num_workers=2),
    "persistent": lambda: DataLoader(Points(), 4, True, num_workers=1, persistent_workers=True),
    "generator and workers": lambda: own_generator(num_workers=1, persistent_workers=True),
}


def job(directory, make_loader, *, seed=0, signal_in=None):
    """Three epochs of four batches. The optimizer steps after every second."""
    random.seed(seed)
    torch.manual_seed(seed)
    state = training(nn.Sequential(nn.Linear(3, 4), nn.Dropout(), nn.Linear(4, 1)))
    batches = ckptreg.ResumableLoader(make_loader())
    with ckptreg.Checkpointer(directory, {**state, "data": batches}, preemption=True) as ckpt:
        for epoch in range(ckpt.resume().next_step, 3):
            if hasattr(getattr(batches, "sampler", None), "set_epoch"):
                batches.sampler.set_epoch(epoch)
            for batch in batches:
                if (epoch, batches.position) == signal_in:
                    os.kill(os.getpid(), signal.SIGTERM)
                state["model"](batch).square().sum().backward()
                if batches.position % 2 == 0:
                    state["optimizer"].step()
                    state["optimizer"].zero_grad()
                    if ckpt.due():
                        ckpt.save(epoch, temporary=True)
            ckpt.save(epoch)
    return snapshot(state), batches


@pytest.mark.parametrize(
    "kind",
    [pytest.param(k, marks=[pytest.mark.slow] * ("work" in k or "pers" in k)) for k in LOADERS],
)
def test_a_run_that_is_stopped_again_and_again_ends_as_the_unbroken_one(tmp_path, kind):
    unbroken, _ = job(tmp_path / "unbroken", LOADERS[kind])
    for seed, (place, saved) in enumerate([((0, 1), None), ((1, 2), 0), ((1, 3), 0)]):
        with pytest.raises(ckptreg.Preempted) as stop:
            job(tmp_path / "run", LOADERS[kind], seed=seed, signal_in=place)
        assert stop.value.step == saved
    assert_same(job(tmp_path / "run", LOADERS[kind], seed=7)[0], unbroken)
    (tmp_path / "run/step_2.pth").unlink()
    with pytest.warns(ckptreg.CheckpointWarning, match="gone"):
        assert_same(job(tmp_path / "run", LOADERS[kind], seed=8)[0], unbroken)


@pytest.mark.parametrize("kind", ["augmented", "stateful"])
def test_a_stopped_process_is_resumed_without_loading_what_it_has_trained(tmp_path, kind):
    LOADERS[kind]()  # The child could not skip the test.

    def first():
        try:
            job(tmp_path, LOADERS[kind], signal_in=(2, 1))
        except ckptreg.Preempted as stop:
            os._exit(stop.code)

    assert faults.outcome(faults.fork(first)) == 128 + signal.SIGTERM
    assert names(tmp_path)[0] == "ckptreg_temporary.pth"
    assert len(job(tmp_path, LOADERS[kind])[1].dataset.loaded) == 14 - 2 * 4


class Augmented(Points):
    """Draws from a generator whose state it gives to the loader, and from the global one."""

    def __init__(self):
        self.own = random.Random(0)

    def __getitem__(self, index):
        return torch.tensor([index, self.own.random(), random.random()])

    def state_dict(self):
        return {"own": self.own.getstate()}

    def load_state_dict(self, state):
        self.own.setstate(state["own"])


@pytest.mark.slow
@pytest.mark.parametrize("has_state", [False, True])
def test_what_holds_for_augmentation_in_workers(has_state):
    module = pytest.importorskip("torchdata.stateful_dataloader")
    kind = module.StatefulDataLoader if has_state else DataLoader
    first, second = (
        ckptreg.ResumableLoader(kind(Augmented(), 4, shuffle=True, num_workers=2)) for _ in "12"
    )
    unbroken = []
    for batch in first:
        unbroken.append(batch)
        if first.position == 2:
            second.load_state_dict(copy.deepcopy(first.state_dict()))
            generators = ckptreg.GlobalRNG().state_dict()
    next_pass = list(first)
    ckptreg.GlobalRNG().load_state_dict(generators)
    same = (torch.cat(list(second)) == torch.cat(unbroken[2:])).all(dim=0)
    assert same.tolist() == [True, has_state, False]
    assert_same(list(second), next_pass)


def test_another_batch_size_goes_on_at_the_same_share_of_the_epoch():
    first, second = (ckptreg.ResumableLoader(DataLoader(range(16), size)) for size in (2, 4))
    for _ in first:
        if first.position == 4:
            second.load_state_dict(first.state_dict())
    assert second.position == 2
    assert torch.cat(list(second)).tolist() == list(range(8, 16))
    assert (second.passes, len(list(second))) == (1, 4)


def test_an_iterator_that_was_left_unfinished_does_not_disturb_the_next():
    batches = ckptreg.ResumableLoader([0, 1, 2])
    old, new = iter(batches), iter(batches)
    assert [next(old), next(old), next(new)] == [0, 1, 0]
    old.close()
    assert (batches.passes, batches.position) == (1, 1)


def test_an_iterator_is_refused():
    with pytest.raises(ckptreg.ConfigError, match="starts anew"):
        ckptreg.ResumableLoader(iter([1]))
