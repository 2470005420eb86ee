"""Other hooks, and models that load in their own way, notice no difference from the stock hook."""

import pytest
import torch
from mmengine.hooks import EMAHook, Hook
from mmengine.model import BaseTTAModel
from mmengine.registry import MODELS

import ckptreg
from support.runners import BASE, EMA, build, files, interrupt, train, weights
from support.runs import assert_same

pytestmark = pytest.mark.filterwarnings("ignore:Environment variable TORCH_FORCE_NO_WEIGHTS")

TESTING = {
    "test_cfg": {},
    "test_dataloader": BASE["val_dataloader"],
    "test_evaluator": BASE["val_evaluator"],
}


def record_events(runner):
    """Note each event as hooks of the first and the last priority get it."""
    events = []

    def recorder(priority):
        def note(stage):
            def method(self, runner, **_):
                begun = stage != "before_run" and stage != "after_load_checkpoint"
                events.append((priority, stage, runner.iter if begun else None))

            return method

        stages = [name for name in vars(Hook) if name.startswith(("before_", "after_"))]
        return type("Recorder", (Hook,), {stage: note(stage) for stage in stages})()

    for priority in ("HIGHEST", "LOWEST"):
        runner.register_hook(recorder(priority), priority)
    return events


@pytest.mark.parametrize("by_epoch", [True, False])
def test_the_same_events_come_in_the_same_order(tmp_path, by_epoch, monkeypatch):
    def events(stock):
        if stock:  # mmengine 0.10.7 cannot open its own files with torch's safe loader.
            monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
        folder = tmp_path / str(stock)
        first = {"load_from": str(folder / ("epoch_1.pth" if by_epoch else "iter_4.pth"))}
        flows = [
            ("train", {"epochs": 1}),
            ("train", {"epochs": 2}),
            ("train", {"epochs": 1, "resume": False, "work_dir": folder / "tuned", **first}),
            ("val", {"resume": False, **first}),
            ("test", {"resume": False, **first}),
        ]
        for action, options in flows:
            options = {"work_dir": folder, "custom_hooks": [EMA], **TESTING, **options}
            runner = build(stock=stock, by_epoch=by_epoch, **options)
            seen = record_events(runner)
            getattr(runner, action)()
            yield seen

    ours = list(events(stock=False))
    assert ours == list(events(stock=True))
    assert [("LOWEST", "after_load_checkpoint", None) in seen for seen in ours] == [0, 1, 1, 1, 1]


def test_a_subclass_of_the_ema_hook_chooses_the_weights(tmp_path):
    class ScoresTheTrainedWeights(EMAHook):
        def after_load_checkpoint(self, runner, checkpoint):
            for key in checkpoint["state_dict"]:
                checkpoint["state_dict"][key] = checkpoint["ema_state_dict"][f"module.{key}"]

        def before_val_epoch(self, runner):
            pass

        def after_val_epoch(self, runner, metrics=None):
            pass

    trained = train(tmp_path, epochs=1, custom_hooks=[EMA])
    runner = build(tmp_path)
    runner.register_hook(ScoresTheTrainedWeights())
    runner.val()
    assert_same(weights(runner), weights(trained))


def test_resumed_workers_start_after_other_hooks_have_set_up_the_data(tmp_path):
    class OneClass(Hook):
        def before_train_epoch(self, runner):
            runner.train_dataloader.dataset.labels = torch.full((32,), 2)

        def before_train_iter(self, runner, batch_idx, data_batch):
            seen.update(data_batch["labels"].tolist())

    seen = set()
    interrupt(tmp_path, after=5)
    workers = {"train_dataloader__num_workers": 1, "train_dataloader__persistent_workers": True}
    runner = build(tmp_path, epochs=2, **workers)
    runner.register_hook(OneClass())
    runner.train()
    assert seen == {2}


def test_a_loop_that_is_run_by_hand_saves(tmp_path):
    runner = build(tmp_path, epochs=1, param_scheduler=None)
    runner.optim_wrapper = runner.build_optim_wrapper(runner.optim_wrapper)
    runner.train_loop.run()
    assert files(tmp_path) == ["epoch_1.pth", "last_checkpoint"]


def test_a_model_inside_a_wrapper_for_test_time_augmentation(tmp_path):
    @MODELS.register_module(force=True)
    class OneView(BaseTTAModel):
        def test_step(self, data):
            return self.module.test_step(data)

        def merge_preds(self, data_samples_list):
            raise NotImplementedError

    trained = train(tmp_path, epochs=1)
    runner = build(tmp_path, model={"type": "OneView", "module": BASE["model"]}, **TESTING)
    assert runner.test() == trained.val()
    assert_same(weights(runner), weights(trained))


def test_no_credential_in_the_config_reaches_a_file(tmp_path):
    train(tmp_path, epochs=1, backend_args={"secret_key": "S3CRET", "region": "north"})
    assert b"S3CRET" not in (tmp_path / "epoch_1.pth").read_bytes()
    assert "north" in ckptreg.read(tmp_path / "epoch_1.pth")["meta"]["cfg"]
