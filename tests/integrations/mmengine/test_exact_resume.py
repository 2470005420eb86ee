"""A stopped and resumed run is the unbroken run, with dropout, shuffling and augmentation."""

import signal

import pytest

import ckptreg
from support.runners import EMA, Stopped, build, files, interrupt, log, outcome, train, weights
from support.runs import assert_same

slow = pytest.mark.slow
SCORES = {"type": "Scripted", "acc": [0.1, 0.9, 0.2, 0.3]}
TWO_OPTIMIZERS = {"model__type": "TwoOptimizers", "optim_wrapper": {"constructor": "OnePerPart"}}


def assert_resumes_exactly(tmp_path, hook=None, *, after=9, begins=8, **options):
    unbroken = train(tmp_path / "unbroken", hook, **options)
    first = {**options, "randomness": {"seed": unbroken.seed}}
    interrupt(tmp_path / "run", hook, after=after, **first)
    resumed = train(tmp_path / "run", hook, **options)
    assert resumed.witness.iterations == list(range(begins, 16))
    assert_same(outcome(resumed), outcome(unbroken))
    assert files(tmp_path / "run") == files(tmp_path / "unbroken")
    return resumed


@pytest.mark.parametrize("by_epoch", [True, False])
@pytest.mark.parametrize("custom_hooks", [[], [EMA]], ids=["plain", "ema"])
def test_by_epoch_and_by_iteration(tmp_path, by_epoch, custom_hooks):
    hook = {"background": bool(custom_hooks) != by_epoch, "save_best": "toy/accuracy"}
    resumed = assert_resumes_exactly(tmp_path, hook, by_epoch=by_epoch, custom_hooks=custom_hooks)
    assert resumed.witness.validations == [11, 15]


def test_between_two_validations(tmp_path):
    assert_resumes_exactly(tmp_path, {"interval": 3}, by_epoch=False, after=7, begins=6)


@slow
@pytest.mark.parametrize("by_epoch", [True, False])
@pytest.mark.parametrize("workers", [0, 1])
def test_with_a_seed_drawn_at_each_start(tmp_path, by_epoch, workers):
    options = {"randomness": {"seed": None}, "train_dataloader__num_workers": workers}
    if (
        workers and not by_epoch
    ):  # The skipped batches are not loaded, so nothing is drawn for them.
        options["train_dataloader__dataset__jitter"] = 0
    assert_resumes_exactly(tmp_path, by_epoch=by_epoch, **options)


@slow
def test_with_persistent_workers_that_do_not_augment(tmp_path):
    options = {"train_dataloader__dataset__jitter": 0}
    for loader in ("train_dataloader", "val_dataloader"):
        options.update({f"{loader}__num_workers": 1, f"{loader}__persistent_workers": True})
    assert_resumes_exactly(tmp_path, **options)


@slow
def test_with_parameter_groups_accumulation_and_two_schedulers(tmp_path):
    options = {
        "optim_wrapper__accumulative_counts": 2,
        "optim_wrapper__paramwise_cfg": {"custom_keys": {"head": {"lr_mult": 2}}},
        "param_scheduler": [
            {"type": "LinearLR", "by_epoch": False, "end": 10},
            {"type": "CosineAnnealingMomentum", "T_max": 4},
        ],
    }
    assert_resumes_exactly(tmp_path, **options)


@slow
def test_with_a_schedule_that_follows_validation(tmp_path):
    plateau = {"type": "ReduceOnPlateauLR", "monitor": "s/acc", "rule": "greater", "patience": 0}
    options = {"param_scheduler": [plateau], "val_evaluator": SCORES}
    resumed = assert_resumes_exactly(tmp_path, after=13, begins=12, **options)
    assert resumed.optim_wrapper.get_lr()["lr"] == [pytest.approx(1e-3)]


@pytest.mark.parametrize("hook", [{}, {"save_best": "s/acc"}], ids=["unvalidated", "best"])
@pytest.mark.parametrize("by_epoch", [True, False])
@pytest.mark.parametrize("after", [9, 13])
def test_early_stopping_keeps_its_count(tmp_path, hook, by_epoch, after):
    stopping = {"type": "EarlyStoppingHook", "monitor": "s/acc", "rule": "greater", "patience": 2}
    scores = {"type": "Scripted", "acc": [0.1, 0.9, 0.2, 0.3, 0.4, 0.5]}
    options = {"custom_hooks": [stopping], "val_evaluator": scores, "by_epoch": by_epoch}
    interrupt(tmp_path, hook, after=after, epochs=6, **options)
    assert train(tmp_path, hook, epochs=6, **options).iter == 16
    assert train(tmp_path, hook, epochs=6, **options).witness.iterations == []


def test_a_validation_before_the_resume_does_not_stop_a_run_that_improves(tmp_path):
    stopping = {"type": "EarlyStoppingHook", "monitor": "s/acc", "rule": "greater", "patience": 2}
    scores = {"type": "Scripted", "acc": [0.1, 0.3, 0.5, 0.7]}
    options = {"custom_hooks": [stopping], "val_evaluator": scores, "resume": True}
    interrupt(tmp_path, after=13, **options)
    runner = build(tmp_path, **options)
    runner.message_hub.update_info("iter", 11)  # For the score of the weights that it evaluates.
    assert runner.val() == {"s/acc": 0.5}
    runner.train()
    assert runner.iter == 16


def test_a_validation_that_was_cut_off_is_repeated(tmp_path):
    hook = {"save_best": "s/acc"}
    with pytest.raises(Stopped):
        train(tmp_path, hook, val_evaluator=SCORES, witness={"stop_in_validation": 8})
    resumed = train(tmp_path, hook, val_evaluator=SCORES)
    assert resumed.witness.iterations[0] == 8
    assert files(tmp_path)[0] == "best_s_acc_epoch_2.pth"


