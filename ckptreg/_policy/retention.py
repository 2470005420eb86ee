"""From votes to verdicts."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ckptreg._policy.history import Checkpoint, History
from ckptreg._policy.registry import Plugins

_UNOPPOSED = ("no plugin objects",)


@dataclass(frozen=True)
class Verdict:
    """Whether a checkpoint stays, and why: the plugins that want it, and the core's reasons."""

    checkpoint: Checkpoint
    keep: bool
    reasons: tuple[str, ...]

    @property
    def needed(self) -> bool:
        """Whether it stays for a reason, and not just because nobody voted."""
        return self.keep and self.reasons != _UNOPPOSED


def verdict(
    plugins: Plugins, checkpoint: Checkpoint, history: History, protection: Sequence[str] = ()
) -> Verdict:
    """A checkpoint goes only with at least one vote against, none for, and no protection."""
    votes = plugins.votes(checkpoint, history)
    reasons = (*[name for name, vote in votes if vote], *protection)
    if reasons or not votes:
        return Verdict(checkpoint, True, reasons or _UNOPPOSED)
    return Verdict(checkpoint, False, tuple(name for name, _ in votes))


def verdicts(
    plugins: Plugins, history: History, protections: Mapping[int, Sequence[str]]
) -> list[Verdict]:
    """Every verdict, all on the same history, so that no deletion can sway a later vote."""
    return [verdict(plugins, c, history, protections.get(c.step, ())) for c in history]
