"""What a load did, as data and as a table."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from ckptreg._errors import printable

Action = Literal[
    "loaded",
    "renamed",
    "copied",
    "transformed",
    "created",
    "tied",
    "upgraded",
    "kept",
    "dropped",
    "missing",
    "unexpected",
    "mismatched",
]
Kind = Literal["parameter", "buffer", "other"]
FILLED: frozenset[Action] = frozenset(
    ["loaded", "renamed", "copied", "transformed", "created", "tied", "upgraded"]
)

_ROWS_PER_ACTION = 8


@dataclass(frozen=True)
class KeyReport:
    """What became of one key.

    Attributes:
        key: Its name in the module or, for a key that the module lacks, in the remapped file.
        source: Its name in the file, less any wrapper segments.
        action: What happened to it.
        plugin: The plugins that edited it.
        reason: Why, where there is more to say.
        module: The module's name in the state.
        kind: What the key is in the module, or None if the module lacks it. A tensor that the
            module does not register as a buffer counts as a parameter.
        elements: The size of the module's tensor. A tied tensor counts under its first key only.
    """

    key: str
    source: str | None
    action: Action
    plugin: str | None = None
    reason: str | None = None
    module: str = "model"
    kind: Kind | None = None
    elements: int = 0


@dataclass(frozen=True)
class LoadReport:
    """What a load did. Print it for a short table; ``report[key]`` is one key's record.

    Attributes:
        source: The file, or None after a fresh start.
        entries: A record for each key of the modules and of the file.
        filled: How many of the modules' elements were filled.
        total: How many they have.
        skipped: The parts of the state that were left alone, each with the reason.
    """

    source: str | None = None
    entries: tuple[KeyReport, ...] = ()
    filled: int = 0
    total: int = 0
    skipped: Mapping[str, str] = field(default_factory=dict)

    @property
    def coverage(self) -> float:
        """The share of the modules' elements that were filled."""
        return self.filled / self.total if self.total else float(self.source is not None)

    @property
    def missing(self) -> list[str]:
        """The keys that the file did not fill, and that no plugin accounted for."""
        return [_label(e) for e in self.entries if e.action in ("missing", "mismatched")]

    @property
    def mismatched(self) -> list[str]:
        """Those of the missing keys that the file has, but in another shape or form."""
        return [_label(e) for e in self.entries if e.action == "mismatched"]

    @property
    def missing_parameters(self) -> list[str]:
        """Those of the missing keys that are parameters."""
        unfilled = (e for e in self.entries if e.action in ("missing", "mismatched"))
        return [_label(e) for e in unfilled if e.kind == "parameter"]

    @property
    def unexpected(self) -> list[str]:
        """The file's keys that have no place in the module, and that no plugin dropped."""
        return [_label(e) for e in self.entries if e.action == "unexpected"]

    def __getitem__(self, key: str) -> KeyReport:
        """One key's record. Keys of a module other than ``model`` are ``"name:key"``."""
        for entry in self.entries:
            if _label(entry) == key:
                return entry
        raise KeyError(key)

    def __add__(self, other: LoadReport) -> LoadReport:
        sources = dict.fromkeys(filter(None, [self.source, other.source]))
        return LoadReport(
            ", ".join(sources) or None,
            self.entries + other.entries,
            self.filled + other.filled,
            self.total + other.total,
            {**self.skipped, **other.skipped},
        )

    def __str__(self) -> str:
        if self.source is None:
            return "Nothing was loaded."
        rows = report_rows(self)
        width = max((len(printable(keys)) for _, keys, _ in rows), default=0)
        lines = [printable(report_heading(self))]
        lines += [f"  {a:<11}  {printable(k):<{width}}  {printable(n)}" for a, k, n in rows]
        return "\n".join(line.rstrip() for line in lines)


def report_heading(report: LoadReport) -> str:
    """The first line of a printed report."""
    count = sum(entry.action in FILLED for entry in report.entries)
    heading = f"{report.source}: {count} tensors"
    if not report.total:
        return heading
    percent = report.filled * 1000 // report.total / 10  # Rounded down, so that 100% means all.
    return f"{heading}, {percent:g}% of the model"


def report_rows(report: LoadReport) -> list[tuple[str, str, str]]:
    """The action, the keys and the note of each row of a printed report.

    Keys that differ only in layer numbers share a row. Those that were simply loaded have none.
    """
    groups: dict[str, dict[tuple[str, str], list[str]]] = defaultdict(lambda: defaultdict(list))
    for entry in report.entries:
        if entry.action != "loaded":
            moved = entry.action in FILLED and entry.source not in (None, entry.key)
            origin = f"from {key_pattern(entry.source or '')}" if moved else None
            note = " ".join(
                filter(None, [origin, entry.reason, entry.plugin and f"({entry.plugin})"])
            )
            groups[entry.action][key_pattern(_label(entry)), note].append(_label(entry))
    rows = []
    for action, group in groups.items():
        items = list(group.items())
        for (pattern, note), keys in items[:_ROWS_PER_ACTION]:
            rows.append((action, f"{pattern} x{len(keys)}" if keys[1:] else keys[0], note))
        if rest := sum(len(keys) for _, keys in items[_ROWS_PER_ACTION:]):
            rows.append((action, f"... and {rest} more", ""))
    return rows + [("skipped", name, why) for name, why in report.skipped.items()]


def key_pattern(key: str) -> str:
    """A key with ``*`` in place of each layer number."""
    return re.sub(r"(?<![^.])\d+(?![^.])", "*", key)


def _label(entry: KeyReport) -> str:
    return entry.key if entry.module == "model" else f"{entry.module}:{entry.key}"
