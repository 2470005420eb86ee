"""Schedulers of each family, built from a number that stands for an edit to their settings."""

import math
from functools import partial

import torch
from torch.optim import lr_scheduler as lr


class ToldScheduler:
    """Works as timm's schedulers do: it counts nothing, and is told the update at each call."""

    def __init__(self, optimizer, t_initial):
        self.optimizer, self.t_initial, self.t_in_epochs = optimizer, t_initial, False
        self.base_values = [g.setdefault("initial_lr", g["lr"]) for g in optimizer.param_groups]

    def step_update(self, updates):
        for group, base in zip(self.optimizer.param_groups, self.base_values, strict=True):
            group["lr"] = base * (1 - updates / self.t_initial)

    def state_dict(self):
        return {key: value for key, value in vars(self).items() if key != "optimizer"}

    def load_state_dict(self, state):
        vars(self).update(state)


class Noam:
    """A hand-written scheduler, which has its own name for its count."""

    def __init__(self, optimizer, warmup_steps):
        self.opt, self.warmup, self.n, self.rate = optimizer, warmup_steps, 0, 0.0
        self.peaks = [group["lr"] for group in optimizer.param_groups]

    def step(self):
        self.n += 1
        self.rate = min(self.n / self.warmup, math.sqrt(self.warmup / self.n))
        for group, peak in zip(self.opt.param_groups, self.peaks, strict=True):
            group["lr"] = peak * self.rate

    def state_dict(self):
        return {key: value for key, value in vars(self).items() if key != "opt"}

    def load_state_dict(self, state):
        vars(self).update(state)


class Halving(lr.LRScheduler):
    """A subclass whose constructor argument ``peak`` changes as it is stepped."""

    def __init__(self, optimizer, period, peak=1.0):
        self.period, self.peak = period, peak
        super().__init__(optimizer)

    def get_lr(self):
        if self.last_epoch and self.last_epoch % self.period == 0:
            self.peak /= 2
        return [base * self.peak for base in self.base_lrs]


class WarmUp(lr.LRScheduler):
    """Hands over to a scheduler that it has in its state as a whole object."""

    def __init__(self, optimizer, steps, after):
        self.steps, self.after = steps, after
        super().__init__(optimizer)

    def get_lr(self):
        if self.last_epoch <= self.steps:
            return [base * (self.last_epoch + 1) / (self.steps + 1) for base in self.base_lrs]
        self.after.step()
        return self.after.get_last_lr()


def linear_decay(step, *, total):
    return 1 - step / total


def with_momentum(optimizer):
    return "momentum" in optimizer.defaults or "betas" in optimizer.defaults


SCHEDULERS = {
    "step": lambda o, k: lr.StepLR(o, 2 + k, 0.5),
    "multistep": lambda o, k: lr.MultiStepLR(o, [2, 4 + 4 * k]),
    "exponential": lambda o, k: lr.ExponentialLR(o, 0.9 - k / 10),
    "linear": lambda o, k: lr.LinearLR(o, 0.1 + k / 10, total_iters=8),
    "polynomial": lambda o, k: lr.PolynomialLR(o, 20 + k, 2),
    "cosine": lambda o, k: lr.CosineAnnealingLR(o, 6 + 14 * k, 1e-4),
    "restarts": lambda o, k: lr.CosineAnnealingWarmRestarts(o, 2 + k, 2),
    "lambda": lambda o, k: lr.LambdaLR(o, (lambda e: 0.8**e) if k else (lambda e: 0.9**e)),
    "partial": lambda o, k: lr.LambdaLR(o, partial(linear_decay, total=20 + 20 * k)),
    "multiplicative": lambda o, k: lr.MultiplicativeLR(o, lambda e, by=0.9 - k / 10: by),
    "one_cycle": lambda o, k: lr.OneCycleLR(
        o, [g["lr"] for g in o.param_groups], 20 + 9 * k, cycle_momentum=with_momentum(o)
    ),
    "cyclic": lambda o, k: lr.CyclicLR(
        o, [g["lr"] for g in o.param_groups], 0.5, 2 + k, cycle_momentum="momentum" in o.defaults
    ),
    "swa": lambda o, k: torch.optim.swa_utils.SWALR(o, 0.001, anneal_epochs=8 + k),
    "sequential": lambda o, k: lr.SequentialLR(
        o, [lr.LinearLR(o, total_iters=2), lr.CosineAnnealingLR(o, 9 + k)], [2]
    ),
    "chained": lambda o, k: lr.ChainedScheduler(
        [lr.ConstantLR(o, 0.5, 3 + 6 * k), lr.ExponentialLR(o, 0.9)]
    ),
    "told": lambda o, k: ToldScheduler(o, 20 + 20 * k),
    "nested": lambda o, k: WarmUp(o, 2, lr.CosineAnnealingLR(o, 9 + k)),
    "noam": lambda o, k: Noam(o, 3 + 6 * k),
    "subclass": lambda o, k: Halving(o, 2 + k),
}


def advance(scheduler, step):
    """Step a scheduler of any family after the update with this number, counted from 0."""
    if isinstance(scheduler, lr.ReduceLROnPlateau):
        scheduler.step(1.0)
    elif isinstance(scheduler, ToldScheduler):
        scheduler.step_update(step + 1)
    else:
        scheduler.step()
