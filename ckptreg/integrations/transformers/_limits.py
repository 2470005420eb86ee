"""What plugins cannot do here, since the Trainer writes and loads its own files. It is refused."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from ckptreg._errors import PluginError, listing
from ckptreg._formats.stored import map_leaves
from ckptreg._policy.report import LoadReport
from ckptreg._state.plain import Flattener
from ckptreg.integrations._checkpointer import StateHolder, TrainerCheckpointer


class ReadOnlyState:
    """Shows the Trainer's state to ``on_save``, and then takes it out of the manifest."""

    trainers_own = ("model", "optimizer", "scheduler")

    def __init__(self) -> None:
        # With any state at all, plugins may store more than plain data.
        self.objects = {"trainer": StateHolder()}
        self._shown: dict[str, Any] = {}

    def show(self, **objects: Any) -> dict[str, Any]:
        """The objects' state, to be given to a save as ``extra``."""
        states = {name: value.state_dict() for name, value in objects.items() if value is not None}
        self._shown = Flattener(states).payload(states)
        return self._shown

    def outgoing(self, entries: dict[str, Any]) -> None:
        shown, self._shown = self._shown, {}
        for name, before in shown.items():
            if _identities(entries.pop(name, None)) != _identities(before):
                raise PluginError(
                    f"A plugin's on_save has changed {name!r}, which transformers' Trainer writes "
                    "by itself. Here a plugin can read that, add entries and mark. Nothing was "
                    "saved."
                )

    def incoming(self, entries: dict[str, Any]) -> None:
        """There is nothing to undo."""


def refuse_skips(report: LoadReport) -> None:
    for name in report.skipped.keys() & ReadOnlyState.trainers_own:
        raise PluginError(
            f"A plugin's on_resume skips {name!r} ({report.skipped[name]}), but transformers' "
            "Trainer loads that by itself. Leave the plugin out, or start anew with init_from."
        )


def refuse_remapping(ckpt: TrainerCheckpointer, model: Any, weights: Mapping[str, Any]) -> None:
    if edits := ckpt.edits_on_resume(weights, model):
        raise PluginError(
            f"Plugins edit the weights on a resume ({listing(edits, 3)}), but transformers' "
            "Trainer loads those by itself. Limit them to warm starts, or start anew with "
            "init_from."
        )


def _identities(data: Any) -> Any:
    """Nested data in a form that compares equal only if no value in it has been replaced."""

    def identity(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return repr(value)
        return id(value) if type(value) is torch.Tensor else (value.dtype, value.shape)

    return map_leaves(data, identity)
