"""The message hub as state: log history as tensors, which any safe loader opens."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from mmengine.logging import HistoryBuffer, MessageHub

from ckptreg import Inert
from ckptreg._errors import warn
from ckptreg._secrets import scrub_data
from ckptreg.integrations.mmengine import _private


class HubState:
    """A load only prepares, and ``commit`` applies it: a hub cannot undo a load."""

    def __init__(self, hub: MessageHub, storage_options: Mapping[str, Any] | None) -> None:
        self._hub, self._options = hub, storage_options
        self._loaded: dict[str, Any] | None = None

    def state_dict(self) -> dict[str, Any]:
        hub, wanted = self._hub, _private.resumed_keys(self._hub)
        scalars = {key: _plain(log) for key, log in hub.log_scalars.items() if wanted.get(key)}
        info = {key: value for key, value in hub.runtime_info.items() if wanted.get(key)}
        info = scrub_data(info, self._options)  # It has the config, and the files' URLs.
        keys = dict.fromkeys([*scalars, *info], True)
        return {"log_scalars": scalars, "runtime_info": info, "resumed_keys": keys}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        scalars = {
            key: HistoryBuffer(log["values"].numpy(), log["counts"].numpy(), log["max_length"])
            for key, log in state["log_scalars"].items()
        }
        info = {key: value for key, value in state["runtime_info"].items() if key != "cfg"}
        keys = dict.fromkeys([*scalars, *info], True)
        self._loaded = {"log_scalars": scalars, "runtime_info": info, "resumed_keys": keys}

    def commit(self) -> None:
        if self._loaded is not None:
            self._hub.load_state_dict(self._loaded)
        self._loaded = None


def _plain(log: HistoryBuffer) -> dict[str, Any]:
    # No copy is needed: a HistoryBuffer replaces its arrays, and never writes in them.
    values, counts = map(torch.from_numpy, log.data)
    return {"values": values, "counts": counts, "max_length": log.max_length}


def from_stock(stored: Mapping[str, Any]) -> dict[str, Any]:
    """A stored hub as ``HubState`` writes it, if the stock hook has pickled its objects."""
    scalars = dict(stored.get("log_scalars", {}))
    for key, log in scalars.items():
        if isinstance(log, Inert):
            values, counts = _private.stock_history(log["state"])
            length = log["state"]["max_length"]
            scalars[key] = {"values": values, "counts": counts, "max_length": length}
    info = dict(stored.get("runtime_info", {}))
    for key in [key for key, value in info.items() if _needs_code(value)]:
        del info[key]
        warn(f"{key!r} in the message hub is not resumed: only its own code can rebuild it.")
    return {**stored, "log_scalars": scalars, "runtime_info": info}


def _needs_code(value: Any) -> bool:
    if isinstance(value, Mapping):
        return isinstance(value, Inert) or any(map(_needs_code, value.values()))
    return isinstance(value, list | tuple) and any(map(_needs_code, value))
