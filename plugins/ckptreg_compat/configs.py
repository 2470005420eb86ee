"""The scripts' configs: yacs, omegaconf or any object with attributes. Neither is needed."""

from __future__ import annotations

import sys
from contextlib import ExitStack, suppress
from typing import Any


def option(config: Any, path: str) -> Any:
    """The value at a dotted path of a live or a stored config, or None if it has none."""
    for name in path.split("."):
        config = config.get(name) if isinstance(config, dict) else getattr(config, name, None)
    return config


def assign(section: Any, name: str, value: Any) -> None:
    """Set one field, and leave the config as frozen or read-only as it was."""
    omegaconf = sys.modules.get("omegaconf")
    with ExitStack() as stack:
        if omegaconf and isinstance(section, omegaconf.DictConfig):
            stack.enter_context(omegaconf.read_write(section))
        elif hasattr(section, "is_frozen") and section.is_frozen():
            section.defrost()
            stack.callback(section.freeze)
        setattr(section, name, value)


def training_state(config: Any, level: str, optimizer: Any, lr_scheduler: Any) -> dict[str, Any]:
    """A script's state besides the model. ``level`` is where the config has apex's level."""
    amp = None
    if option(config, level) not in (None, "", "O0"):
        with suppress(ImportError):  # Without apex, the scripts train in full precision.
            from apex import amp  # type: ignore[no-redef]
    return {"optimizer": optimizer, "lr_scheduler": lr_scheduler, "amp": amp}
