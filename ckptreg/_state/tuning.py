"""Decide which settings an optimizer and its schedulers go on with, and what rate that gives."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ckptreg._errors import MismatchError, logger, warn
from ckptreg._state import edits, optimizers, schedules
from ckptreg._state.edits import BASES, UNSET, Choice, Differences, Edit
from ckptreg._state.replay import Replay, overlaid
from ckptreg._state.settings import (
    Record,
    Table,
    functions_of,
    is_fixed,
    is_well_known,
    same,
    settings_in,
    table_of,
)
from ckptreg._state.transaction import detached

# A plateau scheduler's best score means nothing once one of these has changed.
_WHAT_IS_BEST = frozenset(["mode", "rule", "monitor"])


class Tuning:
    """One unit's part in a resume. Building it compares; ``plan`` then works out what to load.

    Args:
        replay: The live unit, and what the file holds for it.
        records: The file's records, by name.
        origins: The stored group that each live one goes back to.
        choice: The caller's ``settings``.
        resumed: Whether the optimizer itself is resumed.
        regrouped: Whether its groups are no longer those that the stored schedule was for.

    Attributes:
        edits: The differences that the caller has to choose about, or has chosen about.
        states: The state that each scheduler is to load.
        options: What is then to be set in each group. ``UNSET`` removes an option.
        records: What the run goes by from here on, by scheduler, and under None for the optimizer.
    """

    def __init__(
        self,
        replay: Replay,
        records: Mapping[str, Record],
        origins: Sequence[int | None],
        choice: Choice,
        *,
        resumed: bool,
        regrouped: bool,
    ) -> None:
        self._replay, self._unit, self._origins = replay, replay.unit, origins
        self._resumed, unit, position = resumed, replay.unit, replay.position
        self._moved = regrouped or bool(position and position.moved)
        self._choice = "new" if self._moved and choice != "stored" else choice
        self._name = unit.name or "the optimizer"
        self._stored: dict[str | None, Record] = {
            name: records.get(name or unit.name or "", Record()) for name in [None, *replay.stored]
        }
        self._now = [table_of(options) for options in replay.stored_options]
        self._plateaus = [
            n for n in unit.schedulers if schedules.follows_scores(unit.note(n).state)
        ]
        self._skipped = [n for n in unit.schedulers if n not in [*replay.stored, *self._plateaus]]
        self.states = dict(replay.stored)
        self.options: list[Table] = [{} for _ in unit.groups]
        self.records: dict[str | None, Record] = {}
        self._found = {None: self._compare_groups()}
        self._found |= {name: self._compare_scheduler(name) for name in replay.stored}
        # What belongs to a part that is left alone is never undone, so there is nothing to ask.
        left = self._driven(self._skipped)
        own = self._found[None].edits + self._found[None].doubts
        self._left_alone = [e for e in own if not resumed or _is_about(e.key, left)]
        self.edits = [
            edit
            for found in self._found.values()
            for edit in found.edits + (found.doubts if self._choice == "new" else [])
            if edit not in self._left_alone
        ]

    def sentences(self, some: Sequence[Edit] | None = None) -> list[str]:
        some = self.edits if some is None else some
        return edits.sentences(some, {self._name: len(self._unit.groups)})

    def _live(self, name: str | None) -> Record:
        # Having once chosen the stored settings, a caller is not asked again for the same objects.
        note = self._unit.note(name)
        return note.in_effect if self._choice is None else note.built

    def _driven(self, names: Collection[str]) -> set[str]:
        return {key for name in names for key in schedules.driven(self._unit.schedulers[name])}

    def _compare_groups(self) -> Differences:
        unit, live, stored = self._unit, self._live(None), self._stored[None]
        arguments = edits.arguments_of(optimizers.innermost(unit.optimizer))
        found = edits.in_groups(self._name, live, stored, self._origins, self._now, arguments)
        if not self._resumed:
            keys = self._driven(self._replay.stored)
            about = [[e for e in some if _is_about(e.key, keys)] for some in vars(found).values()]
            return Differences(*about)
        found.edits += edits.in_kind(self._name, live, stored)
        # In the library, a state may just leave a scheduler out. A trainer's lists them all.
        gone = set(stored.schedulers) - unit.schedulers.keys()
        if gone and (self._replay.position or self._choice == "new"):
            found.edits.append(
                Edit(self._name, 0, "schedule", stored.schedulers, [*unit.schedulers])
            )
        return found

    def _compare_scheduler(self, name: str) -> Differences:
        scheduler, state = self._unit.schedulers[name], self._replay.stored[name]
        live, stored = self._live(name), self._stored[name]
        if kinds := edits.in_kind(name, live, stored):
            return Differences(kinds)
        now = settings_in(state)
        found = edits.in_scheduler(name, live, stored, now)
        if found.doubts and not is_well_known(scheduler):
            self._tell_progress_from_settings(name, found)
        if not stored.kind and not _same_kind(self._unit.note(name).state, state):
            found.doubts.append(Edit(name, 0, "the class", "another", live.kind))
        if self._found[None].edits or self._found[None].doubts:  # The groups say the same.
            for some in (found.edits, found.doubts):
                some[:] = [edit for edit in some if not edit.key.endswith(BASES)]
        return found

    def _tell_progress_from_settings(self, name: str, found: Differences) -> None:
        """In a scheduler of the user's own, the settings are what stepping it leaves unchanged."""
        states = {} if name in self._plateaus else self._replay.run([name]).states
        if name not in states:
            arguments = {*edits.arguments_of(self._unit.schedulers[name]), *BASES}
            found.doubts = [edit for edit in found.doubts if edit.key.lstrip("_") in arguments]
            return
        stepped, stored = settings_in(states[name]), self._stored[name]
        found.doubts = [edit for edit in found.doubts if same(edit.new, stepped.get(edit.key))]
        # The file is from a run that would have recorded these, had it seen the scheduler in time.
        if stored.kind:
            found.edits += [edit for edit in found.doubts if (0, edit.key) not in stored.assumed]
            found.doubts = [edit for edit in found.doubts if edit not in found.edits]

    def plan(self, file: str) -> None:
        applied = [] if self._choice == "stored" else self.edits
        unapplied = [
            edit
            for found in self._found.values()
            for edit in found.edits + found.doubts
            if edit not in applied and edit not in self._left_alone
        ]
        overruled = [edit for edit in unapplied if edit.name != self._name]
        self._check_stored_fits(overruled, file)
        if not self._resumed:
            self._give_stored_rates()
        if self._resumed or not overruled:
            applied = [*applied, *self._left_alone]
        in_groups = [edit for edit in applied if edit.name == self._name]
        for edit in in_groups:
            self._apply(edit)
        if names := self._to_replay(applied):
            self._reschedule(names, applied)
        self.records = {name: self._record(name, applied) for name in self._found}
        if self._choice != "stored":
            self._tell_of_doubts(unapplied, file)

    def _check_stored_fits(self, overruled: Sequence[Edit], file: str) -> None:
        for edit in overruled:
            states = self._unit.note(edit.name).state, self._replay.stored[edit.name]
            if edit.key == "the class" and self._choice == "stored" and not _same_kind(*states):
                raise MismatchError(
                    f"{edit.name!r} is a {edit.new}, which cannot follow the schedule in {file}. "
                    "Build the scheduler that the run had, or pass settings='new'."
                )

    def _tell_of_doubts(self, doubts: Sequence[Edit], file: str) -> None:
        def message(some: Sequence[Edit]) -> str:
            advice = "" if self._choice else " To apply the new ones, pass settings='new'."
            return (
                f"{file} does not record what its run was built with, so the stored settings win: "
                f"{'; '.join(self.sentences(some))}.{advice}"
            )

        # Training may have changed a group's options, but not a schedule.
        if any(edit.name != self._name or is_fixed(edit.key) for edit in doubts):
            warn(message(doubts))
        elif doubts:
            logger.warning("%s", message(doubts))

    def _give_stored_rates(self) -> None:
        """A schedule's effect so far is in the optimizer's groups, which are not being loaded."""
        keys = self._driven(self._replay.stored)
        for options, group, stored in self._rows():
            options |= {k: v for k, v in stored.items() if k in group and _is_about(k, keys)}
            if "betas" in options:
                options["betas"] = (options["betas"][0], *group["betas"][1:])
        if any(self._now):
            return
        for name, state in self._replay.stored.items():
            for key in self._driven([name]) & {
                "lr",
                getattr(self._unit.schedulers[name], "param_name", ""),
            }:
                values = next((state[k] for k in schedules.LAST_VALUES if k in state), ())
                for options, group, value in zip(
                    self.options, self._unit.groups, values, strict=False
                ):
                    options |= {key: value} if key in group else {}

    def _rows(self) -> list[tuple[Table, Table, Table]]:
        """For each group: what is to be set, the live group, and the stored options."""
        return list(zip(self.options, self._unit.groups, self._replay.stored_options, strict=True))

    def _apply(self, edit: Edit) -> None:
        """Set an edited option. If a scheduler drives it, the replay then has the last word."""
        if edit.key == "schedule":
            for options, built in zip(self.options, self._unit.note().options, strict=False):
                options |= {
                    key: value for key, value in built.items() if f"initial_{key}" in self._now[0]
                }
            return
        if edit.key == "the class":
            return
        options, now = self.options[edit.index], self._now[edit.index]
        built = self._unit.note().options[edit.index]
        options[edit.key] = built.get(edit.key, UNSET)
        if edit.new is not UNSET and edit.key not in self._unit.note().built.table(edit.index):
            options[edit.key] = optimizers.innermost(self._unit.optimizer).defaults[edit.key]
        first = f"initial_{edit.key}"
        if first in now and first not in built:  # As mmcv's hooks put there, and go by.
            options[first] = options[edit.key]
        if edit.key == "lr" and not self._unit.schedulers and not self._stored[None].schedulers:
            # What the training code has made of the rate carries over, in proportion.
            old, current = self._old_base(edit.index, "lr"), now.get("lr")
            if old and isinstance(current, int | float) and not same(old, current):
                options["lr"] = options["lr"] * (current / old)

    def _old_base(self, index: int, key: str) -> Any:
        """The value that a stored group was built with, or None if that is not known."""
        record, origin, first = self._stored[None], self._origins[index], f"initial_{key}"
        if first in self._now[index]:
            return self._now[index][first]
        if (origin, key) in record.assumed:
            return None
        live = self._unit.note().built
        inherits = same(live.table(index).get(key), live.defaults.get(key, UNSET))
        return record.table(origin).get(key, record.defaults.get(key) if inherits else None)

    def _to_replay(self, applied: Sequence[Edit]) -> list[str]:
        """The schedulers that an edit affects, and those that set the same options."""
        unit, names = self._unit, {edit.name for edit in applied} | set(self._skipped)
        keys = [edit.key for edit in applied if edit.name == self._name]
        # Without stored groups, only a replay can tell the momentum, or a rate that timm's set.
        lacks_rates = not (self._resumed or any(self._now) or self._plateaus) and not any(
            found.edits or found.doubts for found in self._found.values()
        )
        for name, scheduler in unit.schedulers.items():
            driven = schedules.driven(scheduler)
            # No record shows every change to a function.
            has_functions = any(map(functions_of, schedules.parts(scheduler)))
            if (
                any(_is_about(key, driven) or key == "schedule" for key in keys)
                or (self._choice == "new" and (self._moved or has_functions))
                or lacks_rates
            ):
                names.add(name)
        driven = self._driven(names & unit.schedulers.keys())
        return [n for n in unit.schedulers if n in names or self._driven([n]) & driven]

    def _reschedule(self, names: list[str], applied: Sequence[Edit]) -> None:
        unit, replay = self._unit, self._replay
        steady = [name for name in names if name not in self._plateaus]
        outcome = replay.run(steady)
        self.states |= outcome.states
        for name in names:
            if name in replay.stored and name not in outcome.states:
                self.states[name] = self._carried_over(name, applied)
        # A scheduler that could not be stepped goes on from the stored value.
        keys = self._driven([*outcome.states, *set(names) - set(steady)])
        only = {edit.index for edit in applied if edit.name == self._name}
        everywhere = any(e.name != self._name or e.key == "schedule" for e in applied)
        everywhere |= bool(self._skipped or self._moved or not only)
        for index, (options, _, _) in enumerate(self._rows()):
            if everywhere or index in only:
                start, end = table_of(unit.note().options[index]), outcome.options[index]
                moved = {k for k, v in table_of(end).items() if not same(v, start.get(k, v))}
                options |= {k: v for k, v in end.items() if _is_about(k, keys) or k in moved}
        for name in set(names) - set(steady):
            self._keep_cuts(name, steady, outcome.options)
        for name in names:
            self._update_last_values(name)

    def _carried_over(self, name: str, applied: Sequence[Edit]) -> Any:
        """The stored progress under the live settings, for a scheduler that cannot be replayed."""
        scheduler, stored = self._unit.schedulers[name], self._replay.stored[name]
        start = overlaid(scheduler.state_dict(), self._unit.note(name).state)
        keys = {edit.key for edit in applied if edit.name == name}
        if name in self._plateaus:
            progress = {*schedules.COUNTERS, "last_step"}
            progress |= set() if keys & _WHAT_IS_BEST else set(schedules.SCORES)
            return detached({k: stored.get(k, v) if k in progress else v for k, v in start.items()})
        if "the class" in keys:
            keys = {*start} - {*stored} | edits.arguments_of(scheduler) - {*schedules.COUNTERS}
        return detached({**stored, **{k: v for k, v in start.items() if k in {*keys, *BASES}}})

    def _keep_cuts(self, name: str, steady: list[str], uncut: Sequence[Table]) -> None:
        """Scores cannot be replayed, so the cuts that a plateau scheduler has made carry over."""
        scheduler, stored = self._unit.schedulers[name], self._replay.stored.get(name)
        if stored is not None and not schedules.follows_scores(stored):
            return
        key = min(schedules.driven(scheduler), key=lambda key: key == "betas")
        steady = [other for other in steady if key in self._driven([other])]
        before = self._before_cuts(key, steady)
        floors = getattr(scheduler, "min_lrs", None) or getattr(scheduler, "min_values", [])
        last = next((stored[k] for k in schedules.LAST_VALUES if k in (stored or ())), [])
        for index, options in enumerate(self.options):
            current = self._now[index].get(key, last[index] if index < len(last) else None)
            if key not in options or current is None:
                continue
            rate, old = float(uncut[index][key]), before[index]
            if old is None:  # It is taken to be unedited if the scheduler's cuts can explain that.
                old = rate if _could_cut(stored or {}, rate, float(current), index) else current
            if same(float(old), rate):
                options[key] = self._replay.stored_options[index].get(key, current)
            elif old:
                options[key] = uncut[index][key] * (float(current) / float(old))
            if index < len(floors) and options[key] < min(floors[index], rate):
                options[key] = options[key] * 0 + min(floors[index], rate)

    def _before_cuts(self, key: str, steady: list[str]) -> list[Any]:
        """Each group's stored value as it would be without a plateau scheduler, where known."""
        unit, replay, record = self._unit, self._replay, self._stored[None]
        bases = [self._old_base(index, key) for index in range(len(self.options))]
        if not steady or None in bases:
            return [None] * len(bases) if steady else bases
        if not all(_same_kind(unit.note(n).state, replay.stored.get(n)) for n in steady):
            cut = [
                _could_cut(replay.stored.get(self._plateaus[0], {}), base, now.get(key, 0), i)
                for i, (base, now) in enumerate(zip(bases, self._now, strict=True))
            ]
            return [base if is_cut else None for base, is_cut in zip(bases, cut, strict=True)]
        starts = []
        for index, base in enumerate(bases):
            live = unit.note(steady[0]).options[index]
            scale = base / live[f"initial_{key}"] if live.get(f"initial_{key}") else 1
            start = record.table(self._origins[index]).get(key, live[key] * scale)
            fixed = {k: v for k, v in replay.stored_options[index].items() if is_fixed(k)}
            starts.append({**fixed, key: start})
        return [options[key] for options in replay.run(steady, stored_start=starts).options]

    def _update_last_values(self, name: str) -> None:
        state, scheduler = self.states.get(name), self._unit.schedulers[name]
        key = getattr(scheduler, "param_name", "lr")
        for entry in schedules.LAST_VALUES if isinstance(state, dict) else ():
            values = [{**stored, **options}.get(key) for options, _, stored in self._rows()]
            if state and entry in state and not any(value is None for value in values):
                state[entry] = detached(values)

    def _record(self, name: str | None, applied: Collection[Edit]) -> Record:
        """The live record, but with the stored settings where those have won."""
        live, stored, found = self._live(name), self._stored[name], self._found[name]
        if name is None and not self._resumed:
            found = Differences()
        origins = self._origins if name is None else [0]
        # Where the live objects were first seen too late, the file may know more about them.
        tables = [
            {**(stored.table(origin) if all(map(is_fixed, table)) else {}), **table}
            for table, origin in zip(live.tables, origins, strict=False)
        ]
        record = replace(live, tables=tables, defaults=dict(live.defaults), assumed=set())
        for edit in found.edits:
            if edit in applied or edit.key == "schedule":
                continue
            if edit.key == "the class":
                record.kind = edit.old
            else:
                tables[edit.index][edit.key] = edit.old
        record.assumed = {(e.index, e.key) for e in found.doubts if e not in applied}
        for edit in found.edits + found.doubts:
            if edit not in applied and edit.key.startswith("initial_"):
                tables[edit.index].pop(edit.key.removeprefix("initial_"), None)
        return record


