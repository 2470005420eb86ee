"""One writer to a directory on a disk.

The operating system holds the lock, so it ends with its process. Where there are no locks, or they
do not reach other machines, the writer takes a lease as well.
"""

from __future__ import annotations

import errno
import gc
import os
import re
import sys
import time
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

from ckptreg._errors import DirectoryBusyError
from ckptreg._storage.lease import LEASE, Lease

_PATIENCE = 2.0  # Seconds. Another process may only be tidying up, or looking.
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP, errno.EOPNOTSUPP)
# File systems, and mount options, under which a lock may bind only the machine that took it.
_LOCAL_TYPES = re.compile(r"fuse(\..*)?|beegfs|gpfs")
_LOCAL_OPTIONS = {"nolock", "local_lock=all", "local_lock=flock", "localflock", "nobrl"}

_HOLDERS: weakref.WeakValueDictionary[Path, DirectoryLock] = weakref.WeakValueDictionary()
_OPEN: weakref.WeakSet[BinaryIO] = weakref.WeakSet()


def _after_fork() -> None:
    """A child shares its parent's locks, and would keep them after the parent has died."""
    _HOLDERS.clear()
    for file in list(_OPEN):
        file.close()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_after_fork)


class DirectoryLock:
    def __init__(self, path: Path, lease: Lease) -> None:
        self._path, self._lease = path, lease
        self._file: _LockFile | None = None
        self._take_over: Callable[[], None] | None = None

    def acquire(self, take_over: Callable[[], None] | None, patience: float) -> None:
        key = self._path.resolve()
        if _HOLDERS.get(key) is self and self._file and self._file.has_its_name():
            if self._lease.is_held:
                self._lease.acquire(patience)
            return
        self._displace(key, take_over)
        self._unlock()
        deadline = time.monotonic() + patience + _PATIENCE
        while not (file := _LockFile(self._path)).try_lock():
            if time.monotonic() >= deadline:
                raise DirectoryBusyError(
                    f"Another run is writing checkpoints in {self._path.parent}. Stop it, or give "
                    "this run a directory of its own."
                )
            time.sleep(0.05)
        try:
            # A lease that is there already shows that locks do not work for some other writer.
            if not file.locked or locks_are_local(key) or self._path.with_name(LEASE).exists():
                self._lease.acquire(patience)
        except BaseException:
            file.close()
            raise
        self._file, self._take_over, _HOLDERS[key] = file, take_over, self

    def release(self) -> None:
        try:
            self._lease.release()
        finally:
            self._unlock()

    def is_free(self) -> bool:
        if self._file or not self._path.exists():
            return True
        file = _LockFile(self._path)
        try:
            return file.try_lock() and self._lease.is_free()
        finally:
            file.close()

    def _displace(self, key: Path, take_over: Callable[[], None] | None) -> None:
        """Notebooks and crashed trainers leave unclosed writers behind in this process."""
        if _HOLDERS.get(key) in (None, self):
            return
        if take_over is None:
            gc.collect()  # A visitor is kept out only by a writer that can still be used.
        elif (holder := _HOLDERS.get(key)) and holder._take_over:
            holder._take_over()

    def _unlock(self) -> None:
        for key in [key for key, holder in _HOLDERS.items() if holder is self]:
            del _HOLDERS[key]
        if self._file:
            self._file.close()
        self._file = self._take_over = None


class _LockFile:
    def __init__(self, path: Path) -> None:
        self._path, self.locked = path, False
        try:
            self._file: BinaryIO = path.open("ab", buffering=0)
        except PermissionError:
            if not (path.exists() and os.access(path.parent, os.W_OK)):
                raise
            self._file = path.open("rb", buffering=0)  # A colleague's file, in a shared directory.
        _OPEN.add(self._file)
        weakref.finalize(self, self._file.close).atexit = False

    def try_lock(self) -> bool:
        """False, with the file closed, if another has the lock. True also if there are no locks."""
        import portalocker  # Slow to import, and readers never need it.

        try:
            portalocker.lock(self._file, portalocker.LOCK_EX | portalocker.LOCK_NB)
        except portalocker.AlreadyLocked:
            self.close()
            return False
        except portalocker.LockException as error:
            code = getattr(error.__cause__, "errno", None)
            if code in (*_NO_LOCKS, errno.EBADF):  # NFS locks only files that are open for writing.
                return True
            self.close()
            raise OSError(code, str(error.__cause__)) from error
        self.locked = True
        return True

    def has_its_name(self) -> bool:
        """If the file was removed or moved by hand, another writer may have locked a new one."""
        try:
            return os.path.samestat(os.fstat(self._file.fileno()), self._path.stat())
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ESTALE):
                raise
            return False

    def close(self) -> None:
        import portalocker

        with_lock, self.locked = self.locked and not self._file.closed, False
        try:
            if with_lock:  # Closing is not enough while a new child still has the descriptor.
                portalocker.unlock(self._file)
        finally:
            self._file.close()


def locks_are_local(path: Path, mounts: Path = Path("/proc/self/mounts")) -> bool:
    """Whether Linux's table of mounts says that other machines may not see a lock on the path."""
    try:
        lines = os.fsdecode(mounts.read_bytes()).splitlines()
    except (FileNotFoundError, PermissionError):
        return False
    longest, local = 0, False
    for line in lines:
        _, escaped, kind, options, *_ = line.split(" ")
        folder = re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), escaped)
        if len(folder) >= longest and f"{path}/".startswith(f"{folder.rstrip('/')}/"):
            longest = len(folder)
            local = bool(_LOCAL_TYPES.fullmatch(kind) or _LOCAL_OPTIONS & set(options.split(",")))
    return local
