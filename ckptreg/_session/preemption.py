"""When a save is due by the clock, or because the job is about to be stopped."""

from __future__ import annotations

import os
import signal
import threading
import time
from collections.abc import Iterable
from typing import Any

from ckptreg._errors import ConfigError

# The signals that no save has answered yet. They are the process's, not one Checkpointer's.
_UNANSWERED: set[int] = set()


class Cadence:
    """A signal only sets a flag: the save waits for a step boundary, where the state is whole."""

    def __init__(self, preemption: bool | Iterable[int], minutes: float | None) -> None:
        if minutes is not None and not (isinstance(minutes, int | float) and minutes > 0):
            raise ConfigError(f"every_minutes must be a number above 0, not {minutes!r}.")
        self._minutes, self._since, self._pid = minutes, time.monotonic(), os.getpid()
        self._closed = False
        self.is_deferred = False  # While true, nothing is due and no save stops the job.
        self._signals = _signals(preemption)
        self._before: dict[signal.Signals, Any] = {}
        self.active = bool(self._signals or minutes)

    def listen(self) -> None:
        """Install the signal handlers."""
        if self._signals and threading.current_thread() is not threading.main_thread():
            raise ConfigError("preemption needs the main thread: only that can handle signals.")
        self._before = {number: signal.signal(number, self._handle) for number in self._signals}

    def _handle(self, number: int, frame: Any) -> None:
        # A later handler has put this one back after it was closed; or a forked worker has
        # inherited it, and its parent must still be able to end it.
        if self._closed or (os.getpid() != self._pid and number == signal.SIGTERM):
            before = self._before[signal.Signals(number)] or signal.SIG_DFL
            signal.signal(number, before)
            before(number, frame) if callable(before) else signal.raise_signal(number)
        else:
            _UNANSWERED.add(number)

    @property
    def signal(self) -> int | None:
        """A signal that this listens for, and that has arrived."""
        if self.is_deferred:
            return None
        return next((int(number) for number in self._before if number in _UNANSWERED), None)

    def answer(self) -> None:
        """Take note that the job is stopping, as the signals asked."""
        _UNANSWERED.difference_update(self._before)

    def pass_on(self) -> int | None:
        """Once closed, give the unanswered signals to the handlers that were there before.

        Returns:
            A signal that has no such handler, and so would have ended the process.
        """
        fatal = None
        for number in _UNANSWERED & self._before.keys():
            before = self._before[signal.Signals(number)]
            if before in (None, signal.SIG_DFL):
                fatal = int(number)
                continue
            _UNANSWERED.discard(number)
            if callable(before):
                before(number, None)
        return fatal

    def is_due(self) -> bool:
        late = self._minutes is not None and time.monotonic() - self._since >= 60 * self._minutes
        return (late and not self.is_deferred) or self.signal is not None

    def restart(self) -> None:
        self._since = time.monotonic()

    def close(self) -> None:
        self._closed = True
        if threading.current_thread() is threading.main_thread():
            for number, handler in self._before.items():
                if signal.getsignal(number) == self._handle:
                    signal.signal(number, handler or signal.SIG_DFL)


def _signals(preemption: bool | Iterable[int]) -> list[signal.Signals]:
    if isinstance(preemption, bool):
        names = ("SIGTERM", "SIGUSR1") if preemption else ()
        return [signal.Signals[name] for name in names if hasattr(signal, name)]
    try:
        return [signal.Signals(number) for number in preemption]
    except (TypeError, ValueError) as error:
        raise ConfigError(f"preemption must be True or a list of signals: {error}.") from error
