"""The mean of several checkpoints' weights."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ckptreg import _torch_private
from ckptreg._errors import ConfigError, MismatchError, listing, suggestion, warn
from ckptreg._formats.stored import StoredTensor
from ckptreg._policy.history import Mode
from ckptreg._run.directory import Directory
from ckptreg._run.recognising import series_in
from ckptreg._session.opened import Opened, open_weights
from ckptreg._storage.sources import Source, StorageOptions
from ckptreg.tools._folders import other_checkpoints, warn_if_shard
from ckptreg.tools._output import OutputFile, place_of, refuse_inputs
from ckptreg.tools._runs import open_run
from ckptreg.tools._tensors import StreamingReader, place_in_file


@dataclass(frozen=True)
class Average:
    """What ``average`` did. ``copied`` keys, such as counters, are the last input's."""

    output: str
    inputs: tuple[str, ...]
    averaged: int
    copied: tuple[str, ...]


def average(
    sources: Source | Sequence[Source],
    output: Source,
    *,
    last: int | None = None,
    best: int | None = None,
    metric: str | None = None,
    mode: Mode | None = None,
    key: str | None = None,
    overwrite: bool = False,
    storage_options: StorageOptions = None,
) -> Average:
    """Write the mean of the floating-point weights, as a bare state dict in their own dtypes.

    The sums are kept in double precision, and one input tensor is in memory at a time.

    Args:
        sources: Files with the same keys and shapes; or, with ``last`` or ``best``, one run.
        output: Never an input. It is safetensors if its name says so.
        last: Take this many of the run's newest checkpoints.
        best: Take this many of its best.
        metric: The score for ``best``, if not the one that the run follows.
        mode: ``"max"`` or ``"min"``, for a score that the run does not follow.
        key: The entry that holds the weights, such as ``"model_ema"``.
        overwrite: Replace ``output`` if it exists.
        storage_options: For fsspec, where any of the files is a URL.

    Returns:
        Where the output is, which files went into it, and which keys have no mean.

    Raises:
        ConfigError: The inputs cannot be chosen as asked, or the output is one of them or exists.
        MismatchError: The inputs differ in their keys or shapes.
        CorruptCheckpointError: An input is damaged, or is not a checkpoint.
        StorageError: A file is missing, or cannot be read or written.
    """
    files: Sequence[Source] = [sources] if isinstance(sources, str | os.PathLike) else sources
    if best is None and (metric or mode):
        raise ConfigError("A metric and a mode only serve to choose the best of a run.")
    if last is not None or best is not None:
        if len(files) != 1 or None not in (last, best):
            raise ConfigError("Give one run directory, and either its last or its best.")
        files = _files_of_run(open_run(files[0], (), storage_options), last, best, metric, mode)
    elif len(files) < 2:
        raise ConfigError(
            "Give two files or more, or one run with last= or best= (--last, --best)."
        )
    out = OutputFile(output, files, overwrite=overwrite, options=storage_options)
    total = _Sum()
    for source in files:
        with open_weights(source, storage_options) as file:
            warn_if_shard(file.name)
            refuse_inputs([out.path], file.contents.files)
            if file.header and file.header.mark:
                warn(f"{file.name} goes into the average, though it is marked: {file.header.mark}")
            total.add(file, key, file.header.id if file.header else place_of(file.name))
    copied, averaged = tuple(total.rest), len(total.sums)
    out.write(total.mean())
    return Average(out.path, tuple(total.inputs.values()), averaged, copied)


def _files_of_run(
    run: Directory, last: int | None, best: int | None, metric: str | None, mode: Mode | None
) -> list[Source]:
    where, count = run.store.locate(), last or best or 0
    if count < 1:
        raise ConfigError("The number of checkpoints to average must be 1 or more.")
    _check_unnumbered_files(run)
    ranked, what = list(reversed(run.history)), "checkpoints"
    if best is not None:
        scored = {name for checkpoint in run.history for name in checkpoint.metrics}
        modes = {track.metric: track.mode for track in run.policy.tracks if track.metric in scored}
        metric = metric or next(iter(modes), "")
        if metric not in scored:
            hint = suggestion(metric, scored) if scored else "It has no scores; take its last."
            raise ConfigError(f"Name a score of {where} with metric= (--metric). {hint}")
        if (mode := mode or modes.get(metric)) is None:
            raise ConfigError(f"Say with mode= (--mode) whether the best {metric!r} is max or min.")
        ranked, what = list(run.history.ranked(metric, mode)), f"checkpoints scored by {metric!r}"
        unscored = [c.step for c in run.history if metric not in c.metrics]
        if unscored and len(ranked) >= count:
            warn(
                f"{where} has no {metric!r} for steps {listing(unscored)}, so they are not ranked."
            )
    if len(ranked) < count:
        raise ConfigError(f"{where} has only {len(ranked)} {what}, not {count}.")
    return [checkpoint.path for checkpoint in sorted(ranked[:count], key=lambda c: c.step)]


