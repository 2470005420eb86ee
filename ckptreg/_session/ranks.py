"""Agreement between ranks, through torch's key-value store.

Not through collectives: the store needs no device, works from a background thread, cannot get
mixed up with training's own collectives, and lets rank 0 find out that it is calling alone.
"""

from __future__ import annotations

import pickle
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch.distributed as dist

from ckptreg import _torch_private
from ckptreg._errors import CheckpointError, ConfigError, warn

T = TypeVar("T")
R = TypeVar("R")

_FIRST_WAIT = 20.0  # Seconds that rank 0 gives the others to show that they make this call too.
_KEPT_ROUNDS = 16


class Ranks:
    """One process. ``agree`` and ``share`` are plain calls, and exceptions pass through."""

    rank, size = 0, 1

    def agree(self, topic: str, local: Callable[[], T], lead: Callable[[list[T | None]], R]) -> R:
        """Run ``local`` on every rank, then ``lead`` on rank 0 with all results. All get its.

        An error in either is raised on every rank. A rank that never calls counts as None.
        """
        return lead([local()])

    def share(self, topic: str, lead: Callable[[], R]) -> R:
        """Run ``lead`` on rank 0. Every rank gets its result or its error."""
        return lead()

    def together(self, topic: str, local: Callable[[], T]) -> T:
        """Run ``local`` on every rank, and go on only if it succeeds on all."""
        results: list[T] = []
        self.agree(topic, lambda: results.append(local()), lambda _: None)
        return results[0]

    def expect_all(self, call: str) -> None:
        """Wait in full for every rank in this call, which rank 0 cannot make alone."""

    def group(self) -> Any:
        """A process group of ckptreg's own, for ``torch.distributed.checkpoint``."""
        if dist.is_initialized() and dist.get_world_size() > 1:
            raise ConfigError("Sharded state is saved by all ranks, so distributed must be True.")
        return None


def current(*, distributed: bool, timeout: float) -> Ranks:
    if distributed and dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
        world = dist.group.WORLD
        if world not in _WORLDS:
            _WORLDS[world] = _World()
        _WORLDS[world].timeout = timeout
        return _WORLDS[world]
    return Ranks()


@dataclass
class _Failure:
    kind: type[CheckpointError]
    message: str

    @classmethod
    def of(cls, error: BaseException, rank: int) -> _Failure:
        if isinstance(error, CheckpointError) and type(error).__module__ == "ckptreg._errors":
            return cls(type(error), f"On rank {rank}: {error}")
        return cls(CheckpointError, f"On rank {rank}: {error!r}")


