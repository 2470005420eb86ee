"""What ckptreg raises and warns of, and how outside text gets into a message."""

from __future__ import annotations

import difflib
import errno
import inspect
import logging
import re
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from ckptreg._secrets import scrub

logger = logging.getLogger("ckptreg")
logger.addHandler(logging.NullHandler())

# The core, the plugins that come with it, and the frames that its `with` blocks run through.
_OURS = re.compile(r"(ckptreg(_(compat|ovsegmentor|softgroup|swin|xclip))?|contextlib)(\.|$)")

# True during a drop-in's call. Its user runs a script, and can pass no argument and list no plugin.
in_drop_in = ContextVar("in_drop_in", default=False)


class CheckpointError(Exception):
    """Base of every error that ckptreg raises."""

    def __init__(self, message: str = "") -> None:
        super().__init__(_cleaned(message))


class ConfigError(CheckpointError, ValueError):
    """An argument, an option or a name is wrong."""


class PluginError(CheckpointError):
    """A plugin is malformed, or failed in one of its hooks."""


class CorruptCheckpointError(CheckpointError):
    """A file is damaged, or is not a checkpoint."""


class DivergedError(CheckpointError):
    """A run has diverged, and has no checkpoint from which it could usefully go on."""


class MismatchError(CheckpointError):
    """A file does not fit the objects it was to be loaded into. They are unchanged."""


class StorageError(CheckpointError, OSError):
    """A disk or a server refused. ``errno`` is that of the cause, where it had one."""


class NotFoundError(StorageError, FileNotFoundError):
    """A checkpoint that was asked for does not exist."""


class InUseError(StorageError):
    """A file cannot be deleted or replaced for now, as on Windows while a reader has it open."""


class DirectoryBusyError(CheckpointError):
    """Another writer has the run directory."""


class Preempted(SystemExit):
    """A signal asked the job to stop. Uncaught, it exits with 128 plus the signal's number.

    Attributes:
        step: The last finished step that is safely saved, or None if there is none.
        signal: The signal's number.
    """

    def __init__(self, step: int | None, signal: int) -> None:
        super().__init__(128 + signal)
        self.step, self.signal = step, signal

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.step, self.signal)


class CheckpointWarning(UserWarning):
    """The run goes on, but not quite as the caller may assume."""


def storage_error(
    what: str, cause: Exception, way_out: str = "", kind: type[StorageError] = StorageError
) -> StorageError:
    """The error for a failure of the system. It is a ``NotFoundError`` if the file has gone."""
    # On NFS, a file that another machine deletes or replaces goes stale under its readers.
    if isinstance(cause, FileNotFoundError) or getattr(cause, "errno", 0) == errno.ESTALE:
        kind = NotFoundError
    error = kind(f"{what}: {getattr(cause, 'strerror', None) or cause}. {way_out}".strip())
    error.errno = getattr(cause, "errno", None)
    return error


def warn(message: str) -> None:
    """Warn the caller, and put the same words in the log."""
    message = _cleaned(message)
    logger.warning("%s", message)
    warnings.warn(message, CheckpointWarning, stacklevel=_callers_level())


def advice(for_library: str, for_script: str = "") -> str:
    """The part of a message that only a caller of the library can follow, such as ``skip=``."""
    return for_script if in_drop_in.get() else for_library


def _callers_level() -> int:
    """The ``stacklevel``, as seen from ``warn``, of the first frame that is not ckptreg's."""
    level, frame = 0, inspect.currentframe()
    while frame and frame.f_back and _OURS.match(frame.f_globals.get("__name__", "")):
        level, frame = level + 1, frame.f_back
    return level


@contextmanager
def tolerating(*codes: int) -> Iterator[None]:
    """Leave the block at an ``OSError`` with one of these ``errno``s, and raise any other."""
    try:
        yield
    except OSError as error:
        if error.errno not in codes:
            raise


@contextmanager
def later_if_in_use() -> Iterator[None]:
    """For tidying that the next save repeats, so that a reader's open file fails no save."""
    try:
        yield
    except InUseError as error:
        logger.warning("%s The next save will try again.", error)


def printable(text: object) -> str:
    """Spell out control characters, so that a terminal shows them and does not obey them."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def listing(names: Iterable[object], limit: int = 6) -> str:
    """The first few names, quoted, and a count of the rest."""
    quoted = [repr(name) for name in names]
    rest = f" and {len(quoted) - limit} more" if len(quoted) > limit else ""
    return ", ".join(quoted[:limit]) + rest or "nothing"


def near(name: str, choices: Iterable[str]) -> list[str]:
    """The choices that ``name`` could be a slip for."""
    folded = {choice.casefold(): choice for choice in choices}
    return [folded[match] for match in difflib.get_close_matches(name.casefold(), folded)]


def suggestion(name: str, choices: Iterable[str]) -> str:
    """A sentence that offers the near choices, or failing that all of them."""
    choices = sorted(choices)
    if close := near(name, choices):
        return f"Did you mean {' or '.join(map(repr, close))}?"
    return f"The choices are: {listing(choices, limit=20)}."


def _cleaned(message: str) -> str:
    return "\n".join(map(printable, scrub(message).split("\n")))
