"""Compare values, and decide whether a change of dtype keeps them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from ckptreg._errors import MismatchError
from ckptreg._state.objects import is_wrapper_tensor, take_apart
from ckptreg._state.shards import local

_PIECE = 2**20  # How many elements are compared at a time, which bounds the extra memory.


def check_casts(stored: Any, live: Any, name: str, file: str) -> None:
    """Raise if a cast to the dtype of its twin in ``live`` would change a tensor in ``stored``."""
    if isinstance(stored, Mapping) and isinstance(live, Mapping):
        for key in stored.keys() & live.keys():
            check_casts(stored[key], live[key], f"{name}[{key!r}]", file)
    elif isinstance(stored, list | tuple) and isinstance(live, list | tuple):
        for position, pair in enumerate(zip(stored, live, strict=False)):
            check_casts(*pair, f"{name}[{position}]", file)
    elif problem := cast_problem(stored, live):
        raise MismatchError(
            f"{name} in {file} {problem}. Nothing was changed. Build it with the stored dtype."
        )


def cast_problem(stored: Any, live: Any, *, before: Any = None) -> str | None:
    """How a cast to ``live``'s dtype changes ``stored``, beyond rounding between floating types.

    ``before`` is the live tensor from before the load, if there is one. A value may overflow to an
    infinity that this tensor already holds.
    """
    if not (isinstance(stored, torch.Tensor) and isinstance(live, torch.Tensor)):
        return None
    source, dtype = local(stored).detach(), live.dtype
    if source.dtype == dtype or is_wrapper_tensor(source) or source.is_meta:
        return None
    if source.is_quantized or live.is_quantized:
        return f"is {source.dtype}, which cannot be cast to {dtype}"
    if source.layout != torch.strided:
        source = source.to_sparse().coalesce().values()
    if source.is_complex() and not dtype.is_complex:
        return f"is complex, and would lose its imaginary part as {dtype}"
    source = torch.view_as_real(source.resolve_conj()) if source.is_complex() else source
    real = torch.empty(0, dtype=dtype).real.dtype
    if not source.numel() or _is_within_range(source, real):
        return None
    flat = source.reshape(-1)
    has_twin = (
        type(before) is torch.Tensor
        and before.shape == source.shape
        and not (before.is_sparse or before.is_meta)
    )
    for start in range(0, len(flat), _PIECE):
        piece = flat[start : start + _PIECE].cpu()
        cast = piece.to(real)
        exact, after = piece.double(), cast.double()
        if piece.is_floating_point() and cast.is_floating_point():
            limits = torch.finfo(real)
            kept = torch.isclose(after, exact, limits.eps, limits.tiny, equal_nan=True)
            # A mask of -1e9 is -inf in a model that was itself cast to half precision.
            if has_twin:
                held = before.reshape(-1)[start : start + _PIECE].cpu().to(real).double()
                kept |= after.isinf() & (held == after)
        else:  # The round trip catches large integers, and the comparison a lost sign.
            kept = (cast.to(piece.dtype) == piece) & (after == exact)
        if not kept.all():
            first = int((~kept).nonzero()[0])
            old, new = piece[first].item(), cast[first].item()
            return f"has the {source.dtype} value {old}, which would become {new} as {dtype}"
    return None


def _is_within_range(source: torch.Tensor, dtype: torch.dtype) -> bool:
    """A quick test that passes nearly every cast between the usual floating types."""
    usual = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
    if source.dtype not in usual or dtype not in usual:
        return False
    limit = torch.finfo(dtype).max
    if torch.finfo(source.dtype).max <= limit:
        return True
    return bool(-limit <= source.min().item() and source.max().item() <= limit)


def same(a: Any, b: Any) -> bool:
    """Whether two nested values are equal, once ``b``'s tensors have ``a``'s dtypes.

    NaN equals NaN here. An object of an unknown class equals only itself.
    """
    if a is b:
        return True
    if isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor):
        return _same_tensors(local(a), local(b))
    if isinstance(a, Mapping) and isinstance(b, Mapping):
        return a.keys() == b.keys() and all(same(a[key], b[key]) for key in a)
    if isinstance(a, list | tuple) and isinstance(b, list | tuple):
        return len(a) == len(b) and all(map(same, a, b))
    atoms = (str, bytes, int, float, complex, set, frozenset, torch.dtype, torch.device)
    return isinstance(a, atoms) and isinstance(b, atoms) and (a == b or (a != a and b != b))


def without_subclass(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory as an ordinary tensor. Some subclasses do work of their own on a move."""
    return tensor if type(tensor) is torch.Tensor else tensor.as_subclass(torch.Tensor).detach()


def _same_tensors(a: torch.Tensor, b: torch.Tensor) -> bool:
    if torch.nn.parameter.is_lazy(a) or torch.nn.parameter.is_lazy(b):
        return False
    if (a.shape, a.layout, a.is_quantized) != (b.shape, b.layout, b.is_quantized):
        return False
    if is_wrapper_tensor(a) or is_wrapper_tensor(b):
        parts = take_apart(a) if type(a) is type(b) else None
        return parts is not None and same(parts, take_apart(b))
    if a.is_meta or b.is_meta:
        return a.is_meta and b.is_meta
    a, b = without_subclass(a), without_subclass(b)
    if a.is_quantized:
        return torch.equal(a.cpu().dequantize(), b.cpu().dequantize())
    if a.layout != torch.strided:
        a, b = (tensor.to_sparse().coalesce() for tensor in (a, b))
        return same([a.indices(), a.values()], [b.indices(), b.values()])
    a, b = a.cpu(), b.cpu().to(a.dtype)
    if a.element_size() == 1:  # torch cannot compare most 8-bit types.
        return torch.equal(a.view(torch.uint8), b.view(torch.uint8))
    return torch.equal(a, b) or bool(((a == b) | (a.isnan() & b.isnan())).all())
