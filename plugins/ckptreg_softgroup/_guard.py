"""Stop an evaluation on weights that a load left random.

SoftGroup's training and test scripts load weights with the very same call. That a partial load was
meant for a test shows only afterwards, when the model is run in evaluation mode untrained.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from ckptreg import LoadReport, MismatchError
from ckptreg._errors import listing
from ckptreg._state.wrappers import Unwrapped

_SAMPLE = 64


def guard(model: nn.Module, report: LoadReport) -> None:
    """If a load left parameters unfilled, make the model's next call check that it is to train."""
    unfilled = {
        entry.key
        for entry in report.entries
        if entry.kind == "parameter" and entry.action in ("missing", "kept")
    }
    if samples := _samples(model, unfilled):
        _Guard(model, samples, str(report.source))


class _Guard:
    def __init__(self, model: nn.Module, samples: dict[str, list[Any]], source: str) -> None:
        self._samples, self._source = samples, source
        self._handle = model.register_forward_pre_hook(self)

    def __call__(self, model: nn.Module, _: Any) -> None:
        # Parameters that have changed since were filled in some other way, such as a second load.
        if not model.training and _samples(model, set(self._samples)) == self._samples:
            raise MismatchError(
                f"The evaluation would run on random values of {listing(self._samples)}, which "
                f"{self._source} did not fill. Check that the config builds the model that this "
                "file was trained with."
            )
        self._handle.remove()


def _samples(model: nn.Module, keys: set[str]) -> dict[str, list[Any]]:
    return {
        key: value.flatten()[:_SAMPLE].tolist()
        for key, value in (Unwrapped(model).state_dict() if keys else {}).items()
        if key in keys and type(value) is torch.Tensor
    }
