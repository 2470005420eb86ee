"""What is known about a run directory, as data."""

from __future__ import annotations

import uuid
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ckptreg._policy.history import Checkpoint, History, Track
from ckptreg._policy.layout import Role
from ckptreg._run.header import Header

SET_ASIDE = "set_aside"
MARKED = f"{SET_ASIDE}/marked"  # Has the newest marked checkpoint, if that cannot have its name.

_PREFERENCE: dict[Role, int] = {"numbered": 0, "latest": 1, "best": 2}


@dataclass(frozen=True, slots=True)
class File:
    """One file of the layout. Copies of one save share its ``id``; other programs' files have none.

    ``mark`` and ``retried`` are as in its header. ``damage`` says why it cannot be read.
    """

    name: str
    role: Role
    step: int | None
    size: int
    folder: bool = False
    id: str | None = None
    run: str | None = None
    time: float = 0.0
    mark: str | None = None
    retried: int | None = None
    damage: str | None = None

    @property
    def fingerprint(self) -> str:
        return self.id or str(self.size)

    @property
    def is_sound(self) -> bool:
        """Whether it is a part of the run's history: neither damaged nor marked."""
        return not (self.damage or self.mark)


@dataclass
class Catalog:
    """A run's files, scores and pins. ``docs/format.md`` describes the fields that the index has.

    The history is cached, so ``files``, ``scores`` and ``inherited`` change only through methods.

    Attributes:
        location: The directory's path or URL.
        links: Each latest or best link, with its target.
        abandoned: The files that a rollback is about to set aside.
        named: The step that was resumed by name, which the next save pins.
    """

    location: Path | str
    run: str = field(default_factory=lambda: uuid.uuid4().hex)
    serial: int = 0
    files: dict[str, File] = field(default_factory=dict)
    scores: dict[int, dict[str, float]] = field(default_factory=dict)
    inherited: dict[int, dict[str, float]] = field(default_factory=dict)
    pins: set[int] = field(default_factory=set)
    held: dict[int, str] = field(default_factory=dict)
    followed: tuple[Track, ...] = ()
    awaited: frozenset[str] = frozenset()
    policy: dict[str, Any] = field(default_factory=dict)
    reasons: Mapping[int, Sequence[str]] = field(default_factory=dict)
    replacing: frozenset[str] = frozenset()
    links: dict[str, str] = field(default_factory=dict)
    abandoned: dict[str, File] = field(default_factory=dict)
    named: int | None = None
    # Every save asks for the history several times, so its checkpoints are made only once.
    _checkpoints: dict[int, tuple[File, Checkpoint]] = field(default_factory=dict)
    _history: History | None = field(default=None, init=False)

    def __getstate__(self) -> dict[str, Any]:
        """What another rank is sent, which is all but the caches."""
        return {**vars(self), "_checkpoints": {}, "_history": None}

    @property
    def history(self) -> History:
        if self._history is None:
            known, self._checkpoints = self._checkpoints, {}
            for step, file in self.primary_files().items():
                pair, scores = known.get(step), self.scores.get(step, {})
                if not pair or pair[0] is not file or pair[1].metrics != scores:
                    pair = file, Checkpoint(step, scores, file.time, self.path_of(file.name))
                self._checkpoints[step] = pair
            checkpoints = (checkpoint for _, checkpoint in self._checkpoints.values())
            self._history = History(checkpoints, self.scores, self.inherited)
        return self._history

    def path_of(self, name: str) -> Path | str:
        location = self.location
        return location / name if isinstance(location, Path) else f"{location}/{name}"

    def primary_files(self) -> dict[int, File]:
        """Each step's preferred sound file, oldest step first."""
        steps: dict[int, File] = {}
        for file in self.files.values():
            if file.step is not None and not (file.damage or file.mark):
                first = steps.setdefault(file.step, file)
                if first is not file and _PREFERENCE[file.role] < _PREFERENCE[first.role]:
                    steps[file.step] = file
        return {step: steps[step] for step in sorted(steps)}

    def files_by_step(self) -> dict[int, list[File]]:
        """All the undamaged files of each step, marked ones included, the preferred one first."""
        steps: dict[int, list[File]] = {}
        for file in sorted(self.files.values(), key=lambda f: (f.step or 0, _PREFERENCE[f.role])):
            if file.step is not None and not file.damage:
                steps.setdefault(file.step, []).append(file)
        return steps

    def newest(self) -> File | None:
        """The newest sound checkpoint that was saved for its own sake, and not only as a best."""
        return next((f for f in reversed(self.primary_files().values()) if f.role != "best"), None)

    def marked(self) -> list[File]:
        """The marked files that are undamaged, by step."""
        found = (file for file in self.files.values() if file.mark and not file.damage)
        return sorted(found, key=lambda file: file.step or 0)

    def marked_since_newest(self) -> list[File]:
        """The marked files that a resume has to pass over."""
        return [
            f for f in self.marked() if not self.history or self.history[-1].step < (f.step or 0)
        ]

    def resolve(self, name: str) -> File | None:
        """The file that has this name, or that a link of this name leads to."""
        return self.files.get(self.links.get(name, name))

    def is_protected(self, step: int | None) -> bool:
        """Whether a step is pinned, held, or about to be pinned."""
        return step is not None and (step in self.pins or step in self.held or step == self.named)

    def missing_scores(self, step: int | None, tracks: Iterable[Track]) -> list[str]:
        """The followed metrics that another process gives, and has yet to give for this step."""
        expected = self.awaited.intersection(track.metric for track in tracks if track.keep)
        return sorted(expected.difference(self.scores.get(step or 0, ())))

    def winners(self, tracks: Iterable[Track]) -> dict[Track, int]:
        """The best step of each track that keeps its best, and has one."""
        return {t: best.step for t in tracks if t.keep and (best := t.winner(self.history))}

    def former_winners(self, tracks: Iterable[Track]) -> dict[Track, int]:
        """The same for the metrics that the run has followed, but that ``tracks`` do not."""
        current = {(track.metric, track.mode) for track in tracks if track.keep}
        return self.winners(t for t in self.followed if (t.metric, t.mode) not in current)

    def copy(self, **changes: Any) -> Catalog:
        mutable = ("files", "scores", "inherited", "pins", "held", "links", "abandoned")
        return replace(self, **{name: getattr(self, name).copy() for name in mutable} | changes)

    def for_next_save(self) -> Catalog:
        """A copy, with the changes that every save makes."""
        pins = self.pins | ({self.named} if self.named is not None else set())
        return self.copy(serial=self.serial + 1, pins=pins, named=None)

    def add(self, file: File) -> None:
        self.links.pop(file.name, None)
        self.files[file.name], self._history = file, None

    def add_link(self, name: str, target: str) -> None:
        self.remove(name)
        self.links[name] = target

    def remove(self, name: str) -> None:
        self.links.pop(name, None)
        if self.files.pop(name, None):
            self._history = None

    def add_damage(self, file: File, error: object) -> None:
        self.add(replace(file, damage=str(error)))

    def add_scores(self, step: int, scores: Mapping[str, float]) -> None:
        self.scores[step], self._history = {**self.scores.get(step, {}), **scores}, None

    def forget_scores(self, step: int) -> None:
        self.scores.pop(step, None)
        self._history = None

    def inherit(self, step: int, bests: Mapping[str, float]) -> None:
        """Take in the best scores so far that a file from elsewhere holds."""
        self.inherited[step], self._history = {**self.inherited.get(step, {}), **bests}, None

    def hold(self, step: int, reason: str) -> None:
        self.held.setdefault(step, reason)

    def unpin(self, step: int, tracks: Iterable[Track]) -> None:
        """Release a step from its pin, and from all that the core keeps it for but ``tracks``."""
        ended = {track for track, best in self.former_winners(tracks).items() if best == step}
        self.followed = tuple(track for track in self.followed if track not in ended)
        self.pins.discard(step)
        self.held.pop(step, None)
        self.named = None if self.named == step else self.named

    def adopt(self, steps: set[int]) -> None:
        for file in list(self.files.values()):
            if file.step in steps and file.role == "numbered":
                self.add(replace(file, run=self.run))

    def follow(self, tracks: Iterable[Track]) -> None:
        """Put these tracks at the front of those that the run has followed."""
        unique: dict[tuple[str, str], Track] = {}
        for track in (*tracks, *self.followed):
            if track.keep:
                unique.setdefault((track.metric, track.mode), track)
        self.followed = tuple(unique.values())

    def roll_back(self, last: int, abandoned: Iterable[str]) -> None:
        """Forget all that came after a step, and list the named files to be set aside."""
        for name in list(abandoned):
            file = self.files.pop(name)
            # The next marked save deletes a marked file that was set aside, so a pinned one goes
            # there as an ordinary file.
            self.abandoned[name] = replace(file, mark=None) if file.step in self.pins else file
        self.scores = {step: scores for step, scores in self.scores.items() if step <= last}
        self.inherited = {step: scores for step, scores in self.inherited.items() if step <= last}
        self.held = {step: why for step, why in self.held.items() if step <= last}
        marked = {file.step for file in self.marked()}
        self.pins = {step for step in self.pins if step <= last or step in marked}
        self._history = None

    def catch_up_with(self, header: Header, *, indexed: bool) -> None:
        """Take in what a save knew that the index has not heard of."""
        self.serial, self._history = header.serial, None
        self.scores.update(header.scores if header.mark else {**header.scores, header.step: {}})
        self.held = {**header.held, **(self.held if indexed else {})}
        self.pins = set(header.pins) | (self.pins if indexed else set())
