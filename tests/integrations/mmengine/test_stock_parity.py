"""With stock arguments alone, the Hook leaves what the stock hook would."""

import hashlib
import shutil

import pytest
import torch

import ckptreg
from support.runners import EMA, build, files, interrupt, log, outcome, train, weights
from support.runs import assert_same

SCORES = {
    "type": "Scripted",
    "acc": [0.1, 0.3, 0.2, 0.5, 0.5, 0.4],
    "loss": [3.0, 4.0, 2.0, 2.5, 1.0, 1.5],
}
ARGUMENTS = {
    "two best": {"save_best": ["s/acc", "s/loss"], "max_keep_ckpts": 2},
    "sparse": {"interval": 3, "save_best": "s/acc"},
    "plain": {},
    "auto": {"save_best": "auto", "max_keep_ckpts": 1},
    "rule": {"save_best": "s/acc", "rule": "less", "save_last": False, "interval": 4},
    "late": {"save_begin": 3, "interval": 2, "filename_tmpl": "net-{:03d}.pt"},
    "best only": {"interval": -1, "save_best": ["s/acc", "s/loss"]},
    "light": {"save_optimizer": False, "save_param_scheduler": False, "max_keep_ckpts": 3},
}
QUICK = [("two best", True), ("sparse", False), ("auto", True)]


@pytest.mark.parametrize(
    ("case", "by_epoch"),
    [
        pytest.param(case, unit, marks=[] if (case, unit) in QUICK else pytest.mark.slow)
        for case in ARGUMENTS
        for unit in (True, False)
    ],
)
def test_the_directory_lists_the_same_at_every_step(tmp_path, case, by_epoch):
    hook = dict(ARGUMENTS[case])
    for name in {"interval", "save_begin"} & hook.keys():
        hook[name] *= 1 if by_epoch else 4
    options = {"by_epoch": by_epoch, "epochs": 6, "val_evaluator": SCORES, "model__dropout": 0}
    options["train_dataloader__dataset__jitter"] = 0
    theirs = train(tmp_path / "theirs", hook, stock=True, **options)
    ours = train(tmp_path / "ours", hook, **options)

    assert ours.witness.listings == theirs.witness.listings
    for name in files(ours.work_dir):
        mine, stock = tmp_path / "ours" / name, tmp_path / "theirs" / name
        if name == "last_checkpoint":
            assert mine.read_text() == stock.read_text().replace("theirs", "ours")
            continue
        mine, stock = torch.load(mine, weights_only=True), ckptreg.read(stock)
        assert_same(mine["state_dict"], stock["state_dict"])
        assert [mine["meta"][key] for key in ("epoch", "iter")] == [
            stock["meta"][key] for key in ("epoch", "iter")
        ]
        assert mine["meta"].keys() >= stock["meta"].keys()
        assert mine.keys() - {"ckptreg"} == stock.keys() or case in ("rule", "best only")
    for key, value in theirs.message_hub.runtime_info.items():
        if key.startswith(("best_", "last_ckpt", "keep_ckpt")):
            assert str(ours.message_hub.get_info(key)) == str(value).replace("theirs", "ours")


def test_out_dir_and_published_keys(tmp_path):
    hook = {"out_dir": str(tmp_path / "out"), "save_best": "s/acc", "published_keys": "state_dict"}
    runner = train(tmp_path / "run", hook, epochs=3, val_evaluator=SCORES)
    out = tmp_path / "out/run"
    assert files(tmp_path / "run") == ["last_checkpoint"]
    assert (tmp_path / "run/last_checkpoint").read_text() == str(out / "epoch_3.pth")
    best, last = sorted(out.glob("*-*.pth"))
    for path, stem in ((best, "best_s_acc_epoch_2"), (last, "epoch_3")):
        assert path.name == f"{stem}-{hashlib.sha256(path.read_bytes()).hexdigest()[:8]}.pth"
    assert_same(torch.load(last, weights_only=True), {"state_dict": weights(runner)})


def test_a_plugin_gives_its_retention_and_mmengine_the_names(tmp_path):
    runner = train(tmp_path, {"plugins": ["softgroup"]}, epochs=5)
    assert files(tmp_path) == [*(f"epoch_{n}.pth" for n in (1, 2, 4, 5)), "last_checkpoint"]
    assert "epoch_3.pth" in next(line for line in log(runner).splitlines() if "not kept" in line)


