"""Carry a plateau scheduler over to new settings. It cannot be replayed, since scores steer it."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from ckptreg._state import schedules
from ckptreg._state.edits.records import Table, is_set_once, same
from ckptreg._state.edits.replay import Replay

# The best score so far means nothing once one of these has changed.
_WHAT_IS_BEST = frozenset(["mode", "rule", "monitor"])


def with_progress(start: Table, stored: Mapping[str, Any], edited: Collection[str]) -> Table:
    """A live scheduler's first state, with what a stored one has counted and learnt."""
    progress = {*schedules.COUNTERS, "last_step"}
    if not _WHAT_IS_BEST.intersection(edited):
        progress.update(schedules.SCORES)
    return {key: stored.get(key, v) if key in progress else v for key, v in start.items()}


def cut_rates(replay: Replay, name: str, uncut: Sequence[Table]) -> list[Table]:
    """For each group, the new rate with the cuts that the stored run has made.

    Args:
        replay: The live unit, and what the file holds for it.
        name: The plateau scheduler.
        uncut: The options that a replay of the other schedulers gave.
    """
    scheduler, stored = replay.unit.schedulers[name], replay.stored.get(name, {})
    key = schedules.main_option(scheduler)
    if stored and not schedules.is_plateau(stored):
        return [{} for _ in uncut]  # The run had another kind of scheduler, which made no cuts.
    before, last = _before_cuts(replay, key, stored), schedules.last_values(stored)
    result: list[Table] = [{} for _ in uncut]
    for index, options in enumerate(uncut):
        current = replay.options[index].get(key, last[index] if index < len(last) else None)
        if current is None or not (rate := float(options[key])):
            continue
        old = before[index]
        if old is None:  # The rate is taken to be unedited if cuts can explain the stored one.
            old = rate if _could_cut(stored, rate, float(current), index) else current
        floor = min(_floor(vars(scheduler), index), rate)
        if same(float(old), rate) and current >= floor:
            result[index][key] = current
        else:
            share = float(current) / float(old) if old else 1
            result[index][key] = options[key] * max(share, floor / rate)
    return result


def _before_cuts(replay: Replay, key: str, stored: Mapping[str, Any]) -> list[Any]:
    """Each group's stored value as it would be without the cuts, or None if that is not known."""
    unit = replay.unit
    bases = [replay.old_base(index, key) for index in range(len(unit.groups))]
    others = (name for name in unit.schedulers if name not in replay.plateaus)
    replayable = [name for name in others if key in unit.options_set_by([name])]
    if not replayable:
        return bases
    if None in bases or not all(map(replay.is_same_kind, replayable)):
        # The stored schedule cannot be replayed. If it was a warm-up, it may be over.
        return [
            base if base and _could_cut(stored, base, now.get(key, 0), index) else None
            for index, (base, now) in enumerate(zip(bases, replay.tables, strict=True))
        ]
    starts = []
    for index, (base, live) in enumerate(zip(bases, replay.start(replayable), strict=True)):
        scale = base / live[f"initial_{key}"] if live.get(f"initial_{key}") else 1
        start = replay.record().table(replay.origins[index]).get(key, live[key] * scale)
        fixed = {k: v for k, v in replay.options[index].items() if is_set_once(k)}
        starts.append({**fixed, key: start})
    return [options[key] for options in replay.run(replayable, stored_start=starts).options]


def _could_cut(stored: Mapping[str, Any], start: float, end: float, group: int) -> bool:
    """Whether a stored scheduler has had the time to cut a rate from ``start`` to ``end``."""
    if not (factor := stored.get("factor")):
        return end <= start
    most = (schedules.count_in(stored) or 0) // (stored.get("patience", 0) + 1)
    rates = (max(start * factor**cuts, _floor(stored, group)) for cuts in range(min(most, 999) + 1))
    return any(math.isclose(rate, end, rel_tol=1e-6) for rate in rates)


def _floor(state: Mapping[str, Any], group: int) -> float:
    """The lowest value to which a plateau scheduler may cut a group's rate."""
    floors = state.get("min_lrs") or state.get("min_values") or ()
    return float(floors[group]) if group < len(floors) else 0.0
