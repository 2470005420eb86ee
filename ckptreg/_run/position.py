"""Where a writer is in its run, and which checkpoints its model comes from."""

from __future__ import annotations

import weakref
from dataclasses import dataclass, field

from ckptreg._run.catalog import Catalog, File

# A checkpoint's step and the id of its save. Other programs' files have no id.
SaveKey = tuple[int | None, str | None]


@dataclass
class Lineage:
    """What one live model has been through. It outlives a ``Checkpointer``.

    Attributes:
        saves: The checkpoint that the model was last resumed from, and those saved of it since.
        left_out: The resumed checkpoint, with the names of its state that the resume left out.
        start: In an incremental run, the hash of each module's tensors before it was trained.
        samples: In an incremental run, the hash of a sample of each tensor when it was last seen.
    """

    saves: set[SaveKey] = field(default_factory=set)
    left_out: dict[SaveKey, list[str]] = field(default_factory=dict)
    start: dict[str, dict[str, str]] = field(default_factory=dict)
    samples: set[str] = field(default_factory=set)

    def __contains__(self, file: File) -> bool:
        return (file.step, file.id) in self.saves

    def start_from(self, save: SaveKey, left_out: list[str]) -> None:
        self.saves, self.left_out = {save}, {save: left_out} if left_out else {}


_LINEAGES: dict[int, Lineage] = {}  # By `id`, since state objects need not be hashable.


def lineage_of(model: object) -> Lineage:
    """A live object's lineage, by which a new ``Checkpointer`` knows that it continues a run."""
    if not type(model).__weakrefoffset__:  # Its end cannot be noticed, and its id may be reused.
        return Lineage()
    if id(model) not in _LINEAGES:
        _LINEAGES[id(model)] = Lineage()
        weakref.finalize(model, _LINEAGES.pop, id(model), None)
    return _LINEAGES[id(model)]


@dataclass
class Position:
    """Where this writer is in the run, and what it knows that the index does not yet.

    Attributes:
        lineage: That of the model which it saves.
        step: The step that it last resumed or saved.
        elsewhere: Whether that step was resumed from outside this directory.
        scores: Those of unsaved steps, which count once the next file is written.
        inherited: The best scores so far that a file from elsewhere held.
        named: The step that was resumed by name. The next save pins it.
        marked: The steps whose last save by this writer was marked.
        attempt: A save that failed, perhaps with its file already in place.
    """

    lineage: Lineage
    step: int | None = None
    elsewhere: bool = False
    scores: dict[int, dict[str, float]] = field(default_factory=dict)
    inherited: dict[int, dict[str, float]] = field(default_factory=dict)
    named: int | None = None
    marked: set[int] = field(default_factory=set)
    attempt: File | None = None

    def apply_to(self, catalog: Catalog) -> None:
        """Tell a catalog that comes from the index what only this writer knows."""
        catalog.named = self.named
        for step, bests in self.inherited.items():
            catalog.inherit(step, bests)

    def is_at(self, step: int | None) -> bool:
        """Whether this directory's checkpoint of a step is the last that the model has been at."""
        return self.step == step and not self.elsewhere

    def release(self, step: int) -> None:
        """Drop the reasons for which the next save would pin or hold a step."""
        self.named = None if self.named == step else self.named
        left_out = self.lineage.left_out
        self.lineage.left_out = {save: names for save, names in left_out.items() if save[0] != step}

    def begin_writing(self, file: File) -> None:
        """Take note that a save's file may be in place from now on, even if the save fails."""
        self.attempt = file
        self.lineage.saves.add((file.step, file.id))

    def advance_to(self, file: File) -> None:
        """Take note that a save's file is in place. A marked one is not a step of the run."""
        assert file.step is not None
        self.attempt = self.named = None
        if file.mark:
            self.marked.add(file.step)
        else:
            self.marked.discard(file.step)
            self.lineage.left_out = {}
            self.step, self.scores, self.elsewhere = file.step, {}, False
