"""The generic retention plugins."""

from __future__ import annotations

import math
from dataclasses import dataclass

from ckptreg._policy.history import Checkpoint, History, Mode, Track
from ckptreg.hookspecs import hookimpl


@dataclass(frozen=True)
class KeepLast:
    """Keep the newest ``n`` checkpoints."""

    n: int

    def __post_init__(self) -> None:
        _check_count("n", self.n)

    @hookimpl
    def should_keep(self, checkpoint: Checkpoint, history: History) -> bool:
        return checkpoint.step >= history[-min(self.n, len(history))].step


@dataclass(frozen=True)
class KeepEvery:
    """Keep the steps that are multiples of ``n``, or the first of each period of ``seconds``."""

    n: int | None = None
    seconds: float | None = None

    def __post_init__(self) -> None:
        if (self.n is None) == (self.seconds is None):
            raise ValueError("give either n or seconds.")
        if self.n is not None:
            _check_count("n", self.n)
        elif not (isinstance(self.seconds, int | float) and self.seconds > 0):
            raise ValueError(f"seconds must be a number above 0, not {self.seconds!r}.")

    @hookimpl
    def should_keep(self, checkpoint: Checkpoint, history: History) -> bool:
        if self.n is not None:
            return checkpoint.step % self.n == 0
        previous = history.before(checkpoint.step)
        if not (previous and checkpoint.time):  # Another program's file has no time to go by.
            return True
        assert self.seconds is not None
        start = history[0].time
        return (previous.time - start) // self.seconds != (checkpoint.time - start) // self.seconds


@dataclass(frozen=True)
class KeepBest:
    """Keep the best ``k`` by a metric, and newer ones whose score may still be on its way."""

    metric: str
    mode: Mode
    k: int = 1

    def __post_init__(self) -> None:
        _check_count("k", self.k)
        Track(self.metric, self.mode)

    @property
    def tracks(self) -> list[Track]:
        return [Track(self.metric, self.mode)]

    @hookimpl
    def should_keep(self, checkpoint: Checkpoint, history: History) -> bool:
        last_scored = history.last_scored(self.metric)
        if last_scored is None or checkpoint.step > last_scored.step:
            return True
        ranked = history.ranked(self.metric, self.mode)
        score = checkpoint.metrics.get(self.metric, math.nan)
        if math.isnan(score) or not ranked:
            return False
        last_kept = ranked[min(self.k, len(ranked)) - 1]
        bar = last_kept.metrics[self.metric]
        if score == bar:
            return checkpoint.step <= last_kept.step
        return score > bar if self.mode == "max" else score < bar


def _check_count(option: str, value: object) -> None:
    if not isinstance(value, int) or isinstance(value, bool) or value < 1:
        raise ValueError(f"{option} must be a whole number of 1 or more, not {value!r}.")
