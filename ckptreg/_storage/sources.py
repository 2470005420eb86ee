"""From a path or a URL to a store, or to an open checkpoint."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Collection, Mapping
from contextlib import closing, suppress
from typing import Any

from ckptreg._errors import ConfigError, CorruptCheckpointError, NotFoundError, advice, listing
from ckptreg._formats import dcp, detect, pretrained, sealed, sharded, shared, trainer_folder
from ckptreg._formats.blob import Blob
from ckptreg._formats.contents import Contents, reading
from ckptreg._formats.zip_frames import SEAL_SIZE
from ckptreg._storage.hub import is_on_hub, open_on_hub
from ckptreg._storage.local import LocalStore
from ckptreg._storage.store import UNFINISHED, Store

Source = str | os.PathLike[str]
StorageOptions = Mapping[str, Any] | None

_TORCHS_PART = re.compile(r"__\d+_\d+\.distcp")


def as_text(source: Source) -> str:
    if not isinstance(source, str | os.PathLike) or not os.fspath(source):
        raise ConfigError(f"Expected a path or a URL, not {source!r:.80}.")
    return os.fspath(source).removeprefix("file://")


def scheme_of(text: str) -> str | None:
    """A URL's scheme, such as "s3" or "simplecache::s3", or None for a path."""
    if "://" not in text:  # Importing fsspec would add a tenth to a restart from a disk.
        return None
    from fsspec.core import split_protocol

    scheme: str | None = split_protocol(text)[0]
    return scheme


def is_url(text: str) -> bool:
    return scheme_of(text) is not None


def is_download(text: str) -> bool:
    """Whether this is an http(s) URL, which can be read but neither listed nor written."""
    return scheme_of(text) in ("http", "https")


def store_at(directory: Source, options: StorageOptions = None) -> Store:
    text = as_text(directory)
    if is_download(text):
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


def open_source(source: Source, options: StorageOptions = None, *, whole: bool = False) -> Contents:
    """Parse the checkpoint at a path or a URL, leaving its tensors in the file.

    A folder from transformers' Trainer gives its weights, or with ``whole`` all its files.
    """
    if is_download(as_text(source)):
        from ckptreg._storage.download import open_url

        return detect.parse(open_url(as_text(source)))
    if is_on_hub(as_text(source)):
        return open_on_hub(as_text(source), options)
    store, name = split(source, options)
    if not store.is_folder(name):
        if name == "data.pkl" and _is_unzipped(store.list()):
            raise _unzipped(store.locate())
        file = pretrained.parse(name, store.open(name), store.open)
        return with_shared_tensors(file, store, name, options)
    names, folder = store.list(name), str(store.locate(name))

    def open_file(file: str) -> Blob:
        return store.open(f"{name}/{file}")

    if _is_plain_dcp(names):
        return dcp.parse(folder, names, open_file)
    is_trainers = whole and trainer_folder.is_one(name, names)
    if sharded.MANIFEST not in names and not (sharded.has_parts(names) or is_trainers):
        if contents := pretrained.open_folder(folder, open_file):
            return contents
        has_shards = any(map(pretrained.SHARD.search, names))
        if has_shards and not any(map(pretrained.is_index, names)):
            raise NotFoundError(
                f"{folder} has shards but not their index, such as model.safetensors.index.json. "
                "Its save or its download did not finish."
            )
        # torch's archives hold one folder, so unzipping may have put that inside another.
        inner = [f"{name}/{part}" for part, item in names.items() if item.folder]
        for folder in [name, *inner[: len(names) == 1]]:
            if _is_unzipped(store.list(folder)):
                raise _unzipped(store.locate(folder))
        raise NotFoundError(
            f"{store.locate(name)} is a directory, not a checkpoint. Name a file in it; it has "
            f"{listing(sorted(n for n in names if not n.startswith('.')))}. To take weights from "
            "a run's directory, add @latest, @best or @STEP to its name."
        )
    return open_in(store, name, folder=True)


