"""From plain data and tensors to the bytes of a file that ``torch.load`` opens."""

from __future__ import annotations

import codecs
import copy
import io
import pickle
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

import torch
from zlib_ng.zlib_ng import crc32

from ckptreg import _torch_private
from ckptreg._errors import CheckpointError, ConfigError
from ckptreg._formats import readable, zip_frames
from ckptreg._formats.blob import Blob, LazyRecord, Record
from ckptreg._formats.contents import NONSENSE, reading
from ckptreg._formats.device import SLOT_SIZE, PinnedRing, overlaps
from ckptreg._formats.limits import Budget, MalformedError
from ckptreg._formats.memory import is_dense, memory_of, size_of
from ckptreg._formats.stored import ITEM_SIZES, TYPE_NAMES, Inert, StoredTensor, TorchValue
from ckptreg._formats.tensors import TensorReader, memory_start

_PIECE = 2**19  # Small enough to stay in the processor's cache between checksum and copy.
_SMALLEST_FRAME = 128  # A record's header, descriptor and directory entry take more than this.
_SEARCHED = 50_000  # An error names an entry of a dict only if the dict has no more than this.


class EmptyBytes:
    """Stands for ``b""``, which pickle would spell in a way that ``weights_only`` refuses."""

    def __reduce__(self) -> tuple[Any, ...]:
        return codecs.encode, ("", "latin1")


class AsPickled:
    """A value that is to be pickled as it is, because another program needs the objects in it.

    ckptreg's own reader gives those back as ``Inert``.
    """

    def __init__(self, value: Any) -> None:
        self._value = value

    def __reduce__(self) -> tuple[Any, ...]:
        if type(self._value) is dict:
            return OrderedDict, (), None, None, iter(self._value.items())
        return copy.copy, (self._value,)


@dataclass(slots=True)
class _Data:
    """One record of the file: a tensor's elements in memory order, or another file's record."""

    key: str
    source: torch.Tensor | Record
    size: int
    kind: Any
    count: int


class Encoded:
    """A file's content, ready to be streamed. Tensors are read only as it is iterated.

    Raises:
        ConfigError: The data is such that our own reader would refuse the file.
    """

    def __init__(self, data: Any) -> None:
        try:
            self._pickle, self._data, self._padding = _encode(data)
        except MalformedError as error:
            raise ConfigError(
                f"{_part_at_fault(data)} cannot be stored, since ckptreg could not read it back: "
                f"{error}. Store it in another form, or leave it out. Nothing was written."
            ) from error
        records = sum(data.size + 256 for data in self._data.values())
        self.size_hint = len(self._pickle) + records + self._padding + 1024
        self._checksums: dict[str, int] = {}

    def __iter__(self) -> Iterator[Any]:
        records: list[Any] = []
        with ExitStack() as rings:
            arriving = _arriving([data.source for data in self._data.values()], rings)
            for data in self._data.values():
                stream = arriving.get(getattr(data.source, "device", None))
                pieces = _taken(stream, data.size) if stream else pieces_of(data.source)
                records.append((f"data/{data.key}", data.size, pieces))
            if size := self._padding:
                zeros = (bytes(min(_PIECE, size - start)) for start in range(0, size, _PIECE))
                records.append(("padding", size, zeros))
            yield from zip_frames.archive(self._pickle, records, self._checksums)

    def checksum_of(self, tensor: torch.Tensor) -> int:
        """The same as the function of this name, for nothing if the tensor has been written."""
        data = self._data.get(_place_of(tensor))
        written = self._checksums.get(f"data/{data.key}") if data else None
        return checksum_of(tensor) if written is None else written


def checksum_of(tensor: torch.Tensor) -> int:
    """The CRC-32 of a dense tensor's bytes, in the order in which a file would hold them."""
    ordered, crc = in_memory_order(tensor), 0
    for piece in pieces_of(tensor if ordered is None else ordered):
        crc = crc32(piece, crc)
    return crc


def _place_of(tensor: torch.Tensor) -> Any:
    """What two tensors have in common if they are written once, as tied weights are."""
    if in_memory_order(tensor) is None:
        return id(tensor)
    return memory_start(tensor) or id(tensor), size_of(tensor)


def _arriving(sources: list[Any], rings: ExitStack) -> dict[Any, Iterator[memoryview]]:
    """For each device whose copies may overlap, the bytes of all the tensors that are on it."""
    tensors = [source for source in sources if isinstance(source, torch.Tensor)]
    arriving = {}
    for device in filter(overlaps, {tensor.device for tensor in tensors}):
        there = [tensor for tensor in tensors if tensor.device == device and tensor.numel()]
        ring = rings.enter_context(closing(PinnedRing(device)))
        arriving[device] = ring.to_host(chain.from_iterable(map(_blocks, there)))
    return arriving


def _taken(stream: Iterator[memoryview], size: int) -> Iterator[memoryview]:
    while size:
        block = next(stream)
        size -= len(block)
        yield from _cut(block)


def _encode(data: Any) -> tuple[bytes, dict[Any, _Data], int]:
    """The pickle, the records that it refers to, and the padding that the reader's limits need."""
    stream = io.BytesIO()
    pickler = _Pickler(stream)
    pickler.dump(data)
    pickled, records = stream.getvalue(), list(pickler.data.values())
    size = len(pickled) + sum(record.size + _SMALLEST_FRAME for record in records)
    if readable.is_plainly_readable(data, len(pickled), len(records), Budget(size)):
        return pickled, pickler.data, 0
    no_file = Blob.of(b"")
    unwritten = {r.key: LazyRecord(no_file, r.size, partial(pieces_of, r.source)) for r in records}
    try:
        padding = readable.padding_for(pickled, unwritten, size)
    except CheckpointError:  # The file that a stored tensor is copied from is at fault.
        raise
    except NONSENSE as error:
        raise MalformedError(str(error).partition("\n")[0].rstrip(".")) from error
    return pickled, pickler.data, padding


