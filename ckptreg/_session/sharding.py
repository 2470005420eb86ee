"""The parts of a folder, in which each rank writes the tensors that are its to store.

They are laid out as ``torch.distributed.checkpoint`` lays out its own, so that it can read them.
"""

from __future__ import annotations

import pickle
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from typing import Any

import torch

from ckptreg import _torch_private
from ckptreg._errors import ConfigError, NotFoundError
from ckptreg._formats import sharded
from ckptreg._formats.encoding import Encoded
from ckptreg._formats.stored import find_with_paths
from ckptreg._storage.store import Store

# Where a tensor is in a folder: the part's name, and the offset and size within that.
Place = tuple[str, int, int]


def write_part(store: Store, folder: str, part: str, tensors: Sequence[Any]) -> list[Place]:
    """Write the tensors one after another, each as a little checkpoint with its own checksums."""
    encoded = [Encoded(tensor) for tensor in tensors]
    places: list[Place] = []

    def pieces() -> Iterator[Any]:
        end = 0
        for each in encoded:
            start = end
            for piece in each:
                end += len(piece)
                yield piece
            places.append((part, start, end - start))

    if encoded:
        store.write(f"{folder}/{part}", pieces(), sum(each.size_hint for each in encoded))
    return places


def check_parts(store: Store, folder: str, parts: Iterable[str]) -> None:
    """Refuse a folder in which rank 0 does not find every rank's part."""
    # A network file system may serve a stale listing, so a part that is not listed is opened.
    for part in sorted(set(parts) - store.list(folder).keys()):
        try:
            with closing(store.open(f"{folder}/{part}")):
                continue
        except NotFoundError as error:
            raise ConfigError(
                f"Rank 0 cannot see {part}, which another rank has written in {store.locate()}. "
                "Choose a directory on storage that all the nodes share. Nothing was saved."
            ) from error


def torch_metadata(entries: dict[str, Any]) -> bytes:
    """The ``.metadata`` with which ``torch.distributed.checkpoint.load`` finds the DTensors."""
    from torch.distributed.checkpoint import metadata as dcp

    tensors: dict[str, Any] = {}
    places = {}
    for path, table in find_with_paths(entries, sharded.is_table):
        name, chunks = ".".join(map(str, path)), []
        for start, shape, *place in table[sharded.TABLE]:
            chunks.append(dcp.ChunkStorageMetadata(torch.Size(start), torch.Size(shape)))
            places[dcp.MetadataIndex(name, start)] = _torch_private.shard_location(*place)
        properties = dcp.TensorProperties(dtype=getattr(torch, table["dtype"]))
        tensors[name] = dcp.TensorStorageMetadata(properties, torch.Size(table["shape"]), chunks)
    return pickle.dumps(dcp.Metadata(tensors, storage_data=places))
