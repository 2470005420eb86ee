"""From any source to a plain file or a model's folder, with its weights remapped or cast."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import torch

from ckptreg import _torch_private
from ckptreg._errors import ConfigError, suggestion, warn
from ckptreg._formats.stored import StoredTensor, dtype_of, map_leaves
from ckptreg._policy.registry import Plugins
from ckptreg._policy.report import LoadReport
from ckptreg._policy.reversing import reversed_plugins
from ckptreg._policy.specs import PluginSpec
from ckptreg._session.opened import open_weights
from ckptreg._state.fit import Fit
from ckptreg._state.remapping import Remapped
from ckptreg._state.requirements import Requirements
from ckptreg._state.revive import is_tensor
from ckptreg._storage.sources import Source, StorageOptions, as_text
from ckptreg.tools._changed import keep_only_changed
from ckptreg.tools._export import OutputFolder
from ckptreg.tools._folders import has_checkpoint_name, warn_if_shard
from ckptreg.tools._inspect import inert_classes
from ckptreg.tools._output import OutputFile, names_a_folder
from ckptreg.tools._streaming import Preparer, is_dense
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
    reverse: bool = False,
    target: Source | None = None,
    key: str | None = None,
    weights_only: bool = False,
    changed_only: bool = False,
    dtype: str | None = None,
    shard_size: int | str | None = None,
    config: Source | None = None,
    dry_run: bool = False,
    overwrite: bool = False,
    storage_options: StorageOptions = None,
) -> Conversion:
    """Write a checkpoint again, as a plain file or as a folder that ``from_pretrained`` opens.

    If the weights change, the optimizers, other copies of the weights and ckptreg's header are
    left out, with a warning: the result is for a warm start, not for a resume. One tensor is
    in memory at a time, besides those of ``target``.

    Args:
        source: Whatever ``load_weights`` takes by name.
        output: Never an input. A ``.safetensors`` file, or a folder, implies ``weights_only``. It
            is a folder if it ends in a slash or is one, or with ``shard_size`` or ``config``.
        plugins: They remap the weights as for a warm start.
        reverse: Undo what the plugins do, last one first, to get the original names back.
        target: A file with the weights of the model to fit. A shape that still differs raises.
        key: The entry that holds the weights, if not the main one.
        weights_only: Write a bare state dict, without wrappers' prefixes.
        changed_only: Write only the weights that differ from those at the start of the run, as a
            bare state dict. The run must have had ``incremental=True``.
        dtype: For the floating-point weights, such as ``"bfloat16"``. An overflow raises.
        shard_size: The most that one of a folder's files may hold. The default is ``"5GB"``.
        config: The folder's ``config.json``. The default is the source's, unless plugins edit it.
        dry_run: Give the report, even of a bad fit, and write nothing.
        overwrite: Replace ``output`` if it exists.
        storage_options: For fsspec, where any of the files is a URL.

    Returns:
        Where the output is, what became of each key, and what was left out.

    Raises:
        ConfigError: The output is an input, exists, or cannot hold these weights; or a plugin
            loses information, and so cannot be reversed.
        MismatchError: The weights do not fit ``target``, or overflow ``dtype``.
        CorruptCheckpointError: An input is damaged, or is not a checkpoint.
        StorageError: A file is missing, or cannot be read or written.
    """
    policy = Plugins(reversed_plugins(plugins) if reverse else plugins)
    if reverse and not policy.by_name:
        raise ConfigError("There is nothing to reverse. List the plugins that remap the weights.")
    if policy.by_name and not policy.implements("remap_keys"):
        raise ConfigError("None of the listed plugins remaps weights, so they would do nothing.")
    if dtype is not None and dtype not in _DTYPES:
        raise ConfigError(f"Weights cannot be cast to {dtype!r}. {suggestion(dtype, _DTYPES)}")
    is_folder = names_a_folder(output, storage_options)
    if not is_folder and (shard_size is not None or config is not None):
        if has_checkpoint_name(as_text(output)):
            raise ConfigError(f"A shard size and a config are for a folder, which {output} is not.")
        is_folder = True
    with open_weights(source, storage_options) as file:
        warn_if_shard(file.name)
        if changed_only:
            keep_only_changed(file, key)
            key, weights_only = None, True
        contents, wanted = file.contents, dict[str, Any]()
        inputs = contents.files
        if target is not None:
            with open_weights(target, storage_options) as theirs:
                inputs, fitted = inputs + theirs.contents.files, theirs.remap()
                wanted = fitted.load(fitted.values, {})
        out: OutputFolder | OutputFile
        if is_folder:
            out = OutputFolder(
                output,
                inputs,
                shard_size=shard_size,
                config=config,
                is_adapter=contents.adapter_config is not None,
                overwrite=overwrite,
                options=storage_options,
            )
        else:
            out = OutputFile(output, inputs, overwrite=overwrite, options=storage_options)
        is_safetensors = isinstance(out, OutputFolder) or out.is_safetensors
        weights_only |= is_safetensors
        with closing(Preparer(file.name, contiguous=is_safetensors)) as preparer:
            file.reviver.reader = preparer.reader
            data, report, edited, cast, left_out = file.data, None, False, 0, dict[str, str]()
            if policy.by_name or wanted or key or weights_only or dtype:
                remapped = file.remap(key, policy, wanted, spill=preparer.spill)
                report = _report(remapped, wanted, enforce=not dry_run)
                edited = any(e.plugin for e in (*remapped.dropped, *remapped.origins.values()))
                if policy.by_name and not edited:
                    warn(f"The plugins changed nothing in {file.name}.")
                weights, cast = _prepared(remapped, preparer, dtype)
                stored = file.weights(key=key)
                if weights_only:
                    data = weights
                elif edited:
                    data = Swap(stored, weights, left_out, same_keys=False).applied_to(data)
                elif cast:  # An averaged model's count stays with its prefix.
                    weights = {**stored, **{remapped.written[k]: v for k, v in weights.items()}}
                    data = Swap(stored, weights, left_out, same_keys=True).applied_to(data)
            if isinstance(out, OutputFolder):
                own_config = contents.adapter_config or contents.config
                out.choose_config(None if edited else own_config, dtype)
            out.write(map_leaves(data, preparer.prepare), dry_run=dry_run)
    if left_out and not dry_run:
        warn(f"{out.path} is for a warm start, not a resume: it lacks {', '.join(left_out)}.")
    return Conversion(out.path, not dry_run, report, cast, left_out, inert_classes(data))


def _report(weights: Remapped, target: dict[str, Any], *, enforce: bool) -> LoadReport:
    if not target:  # Then there is no model, of which a share could be filled.
        outline = {key: _without_values(value) for key, value in weights.values.items()}
        return replace(Fit(weights, outline).report(), filled=0, total=0)
    fit = Fit(weights, target)
    if enforce:
        Requirements().enforce(fit)
    return fit.report()


def _without_values(value: Any) -> Any:
    if isinstance(value, StoredTensor) and is_dense(value):
        return torch.empty(value.shape, dtype=getattr(torch, value.dtype, None), device="meta")
    return value


def _prepared(
    weights: Remapped, preparer: Preparer, dtype: str | None
) -> tuple[dict[str, Any], int]:
    """The state dict to write, with its floating-point tensors in ``dtype``, and their count."""
    state, count = {}, 0
    for key, value in weights.values.items():
        casts = (
            is_tensor(value) and "float" in dtype_of(value) and dtype not in (None, dtype_of(value))
        )
        state[key], count = preparer.prepare(value, dtype if casts else None, key), count + casts
    return _torch_private.with_versions(state, weights.versions), count
