"""A sharded checkpoint: a ``torch.distributed.checkpoint`` folder, and a manifest.

The manifest is an ordinary checkpoint in which each sharded tensor is a table of where its shards
are. So the pickled ``.metadata`` beside it, which is there for torch, is never loaded.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import zip_longest
from typing import Any

from ckptreg._errors import NotFoundError
from ckptreg._formats import torch_zip
from ckptreg._formats.blob import Blob, Window
from ckptreg._formats.contents import Contents, reading
from ckptreg._formats.limits import Budget, MalformedError, max_inflated
from ckptreg._formats.stored import StoredTensor, map_leaves

MANIFEST = "manifest.pth"
TABLE = "__shards__"

_READ_AHEAD = 2**26  # Bytes, for all the parts together.
_OUR_FILE = re.compile(r"[0-9a-f]{12}_\d+\.distcp|\.metadata|manifest\.pth")


@dataclass(eq=False)
class Shard:
    """A block of a tensor, stored as a little ``.pth`` inside one rank's part."""

    start: tuple[int, ...]
    shape: tuple[int, ...]
    dtype: str
    part: Callable[[], Blob]
    offset: int
    size: int
    budget: Budget | None  # That of all the checkpoint's shards, until this one has paid.
    parts_in_use: set[Blob]  # Those of the checkpoint's parts from which a tensor has been read.

    def open(self, *, to_read: bool = False) -> StoredTensor:
        """With ``to_read``, a store fetches the shard at once, and the next ones meanwhile."""
        part = self.part()
        if to_read:
            self.parts_in_use.add(part)
            blob = part.next_window(self.offset, self.size, _READ_AHEAD // len(self.parts_in_use))
        else:
            blob = Window(part, self.offset, self.size)
        contents = torch_zip.parse(blob, self.budget)
        if self.budget:
            self.budget.spend(size=max(self.size, sum(r.size for r in contents.records)))
        tensor, self.budget = contents.data, None
        if (tensor.kind, tensor.dtype, tensor.shape) != ("dense", self.dtype, self.shape):
            raise MalformedError("one of its shards is not the one that its manifest lists")
        result: StoredTensor = tensor
        return result


def table(dtype: str, shape: tuple[int, ...], shards: list[tuple[Any, ...]]) -> dict[str, Any]:
    """A manifest's entry for a tensor. Each shard is (start, shape, part, offset, size)."""
    return {TABLE: shards, "dtype": dtype, "shape": shape}


def has_parts(names: Iterable[str]) -> bool:
    return any(name.endswith(".distcp") for name in names)


def are_all_ours(names: Iterable[str]) -> bool:
    """Whether a folder holds nothing but what ckptreg writes for a sharded checkpoint."""
    return all(map(_OUR_FILE.fullmatch, names))


def assemble(
    manifest: Contents, name: str, open_part: Callable[[str], Blob], manifest_name: str = MANIFEST
) -> Contents:
    """The whole checkpoint that a manifest describes. Its parts are opened as they are needed."""
    budget = Budget(manifest.blob.size)
    new_shard = partial(Shard, budget=budget, parts_in_use=set())
    known: dict[Any, StoredTensor] = {}  # Tensors that were tied have equal tables.

    def part(file: str) -> Blob:
        if file not in manifest.others:
            if not file.endswith(".distcp") or "/" in file or "\\" in file:
                raise MalformedError(f"its manifest lists {file!r}, which is not a part")
            try:
                manifest.others[file] = open_part(file)
            except NotFoundError as error:
                with closing(open_part(manifest_name)) as now:  # If that is gone, it was pruned.
                    if not same_bytes(now, manifest.blob):
                        raise NotFoundError(f"{name} was replaced while it was read.") from error
                raise MalformedError(f"its part {file} is missing") from error
            budget.grow(manifest.others[file].size)
        return manifest.others[file]

    def tensor(entry: Any) -> Any:
        if not is_table(entry):
            return entry
        whole = StoredTensor(entry["dtype"], tuple(entry["shape"]), kind="sharded")
        whole.parts = tuple(
            new_shard(tuple(start), tuple(shape), whole.dtype, partial(part, file), at, size)
            for start, shape, file, at, size in entry[TABLE]
        )
        if sum(math.prod(shard.shape) for shard in whole.parts) != whole.numel:
            raise MalformedError("the shards of one of its tensors do not add up to it")
        if whole.nbytes > sum(shard.size for shard in whole.parts):
            raise MalformedError("one of its tensors is larger than its shards")
        if whole.nbytes > max_inflated(0):  # Before that much is allocated on the manifest's word.
            for shard in whole.parts:
                shard.part().check(shard.offset, shard.size)
        places = tuple((tuple(start), *place) for start, _, *place in entry[TABLE])
        return known.setdefault((whole.dtype, whole.shape, places), whole)

    manifest.blob.name, manifest.format = name, "sharded"
    try:
        with reading(name):
            manifest.data = map_leaves(manifest.data, tensor, is_leaf=is_table)
    except BaseException:
        manifest.close()
        raise
    return manifest


def same_bytes(one: Blob, other: Blob) -> bool:
    return all(a == b for a, b in zip_longest(one.chunks(0, one.size), other.chunks(0, other.size)))


def is_table(value: Any) -> bool:
    return isinstance(value, dict) and TABLE in value
