"""One writer to a directory where the operating system cannot lock it.

The lease is a hidden folder of numbered files, and belongs to whoever created the highest number.
A writer takes it by creating the next number, which a conditional write lets only one do. It then
rewrites its own file every few seconds to show that it is alive. No writer touches a higher file
than its own, so one that has lost the lease cannot get it back by accident.
"""

from __future__ import annotations

import gc
import json
import os
import re
import socket
import threading
import time
import uuid
import weakref
from typing import TYPE_CHECKING, NamedTuple

from ckptreg._errors import ConfigError, DirectoryBusyError, NotFoundError, StorageError, logger
from ckptreg._storage import processes

if TYPE_CHECKING:
    from ckptreg._storage.store import Store

LEASE = ".ckptreg.lease"

# Times are counted in beats, the interval at which a holder renews its lease.
_BEAT_SECONDS = 10.0
_TRUSTED = 2  # For this long after a renewal, nobody can have taken the lease.
_LEAST_WATCH = 2.5  # Clocks differ, so even a lease that looks very old is watched for this long.
_EXPIRY = 6
_MOST_FAILURES = 10

_HELD: weakref.WeakValueDictionary[str, Lease] = weakref.WeakValueDictionary()


class _Record(NamedTuple):
    """What a lease file says. One that was caught half written has only the defaults."""

    token: str = ""
    directory: str = ""
    host: str = "an unknown machine"
    machine: str = ""
    pid: int = 0
    started: str = ""
    beat: float = _BEAT_SECONDS
    renewed: float = 0.0
    is_visitor: bool = False
    released: bool = False

    @staticmethod
    def parse(data: bytes) -> _Record:
        try:
            record = _Record(**json.loads(data))
        except (ValueError, TypeError):
            return _Record()
        is_valid = list(map(type, record)) == list(map(type, _Record())) and record.beat > 0
        return record if is_valid else _Record()

    def dump(self) -> bytes:
        return json.dumps(self._asdict()).encode()

    def is_over(self) -> bool:
        """Whether the holder is known to have finished or died."""
        if self.released or self.machine != processes.machine():
            return self.released
        if self.pid != os.getpid():
            return processes.has_ended(self.pid, self.started)
        gc.collect()  # A Checkpointer that was dropped unclosed is in a cycle of references.
        return self.token not in _HELD

    def age(self) -> float:
        """Beats since the last renewal, by this machine's clock."""
        return (time.time() - self.renewed) / self.beat


