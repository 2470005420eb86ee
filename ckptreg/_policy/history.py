"""A run's checkpoints and scores, as plugins see them."""

from __future__ import annotations

import bisect
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from operator import attrgetter
from pathlib import Path
from typing import Any, Literal, NoReturn, overload

from ckptreg._errors import ConfigError

Mode = Literal["max", "min"]
Scores = Mapping[int, Mapping[str, float]]

_STEP = attrgetter("step")


class _FrozenMetrics(dict[str, float]):
    """A dict, so that it prints and serializes as one, but shared safely between plugins."""

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("a checkpoint's metrics are read-only; use record_metrics")

    __setitem__ = __delitem__ = __ior__ = _refuse
    clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


@dataclass(frozen=True)
class Checkpoint:
    """One finished step. ``time`` is in seconds since the epoch, and 0 if the file has none.

    ``path`` is a URL string where the run directory is one. ``mark`` says why the checkpoint is
    unfit to resume, if it is; a marked checkpoint is never in a ``History``. Nor is a
    ``temporary`` one, which was saved within its step.
    """

    step: int
    metrics: Mapping[str, float] = field(default_factory=dict, hash=False)
    time: float = 0.0
    path: Path | str = ""
    mark: str | None = None
    temporary: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "metrics", _FrozenMetrics(self.metrics))


class History(Sequence[Checkpoint]):
    """The checkpoints that exist, oldest first, and the scores of those that no longer do.

    NaN never ranks, and the earlier checkpoint wins a tie.

    Args:
        checkpoints: Those that exist, in any order.
        scores: The scores of each step, including the steps that have no checkpoint.
        inherited: By step, what files from elsewhere said was the best score so far.
    """

    def __init__(
        self,
        checkpoints: Iterable[Checkpoint] = (),
        scores: Scores | None = None,
        inherited: Scores | None = None,
    ) -> None:
        self._checkpoints = tuple(sorted(checkpoints, key=_STEP))
        self._given = dict(scores or {})
        self._inherited = dict(inherited or {})
        self._rankings: dict[tuple[str, Mode], tuple[Checkpoint, ...]] = {}
        self._last_scored: dict[str, Checkpoint | None] = {}

    @cached_property
    def _scores(self) -> Scores:
        return {**self._given, **{c.step: c.metrics for c in self._checkpoints}}

    @overload
    def __getitem__(self, index: int) -> Checkpoint: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Checkpoint]: ...
    def __getitem__(self, index: int | slice) -> Checkpoint | Sequence[Checkpoint]:
        return self._checkpoints[index]

    def __iter__(self) -> Iterator[Checkpoint]:
        return iter(self._checkpoints)

    def __len__(self) -> int:
        return len(self._checkpoints)

    def __repr__(self) -> str:
        return f"History(steps={[c.step for c in self]})"

    def at(self, step: int) -> Checkpoint | None:
        """Find a step's checkpoint.

        Args:
            step: Any step.

        Returns:
            Its checkpoint, or None if it has none.
        """
        found = self.before(step + 1)
        return found if found and found.step == step else None

    def before(self, step: int) -> Checkpoint | None:
        """Find the checkpoint that comes before a step.

        Args:
            step: Any step. It need not have a checkpoint.

        Returns:
            The newest checkpoint below it, or None.
        """
        position = bisect.bisect_left(self._checkpoints, step, key=_STEP)
        return self._checkpoints[position - 1] if position else None

    def ranked(self, metric: str, mode: Mode = "max") -> Sequence[Checkpoint]:
        """Rank the checkpoints.

        Args:
            metric: The name of the score to go by.
            mode: ``"max"`` if a higher score is better, else ``"min"``.

        Returns:
            The checkpoints that have a score other than NaN, best first.

        Raises:
            ConfigError: The mode is neither.
        """
        if (metric, mode) not in self._rankings:
            sign = _sign(mode)
            scored = [c for c in self if not math.isnan(c.metrics.get(metric, math.nan))]
            scored.sort(key=lambda c: -sign * c.metrics[metric])
            self._rankings[metric, mode] = tuple(scored)
        return self._rankings[metric, mode]

    def best(self, metric: str, mode: Mode = "max") -> Checkpoint | None:
        """Find the best checkpoint that still exists.

        Args:
            metric: The name of the score to go by.
            mode: ``"max"`` or ``"min"``.

        Returns:
            The first of ``ranked``, or None if no checkpoint has a score.
        """
        return next(iter(self.ranked(metric, mode)), None)

    def best_score(
        self, metric: str, mode: Mode = "max", *, up_to: int | None = None
    ) -> float | None:
        """Find the best score so far. Deleted and unsaved steps count.

        Args:
            metric: The name of the score.
            mode: ``"max"`` or ``"min"``.
            up_to: The last step that counts, if not all do.

        Returns:
            The score, or None if there has been none.
        """
        return _best([self._scores, self._inherited], metric, mode, up_to)

    def last_scored(self, metric: str) -> Checkpoint | None:
        """Find how far evaluation has come.

        Args:
            metric: The name of the score.

        Returns:
            The newest checkpoint that has a score, even NaN, or None.
        """
        if metric not in self._last_scored:
            newest_first = reversed(self._checkpoints)
            self._last_scored[metric] = next((c for c in newest_first if metric in c.metrics), None)
        return self._last_scored[metric]

    def has_held(self, metric: str) -> bool:
        """Say whether a metric has ever been given.

        Args:
            metric: Its name.

        Returns:
            True if any step has a score for it, even a deleted or unsaved step.
        """
        return any(metric in metrics for metrics in self._scores.values())


