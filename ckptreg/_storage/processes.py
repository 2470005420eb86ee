"""Name a process so that another can tell later whether it has ended."""

from __future__ import annotations

import os
import socket
import uuid
from functools import cache
from pathlib import Path
from typing import NamedTuple


class Process(NamedTuple):
    """A process id means something only on its ``machine``, and is reused, hence ``started``."""

    machine: str
    pid: int
    started: str | None

    @staticmethod
    def current() -> Process:
        return _described(os.getpid())

    def is_local(self) -> bool:
        return self.machine == Process.current().machine

    def has_ended(self) -> bool:
        """True only if that is certain, which takes Linux and the same machine."""
        if not self.is_local() or self.started is None:
            return False
        try:
            os.kill(self.pid, 0)  # Sends nothing. /proc alone would not do: it can hide processes.
        except ProcessLookupError:
            return True
        except PermissionError:
            pass  # It exists, and is another user's.
        status = _status(self.pid)
        return status is not None and (status[0] in "ZX" or status[1] != self.started)


@cache
def _described(pid: int) -> Process:
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        machine = f"{socket.gethostname()} {boot} {os.readlink('/proc/self/ns/pid')}"
    except OSError:  # No other process can be recognized as being on this machine.
        return Process(uuid.uuid4().hex, pid, None)
    status = _status(pid)
    return Process(machine, pid, status and status[1])


def _status(pid: int) -> tuple[str, str] | None:
    """A process's state and start time, which are fields 3 and 22 in proc_pid_stat(5)."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].decode().split()
    except OSError:
        return None
    return fields[0], fields[19]
