"""Mixed-precision state, which the projects' own files often lack."""

from __future__ import annotations

from collections.abc import Container

from ckptreg import ResumePlan


def skip_absent_scalers(payload: Container[str], plan: ResumePlan, reason: str) -> None:
    """Leave torch's scaler and apex's state as they are, where the file has nothing for them."""
    for name in ("scaler", "amp"):
        if name in plan.names and name not in payload:
            plan.skip(name, reason)
