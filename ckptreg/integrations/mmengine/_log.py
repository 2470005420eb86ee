"""The core's log, in the Runner's."""

from __future__ import annotations

import logging
import warnings

from ckptreg import CheckpointWarning

logger = logging.getLogger("ckptreg")


class _Forward(logging.Handler):
    def __init__(self, target: logging.Logger) -> None:
        super().__init__()
        self._target = target

    def emit(self, record: logging.LogRecord) -> None:
        self._target.log(record.levelno, record.getMessage())


def forward_to(target: logging.Logger | None) -> None:
    """One target at a time, since a Runner that crashes never says that it has ended."""
    for handler in [handler for handler in logger.handlers if isinstance(handler, _Forward)]:
        logger.removeHandler(handler)
    if target is not None:
        logger.addHandler(_Forward(target))
        if not logger.level:
            logger.setLevel(logging.INFO)


def warn(message: str) -> None:
    logger.warning("%s", message)
    warnings.warn(message, CheckpointWarning, stacklevel=2)
