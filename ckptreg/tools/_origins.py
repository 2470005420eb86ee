"""A guess at what wrote a file, from its entries alone."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ckptreg._policy.scores import get_entry

# Where OpenMMLab's trainers keep the best score so far.
MM_BESTS = (("message_hub", "runtime_info", "best_score"), ("meta", "hook_msgs", "best_score"))


class Origin(NamedTuple):
    """``plugin`` is the one of ckptreg's own that has this project's layout."""

    name: str
    plugin: str | None
    wrote: Callable[[Any], bool]


def _having(*entries: str) -> Callable[[Any], bool]:
    return lambda data: all(get_entry(data, tuple(e.split("."))) is not None for e in entries)


def _clip_with(*prefixes: str) -> Callable[[Any], bool]:
    """Swin's, X-CLIP's and ViFi-CLIP's files have the same entries, so the weights must tell."""

    def wrote(data: Any) -> bool:
        weights = get_entry(data, "model")
        keys = weights if isinstance(weights, Mapping) else ()
        return _SWIN_LIKE(data) and any(str(key).startswith(prefixes) for key in keys)

    return wrote


_SWIN_LIKE = _having("model", "epoch", "max_accuracy")
_ORIGINS = (
    Origin("mmengine", None, _having("meta.mmengine_version")),
    Origin("mmcv 1.x", None, _having("meta.mmcv_version")),
    Origin("Lightning", None, _having("pytorch-lightning_version")),
    Origin("timm", None, _having("state_dict", "arch", "version")),
    Origin("OVSegmentor", "ovsegmentor", _having("model", "epoch", "metrics.max_miou")),
    Origin("ViFi-CLIP", "vificlip", _clip_with("module.prompt_learner.", "module.image_encoder.")),
    Origin("X-CLIP", "xclip", _clip_with("visual.", "mit.", "prompts_generator.")),
    Origin("Swin Transformer", "swin", _SWIN_LIKE),
    Origin("SoftGroup", "softgroup", lambda d: _having("net", "optimizer", "epoch")(d) and _few(d)),
)


def _few(data: Mapping[str, Any]) -> bool:
    """Many scripts say ``net``. SoftGroup's store nothing besides."""
    return data.keys() <= {"net", "optimizer", "epoch", "scaler", "ckptreg"}


def origin_of(data: Any) -> Origin | None:
    return next((origin for origin in _ORIGINS if origin.wrote(data)), None)
