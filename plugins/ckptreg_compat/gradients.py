"""The size of a model's gradient."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch.linalg import vector_norm

Parameters = torch.Tensor | Iterable[torch.Tensor]


def ampscaler_get_grad_norm(parameters: Parameters, norm_type: float = 2.0) -> torch.Tensor:
    """The p-norm of all the gradients that exist, taken as one vector. 0 if there are none.

    Args:
        parameters: One parameter, or several.
        norm_type: The p, which may be infinite.

    Returns:
        The norm.
    """
    tensors = [parameters] if isinstance(parameters, torch.Tensor) else parameters
    gradients = [p.grad.detach() for p in tensors if p.grad is not None and p.grad.numel()]
    if not gradients:
        return torch.tensor(0.0)
    order, device = float(norm_type), gradients[0].device
    norms = [
        # The norm of half-precision numbers easily overflows their own type.
        vector_norm(g, order, dtype=torch.promote_types(g.dtype, torch.float32)).to(device)
        for g in gradients
    ]
    total: torch.Tensor = vector_norm(torch.stack(norms), order)
    return total


def get_grad_norm(parameters: Parameters, norm_type: float = 2) -> float:
    """The p-norm of all the gradients that exist, as a float.

    Args:
        parameters: One parameter, or several.
        norm_type: The p, which may be infinite.

    Returns:
        The norm.
    """
    return float(ampscaler_get_grad_norm(parameters, norm_type))
