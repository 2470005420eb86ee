"""From a path or a URL to a store, or to an open checkpoint."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from typing import Any

from ckptreg._errors import ConfigError, CorruptCheckpointError, NotFoundError, listing
from ckptreg._formats import detect, sharded
from ckptreg._formats.contents import Contents
from ckptreg._storage.local import LocalStore
from ckptreg._storage.store import Store

Source = str | os.PathLike[str]
StorageOptions = Mapping[str, Any] | None

_URL = re.compile(r"[a-zA-Z][\w+.:-]+://")


def as_text(source: Source) -> str:
    if not isinstance(source, str | os.PathLike) or not os.fspath(source):
        raise ConfigError(f"Expected a path or a URL, not {source!r:.80}.")
    return os.fspath(source).removeprefix("file://")


def is_url(text: str) -> bool:
    return bool(_URL.match(text))


def store_at(directory: Source, options: StorageOptions = None) -> Store:
    text = as_text(directory)
    if text.startswith(("http://", "https://")):
        raise ConfigError(f"{text} can be a source, but not a run directory.")
    if not is_url(text):
        return LocalStore(text)
    from ckptreg._storage.remote import RemoteStore

    return RemoteStore(text, options or {})


def split(source: Source, options: StorageOptions = None) -> tuple[Store, str]:
    """The store that a file is in, and its name there."""
    text = as_text(source)
    if is_url(text):
        folder, _, name = text.rstrip("/").rpartition("/")
    else:
        folder, name = os.path.split(os.path.expanduser(text).rstrip(os.sep))
    return store_at(folder or ".", options), name


def open_source(source: Source, options: StorageOptions = None) -> Contents:
    """Parse the checkpoint at a path or a URL, leaving its tensors in the file."""
    if as_text(source).startswith(("http://", "https://")):
        from ckptreg._storage.download import open_url

        return detect.parse(open_url(as_text(source)))
    store, name = split(source, options)
    if not store.is_folder(name):
        return open_in(store, name, folder=False)
    if sharded.MANIFEST not in (names := store.list(name)) and not sharded.has_parts(names):
        raise NotFoundError(
            f"{store.locate(name)} is a directory, not a checkpoint. Name a file in it; it has "
            f"{listing(sorted(n for n in names if not n.startswith('.')))}."
        )
    return open_in(store, name, folder=True)


def open_in(store: Store, name: str, *, folder: bool) -> Contents:
    if not folder:
        return detect.parse(store.open(name))
    try:
        manifest = detect.parse(store.open(f"{name}/{sharded.MANIFEST}"))
    except NotFoundError as error:
        if sharded.MANIFEST not in (names := store.list(name)) and sharded.has_parts(names):
            raise no_manifest(store, name) from error
        raise
    return sharded.assemble(manifest, str(store.locate(name)), lambda p: store.open(f"{name}/{p}"))


def no_manifest(store: Store, name: str) -> CorruptCheckpointError:
    return CorruptCheckpointError(
        f"{store.locate(name)} is a folder with no {sharded.MANIFEST}: it has lost that, or "
        "ckptreg did not write it."
    )
