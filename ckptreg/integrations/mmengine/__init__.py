"""ckptreg as the checkpoint hook of an mmengine ``Runner``."""

import importlib.util

if importlib.util.find_spec("mmengine") is None:
    raise ImportError(
        "ckptreg.MMEngineHook needs mmengine or onedl-mmengine. Install either, or the extra "
        "ckptreg[mmengine]."
    )

from ckptreg.integrations.mmengine._hook import MMEngineHook

__all__ = ["MMEngineHook"]
