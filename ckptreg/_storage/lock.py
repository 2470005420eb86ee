"""One writer to a directory. The operating system holds the lock, so it dies with its process."""

from __future__ import annotations

import errno
import os
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from ckptreg._errors import DirectoryBusyError, warn

if TYPE_CHECKING:
    import filelock

_PATIENCE = 2.0  # Seconds. Another process may only be tidying up, or looking.
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP, errno.EOPNOTSUPP)

# Locks are the process's, so this is too. A forked child holds none of its parent's.
_HOLDERS: weakref.WeakValueDictionary[tuple[int, Path], DirectoryLock] = (
    weakref.WeakValueDictionary()
)


class DirectoryLock:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._lock: filelock.BaseFileLock | None = None
        self._inode: int | None = None
        self._take_over: Callable[[], None] | None = None

    def acquire(self, take_over: Callable[[], None] | None, patience: float) -> None:
        key = (os.getpid(), self._path.resolve())
        holder = _HOLDERS.get(key)
        if holder is self and self._inode == self._present():
            return
        if take_over and holder is not None and holder is not self and holder._take_over:
            holder._take_over()  # Notebooks and crashed trainers leave unclosed ones behind.
        self.release()
        self._lock = self._try(patience + _PATIENCE)
        if self._lock is None:
            raise DirectoryBusyError(
                f"Another run is writing checkpoints in {self._path.parent}. Stop it, or give "
                "this run a directory of its own."
            )
        if not self._lock.is_locked:
            warn(f"The file system of {self._path.parent} has no locks to refuse a second writer.")
        self._inode, self._take_over, _HOLDERS[key] = self._present(), take_over, self

    def release(self) -> None:
        for key in [key for key, holder in _HOLDERS.items() if holder is self]:
            del _HOLDERS[key]
        if self._lock is not None:
            self._lock.release()
        self._lock, self._take_over = None, None

    def is_free(self) -> bool:
        if self._lock is not None or not self._path.exists():
            return True
        if lock := self._try(0):
            lock.release()
        return lock is not None

    def _present(self) -> int | None:
        """Which file has the lock's name. If it was removed by hand, another writer may have it."""
        try:
            return self._path.stat().st_ino
        except FileNotFoundError:
            return None

    def _try(self, seconds: float) -> filelock.BaseFileLock | None:
        import filelock  # Slow to import, and readers never need it.

        # A soft lock would outlive a writer that died on another machine, and block its requeue.
        lock = filelock.FileLock(self._path, thread_local=False, fallback_to_soft=False)
        try:
            lock.acquire(timeout=seconds)
        except filelock.Timeout:
            return None
        except OSError as error:
            if error.errno not in _NO_LOCKS:
                raise
        return lock
