"""Real Lightning Trainers, with dropout, shuffling and a schedule that depends on the scores."""

import dataclasses
import enum
import os
import signal
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.callbacks import EMAWeightAveraging, ModelCheckpoint
from omegaconf import OmegaConf
from torch import nn
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import ckptreg
from ckptreg import LightningCallback, tools
from support.ranks import on_ranks
from support.runs import assert_same, names
from support.trainers import QUIET

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:lightning", "ignore::FutureWarning")

DATA = torch.randn(16, 4, generator=torch.Generator().manual_seed(0))
LAST = {"type": "keep_last", "n": 1}
BEST = {"type": "keep_best", "metric": "score", "mode": "max"}


class Stopped(Exception):
    pass


class Net(pl.LightningModule):
    """Four steps to an epoch. `scores` has one for each validation, by the step that it follows."""

    def __init__(self, width=8, settings=None, scores=None, stop=None, signal_at=None):
        super().__init__()
        self.save_hyperparameters("width", "settings")
        self.body = nn.Sequential(nn.Linear(4, width), nn.BatchNorm1d(width), nn.Dropout(0.5))
        self.head = nn.Linear(width, 1)
        self.scores, self.stop, self.signal_at, self.trained = scores or {}, stop, signal_at, []

    def on_train_epoch_start(self):
        torch.rand(1)

    def training_step(self, batch):
        if self.global_step == self.stop:
            raise Stopped
        if self.global_step == self.signal_at:
            signal.raise_signal(signal.SIGTERM)
        self.trained.append(self.global_step + 1)
        self.log("loss", loss := (self.head(self.body(batch)) - batch[:, :1]).square().mean())
        return loss

    def validation_step(self, batch):
        self.log("score", float(self.scores.get(self.global_step, 0)), batch_size=1)

    test_step = validation_step

    def configure_optimizers(self):
        torch.rand(1)
        optimizer = torch.optim.AdamW(self.parameters(), 0.1)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max", 0.5, patience=0)
        each_step = torch.optim.lr_scheduler.MultiStepLR(optimizer, [3, 10])
        return [optimizer], [
            {"scheduler": plateau, "monitor": "score", "strict": False},
            {"scheduler": each_step, "interval": "step"},
        ]


def fit(
    directory, options=None, *, net=None, seed=0, loader=None, callbacks=(), path=None, **trainer
):
    torch.manual_seed(seed)
    model = Net(**net or {})
    ours = [LightningCallback(directory, **options or {})] if directory else []
    trainer = {"max_epochs": 4, "accelerator": "cpu", **QUIET, **trainer}
    trainer = pl.Trainer(callbacks=[*ours, *callbacks], **trainer)
    path = path or (ours[0].resume_path() if ours else None)
    loader = loader or DataLoader(DATA, 4, shuffle=True)
    trainer.fit(model, loader, DataLoader(DATA, 16), ckpt_path=path)
    return trainer


def outcome(trainer):
    schedules = [config.scheduler.state_dict() for config in trainer.lr_scheduler_configs]
    return [trainer.lightning_module.state_dict(), trainer.optimizers[0].state_dict(), schedules]


@pytest.mark.parametrize(
    ("options", "trainer"),
    [
        ({}, {}),
        ({"background": True}, {"accumulate_grad_batches": 2}),
        ({}, {"max_epochs": -1, "max_steps": 16}),
        ({"by_epoch": False, "interval": 4}, {}),
        ({"by_epoch": False, "interval": 4}, {"max_epochs": -1, "max_steps": 16}),
        ({}, {"callbacks": lambda: [EMAWeightAveraging(decay=0.5)]}),
        ({}, {"loader": lambda: DataLoader(DATA, 4, shuffle=True, num_workers=1)}),
    ],
    ids=["epochs", "background", "max_steps", "steps", "steps and max_steps", "EMA", "workers"],
)
def test_a_resume_at_an_epochs_end_is_bit_for_bit(tmp_path, options, trainer):
    def arguments():
        return {name: value() if callable(value) else value for name, value in trainer.items()}

    straight = fit(None, enable_checkpointing=False, **arguments())
    stop = 4 if "accumulate_grad_batches" in trainer else 9
    with pytest.raises(Stopped):
        fit(tmp_path, options, net={"stop": stop}, **arguments())
    resumed = fit(tmp_path, options, seed=1, **arguments())
    assert resumed.lightning_module.trained[0] == (5 if stop == 4 else 9)
    assert_same(outcome(resumed), outcome(straight))


