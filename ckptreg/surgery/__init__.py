"""Remap plugins that change tensors: join, split, reorder, resize and select.

List them by name (``{"type": "split", ...}``) or as instances. A plugin of your own can use one by
calling its ``remap_keys``. Patterns are regexes that are searched for in each key.
"""

# These modules import torch only when they run, so that listing the plugins stays quick.
from ckptreg.surgery._fusing import Concat, Split
from ckptreg.surgery._kernels import AdaptChannels, Inflate
from ckptreg.surgery._positions import ResizePositions
from ckptreg.surgery._rows import Permute, SelectRows

__all__ = [
    "AdaptChannels",
    "Concat",
    "Inflate",
    "Permute",
    "ResizePositions",
    "SelectRows",
    "Split",
]
