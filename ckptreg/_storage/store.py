"""The seam between a run directory and whatever keeps its bytes."""

from __future__ import annotations

import errno
import os
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Iterable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from ckptreg._errors import storage_error
from ckptreg._formats.blob import Blob
from ckptreg._formats.sharded import MANIFEST, are_all_ours

if TYPE_CHECKING:
    from ckptreg._formats.encoding import Encoded

LOCK = ".ckptreg.lock"
TEMPORARY = ".ckptreg-tmp-"
# In a folder that is being filled or emptied in place. Without a manifest, that is a leftover.
UNFINISHED = ".ckptreg-unfinished"
# Before the name of a sealed folder while another takes its place. It counts until that is whole.
REPLACED = ".ckptreg-replaced-"


@dataclass(frozen=True, slots=True)
class Item:
    """One name in a listing. A link has a ``target``, and the size of what that leads to."""

    size: int
    folder: bool = False
    target: str | None = None


class Ready(NamedTuple):
    """A checkpoint that is ready to be published.

    Attributes:
        encoded: What is left to write: the file, a folder's manifest, or nothing.
        staging: The name of what has been written already: a folder's parts, or the whole file.
        parts: The names of a folder's parts.
        metadata: The description of those parts for ``torch.distributed.checkpoint``.
        sealed: For a sealed folder, the one on this machine that the framework has written into.
    """

    encoded: Encoded | None
    staging: str | None = None
    parts: Collection[str] = ()
    metadata: bytes | None = None
    sealed: Store | None = None

    @property
    def is_folder(self) -> bool:
        return bool(self.sealed or (self.encoded and self.staging))


