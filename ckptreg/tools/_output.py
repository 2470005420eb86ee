"""The file that a tool writes: never one of its inputs, and whole or not at all."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ckptreg._errors import ConfigError
from ckptreg._formats import safetensors
from ckptreg._formats.encoding import Encoded
from ckptreg._state.plain import Flattener
from ckptreg._storage.sources import Source, StorageOptions, as_text, split
from ckptreg.tools._streaming import Preparer

TO_OVERWRITE = "To replace what is there, pass overwrite=True (--overwrite)."


class OutputFile:
    """One file to write. It is checked at once, so that no work is done if it will be refused."""

    def __init__(
        self, path: Source, inputs: Iterable[Source], *, overwrite: bool, options: StorageOptions
    ) -> None:
        self._store, self._name = split(path, options)
        self.path = str(self._store.locate(self._name))
        self.is_safetensors = self._name.lower().endswith(".safetensors")
        refuse_inputs([self.path], inputs)
        if names_a_folder(path, options):
            raise ConfigError(
                f"{self.path} names a folder. Name the file to write, such as "
                f"{self.path}/model.safetensors."
            )
        if self._name in self._store.list() and not overwrite:
            raise ConfigError(f"{self.path} exists. {TO_OVERWRITE}")

    def write(self, data: Any, *, dry_run: bool = False) -> None:
        """Write plain data, in which tensors are real ones or what ``Preparer.prepare`` gave."""
        pieces: Iterable[Any]
        if self.is_safetensors:
            prepare = Preparer(self.path, contiguous=True).prepare
            weights = {key: prepare(value) for key, value in data.items()}
            safetensors.check(weights)
            pieces, size = safetensors.encode(weights)
        else:
            pieces = encoded = Encoded(Flattener().plain(data, ("the checkpoint",)))
            size = encoded.size_hint
        if dry_run:
            drain(pieces)
        else:
            self._store.write(self._name, pieces, size)


def names_a_folder(path: Source, options: StorageOptions) -> bool:
    if as_text(path).endswith(("/", os.sep)):
        return True
    store, name = split(path, options)
    existing = store.list().get(name)
    return name in ("", ".", "..") or bool(existing and existing.folder)


def drain(pieces: Iterable[Any]) -> None:
    """Make a file's bytes and keep none, so that a dry run meets damage and overflows too."""
    deque(pieces, maxlen=0)


def refuse_inputs(outputs: Iterable[Source], inputs: Iterable[Source]) -> None:
    places = [place_of(source) for source in inputs]
    for output in outputs:
        ours = place_of(output)
        if any(ours.is_relative_to(place) or _same_file(ours, place) for place in places):
            raise ConfigError(f"{output} would overwrite an input. Choose another name.")


def place_of(source: Source) -> Path:
    """One spelling for each file, whatever links or scheme lead to it."""
    return Path(os.path.realpath(os.path.expanduser(as_text(source).rpartition("://")[2])))


def _same_file(one: Path, other: Path) -> bool:
    """This finds what no spelling shows: a second mount, or a disk that ignores case."""
    return one.exists() and other.exists() and one.samefile(other)
