"""Put a loop back where it was: its counters, its seeds and its early stopping."""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

from mmengine.hooks import EarlyStoppingHook
from mmengine.runner import IterBasedTrainLoop, Runner

from ckptreg._errors import logger
from ckptreg._state.schedules import Position
from ckptreg.integrations._epochs import recounted
from ckptreg.integrations.mmengine import _private
from ckptreg.integrations.mmengine._data import sampler_of


def counts_epochs(runner: Runner) -> bool:
    return not isinstance(runner.train_loop, IterBasedTrainLoop)


def position(runner: Runner, entries: Mapping[str, Any]) -> Position:
    """Where a stored run goes on. With another batch size, its epochs are other iterations."""
    meta, loop = entries["meta"], runner.train_loop
    if not counts_epochs(runner):
        return Position(meta["iter"])
    # These are the lengths that the loops were built with, from which the schedules were made.
    stored = (entries.get("message_hub") or {}).get("runtime_info", {})
    now = loop.max_iters // max(loop.max_epochs, 1)
    then = (stored.get("max_iters") or 0) // (stored.get("max_epochs") or 1)
    iterations = recounted(meta["iter"], then, now)
    return Position(iterations, meta["epoch"], now, moved=then not in (0, now))


def restore(runner: Runner, meta: Mapping[str, Any]) -> None:
    """Take the counters and the seeds from a file. This may reseed the generators."""
    loop = runner.train_loop
    _private.set_progress(loop, meta["epoch"], meta["iter"])
    runner.optim_wrapper.initialize_count_status(runner.model, loop.iter, loop.max_iters)
    _restore_seeds(runner, meta)
    _replay_scores(runner)
    live = getattr(loop.dataloader.dataset, "metainfo", None)
    if _classes(meta.get("dataset_meta")) != _classes(live):
        logger.warning("The checkpoint was trained on other classes than this dataset has.")
    logger.info("resumed epoch: %d, iter: %d", loop.epoch, loop.iter)


def early_stoppers(runner: Runner) -> list[EarlyStoppingHook]:
    return [hook for hook in runner.hooks if isinstance(hook, EarlyStoppingHook)]


def _replay_scores(runner: Runner) -> None:
    """An ``EarlyStoppingHook`` saves nothing, so it is shown the resumed hub's scores again."""
    loop = runner.train_loop
    for hook in early_stoppers(runner):
        # It may have seen a `val()` of the resumed weights, which no earlier score would beat.
        hook.wait_count, hook.best_score = 0, -math.inf if hook.rule == "greater" else math.inf
        log, stops = runner.message_hub.log_scalars.get(f"val/{hook.monitor}"), loop.stop_training
        for score in log.data[0].tolist() if log else ():
            loop.stop_training = stops  # The run went on after the earlier scores.
            hook.after_val_epoch(runner, {hook.monitor: score})


def _classes(metainfo: Any) -> Any:
    classes = metainfo.get("classes") if isinstance(metainfo, Mapping) else None
    return [*map(str, classes)] if isinstance(classes, list | tuple) else None


def _restore_seeds(runner: Runner, meta: Mapping[str, Any]) -> None:
    """With ``seed=None`` the loader has been built on a new seed by now."""
    loop, randomness = runner.train_loop, _private.randomness(runner)
    sampler = sampler_of(loop.dataloader)
    before = runner.seed, getattr(sampler, "seed", None)
    if type(seed := meta.get("seed")) is int and seed != randomness.get("seed"):
        if randomness.get("seed") is not None:
            logger.warning("The checkpoint's seed, %d, replaces the config's.", seed)
        randomness["seed"] = seed
        runner.set_randomness(**randomness)
    if before[1] is not None:
        usual = runner.seed if before[1] == before[0] else before[1]
        sampler.seed = usual if meta.get("sampler_seed") is None else meta["sampler_seed"]
    seeding = getattr(loop.dataloader, "worker_init_fn", None)
    if isinstance(seeding, partial) and seeding.keywords.get("seed") == before[0]:
        loop.dataloader.worker_init_fn = partial(seeding, seed=runner.seed)


def validation_is_due(runner: Runner) -> bool:
    """Whether the loop validates after the step that it has just finished."""
    loop = runner.train_loop
    if runner.val_loop is None or not hasattr(loop, "dynamic_intervals"):
        return False
    by_epoch = counts_epochs(runner)
    done, last = (loop.epoch, loop.max_epochs) if by_epoch else (loop.iter, loop.max_iters)
    return bool(
        done >= loop.val_begin and (done % _private.val_interval(loop) == 0 or done == last)
    )


def validate_again(runner: Runner) -> None:
    logger.info("Repeating the validation that followed the checkpoint.")
    # During a validation the hub still has the numbers of the step before it.
    before = {"iter": runner.iter - 1, "epoch": runner.epoch - counts_epochs(runner)}
    runner.message_hub.update_info_dict(before)
    runner.val_loop.run()
