"""ckptreg as the checkpoint hook of an mmcv 1.x runner. Importing this registers it."""

import importlib.util

if not (importlib.util.find_spec("mmcv") and importlib.util.find_spec("mmcv.runner")):
    raise ImportError(
        "ckptreg.MMCVHook needs mmcv 1.x. Install your build of it, or the extra ckptreg[mmcv]. "
        "With mmcv 2.x, which has no runner, use ckptreg.MMEngineHook."
    )

from ckptreg.integrations.mmcv._hook import MMCVHook

__all__ = ["MMCVHook"]
