"""Where a writer is in its run, and which checkpoints its model comes from."""

from __future__ import annotations

from dataclasses import dataclass, field

from ckptreg._run.catalog import File

# A checkpoint's step and the id of its save. Other programs' files have no id.
SaveKey = tuple[int | None, str | None]


@dataclass
class Lineage:
    """What one live model has been through. It outlives a ``Checkpointer``.

    Attributes:
        saves: The checkpoint that the model was last resumed from, and those saved of it since.
        left_out: The resumed checkpoint, with the names of its state that the resume left out.
    """

    saves: set[SaveKey] = field(default_factory=set)
    left_out: dict[SaveKey, list[str]] = field(default_factory=dict)

    def __contains__(self, file: File) -> bool:
        return (file.step, file.id) in self.saves

    def start_from(self, save: SaveKey, left_out: list[str]) -> None:
        self.saves, self.left_out = {save}, {save: left_out} if left_out else {}


@dataclass
class Position:
    """Where this writer is in the run, and what it knows that the index does not yet.

    Attributes:
        step: The step that it last resumed or saved.
        elsewhere: Whether that step was resumed from outside this directory.
        scores: Those of unsaved steps, which count once the next file is written.
        inherited: The best scores so far that a file from elsewhere held.
        named: The step that was resumed by name. The next save pins it.
        marked: The steps whose last save by this writer was marked.
        attempt: A save that failed, perhaps with its file already in place.
    """

    step: int | None = None
    elsewhere: bool = False
    scores: dict[int, dict[str, float]] = field(default_factory=dict)
    inherited: dict[int, dict[str, float]] = field(default_factory=dict)
    named: int | None = None
    marked: set[int] = field(default_factory=set)
    attempt: File | None = None

    def advance_to(self, file: File) -> None:
        """Take note that a save's file is in place. A marked one is not a step of the run."""
        assert file.step is not None
        self.attempt = None
        if file.mark:
            self.marked.add(file.step)
        else:
            self.marked.discard(file.step)
            self.step, self.scores, self.elsewhere = file.step, {}, False
