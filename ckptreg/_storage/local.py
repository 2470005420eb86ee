"""A run directory on a file system: write under another name, sync, rename, sync."""

from __future__ import annotations

import errno
import os
import shutil
import stat
import sys
import time
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from ckptreg._errors import CheckpointError, InUseError, storage_error, tolerating
from ckptreg._formats.blob import Blob
from ckptreg._formats.sharded import are_all_ours
from ckptreg._storage import ring
from ckptreg._storage.lease import Lease
from ckptreg._storage.lock import NO_SUCH_FEATURE, DirectoryLock
from ckptreg._storage.store import LOCK, TEMPORARY, Item, Store, temporary_name

if sys.platform != "win32":
    import fcntl

# Windows replaces no file that a reader has open. Elsewhere, only a Windows share does the same.
_READER_WAIT = 60.0 if sys.platform == "win32" else 1.0  # Seconds.
_IN_USE = (errno.EACCES, errno.EBUSY, errno.ETXTBSY)
# How a platform or a mount says that it has no such feature, as opposed to failing at it.
_UNSUPPORTED = {errno.EACCES, errno.EPERM, errno.EINVAL, *NO_SUCH_FEATURE}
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

    def versions(self, folder: str) -> dict[str, Hashable]:
        found: dict[str, Hashable] = {}
        with self._doing("list", folder), tolerating(errno.ENOENT):
            for name in os.listdir(self.locate(folder)):
                with tolerating(errno.ENOENT, errno.ESTALE):
                    status = os.stat(self.locate(folder) / name)
                    found[name] = (status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        return found

    def is_folder(self, name: str) -> bool:
        return os.path.isdir(self.locate(name))

    def open(self, name: str) -> Blob:
        with self._doing("open", name):
            return Blob(self.locate(name).open("rb", buffering=0), str(self.locate(name)))

    def write(self, name: str, pieces: Iterable[Any], size_hint: int = 0) -> None:
        path = self.locate(name)
        # In the run directory itself if possible, where the next writer looks for leftovers.
        elsewhere = os.path.isabs(name) or name.startswith(TEMPORARY)
        temporary = (path.parent if elsewhere else self._root) / temporary_name()
        with self._doing("write", name):
            _make_folder(path.parent)
            try:
                with open(
                    temporary, "xb", buffering=0, opener=partial(os.open, mode=0o666)
                ) as file:
                    ring.write_all(file.fileno(), pieces, size_hint)
                    _sync(file.fileno())
                self._lease.confirm()
                _rename(temporary, path)
            except BaseException:
                temporary.unlink(missing_ok=True)
                raise

    def put(self, name: str, data: bytes, *, only_if_new: bool = False) -> bool:
        path = self.locate(name)
        with self._doing("write", name):
            path.parent.mkdir(exist_ok=True)
            # Not truncated first, so that it never becomes shorter under a reader.
            with tolerating(errno.EEXIST), path.open("xb" if only_if_new else "r+b") as file:
                file.write(data.ljust(path.stat().st_size))
                return True
        return False

    def link(self, name: str, target: str) -> bool:
        with self._doing("link", name):
            self._lease.confirm()
            temporary = self.locate(temporary_name())
            with tolerating(*_UNSUPPORTED, errno.EIO):  # SMB shares refuse with EIO.
                os.symlink(target, temporary)
            if is_linked := temporary.is_symlink():
                _rename(temporary, self.locate(name))
        return is_linked

    def move_file(self, name: str, new: str) -> None:
        with self._doing("move", name):
            self._lease.confirm()
            _make_folder(self.locate(new).parent)
            _rename(self.locate(name), self.locate(new))

    def move(self, name: str, new: str, *, folder: bool) -> None:
        if folder and self.locate(new).exists():  # A folder cannot be renamed over another.
            if are_all_ours(self.list(name)):
                super().move(name, new, folder=True)
                return
            self.delete(new)
        self.move_file(name, new)

    def copy_file(self, name: str, new: str) -> None:
        if not name.startswith(TEMPORARY):
            return super().copy_file(name, new)
        return self.move_file(name, new)  # Nobody will miss the original.

    def sync(self, name: str) -> None:
        """Make durable a file or a folder that another program has written."""
        with self._doing("sync", name):
            if self.is_folder(name):
                return _sync_folder(self.locate(name))
            # Windows syncs only a file that is open for writing.
            with self.locate(name).open("r+b" if sys.platform == "win32" else "rb") as file:
                return _sync(file.fileno())

    def staging(self, name: str, save_id: str) -> str:
        return TEMPORARY + save_id

    def delete(self, name: str) -> None:
        path = self.locate(name)
        with self._doing("delete", name), _reporting_use("delete", path):
            self._lease.confirm()
            if path.is_dir() and not path.is_symlink():
                doomed = self.locate(temporary_name())  # Gone at once, however long the rest takes.
                os.replace(path, doomed)
                # NFS keeps a deleted file under another name while a reader on this machine has
                # it open. The next writer clears away what is left.
                with tolerating(errno.ENOTEMPTY, errno.EBUSY):
                    shutil.rmtree(doomed)
            else:
                path.unlink(missing_ok=True)

    def claim(self, take_over: Callable[[], None] | None) -> None:
        with self._doing("write in", ""):
            _make_folder(self._root)
            self._lock.acquire(take_over, self.patience)

    def release(self) -> None:
        self._lock.release()

    def is_writable(self) -> bool:
        return os.access(self._root, os.W_OK)

    @contextmanager
    def _doing(self, verb: str, name: str) -> Iterator[None]:
        try:
            yield
        except CheckpointError:
            raise
        except OSError as error:
            way_out = _WAY_OUT.get(error.errno or 0, "")
            raise storage_error(f"Could not {verb} {self.locate(name)}", error, way_out) from error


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
    while time.monotonic() < deadline:
        with tolerating(*_IN_USE):
            os.replace(path, new)
            break
        time.sleep(0.05)
    else:
        with _reporting_use("replace", new):
            os.replace(path, new)
    for folder in dict.fromkeys([new.parent, path.parent]):
        _sync_folder(folder)


@contextmanager
def _reporting_use(verb: str, path: Path) -> Iterator[None]:
    """Raise ``InUseError`` for a refusal that another program's open file may have caused."""
    try:
        yield
    except OSError as error:
        if error.errno not in _IN_USE:
            raise
        way_out = "Close any program that has it open, and check its permissions."
        raise storage_error(f"Could not {verb} {path}", error, way_out, InUseError) from error


def _make_folder(path: Path) -> None:
    if not path.is_dir():
        _make_folder(path.parent)
        path.mkdir(exist_ok=True)
        _sync_folder(path.parent)


def _sync(fd: int) -> None:
    """On macOS, fsync leaves the data in the drive's cache, and F_FULLFSYNC flushes that too."""
    if sys.platform != "win32" and (full := getattr(fcntl, "F_FULLFSYNC", None)):
        with tolerating(*_UNSUPPORTED, errno.ENOTTY):  # A network share may refuse it.
            fcntl.fcntl(fd, full)
            return
    os.fsync(fd)


def _sync_folder(path: Path) -> None:
    """Make a rename durable. Windows and some mounts cannot, and do not need to."""
    with tolerating(*_UNSUPPORTED):
        fd = os.open(path, os.O_RDONLY)
        try:
            _sync(fd)
        finally:
            os.close(fd)
