"""Every private name of mmengine's or torch's that the adapter uses. A test checks each."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any

from mmengine.dataset import InfiniteSampler
from mmengine.hooks import CheckpointHook
from mmengine.logging import MessageHub
from mmengine.runner import Runner, checkpoint
from torch import nn


def load_from(runner: Runner) -> Any:
    return runner._load_from


def resumes(runner: Runner) -> bool:
    return bool(runner._resume)


def set_resumes(runner: Runner, value: bool) -> None:
    """Other hooks look at this to tell a resume from a warm start."""
    runner._resume = value


def take_over_loading(runner: Runner) -> None:
    """Switch off ``load_or_resume``, with a value that stock code's own True can be told from."""
    runner._has_loaded = runner._has_loaded or "left to ckptreg"


def script_has_loaded(runner: Runner) -> bool:
    """Whether stock code has loaded a file, as in a direct call of ``runner.resume``."""
    return runner._has_loaded is True


def watch_loads(
    module: nn.Module,
    before: Callable[[dict[str, Any], str], None],
    after: Callable[[nn.Module, Any], None],
) -> Callable[[], None]:
    """Have torch's and mmengine's loaders call these around a module's load.

    ``before`` gets the state dict and the module's prefix in it, ahead of the module's own hooks.
    Returns the function that ends the watch, which ``after`` may call.
    """
    first = module._register_load_state_dict_pre_hook(
        lambda state, prefix, *_: before(state, prefix)
    )
    module._load_state_dict_pre_hooks.move_to_end(first.id, last=False)  # type: ignore[attr-defined]
    last = module.register_load_state_dict_post_hook(after)

    def stop() -> None:
        module._load_state_dict_pre_hooks.pop(first.id, None)
        # A new dict, since the loader may be going through the old one.
        others = (item for item in module._load_state_dict_post_hooks.items() if item[0] != last.id)
        module._load_state_dict_post_hooks = OrderedDict(others)

    return stop


def writes(module: nn.Module) -> list[tuple[int, int]]:
    """A value that changes whenever a parameter is replaced or written to."""
    return [(id(parameter), parameter._version) for parameter in module.parameters()]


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


def read_from(batches: Any, iterator: Iterator[Any]) -> None:
    """Replace the pass over the data that a loop's ``dataloader_iterator`` is in."""
    batches._iterator = iterator


def passes(batches: Any) -> int:
    """How many passes a loop's ``dataloader_iterator`` has ended."""
    return int(batches._epoch)


def set_passes(batches: Any, count: int) -> None:
    batches._epoch = count


def settle_auto(hook: CheckpointHook, metric: str) -> None:
    """Turn ``save_best="auto"`` into a metric, and find its rule as the stock hook does."""
    hook._init_rule(hook.rules, [metric])


def cache_home() -> str:
    """The folder in which an alias may name a file."""
    return str(checkpoint._get_mmengine_home())


def stock_history(pickled: dict[str, Any]) -> tuple[Any, Any]:
    """The values and the counts in the fields of a pickled ``HistoryBuffer``."""
    return pickled["_log_history"], pickled["_count_history"]
