"""A run directory on a file system: write under another name, sync, rename, sync."""

from __future__ import annotations

import errno
import os
import shutil
import stat
import sys
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

from ckptreg._errors import CheckpointError, InUseError, StorageError, logger
from ckptreg._formats.blob import Blob
from ckptreg._storage import ring
from ckptreg._storage.lease import Lease
from ckptreg._storage.lock import DirectoryLock
from ckptreg._storage.store import LOCK, TEMPORARY, Item, Store

if sys.platform != "win32":
    import fcntl

# Windows replaces no file that a reader has open. Elsewhere, only a Windows share does the same.
_READER_WAIT = 60.0 if sys.platform == "win32" else 1.0  # Seconds.
_IN_USE = (errno.EACCES, errno.EBUSY, errno.ETXTBSY)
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
        self._lease = Lease(self)
        self._lock = DirectoryLock(self._root / LOCK, self._lease)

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
                _sync(fd)
            finally:
                os.close(fd)

    def put(self, name: str, data: bytes, *, only_if_new: bool = False) -> None:
        path = self.locate(name)
        with self._doing("write", name):
            path.parent.mkdir(exist_ok=True)
            try:
                # Not truncated first, so that it never becomes shorter under a reader.
                with path.open("xb" if only_if_new else "r+b") as file:
                    file.write(data.ljust(path.stat().st_size))
                return
            except FileExistsError:
                pass  # Raised below, where it is not taken for a failure of the disk.
        raise FileExistsError(name)

    def link(self, name: str, target: str) -> bool:
        with self._doing("link", name):
            self._lease.confirm()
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
            self._lease.confirm()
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
            self._lease.confirm()
            try:
                if path.is_dir() and not path.is_symlink():
                    self._delete_folder(path)
                else:
                    path.unlink(missing_ok=True)
            except OSError as error:
                if error.errno not in _IN_USE:
                    raise
                raise _in_use("delete", path, error) from error

    def claim(self, take_over: Callable[[], None] | None) -> None:
        with self._doing("write in", ""):
            _make_folder(self._root)
            self._lock.acquire(take_over, self.patience)

    def release(self) -> None:
        self._lock.release()

    def is_free(self) -> bool:
        with self._doing("lock", ""):
            return os.access(self._root, os.W_OK) and self._lock.is_free()

    def _delete_folder(self, path: Path) -> None:
        doomed = self._temporary(self._root)  # Gone at once, however long the rest takes.
        os.replace(path, doomed)
        try:
            shutil.rmtree(doomed)
        except OSError as error:
            # NFS keeps a deleted file under another name while a reader on this machine has it.
            if error.errno not in (errno.ENOTEMPTY, errno.EBUSY):
                raise
            logger.info("%s is in use, so the next writer will clear it away.", doomed)

    @contextmanager
    def _replacing(self, name: str) -> Iterator[Path]:
        path = self.locate(name)
        _make_folder(path.parent)
        # In the run directory itself if possible, where the next writer looks for leftovers.
        elsewhere = os.path.isabs(name) or name.startswith(TEMPORARY)
        temporary = self._temporary(path.parent if elsewhere else self._root)
        try:
            yield temporary
            self._lease.confirm()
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
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ESTALE):
            raise
        return None
    folder = stat.S_ISDIR(status.st_mode)
    return _shared_item(0 if folder else status.st_size, folder, target)


def _rename(path: Path, new: Path) -> None:
    deadline = time.monotonic() + _READER_WAIT
    while True:
        try:
            os.replace(path, new)
            break
        except OSError as error:
            if error.errno not in _IN_USE:
                raise
            if time.monotonic() >= deadline:
                raise _in_use("replace", new, error) from error
        time.sleep(0.05)
    for folder in dict.fromkeys([new.parent, path.parent]):
        _sync_folder(folder)


def _in_use(verb: str, path: Path, cause: OSError) -> InUseError:
    error = InUseError(
        f"Could not {verb} {path}: {cause.strerror}. Close any program that has it open, and "
        "check its permissions."
    )
    error.errno = cause.errno
    return error


def _make_folder(path: Path) -> None:
    if not path.is_dir():
        _make_folder(path.parent)
        path.mkdir(exist_ok=True)
        _sync_folder(path.parent)


def _sync(fd: int) -> None:
    """On macOS, fsync leaves the data in the drive's cache, and F_FULLFSYNC flushes that too."""
    if sys.platform != "win32" and (full := getattr(fcntl, "F_FULLFSYNC", None)):
        try:
            fcntl.fcntl(fd, full)
            return
        except OSError as error:
            if error.errno not in (*_UNSUPPORTED, errno.ENOTTY):  # As on a network share.
                raise
    os.fsync(fd)


def _sync_folder(path: Path) -> None:
    """Make a rename durable. Windows and some mounts cannot, and do not need to."""
    try:
        fd = os.open(path, os.O_RDONLY)
        try:
            _sync(fd)
        finally:
            os.close(fd)
    except OSError as error:
        if error.errno not in _UNSUPPORTED and not isinstance(error, PermissionError):
            raise
