"""Schedulers of torch's, mmengine's and timm's kinds: what they set, and how to step them.

They are told apart by their attributes, since most of those libraries may not be installed.
"""

from __future__ import annotations

import dis
import inspect
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn

from ckptreg._state.objects import needs_no_arguments
from ckptreg._state.optimizers import groups_of

# The entry in which an adapter's `Translator.incoming` may leave a `Position`.
POSITION = "ckptreg:position"

# The entries in which a scheduler counts its steps, and those with the values that it last set.
COUNTERS = ("_global_step", "last_epoch")
LAST_VALUES = ("_last_lr", "_last_value")
# What a plateau scheduler has learnt from the scores.
SCORES = ("best", "num_bad_epochs", "cooldown_counter")

_NAME = re.compile(r"(?i:sched|warm_?up|anneal|cosine|noam|^lr(_|$))|LR$")


@dataclass(frozen=True)
class Position:
    """How far a run has got, by the count of a trainer that steps the schedulers itself.

    Attributes:
        iterations: How often the schedulers that go by iteration have been stepped.
        epochs: How often those that go by epoch have been stepped.
        epoch_length: The iterations in an epoch.
        moved: Whether the stored run counted differently, as after a change of batch size.
    """

    iterations: int
    epochs: int = 0
    epoch_length: int = 0
    moved: bool = False


def scheduler_in(name: str, value: Any) -> Any:
    """The scheduler that an object of the state is or wraps, or None."""
    if not hasattr(value, "optimizer") and hasattr(value, "optimizers"):  # As accelerate wraps it.
        value = getattr(value, "scheduler", value)
    if not hasattr(value, "__weakref__"):  # Then no note can be kept on its settings.
        return None
    if any("backward" in function.__code__.co_names for function in _code_of(value)):
        return None  # A trainer, whatever it is called. To step it would be to train.
    # Only its name shows that an object with no optimizer, such as a curriculum, is a schedule.
    names = [name, *(kind.__name__ for kind in type(value).__mro__)]
    return value if any(map(_NAME.search, names)) or _sets_options(value) else None


def _sets_options(value: Any) -> bool:
    """Whether an object holds an optimizer but no model, and has code like ``group["lr"] = x``."""
    groups, attributes = groups_of(optimizer_of(value)), getattr(value, "__dict__", {})
    if not groups or groups_of(value) is not None:  # A wrapper such as Lookahead is an optimizer.
        return False
    if any(isinstance(member, nn.Module) for member in attributes.values()):
        return False
    return any(
        (key.opname, store.opname) == ("LOAD_CONST", "STORE_SUBSCR") and key.argval in groups[0]
        for function in _code_of(value)
        for key, store in itertools.pairwise(dis.get_instructions(function))
    )


def _code_of(value: Any) -> list[Any]:
    """An object's methods, and the functions that they call by name, such as a ``set_rate``."""
    members = (member for kind in type(value).__mro__ for member in vars(kind).values())
    methods = list(filter(inspect.isfunction, members))
    named = (each.__globals__.get(name) for each in methods for name in each.__code__.co_names)
    return [*methods, *filter(inspect.isfunction, named)]


def optimizer_of(scheduler: Any) -> Any:
    """The optimizer that a scheduler holds, under any attribute, or None."""
    candidates = [
        getattr(scheduler, "optimizer", None),
        *getattr(scheduler, "__dict__", {}).values(),
    ]
    return next((value for value in candidates if groups_of(value) is not None), None)


def is_inner(value: Any) -> bool:
    """Whether an attribute of a scheduler is a scheduler too, as a warm-up's successor is."""
    return hasattr(value, "optimizer") and scheduler_in("", value) is value


def parts(scheduler: Any) -> Iterator[Any]:
    """A scheduler, and those inside it."""
    yield scheduler
    others = filter(is_inner, getattr(scheduler, "__dict__", {}).values())
    for inner in (*getattr(scheduler, "_schedulers", ()), *others):
        yield from parts(inner)


def held_by(wrapper: Any) -> list[Any]:
    """The schedulers that an object has as attributes, or in lists and dicts that are."""
    found: list[Any] = []
    for value in getattr(wrapper, "__dict__", {}).values():
        members = list(value.values()) if isinstance(value, dict) else value
        found += filter(is_inner, members if isinstance(members, list | tuple) else [value])
    return found


def is_from_a_known_library(scheduler: Any) -> bool:
    """Whether it is known which entries of a scheduler's state are changed by stepping it."""
    return all(
        type(part).__module__.startswith(("torch.", "mmengine.")) or is_like_timms(part)
        for part in parts(scheduler)
    )


def functions_of(scheduler: Any) -> list[Any]:
    """The functions of the ``LambdaLR`` and the like in a scheduler, or inside it."""
    return [f for part in parts(scheduler) for f in getattr(part, "lr_lambdas", ())]