def _check_unnumbered_files(run: Directory) -> None:
    """Refuse a folder whose names leave the run in doubt, and say what is not considered."""
    where, files = run.store.locate(), run.catalog.files
    if damaged := [name for name, file in files.items() if file.damage]:
        warn(f"These in {where} cannot be read, and are passed over: {listing(damaged)}.")
    if run.catalog.policy:  # The run's own record says which files are its checkpoints.
        return
    others = other_checkpoints(run)
    if series_in(others) or (others and not run.history):
        raise ConfigError(
            f"The checkpoints in {where} are not one series of numbered files: it has "
            f"{listing(others)}{f', besides {listing(files, 2)}' if files else ''}. Name the files "
            "to average, one by one."
        )
    if others:
        warn(f"These in {where} are not numbered, and are not considered: {listing(others)}.")


class _Sum:
    """The running sums of the inputs so far. ``rest`` has the last values that have no mean."""

    def __init__(self) -> None:
        self.inputs: dict[object, str] = {}
        self.sums: dict[str, torch.Tensor] = {}
        self.rest: dict[str, Any] = {}
        self._kinds: dict[str, tuple[Any, bool]] = {}
        self._dtypes: dict[str, torch.dtype] = {}
        self._ties: dict[str, tuple[str, ...]] = defaultdict(tuple)
        self._versions: Mapping[str, Any] = {}

    def add(self, file: Opened, key: str | None, identity: object) -> None:
        if identity in self.inputs:  # As `run/*.pth` gives, with the latest and best names.
            raise ConfigError(
                f"{self.inputs[identity]} and {file.name} are the same checkpoint, which would "
                "count twice. Leave one out."
            )
        weights = file.remap(key)
        kinds = {k: (getattr(v, "shape", None), _has_mean(v)) for k, v in weights.values.items()}
        if self.inputs and kinds != self._kinds:
            odd = [k for k in {**self._kinds, **kinds} if kinds.get(k) != self._kinds.get(k)]
            raise MismatchError(
                f"{file.name} and {next(iter(self.inputs.values()))} differ in {listing(odd, 3)}, "
                "so they cannot be averaged. `ckptreg diff` shows how."
            )
        self.inputs[identity], self._kinds, self._versions = file.name, kinds, weights.versions
        stream, places, broken = StreamingReader(file.name), dict[object, str](), []
        for name, stored in weights.values.items():
            value = stream.load(stored)
            if not _has_mean(stored):
                self.rest[name] = value.clone() if isinstance(value, torch.Tensor) else value
                continue
            wide = value.to(torch.complex128 if value.is_complex() else torch.float64, copy=True)
            broken += [name] if wide.isnan().any() else []
            self.sums[name] = self.sums[name].add_(wide) if name in self.sums else wide
            self._dtypes[name] = value.dtype
            self._ties[name] += (places.setdefault(place_in_file(stored), name),)
        if broken:
            warn(f"{file.name} has NaN in {listing(broken, 3)}, and so has the average.")

    def mean(self) -> Mapping[str, Any]:
        """The weights. Those that are tied in every input stay tied."""
        means: dict[tuple[str, ...], torch.Tensor] = {}
        weights = dict(self.rest)
        for key in list(self.sums):
            mean = self.sums.pop(key).div_(len(self.inputs)).to(self._dtypes[key])
            weights[key] = means.setdefault(self._ties[key], mean)
        return _torch_private.with_versions({k: weights[k] for k in self._kinds}, self._versions)


def _has_mean(value: Any) -> bool:
    """Whether this is a dense tensor of floating-point or complex numbers."""
    dense = isinstance(value, StoredTensor) and value.kind in ("dense", "sharded")
    return dense and ("float" in value.dtype or "complex" in value.dtype)
