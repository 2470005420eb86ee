"""The checkpoint policies of X-CLIP and ViFi-CLIP."""

from ckptreg_xclip._policy import XCLIP, ViFiCLIP

__all__ = ["XCLIP", "ViFiCLIP"]
