"""How an optimizer's and its schedulers' settings differ from a stored run's, and which win."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ckptreg._errors import MismatchError, listing, logger, warn
from ckptreg._state import optimizers, schedules
from ckptreg._state.edits import Choice
from ckptreg._state.edits.notes import Note
from ckptreg._state.edits.records import (
    BASES,
    FUNCTION,
    Record,
    Table,
    arguments_of,
    goes_with,
    is_set_once,
    repeats_initial_values,
    same,
    settings_in,
)
from ckptreg._state.edits.replay import Replay

UNSET: Any = type("Unset", (), {"__repr__": lambda _: "not set"})()

# The keys of the edits that replace an object by one of another class, and that remove a scheduler.
CLASS, SCHEDULERS = "the class", "the list of schedulers"

# A scheduler's lists with an item for each group, which grow if a group is added during training.
_BY_GROUP = (*BASES, "min_lrs", "max_lrs", "min_values", "lr_lambdas")
_USUAL_OPTIONS = frozenset(["lr", "betas", "momentum", "weight_decay", "eps"])
# A constructor argument with such a name says where a schedule starts, and is then counted up.
_COUNT = re.compile(r"((cur|current|last|global)_)?(step|epoch|iter|iteration|count)(_num|_count)?")


@dataclass(frozen=True, eq=False)
class Edit:
    """A setting that differs.

    Attributes:
        name: The optimizer's or the scheduler's name in the state.
        index: The parameter group, or 0 in a scheduler.
        key: The setting.
        old: The stored run's value.
        new: The value that the live object was built with.
        recorded: Whether the file records ``old`` as what its run was built with. If it does not,
            ``old`` is only the value in the stored state, which training may have changed.
    """

    name: str
    index: int
    key: str
    old: Any
    new: Any
    recorded: bool = True


class Comparison:
    """Compares a unit with what a file holds for it, and sorts the differences.

    Args:
        replay: The live unit, and what the file holds for it.
        choice: The caller's ``settings``.
        resumed: Whether the optimizer itself is resumed.

    Attributes:
        name: What the optimizer is called in messages and edits.
        edits: The differences that the caller has to choose about, or has chosen about.
        applied: Those in which the live setting wins.
        overruled: Those in which the stored one does.
    """

    def __init__(self, replay: Replay, choice: Choice, *, resumed: bool) -> None:
        self._replay, self._unit = replay, replay.unit
        self.choice, self.resumed, self.name = choice, resumed, replay.unit.name or "the optimizer"
        in_groups = self._compare_groups()
        # A resume never undoes the settings of a part that it skips, so those need no choice.
        of_skipped = self._unit.options_set_by(replay.skipped)
        contested = [e for e in in_groups if resumed and not goes_with(e.key, of_skipped)]
        uncontested = [edit for edit in in_groups if edit not in contested]
        for name in replay.stored:
            contested += self._compare_scheduler(name, with_initial_values=not in_groups)
        self.edits = [edit for edit in contested if edit.recorded or choice == "new"]
        self.applied = [] if choice == "stored" else list(self.edits)
        self.overruled = [edit for edit in contested if edit not in self.applied]
        # A stored schedule that wins over a live one needs the rates that it was built on.
        if resumed or not self.overruled:
            self.applied += uncontested
        self._not_applied = [e for e in [*self.overruled, *uncontested] if e not in self.applied]

    def sentences(self, edits: list[Edit]) -> list[str]:
        """The edits in words. Those that differ only in their group share a sentence."""
        keys = {(edit.name, edit.index, edit.key) for edit in edits}
        alike: dict[tuple[str, str, str, str], list[int]] = defaultdict(list)
        for edit in edits:
            # If `initial_lr` differs, that is the rate that the user wrote. `lr` only follows it.
            if (edit.name, edit.index, f"initial_{edit.key}") not in keys:
                key = edit.key.removeprefix("initial_").lstrip("_")
                alike[edit.name, key, repr(edit.old), repr(edit.new)].append(edit.index)
        result = []
        for (name, key, old, new), indices in alike.items():
            some = name == self.name and len(indices) < len(self._unit.groups)
            where = ""
            if some and key not in (CLASS, SCHEDULERS):
                where = f" in group{'s' if indices[1:] else ''} {listing(indices)}"
            result.append(f"{name!r}: {key} was {old} and is now {new}{where}")
        return result

    def _live(self, name: str | None) -> Record:
        """The record of a live scheduler or, for None, of the optimizer."""
        # Having once chosen the stored settings, a caller is not asked again for the same objects.
        note = self._unit.note(name)
        return note.in_effect if self.choice is None else note.built

    def _compare_groups(self) -> list[Edit]:
        unit, replay, live = self._unit, self._replay, self._live(None)
        stored, arguments = replay.record(), arguments_of(optimizers.innermost(unit.optimizer))
        found: list[Edit] = []
        for index, origin in enumerate(replay.origins):
            if origin is not None:
                found += self._compare_group(index, origin, arguments)
        if not self.resumed:
            scheduled = unit.options_set_by(replay.stored)
            return [edit for edit in found if goes_with(edit.key, scheduled)]
        if stored.kind not in ("", live.kind):
            found.append(Edit(self.name, 0, CLASS, stored.kind, live.kind))
        # A trainer lists all its schedulers, so one that is absent was removed. A loop may only
        # have left it out of its state.
        all_are_listed = replay.position or (
            self.choice == "new" and not any(map(is_set_once, live.table(0)))
        )
        if all_are_listed and set(stored.schedulers) - unit.schedulers.keys():
            found.append(Edit(self.name, 0, SCHEDULERS, stored.schedulers, [*unit.schedulers]))
        return found

    def _compare_group(self, index: int, origin: int, arguments: set[str]) -> Iterator[Edit]:
        """Compare a live group with the stored one that it continues.

        ``arguments`` are the names that the optimizer's constructor takes.
        """
        name, live, stored = self.name, self._live(None), self._replay.record()
        mine, theirs, current = live.table(index), stored.table(origin), self._replay.tables[index]
        for key in mine:
            old, new, now = _values(key, mine, theirs, current)
            defaults = stored.defaults.get(key, UNSET), live.defaults.get(key, UNSET)
            # A group that was built without an option has the default, which training leaves alone.
            if old is UNSET and same(new, defaults[1]) and not same(new, now):
                old = defaults[0]
            # Some optimizers keep counters among their defaults, so only a record shows an edit.
            may_count = key in live.defaults and key not in arguments | _USUAL_OPTIONS
            assumed = (origin, key) in stored.assumed
            edit = _if_differs(Edit(name, index, key, old, new), now, assumed=assumed)
            if edit and (edit.recorded or not may_count):
                yield edit
        if _was_noted_late(mine):  # Only the defaults still show what the group was built with.
            for key, new in live.defaults.items():
                old = stored.defaults.get(key, new)
                had_default = f"initial_{key}" not in mine and same(theirs.get(key, old), old)
                if had_default and not same(old, new):
                    yield Edit(name, index, key, old, new)
        else:  # An option may have been removed, unless torch or a scheduler had put it there.
            for key in sorted(theirs.keys() - mine.keys() - stored.defaults.keys()):
                if not is_set_once(key):
                    yield Edit(name, index, key, theirs[key], UNSET)

    def _compare_scheduler(self, name: str, *, with_initial_values: bool) -> list[Edit]:
        state, live, stored = self._replay.stored[name], self._live(name), self._replay.record(name)
        if stored.kind not in ("", live.kind):
            return [Edit(name, 0, CLASS, stored.kind, live.kind)]
        now, found = settings_in(state), []
        for key, new in live.table(0).items():
            candidate = Edit(name, 0, key, stored.table(0).get(key, UNSET), new)
            edit = _if_differs(candidate, now.get(key, UNSET), assumed=(0, key) in stored.assumed)
            if edit and (with_initial_values or not repeats_initial_values(key, new)):
                found.append(edit)
        unrecorded = [edit for edit in found if not edit.recorded]
        if unrecorded and not schedules.is_from_a_known_library(self._unit.schedulers[name]):
            found = [edit for edit in found if edit.recorded]
            found += self._only_settings(name, unrecorded)
        if not stored.kind and not self._replay.is_same_kind(name):
            found.append(Edit(name, 0, CLASS, "another", live.kind, recorded=False))
        return found

    def _only_settings(self, name: str, unrecorded: list[Edit]) -> list[Edit]:
        """Leave out the differences that are only progress.

        In a scheduler of the user's own, the settings are the values that stepping leaves alone.
        """
        arguments, stored = arguments_of(self._unit.schedulers[name]), self._replay.record(name)

        def is_argument(edit: Edit) -> bool:
            key = edit.key.rpartition(".")[2].lstrip("_")
            named = key in arguments and not _COUNT.fullmatch(key)
            return named or repeats_initial_values(edit.key, edit.new)

        outcome = self._replay.run_if_possible([name])
        if outcome is None or name not in outcome.states:
            return list(filter(is_argument, unrecorded))
        stepped = settings_in(outcome.states[name])
        return [
            # A run with a record would have recorded these, had it seen the scheduler in time.
            replace(edit, recorded=bool(stored.kind) and (0, edit.key) not in stored.assumed)
            for edit in unrecorded
            # What starts as zero or as nothing may be changed by another method than `step`.
            if same(edit.new, stepped.get(edit.key)) and (edit.new or is_argument(edit))
        ]

    def report_overruled(self, file: str) -> None:
        """Say where stored settings win unasked, or cannot win although that was asked."""
        if self.choice == "stored":
            for edit in self.overruled:
                self._check_can_be_overruled(edit, file)
        elif self.overruled:
            way_out = "" if self.choice else " To apply the new ones, pass settings='new'."
            message = (
                f"{file} does not record what its run was built with, so the stored settings win: "
                f"{'; '.join(self.sentences(self.overruled)[:12])}.{way_out}"
            )
            # Training may well have changed a group's options, but not a schedule.
            if any(edit.name != self.name or is_set_once(edit.key) for edit in self.overruled):
                warn(message)
            else:
                logger.warning("%s", message)

    def _check_can_be_overruled(self, edit: Edit, file: str) -> None:
        """Refuse to keep a stored setting that the live object cannot be given."""
        kind = "optimizer" if edit.name == self.name else "scheduler"
        if edit.key == CLASS and kind == "optimizer":  # AdamW and Adam decay differently.
            problem = f"is now {edit.new}, which cannot go on as the {edit.old} in {file} would"
        elif edit.key == CLASS and not self._replay.is_same_kind(edit.name):
            problem = f"is a {edit.new}, which cannot follow the schedule in {file}"
        elif re.search(rf"\b{FUNCTION}( \d+)?'s ", edit.key):
            problem = f"has another function than the one in {file}, and a file holds no code"
        else:
            return
        raise MismatchError(
            f"{edit.name!r} {problem}. Build the {kind} that the run had, or pass settings='new'."
        )

    def records_in_effect(self, states: Mapping[str, object]) -> list[tuple[Note, Record]]:
        """The note on each object, with what the run goes by once it has these scheduler states."""
        result = [(self._unit.note(), self._in_effect(None, self._replay.origins))]
        for name in self._replay.stored:
            record, now = self._in_effect(name, [0]), settings_in(states[name])
            table = record.table(0)
            table |= {k: v for k, v in now.items() if k in table and repeats_initial_values(k, v)}
            result.append((self._unit.note(name), record))
        return result

    def _in_effect(self, name: str | None, origins: Sequence[int | None]) -> Record:
        """A live record, but with the stored settings where those have won."""
        live, stored = self._live(name), self._replay.record(name)
        # Where the live objects were first seen too late, the file may know more about them.
        tables = [
            {**(stored.table(origin) if _was_noted_late(table) else {}), **table}
            for table, origin in zip(live.tables, origins, strict=False)
        ]
        record = replace(live, tables=tables, assumed=set())
        lost = [edit for edit in self._not_applied if edit.name == (name or self.name)]
        for edit in lost:
            if not edit.recorded:
                record.assumed.add((edit.index, edit.key))
            elif edit.key == CLASS:
                record.kind = edit.old
            elif edit.key != SCHEDULERS:
                tables[edit.index][edit.key] = edit.old
        for edit in lost:
            if edit.key.startswith("initial_"):  # The live schedule's start never took effect.
                tables[edit.index].pop(edit.key.removeprefix("initial_"), None)
        return record


def _values(key: str, mine: Table, theirs: Table, current: Table) -> tuple[Any, Any, Any]:
    """An option as the stored group was built, as the live one was, and as it is in the file.

    Under a scheduler an option's value depends on the schedule, and ``initial_lr`` or the like
    holds the one that the group was built with.
    """
    first = f"initial_{key}"
    if first in mine and first in current:
        known = key in theirs and first in theirs
        return (theirs[key], mine[key], UNSET) if known else (UNSET, UNSET, UNSET)
    old, new, now = (table.get(first, table.get(key, UNSET)) for table in (theirs, mine, current))
    return old, new, now


def _was_noted_late(table: Table) -> bool:
    """Whether a group's table was made after training began, and so lacks its options."""
    return all(map(is_set_once, table))


def _if_differs(edit: Edit, now: Any, *, assumed: bool) -> Edit | None:
    """The edit, if the new value differs from the recorded one.

    Where the file records none, or one that is only ``assumed``, the new value is compared with
    the one that is ``now`` in the stored state.
    """
    is_current = _agree(edit.key, edit.new, now)
    if edit.new is UNSET or (assumed and is_current):
        return None
    if edit.old is not UNSET and not _agree(edit.key, edit.new, edit.old):
        return edit
    if (edit.old is UNSET or assumed) and now is not UNSET and not is_current:
        return replace(edit, old=now, recorded=False)
    return None


def _agree(key: str, first: Any, second: Any) -> bool:
    """Whether two values of a setting are the same, but for groups that only one of them has."""
    if key.endswith(_BY_GROUP) and isinstance(first, list) and isinstance(second, list):
        return all(map(same, first, second))
    return same(first, second)
