"""The record of what an optimizer or a scheduler was built with, as plain data to compare."""

from __future__ import annotations

import dis
import inspect
import math
import sys
import zlib
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from types import CellType
from typing import Any

import torch

from ckptreg._formats.limits import MalformedError
from ckptreg._state import optimizers, schedules, zero
from ckptreg._state.objects import copy_of

Table = dict[str, Any]

# Prefixes of the keys in a record. They are worded to be read in messages.
FUNCTION = "function"  # The numbers in a scheduler's function.
OUTSIDE_GROUPS = "its "  # What an optimizer keeps outside its groups, as a Noam wrapper does.
WRAPPED = "inner scheduler "  # The settings of the schedulers in a wrapper with no optimizer.

# Entries of a scheduler's state that say how far it has got, or that only affect what it prints.
PROGRESS = frozenset(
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
# A scheduler's copies of the groups' first values, and what timm's derive from them.
BASES = ("base_lrs", "base_values", "warmup_steps")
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
        assumed: The settings, as (table, key), that were overruled by a file with no record. What
            the run really goes by is then only known from its stored state.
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


def options_of(group: Mapping[str, Any]) -> Table:
    """A copy of a parameter group's settings."""
    return {key: copy_of(value) for key, value in optimizers.settings_of(group).items()}


def is_set_once(key: str) -> bool:
    """Whether this option of a group is one that a scheduler sets once, when it is built."""
    return key.startswith("initial_") or key in _PUT_BY_SCHEDULERS


def repeats_initial_values(key: str, value: Any) -> bool:
    """Whether a scheduler's setting only repeats the values that the groups were built with."""
    return key.endswith(BASES) and isinstance(value, list) and not key.startswith(WRAPPED)


def goes_with(key: str, options: Collection[str]) -> bool:
    """Whether a key is one of these options, or goes with one as ``max_lr`` and ``lr_scale`` do."""
    return any(key == o or key.endswith(f"_{o}") or key == f"{o}_scale" for o in options)


def of_optimizer(outermost: Any, groups: list[Table], *, late: bool) -> Record:
    """An optimizer's record. If it is ``late``, it has only what training cannot have changed."""
    optimizer = optimizers.innermost(outermost)
    defaults = dict(getattr(optimizer, "defaults", None) or {})
    if late:  # A rate that is a tensor is shared with the groups, and changed in place.
        defaults = {k: v for k, v in defaults.items() if not isinstance(v, torch.Tensor)}
    shared = {} if late or outermost is None else _outside_groups(outermost)
    tables = [group_table(group, late=late) | shared for group in groups]
    return Record(type(optimizer).__name__, tables, group_table(defaults, late=False))


def _outside_groups(optimizer: Any) -> Table:
    """The constructor's arguments that are entries of the state dict, so that a load sets them."""
    state, arguments = zero.own_state(optimizer), arguments_of(optimizer)
    return {
        OUTSIDE_GROUPS + key: value
        for key, value in (state.items() if isinstance(state, dict) else ())
        if type(value) in (bool, int, float, str) and str(key).lstrip("_") in arguments
    }


def group_table(group: Mapping[str, Any], *, late: bool) -> Table:
    table = table_of(optimizers.settings_of(group))
    return {key: value for key, value in table.items() if not late or is_set_once(key)}


def of_scheduler(scheduler: Any, *, late: bool) -> Record:
    """A scheduler's record. If it is ``late``, it has only what training cannot have changed."""
    table, optimizer = settings_in(scheduler.state_dict()), schedules.optimizer_of(scheduler)
    if late:
        # Training may change any attribute of a user's own scheduler, or of a callable object.
        known = schedules.is_from_a_known_library(scheduler)
        table = {k: v for k, v in table.items() if known and not k.endswith("lr_lambdas")}
    elif optimizer is None:  # It may schedule anything, and hold anything.
        arguments = arguments_of(scheduler)
        table = {key: value for key, value in table.items() if key.lstrip("_") in arguments}
    if optimizer is None:
        for number, held in enumerate(schedules.held_by(scheduler), start=1):
            settings = of_scheduler(held, late=True).table(0)
            table |= {f"{WRAPPED}{number}'s {key}": value for key, value in settings.items()}
    functions = {id(function): function for function in schedules.functions_of(scheduler)}
    for number, function in enumerate(functions.values(), start=1):
        label = f"{FUNCTION} {number}'s" if len(functions) > 1 else f"{FUNCTION}'s"
        table |= {f"{label} {k}": v for k, v in _function_table(function, late=late).items()}
    outer, *inner = (type(part).__name__ for part in schedules.parts(scheduler))
    return Record(f"{outer} of {', '.join(inner)}" if inner else outer, [table])


def arguments_of(value: Any) -> set[str]:
    """The names that the constructors of an object's classes take."""
    constructors = (vars(kind).get("__init__") for kind in type(value).__mro__)
    return {
        argument
        for constructor in constructors
        if inspect.isfunction(constructor)
        for argument in inspect.signature(constructor).parameters
    }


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
            table |= dict(_variables_read_by(function))
    return {
        key: value
        for key, value in table_of(table).items()
        if all(type(v) in (int, float) for v in (value if type(value) is list else [value]))
    }


def _variables_read_by(function: Any) -> Iterator[tuple[str, Any]]:
    """Each outside value that a function names, such as ``total`` or ``args.epochs``.

    Only that entry of a config counts, since a path or a date in it may well differ between jobs.
    """
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    closure = {name: cell.cell_contents for name, cell in cells if cell != CellType()}
    scopes = {"LOAD_DEREF": closure, "LOAD_GLOBAL": function.__globals__}
    name, value = "", None
    for instruction in dis.get_instructions(function):
        operation, word = instruction.opname, instruction.argval
        if name and operation in ("LOAD_ATTR", "LOAD_CONST") and type(word) is str:
            entries: Table = value if isinstance(value, dict) else {}
            value = dict.get(entries, word, inspect.getattr_static(value, word, None))
            name = f"{name}.{word}"
        elif operation in scopes:
            name, value = word, scopes[operation].get(word)
        elif operation != "BINARY_SUBSCR":
            name = ""
        if name and type(value) in (int, float, list, tuple):
            yield name, value


def settings_in(state: Any) -> Table:
    """The settings in a scheduler's state. Those of inner schedulers get a prefix."""
    if not isinstance(state, Mapping):
        return {}
    table = table_of({k: v for k, v in state.items() if k not in {*PROGRESS, "_schedulers"}})
    inner = {f"schedulers[{i}]": part for i, part in enumerate(state.get("_schedulers", ()))}
    inner |= {key: vars(value) for key, value in state.items() if schedules.is_inner(value)}
    for label, part in inner.items():
        table |= {f"{label}.{key}": value for key, value in settings_in(part).items()}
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
        has_values = hasattr(value, "tolist") and not getattr(value, "is_meta", False)
        return _comparable(value.tolist()) if has_values else _NOT_DATA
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


def without_code(state: Any) -> Any:
    """A copy of a scheduler's state without its functions, which would keep the scheduler alive."""
    state = vars(state) if schedules.is_inner(state) else state
    if isinstance(state, Mapping) and not isinstance(state, Counter):
        kept = {key: without_code(value) for key, value in state.items()}
        return {key: value for key, value in kept.items() if value is not _NOT_DATA}
    if type(state) is list and state and all(type(item) is dict for item in state):
        return [without_code(item) for item in state]
    return _NOT_DATA if _comparable(state) is _NOT_DATA else copy_of(state)
