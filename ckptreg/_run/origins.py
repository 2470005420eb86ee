"""A guess at what wrote a file, from its entries alone."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from ckptreg._policy.scores import get_entry

# Where OpenMMLab's trainers keep the best score so far.
MM_BESTS = (("message_hub", "runtime_info", "best_score"), ("meta", "hook_msgs", "best_score"))


class Origin(NamedTuple):
    """A project, and the signs by which its files are known.

    Attributes:
        plugin: The one of ckptreg's own that has the project's layout.
        entries: Those that its files have, with dots between nested keys.
        prefixes: If any are given, some key of the weights starts with one of them.
        only: If any are given, its files have no other top-level entries.
    """

    name: str
    plugin: str | None
    entries: tuple[str, ...]
    prefixes: tuple[str, ...] = ()
    only: tuple[str, ...] = ()

    def wrote(self, data: Any) -> bool:
        if any(get_entry(data, tuple(entry.split("."))) is None for entry in self.entries):
            return False
        if self.prefixes:
            keys = data["model"] if isinstance(data["model"], Mapping) else ()
            return any(str(key).startswith(self.prefixes) for key in keys)
        return not self.only or data.keys() <= set(self.only)


# Swin's, X-CLIP's and ViFi-CLIP's files have the same entries, so their weights must tell.
_SWIN = ("model", "epoch", "max_accuracy")
_SOFTGROUP = ("net", "optimizer", "epoch")
_ORIGINS = (
    Origin("mmengine", None, ("meta.mmengine_version",)),
    Origin("mmcv 1.x", None, ("meta.mmcv_version",)),
    Origin("Lightning", None, ("pytorch-lightning_version",)),
    Origin("timm", None, ("state_dict", "arch", "version")),
    Origin("OVSegmentor", "ovsegmentor", ("model", "epoch", "metrics.max_miou")),
    Origin("ViFi-CLIP", "vificlip", _SWIN, ("module.prompt_learner.", "module.image_encoder.")),
    Origin("X-CLIP", "xclip", _SWIN, ("visual.", "mit.", "prompts_generator.")),
    Origin("Swin Transformer", "swin", _SWIN),
    Origin("SoftGroup", "softgroup", _SOFTGROUP, only=(*_SOFTGROUP, "scaler", "ckptreg")),
)


def origin_of(data: Any) -> Origin | None:
    return next((origin for origin in _ORIGINS if origin.wrote(data)), None)
