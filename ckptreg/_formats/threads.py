"""Run calls beside the caller.

Executors refuse work once the interpreter has begun to exit, which is when a last save must finish.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, wait
from typing import Any, TypeVar

Item = TypeVar("Item")
T = TypeVar("T")


def start(function: Callable[..., T], *args: Any) -> Future[T]:
    """Call a function on a new thread, or at once on this one if no thread can be started."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(function(*args))
        except BaseException as error:  # `result()` raises it in the caller's thread.
            future.set_exception(error)

    try:
        threading.Thread(target=run, name="ckptreg-io", daemon=True).start()
    except RuntimeError:  # Python 3.12 starts no thread at exit.
        run()
    return future


def ahead(
    function: Callable[[Item], T], items: Iterable[Item], lanes: int
) -> Generator[T, None, None]:
    """Like ``map``, with up to ``lanes`` calls under way. None outlives the iteration."""
    running: deque[Future[T]] = deque()
    try:
        for item in items:
            if len(running) == lanes:
                yield running[0].result()
                running.popleft()
            running.append(start(function, item))
        while running:
            yield running[0].result()
            running.popleft()
    finally:
        wait(running)


def share(function: Callable[[Item], object], items: list[Item], count: int) -> None:
    """Call a function with each item, on this thread and on others: ``count`` in all."""
    left, failed = iter(items), threading.Event()

    def work() -> None:
        try:
            for item in left:  # Each thread takes the next item that is left.
                if not failed.is_set():
                    function(item)
        except BaseException:
            failed.set()
            raise

    others = [start(work) for _ in range(min(count, len(items)) - 1)]
    try:
        work()
    finally:
        wait(others)
    for other in others:
        other.result()
