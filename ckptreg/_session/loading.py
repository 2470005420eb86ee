"""Reading anyone's file, and writing a single one, with no run directory."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch import nn

from ckptreg import _torch_private
from ckptreg._errors import ConfigError, logger
from ckptreg._formats.encoding import Encoded
from ckptreg._formats.tensors import TensorReader
from ckptreg._policy.registry import Plugins
from ckptreg._policy.report import LoadReport
from ckptreg._policy.specs import PluginSpec
from ckptreg._policy.weights import Purpose
from ckptreg._session.opened import open_weights
from ckptreg._session.selecting import selected
from ckptreg._session.uniting import unite
from ckptreg._state.fit import Fit
from ckptreg._state.modules import ModuleLoad
from ckptreg._state.plain import Flattener
from ckptreg._state.requirements import Requirements
from ckptreg._state.transaction import Transaction
from ckptreg._storage.sources import Source, StorageOptions, open_source, split


def read(source: Source, *, storage_options: StorageOptions = None) -> Any:
    """Read and verify anyone's checkpoint, running none of its code.

    Args:
        source: A path or a URL.
        storage_options: For fsspec, where the source is a URL.

    Returns:
        Plain data and CPU tensors. Configs come back as dicts, whole modules as state dicts, and
        other objects as ``Inert``. The stages of a pipeline come back as one model.

    Raises:
        MismatchError: The file's ranks hold different parameters under one key.
        CorruptCheckpointError: The file is damaged, or is not a checkpoint.
        StorageError: The file is missing, or cannot be read.

    Example:
        >>> weights = read("run/best.pth")["model"]
    """
    with open_source(selected(source, storage_options), storage_options) as contents:
        unite(contents)  # This also refuses a newer format.
        return TensorReader(contents.name).load(contents.data)


def write(data: Mapping[str, Any], path: Source, *, storage_options: StorageOptions = None) -> None:
    """Write one ``.pth`` as a save would: plain data, checksummed, durable, whole or not at all.

    Args:
        data: A mapping of tensors and plain values, such as a state dict.
        path: A path or a URL. A file that is there is replaced.
        storage_options: For fsspec, where the path is a URL.

    Raises:
        ConfigError: A value cannot be stored.
        StorageError: The file cannot be written.

    Example:
        >>> write({"model": model.state_dict()}, "final.pth")
    """
    if not isinstance(data, Mapping):
        raise ConfigError(f"write takes a mapping first, such as a state dict, not {data!r:.60}.")
    store, name = split(path, storage_options)
    encoded = Encoded(Flattener().payload(data))
    store.write(name, encoded, encoded.size_hint)


def load_weights(
    model: nn.Module,
    source: Source | Mapping[str, Any],
    *,
    plugins: Iterable[PluginSpec] = (),
    purpose: Purpose = "init",
    key: str | None = None,
    strict: bool = True,
    dry_run: bool = False,
    min_coverage: float | None = None,
    storage_options: StorageOptions = None,
) -> LoadReport:
    """Load the weights in anyone's file into a model, all or nothing.

    Args:
        model: The module to fill. Wrappers are seen through. It may be on the meta device.
        source: A file, a model's folder, a URL, ``"hf://owner/name"``, one of a run's
            checkpoints as in ``"run@best"``, or what ``read`` gave.
        plugins: Those with ``remap_keys`` edit the weights first.
        purpose: ``"init"`` is a warm start, in which keys may be missing or left over. On
            ``"eval"`` and ``"resume"`` they raise. A shape that differs raises on all three.
        key: The entry that holds the weights, such as ``"model_ema"``. It may be dotted.
        strict: False to load what fits, and report the rest. A load of nothing still raises.
        dry_run: Give the report, and leave the model as it is.
        min_coverage: Raise if a smaller share of the model's elements would be filled. It
            replaces the rules by which a warm start is refused for leaving too much unfilled.
        storage_options: For fsspec, where the source is a URL.

    Returns:
        What became of each key.

    Raises:
        MismatchError: The file does not fit the model, which is unchanged.
        CorruptCheckpointError: The file is damaged, or is not a checkpoint.
        StorageError: The file is missing, or cannot be read.

    Example:
        >>> report = load_weights(model, "pretrained.pth", plugins=["drop_mismatched"])
        >>> print(report)
    """
    if not isinstance(model, nn.Module):
        raise ConfigError(f"load_weights takes the model first, not a {type(model).__name__}.")
    requirements = Requirements(purpose, strict, min_coverage)
    return load_module(model, source, plugins, requirements, key, storage_options, dry_run=dry_run)


def load_module(
    model: nn.Module,
    source: Source | Mapping[str, Any],
    plugins: Iterable[PluginSpec],
    requirements: Requirements,
    key: str | None = None,
    storage_options: StorageOptions = None,
    *,
    dry_run: bool = False,
    accept: Callable[[LoadReport], None] | None = None,
    name: str | None = None,
) -> LoadReport:
    """``load_weights`` for an adapter with rules of its own.

    ``accept`` gets the report once the module's own loading code has run. If it raises, the model
    is left as it was. ``name`` is what messages call a source that is a mapping.
    """
    registry = Plugins(plugins)
    with open_weights(source, storage_options, name) as file:
        weights = file.weights(key=key)
        entry = file.name_of(weights)
        load = ModuleLoad(model, weights, file.reviver, registry, requirements, entry=entry)
        load.check(dry_run=dry_run)
    transaction = Transaction({"model": load}, accept)
    transaction.apply(dry_run=dry_run)
    report = transaction.report()
    if not dry_run:
        logger.info("Loaded %s", report)
    return report


def read_weights(
    source: Source | Mapping[str, Any],
    *,
    plugins: Iterable[PluginSpec] = (),
    purpose: Purpose = "init",
    key: str | None = None,
    target: Mapping[str, Any] | None = None,
    storage_options: StorageOptions = None,
) -> tuple[dict[str, Any], LoadReport]:
    """Read the weights in anyone's file through the plugins, without a model.

    Args:
        source: A path, a URL, or what ``read`` gave.
        plugins: Those with ``remap_keys`` edit the weights.
        purpose: What the plugins are told that the load is for.
        key: The entry that holds the weights, such as ``"model_ema"``. It may be dotted.
        target: A model's state dict, for plugins that go by its shapes. The report says how the
            result fits it, but nothing is refused.
        storage_options: For fsspec, where the source is a URL.

    Returns:
        The state dict, and the report of the plugins' edits.

    Raises:
        MismatchError: The file has no weights in it.
        CorruptCheckpointError: The file is damaged, or is not a checkpoint.
        StorageError: The file is missing, or cannot be read.
    """
    requirements, registry = Requirements(purpose), Plugins(plugins)
    with open_weights(source, storage_options) as file:
        weights = file.remap(key, registry, target, requirements.purpose)
        state = _torch_private.with_versions(weights.load(weights.values, {}), weights.versions)
    return state, Fit(weights, target or state).report()
