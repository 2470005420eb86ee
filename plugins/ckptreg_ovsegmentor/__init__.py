"""The checkpoint policy of OVSegmentor."""

from ckptreg_ovsegmentor._policy import OVSegmentor

__all__ = ["OVSegmentor"]
