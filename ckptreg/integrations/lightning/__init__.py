"""ckptreg under Lightning's ``Trainer``."""

from importlib.util import find_spec

if not (find_spec("lightning") or find_spec("pytorch_lightning")):
    raise ImportError("LightningCallback needs Lightning: pip install 'ckptreg[lightning]'")

from ckptreg.integrations.lightning._callback import LightningCallback

__all__ = ["LightningCallback"]
