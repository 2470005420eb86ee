"""A run directory on a file system: write under another name, sync, rename, sync."""

from __future__ import annotations

import errno
import os
import shutil
import stat
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

from ckptreg._errors import CheckpointError, StorageError
from ckptreg._formats.blob import Blob
from ckptreg._storage import ring
from ckptreg._storage.lock import DirectoryLock
from ckptreg._storage.store import LOCK, TEMPORARY, Item, Store

# How a platform or a mount says that it has no such feature, as opposed to failing at it.
_UNSUPPORTED = (
    errno.EACCES,
    errno.EPERM,
    errno.EINVAL,
    errno.EBADF,
    errno.ENOSYS,
    errno.ENOTSUP,
    errno.EOPNOTSUPP,
)
_shared_item = lru_cache(1024)(Item)  # A long run has thousands of files of a few sizes.
_WAY_OUT = {
    errno.ENOSPC: "Earlier checkpoints are intact; free some space and save again.",
    errno.EDQUOT: "Earlier checkpoints are intact; free some space and save again.",
    errno.EROFS: "Choose a directory that can be written.",
    errno.EACCES: "Check its permissions.",
    errno.ENOENT: "Check the path.",
}


class LocalStore(Store):
    def __init__(self, directory: str | os.PathLike[str]) -> None:
        self._root = Path(directory).expanduser().absolute()  # A later chdir must not move it.
        self._lock = DirectoryLock(self._root / LOCK)

    def locate(self, name: str = "") -> Path:
        return self._root / name

    def list(self, folder: str = "") -> dict[str, Item]:
        missed: set[str] = set()
        with self._doing("list", folder):
            while True:
                try:
                    with os.scandir(self.locate(folder)) as entries:
                        items = {entry.name: _item(entry) for entry in entries}
                except FileNotFoundError:
                    return {}
                # If a writer has just removed a file, its successor may have come too late.
                gone = {n for n, item in items.items() if not (item or n.startswith(TEMPORARY))}
                if gone <= missed:
                    return {name: item for name, item in items.items() if item}
                missed = gone

    def is_folder(self, name: str) -> bool:
        return os.path.isdir(self.locate(name))

    def open(self, name: str) -> Blob:
        with self._doing("open", name):
            return Blob(self.locate(name).open("rb", buffering=0), str(self.locate(name)))

    def write(self, name: str, pieces: Iterable[Any], size_hint: int = 0) -> None:
        with self._doing("write", name), self._replacing(name) as temporary:
            flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL | getattr(os, "O_BINARY", 0)
            fd = os.open(temporary, flags, 0o666)
            try:
                ring.write_all(fd, pieces, size_hint)
                os.fsync(fd)
            finally:
                os.close(fd)

    def link(self, name: str, target: str) -> bool:
        with self._doing("link", name):
            temporary = self._temporary(self._root)
            try:
                os.symlink(target, temporary)
            except OSError as error:
                if error.errno in (*_UNSUPPORTED, errno.EIO):  # SMB shares say it that way.
                    return False
                raise
            _rename(temporary, self.locate(name))
        return True

    def move_file(self, name: str, new: str) -> None:
        with self._doing("move", name):
            _make_folder(self.locate(new).parent)
            _rename(self.locate(name), self.locate(new))

    def move(self, name: str, new: str, *, folder: bool) -> None:
        if folder and self.locate(new).exists():  # A folder cannot be renamed over another.
            super().move(name, new, folder=True)
        else:
            self.move_file(name, new)

    def copy_file(self, name: str, new: str) -> None:
        if not name.startswith(TEMPORARY):
            return super().copy_file(name, new)
        return self.move_file(name, new)  # Nobody will miss the original.

    def staging(self, name: str, save_id: str) -> str:
        return TEMPORARY + save_id

    def delete(self, name: str) -> None:
        path = self.locate(name)
        with self._doing("delete", name):
            if path.is_dir() and not path.is_symlink():
                doomed = self._temporary(self._root)  # Gone at once, however long the rest takes.
                os.replace(path, doomed)
                shutil.rmtree(doomed)
            else:
                path.unlink(missing_ok=True)

    def claim(self, take_over: Callable[[], None] | None) -> None:
        with self._doing("write in", ""):
            _make_folder(self._root)
            self._lock.acquire(take_over, self.patience)

    def release(self) -> None:
        self._lock.release()

    def is_free(self) -> bool:
        with self._doing("lock", ""):
            return os.access(self._root, os.W_OK) and self._lock.is_free()

    @contextmanager
    def _replacing(self, name: str) -> Iterator[Path]:
        path = self.locate(name)
        _make_folder(path.parent)
        # In the run directory itself if possible, where the next writer looks for leftovers.
        elsewhere = os.path.isabs(name) or name.startswith(TEMPORARY)
        temporary = self._temporary(path.parent if elsewhere else self._root)
        try:
            yield temporary
            _rename(temporary, path)
        except BaseException:
            temporary.unlink(missing_ok=True)
            raise

    def _temporary(self, folder: Path) -> Path:
        return folder / f"{TEMPORARY}{uuid.uuid4().hex}"

    def _doing(self, verb: str, name: str) -> AbstractContextManager[None]:
        return _translated(f"Could not {verb} {self.locate(name)}")


@contextmanager
def _translated(what: str) -> Iterator[None]:
    try:
        yield
    except CheckpointError:
        raise
    except OSError as error:
        raise StorageError.of(what, error, _WAY_OUT.get(error.errno or 0, "")) from error


def _item(entry: os.DirEntry[str]) -> Item | None:
    """None for a name that a writer removed just now."""
    try:
        target = os.readlink(entry.path) if entry.is_symlink() else None
        if target is not None and not os.path.exists(entry.path):
            return Item(-1, target=target)
        status = entry.stat()
    except FileNotFoundError:
        return None
    folder = stat.S_ISDIR(status.st_mode)
    return _shared_item(0 if folder else status.st_size, folder, target)


def _rename(path: Path, new: Path) -> None:
    os.replace(path, new)
    for folder in dict.fromkeys([new.parent, path.parent]):
        _sync_folder(folder)


def _make_folder(path: Path) -> None:
    if not path.is_dir():
        _make_folder(path.parent)
        path.mkdir(exist_ok=True)
        _sync_folder(path.parent)


def _sync_folder(path: Path) -> None:
    """Make a rename durable. Windows and some mounts cannot, and do not need to."""
    try:
        fd = os.open(path, os.O_RDONLY)
        try:
            os.fsync(fd)
        finally:
            os.close(fd)
    except OSError as error:
        if error.errno not in _UNSUPPORTED and not isinstance(error, PermissionError):
            raise
