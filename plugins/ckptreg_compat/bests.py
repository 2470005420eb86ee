"""The best scores so far, which the projects' scripts carry from epoch to epoch."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from ckptreg import History, Track


def best_scores(
    tracks: Iterable[Track], entries: Mapping[str, Any], history: History, up_to: int | None
) -> dict[str, float]:
    """By each track's first entry, the greater of what a file holds there and what the run knows.

    Either can be behind: a file that was saved before its validation, or a run whose script
    reported only its running maximum.
    """
    bests = {}
    for track in tracks:
        name = str(track.entries[0])
        stored, known = _number(entries.get(name)), track.so_far(history, up_to) or 0.0
        bests[name] = stored if track.beats(stored, known) else known
    return bests


def _number(value: Any) -> float:
    value = value.tolist() if hasattr(value, "tolist") else value  # Some scripts store a tensor.
    return float(value) if isinstance(value, int | float) else 0.0