class Lease:
    def __init__(self, store: Store) -> None:
        # Weak, so that the thread which renews the lease does not keep a dropped store alive.
        self._store: Store = weakref.proxy(store)
        self._mine: _Record | None = None
        self._number = 0
        self._confirmed = (0.0, 0.0)
        self._mutex, self._stop = threading.RLock(), threading.Event()

    @property
    def is_held(self) -> bool:
        """Whether this took the lease and has not released it. A forked copy holds nothing."""
        return self._mine is not None and self._mine.pid == os.getpid()

    def acquire(self, is_visitor: bool, patience: float) -> None:
        """Take the lease, or check that it is still this one's. Else ``DirectoryBusyError``."""
        if self.is_held:
            with self._mutex:
                if self._check():
                    return
            self._forget()
        deadline, failures = time.monotonic() + patience, 0
        while failures < _MOST_FAILURES:
            number, record = self._wait_until_free(is_visitor, deadline)
            if self._take(number, record, is_visitor):
                return
            failures = failures + 1 if self._newest() == (number, record) else 0
            time.sleep(0.1 * failures)
        raise StorageError(
            f"{self._store.locate()} does not list the files that were just written in it, so it "
            "cannot be a run directory. Switch off any cache in its URL or storage_options."
        )

    def confirm(self) -> None:
        """Call before each change. It raises if this writer has lost the lease."""
        if self._mine and self.is_held:
            # The monotonic clock stops while a machine sleeps, and the other may be set back.
            since = max(now - then for now, then in zip(_clocks(), self._confirmed, strict=True))
            if since > _TRUSTED * self._mine.beat:
                self._renew()

    def release(self) -> None:
        if not self.is_held:
            return
        with self._mutex:
            try:
                if self._mine and self._check():
                    self._store.put(_name(self._number), self._mine._replace(released=True).dump())
            except (StorageError, DirectoryBusyError) as error:  # It expires, or has passed on.
                logger.info("The lease was not handed back. %s", error)
            finally:
                self._forget()

    def _wait_until_free(self, is_visitor: bool, deadline: float) -> tuple[int, _Record | None]:
        """Watch the lease until it has ended or expired, and give its last number and record."""
        where = str(self._store.locate())
        first = seen = self._newest()
        since, has_logged = time.monotonic(), False
        while (record := seen[1]) and not record.is_over():
            unchanged = (time.monotonic() - since) / record.beat
            if unchanged >= _EXPIRY or (unchanged >= _LEAST_WATCH and record.age() >= _EXPIRY):
                break
            # On this machine its clock can be trusted, unless the lease was copied from elsewhere.
            is_here = record.machine == processes.machine() and record.directory == where
            is_alive = record.token != "" and (
                seen != first or (is_here and record.age() < _TRUSTED)
            )
            if is_visitor:
                gives_up = is_alive or record.age() < _EXPIRY
            else:
                gives_up = is_alive and not record.is_visitor and time.monotonic() >= deadline
            if gives_up:
                raise DirectoryBusyError(
                    f"Another run, on {record.host}, is writing checkpoints in {where}. Stop it, "
                    "or give this run a directory of its own."
                )
            if not has_logged:
                logger.warning("Waiting to see whether %s still writes in %s.", record.host, where)
            has_logged = True
            time.sleep(record.beat / 40)
            if (now := self._newest()) != seen:
                seen, since = now, time.monotonic()
        return seen

    def _take(self, number: int, previous: _Record | None, is_visitor: bool) -> bool:
        """Try to follow the lease of that number, which was last seen as ``previous``."""
        where, started, beat = str(self._store.locate()), _clocks(), _beat_seconds()
        process = (socket.gethostname(), *processes.current())
        mine = _Record(uuid.uuid4().hex, where, *process, beat, time.time(), is_visitor)
        _HELD[mine.token] = self
        try:
            if not self._store.put(_name(number + 1), mine.dump(), only_if_new=True):
                return False
            # The holder writes and then looks for a successor, and the successor does the reverse.
            # So if a late renewal crosses with this, at least one of the two notices.
            if previous and not previous.released and self._read(number) not in (previous, None):
                self._store.delete(_name(number + 1))
                return False
            numbers = self._numbers()
            if max(numbers, default=0) > number + 1 or self._read(number + 1) != mine:
                return False
            self._mine, self._number, self._confirmed = mine, number + 1, started
        finally:
            if self._mine is not mine:
                del _HELD[mine.token]
        self._start_renewing(beat)
        for old in numbers - {self._number}:
            try:
                self._store.delete(_name(old))
            except StorageError as error:  # Some buckets let a job write, but never delete.
                logger.info("An old lease stays. %s", error)
                break
        return True

    def _check(self) -> bool:
        """Raise if another writer has the lease. False if it was removed, and nobody has it."""
        number, record = self._newest()
        if record is None:
            return False
        if self._mine and number == self._number and record.token in (self._mine.token, ""):
            return True
        self._confirmed = (0.0, 0.0)
        raise DirectoryBusyError(
            f"Another run, on {record.host}, has taken over {self._store.locate()}, so this one "
            "may no longer write there. That happens once a run has been suspended or cut off "
            "for a minute. Stop this run, or give it a directory of its own."
        )

    def _renew(self) -> None:
        with self._mutex:
            started = _clocks()
            if self._mine and self._check():
                self._mine = self._mine._replace(renewed=time.time())
                self._store.put(_name(self._number), self._mine.dump())
                self._check()
                self._confirmed = started

    def _start_renewing(self, beat: float) -> None:
        self._mutex, self._stop = threading.RLock(), threading.Event()
        arguments = (weakref.ref(self), self._stop, beat)
        try:
            threading.Thread(target=Lease._keep_alive, args=arguments, daemon=True).start()
        except RuntimeError:  # Python 3.12 starts no thread at exit.
            logger.debug("The lease is renewed only before each change.")

    @staticmethod
    def _keep_alive(reference: weakref.ref[Lease], stop: threading.Event, beat: float) -> None:
        while not stop.wait(beat) and (lease := reference()):
            try:
                lease._renew()
            except (DirectoryBusyError, ReferenceError):  # The next change reports the loss.
                return
            except StorageError as error:
                logger.warning("The lease was not renewed, and will be tried again. %s", error)
            del lease

    def _forget(self) -> None:
        self._stop.set()
        if self._mine:
            _HELD.pop(self._mine.token, None)
        self._mine = None

    def _newest(self) -> tuple[int, _Record | None]:
        missing = 0
        while (number := max(self._numbers(), default=0)) != missing:
            if record := self._read(number):
                return number, record
            missing = number  # Its successor has just deleted it.
        return number, None

    def _numbers(self) -> set[int]:
        names = (name.removeprefix(".") for name in self._store.list(LEASE))
        return {int(name) for name in names if name.isdecimal()}

    def _read(self, number: int) -> _Record | None:
        try:
            return _Record.parse(self._store.read(_name(number)))
        except NotFoundError:
            return None


def _name(number: int) -> str:
    return f"{LEASE}/.{number}"


def _clocks() -> tuple[float, float]:
    return time.monotonic(), time.time()


def _beat_seconds() -> float:
    text = os.environ.get("CKPTREG_LEASE_SECONDS") or str(_EXPIRY * _BEAT_SECONDS)
    if not (re.fullmatch(r"\d*\.?\d+(e-?\d)?", text) and float(text) > 0):
        raise ConfigError(f"CKPTREG_LEASE_SECONDS must be a positive number, not {text!r}.")
    return float(text) / _EXPIRY