@pytest.mark.parametrize("two_optimizers", [False, True])
def test_a_stock_run_resumes_from_a_moved_directory(tmp_path, two_optimizers):
    options = {"custom_hooks": [EMA], "val_evaluator": SCORES, "model__dropout": 0, "epochs": 6}
    options["train_dataloader__dataset__jitter"] = 0
    hook = {"save_best": "s/acc", "max_keep_ckpts": 2}
    if two_optimizers:
        options.update(model__type="TwoOptimizers", optim_wrapper={"constructor": "OnePerPart"})
        hook["save_best"] = "auto"
    unbroken = train(tmp_path / "unbroken", hook, stock=True, **options)
    interrupt(tmp_path / "old", hook, after=17, stock=True, **options)
    shutil.move(tmp_path / "old", tmp_path / "new")

    resumed = train(tmp_path / "new", hook, **options)

    assert resumed.witness.iterations[0] == 16
    assert_same(outcome(resumed), outcome(unbroken))
    assert files(tmp_path / "new") == files(tmp_path / "unbroken")
    assert resumed.message_hub.get_info("best_ckpt") == str(tmp_path / "new/best_s_acc_epoch_4.pth")


def test_the_stock_hook_resumes_our_run(tmp_path):
    options = {"custom_hooks": [EMA], "val_evaluator": SCORES, "model__dropout": 0, "epochs": 6}
    options["train_dataloader__dataset__jitter"] = 0
    hook = {"save_best": "s/acc", "max_keep_ckpts": 2}
    unbroken = train(tmp_path / "unbroken", hook, stock=True, **options)
    interrupt(tmp_path / "run", hook, after=17, **options)

    resumed = train(tmp_path / "run", hook, stock=True, **options)

    assert resumed.witness.iterations[0] == 16
    assert_same(weights(resumed), weights(unbroken))
    assert files(tmp_path / "run") == files(tmp_path / "unbroken")


def test_scores_that_are_no_numbers_are_passed_over(tmp_path):
    scores = {"type": "Scripted", "acc": [None, 0.2, float("nan")], "table": ["text"] * 3}
    train(
        tmp_path,
        {"save_best": "s/acc", "max_keep_ckpts": 1},
        epochs=3,
        val_evaluator=scores,
        default_hooks__logger=None,
    )
    assert files(tmp_path) == ["best_s_acc_epoch_2.pth", "epoch_3.pth", "last_checkpoint"]


def test_a_config_in_a_file_is_never_run(tmp_path):
    train(tmp_path / "run", epochs=1)
    entries = ckptreg.read(tmp_path / "run/epoch_1.pth")
    del entries["ckptreg"]
    entries["meta"]["config"] = f"open({str(tmp_path / 'ran')!r}, 'w').close()"
    torch.save(entries, tmp_path / "epoch_1.pth")
    runner = train(tmp_path / "next", load_from=str(tmp_path / "epoch_1.pth"), epochs=2)
    assert runner.witness.iterations[0] == 4
    assert not (tmp_path / "ran").exists()


def test_a_hook_that_counts_epochs_in_a_loop_of_iterations_keeps_the_best(tmp_path):
    hook = {"by_epoch": True, "interval": 1, "save_best": "s/acc"}
    runner = train(tmp_path, hook, by_epoch=False, epochs=3, val_evaluator=SCORES)
    assert files(tmp_path) == ["best_s_acc_epoch_0.pth", "epoch_1.pth", "last_checkpoint"]
    assert ckptreg.read(tmp_path / "best_s_acc_epoch_0.pth")["meta"]["iter"] == 8
    assert runner.message_hub.get_info("best_score") == 0.3


@pytest.mark.parametrize(
    ("hook", "message"),
    [
        ({"plugins": ["softgrup"]}, "Did you mean 'softgroup'"),
        ({"plugins": "softgroup"}, "must be a list"),
        ({"plugins": [{"type": "keep_last", "m": 1}]}, "no option 'm'"),
        ({"max_keep_ckpt": 1}, "Did you mean 'max_keep_ckpts'"),
        ({"interval": "1"}, "whole number"),
        ({"save_best": "wobble"}, "Cannot infer the rule"),
        ({"filename_tmpl": "last.pth"}, "one {} for the step"),
        ({"every_minutes": 0}, "above 0"),
        ({"init_from": 3}, "path or a URL"),
        ({"skip": ["optimiser"]}, "Did you mean 'optimizer'"),
        ({"skip": None}, "list of names"),
        ({"strict": "no"}, "True or False"),
        ({"storage_options": "x"}, "must be a dict"),
        ({"filename_tmpl": "e{.pth"}, "filename_tmpl"),
        ({"backend_args": {"backend": "petrel"}}, "needs a URL"),
    ],
)
def test_a_bad_argument_fails_when_the_runner_is_built(tmp_path, hook, message):
    with pytest.raises(ckptreg.ConfigError, match=message):
        build(tmp_path, hook)


def test_a_second_checkpoint_hook_is_refused(tmp_path):
    with pytest.raises(ckptreg.ConfigError, match="second checkpoint hook"):
        train(tmp_path, stock=True, custom_hooks=[{"type": "ckptreg.MMEngineHook"}])
