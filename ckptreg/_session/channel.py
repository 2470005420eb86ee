"""Messages between rank 0 and each other rank, over a gloo group that only ckptreg uses.

The group needs no device and cannot get mixed up with training's collectives. It carries tagged
sends and receives, since collectives must be issued in one order on all ranks, and a background
save runs beside the main thread's calls.
"""

from __future__ import annotations

import threading
import time
import uuid
from collections.abc import Collection, Iterable, Mapping
from concurrent.futures import Future
from concurrent.futures import TimeoutError as FutureTimeoutError
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ckptreg import _torch_private

_GRACE = 2.0  # Seconds that the connecting thread gets to report its own timeout.
_UNUSED_TAG = 2**31 - 1
# A receiver must know a transfer's size. So the first has this many bytes: the message's length,
# and as much of the message as fits. A second transfer carries any rest.
_HEAD = 2**14


class UnreachableError(Exception):
    """Some ranks have died or have not answered in time. ``ranks`` is empty if it is not known."""

    def __init__(self, ranks: Iterable[int], deadline: float, cause: object = "") -> None:
        super().__init__(str(cause).partition("\n")[0])
        self.ranks, self.timed_out = sorted(ranks), time.monotonic() >= deadline


class Channel:
    """A connection of all ranks. Making one waits for them all. Timeouts are in seconds."""

    def __init__(self, timeout: float) -> None:
        self.is_closed, deadline = False, time.monotonic() + timeout
        # The ranks meet through torch's store, whose calls never return while the process that
        # hosts it is frozen. So they are made on a thread that can be left behind.
        group: Future[Any] = Future()
        threading.Thread(target=_connect, args=[group, deadline], daemon=True).start()
        try:
            self._group = group.result(timeout + _GRACE)
        except (FutureTimeoutError, RuntimeError) as error:
            raise UnreachableError([], deadline, error) from error

    def send(self, ranks: Collection[int], message: bytes, tag: int, timeout: float) -> None:
        """Send one message to each of these ranks."""
        data = bytearray(len(message).to_bytes(8, "little") + message).ljust(_HEAD, b"\0")
        deadline = time.monotonic() + timeout
        for piece in _tensor(data).tensor_split([_HEAD]):
            if len(piece):
                _transfer(self._group.send, dict.fromkeys(ranks, piece), tag, deadline)

    def receive(self, ranks: Collection[int], tag: int, timeout: float) -> list[bytearray]:
        """One message from each of these ranks."""
        heads, deadline = {rank: bytearray(_HEAD) for rank in ranks}, time.monotonic() + timeout
        _transfer(self._group.recv, {r: _tensor(h) for r, h in heads.items()}, tag, deadline)
        ends = {rank: 8 + int.from_bytes(head[:8], "little") for rank, head in heads.items()}
        rests = {rank: bytearray(end - _HEAD) for rank, end in ends.items() if end > _HEAD}
        _transfer(self._group.recv, {r: _tensor(m) for r, m in rests.items()}, tag, deadline)
        return [heads[rank][8 : ends[rank]] + rests.get(rank, b"") for rank in ranks]

    def close(self) -> None:
        """End all transfers with this rank, so that no other rank goes on waiting for it."""
        if self.is_closed:
            return
        self.is_closed = True
        # gloo has no call for this, but it closes all its connections when a wait runs out. So
        # wait for a message that nobody sends. That fails at once where a connection is down.
        for rank in set(range(self._group.size())) - {self._group.rank()}:
            with suppress(UnreachableError):
                self.receive([rank], _UNUSED_TAG, 0)


def _transfer(start: Any, tensors: Mapping[int, torch.Tensor], tag: int, deadline: float) -> None:
    """Start a transfer with each rank, and then wait for them all."""
    started, rank = {}, 0
    try:
        for rank, tensor in tensors.items():
            started[rank] = start([tensor], rank, tag)
        for rank in started:
            started[rank].wait(_time_left(deadline))
    except RuntimeError as error:
        raise UnreachableError([rank], deadline, error) from error


def _tensor(data: bytearray) -> torch.Tensor:
    return torch.frombuffer(data, dtype=torch.uint8)


def _time_left(deadline: float) -> timedelta:
    # gloo counts in whole milliseconds, and takes zero to mean "no limit".
    return timedelta(seconds=max(deadline - time.monotonic(), 0) + 0.002)


def _connect(group: Future[Any], deadline: float) -> None:
    try:
        rank, size = dist.get_rank(), dist.get_world_size()
        c10d: Any = dist  # Its type hints do not export the two classes.
        store = c10d.PrefixStore("ckptreg", _torch_private.default_store())
        name = _join(store, rank, deadline) if rank else _invite(store, size, deadline)
        # Not `new_group`: a call that only some ranks make would spoil the names of later groups.
        own_store = c10d.PrefixStore(name, store)
        group.set_result(c10d.ProcessGroupGloo(own_store, rank, size, _time_left(deadline)))
    except BaseException as error:  # The waiting thread raises it.
        group.set_exception(error)


# torchrun keeps its store when it restarts the workers, with all the keys of the earlier attempt.
# So each rank makes up a token, and trusts only keys that are named after a token of this attempt.


def _invite(store: Any, size: int, deadline: float) -> str:
    """On rank 0: give every rank the new group's name, and wait until all have confirmed it."""
    name, invited, missing = uuid.uuid4().hex, set(), set(range(1, size))
    while missing := {rank for rank in missing if not store.check([f"{name}/joined/{rank}"])}:
        for rank in missing:
            if store.check([key := f"token/{rank}"]):
                token = store.get(key).decode()
                if token not in invited:
                    store.set(f"{token}/group", name)
                    invited.add(token)
        _pause(missing, deadline)
    store.set(f"{name}/complete", "yes")
    return name


def _join(store: Any, rank: int, deadline: float) -> str:
    """On another rank: ask for the group's name, and wait until all ranks have it."""
    token, name = uuid.uuid4().hex, ""
    store.set(f"token/{rank}", token)
    while not (name and store.check([f"{name}/complete"])):
        # Rank 0 may give up on one name and offer another while this rank waits.
        if store.check([key := f"{token}/group"]) and name != (new := store.get(key).decode()):
            name = new
            store.set(f"{name}/joined/{rank}", "yes")
        _pause([] if name else [0], deadline)
    return name


def _pause(missing: Iterable[int], deadline: float) -> None:
    # The store is polled, since its own `wait` would block it for the process's other threads.
    if time.monotonic() >= deadline:
        raise UnreachableError(missing, deadline)
    time.sleep(0.001 + dist.get_world_size() / 5000)