def test_a_signal_saves_inside_an_epoch_and_a_stateful_loader_goes_on(tmp_path):
    options = {"by_epoch": False, "interval": 100, "preemption": True}
    straight = fit(None, enable_checkpointing=False, loader=StatefulDataLoader(DATA, 4))
    before = signal.getsignal(signal.SIGTERM)
    with pytest.raises(ckptreg.Preempted) as caught:
        fit(tmp_path, options, net={"signal_at": 5}, loader=StatefulDataLoader(DATA, 4))
    assert (caught.value.step, signal.getsignal(signal.SIGTERM)) == (6, before)
    resumed = fit(tmp_path, options, seed=1, loader=StatefulDataLoader(DATA, 4))
    assert_same(outcome(resumed), outcome(straight))
    assert names(tmp_path) == ["last.ckpt", "step_16.ckpt", "step_6.ckpt"]


@pytest.mark.parametrize(
    "make_loader",
    [
        lambda: ckptreg.ResumableLoader(DataLoader(DATA, 4, shuffle=True)),
        lambda: StatefulDataLoader(DATA, 4),
    ],
    ids=["ResumableLoader", "StatefulDataLoader"],
)
def test_a_run_by_epoch_stops_within_one_if_its_loader_has_a_state(tmp_path, make_loader):
    options, shared = {"preemption": True}, {"accumulate_grad_batches": 2, "max_epochs": 3}
    straight = fit(None, enable_checkpointing=False, loader=make_loader(), **shared)
    with pytest.raises(ckptreg.Preempted):
        fit(tmp_path, options, net={"signal_at": 2}, loader=make_loader(), **shared)
    assert names(tmp_path) == ["ckptreg_temporary.pth", "epoch_1.ckpt", "last.ckpt"]
    with pytest.raises(Stopped):  # This leaves the checkpoint of an epoch's end.
        fit(tmp_path, options, seed=1, net={"stop": 4}, loader=make_loader(), **shared)
    assert names(tmp_path) == ["epoch_1.ckpt", "epoch_2.ckpt", "last.ckpt"]
    resumed = fit(tmp_path, options, seed=2, loader=make_loader(), **shared)
    assert resumed.lightning_module.trained == [5, 5, 6, 6]
    assert_same(outcome(resumed), outcome(straight))


def test_plugins_may_be_a_list_from_a_hydra_config(tmp_path):
    fit(tmp_path, {"plugins": OmegaConf.create([LAST])}, max_epochs=2)
    assert names(tmp_path) == ["epoch_2.ckpt", "last.ckpt"]


def test_the_clock_calls_for_saves(tmp_path):
    fit(tmp_path, {"interval": 100, "every_minutes": 1e-9}, max_epochs=2)
    assert names(tmp_path) == ["epoch_1.ckpt", "epoch_2.ckpt", "last.ckpt"]


def test_a_score_belongs_only_to_the_step_that_was_validated(tmp_path):
    scores = {8: 5, 16: 3}
    fit(tmp_path, {"plugins": [BEST]}, net={"scores": scores}, check_val_every_n_epoch=2)
    held = tools.ls(tmp_path).scores
    assert {step: s["score"] for step, s in held.items() if "score" in s} == {2: 5, 4: 3}


def test_a_best_is_refused_if_no_validation_ends_an_epoch(tmp_path):
    with pytest.raises(ckptreg.ConfigError, match="by_epoch=False"):
        fit(tmp_path, {"plugins": [BEST]}, val_check_interval=3)
    fit(tmp_path, {"plugins": [BEST]}, net={"scores": {4: 7}}, val_check_interval=2, max_epochs=1)
    assert tools.ls(tmp_path).scores[1]["score"] == 7


