"""A resume from one file, for an adapter whose load has no run directory and no other ranks."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from ckptreg._policy.policy import Policy
from ckptreg._policy.specs import PluginSpec
from ckptreg._session.opened import Opened
from ckptreg._session.restoring import plan_restoration
from ckptreg._session.resuming import first_plan
from ckptreg._state import divergence
from ckptreg._state.live import LiveState
from ckptreg._storage.sources import Source, open_source


def resume_file(
    source: Source,
    objects: Mapping[str, Any],
    *,
    plugins: Iterable[PluginSpec],
    skip: Iterable[str],
    strict: bool,
) -> None:
    """Restore the objects, all or nothing. Settings that the user has edited since then win.

    A later ``Checkpointer`` around the same model continues the file's run.
    """
    policy = Policy.of(plugins)
    state = LiveState(objects, policy.plugins)
    for module in state.modules.values():
        divergence.remember_start(module)
    with open_source(source) as contents:
        file = Opened(contents, policy.layout, rank=0)
        plan = first_plan(state.objects, policy, file.step(None), skip)
        file.read_all(None)
        restoration = plan_restoration(
            file, state, policy.plugins, plan, world_size=1, strict=strict, settings="edited"
        )
    restoration.apply()
    restoration.note_origin()
