"""Replay a schedule: step live schedulers up to the resumed step, then put them back."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

from ckptreg._errors import CheckpointError, MismatchError, advice, listing, logger
from ckptreg._state import optimizers, schedules
from ckptreg._state.edits.notes import Unit
from ckptreg._state.edits.records import (
    PROGRESS,
    Record,
    Table,
    options_of,
    same,
    settings_in,
    table_of,
    without_code,
)
from ckptreg._state.objects import copy_of


class Outcome(NamedTuple):
    """The states of the schedulers that could be stepped, and the options before and after."""

    states: dict[str, Any]
    start: list[Table]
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
        tables: The stored options in the form in which they are compared.
        plateaus: The schedulers that scores steer, and that therefore cannot be replayed.
        skipped: The other schedulers that are not resumed.
    """

    unit: Unit
    stored: Mapping[str, Any]
    records: Mapping[str, Record]
    origins: Sequence[int | None]
    options: Sequence[Table]
    position: schedules.Position | None
    next_step: int
    updates: int | None

    def __post_init__(self) -> None:
        unit = self.unit
        self.tables = [table_of(options) for options in self.options]
        self.plateaus = [n for n in unit.schedulers if schedules.is_plateau(unit.note(n).state)]
        self.skipped = [n for n in unit.schedulers if n not in [*self.stored, *self.plateaus]]

    def record(self, name: str | None = None) -> Record:
        """The file's record of a scheduler, or by default of the optimizer. It may be empty."""
        return self.records.get(name or self.unit.name or "", Record())

    def is_same_kind(self, name: str) -> bool:
        """Whether a scheduler has the stored one's settings, but for a few that versions add."""
        mine, theirs = (
            {key for key in settings_in(state) if not key.rpartition(".")[2].startswith("_")}
            for state in (self.unit.schedulers[name].state_dict(), self.stored.get(name))
        )
        return name in self.stored and (mine <= theirs or theirs <= mine)

    def first_state(self, name: str) -> Any:
        """A scheduler's state before its first step."""
        return _overlaid(self.unit.schedulers[name].state_dict(), self.unit.note(name).state)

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
        """As ``run``, but gives None if the schedulers cannot be stepped that far."""
        try:
            return self.run(names)
        except MismatchError as error:
            logger.info("Going on without a replay. %s", error)
            return None

    def run(self, names: Sequence[str], *, stored_start: Sequence[Table] | None = None) -> Outcome:
        """Step the named schedulers, except for plateau ones. Nothing live stays changed.

        With ``stored_start``, the stored run's first values for each group, it is that run's
        schedule that is stepped through, and not the live one.
        """
        unit, as_stored = self.unit, stored_start is not None
        names = [name for name in names if name not in self.plateaus]
        with _undone_afterwards(unit, names):
            live = {n: schedules.count_in(unit.schedulers[n].state_dict()) for n in names}
            # timm's schedulers go straight to a step. All others are stepped one by one.
            steps, counts = {}, {}
            for name in names:
                if name in self.stored and schedules.is_like_timms(unit.schedulers[name]):
                    steps[name] = self._last_step_given(name)
                    continue
                self._rewind(name, as_stored=as_stored)
                if (count := self._count(name, live[name], as_stored=as_stored)) is not None:
                    counts[name] = count
            for group, start in zip(unit.groups, self.start(names), strict=True):
                group.update(copy_of(start))
            for group, start in zip(unit.groups, stored_start or (), strict=False):
                group.update(start)
            order = sorted(counts, key=self._was_stepped_last)
            pairs = [(unit.schedulers[name], counts[name]) for name in order]
            epoch_length = self.position.epoch_length if self.position and not as_stored else 0
            schedules.step_through(pairs, epoch_length)
            for name in counts:
                self._finish_epoch(name)
            for name, step in steps.items():
                self._rewind(name, as_stored=as_stored)
                schedules.go_to_step(unit.schedulers[name], step)
            states = {n: copy_of(unit.schedulers[n].state_dict()) for n in [*counts, *steps]}
            return Outcome(states, self.start(names), [options_of(group) for group in unit.groups])

    def start(self, names: Sequence[str]) -> list[Table]:
        """The groups' options before the schedulers' first step."""
        first = self.unit.note(names[0]).options if names else []
        return [*first, *self.unit.note().options[len(first) :]][: len(self.unit.groups)]

    def _rewind(self, name: str, *, as_stored: bool) -> None:
        """Put a scheduler at its start, with its own settings or with the stored ones."""
        state = self.first_state(name)
        if as_stored:
            state = _overlaid(state, without_code(self.stored[name]), ignoring=PROGRESS)
        self.unit.schedulers[name].load_state_dict(copy_of(state))

    def _count(self, name: str, live: int | None, *, as_stored: bool) -> int | None:
        """How many steps a rewound scheduler is to take. ``live`` is its count before that."""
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
        """Whether a scheduler's last rate is the stored one. If they take turns, it went last."""
        last = table_of(self.stored.get(name) or {}).get("_last_lr")
        return same(last, [table.get("lr") for table in self.tables])

    def _finish_epoch(self, name: str) -> None:
        """Step a ``CosineAnnealingWarmRestarts`` by the fraction of an epoch that the run had."""
        scheduler, stored = self.unit.schedulers[name], self.stored.get(name) or {}
        if hasattr(scheduler, "T_cur") and (fraction := stored.get("T_cur", 0) % 1):
            scheduler.step(scheduler.last_epoch + fraction)

    def _last_step_given(self, name: str) -> int:
        """For timm's kind, the step that gives the stored rate, or else the likeliest step."""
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


def _overlaid(state: Any, other: Any, ignoring: Collection[str] = ()) -> Any:
    """A copy of a scheduler's state with the values of another, in inner schedulers too."""
    if not (isinstance(state, Mapping) and isinstance(other, Mapping)):
        return state
    result = {**state, **{key: value for key, value in other.items() if key not in ignoring}}
    if "_schedulers" in state and "_schedulers" in other:
        pairs = zip(state["_schedulers"], other["_schedulers"], strict=True)
        result["_schedulers"] = [_overlaid(*pair, ignoring) for pair in pairs]
    for key, inner in state.items():
        if schedules.is_inner(inner):
            result[key] = copy.copy(inner)
            vars(result[key]).update(copy_of(_overlaid(vars(inner), other.get(key, {}), ignoring)))
    return result


@contextmanager
def _undone_afterwards(unit: Unit, names: Sequence[str]) -> Iterator[None]:
    """Undo whatever is done to a unit's groups and schedulers within."""
    with ExitStack() as undo, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Schedulers warn if the optimizer has not stepped.
        for scheduler in (unit.schedulers[name] for name in names):
            state = scheduler.state_dict()
            undo.callback(scheduler.load_state_dict, copy_of(state))
            scheduler.load_state_dict(copy_of(_overlaid(state, {})))  # This copies inner ones.
        unit.undo_groups_with(undo)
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
