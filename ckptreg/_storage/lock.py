"""One writer to a directory on a disk.

The operating system holds the lock, so it ends with its process. Where there are no locks, or they
do not reach other machines, the writer takes a lease as well. A visitor, such as a tool, takes the
same lock, and puts a file beside it that tells a run to wait instead of giving up.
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

from ckptreg._errors import DirectoryBusyError, logger, tolerating
from ckptreg._storage.lease import LEASE, Lease

_VISIT = ".ckptreg.visit"
_PATIENCE = 2.0  # Seconds. The holder may be a visitor that has not yet said so.
# How a mount says that it lacks a call. NFS gives EBADF for a lock on a read-only descriptor.
NO_SUCH_FEATURE = (errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EBADF)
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
        self._path, self._visit, self._lease = path, path.with_name(_VISIT), lease
        self._key = path
        self._file: BinaryIO | None = None
        self._is_locked = False
        self._take_over: Callable[[], None] | None = None

    def acquire(self, take_over: Callable[[], None] | None, patience: float) -> None:
        """See ``Store.claim``."""
        if not self._is_held():
            self._unlock()
            self._key = self._path.resolve()
            try:
                self._lock(take_over, patience)
            except BaseException:
                self._unlock()
                raise
        elif self._lease.is_held:
            self._lease.acquire(take_over is None, patience)

    def release(self) -> None:
        try:
            self._lease.release()
        finally:
            self._unlock()

    def _lock(self, take_over: Callable[[], None] | None, patience: float) -> None:
        is_visitor = take_over is None
        # Notebooks and crashed trainers leave unclosed writers behind in this process.
        if is_visitor and self._key in _HOLDERS:
            gc.collect()  # Only a writer that can still be used keeps a visitor out.
        elif displace := getattr(_HOLDERS.get(self._key), "_take_over", None):
            displace()
        since, has_logged = time.monotonic(), False
        while not self._try_lock():
            if not is_visitor and self._visit.exists():
                if not has_logged:
                    logger.warning("Waiting for a tool that is at work in %s.", self._path.parent)
                since, has_logged = time.monotonic(), True
            elif is_visitor or time.monotonic() - since >= patience + _PATIENCE:
                raise DirectoryBusyError(
                    f"Another run is writing checkpoints in {self._path.parent}. Stop it, or give "
                    "this run a directory of its own."
                )
            time.sleep(0.05)
        self._take_over, _HOLDERS[self._key] = take_over, self
        if self._visit.exists():  # A visitor was killed.
            self._visit.unlink(missing_ok=True)
        if is_visitor:
            self._visit.touch()
        # A lease that is there already shows that locks do not work for some other writer.
        if (
            not self._is_locked
            or locks_are_local(self._key)
            or self._path.with_name(LEASE).exists()
        ):
            self._lease.acquire(is_visitor, patience)

    def _try_lock(self) -> bool:
        """False if another has the lock. True also if this file system has no locks."""
        import portalocker  # Slow to import, and readers never need it.

        # In a shared directory, the file may be a colleague's.
        read_only = self._path.exists() and not os.access(self._path, os.W_OK)
        self._file = self._path.open("rb" if read_only else "ab", buffering=0)
        _OPEN.add(self._file)
        try:
            portalocker.lock(self._file, portalocker.LOCK_EX | portalocker.LOCK_NB)
            self._is_locked = True
        except portalocker.AlreadyLocked:
            self._unlock()
            return False
        except portalocker.LockException as error:
            code = getattr(error.__cause__, "errno", None)
            if code not in (*NO_SUCH_FEATURE, errno.ENOLCK):
                raise OSError(code, str(error.__cause__)) from error
        weakref.finalize(self, self._file.close).atexit = False
        return True

    def _is_held(self) -> bool:
        """False also if the file was removed or moved, since another may have locked a new one."""
        if self._file and not self._file.closed:
            with tolerating(errno.ENOENT, errno.ESTALE):
                return os.path.samestat(os.fstat(self._file.fileno()), self._path.stat())
        return False

    def _unlock(self) -> None:
        file, was_locked, was_visitor = self._file, self._is_locked, self._take_over is None
        self._file, self._is_locked, self._take_over = None, False, None
        if file is None or file.closed:  # A fork closes it in the child.
            return
        import portalocker

        with file:
            if _HOLDERS.get(self._key) is self:
                del _HOLDERS[self._key]
                if was_visitor:
                    self._visit.unlink(missing_ok=True)
            if was_locked:  # Closing is not enough while a new child still has the descriptor.
                portalocker.unlock(file)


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
