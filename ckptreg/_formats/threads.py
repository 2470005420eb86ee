"""Run a call beside the caller.

Executors refuse work once the interpreter has begun to exit, which is when a last save must finish.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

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