def test_a_best_between_saves_is_saved_and_tested(tmp_path):
    options = {"plugins": [LAST, BEST], "by_epoch": False, "interval": 5}
    net = {"scores": {2: 1, 6: 7, 10: 3}}
    trainer = fit(tmp_path, options, net=net, val_check_interval=2)
    assert names(tmp_path) == ["best.ckpt", "last.ckpt", "step_16.ckpt", "step_6.ckpt"]
    assert tools.ls(tmp_path).scores[10]["score"] == 3
    later = pl.Trainer(callbacks=[LightningCallback(tmp_path, **options)], **QUIET)
    for tester in (trainer, later):
        tester.test(model := Net(), DataLoader(DATA), ckpt_path="best", verbose=False)
        assert model.body[1].num_batches_tracked == 6


class Mode(enum.Enum):
    FAST = 1


@dataclasses.dataclass
class Settings:
    mode: Mode
    activation: type
    root: Path


@pytest.mark.parametrize("settings", [{"sizes": (1, 2)}, Settings(Mode.FAST, nn.GELU, Path("a"))])
def test_load_from_checkpoint_gives_the_hyperparameters_back(tmp_path, settings):
    net = {"width": 3, "settings": settings}
    fit(tmp_path, net=net, max_epochs=1)
    trainer = fit(tmp_path, net=net, max_epochs=2)
    plain = isinstance(settings, dict)
    model = Net.load_from_checkpoint(tmp_path / "last.ckpt", weights_only=plain)
    assert dict(model.hparams) == net
    assert_same(model.state_dict(), trainer.lightning_module.state_dict())


@pytest.mark.parametrize(
    ("arguments", "match"),
    [
        ({"net": {"settings": nn.Linear(1, 1)}}, r"ignore=\['settings'\]"),
        ({"strategy": pl.strategies.ModelParallelStrategy}, "ModelParallelStrategy"),
        ({"callbacks": ModelCheckpoint}, "ModelCheckpoint also writes"),
        ({"options": {"interval": 0}}, "interval"),
    ],
)
def test_what_cannot_work_is_refused_before_training(tmp_path, arguments, match):
    if "callbacks" in arguments:
        arguments = {"callbacks": [ModelCheckpoint(tmp_path)]}
    with pytest.raises(ckptreg.ConfigError, match=match):  # noqa: PT012
        if "strategy" in arguments:  # Its own set-up would need several devices.
            trainer = pl.Trainer(strategy=arguments["strategy"](), accelerator="cpu", **QUIET)
            LightningCallback(tmp_path).setup(trainer, Net(), "fit")
        fit(tmp_path, **arguments)
    assert names(tmp_path) == []


def test_a_warm_start_goes_through_the_plugins_and_only_once(tmp_path):
    weights = {f"old.{key}": value for key, value in Net().state_dict().items()}
    torch.save(weights, source := tmp_path / "pretrained.pth")
    rename = {"type": "rename", "rules": {r"^old\.": ""}}
    options = {"init_from": source, "plugins": [rename]}
    started = fit(tmp_path / "run", options, max_epochs=0)
    assert_same(started.lightning_module.head.weight.data, weights["old.head.weight"])
    fit(tmp_path / "run", options, max_epochs=1)
    source.unlink()
    assert fit(tmp_path / "run", options, max_epochs=2).lightning_module.trained == [5, 6, 7, 8]


class Surgeon:
    @ckptreg.hookimpl
    def remap_keys(self, weights):
        weights.put("head.bias", torch.tensor([42.0]), "a test")

    @ckptreg.hookimpl
    def on_resume(self, plan):
        plan.skip("optimizer", "it starts afresh")


def test_plugins_edit_and_skip_on_a_resume(tmp_path):
    fit(tmp_path, max_epochs=1)
    trainer = fit(tmp_path, {"plugins": [Surgeon()]}, max_epochs=1)
    assert (trainer.lightning_module.head.bias, trainer.optimizers[0].state) == (42, {})


