"""Find the settings in which live optimizers and schedulers differ from a stored run's."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ckptreg._errors import listing
from ckptreg._state.edits.records import WRAPPED, Record, Table, is_set_once, same

UNSET: Any = type("Unset", (), {"__repr__": lambda _: "not set"})()

# The keys of the edits that replace an object by one of another class, and that remove a scheduler.
CLASS, SCHEDULERS = "the class", "the list of schedulers"

# A scheduler's copies of the groups' first values, and what timm's derive from them.
_BASES = ("base_lrs", "base_values", "warmup_steps")
# Its lists with an item for each group, which grow if a group is added during training.
_BY_GROUP = (*_BASES, "min_lrs", "max_lrs", "min_values", "lr_lambdas")
_USUAL_OPTIONS = frozenset(["lr", "betas", "momentum", "weight_decay", "eps"])


@dataclass(frozen=True, eq=False)
class Edit:
    """A setting that differs.

    Attributes:
        name: The optimizer's or the scheduler's name in the state.
        index: The parameter group, or 0 in a scheduler.
        key: The setting.
        old: The stored run's value.
        new: The value that the live object was built with.
        proven: Whether the file records ``old`` as what its run was built with. If it does not,
            ``old`` is only the value in the stored state, which training may have changed.
    """

    name: str
    index: int
    key: str
    old: Any
    new: Any
    proven: bool = True


def in_groups(
    name: str,
    live: Record,
    stored: Record,
    origins: Sequence[int | None],
    now: Sequence[Table],
    arguments: set[str],
) -> Iterator[Edit]:
    """Compare an optimizer's groups. ``origins`` says which stored group each live one was.

    ``now`` has each group's stored options, and ``arguments`` those of the optimizer's constructor.
    """
    for index, origin in enumerate(origins):
        if origin is None:
            continue
        mine, theirs, current = live.table(index), stored.table(origin), now[index]
        for key in mine:
            old, new, value = _values(key, mine, theirs, current)
            defaults = stored.defaults.get(key, UNSET), live.defaults.get(key, UNSET)
            # A group that was built without an option has the default, which training leaves alone.
            if old is UNSET and same(new, defaults[1]) and not same(new, value):
                old = defaults[0]
            assumed = (origin, key) in stored.assumed
            differs_now = value is not UNSET and not same(new, value)
            # Some optimizers keep counters among their defaults.
            may_count = key in live.defaults and key not in arguments | _USUAL_OPTIONS
            if new is UNSET or (assumed and same(new, value)):
                continue
            if old is not UNSET and not same(new, old):
                yield Edit(name, index, key, old, new)
            elif (old is UNSET or assumed) and differs_now and not may_count:
                yield Edit(name, index, key, value, new, proven=False)
        if was_noted_late(mine):  # Only its defaults still show what the live group was built with.
            for key, new in live.defaults.items():
                old = stored.defaults.get(key, new)
                had_default = f"initial_{key}" not in mine and same(theirs.get(key, old), old)
                if had_default and not same(old, new):
                    yield Edit(name, index, key, old, new)
        else:  # An option may have been removed, unless torch or a scheduler had put it there.
            for key in sorted(theirs.keys() - mine.keys() - stored.defaults.keys()):
                if not is_set_once(key):
                    yield Edit(name, index, key, theirs[key], UNSET)


def _values(key: str, mine: Table, theirs: Table, current: Table) -> tuple[Any, Any, Any]:
    """An option as the stored group was built, as the live one was, and as it is in the file.

    Under a scheduler an option's value depends on the schedule, and ``initial_lr`` or the like
    holds the one that the group was built with.
    """
    first = f"initial_{key}"
    if first in mine and first in current:
        known = key in theirs and first in theirs
        return (theirs[key], mine[key], UNSET) if known else (UNSET, UNSET, UNSET)
    old, new, value = (table.get(first, table.get(key, UNSET)) for table in (theirs, mine, current))
    return old, new, value


def was_noted_late(table: Table) -> bool:
    """Whether a table was made after training began."""
    return all(map(is_set_once, table))


def in_scheduler(name: str, live: Record, stored: Record, now: Table) -> Iterator[Edit]:
    """Compare a scheduler's settings. ``now`` has those in its stored state."""
    theirs = stored.table(0)
    for key, new in live.table(0).items():
        assumed = (0, key) in stored.assumed
        is_current = key in now and _agree(key, new, now[key])
        if key in theirs and not _agree(key, new, theirs[key]) and not (assumed and is_current):
            yield Edit(name, 0, key, theirs[key], new)
        elif (key not in theirs or assumed) and key in now and not is_current:
            yield Edit(name, 0, key, now[key], new, proven=False)


def _agree(key: str, first: Any, second: Any) -> bool:
    if key.endswith(_BY_GROUP) and isinstance(first, list) and isinstance(second, list):
        return all(map(same, first, second))
    return same(first, second)


def repeats_initial_values(key: str, value: Any) -> bool:
    """Whether a scheduler's setting only repeats the values that the groups were built with."""
    return key.endswith(_BASES) and isinstance(value, list) and not key.startswith(WRAPPED)


def sentences(edits: Iterable[Edit], groups: Mapping[str, int]) -> list[str]:
    """The edits in words. ``groups`` says how many groups each optimizer has."""
    edits = list(edits)
    keys = {(edit.name, edit.index, edit.key) for edit in edits}
    alike: dict[tuple[str, str, str, str], list[int]] = defaultdict(list)
    for edit in edits:
        # Where `initial_lr` differs, that is the rate that the user wrote, and `lr` only follows.
        if (edit.name, edit.index, f"initial_{edit.key}") not in keys:
            key = edit.key.removeprefix("initial_").lstrip("_")
            alike[edit.name, key, repr(edit.old), repr(edit.new)].append(edit.index)
    result = []
    for (name, key, old, new), indices in alike.items():
        some = len(indices) < groups.get(name, 0) and key not in (CLASS, SCHEDULERS)
        where = f" in group{'s' if indices[1:] else ''} {listing(indices)}" if some else ""
        result.append(f"{name!r}: {key} was {old} and is now {new}{where}")
    return result