def _is_about(key: str, options: Collection[str]) -> bool:
    """Whether a key is one of these options, or goes with one as ``max_lr`` and ``lr_scale`` do."""
    return any(key == o or key.endswith(f"_{o}") or key == f"{o}_scale" for o in options)


def _same_kind(live: Any, stored: Any) -> bool:
    """Whether two schedulers' states have the same settings, but for a few that versions add."""
    mine, theirs = (
        {k for k in settings_in(s) if k.rpartition(".")[2][0] != "_"} for s in (live, stored)
    )
    return stored is not None and (mine <= theirs or theirs <= mine)


def _could_cut(plateau: Mapping[str, Any], start: float, end: float, group: int) -> bool:
    """Whether a stored plateau scheduler has had time to cut a rate from ``start`` to ``end``."""
    factor, floors = (
        plateau.get("factor"),
        plateau.get("min_lrs") or plateau.get("min_values") or (),
    )
    if not factor:
        return end <= start
    floor = floors[group] if group < len(floors) else 0
    most = (schedules.count_in(plateau) or 0) // (plateau.get("patience", 0) + 1)
    rates = (max(start * factor**cuts, floor) for cuts in range(min(most, 1000) + 1))
    return any(math.isclose(rate, end, rel_tol=1e-6) for rate in rates)
