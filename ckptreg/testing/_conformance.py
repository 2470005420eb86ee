"""The conformance check: run every trial, and report all that failed."""

from __future__ import annotations

import tempfile
import warnings
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ckptreg._errors import CheckpointError, CheckpointWarning, PluginError
from ckptreg._policy.specs import PluginSpec

if TYPE_CHECKING:
    from torch import nn

    from ckptreg._storage.sources import Source


def check_plugin(
    plugin: PluginSpec,
    *,
    model: nn.Module | None = None,
    source: Source | Mapping[str, Any] | None = None,
    metrics: Collection[str] = (),
    rebuilt: Collection[str] = (),
) -> None:
    """Put a plugin through short real runs, and raise a ``PluginError`` that lists its faults.

    Its hooks really run, so point an uploader at a scratch place. The runs are in a temporary
    directory, on copies of the plugin and the model. Whatever the plugin holds that cannot be
    copied, such as a lock, a file or a tracker's client, is shared by all the copies.

    Args:
        plugin: A name, a ``{"type": name, **options}`` mapping or an instance.
        model: A small model with the keys that the plugin acts on.
        source: Weights that the plugin should make fit ``model`` on a warm start.
        metrics: Scores that the plugin reads, besides those in its ``tracks``.
        rebuilt: Keys that the model derives by itself, which the plugin may leave out of a resume.

    Raises:
        PluginError: The plugin breaks at least one rule.

    Example:
        >>> check_plugin({"type": "keep_last", "n": 2})
    """
    from ckptreg.testing._bench import Bench
    from ckptreg.testing._trials import TRIALS

    faults = []
    for rule, trial in TRIALS.items():
        with (
            tempfile.TemporaryDirectory(prefix="ckptreg-check-") as folder,
            warnings.catch_warnings(),
        ):
            # These would be about the scratch run, such as that the plugin has marked a save.
            warnings.simplefilter("ignore", CheckpointWarning)
            bench = Bench(plugin, Path(folder), model, source, metrics, rebuilt)
            try:
                trial(bench)
            except CheckpointError as error:
                faults.append((rule, error))
    if faults:
        lines = "".join(f"\n- {rule}\n    {error}" for rule, error in faults)
        raise PluginError(f"Plugin {bench.name!r} breaks these rules:{lines}") from faults[0][1]
