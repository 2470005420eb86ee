"""Work out which of a file's tensors belongs where in a model, from names and shapes alone.

``layers`` groups each side's tensors into layers and repeated blocks, ``words`` reads their names,
``pairing`` pairs them up, and ``rules`` writes the pairs as a few plugins.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ckptreg._policy.matching.layers import Shapes
from ckptreg._policy.matching.pairing import Pairing
from ckptreg._policy.matching.rules import plugins_for


@dataclass(frozen=True)
class Match:
    """A proposed way from one naming scheme to another.

    Attributes:
        plugins: The rules, as a list for ``plugins=``.
        matched: For each of the target's keys that the rules fill, the source's keys that fill it.
        unresolved: For each of the target's other keys, the source's keys that might belong there:
            none, several that cannot be told apart, or one that is doubtful or has another shape.
        unused: The source's keys that fill nothing.
    """

    plugins: list[dict[str, Any]]
    matched: Mapping[str, tuple[str, ...]]
    unresolved: Mapping[str, tuple[str, ...]]
    unused: tuple[str, ...]


def propose(source: Mapping[str, Any], target: Mapping[str, Any]) -> Match:
    """Match two state dicts. Only the shapes of their values are looked at."""
    theirs, ours = _shapes(source), _shapes(target)
    pairing = Pairing(theirs, ours)
    found = {key: link.sources for link in pairing.links if link.fits for key in link.targets}
    used = {key for keys in found.values() for key in keys}
    return Match(
        plugins_for(pairing.links, theirs, ours),
        {key: found[key] for key in ours if key in found},
        {key: pairing.candidates.get(key, ()) for key in ours if key not in found},
        tuple(key for key in theirs if key not in used),
    )


def _shapes(state: Mapping[str, Any]) -> Shapes:
    return {key: tuple(getattr(value, "shape", ())) for key, value in state.items()}