def open_model(source: Source, options: StorageOptions = None) -> Contents:
    """As ``open_source``, for a caller that wants weights.

    Unless a sealed folder's manifest has a module, those are in the framework's files. Each of
    them is checked against the manifest as it is opened.
    """
    manifest = open_source(source, options)
    if manifest.format != sealed.FORMAT or sealed.has_modules(manifest):
        return manifest
    store, name = split(source, options)

    def open_file(file: str) -> Blob:
        with reading(manifest.name):
            for _ in manifest.folder[file].chunks() if file in manifest.folder else ():
                pass
        return store.open(f"{name}/{file}")

    with manifest:
        if weights := pretrained.open_folder(manifest.name, open_file):
            return weights
    raise NotFoundError(
        f"{manifest.name} has no weights under a usual name. Name a file in it; it has "
        f"{listing(manifest.folder)}."
    )


def open_in(store: Store, name: str, *, folder: bool) -> Contents:
    if not folder:
        return with_shared_tensors(detect.parse(store.open(name)), store, name)
    where = str(store.locate(name))

    def open_file(file: str) -> Blob:
        return store.open(f"{name}/{file}")

    try:
        manifest = detect.parse(open_file(sharded.MANIFEST))
    except NotFoundError as error:
        names = store.list(name)
        if not names or sharded.MANIFEST in names or UNFINISHED in names:
            raise  # A writer is at work on it, or has removed it.
        if _is_plain_dcp(names):
            raise ConfigError(_not_of_a_run(store, name)) from None
        if trainer_folder.is_one(name, names):
            return trainer_folder.parse(where, store.walk(name), open_file)
        raise no_manifest(store, name) from error
    return sealed.with_files(sharded.assemble(manifest, where, open_file), open_file)


def with_shared_tensors(
    contents: Contents, store: Store, name: str, options: StorageOptions = None
) -> Contents:
    """Let an incremental checkpoint find its shared tensors. Any other is left as it is."""
    if contents.references is None:
        return contents
    seal = _seal(contents.blob)
    # They are beside the file, or beside what it links to, or above `set_aside/<date>/`.
    folder = os.path.dirname(store.real_location(name))
    folder = re.sub(r"[/\\]set_aside[/\\][^/\\]+$", "", folder)

    def find(file: str) -> Blob | None:
        with suppress(NotFoundError):
            return store.open(f"{shared.FOLDER}/{file}")
        if folder != str(store.locate()):
            with suppress(NotFoundError):
                return store_at(folder, options).open(f"{shared.FOLDER}/{file}")
        with closing(store.open(name)) as now:  # If a writer has pruned it, this says so.
            if _seal(now) != seal:
                raise NotFoundError(f"{contents.name} was replaced while it was read.")
        return None

    contents.references.find = find
    return contents


def _seal(blob: Blob) -> bytes:
    """The checksum at a file's end, which tells one save from another."""
    with reading(blob.name):
        return blob.read(blob.size - SEAL_SIZE, SEAL_SIZE)


def no_manifest(store: Store, name: str) -> CorruptCheckpointError:
    if _is_plain_dcp(store.list(name)):
        return CorruptCheckpointError(_not_of_a_run(store, name))
    return CorruptCheckpointError(
        f"{store.locate(name)} is a folder with no {sharded.MANIFEST}: it has lost that, or "
        "ckptreg did not write it."
    )


def _is_plain_dcp(names: Collection[str]) -> bool:
    """torch names its parts like ``__0_0.distcp``. Any others are ours, and need their manifest."""
    return sharded.MANIFEST not in names and any(map(_TORCHS_PART.fullmatch, names))


def _not_of_a_run(store: Store, name: str) -> str:
    return (
        f"{store.locate(name)} was written by torch.distributed.checkpoint, so it is no checkpoint "
        f"of a run.{advice(' To take its weights, name it as init_from.')}"
    )


def _is_unzipped(names: Collection[str]) -> bool:
    return "data.pkl" in names and "version" in names


def _unzipped(folder: object) -> ConfigError:
    return ConfigError(
        f"{folder} is a checkpoint that has been unzipped. torch's files are zip archives, and are "
        "read as they are, even if named .tar or .zip. Name the original file, or zip the folder "
        f"again: python -m zipfile -c weights.pth {shlex.quote(str(folder))}"
    )