@pytest.mark.parametrize("adopt", [False, True])
def test_a_run_that_was_begun_without_ckptreg_goes_on(tmp_path, adopt):
    fit(None, callbacks=[ModelCheckpoint(tmp_path, save_top_k=-1)], max_epochs=2)
    stock = ["epoch=0-step=4.ckpt", "epoch=1-step=8.ckpt"]
    assert [c.files[0] for c in tools.ls(tmp_path).checkpoints] == stock
    trainer = fit(tmp_path, {"plugins": [LAST], "adopt": adopt})
    assert trainer.lightning_module.trained[0] == 9
    assert names(tmp_path) == [*([] if adopt else stock), "epoch_4.ckpt", "last.ckpt"]
    if not adopt:
        assert [c.step for c in tools.ls(tmp_path).checkpoints] == [1, 2, 4]
        tools.prune(tmp_path, plugins=[LAST], adopt=True, delete=True)
        assert names(tmp_path) == ["epoch_4.ckpt", "last.ckpt"]


def test_other_saves_go_where_they_are_told_and_loggers_hear_of_ours(tmp_path):
    class Logger(pl.loggers.CSVLogger):
        def after_save_checkpoint(self, callback):
            found = pl.loggers.utilities._scan_checkpoints(callback, {})
            heard.append(sorted(os.path.basename(path) for _, path, _, _ in found))

    heard, torch_seed = [], torch.manual_seed(0)
    callback = LightningCallback(tmp_path / "run", plugins=[BEST])
    finder = pl.callbacks.LearningRateFinder(num_training_steps=3, update_attr=False)
    options = {**QUIET, "logger": Logger(tmp_path), "default_root_dir": tmp_path}
    trainer = pl.Trainer(callbacks=[callback, finder], max_epochs=2, **options)
    trainer.fit(Net(), DataLoader(DATA, 4, generator=torch_seed), DataLoader(DATA, 16))
    trainer.save_checkpoint(tmp_path / "final.ckpt")
    assert heard == [["epoch_1.ckpt"], ["epoch_1.ckpt", "epoch_2.ckpt"]]
    assert "ckptreg" not in torch.load(tmp_path / "final.ckpt")


@pytest.mark.parametrize("scheme", ["", "memory://"])
@pytest.mark.parametrize(
    ("name", "kept"), [("last.ckpt", [4]), ("epoch_2.ckpt", [4]), ("epoch_1.ckpt", [1, 4])]
)
@pytest.mark.filterwarnings("ignore:A rollback")
def test_a_path_is_pinned_unless_it_is_the_runs_newest(tmp_path, scheme, name, kept):
    run = f"{scheme}{tmp_path}"
    fit(run, max_epochs=2)
    fit(run, {"plugins": [LAST]}, path=f"{run}/{name}")
    assert [checkpoint.step for checkpoint in tools.ls(run).checkpoints] == kept


def test_a_run_at_a_url(tmp_path):
    url, options = f"memory://{tmp_path.name}/run", {"plugins": [LAST, BEST]}
    fit(url, options, max_epochs=2)
    trainer = fit(url, options, seed=1)
    assert_same(outcome(trainer), outcome(fit(None, enable_checkpointing=False)))
    trainer.test(model := Net(), DataLoader(DATA), ckpt_path="best", verbose=False)
    assert model.body[1].num_batches_tracked == 4


def fit_on_ranks(rank, directory):
    os.environ.update(LOCAL_RANK=str(rank), WORLD_SIZE="2")
    ddp = {"strategy": "ddp", "devices": 2}

    def fit_as_rank(*arguments, **options):  # Each rank has its own dropout.
        seed = pl.callbacks.LambdaCallback(on_fit_start=lambda *_: torch.manual_seed(rank))
        return fit(*arguments, callbacks=[seed], **ddp, **options)

    straight = fit_as_rank(None, enable_checkpointing=False)
    fit_as_rank(directory, {"plugins": [LAST, BEST]}, max_epochs=2)
    resumed = fit_as_rank(directory, {"plugins": [LAST, BEST]})
    assert_same(outcome(resumed)[1:], outcome(straight)[1:])
    return resumed.lightning_module.trained


def test_two_ranks_resume_bit_for_bit(tmp_path):
    assert on_ranks(2, fit_on_ranks, tmp_path) == [[5, 6, 7, 8]] * 2
    assert names(tmp_path) == ["best.ckpt", "epoch_1.ckpt", "epoch_4.ckpt", "last.ckpt"]
