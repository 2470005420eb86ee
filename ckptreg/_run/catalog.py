"""What is known about a run directory, as data. The hidden index is this, in JSON."""

from __future__ import annotations

import json
import uuid
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from zlib_ng.zlib_ng import crc32

from ckptreg._policy.history import Track
from ckptreg._policy.layout import Role
from ckptreg._run.header import FORMAT, check_format, scores_of

INDEX = ".ckptreg.json"

_PREFERENCE: dict[Role, int] = {"numbered": 0, "latest": 1, "best": 2}


@dataclass(frozen=True, slots=True)
class File:
    """One file of the layout. Copies of one save share its ``id``; others' files have none."""

    name: str
    role: Role
    step: int | None
    size: int
    folder: bool = False
    id: str | None = None
    run: str | None = None
    time: float = 0.0
    damage: str | None = None

    @property
    def fingerprint(self) -> str:
        return self.id or str(self.size)


@dataclass
class Catalog:
    """The files, every step's scores, the pins, and the policy that was last in force."""

    run: str = field(default_factory=lambda: uuid.uuid4().hex)
    serial: int = 0
    files: dict[str, File] = field(default_factory=dict)
    scores: dict[int, dict[str, float]] = field(default_factory=dict)
    inherited: dict[int, dict[str, float]] = field(default_factory=dict)
    pins: set[int] = field(default_factory=set)
    policy: dict[str, Any] = field(default_factory=dict)
    reasons: dict[int, Sequence[str]] = field(default_factory=dict)
    replacing: frozenset[str] = frozenset()  # Names whose rows a save under way may outdate.
    # Found by looking, and never stored: the links, and files on their way to being set aside.
    links: dict[str, str] = field(default_factory=dict)
    abandoned: dict[str, File] = field(default_factory=dict)
    tracks: tuple[Track, ...] | None = None  # Those for which others' files have been read.

    def firsts(self) -> dict[int, File]:
        """The sound file that speaks for each step, oldest step first."""
        steps: dict[int, File] = {}
        for file in self.files.values():
            if file.step is not None and not file.damage:
                first = steps.setdefault(file.step, file)
                if first is not file and _PREFERENCE[file.role] < _PREFERENCE[first.role]:
                    steps[file.step] = file
        return {step: steps[step] for step in sorted(steps)}

    def by_step(self) -> dict[int, list[File]]:
        """The same, each followed by its step's other sound files."""
        steps: dict[int, list[File]] = {step: [] for step in self.firsts()}
        for file in sorted(self.files.values(), key=lambda file: _PREFERENCE[file.role]):
            if file.step is not None and not file.damage:
                steps[file.step].append(file)
        return steps

    def copy(self) -> Catalog:
        changing = ("files", "scores", "inherited", "pins", "links", "abandoned")
        return replace(self, **{name: getattr(self, name).copy() for name in changing})

    def go_back(self, last: int, abandoned: Iterable[str]) -> None:
        """Forget all that came after a step, and mark the named files to be set aside."""
        self.abandoned.update({name: self.files.pop(name) for name in list(abandoned)})
        self.scores = {step: scores for step, scores in self.scores.items() if step <= last}
        self.inherited = {step: scores for step, scores in self.inherited.items() if step <= last}
        self.pins = {step for step in self.pins if step <= last}

    def dump(self) -> bytes:
        body = json.dumps(
            {
                "run": self.run,
                "serial": self.serial,
                "policy": self.policy,
                "pins": sorted(self.pins),
                "files": [
                    (f.name, f.role, f.step, f.size, f.folder, f.id, f.run, f.time)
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
            return cls(
                run=index["run"],
                serial=index["serial"],
                files={row[0]: File(*row) for row in index["files"]},
                scores={int(step): scores_of(m) for step, m in index["scores"].items()},
                inherited={int(step): scores_of(m) for step, m in index["inherited"].items()},
                pins=set(index["pins"]),
                policy=index["policy"],
                reasons={int(step): reasons for step, reasons in index["reasons"].items()},
                replacing=frozenset(index.get("replacing", ())),
            )
        except (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError):
            return None
