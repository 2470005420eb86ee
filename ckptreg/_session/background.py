"""One write in flight at a time, whose error is never lost."""

from __future__ import annotations

import atexit
import concurrent.futures.thread  # Its exit hook must be registered first, so that it runs last.
import multiprocessing
import os
import sys
import threading
import traceback
from collections.abc import Callable
from typing import Any, NamedTuple

# Each `Background` that has a write in flight, or an error that has not been raised yet.
_UNFINISHED: set[Background] = set()


class _Write(NamedTuple):
    # Not `Thread.join`: once a Ctrl-C has interrupted that, the thread passes for finished.
    outcome: concurrent.futures.Future[None]
    thread: threading.Thread
    process: int


class Background:
    """Runs the writes of one ``Checkpointer`` on a thread."""

    def __init__(self, directory: str) -> None:
        self._directory = directory
        self._write: _Write | None = None

    def start(self, job: Callable[[], object]) -> None:
        outcome: concurrent.futures.Future[None] = concurrent.futures.Future()
        thread = threading.Thread(target=self._run, args=[job, outcome], name="ckptreg")
        try:
            self._write = _Write(outcome, thread, os.getpid())
            _UNFINISHED.add(self)
            thread.start()
        except BaseException:
            outcome.cancel()  # Unless it has begun, in which case it is waited for as usual.
            raise

    def _run(self, job: Callable[[], object], outcome: concurrent.futures.Future[None]) -> None:
        if not outcome.set_running_or_notify_cancel():
            return
        try:
            job()
        except BaseException as error:  # `wait` raises it.
            outcome.set_exception(error)
        else:
            _UNFINISHED.discard(self)
            outcome.set_result(None)

    @property
    def is_this_thread(self) -> bool:
        """Whether the caller is a hook that the write has called."""
        return self._write is not None and self._write.thread is threading.current_thread()

    def join(self) -> BaseException | None:
        """Wait for the write, and give its error, which ``wait`` will still raise."""
        write = self._write
        if write is None or write.outcome.cancelled():
            return None
        # Neither a hook that the write calls nor a forked worker has anything to wait for.
        if self.is_this_thread or write.process != os.getpid():
            return None
        return write.outcome.exception()

    def join_all(self) -> None:
        """Also wait for any unclosed writer of the same directory in this process."""
        for other in list(_UNFINISHED):
            if other._directory == self._directory:
                other.join()

    def wait(self) -> None:
        if (error := self.join()) is not None:
            self._write = None
            _UNFINISHED.discard(self)
            raise error


@atexit.register
def _finish_at_exit() -> None:
    for background in list(_UNFINISHED):
        if (error := background.join()) is not None:
            _UNFINISHED.discard(background)
            traceback.print_exception(error)
            _fail_the_exit()


def _fail_the_exit() -> None:
    if multiprocessing.parent_process():  # Its status is settled already, and it is about to end.
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
        os._exit(1)
    sys.stderr = _FailsLastFlush(sys.stderr)


class _FailsLastFlush:
    """Makes the process exit with status 120, which Python documents for a failed last flush.

    An exit handler has no other way to change the status, short of ``os._exit``. That would skip
    the program's own handlers, and lose what its open files have buffered.
    """

    def __init__(self, stream: Any) -> None:
        self._stream, self._is_last = stream, sys.is_finalizing

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def flush(self) -> None:
        self._stream.flush()
        if self._is_last():
            raise OSError("a background save has failed")


# Python shuts its executors down before it waits for threads or calls `atexit`, and an upload needs
# them to look up its host. Only this private hook comes earlier, and runs in a forked process too.
threading._register_atexit(_finish_at_exit)  # type: ignore[attr-defined]
