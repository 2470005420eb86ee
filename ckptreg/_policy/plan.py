"""What a resume is about to do, while plugins can still change it."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field

from ckptreg._policy.history import History


@dataclass
class ResumePlan:
    """Set ``next_step``, edit ``metrics`` or call ``skip``. The other fields are for reading.

    ``names`` are those of the live state. ``step`` is None if the file records none.
    """

    next_step: int
    metrics: dict[str, float] = field(default_factory=dict)
    step: int | None = None
    names: Collection[str] = ()
    history: History = field(default_factory=History)
    skipped: dict[str, str] = field(default_factory=dict)

    def skip(self, name: str, reason: str) -> None:
        """Leave a part of the state as it is.

        Args:
            name: One of ``names``, or ``"rng"`` for the random generators.
            reason: Why, for the report.
        """
        self.skipped.setdefault(name, reason)
