"""Agreement between ranks: every rank reports to rank 0, and all get the same answer or error."""

from __future__ import annotations

import os
import pickle
import sys
import threading
import time
import zlib
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeVar, cast
from weakref import WeakKeyDictionary

from ckptreg import _errors
from ckptreg._errors import CheckpointError, ConfigError, warn

if TYPE_CHECKING:
    from ckptreg._session.channel import Channel, UnreachableError

T = TypeVar("T")
R = TypeVar("R")

_LONGEST_TIMEOUT = 1e8  # Seconds. gloo's clock overflows on an endless one.
_HINT_AFTER = 60.0  # Seconds of waiting in a first call after which rank 0 says what it waits for.
_WAIT_FOR_LAUNCHER = 5.0  # Seconds.
_SAME_CALLS = (
    "Every rank must make the same calls in the same order. To save on rank 0 alone, or for any "
    "Checkpointer that one process uses by itself, pass distributed=False."
)


class Ranks:
    """One process. Its methods are plain calls, and exceptions pass through.

    A ``topic`` names an exchange, such as ``save.write``. All ranks must go through the same
    topics in the same order. Messages show the part before any dot, which is the public call.
    """

    rank, size = 0, 1

    def agree(self, topic: str, local: Callable[[], T], lead: Callable[[list[T]], R]) -> R:
        """Run ``local`` on every rank, then ``lead`` on rank 0 with their results in rank order.

        Every rank gets the result of ``lead``. An error in either is raised on every rank.
        """
        return lead([local()])

    def together(self, topic: str, local: Callable[[], T]) -> T:
        """Run ``local`` on every rank, and go on only if it succeeds on all."""
        results: list[T] = []
        self.agree(topic, lambda: results.append(local()), lambda _: None)
        return results[0]

    def apart(self, name: str) -> Ranks:
        """The same ranks, for a series of steps that may run beside other calls, on any thread."""
        return self

    def give_up(self) -> None:
        """Have the other ranks raise in their next step, without waiting for them to reach it."""


def world_size() -> int:
    dist = sys.modules.get("torch.distributed")  # Without torch there is no process group.
    return dist.get_world_size() if dist and dist.is_available() and dist.is_initialized() else 1


def current(*, distributed: bool, timeout: float) -> Ranks:
    if not distributed or world_size() == 1:
        return Ranks()
    if not (isinstance(timeout, int | float) and timeout > 0):
        raise ConfigError(f"timeout must be a number of seconds above 0, not {timeout!r}.")
    dist = sys.modules["torch.distributed"]
    world = _WORLDS.setdefault(dist.group.WORLD, _World(dist.get_rank(), dist.get_world_size()))
    return _Connected(world, min(timeout, _LONGEST_TIMEOUT))


@dataclass
class _World:
    """What all the Checkpointers of a process share, for as long as its process group lasts."""

    rank: int
    size: int
    channel: Channel | None = None
    calls_met: set[str] = field(default_factory=set)
    lock: threading.RLock = field(default_factory=threading.RLock)


_WORLDS: WeakKeyDictionary[Any, _World] = WeakKeyDictionary()


@dataclass
class _Failure:
    """An error in a form that can be sent."""

    kind: type[CheckpointError]
    message: str
    errno: int | None = None

    @classmethod
    def of(cls, error: BaseException, rank: int) -> _Failure:
        if not isinstance(error, CheckpointError):
            return cls(CheckpointError, f"On rank {rank}: {error!r}")
        # A plugin's subclass may not be importable elsewhere, or may take other arguments.
        kind = next(kind for kind in type(error).__mro__ if kind.__module__ == _errors.__name__)
        return cls(kind, f"On rank {rank}: {error}", getattr(error, "errno", None))

    def error(self) -> CheckpointError:
        error = self.kind(self.message)
        if isinstance(error, OSError):
            error.errno = self.errno
        return error


