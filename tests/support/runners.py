"""Real mmengine Runners on the toy model in `configs/`."""

import copy
import itertools
import os
import sys
from pathlib import Path

import torch
from mmengine import Config
from mmengine.evaluator import BaseMetric
from mmengine.hooks import EMAHook, Hook
from mmengine.logging import MessageHub
from mmengine.registry import HOOKS, METRICS, MODELS, OPTIM_WRAPPER_CONSTRUCTORS
from mmengine.runner import Runner

import ckptreg
from support.runs import ROOT, names

sys.path.insert(0, str(ROOT / "configs"))
from toy import ToyClassifier

BASE = Config.fromfile(ROOT / "configs/_base_/toy.py").to_dict()
EMA = {"type": "EMAHook", "momentum": 0.1}
_runs = itertools.count()


class Stopped(Exception):
    pass


class KeepOdd:
    @ckptreg.hookimpl
    def should_keep(self, checkpoint):
        return checkpoint.step % 2 == 1


@HOOKS.register_module()
class Witness(Hook):
    """Notes what the run does. It stops it, or sends it a signal, after an iteration."""

    priority = "LOWEST"

    def __init__(self, stop=None, signal=None, stop_in_validation=None):
        self.stop, self.signal, self.stop_in_validation = stop, signal, stop_in_validation
        self.iterations, self.validations, self.listings = [], [], []

    def before_train(self, runner):
        self.initial = weights(runner)

    def before_train_iter(self, runner, **_):
        if runner.iter == self.stop and not self.signal:
            raise Stopped
        if runner.iter + 1 == self.stop and self.signal:
            os.kill(os.getpid(), self.signal)
        self.iterations.append(runner.iter)

    def before_val(self, runner):
        if runner.message_hub.get_info("iter", -9) + 1 == self.stop_in_validation:
            raise Stopped

    def after_val(self, runner):
        self.validations.append(runner.message_hub.get_info("iter"))
        self.listings.append(files(runner.work_dir))


@METRICS.register_module()
class Scripted(BaseMetric):
    """For each metric, a score for every four iterations: one epoch."""

    default_prefix = "s"

    def __init__(self, **scores):
        super().__init__()
        self.scores = scores

    def process(self, data_batch, data_samples):
        self.results.append(0)

    def compute_metrics(self, results):
        epoch = MessageHub.get_current_instance().get_info("iter", 0) // 4
        return {name: scores[epoch] for name, scores in self.scores.items()}


@MODELS.register_module()
class TwoOptimizers(ToyClassifier):
    def train_step(self, data, optim_wrapper):
        loss = self(**data, mode="loss")["loss"]
        loss.backward()
        for wrapper in optim_wrapper.values():
            wrapper.step()
            wrapper.zero_grad()
        return {"loss": loss.detach()}


@OPTIM_WRAPPER_CONSTRUCTORS.register_module()
class OnePerPart:
    def __init__(self, *arguments, **options):
        pass

    def __call__(self, model):
        from mmengine.optim import OptimWrapper, OptimWrapperDict

        parts = {"backbone": model.backbone, "head": model.head}
        optimizers = {name: torch.optim.Adam(p.parameters(), 0.01) for name, p in parts.items()}
        return OptimWrapperDict(**{name: OptimWrapper(o) for name, o in optimizers.items()})


def build(work_dir, hook=None, *, by_epoch=True, epochs=4, witness=None, stock=False, **changes):
    """A Runner with four iterations to an epoch, which saves and validates after each four."""
    # Laying out the config's text would take a third of the run's time.
    config = Config(copy.deepcopy(BASE), format_python_code=False)
    checkpoint = {"type": "CheckpointHook" if stock else "ckptreg.MMEngineHook", "interval": 1}
    config.train_cfg.max_epochs = epochs
    if not by_epoch:
        checkpoint.update(by_epoch=False, interval=4)
        config.train_cfg = {"by_epoch": False, "max_iters": 4 * epochs, "val_interval": 4}
        config.train_dataloader.sampler.type = "InfiniteSampler"
        config.param_scheduler = [{"type": "PolyLR", "by_epoch": False, "end": 40}]
        config.log_processor = {"by_epoch": False}
    config.default_hooks = {"checkpoint": {**checkpoint, **(hook or {})}}
    config.work_dir, config.experiment_name = str(work_dir), f"run{next(_runs)}"
    for name, value in changes.items():
        if "__" in name:
            config.merge_from_dict({name.replace("__", "."): value})
        else:
            config[name] = value
    runner = QuickRunner.from_cfg(config)
    runner.witness = Witness(**witness or {})
    runner.register_hook(runner.witness)
    return runner


class QuickRunner(Runner):
    """Without the report on the machine, which takes longer than these runs do."""

    def _log_env(self, env_cfg):
        pass

    def dump_config(self):
        pass


def train(*arguments, **options):
    runner = build(*arguments, **options)
    runner.train()
    return runner


def interrupt(work_dir, hook=None, *, after, **options):
    runner = build(work_dir, hook, witness={"stop": after}, **options)
    try:
        runner.train()
    except Stopped:
        return runner
    raise AssertionError("the run was not stopped")


def weights(runner):
    return copy.deepcopy(getattr(runner.model, "module", runner.model).state_dict())


def ema(runner):
    return next((hook.ema_model for hook in runner.hooks if isinstance(hook, EMAHook)), None)


def outcome(runner):
    """All that an exact resume has to end up with."""
    losses = runner.message_hub.get_scalar("train/loss").data[0].tolist()
    average = ema(runner).state_dict() if ema(runner) else None
    return [weights(runner), runner.optim_wrapper.state_dict(), average, losses]


def files(directory):
    return [name for name in names(directory) if not Path(directory, name).is_dir()]


def log(runner):
    return Path(runner.log_dir, f"{runner.timestamp}.log").read_text()
