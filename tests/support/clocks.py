"""Ways to get through the library's waits without spending the time."""

import threading
import time
from contextlib import contextmanager

import pytest


@contextmanager
def skipped_sleeps():
    """Make `time.sleep` return at once, and move the monotonic clock on by what it skipped."""
    real, skipped = time.monotonic, []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(time, "sleep", skipped.append)
        patch.setattr(time, "monotonic", lambda: real() + sum(skipped))
        yield


@contextmanager
def early_timers():
    """Make each `threading.Timer` go off after a thousandth of its interval."""
    real = threading.Timer.run

    def run(timer):
        timer.interval /= 1000
        real(timer)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(threading.Timer, "run", run)
        yield
