"""The checkpoint policy of SoftGroup, and its converter for spconv 1 weights."""

from ckptreg_softgroup._policy import SoftGroup
from ckptreg_softgroup._spconv import Spconv1

__all__ = ["SoftGroup", "Spconv1"]