@dataclass(frozen=True)
class Track:
    """A score whose best the core follows. A plugin lists these in its ``tracks`` attribute.

    With ``keep``, the best checkpoint survives retention and gets the layout's best name. A score
    must beat ``baseline`` to count. Each of ``entries`` is a payload key, or a path of nested keys,
    under which every file holds the best score so far; in others' files it is read from there.
    """

    metric: str
    mode: Mode = "max"
    baseline: float | None = None
    entries: tuple[str | tuple[str, ...], ...] = ()
    keep: bool = True

    def __post_init__(self) -> None:
        _sign(self.mode)
        if not isinstance(self.metric, str) or not self.metric:
            raise ConfigError(f"metric must be the name of a score, not {self.metric!r}.")

    def beats(self, score: float, other: float | None) -> bool:
        """Compare two scores.

        Args:
            score: The new score.
            other: The score to beat. Any number beats None.

        Returns:
            Whether ``score`` is strictly better.
        """
        sign = _sign(self.mode)
        return not math.isnan(score) if other is None else sign * score > sign * other

    def so_far(self, history: History, up_to: int | None = None) -> float | None:
        """Find the best score so far.

        Args:
            history: The run's history.
            up_to: The last step that counts, if not all do.

        Returns:
            The score, or the baseline while nothing has beaten it.
        """
        best = history.best_score(self.metric, self.mode, up_to=up_to)
        return best if best is not None and self.beats(best, self.baseline) else self.baseline

    def winner(self, history: History) -> Checkpoint | None:
        """Find the checkpoint that deserves the best name.

        Args:
            history: The run's history.

        Returns:
            The best checkpoint. None if there is none, or if the baseline or an earlier inherited
            score is as good.
        """
        best = history.best(self.metric, self.mode)
        if best is None:
            return None
        inherited = _best([history._inherited], self.metric, self.mode, best.step - 1)
        score = best.metrics[self.metric]
        return best if self.beats(score, self.baseline) and self.beats(score, inherited) else None


def _sign(mode: Mode) -> int:
    if mode not in ("max", "min"):
        raise ConfigError(f"mode must be 'max' or 'min', not {mode!r}.")
    return 1 if mode == "max" else -1


def _best(tables: Iterable[Scores], metric: str, mode: Mode, up_to: int | None) -> float | None:
    sign = _sign(mode)
    values = (
        metrics.get(metric, math.nan)
        for table in tables
        for step, metrics in table.items()
        if up_to is None or step <= up_to
    )
    return max((v for v in values if not math.isnan(v)), key=lambda v: sign * v, default=None)
