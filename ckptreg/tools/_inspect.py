"""What is in a file, from its table of contents. No tensor is read, and torch is not imported."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ckptreg._errors import ConfigError, MismatchError, NotFoundError, StorageError, warn
from ckptreg._formats.contents import Contents
from ckptreg._formats.locate import STEP_KEYS, candidates, find_weights
from ckptreg._formats.stored import Inert, StoredTensor, TorchValue, leaves
from ckptreg._policy.scores import get_entry
from ckptreg._run.header import Header, header_of
from ckptreg._run.index import read_index
from ckptreg._run.origins import MM_BESTS, origin_of
from ckptreg._session.selecting import selected
from ckptreg._session.uniting import PerRank, unite
from ckptreg._storage.hub import is_on_hub
from ckptreg._storage.sources import (
    Source,
    StorageOptions,
    as_text,
    is_download,
    open_source,
    split,
)
from ckptreg.tools._folders import warn_if_shard

_SCORE = re.compile(
    r"(^|[_/])(acc\w*|m?iou|m?ap|loss|score|metric|prec\d*|psnr|f1|auc)($|[_/])", re.I
)


@dataclass(frozen=True)
class TensorInfo:
    """One tensor of the weights. ``size`` is in bytes, here as everywhere."""

    key: str
    dtype: str
    shape: tuple[int, ...]
    size: int


@dataclass(frozen=True)
class Entry:
    """One top-level entry: how many tensors it holds, their size, and a glimpse of the rest."""

    name: str
    tensors: int
    size: int
    summary: str


@dataclass(frozen=True)
class Inspection:
    """What ``inspect`` found.

    Attributes:
        format: ``zip``, ``legacy``, ``tar``, ``pickle``, ``torchscript``, ``safetensors``,
            ``sharded`` or ``index``.
        checksummed: Whether ``verify`` has checksums to go by.
        origin: What probably wrote the file.
        time: When ckptreg saved it, in seconds since the epoch.
        mark: Why the run marked it, as when the model had diverged.
        entries: None are listed for a file that is nothing but a state dict.
        weights: The dotted entry that ``tensors`` describes; empty for the top level.
        classes: The classes and functions that the file names and that ckptreg leaves inert.
    """

    path: str
    format: str
    size: int
    checksummed: bool
    origin: str | None
    step: int | None
    time: float | None
    mark: str | None
    scores: Mapping[str, float]
    entries: tuple[Entry, ...]
    weights: str | None
    tensors: tuple[TensorInfo, ...]
    classes: tuple[str, ...]


def inspect(
    source: Source, *, key: str | None = None, storage_options: StorageOptions = None
) -> Inspection:
    """Describe anyone's checkpoint, without reading its tensors.

    Args:
        source: A path or a URL.
        key: The entry whose weights to list, if not the main ones.
        storage_options: For fsspec, where the source is a URL.

    Returns:
        The file's format, origin, step, scores, entries and weights.

    Raises:
        CorruptCheckpointError: The file is damaged, or is not a checkpoint.
        StorageError: The file is missing, or cannot be read.
        ConfigError: The file has no entry ``key``.
    """
    source = selected(source, storage_options)
    with open_source(source, storage_options) as contents:
        header = header_of(contents)
        if not PerRank(header, contents.name).problem:
            header = unite(contents)  # So that the weights of all pipeline stages are listed.
        data = contents.data
    warn_if_shard(contents.name)
    entry, weights = _weights(contents, key, header)
    tensors = {name: value for name, value in weights.items() if isinstance(value, StoredTensor)}
    style = origin_of(data)
    origin = style.name if style else None
    if header:
        origin = f"ckptreg, for {origin}" if origin else "ckptreg"
    bare = entry == "" and len(tensors) == len(data)
    entries = {} if bare else data if isinstance(data, dict) else {"(the file)": data}
    return Inspection(
        path=contents.name,
        format=contents.format,
        size=_size(contents),
        checksummed=contents.checksummed,
        origin=origin,
        step=header.finished if header else _step(data, contents.name),
        time=header.time if header else None,
        mark=(header.mark or None) if header else None,
        scores=_recorded_scores(header, source, storage_options) if header else _scores(data),
        entries=tuple(_entry(str(name), value) for name, value in entries.items()),
        weights=entry,
        tensors=tuple(TensorInfo(k, t.dtype, t.shape, t.nbytes) for k, t in tensors.items()),
        classes=inert_classes(data),
    )


def inert_classes(data: Any) -> tuple[str, ...]:
    """The classes and functions that a file names, and that were not run."""
    found, pending = set(), [data]
    while pending:
        value = pending.pop()
        if isinstance(value, Inert):
            found.add(value.name)
        if isinstance(value, dict | list | tuple):
            pending.extend(value.values() if isinstance(value, dict) else value)
    return tuple(sorted(found))


def _weights(
    contents: Contents, key: str | None, header: Header | None
) -> tuple[str | None, Mapping[str, Any]]:
    found = {".".join(path): value for path, value in candidates(contents.data)}
    main = header.keys.get("model", "model") if header else None
    try:
        weights = find_weights(
            contents.data, contents.name, key or (main if main in found else None)
        )
    except (ConfigError, MismatchError):
        if key is not None:
            raise
        # The file has no weights, or several sets. A load would ask; here we show the largest.
        weights = max(found.values(), key=lambda v: _entry("", v).size, default={})
    return next((entry for entry, value in found.items() if value is weights), key), weights


def _entry(name: str, value: Any) -> Entry:
    tensors = [leaf for leaf in leaves(value) if isinstance(leaf, StoredTensor)]
    # Tied weights are several tensors, but take their room once.
    places = {(id(t.storage or t), t.offset, t.nbytes) for t in tensors}
    return Entry(name, len(tensors), sum(size for _, _, size in places), _summary(value))


def _summary(value: Any) -> str:
    if isinstance(value, StoredTensor):
        return f"{value.dtype} {list(value.shape)}"
    if isinstance(value, Inert):
        return f"<{value.name}>"
    if isinstance(value, dict):
        text = "{" + ", ".join(map(str, list(value)[:12])) + "}"
    elif isinstance(value, list | tuple | set | frozenset):
        text = f"{type(value).__name__} of {len(value)}"
    else:
        text = str(value.value) if isinstance(value, TorchValue) else repr(value)
    return text if len(text) <= 40 else text[:37] + "..."


def _size(contents: Contents) -> int:
    if contents.format == "index":
        return contents.blob.size + sum(shard.size for shard in contents.others.values())
    tensors = (leaf for leaf in leaves(contents.data) if isinstance(leaf, StoredTensor))
    shards = (shard for tensor in tensors if tensor.kind == "sharded" for shard in tensor.parts)
    return contents.blob.size + sum(shard.size for shard in shards)


def _step(data: Any, path: str) -> int | None:
    if get_entry(data, ("meta", "iter")) is not None:
        # OpenMMLab's files count both ways, and are named for the one that the run goes by.
        by_epoch = get_entry(data, ("meta", "epoch")) and not re.search(r"iter_\d+\.pth$", path)
        data = {"step": data["meta"]["epoch" if by_epoch else "iter"]}
    elif get_entry(data, "pytorch-lightning_version"):  # As `ls` numbers its default names.
        by_epoch = re.search(r"epoch(?!.*step)[^/]*$", path)
        data = {"step": data.get("epoch" if by_epoch else "global_step")}
    return next((step for key in STEP_KEYS if type(step := get_entry(data, key)) is int), None)


def _scores(data: Any) -> dict[str, float]:
    """The numbers in somebody else's file that look like scores."""
    if not isinstance(data, dict):
        return {}
    found = {name: value for name, value in data.items() if _SCORE.search(str(name))}
    found.update(data["metrics"] if isinstance(data.get("metrics"), dict) else {})
    found.update({path[-1]: best for path in MM_BESTS if (best := get_entry(data, path))})
    return {str(name): float(v) for name, v in found.items() if type(v) in (int, float)}


def _recorded_scores(header: Header, source: Source, options: StorageOptions) -> dict[str, float]:
    """A file's own scores, and any that came after it and are in the index beside it."""
    if is_download(as_text(source)) or is_on_hub(as_text(source)):
        return header.metrics
    try:
        index = read_index(split(source, options)[0])
    except StorageError as error:
        if not isinstance(error, NotFoundError):
            warn(f"Scores that came after the save are not shown. {error}")
        return header.metrics
    if index and any(file.id == header.id for file in index.files.values()):
        return {**header.metrics, **index.scores.get(header.step, {})}
    return header.metrics
