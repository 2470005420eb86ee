"""Say why a stored value cannot go into a module's tensor: its shape, layout or type differs."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ckptreg._formats.stored import StoredTensor
from ckptreg._state.objects import is_unused_lazy
from ckptreg._state.revive import is_tensor

Shape = tuple[int | None, ...]


@dataclass(frozen=True)
class Misfit:
    """Why a stored value cannot go into a tensor.

    Attributes:
        reason: The difference, in words.
        shapes: The file's shape and the model's, in words, if they are what differs.
        withheld: Whether the value is not even offered to the module's own loading code, which
            would take it unchecked and so change the layer's size.
    """

    reason: str
    shapes: str | None = None
    withheld: bool = False


def misfit(source: Any, target: Any, lazy_shape: Shape | None = None) -> Misfit | None:
    """Why ``target.copy_(source)`` would fail, or lose more than precision."""
    if not isinstance(target, torch.Tensor):
        return None
    lazy = torch.nn.parameter.is_lazy(target)
    if is_unused_lazy(source):
        return None if lazy else Misfit("not initialized in the file", withheld=True)
    if not is_tensor(source):
        return _differs(f"a {type(source).__name__}", "a tensor", withheld=lazy)
    shape = tuple(source.shape)
    wanted = (lazy_shape or shape) if lazy else tuple(target.shape)
    agree = len(shape) == len(wanted) and all(n in (shape[i], None) for i, n in enumerate(wanted))
    if not agree and (shape, wanted) != ((1,), ()):  # Before torch 0.4, scalars were 1-D.
        ours = str(wanted).replace("None", "any")
        return _differs(shape, ours, withheld=lazy or target.is_quantized, in_shape=True)
    theirs, ours = _form(source), _form(target.data if lazy else target)
    if ours == "meta" and theirs != "meta":  # The load will give it memory.
        ours = "complex" if target.is_complex() else "dense"
    if theirs != ours and (theirs, ours) != ("dense", "complex"):
        return _differs(theirs, ours, withheld=lazy)
    return None


def packed_misfit(source: Any, target: Any) -> Misfit | None:
    """Why a quantized layer's packed weights do not fit. torch itself would not check them."""
    theirs, ours = (", ".join(map(str, _weight_shapes(value))) for value in (source, target))
    if theirs == ours:
        return None
    return _differs(theirs or "empty", ours, withheld=True, in_shape=True)


def _differs(theirs: object, ours: str, *, withheld: bool, in_shape: bool = False) -> Misfit:
    shapes = f"{theirs} does not fit {ours}" if in_shape else None
    return Misfit(f"{theirs} in the file, but {ours} in the model", shapes, withheld)


def _weight_shapes(packed: Any) -> list[Shape]:
    if isinstance(packed, torch.ScriptObject):
        return _weight_shapes(packed.__getstate__())
    if isinstance(packed, list | tuple):
        return [shape for part in packed for shape in _weight_shapes(part)]
    return [tuple(packed.shape)] if is_tensor(packed) and len(packed.shape) > 1 else []


def lazy_shape(layer: nn.Module | None, name: str) -> Shape | None:
    """What a lazy layer already knows of a tensor's shape. None stands for any size."""
    if isinstance(layer, nn.Linear):
        return {"weight": (layer.out_features, None), "bias": (layer.out_features,)}.get(name)
    if isinstance(layer, _CONVOLUTIONS):
        size = layer.out_channels
        channels = (None, size // layer.groups) if layer.transposed else (size, None)
        return {"weight": (*channels, *layer.kernel_size), "bias": (size,)}.get(name)
    return None


_CONVOLUTIONS = (
    *(nn.Conv1d, nn.Conv2d, nn.Conv3d),
    *(nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
)


def _form(tensor: StoredTensor | torch.Tensor) -> str:
    """One of "dense", "complex", "meta" and "quantized", or the name of a sparse layout."""
    if isinstance(tensor, StoredTensor):
        form = "dense" if tensor.kind == "sharded" else tensor.kind
    elif tensor.is_meta or tensor.is_quantized:
        form = "meta" if tensor.is_meta else "quantized"
    else:
        form = "dense" if tensor.layout == torch.strided else str(tensor.layout).split(".")[1]
    return "complex" if form == "dense" and "complex" in str(tensor.dtype) else form
