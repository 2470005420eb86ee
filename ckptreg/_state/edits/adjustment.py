"""Apply the settings that have won: work out each group's options and each scheduler's state."""

from __future__ import annotations

from typing import Any

from ckptreg._errors import MismatchError, advice
from ckptreg._state import optimizers, schedules
from ckptreg._state.edits import plateaus
from ckptreg._state.edits.comparison import CLASS, SCHEDULERS, UNSET, Comparison, Edit
from ckptreg._state.edits.records import (
    OUTSIDE_GROUPS,
    WRAPPED,
    Table,
    arguments_of,
    goes_with,
    repeats_initial_values,
    same,
    table_of,
)
from ckptreg._state.edits.replay import Outcome, Replay
from ckptreg._state.objects import copy_of


class Adjustment:
    """The options and scheduler states that a resume gives a unit. Nothing live is changed.

    Args:
        replay: The live unit, and what the file holds for it.
        comparison: Their differences.
        moved: Whether the stored schedule is for other groups or another count of iterations, so
            that every scheduler has to be replayed.

    Attributes:
        states: The state that each scheduler is to load.
        outside_groups: The entries to replace in the optimizer's state dict before it is loaded.
        options: What is then to be set in each group. ``UNSET`` removes an option.
    """

    def __init__(self, replay: Replay, comparison: Comparison, *, moved: bool) -> None:
        self._replay, self._unit, self._comparison = replay, replay.unit, comparison
        self._in_groups = [edit for edit in comparison.applied if edit.name == comparison.name]
        self.states = dict(replay.stored)
        self.outside_groups: Table = {}
        self.options: list[Table] = [{} for _ in self._unit.groups]
        if not comparison.resumed:
            self._give_stored_rates()
        for edit in sorted(self._in_groups, key=lambda edit: edit.key.startswith("initial_")):
            if not edit.key.startswith(OUTSIDE_GROUPS):
                self._apply(edit)
            elif edit.new is not UNSET:
                self.outside_groups[edit.key.removeprefix(OUTSIDE_GROUPS)] = edit.new
        self._replay_what_changed(everything=moved and not comparison.overruled)

    def _replay_what_changed(self, *, everything: bool) -> None:
        replay, unit = self._replay, self._unit
        keys = {edit.key for edit in self._in_groups}
        edited = {edit.name for edit in self._comparison.applied if edit.name in unit.schedulers}
        edited.update(unit.schedulers if everything or SCHEDULERS in keys else replay.skipped)
        options = {name: unit.options_set_by([name]) for name in unit.schedulers}
        affected = {name for name in options if any(goes_with(key, options[name]) for key in keys)}
        if names := self._sharing_options_with(edited | affected):
            # If only groups were edited, the others keep what training has made of their rates.
            only = None if edited else {edit.index for edit in self._in_groups}
            self._take(names, replay.run(names), only)
        elif (names := self._worth_replaying()) and (outcome := replay.run_if_possible(names)):
            self._take(names, outcome, None)

    def _give_stored_rates(self) -> None:
        """Give an optimizer that is not resumed the options that its resumed schedulers had set."""
        replay, groups = self._replay, self._unit.groups
        for name, state in replay.stored.items():
            key = schedules.main_option(self._unit.schedulers[name])
            values = schedules.last_values(state)
            for options, group, value in zip(self.options, groups, values, strict=False):
                options |= {key: value} if key in group else {}
        keys = self._unit.options_set_by(replay.stored)
        for options, group, stored in zip(self.options, groups, replay.options, strict=True):
            options |= {k: v for k, v in stored.items() if k in group and goes_with(k, keys)}
            if "betas" in options:  # Schedulers set only the first.
                options["betas"] = (options["betas"][0], *group["betas"][1:])

    def _apply(self, edit: Edit) -> None:
        """Set an edited option. If a scheduler sets it too, the replay then overwrites it."""
        note, replay = self._unit.note(), self._replay
        if edit.key == SCHEDULERS:  # What only a removed scheduler set gets its first value again.
            for options, built, now in zip(self.options, note.options, replay.tables, strict=False):
                options |= {k: v for k, v in built.items() if f"initial_{k}" in now.keys() - built}
        if edit.key in (CLASS, SCHEDULERS):
            return
        options, built, now = (s[edit.index] for s in (self.options, note.options, replay.tables))
        value, first = built.get(edit.key, UNSET), f"initial_{edit.key}"
        if edit.new is not UNSET and edit.key not in note.built.table(edit.index):
            value = optimizers.innermost(self._unit.optimizer).defaults[edit.key]
        options[edit.key] = value
        if first in now and first not in built:  # mmcv's hooks put this there, and go by it.
            options[first] = value
        elif edit.key in ("lr", "initial_lr") and first not in built:
            # What the training code has made of the rate carries over, in proportion.
            old, current = replay.old_base(edit.index, "lr"), now.get("lr")
            if old and isinstance(current, int | float):
                options["lr"] = value if same(old, current) else value * (current / old)

    def _sharing_options_with(self, names: set[str]) -> list[str]:
        """These schedulers and those that set the same options, in the order of the state."""
        unit, options = self._unit, self._unit.options_set_by(names)
        return [name for name in unit.schedulers if unit.options_set_by([name]) & options]

    def _worth_replaying(self) -> list[str]:
        """The schedulers that show no edit, but of which only a replay gives all the values."""
        replay, comparison, schedulers = self._replay, self._comparison, self._unit.schedulers
        if comparison.overruled or replay.plateaus:
            return []
        if not comparison.resumed and not any(replay.options):
            return [*schedulers]  # States do not hold the momentum; timm's lack the rate too.
        # No record shows every change to a function.
        with_functions = {name for name, each in schedulers.items() if schedules.functions_of(each)}
        return self._sharing_options_with(with_functions) if comparison.choice == "new" else []

    def _take(self, names: list[str], outcome: Outcome, only: set[int] | None) -> None:
        """Go on from a replay of these schedulers, in the groups ``only`` or else in all."""
        replay, on_plateau = self._replay, [name for name in names if name in self._replay.plateaus]
        # A scheduler that could not be stepped goes on from the stored value.
        keys = self._unit.options_set_by([*outcome.states, *on_plateau])
        cuts = [plateaus.cut_rates(replay, name, outcome.options) for name in on_plateau]
        for index in range(len(self.options)) if only is None else only:
            start, end = table_of(outcome.start[index]), outcome.options[index]
            changed = {k for k, v in table_of(end).items() if not same(v, start.get(k, v))}
            self.options[index] |= {k: end[k] for k in end if k in changed or goes_with(k, keys)}
            for rates in cuts:
                self.options[index] |= rates[index]
        for name in names:
            if name in outcome.states:
                self.states[name] = outcome.states[name]
            elif name in replay.stored:
                self.states[name] = copy_of(self._carried_over(name))
            self._update_last_values(name)

    def _carried_over(self, name: str) -> Any:
        """The stored progress under the live settings, for a scheduler that cannot be replayed."""
        scheduler, stored = self._unit.schedulers[name], self._replay.stored[name]
        start = self._replay.first_state(name)
        keys = {edit.key for edit in self._comparison.applied if edit.name == name}
        if any(key.startswith(WRAPPED) for key in keys):
            skip = f"skip=[{name!r}] and step it up to the resumed step yourself"
            raise MismatchError(
                f"{name!r} wraps a scheduler with new settings, which cannot be applied through "
                "the wrapper. Nothing was changed." + advice(f" Pass settings='stored', or {skip}.")
            )
        if name in self._replay.plateaus:
            return plateaus.with_progress(start, stored, keys)
        if CLASS in keys:
            given = arguments_of(scheduler) - set(schedules.COUNTERS)
            keys = given | (start.keys() - stored.keys())
        new = {k: v for k, v in start.items() if k in keys or repeats_initial_values(k, v)}
        return {**stored, **new} if new else stored

    def _update_last_values(self, name: str) -> None:
        """Make ``get_last_lr`` agree with the groups."""
        key, state = schedules.main_option(self._unit.schedulers[name]), self.states.get(name)
        pairs = zip(self._replay.options, self.options, strict=True)
        values = [{**stored, **options}.get(key) for stored, options in pairs]
        if isinstance(state, dict) and not any(value is None for value in values):
            state.update({k: copy_of(values) for k in schedules.LAST_VALUES if k in state})