class Store(ABC):
    """A directory. Names are relative to it, and each change is atomic and durable.

    A sharded checkpoint is a folder that counts only once its manifest is in it, so the manifest
    is the last thing to arrive and the first to go. Failures are ``StorageError``s.
    """

    patience = 0.0  # Seconds for which `claim` waits for another writer to finish.

    @abstractmethod
    def locate(self, name: str = "") -> Path | str:
        """The path or URL of a name, for users and plugins."""

    @abstractmethod
    def list(self, folder: str = "") -> dict[str, Item]:
        """What is in the directory, or in a folder of it. Nothing, if that does not exist."""

    @abstractmethod
    def versions(self, folder: str) -> dict[str, Hashable]:
        """For each file in a folder, a value that changes whenever the file is written to."""

    @abstractmethod
    def is_folder(self, name: str) -> bool: ...

    @abstractmethod
    def open(self, name: str) -> Blob: ...

    @abstractmethod
    def write(self, name: str, pieces: Iterable[Any], size_hint: int = 0) -> None:
        """Create or replace a file. It appears whole or not at all."""

    @abstractmethod
    def link(self, name: str, target: str) -> bool:
        """Create or replace a symlink, or say that there are none here."""

    @abstractmethod
    def move_file(self, name: str, new: str) -> None: ...

    @abstractmethod
    def delete(self, name: str) -> None:
        """Remove a file, a link or a folder. One that has already gone is no error.

        Like a change that would replace a file, it raises ``InUseError`` if it may work later.
        """

    @abstractmethod
    def claim(self, take_over: Callable[[], None] | None) -> None:
        """Become, or check that this still is, the one writer; else ``DirectoryBusyError``.

        ``take_over`` is called if a newer writer in this process claims the directory. None marks
        a visitor, such as a tool. A visitor is refused at once if another has the directory, and a
        run waits for a visitor, however long it stays.
        """

    @abstractmethod
    def release(self) -> None: ...

    @abstractmethod
    def is_writable(self) -> bool:
        """Whether this process is known to have the right to change the directory."""

    def put(self, name: str, data: bytes, *, only_if_new: bool = False) -> bool:
        """Write a lease's small file, with no promise that it appears whole.

        With ``only_if_new``, give False and write nothing if there is a file of that name.
        """
        raise NotImplementedError

    def staging(self, name: str, save_id: str) -> str:
        """The folder in which to gather a sharded checkpoint, before it is moved to ``name``."""
        return name

    def publish(self, name: str, ready: Ready) -> None:
        """Make a checkpoint appear under a name, whole."""
        encoded, staging, parts, metadata, sealed = ready
        if sealed:
            self._publish_sealed(name, str(staging), parts, sealed)
        elif encoded is None:
            self.move_file(str(staging), name)
        elif staging is None:
            self.write(name, encoded, encoded.size_hint)
        else:
            if metadata:
                self.write(f"{staging}/.metadata", [metadata])
            self.write(f"{staging}/{MANIFEST}", encoded, encoded.size_hint)
            self.move(staging, name, folder=True)
            self._keep_only(name, parts)

    def real_location(self, name: str = "") -> str:
        """The URL of a name, or its path with all links resolved."""
        location = self.locate(name)
        return location if isinstance(location, str) else os.path.realpath(location)

    def read(self, name: str) -> bytes:
        """The whole of a small file, such as the index, which a writer may be replacing."""
        for retries in reversed(range(10)):
            with closing(self.open(name)) as blob:
                try:
                    return blob.read(0, blob.size)
                except OSError as error:
                    if error.errno != errno.ESTALE or not retries:
                        raise storage_error(f"Could not read {blob.name}", error) from error
        raise AssertionError("The last try returns or raises.")

    def walk(self, folder: str = "") -> dict[str, int]:
        """The size of each file in and below a folder, by its path there."""
        sizes = {}
        for name, item in self.list(folder).items():
            if not item.folder:
                sizes[name] = item.size
            elif item.target is None:  # A link to a folder could lead in a circle.
                inside = self.walk(f"{folder}/{name}".lstrip("/"))
                sizes |= {f"{name}/{path}": size for path, size in inside.items()}
        return sizes

    def copy_file(self, name: str, new: str) -> None:
        self.copy_from(self, name, new)

    def copy_from(self, source: Store, name: str, new: str) -> None:
        with closing(source.open(name)) as blob:
            self.write(new, blob.chunks(0, blob.size), blob.size)

    def copy(self, name: str, new: str, *, folder: bool) -> None:
        if not folder:
            return self.copy_file(name, new)
        staging = self.staging(new, "copy")
        self._transfer(name, staging, self.copy_file)
        return self.move(staging, new, folder=True)

    def move(self, name: str, new: str, *, folder: bool) -> None:
        if not folder:
            self.move_file(name, new)
        elif name != new:
            # Copied, so that the source is whole until the destination is.
            self._transfer(name, new, self.copy_file)
            self.delete(name)

    def _transfer(self, name: str, new: str, carry: Callable[[str, str], None]) -> None:
        """Fill one folder from another."""
        parts = self.walk(name)
        if not are_all_ours(parts):
            self._fill(new, parts, lambda part: carry(f"{name}/{part}", f"{new}/{part}"))
            return
        # Shards are named for their save, so the old checkpoint is whole until its manifest goes.
        for part in sorted(parts, key=lambda part: part == MANIFEST):
            carry(f"{name}/{part}", f"{new}/{part}")
        self._keep_only(new, parts)

    def _fill(self, folder: str, parts: Iterable[str], carry: Callable[[str], None]) -> None:
        """Replace a folder with another program's files, whose names repeat from save to save."""
        self.delete(folder)
        self._mark_unfinished(folder)
        for part in sorted({*parts} - {UNFINISHED}, key=lambda part: (part == MANIFEST, part)):
            carry(part)
        self.delete(f"{folder}/{UNFINISHED}")

    def _mark_unfinished(self, folder: str) -> None:
        self.write(f"{folder}/{UNFINISHED}", [b"ckptreg was filling or emptying this folder.\n"])

    def _publish_sealed(self, name: str, staging: str, parts: Iterable[str], local: Store) -> None:
        """No store can swap two folders in one step, so an old one steps aside for the moment."""
        old = REPLACED + name if "/" not in name and self.list(name) else None
        if old:
            self.delete(old)
            self.move(name, old, folder=True)
        if local.locate() == self.locate(staging):
            self.delete(name)
            self.move_file(staging, name)
        else:
            here = local.walk()

            def carry(part: str) -> None:
                if part in here:
                    self.copy_from(local, part, f"{name}/{part}")
                else:  # A rank on another node has uploaded it.
                    self.copy_file(f"{staging}/{part}", f"{name}/{part}")

            self._fill(name, [*parts, *self.walk(staging)], carry)
        if old:
            self.delete(old)

    def _keep_only(self, folder: str, parts: Iterable[str]) -> None:
        """Remove the parts that an earlier save of the same name left in a folder."""
        for stale in self.list(folder).keys() - set(parts):
            if stale.endswith(".distcp"):
                self.delete(f"{folder}/{stale}")


def temporary_name() -> str:
    """A new name for something unfinished, which the next writer clears away."""
    return f"{TEMPORARY}{uuid.uuid4().hex}"
