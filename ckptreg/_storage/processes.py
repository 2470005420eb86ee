"""Name a process so that another can tell later whether it has ended."""

from __future__ import annotations

import os
import socket
import uuid
from functools import cache
from pathlib import Path


def current() -> tuple[str, int, str]:
    """The machine, this process's id there, and its start time, since ids are used again."""
    return machine(), os.getpid(), _status(os.getpid())[1]


def machine() -> str:
    """A name that two processes share only if each can see the other's id."""
    return _machine_of(os.getpid())


def has_ended(pid: int, started: str) -> bool:
    """Whether a process on this machine has certainly ended."""
    try:
        os.kill(pid, 0)  # Sends nothing. /proc alone would not do, since it can hide processes.
    except ProcessLookupError:
        return True
    except PermissionError:
        pass  # It exists, and is another user's.
    state, now_started = _status(pid)
    return state in ("Z", "X") or now_started not in (started, "")


@cache
def _machine_of(pid: int) -> str:
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{socket.gethostname()} {boot} {os.readlink('/proc/self/ns/pid')}"
    except OSError:  # Outside Linux, no other process is recognized as being on this machine.
        return uuid.uuid4().hex


def _status(pid: int) -> tuple[str, str]:
    """A process's state and start time, which are fields 3 and 22 in proc_pid_stat(5)."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].decode().split()
    except OSError:
        return "", ""
    return fields[0], fields[19]
