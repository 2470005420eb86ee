"""ckptreg under transformers' ``Trainer``."""

from importlib.util import find_spec

if find_spec("transformers") is None:
    raise ImportError(
        "TransformersCallback needs transformers: pip install 'ckptreg[transformers]'"
    )

from ckptreg.integrations.transformers._callback import TransformersCallback

__all__ = ["TransformersCallback"]
