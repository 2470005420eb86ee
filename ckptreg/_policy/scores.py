"""Scores on their way in from the caller, and in and out of a payload."""

from __future__ import annotations

import heapq
import operator
from collections.abc import Iterable, Mapping, MutableMapping, Sequence
from typing import Any

from ckptreg._errors import ConfigError, in_drop_in, listing, near, suggestion, warn
from ckptreg._policy.history import History, Scores, Track

Entry = str | tuple[str, ...]

# A score is overdue after this many saves without it, or the second number if a like name has come
# in its place, and after three times the number of steps that it took last time.
_PATIENCE, _PATIENCE_IF_RENAMED = 10, 3


def as_step(step: Any) -> int:
    try:
        number = -1 if isinstance(step, bool) else operator.index(step)
    except TypeError:
        number = -1
    if number < 0:
        raise ConfigError(f"A step is a whole number of 0 or more, not {step!r}.")
    return number


def as_metrics(metrics: Mapping[str, Any] | None) -> dict[str, float]:
    """Scores as floats. Tensors and numpy values are welcome; None is no score."""
    if metrics is None:
        return {}
    if not isinstance(metrics, Mapping):
        raise ConfigError(f"metrics must map names to numbers, as in {{'accuracy': {metrics!r}}}.")
    return {name: _score(name, value) for name, value in metrics.items() if value is not None}


def _score(name: object, value: Any) -> float:
    problem = f"The metric {name!r} must be one named number. Store anything else with extra=."
    if not isinstance(name, str) or isinstance(value, str | bytes):
        raise ConfigError(problem)
    try:
        return float(value.item() if hasattr(value, "item") else value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise ConfigError(problem) from error


def mistyped_metric(
    tracks: Sequence[Track],
    metrics: Mapping[str, float],
    history: History,
    step: int,
    *,
    complete: bool = True,
) -> str | None:
    """What to tell the caller, if these scores suggest that a plugin's metric is mistyped.

    Unless they are ``complete``, an evaluator may yet give the metric, so only a like name counts.
    """
    # A policy that follows two scores may be given them one at a time.
    arrived = any(track.metric in metrics for track in tracks if not track.keep)
    for track in tracks:
        if metrics and track.metric not in metrics and not history.has_held(track.metric):
            slip = near(track.metric, set(metrics) - {other.metric for other in tracks})
            if slip or (complete and track.keep and not arrived):
                return (
                    f"No scores have held the metric {track.metric!r}; those of step {step} hold "
                    f"{listing(metrics)}. {suggestion(track.metric, metrics)}"
                )
    return None


def warn_if_unranked(tracks: Sequence[Track], step: int) -> None:
    if metrics := [track.metric for track in tracks if track.keep]:
        warn(f"The scores of step {step} are empty, so it is not ranked by {listing(metrics)}.")


def warn_if_score_stopped(tracks: Sequence[Track], scores: Scores, history: History) -> None:
    """Warn at the one save at which a metric that used to arrive becomes overdue."""
    for metric in dict.fromkeys(track.metric for track in tracks if track.keep):
        scored = heapq.nlargest(2, (step for step, held in scores.items() if metric in held))
        others = {name for held in scores.values() for name in held} if not scored else ()
        if others and len(history) == _PATIENCE:
            warn(
                f"None of the {len(history)} checkpoints has a score for {metric!r}, so there is "
                "no best. If no evaluator is to give that, the name is wrong. "
                f"{suggestion(metric, others)}"
            )
        if not scored or scored[0] >= history[-1].step:
            continue
        last, previous = [*scored, 0][:2]
        since = sorted(step for step in {*scores, *(c.step for c in history)} if step > last)
        instead = near(metric, scores.get(since[0], {}).keys() - scores[last].keys())
        patience = _PATIENCE_IF_RENAMED if instead else _PATIENCE
        overdue = [step for step in since[patience - 1 :] if step - last > 3 * (last - previous)]
        # A script tells a drop-in an epoch's score only if it is the best, so silence is normal.
        if overdue == [history[-1].step] and not in_drop_in.get():
            hint = f" Is it now called {instead[0]!r}?" if instead else ""
            warn(
                f"The metric {metric!r} has not arrived in the {len(since)} saves since step "
                f"{last}, so none of them can become the best.{hint}"
            )


def write_bests(
    payload: MutableMapping[str, Any], tracks: Iterable[Track], history: History, step: int
) -> None:
    """Put each track's best score as of ``step`` under its entries."""
    for track in tracks:
        if track.entries and (best := track.so_far(history, up_to=step)) is not None:
            for entry in track.entries:
                put_entry(payload, entry, best)


def read_bests(payload: Mapping[str, Any], tracks: Iterable[Track]) -> dict[str, float]:
    """The best scores so far that a file holds, by metric."""
    bests = {}
    for track in tracks:
        for entry in track.entries:
            value = get_entry(payload, entry)
            if isinstance(value, int | float) and track.beats(value, track.baseline):
                bests[track.metric] = float(value)
    return bests


def entry_path(entry: Entry) -> tuple[str, ...]:
    return (entry,) if isinstance(entry, str) else tuple(entry)


def get_entry(payload: Any, entry: Entry) -> Any:
    for key in entry_path(entry):
        payload = payload.get(key) if isinstance(payload, Mapping) else None
    return payload


def put_entry(payload: MutableMapping[str, Any], entry: Entry, value: Any) -> None:
    *parents, last = entry_path(entry)
    for key in parents:
        payload[key] = dict(payload.get(key, {}))  # A copy: the original may be a live object's.
        payload = payload[key]
    payload[last] = value
