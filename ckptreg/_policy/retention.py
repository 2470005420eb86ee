"""From votes to verdicts."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ckptreg._policy.history import Checkpoint, History
from ckptreg._policy.registry import Plugins

UNOPPOSED = ("no plugin objects",)


@dataclass(frozen=True)
class Verdict:
    """Whether a checkpoint stays, and why.

    Attributes:
        checkpoint: The checkpoint that was judged.
        keep: Whether it stays.
        reasons: If it stays, the plugins that voted for it and then the core's own reasons.
            Otherwise, the plugins that voted against it.
    """

    checkpoint: Checkpoint
    keep: bool
    reasons: tuple[str, ...]


def verdict(
    plugins: Plugins, checkpoint: Checkpoint, history: History, protections: Sequence[str] = ()
) -> Verdict:
    """A checkpoint is deleted only with a vote against it, none for it, and no protection."""
    votes = plugins.votes(checkpoint, history)
    reasons = (*[name for name, vote in votes if vote], *protections)
    if reasons or not votes:
        return Verdict(checkpoint, True, reasons or UNOPPOSED)
    return Verdict(checkpoint, False, tuple(name for name, _ in votes))


def is_wanted(plugins: Plugins, step: int, history: History) -> bool:
    """Whether some plugin votes for a step's checkpoint."""
    checkpoint = history.at(step)
    return checkpoint is not None and any(vote for _, vote in plugins.votes(checkpoint, history))
