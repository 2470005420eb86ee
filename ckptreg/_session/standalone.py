"""A resume from one file, for an adapter whose load has no run directory and no other ranks."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from ckptreg._policy.plan import ResumePlan
from ckptreg._policy.registry import Plugins
from ckptreg._policy.report import LoadReport
from ckptreg._policy.specs import PluginSpec
from ckptreg._session.opened import Opened
from ckptreg._session.ranks import Ranks
from ckptreg._session.restoring import Restoration
from ckptreg._session.resuming import note_origin
from ckptreg._state.live import LiveState
from ckptreg._storage.sources import Source, open_source


def resume_file(
    source: Source,
    objects: Mapping[str, Any],
    *,
    plugins: Iterable[PluginSpec],
    skip: Iterable[str],
    strict: bool,
) -> LoadReport:
    """Restore the objects, all or nothing. Settings that the user has edited since then win.

    A later ``Checkpointer`` around the same model continues the file's run.
    """
    registry = Plugins(plugins)
    state, layout = LiveState(objects, registry), registry.layout()
    with open_source(source) as contents:
        file = Opened(contents, layout, rank=0)
        step = file.step(None)
        file.read_all(None)
        plan = ResumePlan(
            layout.first_step if step is None else step + 1,
            step=step,
            names=tuple(state.objects),
            skipped=dict.fromkeys(skip, "as the caller asked"),
        )
        restoration = Restoration(
            file, state, registry, plan, Ranks(), strict=strict, settings="edited"
        )
    restoration.apply()
    note_origin(state, file, step, report := restoration.report())
    return report
