"""A signal or the clock saves at the next optimizer step, and a resume loads no batch twice."""

import signal

import pytest
import torch
from mmengine.dataset import DefaultSampler, default_collate
from mmengine.hooks import Hook
from mmengine.registry import DATASETS, LOOPS
from mmengine.runner import EpochBasedTrainLoop

import ckptreg
from support.runners import EMA, build, files, interrupt, outcome, train
from support.runs import assert_same

TEMPORARY = "ckptreg_temporary.pth"
HOOK = {"preemption": True, "max_keep_ckpts": 2, "save_best": "toy/accuracy"}
WORKERS = {"train_dataloader__num_workers": 2, "train_dataloader__dataset__jitter": 0}


@DATASETS.register_module()
class Counted(DATASETS.get("ToyPoints")):
    loads = 0

    def __getitem__(self, index):
        self.loads += 1
        return super().__getitem__(index)


class Batches(Hook):
    """Notes what hooks are told of each batch. It also draws a number before each epoch."""

    def __init__(self):
        self.seen = []

    def before_train_epoch(self, runner):
        torch.rand(1)

    def after_train_iter(self, runner, batch_idx, **_):
        self.seen.append((runner.epoch, runner.iter, batch_idx, type(runner.train_dataloader)))


def run(work_dir, hook, *, signal_in=None, **options):
    witness = {"stop": signal_in, "signal": signal.SIGUSR1} if signal_in else None
    options = {"train_dataloader__dataset__type": "Counted", **options}
    runner = build(work_dir, hook, witness=witness, **options)
    runner.register_hook(batches := Batches())
    runner.seen = batches.seen
    if signal_in:
        with pytest.raises(ckptreg.Preempted):
            runner.train()
    else:
        runner.train()
    return runner


@pytest.mark.parametrize(
    ("signals", "options"),
    [
        ([1, 6, 8], {"custom_hooks": [EMA]}),
        pytest.param([7], WORKERS, marks=pytest.mark.slow),
        pytest.param(
            [7], {**WORKERS, "train_dataloader__persistent_workers": True}, marks=pytest.mark.slow
        ),
    ],
)
def test_it_goes_on_with_the_next_batch_and_ends_as_the_unbroken_run(tmp_path, signals, options):
    unbroken = run(tmp_path / "unbroken", HOOK, **options)
    seen = []
    for iteration in signals:
        seen += run(tmp_path / "run", HOOK, signal_in=iteration, **options).seen
        assert TEMPORARY in files(tmp_path / "run")
    resumed = run(tmp_path / "run", HOOK, **options)
    assert seen + resumed.seen == unbroken.seen
    assert_same(outcome(resumed), outcome(unbroken))
    assert files(tmp_path / "run") == files(tmp_path / "unbroken")
    assert resumed.train_dataloader.dataset.loads <= 8 * (16 - signals[-1])


@pytest.mark.parametrize("by_epoch", [True, False])
def test_a_stop_waits_for_the_end_of_the_accumulation_window(tmp_path, by_epoch):
    # The window of iterations 4 to 6 has a regular save and a validation in it.
    options = {"optim_wrapper__accumulative_counts": 3, "by_epoch": by_epoch, "epochs": 2}
    unbroken = run(tmp_path / "unbroken", HOOK, **options)
    assert len(run(tmp_path / "run", HOOK, signal_in=4, **options).seen) == 6
    assert_same(outcome(run(tmp_path / "run", HOOK, **options)), outcome(unbroken))


def test_the_clock_gives_no_epoch_a_file_and_a_crash_loses_no_batch(tmp_path):
    hook = {"interval": 3, "every_minutes": 1e-9, "background": True}
    options = {"epochs": 3, "randomness": {"seed": None}}
    unbroken = train(tmp_path / "unbroken", {"interval": 3}, **options)
    interrupt(tmp_path / "run", hook, after=7, epochs=3, randomness={"seed": unbroken.seed})
    resumed = train(tmp_path / "run", hook, **options)
    assert resumed.witness.iterations[0] == 7
    assert_same(outcome(resumed), outcome(unbroken))
    assert files(tmp_path / "run") == ["epoch_3.pth", "last_checkpoint"]