class _World(Ranks):
    """All the ranks. Calls are paired by how many of the same topic came before, in any object."""

    def __init__(self) -> None:
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.timeout = 0.0
        self._store = _torch_private.default_store()
        self._rounds: Counter[str] = Counter()
        self._joined: dict[str, bool] = {}
        self._group: Any = None

    def agree(self, topic: str, local: Callable[[], T], lead: Callable[[list[T | None]], R]) -> R:
        mine: T | _Failure
        cause: BaseException | None = None
        try:
            mine = local()
        except BaseException as error:  # Raised below, once the others have been told.
            mine, cause = _Failure.of(error, self.rank), error

        def leading() -> R | _Failure:
            results: list[Any] = [mine, *self._gather(topic)]
            return next((r for r in results if isinstance(r, _Failure)), None) or lead(results)

        if self.rank:
            self._set(f"{topic}/{self._rounds[topic] + 1}/{self.rank}", mine)
        outcome = self._outcome(topic, leading)
        if cause is not None and (outcome == mine or not isinstance(outcome, _Failure)):
            raise cause
        if isinstance(outcome, _Failure):
            raise outcome.kind(outcome.message) from cause
        return outcome

    def share(self, topic: str, lead: Callable[[], R]) -> R:
        outcome = self._outcome(topic, lead)
        if isinstance(outcome, _Failure):
            raise outcome.kind(outcome.message)
        return outcome

    def expect_all(self, call: str) -> None:
        self._joined[call] = True

    def group(self) -> Any:
        if self._group is None:
            self._group = dist.new_group(backend="gloo")
        return self._group

    def _outcome(self, topic: str, lead: Callable[[], R | _Failure]) -> R | _Failure:
        self._rounds[topic] += 1
        key = f"{topic}/{self._rounds[topic]}"
        if self.rank:
            if not self._arrives([key], self.timeout):
                raise self._timed_out(topic, "rank 0")
            outcome: R | _Failure = self._get(key)
            self._set(f"{key}/read/{self.rank}", None)
            return outcome
        try:
            outcome = lead()
        except BaseException as error:
            self._publish(topic, _Failure.of(error, 0))
            raise
        self._publish(topic, outcome)
        return outcome

    def _publish(self, topic: str, outcome: object) -> None:
        number = self._rounds[topic]
        self._set(f"{topic}/{number}", outcome)
        read = [f"{topic}/{number}/read/{rank}" for rank in range(1, self.size)]
        # The store may live in this process, which must not exit before the others have read.
        if self._joined.get(_family(topic)) and self._arrives(read, self.timeout):
            self._forget([*read, f"{topic}/{number}"])
        elif number > _KEPT_ROUNDS:
            self._forget([f"{topic}/{number - _KEPT_ROUNDS}"])

    def _gather(self, topic: str) -> list[Any]:
        family, number = _family(topic), self._rounds[topic]
        keys = [f"{topic}/{number}/{rank}" for rank in range(1, self.size)]
        joined = self._joined.get(family)
        if joined is False and number > 1:  # They may only have been late last time.
            joined = self._arrives([f"{topic}/{number - 1}/1"], 0)
        patience = self.timeout if joined else 0 if joined is False else _FIRST_WAIT
        self._joined[family] = self._arrives(keys, min(patience, self.timeout))
        if self._joined[family]:
            results = [self._get(key) for key in keys]
            self._forget(keys)
            return results
        if joined:
            raise self._timed_out(topic, "every rank")
        if joined is None:
            warn(
                f"Not every rank has called {family}(), so rank 0 goes on without the others and "
                "their generators' state. If that is meant, pass distributed=False."
            )
        return [None] * len(keys)

    def _arrives(self, keys: list[str], seconds: float) -> bool:
        deadline, pause = time.monotonic() + seconds, 1e-4
        while not self._ask("check", [f"ckptreg/{key}" for key in keys]):
            if time.monotonic() >= deadline:
                return False
            time.sleep(pause)  # Polling, since a blocked `wait` would hold the store's one socket.
            pause = min(pause * 1.3, 0.01)
        return True

    def _set(self, key: str, value: object) -> None:
        self._ask("set", f"ckptreg/{key}", pickle.dumps(value))

    def _get(self, key: str) -> Any:
        # From this job's own processes, as with torch's `all_gather_object`; never from a file.
        return pickle.loads(self._ask("get", f"ckptreg/{key}"))  # noqa: S301

    def _forget(self, keys: list[str]) -> None:
        for key in keys:
            self._ask("delete_key", f"ckptreg/{key}")

    def _ask(self, method: str, *arguments: Any) -> Any:
        try:
            return getattr(self._store, method)(*arguments)
        except RuntimeError as error:
            raise CheckpointError(f"Lost touch with the other ranks: {error}") from error

    def _timed_out(self, topic: str, whom: str) -> CheckpointError:
        return CheckpointError(
            f"Rank {self.rank} waited {self.timeout:g} s for {whom} in {_family(topic)}(). Every "
            "rank must make the same calls; for one that works alone, pass distributed=False."
        )


def _family(topic: str) -> str:
    """The public call that a topic such as ``save.write`` is a part of."""
    return topic.partition(".")[0]


_WORLDS: WeakKeyDictionary[Any, _World] = WeakKeyDictionary()
