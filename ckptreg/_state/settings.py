"""What optimizers and schedulers were built with, as opposed to what training has made of it.

An object cannot be asked that, so it is noted when a ``Checkpointer`` first sees the object. The
note stays with the object, whichever ``Checkpointer`` sees it next, and a ``Record`` made from it
goes in each file. Of an object that is first seen after training began, only what training does
not change is recorded.
"""

from __future__ import annotations

import inspect
import math
import sys
import zlib
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

import torch
from torch.utils.weak import WeakIdKeyDictionary

from ckptreg._formats.limits import MalformedError
from ckptreg._state import optimizers, schedules
from ckptreg._state.shards import local
from ckptreg._state.transaction import detached

Table = dict[str, Any]
Moment = Literal["open", "resume", "save"]

# Entries of a scheduler's state that say how far it has got, or that only affect what it prints.
_PROGRESS = frozenset(
    [
        *schedules.COUNTERS,
        *schedules.LAST_VALUES,
        *schedules.SCORES,
        *("_step_count", "last_step", "T_cur", "T_i", "metric", "restore_lr", "verbose"),
        *("mode_worse", "rule_worse", "_get_lr_called_within_step", "_is_initial"),
    ]
)
# What a scheduler's constructor puts in the parameter groups, besides `initial_lr` and the like.
_PUT_BY_SCHEDULERS = frozenset(["max_lr", "min_lr", "swa_lr", "max_momentum", "base_momentum"])
_LIBRARIES = ("torch.", "mmengine.", "timm.")
_LONGEST_LIST = 1000
_NOT_DATA: Any = object()


@dataclass
class Record:
    """The settings that one optimizer or scheduler is known to have been built with.

    Attributes:
        kind: The name of its class.
        tables: A table for each parameter group of an optimizer, or one for a scheduler. A key
            that is absent is not known.
        defaults: An optimizer's ``defaults``.
        schedulers: The names of an optimizer's schedulers in the state.
        assumed: The places, as table and key, of values that the run's objects were built with,
            but that gave way to those of a file that did not say what its own were built with.
    """

    kind: str = ""
    tables: list[Table] = field(default_factory=list)
    defaults: Table = field(default_factory=dict)
    schedulers: list[str] = field(default_factory=list)
    assumed: set[tuple[int, str]] = field(default_factory=set)

    def dump(self) -> Table:
        return {**vars(self), "assumed": sorted(self.assumed)}

    @staticmethod
    def of(stored: Mapping[str, Any]) -> Record:
        record = Record(
            str(stored["kind"]),
            [dict(table) for table in stored["tables"]],
            dict(stored["defaults"]),
            [str(name) for name in stored["schedulers"]],
            {(int(table), str(key)) for table, key in stored["assumed"]},
        )
        if any(
            type(key) is not str for table in (*record.tables, record.defaults) for key in table
        ):
            raise MalformedError("its header's settings are not as ckptreg writes them")
        return record

    def table(self, index: int | None) -> Table:
        return self.tables[index] if index is not None and index < len(self.tables) else {}


@dataclass
class Note:
    """What is remembered about one live object.

    Attributes:
        built: What the object was built with.
        in_effect: What the run goes by, which differs once stored settings have won.
        options: Its optimizer's groups when it was first seen, without their parameters.
        state: A scheduler's state at that time, which a replay starts from.
        settled: True once it has been saved or resumed. Until then it may be noted anew.
        probe: Some of the weights, kept where nothing shows whether training had begun.
    """

    built: Record
    in_effect: Record
    options: list[Table]
    state: Any = None
    settled: bool = False
    probe: list[float] | None = None


_notes: Any = WeakIdKeyDictionary()  # type: ignore[no-untyped-call]


