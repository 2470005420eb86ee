"""Forward ckptreg's log to a trainer's own logger."""

from __future__ import annotations

import logging

from ckptreg._errors import logger


class _Relay(logging.Handler):
    def __init__(self, target: logging.Logger) -> None:
        super().__init__()
        self._target = target

    def emit(self, record: logging.LogRecord) -> None:
        self._target.log(record.levelno, record.getMessage())


def relay_to(target: logging.Logger | None) -> None:
    """Replace the last target, since a run that crashes never says that it has ended."""
    for handler in [handler for handler in logger.handlers if isinstance(handler, _Relay)]:
        logger.removeHandler(handler)
    if target is not None:
        logger.addHandler(_Relay(target))
        if not logger.level:
            logger.setLevel(logging.INFO)
