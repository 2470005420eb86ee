"""Which checkpoint a start or an evaluation takes, where the highest number is not the answer."""

import shutil

import pytest
from mmengine.hooks import Hook

import ckptreg
from support.runners import build, files, interrupt, log, train, weights
from support.runs import assert_same


def test_a_renamed_work_dir_finds_its_files_in_out_dir(tmp_path):
    hook = {"out_dir": str(tmp_path / "out")}
    first = train(tmp_path / "old", hook, epochs=1)
    shutil.move(tmp_path / "old", tmp_path / "new")
    tested = build(tmp_path / "new", hook)
    tested.val()
    assert_same(weights(tested), weights(first))
    assert train(tmp_path / "new", hook, epochs=2).witness.iterations[0] == 4
    assert files(tmp_path / "out/new") == ["epoch_2.pth"]


def test_a_run_whose_files_are_out_of_reach_does_not_start_afresh(tmp_path):
    hook = {"out_dir": str(tmp_path / "out")}
    train(tmp_path / "run", hook, epochs=1)
    with pytest.raises(ckptreg.ConfigError, match="filename_tmpl does not match"):
        train(tmp_path / "run", {"filename_tmpl": "e{}.pth"})
    shutil.rmtree(tmp_path / "out")
    with pytest.raises(ckptreg.NotFoundError, match="delete .*last_checkpoint"):
        train(tmp_path / "run", hook)
    (tmp_path / "run/last_checkpoint").unlink()
    assert train(tmp_path / "run", hook, epochs=1).witness.iterations[0] == 0


def test_a_stock_rerun_is_resumed_and_not_the_run_before_it(tmp_path):
    train(tmp_path, epochs=3, stock=True)
    rerun = train(tmp_path, epochs=1, stock=True, resume=False, randomness={"seed": 7})
    tested = build(tmp_path)
    with pytest.warns(ckptreg.CheckpointWarning, match="an earlier run's"):
        tested.val()
    assert_same(weights(tested), weights(rerun))
    with pytest.warns(ckptreg.CheckpointWarning):
        interrupt(tmp_path, after=5)
    with pytest.warns(ckptreg.CheckpointWarning):
        resumed = train(tmp_path, epochs=2)
    assert_same(resumed.witness.initial, weights(rerun))
    assert files(tmp_path) == ["epoch_1.pth", "epoch_2.pth", "last_checkpoint"]
    assert len(list(tmp_path.glob("set_aside/*/epoch_*.pth"))) == 2


def test_two_sources_for_a_warm_start_are_refused(tmp_path):
    with pytest.raises(ckptreg.ConfigError, match="load_from and init_from"):
        train(tmp_path, {"init_from": "a.pth"}, load_from="b.pth", resume=False)


@pytest.mark.parametrize("hook", [{}, {"init_from": "a.pth"}])
def test_an_evaluation_that_finds_no_checkpoint_raises(tmp_path, hook):
    with pytest.raises(ckptreg.NotFoundError, match="no checkpoint to evaluate"):
        build(tmp_path, hook, resume=not hook).val()
    assert "toy/accuracy" in build(tmp_path, resume=False).val()


def test_a_best_file_as_load_from_is_passed_over_aloud_before_any_hook_looks(tmp_path):
    class Early(Hook):
        def before_train(self, runner):
            self.epoch = runner.epoch

    hook = {"save_best": "auto", "rule": "greater"}
    train(tmp_path, hook, epochs=2)
    runner = build(tmp_path, hook, epochs=2, load_from=str(next(tmp_path.glob("best_*"))))
    runner.register_hook(early := Early(), "HIGHEST")
    runner.train()
    assert early.epoch == 2
    assert "load_from has no optimizer, so it is not resumed" in log(runner)