@dataclass(eq=False)
class Unit:
    """An optimizer and its schedulers. ``name`` is None if the optimizer is not in the state."""

    optimizer: Any
    name: str | None = None
    schedulers: dict[str, Any] = field(default_factory=dict)

    @property
    def groups(self) -> list[Table]:
        """mmengine's wrapper adds a group with no parameters, which its schedulers drive too."""
        return list(getattr(self.optimizer, "param_groups", ()))

    def note(self, name: str | None = None) -> Note:
        """The note on a scheduler, or by default on the optimizer."""
        subject = self.schedulers[name] if name else self._subject
        note: Note = _notes[subject]
        return note

    def observe(self, moment: Moment) -> None:
        """Note what has not been seen before."""
        subjects = [self._subject, *self.schedulers.values()]
        unseen = any(subject not in _notes for subject in subjects)
        if unseen or (moment == "resume" and not self.note().settled):
            self._take_notes(subjects)
        own, groups = self.note(), self.groups
        own.options += map(options_of, groups[len(own.options) :])  # Added during training.
        for record in (own.built, own.in_effect):
            record.tables += [_group_table(g, late=True) for g in groups[len(record.tables) :]]
        for subject in subjects:
            note = _notes[subject]
            # If nothing was trained between the first sight and a save, training came before it.
            if moment == "save" and note.probe is not None and note.probe == self._probe():
                note.built = note.in_effect = self._record(subject, late=True)
            if moment != "open":
                note.probe = None
            note.settled |= moment == "save"

    def records(self) -> dict[str, Table]:
        """What a file is to say about the optimizer and the schedulers, by their names."""
        records = {name: self.note(name).in_effect.dump() for name in self.schedulers}
        if self.name:
            records[self.name] = {**self.note().in_effect.dump(), "schedulers": [*self.schedulers]}
        return records

    @property
    def _subject(self) -> Any:
        """What the note on the groups stays with. A scheduler may have no optimizer."""
        return self if self.optimizer is None else optimizers.innermost(self.optimizer)

    def _take_notes(self, subjects: list[Any]) -> None:
        counts = (schedules.count_in(s.state_dict()) for s in self.schedulers.values())
        trained = any(counts) or optimizers.has_stepped(self.optimizer)
        probe = self._probe() if trained is None else None
        options = [options_of(group) for group in self.groups]
        for subject in subjects:
            old = _notes.get(subject)
            if old and (old.settled or trained or old.probe not in (None, probe)):
                continue
            record = self._record(subject, late=bool(trained))
            state = None if subject is self._subject else data_in(subject.state_dict())
            _notes[subject] = Note(record, record, list(options), state, probe=probe)

    def _record(self, subject: Any, *, late: bool) -> Record:
        if subject is not self._subject:
            kinds = [type(part).__name__ for part in schedules.parts(subject)]
            kind = f"{kinds[0]} of {', '.join(kinds[1:])}" if kinds[1:] else kinds[0]
            return Record(kind, [_scheduler_table(subject, late=late)])
        defaults = dict(getattr(subject, "defaults", None) or {})
        if late:  # A rate that is a tensor is shared with the groups, and changed in place.
            defaults = {k: v for k, v in defaults.items() if not isinstance(v, torch.Tensor)}
        tables = [_group_table(group, late=late) for group in self.groups]
        return Record(type(subject).__name__, tables, _group_table(defaults, late=False))

    def _probe(self) -> list[float]:
        return [
            float(local(parameter.detach()).abs().sum())
            for parameter in optimizers.parameters_of(self.optimizer)[-4:]
            if not (torch.nn.parameter.is_lazy(parameter) or parameter.is_meta)
        ]


def units_of(optimizers_by_name: Mapping[str, Any], others: Mapping[str, Any]) -> list[Unit]:
    """Sort a state's optimizers and schedulers into those that belong together."""
    units = [Unit(optimizer, name) for name, optimizer in optimizers_by_name.items()]
    by_optimizer = {id(optimizers.innermost(unit.optimizer)): unit for unit in units}
    for name, value in others.items():
        if (scheduler := schedules.scheduler_in(name, value)) is None:
            continue
        optimizer = schedules.optimizer_of(scheduler)
        key = id(scheduler if optimizer is None else optimizers.innermost(optimizer))
        if key not in by_optimizer:
            units.append(by_optimizer.setdefault(key, Unit(optimizer)))
        by_optimizer[key].schedulers[name] = scheduler
    return units


def options_of(group: Mapping[str, Any]) -> Table:
    """A copy of a parameter group's settings."""
    return {key: detached(v) for key, v in group.items() if key not in optimizers.NOT_SETTINGS}


def is_fixed(key: str) -> bool:
    """Whether this option of a group is one that a scheduler sets once, when it is built."""
    return key.startswith("initial_") or key in _PUT_BY_SCHEDULERS


def _group_table(group: Mapping[str, Any], *, late: bool) -> Table:
    table = table_of({k: v for k, v in group.items() if k not in optimizers.NOT_SETTINGS})
    return {key: value for key, value in table.items() if not late or is_fixed(key)}


