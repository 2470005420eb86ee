"""Every private name of mmengine's that the adapter uses. A test fails when one of them moves."""

from __future__ import annotations

from typing import Any

from mmengine.dataset import InfiniteSampler
from mmengine.hooks import CheckpointHook
from mmengine.logging import MessageHub
from mmengine.runner import Runner, checkpoint


def load_from(runner: Runner) -> Any:
    return runner._load_from


def resumes(runner: Runner) -> bool:
    return bool(runner._resume)


def set_resumes(runner: Runner, value: bool) -> None:
    """Hooks look at this in ``after_load_checkpoint``, to tell a resume from a warm start."""
    runner._resume = value


def take_over_loading(runner: Runner) -> bool:
    """Switch off ``load_or_resume``. Says whether something had been loaded already."""
    loaded, runner._has_loaded = runner._has_loaded, True
    return bool(loaded)


def set_progress(loop: Any, epoch: int, iteration: int) -> None:
    loop._epoch, loop._iter = epoch, iteration


def randomness(runner: Runner) -> dict[str, Any]:
    """The live arguments of ``set_randomness``."""
    arguments: dict[str, Any] = runner._randomness_cfg
    return arguments


def val_interval(loop: Any) -> int:
    """The validation interval at this point of the run, given the loop's ``dynamic_intervals``."""
    loop._decide_current_val_interval()
    return int(loop.val_interval)


def resumed_keys(hub: MessageHub) -> dict[str, bool]:
    """What the hub wants saved. Its ``state_dict`` says so too, but copies all the log history."""
    keys: dict[str, bool] = hub._resumed_keys
    return keys


def rewind(sampler: InfiniteSampler) -> None:
    sampler.indices = sampler._indices_of_rank()


def start_loading(batches: Any) -> None:
    """Make onedl-mmengine's lazy iterator call ``iter(dataloader)`` now."""
    batches._ensure_iterator()


def settle_auto(hook: CheckpointHook, metric: str) -> None:
    """Turn ``save_best="auto"`` into a metric, and find its rule as the stock hook does."""
    hook._init_rule(hook.rules, [metric])


def cache_home() -> str:
    """The folder in which an alias may name a file."""
    return str(checkpoint._get_mmengine_home())


def stock_history(pickled: dict[str, Any]) -> tuple[Any, Any]:
    """The values and the counts in the fields of a pickled ``HistoryBuffer``."""
    return pickled["_log_history"], pickled["_count_history"]
