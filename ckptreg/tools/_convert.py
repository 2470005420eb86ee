"""From anyone's file to a plain one, with its weights remapped or cast on the way."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from ckptreg import _torch_private
from ckptreg._errors import ConfigError, MismatchError, suggestion, warn
from ckptreg._formats.tensors import TensorReader, memory_key
from ckptreg._policy.registry import Plugins
from ckptreg._policy.report import LoadReport
from ckptreg._policy.specs import PluginSpec
from ckptreg._session.loading import read_weights
from ckptreg._session.opened import open_weights
from ckptreg._state.fit import Fit
from ckptreg._state.verdict import Verdict
from ckptreg._storage.sources import Source, StorageOptions
from ckptreg.tools._folders import warn_if_shard
from ckptreg.tools._inspect import inert_classes
from ckptreg.tools._output import Output
from ckptreg.tools._swap import Swap

_DTYPES = ("bfloat16", "float16", "float32", "float64")


@dataclass(frozen=True)
class Conversion:
    """What ``convert`` did, or with ``written`` false, what it would do.

    Attributes:
        report: What became of each key. None if the weights did not have to be looked for.
        cast: How many tensors changed dtype.
        left_out: The entries that would have contradicted the new weights, each with the reason.
        inert: The classes whose objects are plain dicts in the output.
    """

    output: str
    written: bool
    report: LoadReport | None
    cast: int
    left_out: Mapping[str, str]
    inert: tuple[str, ...]


def convert(
    source: Source,
    output: Source,
    *,
    plugins: Iterable[PluginSpec] = (),
    target: Source | None = None,
    key: str | None = None,
    weights_only: bool = False,
    dtype: str | None = None,
    dry_run: bool = False,
    overwrite: bool = False,
    storage_options: StorageOptions = None,
) -> Conversion:
    """Write a checkpoint again, as one file that ``torch.load(weights_only=True)`` opens.

    If the weights change, the optimizers, other copies of the weights and ckptreg's header are
    left out, with a warning: the result is for a warm start, not for a resume.

    Args:
        source: Anyone's file, or a sharded checkpoint.
        output: Never an input. A name that ends in ``.safetensors`` implies ``weights_only``.
        plugins: They remap the weights as for a warm start.
        target: A file with the weights of the model to fit. A shape that still differs raises.
        key: The entry that holds the weights, if not the main one.
        weights_only: Write a bare state dict, without wrappers' prefixes.
        dtype: For the floating-point weights, such as ``"bfloat16"``. An overflow raises.
        dry_run: Give the report, even of a bad fit, and write nothing.
        overwrite: Replace ``output`` if it exists.
        storage_options: For fsspec, where any of the files is a URL.

    Returns:
        Where the output is, what became of each key, and what was left out.

    Raises:
        ConfigError: The output is an input, exists, or cannot hold these weights.
        MismatchError: The weights do not fit ``target``, or overflow ``dtype``.
        CorruptCheckpointError: An input is damaged, or is not a checkpoint.
        StorageError: A file is missing, or cannot be read or written.
    """
    policy = Plugins(plugins)
    if policy.by_name and not policy.implements("remap_keys"):
        raise ConfigError("None of the listed plugins remaps weights, so they would do nothing.")
    if dtype is not None and dtype not in _DTYPES:
        raise ConfigError(f"Weights cannot be cast to {dtype!r}. {suggestion(dtype, _DTYPES)}")
    inputs = [source] if target is None else [source, target]
    out = Output(output, inputs, overwrite=overwrite, options=storage_options)
    weights_only |= out.is_safetensors
    wanted = {} if target is None else read_weights(target, storage_options=storage_options)[0]
    report, cast, left_out = None, 0, dict[str, str]()
    with open_weights(source, storage_options) as file:
        warn_if_shard(file.name)
        data = file.data
        if policy.by_name or wanted or key or weights_only or dtype:
            stored, remapped = file.weights(key=key), file.remap(key, policy, wanted)
            weights = remapped.load(remapped.values, {})
            fit = Fit(remapped, wanted or weights, "model", file.name)
            if wanted and not dry_run:
                Verdict(fit, "init", strict=True, min_coverage=None).enforce()
            # Without a target there is no model, of which a share could be filled.
            report = fit.report() if wanted else replace(fit.report(), filled=0, total=0)
            edited = any(entry.plugin for entry in (*remapped.dropped, *remapped.origins.values()))
            if policy.by_name and not edited:
                warn(f"The plugins changed nothing in {file.name}.")
            cast = _cast(weights, getattr(torch, dtype), file.name) if dtype else 0
            weights = _torch_private.with_versions(weights, remapped.versions)
            if weights_only:
                data = weights
            elif edited:
                data = Swap(stored, weights, left_out, same_keys=False).within(data)
            elif cast:  # An averaged model's count stays with its prefix.
                weights = {**stored, **{remapped.written[k]: v for k, v in weights.items()}}
                data = Swap(stored, weights, left_out, same_keys=True).within(data)
        inert = inert_classes(data)
        out.write(TensorReader(file.name).load(data), dry_run=dry_run)
    if left_out and not dry_run:
        warn(f"{out.path} is for a warm start, not a resume: it lacks {', '.join(left_out)}.")
    return Conversion(out.path, not dry_run, report, cast, left_out, inert)


def _cast(weights: dict[str, Any], dtype: torch.dtype, name: str) -> int:
    """Replace the floating-point tensors, keeping tied ones tied. Gives their number."""
    done: dict[object, tuple[torch.Tensor, torch.Tensor]] = {}
    count = 0
    for key, old in weights.items():
        if isinstance(old, torch.Tensor) and old.is_floating_point() and old.dtype != dtype:
            strided = old.layout == torch.strided
            place = memory_key(old) or key
            if place not in done:
                done[place] = old, old.to(dtype)  # The old one keeps its address from reuse.
            weights[key], count = done[place][1], count + 1
            if strided and weights[key].isinf().any() and _overflows(old, weights[key]):
                raise MismatchError(
                    f"{key!r} in {name} has values that are too large for {dtype}. Nothing was "
                    "written; bfloat16 has the range of float32."
                )
    return count


def _overflows(old: torch.Tensor, new: torch.Tensor) -> bool:
    return bool((new.isinf() & old.double().isfinite()).any())