@pytest.mark.parametrize(
    ("by_epoch", "step", "begins"), [(False, 6, 6), pytest.param(True, None, 6, marks=slow)]
)
def test_a_signal_saves_and_exits(tmp_path, by_epoch, step, begins):
    hook = {"interval": 100, "preemption": True, "background": True}
    handler = signal.getsignal(signal.SIGUSR1)
    unbroken = train(tmp_path / "unbroken", hook, by_epoch=by_epoch)
    with pytest.raises(ckptreg.Preempted) as stop:
        train(tmp_path, hook, by_epoch=by_epoch, witness={"stop": 6, "signal": signal.SIGUSR1})
    assert (stop.value.code, stop.value.step) == (128 + signal.SIGUSR1, step)
    resumed = train(tmp_path, hook, by_epoch=by_epoch)
    assert resumed.witness.iterations[0] == begins
    assert_same(outcome(resumed), outcome(unbroken))
    assert signal.getsignal(signal.SIGUSR1) == handler


@pytest.mark.parametrize(("minutes", "saved"), [(1e-9, [1, 2, 3, 4]), (1e9, [4])])
def test_a_cadence_in_minutes(tmp_path, minutes, saved):
    train(tmp_path, {"interval": -1, "every_minutes": minutes}, by_epoch=False, epochs=1)
    assert files(tmp_path) == [*(f"iter_{step}.pth" for step in saved), "last_checkpoint"]


def test_a_damaged_file_is_passed_over(tmp_path):
    interrupt(tmp_path, after=9)
    (tmp_path / "epoch_2.pth").write_bytes((tmp_path / "epoch_2.pth").read_bytes()[:999])
    with pytest.warns(ckptreg.CheckpointWarning) as caught:
        assert train(tmp_path).witness.iterations[0] == 4
    assert "Using epoch_1.pth" in str(caught[0].message)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model__classes": 4}, "head.weight"),
        ({"optim_wrapper__optimizer__type": "SGD"}, "another optimizer"),
        (TWO_OPTIMIZERS, "the config makes"),
    ],
)
def test_a_resume_that_does_not_fit_changes_nothing(tmp_path, change, message):
    train(tmp_path, epochs=1)
    runner = build(tmp_path, **change)
    before = weights(runner)
    with pytest.raises(ckptreg.MismatchError, match=message):
        runner.train()
    assert_same(weights(runner), before)
    several = getattr(runner.optim_wrapper, "optim_wrappers", {"": runner.optim_wrapper})
    assert runner.iter == 0
    assert not any(wrapper.optimizer.state for wrapper in several.values())
    assert "train/loss" not in runner.message_hub.log_scalars


def rates(runner):
    return list(runner.message_hub.get_scalar("train/lr").data[0])


def steps(*milestones):
    return {"type": "MultiStepLR", "milestones": milestones, "end": 9}


@pytest.mark.parametrize(
    ("edit", "logged"),
    [
        ({"param_scheduler": [steps(1, 3)]}, "milestones"),
        ({"optim_wrapper__optimizer__lr": 0.5}, "0.5"),
        ({"param_scheduler": [steps(1), steps(3)]}, "param_schedulers.1"),
        ({"param_scheduler": [{"type": "ExponentialLR", "gamma": 0.5}]}, "ExponentialLR"),
    ],
)
def test_an_edited_config_wins_and_the_log_says_what_changed(tmp_path, edit, logged):
    first = {"param_scheduler": [steps(1)]}
    train(tmp_path / "run", epochs=2, **first)
    resumed = train(tmp_path / "run", **{**first, **edit})
    unbroken = train(tmp_path / "unbroken", **{**first, **edit})
    assert rates(resumed)[8:] == pytest.approx(rates(unbroken)[8:])
    assert logged in log(resumed).partition("Checkpoints will be saved")[2]


@pytest.mark.parametrize("stock", [False, True])
def test_another_batch_size_goes_on_from_the_same_epoch(tmp_path, stock):
    def options(batch_size):
        cosine = {"type": "CosineAnnealingLR", "T_max": 4, "end": 4, "convert_to_iter_based": True}
        scaled = {"enable": True, "base_batch_size": 8}
        size = {"train_dataloader__batch_size": batch_size}
        return {"param_scheduler": [cosine], "auto_scale_lr": scaled, **size}

    interrupt(tmp_path / "run", after=9, stock=stock, **options(8))
    resumed = train(tmp_path / "run", **options(16))
    unbroken = train(tmp_path / "unbroken", **options(16))
    assert resumed.witness.iterations == [4, 5, 6, 7]
    assert rates(resumed)[-4:] == pytest.approx(rates(unbroken)[-4:])


def test_a_resume_says_what_the_file_lacks_and_keeps_to_the_schedule(tmp_path):
    halving = [{"type": "ExponentialLR", "gamma": 0.5, "end": 9}]
    train(tmp_path, {"save_optimizer": False}, epochs=2, param_scheduler=halving)
    with pytest.warns(ckptreg.CheckpointWarning) as caught:
        runner = train(tmp_path, epochs=3, custom_hooks=[EMA], param_scheduler=halving)
    said = " ".join(str(warning.message) for warning in caught)
    assert "no EMA" in said
    assert "no 'optimizer'" in said
    assert runner.witness.iterations[0] == 8
    assert runner.message_hub.get_scalar("train/lr").current() == 0.01 / 4
