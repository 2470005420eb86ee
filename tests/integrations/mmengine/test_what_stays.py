"""The core's marked and held checkpoints, as a Runner meets them."""

import pytest
from mmengine.hooks import Hook

import ckptreg
from support.runners import EMA, build, files, train

SCORES = {"type": "Scripted", "acc": [0.1, 0.2, 0.9, 0.95]}


class Diverge(Hook):
    def after_train_iter(self, runner, **_):
        if runner.iter == 9:
            runner.model.head.weight.data.fill_(float("nan"))


def diverge(work_dir, hook, **options):
    runner = build(work_dir, hook, val_evaluator=SCORES, **options)
    runner.register_hook(Diverge())
    runner.train()
    return runner


@pytest.mark.parametrize("background", [False, True])
def test_a_diverged_model_displaces_nothing_and_is_not_resumed(tmp_path, background):
    hook = {"max_keep_ckpts": 1, "save_best": "s/acc", "background": background}
    with pytest.warns(ckptreg.CheckpointWarning, match="NaN"):
        runner = diverge(tmp_path, hook)
    sound = ["best_s_acc_epoch_2.pth", "epoch_2.pth"]
    assert files(tmp_path) == [*sound, "epoch_4.pth", "last_checkpoint"]
    told = [runner.message_hub.get_info(key) for key in ("best_ckpt", "last_ckpt")]
    assert told == [str(tmp_path / name) for name in sound]
    assert (tmp_path / "last_checkpoint").read_text() == told[1]
    with pytest.warns(ckptreg.CheckpointWarning, match="NaN"):
        assert diverge(tmp_path, hook).witness.iterations[0] == 8
    with pytest.raises(ckptreg.DivergedError):
        train(tmp_path, hook)


def test_check_finite_turns_the_check_off(tmp_path):
    diverge(tmp_path, {"max_keep_ckpts": 1, "check_finite": False})
    assert files(tmp_path) == ["epoch_4.pth", "last_checkpoint"]


def test_a_second_start_keeps_the_first_runs_newest_and_best(tmp_path):
    hook = {"max_keep_ckpts": 1, "save_best": "s/acc"}
    scores = {"type": "Scripted", "acc": [0.9, 0.1]}
    train(tmp_path, hook, epochs=2, val_evaluator=scores)
    before = {(tmp_path / n).read_bytes() for n in ("best_s_acc_epoch_1.pth", "epoch_2.pth")}
    with pytest.warns(ckptreg.CheckpointWarning):
        train(tmp_path, hook, val_evaluator=SCORES, resume=False, randomness={"seed": 5})
    assert before <= {path.read_bytes() for path in tmp_path.rglob("*.pth")}


def test_the_last_file_with_an_ema_that_the_run_gave_up_stays(tmp_path):
    train(tmp_path, {"max_keep_ckpts": 1}, epochs=1, custom_hooks=[EMA])
    train(tmp_path, {"max_keep_ckpts": 1}, epochs=3)
    assert files(tmp_path) == ["epoch_1.pth", "epoch_3.pth", "last_checkpoint"]
