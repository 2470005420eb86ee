"""A parsed file, and the one way in which a failure to read it is told."""

from __future__ import annotations

import gc
import struct
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

from zlib_ng import zlib_ng

from ckptreg._errors import CheckpointError, CorruptCheckpointError, storage_error
from ckptreg._formats.blob import Blob, Record, by_blob
from ckptreg._formats.limits import LimitError, MalformedError
from ckptreg._formats.shared import References, SharedRecord
from ckptreg._formats.stored import StoredTensor, leaves

# What Python and torch raise when a file's values are not of the kind that the format says.
NONSENSE: tuple[Any, ...] = (
    ArithmeticError,
    AttributeError,
    LookupError,
    RuntimeError,
    TypeError,
    ValueError,
    struct.error,
    zlib_ng.error,
)


@dataclass
class Contents:
    """An open file as plain data, with a ``StoredTensor`` for each tensor. Close it after use.

    ``folder`` has the files of a checkpoint that another program reads, by their paths in it.
    ``config`` is the ``config.json`` of a model's folder. ``adapter_config`` is None unless this
    is a peft adapter.
    """

    blob: Blob
    format: str
    data: Any
    checksummed: bool = False
    records: list[Record] = field(default_factory=list)
    others: dict[str, Blob] = field(default_factory=dict)
    folder: dict[str, Record] = field(default_factory=dict)
    config: dict[str, Any] | None = None
    adapter_config: dict[str, Any] | None = None
    references: References | None = None  # Those of an incremental checkpoint.

    @property
    def name(self) -> str:
        return self.blob.name

    @property
    def files(self) -> list[str]:
        """The paths that are being read."""
        return [blob.name for blob in [self.blob, *self.others.values()]]

    def verify(
        self, advance: Callable[[int], object] = lambda size: None, sound: Container[str] = ()
    ) -> None:
        """Read every byte against its checksum, if it has one, but for ``sound`` shared files."""
        tensors = [leaf for leaf in leaves(self.data) if isinstance(leaf, StoredTensor)]
        with reading(self.name):
            tensors += [part.open() for t in tensors if t.kind == "sharded" for part in t.parts]
            records = [*self.records, *(s.record for t in tensors for s in t.storages())]
            records = [r for r in records if not (isinstance(r, SharedRecord) and r.name in sound)]
            for group, _ in by_blob(dict.fromkeys(records)):
                for chunk in chain.from_iterable(record.chunks() for record in group):
                    advance(len(chunk))

    def close(self) -> None:
        for blob in [self.blob, *self.others.values()]:
            blob.close()

    def __enter__(self) -> Contents:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


@contextmanager
def reading(name: str) -> Iterator[None]:
    """Let nothing out of a read but a ``CheckpointError`` that names the file."""
    way_out = "Copy or download it again, or use an earlier checkpoint."
    try:
        yield
    except CheckpointError:
        raise
    except LimitError as error:
        raise CorruptCheckpointError(
            f"{name} is refused, being past the reader's limits: {error}. No real checkpoint "
            "comes near them; do not trust this file."
        ) from error
    except MalformedError as error:
        raise CorruptCheckpointError(f"{name} cannot be read: {error}. {way_out}") from error
    except OSError as error:  # No sign of damage: the same file may read well in a minute.
        raise storage_error(f"Could not read {name}", error) from error
    except MemoryError as error:  # Nor is this, so no resume falls back because of it.
        raise CheckpointError(f"There is not enough free memory to read {name}.") from error
    except NONSENSE as error:
        detail = f"{type(error).__name__}: {str(error)[:120]}"
        raise CorruptCheckpointError(
            f"{name} cannot be read: it is damaged, or is not a checkpoint ({detail}). {way_out}"
        ) from error


@contextmanager
def no_collection() -> Iterator[None]:
    """Hold off the cycle collector while many objects are made, none of them garbage.

    Its passes over them took a third of the time to read a file of many small tensors.
    """
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
