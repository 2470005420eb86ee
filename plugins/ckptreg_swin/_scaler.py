"""Swin's mixed-precision training step."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from ckptreg_compat.gradients import Parameters, ampscaler_get_grad_norm


class NativeScalerWithGradNormCount:
    """A ``GradScaler`` that, when called, makes the backward pass and the optimizer's step."""

    state_dict_key = "amp_scaler"

    def __init__(self) -> None:
        if scaler := getattr(torch.amp, "GradScaler", None):  # From torch 2.3.
            self._scaler = scaler("cuda" if torch.cuda.is_available() else "cpu")
        else:
            self._scaler = torch.cuda.amp.GradScaler()

    def __call__(
        self,
        loss: torch.Tensor,
        optimizer: torch.optim.Optimizer,
        clip_grad: float | None = None,
        parameters: Parameters | None = None,
        create_graph: bool = False,
        update_grad: bool = True,
    ) -> torch.Tensor | None:
        """Give the gradient's norm before clipping, or None if it was only accumulated.

        ``parameters`` are the optimizer's unless given.
        """
        self._scaler.scale(loss).backward(create_graph=create_graph)
        if not update_grad:
            return None
        if parameters is None:
            parameters = [p for group in optimizer.param_groups for p in group["params"]]
        self._scaler.unscale_(optimizer)
        if clip_grad is None:
            norm = ampscaler_get_grad_norm(parameters)
        else:
            norm = torch.nn.utils.clip_grad_norm_(parameters, clip_grad)
        self._scaler.step(optimizer)
        self._scaler.update()
        return norm

    def state_dict(self) -> dict[str, Any]:
        return dict(self._scaler.state_dict())

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        if state_dict:  # A disabled scaler's is empty, and an enabled one would refuse that.
            self._scaler.load_state_dict(state_dict)
