"""The checkpoint policy of Swin Transformer, and its converter for OpenMMLab's Swin."""

from ckptreg_swin._policy import Swin
from ckptreg_swin._to_mm import SwinToMM

__all__ = ["Swin", "SwinToMM"]
