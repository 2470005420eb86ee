"""One write in flight at a time, whose error is never lost."""

from __future__ import annotations

import atexit
import threading
from collections.abc import Callable

# Those with a write in flight, or with an error that nobody has been given yet.
_UNFINISHED: set[Background] = set()


class Background:
    def __init__(self, directory: str) -> None:
        self._directory = directory
        self._thread: threading.Thread | None = None
        self._error: BaseException | None = None

    def start(self, job: Callable[[], object]) -> None:
        # Not a daemon, so a normal exit waits for it.
        self._thread = threading.Thread(target=self._run, args=[job], name="ckptreg", daemon=False)
        _UNFINISHED.add(self)
        self._thread.start()

    def _run(self, job: Callable[[], object]) -> None:
        try:
            job()
        except BaseException as error:  # `wait` raises it.
            self._error = error
        else:
            _UNFINISHED.discard(self)

    def join(self) -> None:
        """Wait for the write, leaving any error for ``wait``. A hook that it calls need not."""
        if self._thread not in (None, threading.current_thread()):
            assert self._thread is not None
            self._thread.join()

    def join_all(self) -> None:
        """Also wait for any unclosed writer of the same directory in this process."""
        for other in list(_UNFINISHED):
            if other._directory == self._directory:
                other.join()

    def wait(self) -> None:
        self.join()
        error, self._error = self._error, None
        if error is not None:
            _UNFINISHED.discard(self)
            raise error


@atexit.register
def _report_at_exit() -> None:
    for background in list(_UNFINISHED):
        background.wait()
