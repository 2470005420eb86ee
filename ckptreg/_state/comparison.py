"""How an optimizer's and its schedulers' settings differ from a stored run's, and which win."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from ckptreg._errors import MismatchError, logger, warn
from ckptreg._state import edits, optimizers, schedules
from ckptreg._state.edits import CLASS, SCHEDULE, Choice, Differences, Edit
from ckptreg._state.records import (
    Record,
    arguments_of,
    is_about,
    is_fixed,
    is_same_kind,
    same,
    settings_in,
)
from ckptreg._state.replay import Replay

# A constructor argument with such a name says where a schedule starts, and is then counted up.
_COUNT = re.compile(r"((cur|current|last|global)_)?(step|epoch|iter|iteration|count)(_num|_count)?")


class Comparison:
    """Compares a unit with what a file holds for it, and sorts the differences.

    Args:
        replay: The live unit, and what the file holds for it.
        records: The file's records, by name.
        choice: The caller's ``settings``.
        resumed: Whether the optimizer itself is resumed.

    Attributes:
        name: What the optimizer is called in messages and edits.
        record: The file's record of the optimizer.
        edits: The differences that the caller has to choose about, or has chosen about.
        applied: Those in which the live setting wins.
        overruled: Those in which the stored one does.
    """

    def __init__(
        self, replay: Replay, records: Mapping[str, Record], choice: Choice, *, resumed: bool
    ) -> None:
        self._replay, self._unit = replay, replay.unit
        self.choice, self.resumed, self.name = choice, resumed, replay.unit.name or "the optimizer"
        self.record = records.get(self.name, Record())
        self._records = {name: records.get(name, Record()) for name in replay.stored}
        groups = self._compare_groups()
        self._found: dict[str | None, Differences] = {None: groups}
        for name in replay.stored:
            self._found[name] = self._compare_scheduler(name, with_bases=not groups.all)
        # What belongs to a part that is left alone is never undone, so there is nothing to ask.
        left = self._unit.driven(replay.skipped)
        left_alone = [edit for edit in groups.all if not resumed or is_about(edit.key, left)]
        self.edits = [
            edit
            for found in self._found.values()
            for edit in _without(found.all if choice == "new" else found.edits, left_alone)
        ]
        self.applied = [] if choice == "stored" else list(self.edits)
        every = (edit for found in self._found.values() for edit in found.all)
        self.overruled = _without(every, [*self.applied, *left_alone])
        # A stored schedule that wins over a live one needs the rates that it was built on.
        if resumed or not self.overruled:
            self.applied += left_alone

    def sentences(self, some: Iterable[Edit]) -> list[str]:
        return edits.sentences(some, {self.name: len(self._unit.groups)})

    def _live(self, name: str | None) -> Record:
        # Having once chosen the stored settings, a caller is not asked again for the same objects.
        note = self._unit.note(name)
        return note.in_effect if self.choice is None else note.built

    def _compare_groups(self) -> Differences:
        unit, replay, live, stored = self._unit, self._replay, self._live(None), self.record
        arguments = arguments_of(optimizers.innermost(unit.optimizer))
        found = edits.in_groups(self.name, live, stored, replay.origins, replay.tables, arguments)
        if not self.resumed:
            keys = unit.driven(replay.stored)
            return found.only(lambda edit: is_about(edit.key, keys))
        found.edits += edits.in_kind(self.name, live, stored)
        # A trainer lists all its schedulers, but a loop may just leave one out of its state.
        is_gone = replay.position or (
            self.choice == "new" and not any(map(is_fixed, live.table(0)))
        )
        if is_gone and set(stored.schedulers) - unit.schedulers.keys():
            found.edits.append(Edit(self.name, 0, SCHEDULE, stored.schedulers, [*unit.schedulers]))
        return found

    def _compare_scheduler(self, name: str, *, with_bases: bool) -> Differences:
        state, live, stored = self._replay.stored[name], self._live(name), self._records[name]
        if kinds := edits.in_kind(name, live, stored):
            return Differences(kinds)
        found = edits.in_scheduler(name, live, stored, settings_in(state))
        found = found.only(lambda edit: with_bases or not edits.is_base(edit.key, edit.new))
        if found.doubts and not schedules.is_well_known(self._unit.schedulers[name]):
            self._tell_settings_from_progress(name, found)
        if not stored.kind and not is_same_kind(self._unit.note(name).state, state):
            found.doubts.append(Edit(name, 0, CLASS, "another", live.kind))
        return found

    def _tell_settings_from_progress(self, name: str, found: Differences) -> None:
        """In a scheduler of the user's own, the settings are what stepping it leaves unchanged."""
        arguments, stored = arguments_of(self._unit.schedulers[name]), self._records[name]

        def is_given(edit: Edit) -> bool:
            key = edit.key.rpartition(".")[2].lstrip("_")
            return (key in arguments and not _COUNT.fullmatch(key)) or edits.is_base(key, edit.new)

        outcome = None if name in self._replay.plateaus else self._replay.run_if_possible([name])
        if outcome is None or name not in outcome.states:
            found.doubts = list(filter(is_given, found.doubts))
            return
        stepped = settings_in(outcome.states[name])
        # What starts as zero or as nothing may be changed by another method than `step`.
        found.doubts = [
            edit
            for edit in found.doubts
            if same(edit.new, stepped.get(edit.key)) and (edit.new or is_given(edit))
        ]
        # The file is from a run that would have recorded these, had it seen the scheduler in time.
        if stored.kind:
            found.edits += [edit for edit in found.doubts if (0, edit.key) not in stored.assumed]
            found.doubts = _without(found.doubts, found.edits)

    def account_for_overruled(self, file: str) -> None:
        """Say where stored settings win unasked, or cannot win although that was asked."""
        if self.choice == "stored":
            for edit in self.overruled:
                self._check_can_be_overruled(edit, file)
        elif self.overruled:
            advice = "" if self.choice else " To apply the new ones, pass settings='new'."
            message = (
                f"{file} does not record what its run was built with, so the stored settings win: "
                f"{'; '.join(self.sentences(self.overruled)[:12])}.{advice}"
            )
            # Training may well have changed a group's options, but not a schedule.
            if any(edit.name != self.name or is_fixed(edit.key) for edit in self.overruled):
                warn(message)
            else:
                logger.warning("%s", message)

    def _check_can_be_overruled(self, edit: Edit, file: str) -> None:
        name, way_out = edit.name, "Build the scheduler that the run had, or pass settings='new'."
        if name == self.name:
            return
        if edits.is_in_function(edit.key):
            raise MismatchError(
                f"{name!r} has another function than the one in {file}, and a file holds no code. "
                f"{way_out}"
            )
        states = self._unit.note(name).state, self._replay.stored[name]
        if edit.key == CLASS and not is_same_kind(*states):
            raise MismatchError(
                f"{name!r} is a {edit.new}, which cannot follow the schedule in {file}. {way_out}"
            )

    def records(self, states: Mapping[str, object]) -> dict[str | None, Record]:
        """What the run goes by once its schedulers have these states. None is the optimizer."""
        result: dict[str | None, Record] = {}
        result[None] = self._in_effect(None, self.record, self._replay.origins)
        for name, stored in self._records.items():
            record = result[name] = self._in_effect(name, stored, [0])
            table, now = record.table(0), settings_in(states[name])
            table |= {k: v for k, v in now.items() if k in table and edits.is_base(k, v)}
        return result

    def _in_effect(self, name: str | None, stored: Record, origins: Sequence[int | None]) -> Record:
        """A live record, but with the stored settings where those have won."""
        live, found = self._live(name), self._found[name]
        # Where the live objects were first seen too late, the file may know more about them.
        tables = [
            {**(stored.table(origin) if edits.is_partial(table) else {}), **table}
            for table, origin in zip(live.tables, origins, strict=False)
        ]
        doubts = _without(found.doubts, self.applied)
        record = replace(live, tables=tables, assumed={(edit.index, edit.key) for edit in doubts})
        for edit in _without(found.edits, self.applied):
            if edit.key == CLASS:
                record.kind = edit.old
            elif edit.key != SCHEDULE:
                tables[edit.index][edit.key] = edit.old
        for edit in _without(found.all, self.applied):
            if edit.key.startswith("initial_"):  # The live schedule's start never took effect.
                tables[edit.index].pop(edit.key.removeprefix("initial_"), None)
        return record


def _without(some: Iterable[Edit], others: Iterable[Edit]) -> list[Edit]:
    excluded = set(others)
    return [edit for edit in some if edit not in excluded]
