"""Read an optimizer's moments straight onto its GPU, while the rest waits on the host."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from ckptreg._formats.device import overlaps
from ckptreg._formats.stored import StoredTensor, leaves
from ckptreg._session.opened import Opened


def read_moments_onto_device(file: Opened, name: str, optimizer: Any) -> None:
    """Do so only if the optimizer will keep them as they are, so that the GPU holds no second copy.

    That is known of torch's own optimizers, from 2.1 on, for moments of their parameters' dtype.
    """
    is_torchs = type(optimizer).__module__.startswith("torch.optim.")
    stored = file.entry(name)[1]
    if not (is_torchs and isinstance(stored, Mapping)) or torch.__version__ < "2.1":
        return
    kinds = {(p.device, p.dtype) for group in optimizer.param_groups for p in group["params"]}
    if len(kinds) != 1:
        return
    ((device, dtype),) = kinds
    if overlaps(device):
        found = (leaf for leaf in leaves(stored.get("state")) if isinstance(leaf, StoredTensor))
        file.reviver.reader.read_onto(
            device, [t for t in found if f"torch.{t.dtype}" == str(dtype)]
        )