class _Connected(Ranks):
    """All the ranks of a job."""

    def __init__(self, world: _World, timeout: float, name: str | None = None) -> None:
        self.rank, self.size = world.rank, world.size
        self._world, self._timeout = world, timeout
        self._tag = 0 if name is None else 1 + zlib.crc32(name.encode()) // 4
        self._lock = world.lock if name is None else threading.RLock()
        # A series of steps stays on its channel, since only a public call may make a new one.
        self._fixed = None if name is None else world.channel

    def apart(self, name: str) -> Ranks:
        return _Connected(self._world, self._timeout, name)

    def give_up(self) -> None:
        if self._world.channel:
            self._world.channel.close()

    def agree(self, topic: str, local: Callable[[], T], lead: Callable[[list[T]], R]) -> R:
        causes: list[BaseException] = []  # This rank's own error, raised once the others know it.

        def attempt(work: Callable[[], Any], *, sent: bool = True) -> tuple[Any, bytes]:
            try:
                result = work()
                return result, pickle.dumps((topic, result)) if sent else b""
            except BaseException as error:
                causes.append(error)
                failure = _Failure.of(error, self.rank)
                return failure, pickle.dumps((topic, failure))

        mine, report = attempt(local, sent=self.rank > 0)
        with self._lock, self._talking(topic) as channel:
            if self.rank:
                channel.send([0], report, self._tag, self._timeout)
                outcome = self._receive(channel, [0])[0][1]
            else:
                others = range(1, self.size)
                with self._hinting(topic):
                    reports = [(topic, mine), *self._receive(channel, others)]
                failure, results = _first_failure(reports), [result for _, result in reports]
                outcome, answer = attempt(lambda: failure or lead(results))
                channel.send(others, answer, self._tag, self._timeout)
        if not isinstance(outcome, _Failure):
            return cast(R, outcome)
        # If several ranks have failed, all raise the first one's error, so all go on alike.
        cause = next(iter(causes), None)
        if cause and (outcome == _Failure.of(cause, self.rank) or not isinstance(cause, Exception)):
            raise cause
        raise outcome.error() from cause

    def _receive(self, channel: Channel, ranks: Collection[int]) -> list[tuple[str, Any]]:
        messages = channel.receive(ranks, self._tag, self._timeout)
        # They come from this job's own processes, as in torch's `all_gather_object`.
        return [pickle.loads(message) for message in messages]  # noqa: S301

    @contextmanager
    def _talking(self, topic: str) -> Iterator[Channel]:
        """The channel, which is closed if the exchange ends halfway. The other ranks see that."""
        from ckptreg._session.channel import Channel, UnreachableError  # It imports torch.

        world, channel = self._world, self._fixed or self._world.channel
        try:
            if channel is None or (channel.is_closed and not self._fixed):
                with self._hinting(topic):
                    channel = world.channel = Channel(self._timeout)
            yield channel
            world.calls_met.add(_call(topic))
        except BaseException as error:
            if channel:
                channel.close()
            if isinstance(error, UnreachableError):
                if not error.timed_out and "TORCHELASTIC_RUN_ID" in os.environ:
                    # torchrun reports the first failure that it sees as the cause, and then ends
                    # the other ranks. That should be the rank that died, and not this one.
                    time.sleep(min(_WAIT_FOR_LAUNCHER, self._timeout))
                raise self._lost(topic, error) from error
            raise

    @contextmanager
    def _hinting(self, topic: str) -> Iterator[None]:
        """Say what a long first wait is for: the other ranks may never make this call at all."""
        if self.rank or _call(topic) in self._world.calls_met:
            yield
            return
        hint = f"Rank 0 is still waiting for the other ranks to call {_call(topic)}. {_SAME_CALLS}"
        timer = threading.Timer(_HINT_AFTER, warn, [hint])
        timer.start()
        try:
            yield
        finally:
            timer.cancel()

    def _lost(self, topic: str, error: UnreachableError) -> CheckpointError:
        whom = " and ".join(f"rank {rank}" for rank in error.ranks[:3]) or "the other ranks"
        if error.timed_out:
            return CheckpointError(
                f"Rank {self.rank} waited {self._timeout:g} s for {whom} in {_call(topic)}. If a "
                f"rank is only slow, raise timeout. {_SAME_CALLS}"
            )
        return CheckpointError(
            f"Rank {self.rank} lost touch with {whom} in {_call(topic)}: {error}. A rank has died "
            f"or has given up waiting, and its log says why. {_SAME_CALLS}"
        )


def _first_failure(reports: list[tuple[str, Any]]) -> _Failure | None:
    first = reports[0][0]
    for rank, (topic, _) in enumerate(reports):
        if topic != first:
            where = f"Rank 0 is in {_call(first)} while rank {rank} is in {_call(topic)}."
            return _Failure(ConfigError, f"{where} {_SAME_CALLS}")
    return next((result for _, result in reports if isinstance(result, _Failure)), None)


def _call(topic: str) -> str:
    """The public call that a topic such as ``save.write`` is a part of."""
    return f"{topic.partition('.')[0]}()"
