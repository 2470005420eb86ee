"""Forward ckptreg's log to a trainer's own logger."""

from __future__ import annotations

import logging
from collections.abc import Callable

from ckptreg._errors import logger


class _Relay(logging.Handler):
    log: Callable[[int, str], object]

    def emit(self, record: logging.LogRecord) -> None:
        self.log(record.levelno, record.getMessage())


_RELAY = _Relay()  # There is only one, since a run that crashes never removes its handler.


def relay_to(log: Callable[[int, str], object] | None) -> None:
    """Send each message to ``log``, such as a logger's method of that name. None ends that."""
    logger.removeHandler(_RELAY)
    if log is not None:
        _RELAY.log = log
        logger.addHandler(_RELAY)
        if not logger.level:
            logger.setLevel(logging.INFO)
