"""The checkpoint calls of each source project's training script, made through the drop-ins."""

import logging
import sys
import types

from omegaconf import OmegaConf
from torch import nn
from yacs.config import CfgNode

from ckptreg_ovsegmentor import compat as ovsegmentor
from ckptreg_softgroup import compat as softgroup
from ckptreg_swin import compat as swin
from ckptreg_xclip import compat as xclip
from support import reference
from support.runs import fill, train, training

LOGGER = logging.getLogger("script")


def frozen(**values):
    config = CfgNode(values)
    config.freeze()
    return config


def read_only(**values):
    config = OmegaConf.create(values)
    OmegaConf.set_struct(config, True)
    OmegaConf.set_readonly(config, True)
    return config


def install_apex(monkeypatch, **state):
    """apex needs a CUDA compiler, so a module with its two state functions stands in."""
    amp, held = types.ModuleType("apex.amp"), reference.Attributes(**state)
    amp.state_dict, amp.load_state_dict = held.state_dict, held.load_state_dict
    monkeypatch.setitem(sys.modules, "apex", types.SimpleNamespace(amp=amp))
    return amp


class Script:
    """One process of a script. `start` is its first epoch, and `best` what it carries along."""

    first_epoch, best = 0, 0.0

    def __init__(self, directory, state=None, *, amp="O0", save_freq=1):
        self.directory, self.amp, self.save_freq = str(directory), amp, save_freq
        self.state = state or training()
        self.model, self.optimizer = self.state["model"], self.state["optimizer"]
        self.scheduler = self.state.setdefault("lr_scheduler", reference.Attributes())
        self.start = self.first_epoch

    def find(self):
        return self.module.auto_resume_helper(self.directory)


class Swin(Script):
    module = swin

    def config(self, source="", evaluating=False):
        return frozen(
            MODEL={"RESUME": str(source), "PRETRAINED": str(source)},
            TRAIN={"START_EPOCH": 0},
            EVAL_MODE=evaluating,
            AMP_OPT_LEVEL=self.amp,
            OUTPUT=self.directory,
        )

    def last_arguments(self):
        return self.state.setdefault("scaler", reference.Attributes(scale=1.0)), LOGGER

    def end_epoch(self, epoch, score=1.0, accuracy=1.0, *, due=True):
        if due:
            rest = (self.optimizer, self.scheduler, *self.last_arguments())
            swin.save_checkpoint(self.config(), epoch, self.model, self.best, *rest)
        self.best = max(self.best, score)

    def load(self, source, evaluating=False):
        config = self.config(source, evaluating)
        rest = (self.optimizer, self.scheduler, *self.last_arguments())
        self.best = swin.load_checkpoint(config, self.model, *rest)
        assert config.is_frozen()
        assert config.TRAIN.is_frozen()
        self.start = config.TRAIN.START_EPOCH
        return self.best

    def warm_start(self, source):
        return swin.load_pretrained(self.config(source), self.model, LOGGER)


class SwinApex(Swin):
    def last_arguments(self):
        return (LOGGER,)


class OVSegmentor(Script):
    module = ovsegmentor
    best = types.MappingProxyType({"max_accuracy": 0.0, "max_miou": 0.0})

    def config(self, source="", evaluating=False):
        return read_only(
            output=self.directory,
            checkpoint={"resume": str(source), "stage1_checkpoint": str(source)},
            evaluate={"eval_only": evaluating},
            train={"start_epoch": 0, "amp_opt_level": self.amp},
            log_dir="${output}/logs",
            image_folder="???",
        )

    def save(self, epoch, metrics, suffix=""):
        rest = (self.optimizer, self.scheduler)
        ovsegmentor.save_checkpoint(self.config(), epoch, self.model, metrics, *rest, suffix=suffix)

    def end_epoch(self, epoch, score=1.0, accuracy=1.0, *, due=True):
        before = self.best
        if due:
            self.save(epoch, before)
        self.best = {
            "max_accuracy": max(before["max_accuracy"], accuracy),
            "max_miou": max(before["max_miou"], score),
        }
        if score > before["max_miou"]:
            self.save(epoch, self.best, "best_miou")

    def load(self, source, evaluating=False):
        config = self.config(source, evaluating)
        self.best = ovsegmentor.load_checkpoint(config, self.model, self.optimizer, self.scheduler)
        assert OmegaConf.is_readonly(config.train)
        assert OmegaConf.is_struct(config.train)
        self.start = config.train.start_epoch
        return self.best

    def warm_start(self, source):
        return ovsegmentor.load_checkpoint_stage1(self.config(source), self.model)


class SoftGroup(Script):
    first_epoch = 1

    def find(self):
        return f"{self.directory}/latest.pth"

    def end_epoch(self, epoch, score=1.0, accuracy=1.0, *, due=True):
        softgroup.checkpoint_save(epoch, self.model, self.optimizer, self.directory, self.save_freq)

    def load(self, source, evaluating=False):
        if evaluating:
            return self.warm_start(source)
        self.start = softgroup.load_checkpoint(source, LOGGER, self.model, self.optimizer)
        return self.start

    def warm_start(self, source):
        return softgroup.load_checkpoint(source, LOGGER, self.model)


class XCLIP(Script):
    module = xclip

    def config(self, source="", evaluating=False):
        return frozen(
            MODEL={"RESUME": str(source)},
            TRAIN={"OPT_LEVEL": self.amp},
            TEST={"ONLY_TEST": evaluating},
            OUTPUT=self.directory,
        )

    def passed_model(self):
        return self.model

    def end_epoch(self, epoch, score=1.0, accuracy=1.0, *, due=True):
        is_best, self.best = score > self.best, max(self.best, score)
        if due:
            rest = (self.optimizer, self.scheduler, LOGGER, self.directory, is_best)
            xclip.epoch_saving(self.config(), epoch, self.passed_model(), self.best, *rest)

    def load(self, source, evaluating=False):
        config, rest = self.config(source, evaluating), (self.optimizer, self.scheduler, LOGGER)
        self.start, self.best = xclip.load_checkpoint(config, self.passed_model(), *rest)
        return [self.start, self.best]

    warm_start = load


class ViFiCLIP(XCLIP):
    def passed_model(self):
        return nn.DataParallel(self.model).cpu()

    def end_epoch(self, epoch, score=1.0, accuracy=1.0, *, due=True):
        if due:  # It validates only then.
            super().end_epoch(epoch, score)


SCRIPTS = {
    "ovsegmentor": OVSegmentor,
    "softgroup": SoftGroup,
    "swin": Swin,
    "swin_apex": SwinApex,
    "vificlip": ViFiCLIP,
    "xclip": XCLIP,
}


def script_of(record):
    return SCRIPTS[record["project"].removesuffix("_early")]


def run(script, *scores):
    for epoch, score in enumerate(scores, script.start):
        fill(train(script.state), epoch)
        script.end_epoch(epoch, score)
    return script


def contents(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir() if path.is_file()}


def warned(caplog):
    records = [r for r in caplog.records if r.levelno == logging.WARNING]
    return "\n".join(record.getMessage() for record in records)