def test_a_warm_start_is_not_repeated_and_an_evaluation_takes_a_finished_epoch(tmp_path):
    source = tmp_path / "weights.pth"
    torch.save(build(tmp_path / "other").model.state_dict(), source)
    run(tmp_path / "run", HOOK, signal_in=2, load_from=str(source))
    source.unlink()
    with pytest.raises(ckptreg.NotFoundError, match="no checkpoint to evaluate"):
        build(tmp_path / "run").val()
    assert run(tmp_path / "run", HOOK, epochs=1, load_from=str(source)).seen[0][1] == 2


def test_another_batch_size_goes_on_at_the_same_share_of_the_epoch(tmp_path):
    run(tmp_path, HOOK, signal_in=6)
    resumed = run(tmp_path, HOOK, epochs=2, train_dataloader__batch_size=4)
    assert [seen[:3] for seen in resumed.seen] == [(1, 8 + n, n) for n in range(4, 8)]


def test_a_custom_loop_that_does_not_read_to_the_end(tmp_path):
    @LOOPS.register_module(force=True)
    class Counting(EpochBasedTrainLoop):
        def run_epoch(self):
            self.runner.call_hook("before_train_epoch")
            self.runner.model.train()
            self.batches = iter(self.dataloader)
            for index in range(len(self.dataloader)):
                self.run_iter(index, next(self.batches))
            self.runner.call_hook("after_train_epoch")
            self._epoch += 1

    train(tmp_path, train_cfg={"type": "Counting", "max_epochs": 1})
    resumed = train(tmp_path, train_cfg={"type": "Counting", "max_epochs": 2})
    assert resumed.witness.iterations == [4, 5, 6, 7]


def test_a_hook_that_counts_iterations_goes_back_into_the_epoch(tmp_path):
    hook = {"by_epoch": False, "interval": 3}
    unbroken = train(tmp_path / "unbroken", hook, epochs=2)
    interrupt(tmp_path / "run", hook, after=7, epochs=2)
    assert_same(outcome(train(tmp_path / "run", hook, epochs=2)), outcome(unbroken))


@pytest.mark.parametrize("sampler", ["InfiniteSampler", "DefaultSampler"])
@pytest.mark.parametrize("stock", [False, True])
def test_a_run_by_iteration_loads_no_batch_that_it_skips(tmp_path, sampler, stock, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda seconds: None)  # The loop does so between two passes.
    options = {"by_epoch": False, "train_dataloader__sampler__type": sampler, "model__dropout": 0}
    options.update(train_dataloader__dataset__type="Counted", train_dataloader__dataset__jitter=0)
    unbroken = train(tmp_path / "unbroken", {"interval": 5}, **options)
    interrupt(tmp_path / "run", {"interval": 5}, after=11, stock=stock, **options)
    resumed = train(tmp_path / "run", {"interval": 5}, **options)
    assert resumed.train_dataloader.dataset.loads == 8 * 6
    assert_same(outcome(resumed), outcome(unbroken))
    assert train(tmp_path / "run", **options).train_dataloader.dataset.loads == 0


@pytest.mark.parametrize("by_epoch", [True, False])
def test_a_loader_with_a_state_of_its_own(tmp_path, by_epoch, monkeypatch):
    stateful = pytest.importorskip("torchdata.stateful_dataloader")
    monkeypatch.setattr("time.sleep", lambda seconds: None)

    def start(folder, **witness):
        data = Counted(jitter=0.1)
        loader = stateful.StatefulDataLoader(
            data, 8, sampler=DefaultSampler(data, seed=0), collate_fn=default_collate
        )
        runner = build(tmp_path / folder, HOOK, by_epoch=by_epoch, epochs=3, witness=witness)
        runner.train_loop.dataloader = loader
        if not by_epoch:
            runner.train_loop.dataloader_iterator = type(runner.train_loop.dataloader_iterator)(
                loader
            )
        runner.train()
        return runner

    unbroken = start("unbroken")
    with pytest.raises(ckptreg.Preempted):
        start("run", stop=6, signal=signal.SIGUSR1)
    resumed = start("run")
    assert resumed.train_dataloader.dataset.loads == 8 * 6
    assert_same(outcome(resumed), outcome(unbroken))
