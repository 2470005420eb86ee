"""What is known about a run directory, as data. The hidden index is this, in JSON."""

from __future__ import annotations

import json
import uuid
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from zlib_ng.zlib_ng import crc32

from ckptreg._policy.history import Track
from ckptreg._policy.layout import Role
from ckptreg._run.header import FORMAT, check_format, scores_of

INDEX = ".ckptreg.json"
SET_ASIDE = "set_aside"
MARKED = f"{SET_ASIDE}/marked"  # Has the newest marked checkpoint, if that cannot have its name.

_PREFERENCE: dict[Role, int] = {"numbered": 0, "latest": 1, "best": 2}


@dataclass(frozen=True, slots=True)
class File:
    """One file of the layout. Copies of one save share its ``id``; others' files have none.

    ``mark`` and ``retried`` are as in its header. A marked file is no part of the run's history.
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


@dataclass
class Catalog:
    """The files, every step's scores, the pins, and the policy that was last in force.

    ``held`` has the steps that the core keeps until they are unpinned, each with the reason.
    ``followed`` has every score whose best a writer of the run has kept, the latest first.
    """

    run: str = field(default_factory=lambda: uuid.uuid4().hex)
    serial: int = 0
    files: dict[str, File] = field(default_factory=dict)
    scores: dict[int, dict[str, float]] = field(default_factory=dict)
    inherited: dict[int, dict[str, float]] = field(default_factory=dict)
    pins: set[int] = field(default_factory=set)
    held: dict[int, str] = field(default_factory=dict)
    followed: tuple[Track, ...] = ()
    policy: dict[str, Any] = field(default_factory=dict)
    reasons: dict[int, Sequence[str]] = field(default_factory=dict)
    replacing: frozenset[str] = frozenset()  # Names whose rows a save under way may outdate.
    # The rest is never stored.
    named: int | None = None  # The step that was resumed by name, which the next save pins.
    links: dict[str, str] = field(default_factory=dict)
    abandoned: dict[str, File] = field(default_factory=dict)  # About to be set aside.
    tracks: tuple[Track, ...] | None = None  # Those for which others' files have been read.

    def firsts(self) -> dict[int, File]:
        """The sound file that speaks for each step, oldest step first."""
        steps: dict[int, File] = {}
        for file in self.files.values():
            if file.step is not None and not (file.damage or file.mark):
                first = steps.setdefault(file.step, file)
                if first is not file and _PREFERENCE[file.role] < _PREFERENCE[first.role]:
                    steps[file.step] = file
        return {step: steps[step] for step in sorted(steps)}

    def by_step(self) -> dict[int, list[File]]:
        """The same, each followed by its step's other sound files."""
        steps: dict[int, list[File]] = {step: [] for step in self.firsts()}
        for file in sorted(self.files.values(), key=lambda file: _PREFERENCE[file.role]):
            if file.step is not None and not (file.damage or file.mark):
                steps[file.step].append(file)
        return steps

    def copy(self) -> Catalog:
        changing = ("files", "scores", "inherited", "pins", "held", "links", "abandoned")
        return replace(self, **{name: getattr(self, name).copy() for name in changing})

    def marked(self) -> list[File]:
        """The marked files that are undamaged, by step."""
        found = (file for file in self.files.values() if file.mark and not file.damage)
        return sorted(found, key=lambda file: file.step or 0)

    def marked_since_newest(self) -> list[File]:
        """The marked files that a resume has to pass over."""
        newest = next(reversed(self.firsts()), -1)
        return [file for file in self.marked() if (file.step or 0) > newest]

    def is_protected(self, step: int | None) -> bool:
        """Whether a step is pinned, held, or about to be pinned."""
        return step is not None and (step in self.pins or step in self.held or step == self.named)

    def for_next_save(self) -> Catalog:
        """A copy, with what every save changes."""
        catalog = self.copy()
        catalog.pins |= {self.named} if self.named is not None else set()
        catalog.serial, catalog.named = self.serial + 1, None
        return catalog

    def follow(self, tracks: Iterable[Track]) -> None:
        """Put these tracks at the front of those that the run has followed."""
        unique: dict[tuple[str, str], Track] = {}
        for track in (*tracks, *self.followed):
            if track.keep:
                unique.setdefault((track.metric, track.mode), track)
        self.followed = tuple(unique.values())

    def go_back(self, last: int, abandoned: Iterable[str]) -> None:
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

    def dump(self) -> bytes:
        body = json.dumps(
            {
                "run": self.run,
                "serial": self.serial,
                "policy": self.policy,
                "pins": sorted(self.pins),
                "held": self.held,
                "followed": [asdict(track) for track in self.followed],
                "files": [
                    (f.name, f.role, f.step, f.size, f.folder, f.id, f.run, f.time)
                    + ((f.mark, f.retried) if f.mark else ())
                    for f in self.files.values()
                    if not f.damage
                ],
                "scores": {step: held for step, held in self.scores.items() if held},
                "inherited": self.inherited,
                "reasons": self.reasons,
                "replacing": sorted(self.replacing),
            }
        ).encode()
        crc = crc32(body, FORMAT)  # Seeded, so that a damaged version is not taken for a newer one.
        return b'{"format": %d, "crc32": %d, "index":\n%s\n}\n' % (FORMAT, crc, body)

    @classmethod
    def parse(cls, data: bytes, name: object) -> Catalog | None:
        """The catalog in an index, or None if that is damaged."""
        try:
            outer = json.loads(data)
            version, index = outer["format"], outer["index"]
            if outer["crc32"] != crc32(json.dumps(index).encode(), version):
                return None
            check_format(version, name)
            last_tracks = index["policy"].get("names", {}).get("tracks", ())
            followed = map(track_of, index.get("followed", last_tracks))
            return cls(
                run=index["run"],
                serial=index["serial"],
                files={row[0]: File(*row) for row in index["files"]},
                scores={int(step): scores_of(m) for step, m in index["scores"].items()},
                inherited={int(step): scores_of(m) for step, m in index["inherited"].items()},
                pins=set(index["pins"]),
                held={int(step): str(why) for step, why in index.get("held", {}).items()},
                followed=tuple(track for track in followed if track.keep),
                policy=index["policy"],
                reasons={int(step): reasons for step, reasons in index["reasons"].items()},
                replacing=frozenset(index.get("replacing", ())),
            )
        except (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError):
            return None


def track_of(stored: dict[str, Any]) -> Track:
    """A track from the index, whose JSON has turned its tuples into lists."""
    entries = (tuple(entry) if isinstance(entry, list) else entry for entry in stored["entries"])
    return Track(**{**stored, "entries": tuple(entries)})
