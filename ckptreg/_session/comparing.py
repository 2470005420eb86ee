"""How one rank's state differs from rank 0's, judged by its whole content.

No tensor is sent for this. A rank makes an outline of its state, in which a checksum stands for
each tensor, and compares that with rank 0's outline.
"""

from __future__ import annotations

import hashlib
import pickle
import struct
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import torch
from zlib_ng import zlib_ng

from ckptreg._formats.encoding import EmptyBytes, Encoded, in_memory_order, pieces_of
from ckptreg._formats.memory import is_dense, size_of
from ckptreg._formats.stored import dtype_of, leaves
from ckptreg._formats.tensors import memory_key
from ckptreg._state.shards import LocalShard

# The three kinds of tree that a rank holds: an entry, a plugin's state, and the header's `state`.
STATE, PLUGINS, DESCRIBED = "state", "plugins", ("described", "")

Trees = dict[tuple[str, str], Any]
Path = tuple[Any, ...]

LARGE = 2**16  # Bytes. A smaller tensor costs more in bookkeeping than in reading.
_SLOW_TO_READ = 2**22  # Bytes.


@dataclass
class Holdings:
    """One rank's state. ``buffers`` has, for each module, the keys that are not parameters."""

    trees: Trees
    buffers: dict[str, set[str]]
    optimizers: set[str]
    translated: bool

    def is_large(self) -> bool:
        """Whether reading its tensors takes longer than an exchange between the ranks."""
        tensors = (leaf for leaf in leaves(self.trees) if isinstance(leaf, torch.Tensor))
        return any(total >= _SLOW_TO_READ for total in accumulate(map(size_of, tensors)))


@dataclass(frozen=True, slots=True)
class Content:
    """Stands for a tensor. ``digest`` is None while the reading of it is put off.

    ``origin`` is the first path that leads to its memory. Equal tensors are stored as one only if
    they have the same origin, since a load would otherwise tie tensors that were separate.
    """

    dtype: str
    shape: tuple[int, ...]
    digest: bytes | None
    origin: Path = field(compare=False)
    size: int = field(compare=False)

    @property
    def key(self) -> tuple[Path, Content]:
        return self.origin, self


@dataclass(eq=False, slots=True)
class ShardOutline:
    """Stands for one rank's part of a DTensor. ``blocks`` are by their start in the whole."""

    path: Path
    dtype: str
    shape: tuple[int, ...]
    mesh: tuple[int, ...]
    blocks: dict[tuple[int, ...], Content]


@dataclass(eq=False)
class Joined:
    """A DTensor with all its blocks. There is one object for each distinct value."""

    dtype: str
    shape: tuple[int, ...]
    blocks: dict[tuple[int, ...], Content]


class Outline:
    """A rank's trees with a stand-in for each tensor.

    With ``defer``, large tensors are not read yet, and pass for equal if their shapes are.
    """

    def __init__(self, trees: Trees, rank: int, *, defer: bool) -> None:
        self.tensors: dict[tuple[Path, Content], torch.Tensor] = {}
        self.shards: dict[LocalShard, ShardOutline] = {}
        self._rank, self._defer = rank, defer
        self._known: dict[Hashable, Content] = {}
        self._deferred: dict[Path, Content] = {}
        self._origins: dict[LocalShard, Path] = {}
        self._meshes: dict[tuple[int, ...], tuple[int, ...]] = {}
        self.trees: Trees = {key: self._walk(tree, key) for key, tree in trees.items()}

    def deferred_digests(self, checksum: Callable[[torch.Tensor], int]) -> dict[Path, Any]:
        """For each path to a tensor that was put off, its CRC-32 and the order of its bytes."""
        digests = {}
        for key in {content.key for content in self._deferred.values()}:
            tensor = self.tensors[key]
            is_permuted = not tensor.is_contiguous() and in_memory_order(tensor) is not None
            digests[key] = (checksum(tensor), tensor.stride() if is_permuted else None)
        return {path: digests[content.key] for path, content in self._deferred.items()}

    def _walk(self, value: Any, path: Path) -> Any:
        if isinstance(value, torch.Tensor):
            if (memory := memory_key(value) or id(value)) not in self._known:
                digest = None if self._defer and _can_wait(value) else digest_of(value)
                self._known[memory] = self._content(value, path, digest)
            if self._known[memory].digest is None:
                self._deferred[path] = self._known[memory]
            return self._known[memory]
        if isinstance(value, dict):
            result = type(value)()
            for key, item in value.items():
                result[key] = self._walk(item, (*path, key))
            if isinstance(value, OrderedDict):  # Its modules' versions.
                vars(result).update(vars(value))
            return result
        if type(value) in (list, tuple):
            return type(value)([self._walk(item, (*path, i)) for i, item in enumerate(value)])
        if type(value) is LocalShard:
            return self._shard(value, path)
        return b"" if type(value) is EmptyBytes else value

    def _shard(self, shard: LocalShard, path: Path) -> ShardOutline:
        origin, blocks = self._origins.setdefault(shard, path), {}
        for start, values in shard.blocks():
            # A block that no other rank can hold is not read: the rank's number tells it apart.
            digest = digest_of(values) if shard.has_replicas else b"%d" % self._rank
            blocks[start] = self._content(values, (*origin, start), digest)
        mesh = self._meshes.setdefault(shard.mesh, shard.mesh)  # So that it is pickled once.
        self.shards[shard] = ShardOutline(path, dtype_of(shard.values), shard.shape, mesh, blocks)
        return self.shards[shard]

    def _content(self, tensor: torch.Tensor, origin: Path, digest: bytes | None) -> Content:
        content = Content(dtype_of(tensor), tuple(tensor.shape), digest, origin, size_of(tensor))
        self.tensors[content.key] = tensor
        return content


