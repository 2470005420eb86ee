"""Replay a schedule: step live schedulers up to the resumed step, then put them back."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ckptreg._errors import CheckpointError, MismatchError, advice, listing, logger
from ckptreg._state import optimizers, schedules
from ckptreg._state.edits.notes import Unit
from ckptreg._state.edits.records import (
    Record,
    Table,
    data_in,
    options_of,
    same,
    settings_in,
    table_of,
)
from ckptreg._state.transaction import detached


@dataclass
class Outcome:
    """The states of the schedulers that could be stepped, and the options that they left."""

    states: dict[str, Any]
    options: list[Table]


@dataclass
class Replay:
    """Steps a unit's schedulers from how they were built to where the stored run was.

    Attributes:
        unit: The live optimizer and schedulers.
        stored: The stored states of those schedulers that are resumed.
        records: What the file says that they and the optimizer were built with, by name.
        origins: The index of the stored group that each live one continues.
        options: That group's stored options.
        position: Where the run is, if its trainer says so.
        next_step: The step that the run goes on with.
        updates: How often the stored optimizer had stepped, if it counts that.
    """

    unit: Unit
    stored: Mapping[str, Any]
    records: Mapping[str, Record]
    origins: Sequence[int | None]
    options: Sequence[Table]
    position: schedules.Position | None
    next_step: int
    updates: int | None

    @cached_property
    def tables(self) -> list[Table]:
        """The stored options in the form in which they are compared."""
        return [table_of(options) for options in self.options]

    @cached_property
    def plateaus(self) -> list[str]:
        """The schedulers that scores steer."""
        return [
            n for n in self.unit.schedulers if schedules.follows_scores(self.unit.note(n).state)
        ]

    @cached_property
    def skipped(self) -> list[str]:
        """The schedulers that are not resumed, and that scores do not steer."""
        return [name for name in self.unit.schedulers if name not in [*self.stored, *self.plateaus]]

    def record(self, name: str | None = None) -> Record:
        """The file's record of a scheduler, or by default of the optimizer. It may be empty."""
        return self.records.get(name or self.unit.name or "", Record())

    def old_base(self, index: int, key: str) -> Any:
        """The value that a stored group was built with, or None if that is not known."""
        origin, live, record = self.origins[index], self.unit.note().built, self.record()
        if (first := f"initial_{key}") in self.tables[index]:
            return self.tables[index][first]
        if (origin, key) in record.assumed:
            return None
        inherits = key in live.defaults and same(live.table(index).get(key), live.defaults[key])
        return record.table(origin).get(key, record.defaults.get(key) if inherits else None)

    def run_if_possible(self, names: Sequence[str]) -> Outcome | None:
        """As ``run``, for a caller that has another way where the schedulers cannot get there."""
        try:
            return self.run(names)
        except MismatchError as error:
            logger.info("Going on without a replay. %s", error)
            return None

    def run(self, names: Sequence[str], *, stored_start: Sequence[Table] | None = None) -> Outcome:
        """Step the named schedulers. The live objects are left as they were.

        With ``stored_start``, the stored run's first values for each group, it is that run's
        schedule that is stepped through, and not the live one.
        """
        unit, as_stored = self.unit, stored_start is not None
        with _undone_afterwards(unit, names):
            live_counts = {n: schedules.count_in(unit.schedulers[n].state_dict()) for n in names}
            # timm's schedulers go straight to a step. All others are stepped one by one.
            resumed = {name: unit.schedulers[name] for name in names if name in self.stored}
            direct = [name for name in resumed if schedules.takes_the_step(resumed[name])]
            steps = {name: self._last_step_given(name) for name in direct}
            counts = {}
            for name in (name for name in names if name not in direct):
                self._rewind(name, as_stored=as_stored)
                if (count := self._count(name, live_counts[name], as_stored=as_stored)) is not None:
                    counts[name] = count
            for group, start in zip(unit.groups, self.start(names), strict=True):
                group.update(detached(start))
            for group, start in zip(unit.groups, stored_start or (), strict=False):
                group.update(start)
            order = sorted(counts, key=self._was_stepped_last)
            pairs = [(unit.schedulers[name], counts[name]) for name in order]
            schedules.step_through(
                pairs, self.position.epoch_length if self.position and not as_stored else 0
            )
            for name in counts:
                self._finish_epoch(name)
            for name, step in steps.items():
                self._rewind(name, as_stored=as_stored)
                schedules.go_to_step(unit.schedulers[name], step)
            states = {n: detached(unit.schedulers[n].state_dict()) for n in [*counts, *steps]}
            return Outcome(states, [options_of(group) for group in unit.groups])

    def start(self, names: Sequence[str]) -> list[Table]:
        """The groups' options before the schedulers' first step."""
        first = self.unit.note(names[0]).options if names else []
        return [*first, *self.unit.note().options[len(first) :]][: len(self.unit.groups)]

    def _rewind(self, name: str, *, as_stored: bool) -> None:
        """Put a scheduler at its start, with its own settings or with the stored ones."""
        scheduler = self.unit.schedulers[name]
        state = overlaid(scheduler.state_dict(), self.unit.note(name).state)
        if as_stored:
            state = overlaid(state, _without_progress(self.stored[name]))
        scheduler.load_state_dict(detached(state))

    def _count(self, name: str, live: int | None, *, as_stored: bool) -> int | None:
        """How many steps a scheduler that has just been rewound is behind."""
        scheduler, stored = self.unit.schedulers[name], self.stored.get(name)
        if not schedules.can_be_stepped(scheduler):
            return None
        start = schedules.count_in(scheduler.state_dict()) or 0
        by_epoch = getattr(scheduler, "by_epoch", None)
        count: int | None
        if self.position and by_epoch is not None and not as_stored:
            count = (self.position.epochs if by_epoch else self.position.iterations) - start
        elif stored is None:  # It is skipped, so it stays where it is.
            count = (live or 0) - start
        elif by_epoch is not None and stored.get("by_epoch", by_epoch) != by_epoch:
            alike = (s for s in self.stored.values() if s.get("by_epoch") == by_epoch)
            if (count := schedules.count_in(next(alike, None))) is None:
                raise MismatchError(
                    f"One of {name!r} and its stored state counts epochs and the other iterations. "
                    f"Pass skip=[{name!r}], and step it up to the resumed step yourself."
                )
        else:
            count = schedules.steps_to(scheduler, stored)
        if count is not None and count < 0:
            raise MismatchError(
                f"{name!r} is already past the checkpoint, and cannot be stepped back. Build the "
                "optimizer and its schedulers anew before resuming."
            )
        return count

    def _was_stepped_last(self, name: str) -> bool:
        """Of torch's schedulers that take turns, the last is the one that knows the stored rate."""
        last = table_of(self.stored.get(name) or {}).get("_last_lr")
        return same(last, [table.get("lr") for table in self.tables])

    def _finish_epoch(self, name: str) -> None:
        """``CosineAnnealingWarmRestarts`` may have been stepped to a fraction of an epoch."""
        scheduler, stored = self.unit.schedulers[name], self.stored.get(name) or {}
        if hasattr(scheduler, "T_cur") and (fraction := stored.get("T_cur", 0) % 1):
            scheduler.step(scheduler.last_epoch + fraction)

    def _last_step_given(self, name: str) -> int:
        """The step at which the stored schedule gives the stored rate, or else the likeliest."""
        scheduler = self.unit.schedulers[name]
        key = schedules.main_option(scheduler)
        wanted = [table.get(key) for table in self.tables]
        likeliest = next(schedules.likely_steps(scheduler, self.next_step, self.updates))
        if settings_in(self.stored[name]).keys() != settings_in(scheduler.state_dict()).keys():
            return likeliest
        self._rewind(name, as_stored=True)
        for step in schedules.likely_steps(scheduler, self.next_step, self.updates):
            schedules.go_to_step(scheduler, step)
            if same(wanted, [table_of({key: group[key]})[key] for group in self.unit.groups]):
                return step
        return likeliest


