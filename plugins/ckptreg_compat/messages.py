"""ckptreg's warnings and errors in a script's own log, with advice that its user can follow.

The core advises callers of the library, who can pass ``skip=`` or list a plugin. A script's user
has only its config, its command line and the ``ckptreg`` command. So during a drop-in's call the
core leaves that advice out, and the drop-in adds its own.
"""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ckptreg import CheckpointError
from ckptreg._errors import in_drop_in
from ckptreg._errors import logger as core_logger
from ckptreg.integrations._relay import relay_to


@contextmanager
def messages_to(logger: Any, way_out: str = "", *errors: type[Exception]) -> Iterator[None]:
    """Send the core's warnings and errors during a call to ``logger``. They are still raised.

    ``way_out`` is added to the message of any of these ``errors``.
    """

    def log_warnings(level: int, message: str) -> None:
        if level >= logging.WARNING:  # The drop-ins report their progress themselves, in epochs.
            logger.log(logging.WARNING, message)

    propagate, token = core_logger.propagate, in_drop_in.set(True)
    if logger is not core_logger:
        relay_to(log_warnings)
        core_logger.propagate = False  # Or the root logger would get each message twice.
    try:
        yield
    except CheckpointError as error:
        if isinstance(error, errors):
            error.args = (f"{error}\n{way_out}",)
        logger.log(logging.ERROR, str(error))  # A traceback does not reach the log file.
        raise
    finally:
        relay_to(None)
        core_logger.propagate = propagate
        in_drop_in.reset(token)
