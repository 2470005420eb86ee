"""Position tables at another size."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor


def resize_grid(table: Tensor, axis: int, positions: int) -> Tensor | None:
    """Resize a square grid that is flattened along ``axis``. None if either size is no square."""
    from torch.nn.functional import interpolate

    old, new = math.isqrt(table.shape[axis]), math.isqrt(positions)
    if (old * old, new * new) != (table.shape[axis], positions):
        return None
    channels = table.movedim(axis, -1)
    images = channels.reshape(1, -1, old, old)
    images = images.float() if images.element_size() < 4 else images  # No half bicubic on a CPU.
    resized: Tensor = interpolate(images, size=(new, new), mode="bicubic", align_corners=False)
    return resized.reshape(*channels.shape[:-1], positions).movedim(-1, axis)
