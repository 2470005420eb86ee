"""What optimizers and schedulers were built with, as opposed to what training has made of it.

An object cannot be asked that, so it is noted when a ``Checkpointer`` first sees the object. The
note stays with the object, whichever ``Checkpointer`` sees it next, and a ``Record`` made from it
goes in each file. Of an object that is first seen after training began, only what training does
not change is recorded.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, MutableMapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch.utils.weak import WeakIdKeyDictionary

from ckptreg._state import optimizers, schedules
from ckptreg._state.edits import records
from ckptreg._state.edits.records import Record, Table, options_of
from ckptreg._state.objects import refill
from ckptreg._state.shards import local

Occasion = Literal["open", "resume", "save"]


@dataclass
class Note:
    """What is remembered about one live object.

    Attributes:
        built: What the object was built with.
        in_effect: What the run goes by, which differs once stored settings have won.
        options: Its optimizer's groups when it was first seen, without their parameters.
        state: A scheduler's state at that time, which a replay starts from.
        settled: True once it has been saved or resumed. Until then it may be noted anew.
        norms: The norms of a few weights when it was first seen. They tell later whether it has
            trained since, and are kept only for an optimizer that does not show that, as plain SGD.
    """

    built: Record
    in_effect: Record
    options: list[Table]
    state: Any = None
    settled: bool = False
    norms: list[float] | None = None


_notes: MutableMapping[Any, Note] = WeakIdKeyDictionary()


@dataclass(eq=False)
class Unit:
    """An optimizer and its schedulers. ``name`` is None if the optimizer is not in the state."""

    optimizer: Any
    name: str | None = None
    schedulers: dict[str, Any] = field(default_factory=dict)

    @property
    def groups(self) -> list[Table]:
        """The groups that schedulers set. mmengine's wrapper adds one with no parameters."""
        return list(getattr(self.optimizer, "param_groups", ()))

    def undo_groups_with(self, undo: ExitStack) -> None:
        """Have ``undo`` give the parameter groups exactly the entries that they have now."""
        for index, group in enumerate(self.groups):
            # The group is looked up again, since an optimizer's load replaces it.
            undo.callback(lambda i, items: refill(self.groups[i], items), index, [*group.items()])

    def options_set_by(self, names: Iterable[str]) -> set[str]:
        """The options of the groups that these schedulers set."""
        return {key for name in names for key in schedules.options_set_by(self.schedulers[name])}

    def note(self, name: str | None = None) -> Note:
        """The note on a scheduler, or by default on the optimizer."""
        return _notes[self._subject(name)]

    def take_notes(self, occasion: Occasion) -> None:
        """Note the objects and groups that are new, and what was set just before a resume."""
        names = [None, *self.schedulers]
        unseen = any(self._subject(name) not in _notes for name in names)
        if unseen or (occasion == "resume" and not self.note().settled):
            self._note_afresh(names)
        own, groups = self.note(), self.groups  # Some may have been added during training.
        own.options += map(options_of, groups[len(own.options) :])
        for tables in (own.built.tables, own.in_effect.tables):
            tables += [records.group_table(group, late=True) for group in groups[len(tables) :]]
        for name in names:
            note = self.note(name)
            # Weights that are unchanged at a save were trained before they were first seen.
            if occasion == "save" and note.norms is not None and note.norms == self._weight_norms():
                note.built = note.in_effect = self._record(name, late=True)
            if occasion != "open":
                note.norms = None
            note.settled |= occasion == "save"

    def described(self) -> dict[str, Table]:
        """What a file is to say about the optimizer and the schedulers, by their names."""
        found = {name: self.note(name).in_effect.dump() for name in self.schedulers}
        if self.name:
            found[self.name] = {**self.note().in_effect.dump(), "schedulers": [*self.schedulers]}
        return found

    def _subject(self, name: str | None) -> Any:
        """The object that a note stays with. For lack of an optimizer, that is this unit."""
        if name:
            return self.schedulers[name]
        return self if self.optimizer is None else optimizers.innermost(self.optimizer)

    def _note_afresh(self, names: list[str | None]) -> None:
        """Note each object anew, unless its note is settled or is from before some training."""
        counts = (schedules.count_in(s.state_dict()) for s in self.schedulers.values())
        trained = any(counts) or optimizers.has_stepped(self.optimizer)
        norms = self._weight_norms() if trained is None else None
        options = [options_of(group) for group in self.groups]
        for name in names:
            old = _notes.get(subject := self._subject(name))
            if not (old and (old.settled or trained or old.norms not in (None, norms))):
                record = self._record(name, late=bool(trained))
                state = records.without_code(subject.state_dict()) if name else None
                _notes[subject] = Note(record, record, list(options), state, norms=norms)

    def _record(self, name: str | None, *, late: bool) -> Record:
        if name:
            return records.of_scheduler(self.schedulers[name], late=late)
        return records.of_optimizer(self.optimizer, self.groups, late=late)

    def _weight_norms(self) -> list[float]:
        """The norms of a few of the trained weights, which change with every step."""
        parameters = [
            local(parameter.detach())
            for parameter in optimizers.parameters_of(self.optimizer)
            if parameter.requires_grad and not torch.nn.parameter.is_lazy(parameter)
        ]
        plain = [p for p in parameters if type(p) is torch.Tensor and p.element_size() > 1]
        return [float(p.norm()) for p in plain[-4:] if not p.is_meta and p.layout == torch.strided]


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
