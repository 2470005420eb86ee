"""The part of a resume that concerns one optimizer and its schedulers."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch

from ckptreg._errors import MismatchError, advice, warn
from ckptreg._formats.contents import reading
from ckptreg._policy.plan import ResumePlan
from ckptreg._session.opened import Opened
from ckptreg._state import moments, optimizers, schedules, unowned, zero
from ckptreg._state.casts import check_casts
from ckptreg._state.edits import Choice
from ckptreg._state.edits.adjustment import Adjustment
from ckptreg._state.edits.comparison import UNSET, Comparison
from ckptreg._state.edits.notes import Unit
from ckptreg._state.edits.records import Record, Table, options_of
from ckptreg._state.edits.replay import Replay, undo_for_groups
from ckptreg._state.live import LiveState
from ckptreg._state.optimizers import Alignment, Naming, has_torchs_form
from ckptreg._state.revive import ABSENT, is_tensor
from ckptreg._state.transaction import Transaction, detached

# Where mmengine's wrapper stores the group that it adds to its optimizer's.
_EXTRA_GROUP = "base_param_settings"


class OptimizerLoad:
    """Fits the stored state to the live objects. ``add_to`` then adds the loads to a transaction.

    Args:
        unit: The live optimizer and its schedulers.
        file: The checkpoint.
        schedulers: The stored states of the schedulers that are resumed, ready to be loaded.
        naming: What the live parameters are called, here and in the file.
        plan: The resume's plan, which may skip the optimizer.
        settings: Whose settings win.
        strict: Whether to refuse what fits only in part.

    Attributes:
        edits: The settings that differ from the stored run's, in words.
        fresh: The parameters that are left without state.
    """

    def __init__(
        self,
        unit: Unit,
        file: Opened,
        schedulers: Mapping[str, Any],
        naming: Naming,
        plan: ResumePlan,
        settings: Choice,
        strict: bool,
    ) -> None:
        self._unit, self._file, self._naming, self._settings = unit, file, naming, settings
        self._name, self._strict = unit.name or "", strict
        with reading(file.name):
            described, names = file.described.get("settings", {}), {unit.name, *schedulers}
            records = {n: Record.of(record) for n, record in described.items() if n in names}
        # Even a skipped optimizer's entry is of use, since it has the rates that schedulers set.
        stored = file.entry(unit.name)[1] if unit.name else None
        resumed = unit.name is not None and unit.name not in plan.skipped
        self._alignment: Alignment | None = None
        self._before: Any = None
        self._state: Any = None
        if resumed:
            self._alignment, self._before, self._state = self._fitted(stored)
        self.fresh = self._alignment.fresh if self._alignment else []

        origins, options = self._stored_options(stored, records)
        position = file.entries.get(schedules.POSITION)
        position = position if isinstance(position, schedules.Position) else None
        counted = self._state["state"] if has_torchs_form(self._state) else {}
        updates = optimizers.count_of_steps(counted) if unit.schedulers else None
        self._replay = Replay(
            unit, schedulers, records, origins, options, position, plan.next_step, updates
        )

        regrouped = self._is_regrouped(bool(schedulers), recorded=unit.name in records)
        self._moved = (bool(position and position.moved) or regrouped) and settings != "stored"
        if settings == "edited" and self._moved:  # The stored schedule cannot apply to this run.
            settings = "new"
        self._comparison = Comparison(self._replay, settings, resumed=resumed)
        self.edits = self._comparison.sentences(self._comparison.edits)

    def _fitted(self, stored: Any) -> tuple[Alignment | None, Any, Any]:
        """The ``Alignment`` if the state has torch's form, the live state, and the one to load."""
        optimizer, file, name = self._unit.optimizer, self._file, self._name
        live = zero.groups_only(optimizer) if zero.inside(optimizer) else optimizer.state_dict()
        if not has_torchs_form(live):
            live = detached(live)
            return None, live, file.reviver.revive(stored, live, (name,))
        alignment = Alignment(name, optimizer, self._naming, file.reviver, strict=self._strict)
        described = file.described.get("parameters", {}).get(name)
        # No copy of the moments is needed: loading replaces them, and does not write in them.
        return alignment, live, alignment.aligned(stored, described, live)

    def _stored_options(
        self, stored: Any, records: Mapping[str, Record]
    ) -> tuple[list[int | None], list[Table]]:
        """For each live group, the stored group that it continues and that group's options."""
        count, own = len(self._unit.groups), len(optimizers.groups_of(self._unit.optimizer) or ())
        stored = stored if isinstance(stored, Mapping) else {}
        groups = stored.get("param_groups")
        groups = groups if isinstance(groups, list) else []
        if self._alignment:
            origins, options = list(self._alignment.origins), list(self._alignment.options)
        elif len(groups) == own:
            origins = [*range(own)]
            options = [self._options(g, "param_groups", i) for i, g in enumerate(groups)]
        else:
            # The state has a form of its own, so only the record shows how many groups it had.
            recorded = len(records.get(self._name, Record()).tables)
            known = self._state is not None and recorded == count
            return [*range(count)] if known else [None] * count, [{} for _ in range(count)]
        for _ in range(own, count):  # The group that mmengine's wrapper adds.
            extra = stored.get(_EXTRA_GROUP)
            origins.append(None if extra is None else len(groups))
            options.append(self._options(extra, _EXTRA_GROUP))
        return origins, options

    def _options(self, group: Any, *path: Any) -> Table:
        plain = optimizers.settings_of(group) if isinstance(group, Mapping) else {}
        options: Table = self._file.reviver.revive(plain, ABSENT, (self._name, *path))
        return options

    def _is_regrouped(self, scheduled: bool, *, recorded: bool) -> bool:
        """Whether the stored settings cannot go on for the live groups. Only new ones can then."""
        alignment = self._alignment
        if alignment is None:
            return False
        if not (alignment.merged or (alignment.regrouped and scheduled)):
            return alignment.resized and scheduled  # The schedulers' lists have to follow.
        if self._settings == "new" or (self._settings == "edited" and recorded):
            return True
        why = (
            "a group's parameters were in groups with other options"
            if alignment.merged
            else "its parameters are grouped in another way or order, and a scheduler's state goes "
            "by the groups' positions"
        )
        way_out = "" if self._settings == "edited" else "; settings='new' takes the live groups'"
        raise alignment.mismatch(why + way_out)

    def add_to(self, transaction: Transaction) -> dict[str, Any]:
        """Add the optimizer's loads, and give the states that its schedulers are to load."""
        unit, comparison = self._unit, self._comparison
        comparison.report_overruled(self._file.name)
        adjustment = Adjustment(self._replay, comparison, moved=self._moved)
        # First, so that it is undone last: an optimizer's load replaces its groups.
        transaction.on_undo(undo_for_groups(unit))
        if self._state is not None:
            if adjustment.outside_groups:
                self._state.update(adjustment.outside_groups)
            if sharded := zero.inside(unit.optimizer):  # `_before` lacks this rank's moments.
                mine = sharded.optim.state_dict()
                transaction.on_undo(partial(sharded.optim.load_state_dict, mine))
            transaction.add(self._name, self._file.name, self._load, self._state, self._before)
            transaction.then(self._check_casts)
        transaction.then(partial(self._set_options, adjustment.options))
        for name, record in comparison.records_in_effect(adjustment.states).items():
            note = unit.note(name)
            transaction.on_undo(partial(note.set, note.in_effect, settled=note.settled))
            transaction.then(partial(note.set, record, settled=True))
        return adjustment.states

    def _load(self, state: Any) -> None:
        """Load the stored state or, in an undo, the live one. Both keep their own dtypes."""
        optimizer = self._unit.optimizer
        pairs = self._by_parameter(state)  # First, since the load may take entries out.
        optimizer.load_state_dict(state)
        for parameter, given in pairs:
            was = parameter.dtype if state is self._before else self._stored_dtype(parameter)
            moments.undo_casts(optimizers.innermost(optimizer), parameter, given, was)

    def _by_parameter(self, state: Any) -> list[tuple[torch.Tensor, Any]]:
        """Each live parameter that has moments in a state dict, with those moments."""
        if not (self._alignment and has_torchs_form(state)):
            return []
        numbers = (number for group in state["param_groups"] for number in group["params"])
        pairs = zip(optimizers.parameters_of(self._unit.optimizer), numbers, strict=True)
        return [(p, state["state"][number]) for p, number in pairs if state["state"].get(number)]

    def _check_casts(self) -> None:
        """Moments follow their parameter into another dtype, where they may not fit."""
        loaded, lost = getattr(optimizers.innermost(self._unit.optimizer), "state", {}), None
        for parameter, given in self._by_parameter(self._state):
            check_casts(
                given, loaded.get(parameter), f"The state of {self._name!r}", self._file.name
            )
            lost = lost or moments.narrowed(given, loaded.get(parameter))
        if lost:
            warn(f"Loading narrowed {self._name!r} from {lost[0]} to {lost[1]}.")

    def _stored_dtype(self, parameter: torch.Tensor) -> Any:
        """The dtype that a parameter had in the stored run, or None if that is not to be used."""
        inner = optimizers.innermost(self._unit.optimizer)
        if not self._file.header and type(inner).__module__.startswith("torch."):
            return None  # Another program's optimizer may have kept what torch's cannot work with.
        source = self._alignment.source(parameter) if self._alignment else None
        if not source:
            return parameter.dtype  # One that is in no module is, as a rule, built as it was.
        weights = self._file.entries.get(source[0])
        stored = weights.get(source[1]) if isinstance(weights, Mapping) else None
        return getattr(torch, str(getattr(stored, "dtype", "")).removeprefix("torch."), None)

    def _set_options(self, changes: list[Table]) -> None:
        inner = optimizers.innermost(self._unit.optimizer)
        for group, options in zip(self._unit.groups, changes, strict=True):
            for key, value in options_of(options).items():
                if value is UNSET:
                    group.pop(key, None)
                else:
                    group[key] = value
                    moments.start_what_is_needed(getattr(inner, "optim", inner), group, key)

    def add_unowned_parameters(self, transaction: Transaction, state: LiveState) -> None:
        """Add the load of the trained parameters that belong to no module.

        They are weights, so they come back even if their optimizer is skipped.
        """
        file, name, optimizer = self._file, self._name, self._unit.optimizer
        live = unowned.outside_modules(optimizer, self._naming.names) if name else []
        if not live:
            return
        with reading(file.name):
            stored = dict(file.described.get("loose", {}).get(name, {}))
            groups = file.described.get("parameters", {}).get(name, ())
            shapes = [shape for group in groups for known, shape in group if known is None]
            fits = shapes == [tuple(parameter.shape) for parameter in live]
            targets = [live[number] for number in stored] if fits else []
            fits &= all(v.shape == p.shape for v, p in zip(stored.values(), targets, strict=False))
        if stored and not fits:
            problem = f"{name!r} in {file.name} trains other parameters outside the state's modules"
            if self._strict:
                way_out = advice(" To go on without their values, pass strict=False.")
                raise MismatchError(f"{problem}.{way_out}")
            warn(f"{problem}, so those keep their live values.")
        elif stored:
            values = file.reviver.reader.load(list(stored.values()))
            check_casts(values, targets, f"The parameters of {name!r} in no module", file.name)
            before = [parameter.detach().clone() for parameter in targets]
            transaction.add(name, file.name, partial(unowned.fill, targets), values, before)
        elif self._state is not None and state.modules and "loose" not in file.described:
            held = [value.state_dict() for value in state.others.values()]
            beside = {tuple(value.shape) for value in file.entries.values() if is_tensor(value)}
            unsaved = unowned.unsaved(optimizer, self._naming.names, held).values()
            if absent := [p for p in unsaved if tuple(p.shape) not in beside]:
                warn(
                    f"{name!r} trains {len(absent)} parameters that are in no module of the state, "
                    f"and {file.name} does not have their values. Restore them yourself."
                )
