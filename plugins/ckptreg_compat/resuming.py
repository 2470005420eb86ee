"""What the projects' policies do on a resume: carry the best scores over, and skip scalers."""

from __future__ import annotations

from collections.abc import Container, Iterable, Mapping
from typing import Any

from ckptreg import History, ResumePlan, Track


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


def skip_absent_scalers(payload: Container[str], plan: ResumePlan, reason: str) -> None:
    """Leave torch's scaler and apex's state as they are, where the file has nothing for them."""
    for name in ("scaler", "amp"):
        if name in plan.names and name not in payload:
            plan.skip(name, reason)


def _number(value: Any) -> float:
    value = value.tolist() if hasattr(value, "tolist") else value  # Some scripts store a tensor.
    return float(value) if isinstance(value, int | float) else 0.0
