"""Predict which checkpoints a policy would keep, from made-up scores."""

from __future__ import annotations

import math
import random
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from ckptreg import testing
from ckptreg._errors import ConfigError
from ckptreg._policy.history import Track
from ckptreg._policy.registry import Plugins
from ckptreg._policy.specs import PluginSpec


@dataclass(frozen=True)
class Forecast:
    """What ``simulate`` found.

    Attributes:
        steps: Those that were saved.
        scores: The made-up ones, one for each of ``steps``.
        kept_by: The steps that are left at the end, each with its reasons.
        files: The names in the directory at the end, each with the step that it holds.
    """

    steps: tuple[int, ...]
    scores: Mapping[str, tuple[float, ...]]
    kept_by: Mapping[int, tuple[str, ...]]
    files: Mapping[str, int]


def simulate(
    plugins: Iterable[PluginSpec], steps: int, *, every: int = 1, seconds_per_step: float = 60.0
) -> Forecast:
    """Save up to step ``steps``, at each multiple of ``every`` and at the end, with no I/O.

    Each score that the plugins follow improves noisily, and falls off late. For scores of your
    own, use ``ckptreg.testing.simulate``.

    Args:
        plugins: As for a ``Checkpointer``.
        steps: The run's last step.
        every: The number of steps between saves.
        seconds_per_step: For plugins that go by time.

    Returns:
        The made-up scores, and what is left at the end.

    Raises:
        ConfigError: A number is not above 0, or a plugin's options are wrong.
    """
    if steps < 1 or every < 1 or not seconds_per_step > 0:
        raise ConfigError("The steps, the gap between saves and a step's time must be above 0.")
    specs = list(plugins)
    policy = Plugins(specs)
    first = policy.layout().first_step
    saved = (*(step for step in range(0, steps, every) if step >= first), steps)
    noise = random.Random(0)
    scores = {track.metric: _curve(track, len(saved), noise) for track in policy.tracks()}
    result = testing.simulate(specs, saved, scores, seconds_per_step=seconds_per_step)
    kept_by = {verdict.checkpoint.step: verdict.reasons for verdict in result.verdicts}
    return Forecast(saved, scores, kept_by, result.files)


def _curve(track: Track, count: int, noise: random.Random) -> tuple[float, ...]:
    rising = (0.1 + 0.8 * math.sin(2.1 * i / count) + 0.06 * noise.random() for i in range(count))
    return tuple(round(score if track.mode == "max" else 1 - score, 4) for score in rising)