def main_option(scheduler: Any) -> str:
    """The option that a scheduler is for. mmengine's and timm's can be for any."""
    return str(getattr(scheduler, "param_name", getattr(scheduler, "param_group_field", "lr")))


def options_set_by(scheduler: Any) -> set[str]:
    """The options of the parameter groups that a scheduler sets."""
    keys = {main_option(part) for part in parts(scheduler)}
    if "momentum" in keys or any(getattr(p, "cycle_momentum", False) for p in parts(scheduler)):
        keys |= {"momentum", "betas"}
    return keys


def last_values(state: Any) -> list[Any]:
    """The value that a scheduler last gave each group, if its state has that."""
    held = state if isinstance(state, Mapping) else {}
    return next((list(held[key]) for key in LAST_VALUES if isinstance(held.get(key), list)), [])


def is_plateau(state: Any) -> bool:
    """Whether this is the state of a scheduler that cuts the rate on a plateau."""
    return isinstance(state, Mapping) and "best" in state


def is_like_timms(scheduler: Any) -> bool:
    """Whether it counts nothing, but is given the epoch or the update at each call."""
    return hasattr(scheduler, "step_update")


def count_in(state: Any) -> int | None:
    """How often a scheduler has been stepped, if its state says so in one of the usual ways."""
    if not isinstance(state, Mapping):
        return None
    for key in COUNTERS:
        if isinstance(state.get(key), int | float):
            return int(state[key])
    return count_in(state["_schedulers"][0]) if state.get("_schedulers") else None


def can_be_stepped(scheduler: Any) -> bool:
    """Whether it has an optimizer, and a ``step`` that needs no argument."""
    step = getattr(scheduler, "step", None)
    return optimizer_of(scheduler) is not None and callable(step) and needs_no_arguments(step)


def steps_to(scheduler: Any, stored: Any) -> int | None:
    """How many steps take a scheduler to where a stored one was; None if that cannot be told.

    One that keeps its count under a name of its own is stepped once to find that name, and is
    then put back.
    """
    before = dict(scheduler.state_dict())
    if (now := count_in(before)) is not None:
        return None if (then := count_in(stored)) is None else then - now
    scheduler.step()
    after = dict(scheduler.state_dict())
    scheduler.load_state_dict(before)
    counts = [
        stored[key] - value
        for key, value in before.items()
        if type(value) is type(stored.get(key)) is int and after.get(key) == value + 1
    ]
    return max(counts, default=None)  # A smaller one counts within a cycle.


def step_through(counts: Sequence[tuple[Any, int]], epoch_length: int = 0) -> None:
    """Step each scheduler as often as its count says, in the order in which training would have.

    Order matters because a scheduler builds on the value that the one before it has left.
    """
    if not all(hasattr(scheduler, "by_epoch") for scheduler, _ in counts):
        # torch's say nothing of when they are stepped. Equal counts mean together, others in turn.
        for count, together in itertools.groupby(counts, key=lambda item: item[1]):
            _step_together([(scheduler, count) for scheduler, _ in together], range(count))
        return
    by_epoch = [item for item in counts if item[0].by_epoch]
    by_iteration = [item for item in counts if not item[0].by_epoch]
    epochs, iterations = (max((n for _, n in some), default=0) for some in (by_epoch, by_iteration))
    length = epoch_length or iterations // max(epochs, 1)
    for epoch in range(epochs):
        _step_together(by_iteration, range(epoch * length, (epoch + 1) * length))
        _step_together(by_epoch, [epoch])
    _step_together(by_iteration, range(epochs * length, iterations))


def _step_together(counts: Sequence[tuple[Any, int]], rounds: Sequence[int]) -> None:
    for done in rounds if counts else ():
        for scheduler, count in counts:
            if done < count:
                scheduler.step()


def go_to_step(scheduler: Any, step: int) -> None:
    """Bring a scheduler of timm's kind to an epoch or an update, whichever it counts."""
    (scheduler.step if getattr(scheduler, "t_in_epochs", True) else scheduler.step_update)(step)


def likely_steps(scheduler: Any, next_step: int, updates: int | None) -> Iterator[int]:
    """What a scheduler of timm's kind may last have been told, the likeliest first.

    ``updates`` is the optimizer's count of its steps, if it keeps one.
    """
    by_the_file = [next_step, max(next_step - 1, 0)]
    if getattr(scheduler, "t_in_epochs", True):
        yield from by_the_file
        return
    if updates:
        yield from (updates, updates - 1)
    yield from by_the_file
    # The file's step may be an epoch, of a length that nothing records.
    for end in range(next_step, int(getattr(scheduler, "t_initial", 0)) + 1, max(next_step, 1)):
        yield from (end, max(end - 1, 0))