def _part_at_fault(data: Any) -> str:
    """The name of the innermost entry that is refused even by itself."""
    path: list[Any] = []
    while isinstance(data, dict) and len(data) <= _SEARCHED and len(path) < 4:
        found = next((item for item in data.items() if _is_refused(item[1])), None)
        if found is None:
            break
        path, data = [*path, found[0]], found[1]
    return f"{path[0]}" + "".join(f"[{key!r}]" for key in path[1:]) if path else "The checkpoint"


def _is_refused(data: Any) -> bool:
    try:
        _encode(data)
    except MalformedError:
        return True
    return False


def in_memory_order(tensor: torch.Tensor) -> torch.Tensor | None:
    """A contiguous view of all of a tensor's elements, if they lie without gaps or repeats."""
    if tensor.is_contiguous():
        return tensor
    permuted = tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))
    return permuted if permuted.is_contiguous() else None


def pieces_of(source: torch.Tensor | Record) -> Iterator[Any]:
    """The bytes of a record, or of a tensor in row-major order. Use each before the next."""
    if isinstance(source, Record):
        with reading(source.blob.name):
            yield from source.chunks()
    elif source.is_cpu and source.is_contiguous():
        yield from _cut(memory_of(source))
    else:
        for block in _blocks(source):
            yield from pieces_of(block.contiguous().cpu())


def _blocks(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """Views of a tensor's elements in order, each small enough to be copied by itself."""
    if (size := size_of(tensor)) <= SLOT_SIZE:
        yield tensor
    elif len(tensor) == 1:
        yield from _blocks(tensor[0])
    else:
        for part in tensor.split(max(len(tensor) * SLOT_SIZE // size, 1)):
            yield from _blocks(part)


def _cut(memory: memoryview) -> Iterator[memoryview]:
    return (memory[start : start + _PIECE] for start in range(0, len(memory), _PIECE))


def _known_name(dtype: torch.dtype) -> str:
    name = str(dtype).removeprefix("torch.")
    if name not in ITEM_SIZES:
        raise MalformedError(f"this ckptreg does not know the dtype {dtype}")
    return name


class _Pickler(pickle.Pickler):
    def __init__(self, stream: io.BytesIO) -> None:
        super().__init__(stream, protocol=2)  # The only one that `weights_only` takes.
        self.data: dict[Any, _Data] = {}
        self._no_hooks: OrderedDict[Any, Any] = OrderedDict()

    def persistent_id(self, value: Any) -> Any:
        if type(value) is torch.storage.TypedStorage:  # From torch's own pickling, below.
            whole = torch.empty(0, dtype=torch.uint8).set_(_torch_private.untyped(value).cpu())
            value = self._record(id(whole), whole, len(whole), value.dtype)
        if type(value) is _Data:
            return ("storage", value.kind, value.key, "cpu", value.count)
        return None

    def reducer_override(self, value: Any) -> Any:
        if type(value) is Inert:
            return OrderedDict, (), None, None, iter(value.items())
        if type(value) in (StoredTensor, TorchValue):
            storage = getattr(value, "storage", None)
            if storage and value.kind == "dense" and not value.flags and not storage.big_endian:
                record, dtype = storage.record, getattr(torch, value.dtype)
                data = self._record((record, dtype), record, record.size, dtype)
                return self._view(data, dtype, value.offset, value.shape, value.stride)
            value = TensorReader("a stored tensor").load(value)
            if not isinstance(value, torch.Tensor):
                return value.__reduce_ex__(2)
        if type(value) is torch.dtype:
            _known_name(value)
        if not isinstance(value, torch.Tensor):
            return NotImplemented
        if type(value) is not torch.Tensor:
            raise ConfigError(
                f"A {type(value).__name__} can only be saved by a Checkpointer, as state."
            )
        if value.is_mkldnn:
            raise MalformedError("it has the mkldnn layout; to_dense() gives an ordinary tensor")
        if value.is_meta or not is_dense(value):
            return value.detach().__reduce_ex__(2)
        ordered = in_memory_order(value)
        size, start = size_of(value), memory_start(value)
        if start is None and size and value.device.type == "cpu":
            raise MalformedError("a tensor in it has no memory, as when its storage was freed")
        if ordered is None:  # Only its own elements are written, not all of what it is a view of.
            data = self._record(id(value), value, size, value.dtype)
            stride = torch.empty(value.shape, device="meta").stride()
        else:  # Tied weights are written once, and stay tied.
            place = (start or id(value), size)
            data, stride = self._record(place, ordered, size, value.dtype), value.stride()
        return self._view(data, value.dtype, 0, tuple(value.shape), stride)

    def _record(
        self, place: Any, source: torch.Tensor | Record, size: int, dtype: torch.dtype
    ) -> _Data:
        if place not in self.data:
            name = _known_name(dtype)
            kind, count = torch.UntypedStorage, size
            if name in TYPE_NAMES:
                kind, count = getattr(torch, f"{TYPE_NAMES[name]}Storage"), size // ITEM_SIZES[name]
            self.data[place] = _Data(str(len(self.data)), source, size, kind, count)
        return self.data[place]

    def _view(self, data: _Data, dtype: torch.dtype, *geometry: Any) -> tuple[Any, ...]:
        arguments = (data, *geometry, False, self._no_hooks)
        if data.kind is not torch.UntypedStorage:
            return _torch_private.rebuild_tensor_v2(), arguments
        if rebuild := _torch_private.rebuild_tensor_v3():
            return rebuild, (*arguments, dtype)
        raise MalformedError(f"torch {torch.__version__} has no way to store {dtype}")
