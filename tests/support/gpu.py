"""A simulated GPU, made of CPU tensors, whose queued work is done as late as is allowed.

Work runs only once the host waits for it, or for something that follows it. So code that leaves out
a wait sees old values every time, and not only when it loses a race.
"""

from contextlib import contextmanager

import torch


class Stream:
    def __init__(self, device=None):
        self.work, self.done = [], 0

    def run(self, until):
        while self.done < until:
            self.done += 1
            self.work[self.done - 1]()

    def synchronize(self):
        self.run(len(self.work))

    def wait_stream(self, other):
        queued = len(other.work)
        self.work.append(lambda: other.run(queued))


class Event:
    stream, position = Stream(), 0

    def record(self, stream):
        self.stream, self.position = stream, len(stream.work)

    def synchronize(self):
        self.stream.run(self.position)


class SimulatedGpu:
    """`training` is the default stream, and `most_in_flight` counts copies that were queued."""

    def __init__(self, monkeypatch):
        self.training = self._current = Stream()
        self.most_in_flight = self._in_flight = 0
        self._copy = torch.Tensor.copy_
        calls = {
            "Stream": Stream,
            "Event": Event,
            "stream": self._using,
            "current_stream": lambda device=None: self._current,
        }
        for name, call in calls.items():
            monkeypatch.setattr(torch.cpu, name, call, raising=False)
        monkeypatch.setattr(torch.Tensor, "copy_", lambda *a, **k: self._queue_copy(*a, **k))
        monkeypatch.setenv("CKPTREG_OVERLAP", "cpu")

    @contextmanager
    def _using(self, stream):
        before, self._current = self._current, stream
        try:
            yield
        finally:
            self._current = before

    def _queue_copy(self, target, source, non_blocking=False):
        def copy():
            self._in_flight -= 1
            self._copy(target, source)

        if not non_blocking or self._current is self.training:
            return self._copy(target, source)
        self._in_flight += 1
        self.most_in_flight = max(self.most_in_flight, self._in_flight)
        self._current.work.append(copy)
        return target
