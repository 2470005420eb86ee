"""How an optimizer's and its schedulers' settings differ from a stored run's, and which win."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from ckptreg._errors import MismatchError, logger, warn
from ckptreg._state import optimizers, schedules
from ckptreg._state.edits import Choice, differences
from ckptreg._state.edits.differences import CLASS, SCHEDULERS, Edit, repeats_initial_values
from ckptreg._state.edits.records import (
    FUNCTION,
    Record,
    arguments_of,
    concerns,
    is_same_kind,
    is_set_once,
    same,
    settings_in,
)
from ckptreg._state.edits.replay import Replay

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
        in_groups = self._compare_groups()
        # A resume never undoes the settings of a part that it skips, so those need no choice.
        of_skipped = self._unit.driven(replay.skipped)
        contested = [e for e in in_groups if resumed and not concerns(e.key, of_skipped)]
        uncontested = [edit for edit in in_groups if edit not in contested]
        for name in replay.stored:
            contested += self._compare_scheduler(name, with_initial_values=not in_groups)
        self.edits = [edit for edit in contested if edit.proven or choice == "new"]
        self.applied = [] if choice == "stored" else list(self.edits)
        self.overruled = [edit for edit in contested if edit not in self.applied]
        if resumed or not self.overruled:
            self.applied += uncontested
            self._not_applied = self.overruled
        else:  # A stored schedule that wins over a live one needs the rates that it was built on.
            self._not_applied = [*self.overruled, *uncontested]

    def sentences(self, some: Iterable[Edit]) -> list[str]:
        return differences.sentences(some, {self.name: len(self._unit.groups)})

    def _live(self, name: str | None) -> Record:
        """The record of a live scheduler or, for None, of the optimizer."""
        # Having once chosen the stored settings, a caller is not asked again for the same objects.
        note = self._unit.note(name)
        return note.in_effect if self.choice is None else note.built

    def _compare_groups(self) -> list[Edit]:
        unit, replay, live, stored = self._unit, self._replay, self._live(None), self.record
        arguments = arguments_of(optimizers.innermost(unit.optimizer))
        found = list(
            differences.in_groups(self.name, live, stored, replay.origins, replay.tables, arguments)
        )
        if not self.resumed:
            driven = unit.driven(replay.stored)
            return [edit for edit in found if concerns(edit.key, driven)]
        if stored.kind not in ("", live.kind):
            found.append(Edit(self.name, 0, CLASS, stored.kind, live.kind))
        # A trainer lists all its schedulers, but a loop may just leave one out of its state.
        all_are_listed = replay.position or (
            self.choice == "new" and not any(map(is_set_once, live.table(0)))
        )
        if all_are_listed and set(stored.schedulers) - unit.schedulers.keys():
            found.append(Edit(self.name, 0, SCHEDULERS, stored.schedulers, [*unit.schedulers]))
        return found

    def _compare_scheduler(self, name: str, *, with_initial_values: bool) -> list[Edit]:
        state, live, stored = self._replay.stored[name], self._live(name), self._records[name]
        if stored.kind not in ("", live.kind):
            return [Edit(name, 0, CLASS, stored.kind, live.kind)]
        found = [
            edit
            for edit in differences.in_scheduler(name, live, stored, settings_in(state))
            if with_initial_values or not repeats_initial_values(edit.key, edit.new)
        ]
        unproven = [edit for edit in found if not edit.proven]
        if unproven and not schedules.is_from_a_known_library(self._unit.schedulers[name]):
            found = [edit for edit in found if edit.proven] + self._only_settings(name, unproven)
        if not stored.kind and not is_same_kind(self._unit.note(name).state, state):
            found.append(Edit(name, 0, CLASS, "another", live.kind, proven=False))
        return found

    def _only_settings(self, name: str, unproven: list[Edit]) -> list[Edit]:
        """In a scheduler of the user's own, the settings are what stepping it leaves unchanged."""
        arguments, stored = arguments_of(self._unit.schedulers[name]), self._records[name]

        def is_argument(edit: Edit) -> bool:
            key = edit.key.rpartition(".")[2].lstrip("_")
            named = key in arguments and not _COUNT.fullmatch(key)
            return named or repeats_initial_values(edit.key, edit.new)

        outcome = None if name in self._replay.plateaus else self._replay.run_if_possible([name])
        if outcome is None or name not in outcome.states:
            return list(filter(is_argument, unproven))
        stepped = settings_in(outcome.states[name])
        return [
            # A run with a record would have recorded these, had it seen the scheduler in time.
            replace(edit, proven=bool(stored.kind) and (0, edit.key) not in stored.assumed)
            for edit in unproven
            # What starts as zero or as nothing may be changed by another method than `step`.
            if same(edit.new, stepped.get(edit.key)) and (edit.new or is_argument(edit))
        ]

    def report_overruled(self, file: str) -> None:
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
            if any(edit.name != self.name or is_set_once(edit.key) for edit in self.overruled):
                warn(message)
            else:
                logger.warning("%s", message)

    def _check_can_be_overruled(self, edit: Edit, file: str) -> None:
        name, way_out = edit.name, "Build the scheduler that the run had, or pass settings='new'."
        if name == self.name:
            if edit.key == CLASS:  # AdamW, say, would apply Adam's weight decay in its own way.
                raise MismatchError(
                    f"{name!r} is now {edit.new}, which cannot go on as the {edit.old} in {file} "
                    "would. Build the optimizer that the run had, or pass settings='new'."
                )
            return
        if re.search(rf"\b{FUNCTION}( \d+)?'s ", edit.key):
            raise MismatchError(
                f"{name!r} has another function than the one in {file}, and a file holds no code. "
                f"{way_out}"
            )
        states = self._unit.note(name).state, self._replay.stored[name]
        if edit.key == CLASS and not is_same_kind(*states):
            raise MismatchError(
                f"{name!r} is a {edit.new}, which cannot follow the schedule in {file}. {way_out}"
            )

    def records_in_effect(self, states: Mapping[str, object]) -> dict[str | None, Record]:
        """What the run goes by once its schedulers have these states. None is the optimizer."""
        optimizer = self._in_effect(None, self.record, self._replay.origins)
        result: dict[str | None, Record] = {None: optimizer}
        for name, stored in self._records.items():
            record = result[name] = self._in_effect(name, stored, [0])
            table, now = record.table(0), settings_in(states[name])
            table |= {k: v for k, v in now.items() if k in table and repeats_initial_values(k, v)}
        return result

    def _in_effect(self, name: str | None, stored: Record, origins: Sequence[int | None]) -> Record:
        """A live record, but with the stored settings where those have won."""
        live = self._live(name)
        # Where the live objects were first seen too late, the file may know more about them.
        tables = [
            {**(stored.table(origin) if differences.was_noted_late(table) else {}), **table}
            for table, origin in zip(live.tables, origins, strict=False)
        ]
        record = replace(live, tables=tables, assumed=set())
        lost = [edit for edit in self._not_applied if edit.name == (name or self.name)]
        for edit in lost:
            if not edit.proven:
                record.assumed.add((edit.index, edit.key))
            elif edit.key == CLASS:
                record.kind = edit.old
            elif edit.key != SCHEDULERS:
                tables[edit.index][edit.key] = edit.old
        for edit in lost:
            if edit.key.startswith("initial_"):  # The live schedule's start never took effect.
                tables[edit.index].pop(edit.key.removeprefix("initial_"), None)
        return record
