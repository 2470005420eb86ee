"""The runner's other hooks. They set themselves up before our load, so they have to be told."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from mmcv.runner import BaseRunner, EvalHook, Fp16OptimizerHook, Hook, LrUpdaterHook

from ckptreg.integrations._checkpointer import scores_among


def ema_hooks(runner: BaseRunner, after: Hook | None = None) -> list[Any]:
    """The EMA hooks: all, or those that get each event after another hook does.

    mmdetection's are not subclasses of mmcv's, but have the same attributes.
    """
    hooks = runner.hooks[runner.hooks.index(after) if after else 0 :]
    return [hook for hook in hooks if hasattr(hook, "param_ema_buffer")]


def average_keys(runner: BaseRunner) -> set[str]:
    """The buffers of the model in which the EMA hooks keep their averages."""
    return {key for hook in ema_hooks(runner) for key in hook.param_ema_buffer.values()}


def after_warm_start(runner: BaseRunner) -> None:
    for hook in ema_hooks(runner):
        for name, buffer in hook.param_ema_buffer.items():
            hook.model_buffers[buffer].copy_(hook.model_parameters[name].detach())


def after_resume(
    runner: BaseRunner, stored: Mapping[str, Any], epochs: int, iterations: int
) -> None:
    """Of the stored meta, take only what hooks keep there. Its config is never looked at."""
    runner._epoch, runner._iter = epochs, iterations
    runner.meta = {} if runner.meta is None else runner.meta
    messages = runner.meta.setdefault("hook_msgs", {})
    messages.update(stored.get("hook_msgs", {}))
    for hook in runner.hooks:
        if isinstance(hook, LrUpdaterHook):
            LrUpdaterHook.before_run(hook, runner)  # Takes its base rates from the optimizer.
        elif isinstance(hook, EvalHook) and hook.save_best:
            hook.best_ckpt_path = messages.get("best_ckpt")
        elif isinstance(hook, Fp16OptimizerHook) and stored.get("fp16", {}).get("loss_scaler"):
            hook.loss_scaler.load_state_dict(stored["fp16"]["loss_scaler"])


def is_accumulating(runner: BaseRunner) -> bool:
    """Whether this iteration's gradients are still waiting for the optimizer's step."""
    counts = (getattr(hook, "cumulative_iters", 1) for hook in runner.hooks)
    done = runner.iter + 1
    return done != runner.max_iters and any(done % count for count in counts)


def evaluates(runner: BaseRunner, *, by_epoch: bool) -> bool:
    """Whether an ``EvalHook`` runs at the end of this epoch or iteration. All ranks agree."""
    hooks = (h for h in runner.hooks if isinstance(h, EvalHook) and h.by_epoch == by_epoch)
    return any(hook._should_evaluate(runner) for hook in hooks)


def scores(runner: BaseRunner) -> dict[str, Any]:
    """The numbers that an ``EvalHook`` has just left for the loggers, which is on rank 0 only."""
    found = [scores_among(runner.log_buffer.output)]
    found[0].pop("eval_iter_num", None)
    if runner.world_size > 1:
        torch.distributed.broadcast_object_list(found)
    return found[0]