def _scheduler_table(scheduler: Any, *, late: bool) -> Table:
    table = settings_in(scheduler.state_dict())
    if late:
        # Any attribute of a user's own scheduler, or of a callable object, may be one that counts.
        known = is_well_known(scheduler)
        table = {k: v for k, v in table.items() if known and not k.endswith("lr_lambdas")}
    for number, part in enumerate(schedules.parts(scheduler)):
        for group, function in enumerate({id(f): f for f in functions_of(part)}.values()):
            label = f"function {number}.{group}'s" if number or group else "the function's"
            table |= {f"{label} {k}": v for k, v in _function_table(function, late=late).items()}
    return table


def is_well_known(scheduler: Any) -> bool:
    """Whether everything in a scheduler's state is a setting, but for what ``_PROGRESS`` lists."""
    return all(
        type(part).__module__.startswith(_LIBRARIES) or schedules.is_told_the_step(part)
        for part in schedules.parts(scheduler)
    )


def functions_of(scheduler: Any) -> list[Any]:
    return list(getattr(scheduler, "lr_lambdas", ()))


def _function_table(function: Any, *, late: bool) -> Table:
    """The numbers in a ``LambdaLR``'s function. It is not called, since it may keep state."""
    table: Table = {}
    if isinstance(function, partial):
        table = {"arguments": function.args, **function.keywords}
        function = function.func
    if inspect.isfunction(function):
        # Python versions fold constants differently, so only those of the same one are compared.
        constants = [c for c in function.__code__.co_consts if type(c) in (int, float)]
        table["constants (Python {}.{})".format(*sys.version_info)] = constants
        table["defaults"] = function.__defaults__
        if not late:  # Training may assign to a variable that the function reads.
            cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
            table |= {name: c.cell_contents for name, c in cells if c != type(c)()}
    return table_of(table)


def settings_in(state: Any) -> Table:
    """The settings in a scheduler's state. Those of inner schedulers get a prefix."""
    if not isinstance(state, Mapping):
        return {}
    table = table_of({k: v for k, v in state.items() if k not in {*_PROGRESS, "_schedulers"}})
    for index, inner in enumerate(state.get("_schedulers", ())):
        table |= {f"schedulers[{index}].{key}": v for key, v in settings_in(inner).items()}
    return table


def table_of(values: Mapping[Any, Any]) -> Table:
    """The entries that can be compared, in a form that does not depend on how they were stored."""
    table = {key: _comparable(value) for key, value in values.items() if type(key) is str}
    return {key: value for key, value in table.items() if value is not _NOT_DATA}


def _comparable(value: Any) -> Any:
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, Counter):  # MultiStepLR's milestones.
        value = sorted(value.elements())
    elif type(value) is torch.Tensor or type(value).__module__ == "numpy":
        return _comparable(value.tolist()) if hasattr(value, "tolist") else _NOT_DATA
    if isinstance(value, Mapping):
        return table_of(value)
    if not isinstance(value, list | tuple):
        return _NOT_DATA
    items = [_comparable(item) for item in value]
    if any(item is _NOT_DATA for item in items):
        return _NOT_DATA
    if len(items) > _LONGEST_LIST:  # A schedule that was worked out in advance.
        rounded = [f"{item:.5g}" if type(item) is float else item for item in items]
        return f"{len(items)} values with the checksum {zlib.crc32(ascii(rounded).encode()):08x}"
    return items


def same(first: Any, second: Any) -> bool:
    """Whether two values of tables are equal, up to the rounding of a rate to a float32 tensor."""
    if isinstance(first, int | float) and isinstance(second, int | float):
        whole = type(first) is type(second) is int
        close = not whole and math.isclose(first, second, rel_tol=1e-7)
        return first == second or close or (first != first and second != second)
    if isinstance(first, list) and isinstance(second, list):
        return len(first) == len(second) and all(map(same, first, second))
    return type(first) is type(second) and bool(first == second)


def data_in(state: Any) -> Any:
    """A copy of a scheduler's state without its functions, which would keep the scheduler alive."""
    if type(state) is dict:
        kept = {key: data_in(value) for key, value in state.items()}
        return {key: value for key, value in kept.items() if value is not _NOT_DATA}
    if type(state) is list and state and all(type(item) is dict for item in state):
        return [data_in(item) for item in state]
    return _NOT_DATA if _comparable(state) is _NOT_DATA else detached(state)
