"""The file that a tool writes: never one of its inputs, and whole or not at all."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch

from ckptreg._errors import ConfigError, listing
from ckptreg._formats import safetensors
from ckptreg._formats.blob import Blob
from ckptreg._formats.encoding import Encoded
from ckptreg._formats.limits import MalformedError
from ckptreg._state.plain import Flattener
from ckptreg._storage.sources import Source, StorageOptions, as_text, split


class Output:
    """Checks the destination at once, so that no work is done for one that will be refused."""

    def __init__(
        self, path: Source, inputs: Iterable[Source], *, overwrite: bool, options: StorageOptions
    ) -> None:
        if as_text(path).endswith(("/", os.sep)):
            raise ConfigError(
                f"{as_text(path)} names a folder. Name the file to write, such as "
                f"{as_text(path)}model.safetensors."
            )
        self._store, self._name = split(path, options)
        self.path = str(self._store.locate(self._name))
        self.is_safetensors = self._name.lower().endswith(".safetensors")
        for source in inputs:
            if place_of(path).is_relative_to(place_of(source)) or _same_file(path, source):
                raise ConfigError(f"{self.path} would overwrite an input. Choose another name.")
        existing = self._store.list().get(self._name)
        if self._name in ("", ".", "..") or (existing and existing.folder):
            raise ConfigError(f"{self.path} is a directory. Name the file to write.")
        if existing and not overwrite:
            raise ConfigError(f"{self.path} exists. To replace it, pass overwrite=True.")

    def write(self, data: Any, *, dry_run: bool = False) -> None:
        if self.is_safetensors:
            pieces: Iterable[Any] = [content := _safetensors(data)]
            size = len(content)
        else:
            pieces = encoded = Encoded(Flattener().plain(data, ("the checkpoint",)))
            size = encoded.size_hint
        if not dry_run:
            self._store.write(self._name, pieces, size)


def place_of(source: Source) -> Path:
    """One spelling for each file, whatever links or scheme lead to it."""
    return Path(os.path.realpath(os.path.expanduser(as_text(source).rpartition("://")[2])))


def _same_file(first: Source, second: Source) -> bool:
    """For what no spelling shows: a second mount, or a disk that ignores case."""
    one, other = place_of(first), place_of(second)
    return one.exists() and other.exists() and one.samefile(other)


def _safetensors(weights: Mapping[str, Any]) -> bytes:
    try:
        from safetensors import SafetensorError
        from safetensors.torch import save
    except ImportError as error:
        raise ConfigError(
            f"Writing safetensors needs a package that is missing: {error}. Install ckptreg's "
            "safetensors extra."
        ) from error
    if "__metadata__" in weights:
        raise ConfigError("safetensors keeps the key '__metadata__' for itself. Write a .pth.")
    if unfit := [key for key, value in weights.items() if not _is_dense(value)]:
        raise ConfigError(
            f"safetensors holds only dense tensors, which {listing(unfit)} are not. Write a .pth, "
            "or leave them out with the drop plugin."
        )
    # Copies, since the format has no ties, views or strides.
    copies = {k: v.clone(memory_format=torch.contiguous_format) for k, v in weights.items()}
    try:
        content: bytes = save(copies, metadata={"format": "pt"})
        safetensors.parse(Blob.of(content))
    except (KeyError, SafetensorError, MalformedError) as error:  # A KeyError names a dtype.
        raise ConfigError(
            f"These weights cannot be stored as safetensors ({error}). Write a .pth."
        ) from error
    return content


def _is_dense(value: Any) -> bool:
    strided = isinstance(value, torch.Tensor) and value.layout == torch.strided
    return strided and not (value.is_quantized or value.is_meta)