def overlaid(state: Any, other: Any) -> Any:
    """A copy of a scheduler's state with the values of another, in inner schedulers too."""
    if not (isinstance(state, Mapping) and isinstance(other, Mapping)):
        return state
    result = {**state, **other}
    if "_schedulers" in state and "_schedulers" in other:
        pairs = zip(state["_schedulers"], other["_schedulers"], strict=True)
        result["_schedulers"] = [overlaid(*pair) for pair in pairs]
    for key, inner in state.items():
        if schedules.is_inner(inner):
            result[key] = copy.copy(inner)
            vars(result[key]).update(detached(overlaid(vars(inner), other.get(key, {}))))
    return result


def _without_progress(state: Any) -> Any:
    data, settings = data_in(state), settings_in(state)
    result = {key: value for key, value in data.items() if key in settings}
    result |= {k: _without_progress(v) for k, v in data.items() if type(v) is schedules.Attributes}
    if "_schedulers" in data:
        result["_schedulers"] = [_without_progress(inner) for inner in data["_schedulers"]]
    return result


@contextmanager
def _undone_afterwards(unit: Unit, names: Sequence[str]) -> Iterator[None]:
    """Undo whatever is done to a unit's groups and schedulers within."""
    with ExitStack() as undo, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Schedulers warn if the optimizer has not stepped.
        for scheduler in (unit.schedulers[name] for name in names):
            state = scheduler.state_dict()
            undo.callback(scheduler.load_state_dict, detached(state))
            scheduler.load_state_dict(detached(overlaid(state, {})))  # Copies of inner schedulers.
        undo.callback(undo_for_groups(unit))
        for group in unit.groups:
            group.update(options_of(group))  # Copies, since a tensor is changed in place.
        # A hand-written scheduler may step the optimizer too. Without gradients that does nothing.
        for parameter in optimizers.parameters_of(unit.optimizer):
            if parameter.grad is not None:
                undo.callback(setattr, parameter, "grad", parameter.grad)
                parameter.grad = None
        try:
            yield
        except CheckpointError:
            raise
        except Exception as error:
            raise MismatchError(
                f"{listing(names)} could not be stepped up to the resumed step: {error!r}. Nothing "
                "was changed. Give it settings that reach that step"
                + advice(f", or pass skip={[*names]!r}.", ".")
            ) from error


def undo_for_groups(unit: Unit) -> Callable[[], None]:
    """A function that gives a unit's parameter groups exactly the entries that they have now."""
    copies = [dict(group) for group in unit.groups]

    def put_back() -> None:
        for group, entries in zip(unit.groups, copies, strict=False):
            for key in group.keys() - entries.keys():
                del group[key]
            group.update(entries)

    return put_back
