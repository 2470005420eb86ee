"""Safe, fast checkpoints for PyTorch training runs. Plugins decide; the core acts."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from ckptreg import _mmengine_scheme
from ckptreg._errors import (
    CheckpointError,
    CheckpointWarning,
    ConfigError,
    CorruptCheckpointError,
    DirectoryBusyError,
    DivergedError,
    MismatchError,
    NotFoundError,
    PluginError,
    Preempted,
    StorageError,
)
from ckptreg._formats.stored import Inert
from ckptreg._policy.history import Checkpoint, History, Track
from ckptreg._policy.layout import Layout
from ckptreg._policy.plan import ResumePlan
from ckptreg._policy.policy_files import read_policy
from ckptreg._policy.report import KeyReport, LoadReport
from ckptreg._policy.retention import Verdict
from ckptreg._policy.weights import Purpose, Weights
from ckptreg.hookspecs import hookimpl

if TYPE_CHECKING:
    from ckptreg._run.finding import find_latest
    from ckptreg._session.checkpointer import Checkpointer
    from ckptreg._session.loading import load_weights, read, read_weights, write
    from ckptreg._session.resuming import Resumed
    from ckptreg._state.loader import ResumableLoader
    from ckptreg._state.rng import GlobalRNG
    from ckptreg.integrations.lightning import LightningCallback as LightningCallback
    from ckptreg.integrations.mmcv import MMCVHook as MMCVHook
    from ckptreg.integrations.mmengine import MMEngineHook as MMEngineHook
    from ckptreg.integrations.transformers import TransformersCallback as TransformersCallback
    from ckptreg.tools._evaluating import record_metrics, watch

__version__ = "0.1.0"

__all__ = [
    "Checkpoint",
    "CheckpointError",
    "CheckpointWarning",
    "Checkpointer",
    "ConfigError",
    "CorruptCheckpointError",
    "DirectoryBusyError",
    "DivergedError",
    "GlobalRNG",
    "History",
    "Inert",
    "KeyReport",
    "Layout",
    "LoadReport",
    "MismatchError",
    "NotFoundError",
    "PluginError",
    "Preempted",
    "Purpose",
    "ResumableLoader",
    "ResumePlan",
    "Resumed",
    "StorageError",
    "Track",
    "Verdict",
    "Weights",
    "find_latest",
    "hookimpl",
    "load_weights",
    "read",
    "read_policy",
    "read_weights",
    "record_metrics",
    "watch",
    "write",
]

# Imported on first use, since most need torch or a trainer. The adapters are not in `__all__`, so
# that `import *` works without any trainer.
_LAZY = {
    "record_metrics": "ckptreg.tools._evaluating",
    "watch": "ckptreg.tools._evaluating",
    "GlobalRNG": "ckptreg._state.rng",
    "LightningCallback": "ckptreg.integrations.lightning",
    "MMCVHook": "ckptreg.integrations.mmcv",
    "MMEngineHook": "ckptreg.integrations.mmengine",
    "TransformersCallback": "ckptreg.integrations.transformers",
    "find_latest": "ckptreg._run.finding",
    "write": "ckptreg._session.loading",
    "Checkpointer": "ckptreg._session.checkpointer",
    "ResumableLoader": "ckptreg._state.loader",
    "Resumed": "ckptreg._session.resuming",
    "load_weights": "ckptreg._session.loading",
    "read": "ckptreg._session.loading",
    "read_weights": "ckptreg._session.loading",
}


_mmengine_scheme.register()


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'ckptreg' has no attribute {name!r}")
    return getattr(importlib.import_module(_LAZY[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
