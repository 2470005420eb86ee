"""The part of a resume that concerns one optimizer and its schedulers."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import torch

from ckptreg._errors import MismatchError, advice, warn
from ckptreg._formats.contents import reading
from ckptreg._formats.device import overlaps
from ckptreg._formats.stored import StoredTensor, leaves
from ckptreg._policy.plan import ResumePlan
from ckptreg._session.opened import Opened
from ckptreg._state import loose, moments, optimizers, schedules, zero
from ckptreg._state.casts import check_casts
from ckptreg._state.edits import Choice
from ckptreg._state.edits.adjustment import Adjustment
from ckptreg._state.edits.comparison import UNSET, Comparison
from ckptreg._state.edits.notes import Unit
from ckptreg._state.edits.records import Record, Table, options_of
from ckptreg._state.edits.replay import Replay
from ckptreg._state.live import LiveState
from ckptreg._state.objects import copy_of, torch_dtype
from ckptreg._state.optimizers import Alignment, Naming, has_torchs_form, moments_of
from ckptreg._state.revive import ABSENT, is_tensor
from ckptreg._state.transaction import Transaction, as_mismatch

# Where mmengine's wrapper stores the group that it adds to its optimizer's.
_EXTRA_GROUP = "base_param_settings"


class OptimizerLoad:
    """Fits the stored state to a unit, and finds its edited settings.

    Once the caller has accepted those, ``adjust`` finishes the plan.
    Nothing live changes before ``attempt``.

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
        self._unit, self._file, self._naming, self._strict = unit, file, naming, strict
        self._name = name = unit.name or ""
        with reading(file.name):
            described, names = file.described.get("settings", {}), {unit.name, *schedulers}
            records = {n: Record.of(record) for n, record in described.items() if n in names}
        # Even a skipped optimizer's entry is of use, since it has the rates that schedulers set.
        stored = file.entry(name)[1] if name else None
        resumed = unit.name is not None and name not in plan.skipped
        self._alignment = Alignment(name, unit.optimizer, naming, file.reviver, strict=strict)
        self._before = zero.own_state(unit.optimizer) if resumed else None
        self._state: Any = None
        if has_torchs_form(self._before):  # Its undo copies only what it has to.
            parameters = file.described.get("parameters", {}).get(name)
            self._state = self._alignment.aligned(stored, parameters, self._before)
        elif resumed:
            self._before = copy_of(self._before)
            self._state = file.reviver.revive(stored, self._before, (name,))
        self.fresh = self._alignment.fresh

        origins, options = self._stored_options(stored, records.get(name, Record()))
        position = file.entries.get(schedules.POSITION)
        position = position if isinstance(position, schedules.Position) else None
        updates = optimizers.count_of_steps(self._alignment.moments) if unit.schedulers else None
        self._replay = Replay(
            unit, schedulers, records, origins, options, position, plan.next_step, updates
        )

        regrouped = self._is_regrouped(settings, recorded=name in records)
        self._moved = (bool(position and position.moved) or regrouped) and settings != "stored"
        if settings == "edited" and self._moved:  # The stored schedule cannot apply to this run.
            settings = "new"
        self._comparison = Comparison(self._replay, settings, resumed=resumed)
        self.edits = self._comparison.sentences(self._comparison.edits)

    def _stored_options(self, stored: Any, record: Record) -> tuple[list[int | None], list[Table]]:
        """For each live group, the stored group that it continues and that group's options."""
        count, own = len(self._unit.groups), len(optimizers.groups_of(self._unit.optimizer) or ())
        stored = stored if isinstance(stored, Mapping) else {}
        groups = stored["param_groups"] if isinstance(stored.get("param_groups"), list) else []
        if self._alignment.origins:
            origins, options = list(self._alignment.origins), list(self._alignment.options)
        elif len(groups) == own:
            origins = [*range(own)]
            options = [self._options(g, "param_groups", i) for i, g in enumerate(groups)]
        else:
            # The state has a form of its own, so only the record shows how many groups it had.
            known = self._state is not None and len(record.tables) == count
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

    def _is_regrouped(self, settings: Choice, *, recorded: bool) -> bool:
        """Whether the groups have changed. Raises if that needs new settings, and has none."""
        alignment, scheduled = self._alignment, bool(self._replay.stored)
        if not (alignment.merged or (alignment.regrouped and scheduled)):
            return alignment.resized and scheduled  # The schedulers' lists have to follow.
        if settings == "new" or (settings == "edited" and recorded):
            return True
        why = (
            "a group's parameters were in groups with other options"
            if alignment.merged
            else "its parameters are grouped in another way or order, and a scheduler's state goes "
            "by the groups' positions"
        )
        way_out = "" if settings == "edited" else "; settings='new' takes the live groups'"
        raise alignment.mismatch(why + way_out)

    def adjust(self) -> dict[str, Any]:
        """Apply the settings that win to the plan, and give the states for the schedulers."""
        self._comparison.report_overruled(self._file.name)
        self._adjustment = Adjustment(self._replay, self._comparison, moved=self._moved)
        self._in_effect = self._comparison.records_in_effect(self._adjustment.states)
        if self._adjustment.outside_groups:
            self._state.update(self._adjustment.outside_groups)
        return self._adjustment.states

    def attempt(self, undo: ExitStack) -> None:
        """Load the optimizer, and set its groups' options."""
        self._unit.undo_groups_with(undo)
        if self._state is not None:
            self._load(undo)
        state = moments_of(self._unit.optimizer) or {}
        for group, options in zip(self._unit.groups, self._adjustment.options, strict=True):
            for key, value in options_of(options).items():
                if value is UNSET:
                    group.pop(key, None)
                else:
                    group[key] = value
                    moments.start_what_is_needed(state, group, key)

    def commit(self) -> None:
        """Note the settings that the run now goes by."""
        for note, record in self._in_effect:
            note.in_effect, note.settled = record, True

    def _load(self, undo: ExitStack) -> None:
        optimizer, name, file = self._unit.optimizer, self._name, self._file.name
        optimizers.undo_load_with(undo, optimizer, self._before)
        with as_mismatch(name, file):
            optimizers.load(optimizer, self._state)
        # Moments follow their parameter into another dtype, where they may not fit.
        loaded, lost = moments_of(optimizer) or {}, None
        for parameter, given in self._alignment.moments.items():
            now = loaded.get(parameter)
            moments.undo_casts(parameter, given, now, self._stored_dtype(parameter))
            check_casts(given, now, f"The state of {name!r}", file)
            lost = lost or moments.narrowed(given, now)
        if lost:
            warn(f"Loading narrowed {name!r} from {lost[0]} to {lost[1]}.")

    def _stored_dtype(self, parameter: torch.Tensor) -> Any:
        """The dtype that a parameter had in the stored run, or None if that is not to be used."""
        inner = optimizers.innermost(self._unit.optimizer)
        if not self._file.header and type(inner).__module__.startswith("torch."):
            return None  # Another program's optimizer may have kept what torch's cannot work with.
        if not (source := self._alignment.source(parameter)):
            return parameter.dtype  # One that is in no module is, as a rule, built as it was.
        weights = self._file.entries.get(source[0])
        return torch_dtype(weights.get(source[1])) if isinstance(weights, Mapping) else None

    def add_loose_parameters(self, transaction: Transaction, state: LiveState) -> None:
        """Add the load of the trained parameters that belong to no module.

        They are weights, so they come back even if their optimizer is skipped.
        """
        file, name, optimizer = self._file, self._name, self._unit.optimizer
        live = loose.outside_modules(optimizer, self._naming.names) if name else []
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
            for target, value in zip((p.detach() for p in targets), values, strict=True):
                transaction.add(name, file.name, target.copy_, value, target.clone())
        elif self._state is not None and state.modules and "loose" not in file.described:
            held = [value.state_dict() for value in state.others.values()]
            beside = {tuple(value.shape) for value in file.entries.values() if is_tensor(value)}
            unsaved = loose.unsaved(optimizer, self._naming.names, held).values()
            if absent := [p for p in unsaved if tuple(p.shape) not in beside]:
                warn(
                    f"{name!r} trains {len(absent)} parameters that are in no module of the state, "
                    f"and {file.name} does not have their values. Restore them yourself."
                )


def read_moments_onto_device(file: Opened, name: str, optimizer: Any) -> None:
    """Read an optimizer's moments straight onto its GPU, while the rest waits on the host.

    The GPU must hold no second copy, so the optimizer must have no moments yet, and must keep these
    as they are. That is known of torch's own optimizers, from 2.1 on, for their parameters' dtype.
    """
    is_torchs = type(optimizer).__module__.startswith("torch.optim.")
    stored = file.entry(name)[1]
    if not (is_torchs and isinstance(stored, Mapping)) or torch.__version__ < "2.1":
        return
    kinds = {(p.device, p.dtype) for group in optimizer.param_groups for p in group["params"]}
    if len(kinds) != 1 or any(optimizer.state.values()):
        return
    ((device, dtype),) = kinds
    if overlaps(device):
        found = (leaf for leaf in leaves(stored.get("state")) if isinstance(leaf, StoredTensor))
        file.reviver.reader.read_onto(device, [t for t in found if torch_dtype(t) == dtype])
