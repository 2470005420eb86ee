"""The whole contract between the core and a plugin.

Plugins decide and the core acts: no hook touches a checkpoint file or a live object. An
implementation is marked with ``@ckptreg.hookimpl`` and takes only the arguments it needs.

Save:    on_save -> write -> latest and best names -> after_save -> should_keep -> delete
Resume:  find -> verify -> remap_keys -> on_resume -> check everything -> apply
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, MutableMapping
from typing import TYPE_CHECKING, Any

import pluggy

if TYPE_CHECKING:
    from torch import Tensor

    from ckptreg._policy.history import Checkpoint, History
    from ckptreg._policy.plan import ResumePlan
    from ckptreg._policy.weights import Purpose, Weights

hookimpl = pluggy.HookimplMarker("ckptreg")
"""The decorator that marks a plugin's method as the implementation of the hook of its name."""

_hookspec = pluggy.HookspecMarker("ckptreg")


@_hookspec
def remap_keys(weights: Weights, target: Mapping[str, Tensor], purpose: Purpose) -> None:
    """Edit a file's weights to fit a module. ``target`` is its state, or empty if unknown."""


@_hookspec
def should_keep(checkpoint: Checkpoint, history: History) -> bool | None:
    """Vote: True to keep, False to let go, None to abstain. One True outweighs any False."""


@_hookspec
def on_save(
    payload: MutableMapping[str, Any],
    checkpoint: Checkpoint,
    history: History,
    mark: Callable[[str], None],
) -> None:
    """Edit what is about to be written, or call ``mark(reason)``. Change no tensor in place."""


@_hookspec
def on_resume(payload: Mapping[str, Any], plan: ResumePlan) -> None:
    """Adjust the plan, and nothing else: the load may still fail."""


@_hookspec
def after_save(checkpoint: Checkpoint, history: History) -> None:
    """Called once a checkpoint is safely stored, and again if a late score makes it the best."""


@_hookspec
def after_score(checkpoint: Checkpoint, metrics: Mapping[str, float], history: History) -> None:
    """Called when a checkpoint has been given these scores after its save."""


@_hookspec
def after_delete(checkpoint: Checkpoint, history: History) -> None:
    """Called when a checkpoint has left the run: it was deleted, or set aside in a rollback."""
