"""Each live model's lineage, by which a new ``Checkpointer`` knows that it continues a run."""

from __future__ import annotations

import weakref
from typing import Any

from ckptreg._run.position import Lineage
from ckptreg._state.live import LiveState
from ckptreg._state.wrappers import Unwrapped

_LINEAGES: dict[int, Lineage] = {}  # By `id`, since state objects need not be hashable.


def lineage_of(state: LiveState) -> Lineage:
    """The lineage of the state's main module or, if it has no module, of its first object."""
    modules = sorted(state.modules, key=lambda name: (name != "model", name))
    anchor: Any = next(iter(state.objects.values()))
    if modules:
        anchor = Unwrapped(state.modules[modules[0]]).module
    if not type(anchor).__weakrefoffset__:  # Its end cannot be noticed, and its id may be reused.
        return Lineage()
    if id(anchor) not in _LINEAGES:
        _LINEAGES[id(anchor)] = Lineage()
        weakref.finalize(anchor, _LINEAGES.pop, id(anchor), None)
    return _LINEAGES[id(anchor)]
