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
import socket
import threading
import time
import uuid
import weakref
from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING

from ckptreg._errors import ConfigError, DirectoryBusyError, NotFoundError, StorageError, logger
from ckptreg._storage.processes import Process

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


@dataclass(frozen=True)
class _Record:
    """What a lease file says. One that was caught half written has only the defaults."""

    token: str = ""
    directory: str = ""
    host: str = "an unknown machine"
    process: Process | None = None
    beat: float = _BEAT_SECONDS
    renewed: float | None = None
    released: bool = False

    @staticmethod
    def parse(data: bytes) -> _Record:
        try:
            fields = json.loads(data)
            record = _Record(
                str(fields["token"]),
                str(fields["directory"]),
                str(fields["host"]),
                Process(*fields["process"]),
                float(fields["beat"]),
                float(fields["renewed"]),
                bool(fields["released"]),
            )
        except (ValueError, TypeError, KeyError):
            return _Record()
        return record if record.beat > 0 else _Record()

    def dump(self) -> bytes:
        return json.dumps(asdict(self)).encode()

    def is_over(self) -> bool:
        """Whether the holder is known to have finished or died."""
        if self.released or self.process is None:
            return self.released
        if self.process == Process.current():
            gc.collect()  # A Checkpointer that was dropped unclosed is in a cycle of references.
            return self.token not in _HELD
        return self.process.has_ended()

    def age(self) -> float:
        """Beats since the last renewal, by this machine's clock."""
        return 0 if self.renewed is None else (time.time() - self.renewed) / self.beat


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
        return self._mine is not None and self._mine.process == Process.current()

    def acquire(self, patience: float) -> None:
        """Take the lease, or check that it is still this one's. Else ``DirectoryBusyError``."""
        if self.is_held:
            with self._mutex:
                if self._check():
                    return
            self._forget()
        deadline = time.monotonic() + patience
        failures = 0
        while failures < _MOST_FAILURES:
            number, record = self._newest()
            if record and not record.is_over():
                record = self._outlast(number, record, deadline)
                if record is None:
                    continue
            if self._take(number, record):
                return
            failures = failures + 1 if self._newest() == (number, record) else 0
            time.sleep(0.1 * failures)
        raise StorageError(
            f"{self._store.locate()} does not list the files that were just written in it, so it "
            "cannot be a run directory. Switch off any cache in its URL or storage_options."
        )

    def confirm(self) -> None:
        """Call before each change. It raises if this writer has lost the lease."""
        if self.is_held:
            # The monotonic clock stops while a machine sleeps, and the other may be set back.
            since = max(now - then for now, then in zip(_clocks(), self._confirmed, strict=True))
            if self._mine and since > _TRUSTED * self._mine.beat:
                self._renew()

    def release(self) -> None:
        if not self.is_held:
            return
        with self._mutex:
            try:
                if self._mine and self._check():
                    record = replace(self._mine, released=True)
                    self._store.put(_name(self._number), record.dump())
            except (StorageError, DirectoryBusyError) as error:  # It expires, or has passed on.
                logger.info("The lease was not handed back. %s", error)
            finally:
                self._forget()

    def is_free(self) -> bool:
        record = None if self.is_held else self._newest()[1]
        return record is None or record.is_over()

    def _outlast(self, number: int, record: _Record, deadline: float) -> _Record | None:
        """Watch another's lease. Return it once it has expired, or None once it has changed."""
        where, start = self._store.locate(), time.monotonic()
        busy = DirectoryBusyError(
            f"Another run, on {record.host}, is writing checkpoints in {where}. Stop it, or give "
            "this run a directory of its own."
        )
        # The holder runs on this machine, and the lease was not copied here from elsewhere.
        local = record.process and record.process.is_local() and record.directory == str(where)
        if local and record.age() < _TRUSTED:
            if start >= deadline:
                raise busy
            time.sleep(record.beat / 40)
            return None
        logger.warning(
            "Waiting to see whether the run on %s still writes in %s.", record.host, where
        )
        while True:
            time.sleep(record.beat / 10)
            watched = (time.monotonic() - start) / record.beat
            if (now := self._newest()) != (number, record):
                if now[1] and not now[1].is_over() and time.monotonic() >= deadline:
                    raise busy
                return None
            if watched >= _EXPIRY or (watched >= _LEAST_WATCH and record.age() >= _EXPIRY):
                return record

    def _take(self, number: int, previous: _Record | None) -> bool:
        """Try to follow the lease of that number, which was last seen as ``previous``."""
        where, started = str(self._store.locate()), _clocks()
        beat = _beat_seconds()
        host, process = socket.gethostname(), Process.current()
        mine = _Record(uuid.uuid4().hex, where, host, process, beat, time.time())
        _HELD[mine.token] = self
        try:
            self._store.put(_name(number + 1), mine.dump(), only_if_new=True)
            # The holder writes and then looks for a successor, and the successor does the reverse.
            # So if a late renewal crosses with this, at least one of the two notices.
            if previous and not previous.released and self._read(number) not in (previous, None):
                self._store.delete(_name(number + 1))
                return False
            numbers = self._numbers()
            if max(numbers, default=0) > number + 1 or self._read(number + 1) != mine:
                return False
            self._mine, self._number, self._confirmed = mine, number + 1, started
        except FileExistsError:
            return False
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
                self._mine = replace(self._mine, renewed=time.time())
                self._store.put(_name(self._number), self._mine.dump())
                self._check()
                self._confirmed = started

    def _start_renewing(self, beat: float) -> None:
        self._mutex, self._stop = threading.RLock(), threading.Event()
        arguments = (weakref.ref(self), self._stop, beat)
        try:
            threading.Thread(
                None, Lease._keep_alive, "ckptreg-lease", arguments, daemon=True
            ).start()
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
    text = os.environ.get("CKPTREG_LEASE_SECONDS")
    try:
        if 0 < (seconds := float(text or _EXPIRY * _BEAT_SECONDS)) < float("inf"):
            return seconds / _EXPIRY
        raise ValueError(text)
    except ValueError:
        raise ConfigError(
            f"CKPTREG_LEASE_SECONDS must be a positive number, not {text!r}."
        ) from None
