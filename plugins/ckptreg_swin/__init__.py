"""The checkpoint policy of Swin Transformer."""

from ckptreg_swin._policy import Swin

__all__ = ["Swin"]