@dataclass
class Differences:
    """What a rank holds that rank 0 does not.

    ``trees`` replace rank 0's. ``patches`` are for modules of which only some tensors differ.
    """

    trees: Trees
    patches: dict[str, dict[str, Any]]

    @classmethod
    def between(cls, first: Trees, own: Trees, holdings: Holdings) -> Differences:
        trees, patches = {}, {}
        for key, tree in own.items():
            kind, name = key
            base = first.get(key)
            is_module = kind == STATE and name in holdings.buffers
            if is_module and isinstance(base, dict) and base.keys() == tree.keys():
                patch = {k: value for k, value in tree.items() if not same(base[k], value)}
                if not all(type(v) in (Content, ShardOutline, Joined) for v in patch.values()):
                    trees[key] = tree
                elif patch:
                    patches[name] = patch
            elif key not in first or not same(base, tree, ordered=name not in holdings.optimizers):
                trees[key] = tree
        return cls(trees, patches)


def same(one: Any, other: Any, *, ordered: bool = False) -> bool:
    """Whether two outlines are equal bit for bit. ``ordered`` also compares the order of keys."""
    if type(one) is not type(other):
        return False
    if isinstance(one, dict):
        keys = list(one) == list(other) if ordered else one.keys() == other.keys()
        return keys and all(same(item, other[key], ordered=ordered) for key, item in one.items())
    if type(one) in (list, tuple):
        pairs = zip(one, other, strict=False)
        return len(one) == len(other) and all(same(a, b, ordered=ordered) for a, b in pairs)
    if type(one) in (float, complex):  # NaN equals NaN here, and 0.0 differs from -0.0.
        return pickle.dumps(one) == pickle.dumps(other)
    return bool(one == other)


def _can_wait(tensor: torch.Tensor) -> bool:
    """Whether the CRC-32 that a write makes is enough to compare a tensor, and saves some time.

    Bytes or integers may be a packed file that ends in its own CRC, as ``digest_of`` explains.
    """
    is_freed = tensor.device.type == "cpu" and memory_key(tensor) is None
    return size_of(tensor) >= LARGE and tensor.is_floating_point() and not is_freed


def digest_of(tensor: torch.Tensor) -> bytes:
    """A digest of every byte of a tensor.

    It must find accidents, not forgeries, and keep up with a fast disk, which no cryptographic
    hash does. So each piece gets two unrelated checksums: CRC-32 alone is the same for all data
    that ends in its own CRC.
    """
    digest = hashlib.blake2b(digest_size=16)
    for piece in _pieces(tensor):
        digest.update(struct.pack("II", zlib_ng.crc32(piece), zlib_ng.adler32(piece)))
    return digest.digest()


def _pieces(tensor: torch.Tensor) -> Iterator[Any]:
    ordered = in_memory_order(tensor) if is_dense(tensor) else None
    if ordered is None or (tensor.device.type == "cpu" and not tensor.data_ptr()):
        yield from Encoded(tensor)  # This refuses a tensor whose memory has been freed.
        return
    if ordered is not tensor:  # The same bytes are other values under other strides.
        yield repr(tensor.stride()).encode()
    yield from pieces_of(ordered.view(-1))  # Flat, so that it is cut alike on every device.
