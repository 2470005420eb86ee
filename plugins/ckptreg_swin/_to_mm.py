"""Official Swin weights, for OpenMMLab's Swin."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ckptreg import MismatchError, Purpose, Weights, hookimpl

if TYPE_CHECKING:
    from torch import Tensor

# Every official block has this key, and none of OpenMMLab's does. `root` is where the backbone is.
_OFFICIAL = re.compile(r"(?P<root>(?:.+\.)?)layers\.(?P<stage>\d+)\.blocks\.\d+\.attn\.qkv\.weight")
_BACKBONE = re.compile(r"(patch_embed|layers|norm\d*)\.|absolute_pos_embed$")
_RENAMES = {
    r"^layers\.": "stages.",
    r"\.attn\.": ".attn.w_msa.",
    r"\.mlp\.fc1\.": ".ffn.layers.0.0.",
    r"\.mlp\.fc2\.": ".ffn.layers.1.",
    r"^patch_embed\.proj\.": "patch_embed.projection.",
}
_MERGED = (".downsample.reduction.weight", ".downsample.norm.weight", ".downsample.norm.bias")


@dataclass(frozen=True)
class SwinToMM:
    """Warm-start or evaluate OpenMMLab's Swin, found under ``prefix``, from an official file.

    The classifier is taken too, where the model has mmpretrain's. Files that have OpenMMLab's names
    pass unchanged.
    """

    prefix: str = "backbone."

    def __post_init__(self) -> None:
        if not isinstance(self.prefix, str) or self.prefix[-1:] not in ("", "."):
            raise ValueError(f"prefix must end with a dot, or be empty, not {self.prefix!r}.")

    @hookimpl(tryfirst=True)  # `swin` can only resize a key that has the model's name for it.
    def remap_keys(self, weights: Weights, target: Mapping[str, Tensor], purpose: Purpose) -> None:
        blocks = [m for key in weights if key not in target and (m := _OFFICIAL.fullmatch(key))]
        is_for_mm = any(".attn.w_msa." in key for key in target)
        if not blocks or not (purpose == "init" or (purpose == "eval" and is_for_mm)):
            return
        root, *others = sorted({block["root"] for block in blocks})
        if others:
            raise MismatchError(
                f"swin_to_mm found a Swin under both {root!r} and {others[0]!r}. Make a file with "
                "one of them first, with the 'drop' plugin and `ckptreg convert`."
            )
        last_stage = max(int(block["stage"]) for block in blocks)
        _refuse_lookalikes(weights, root, last_stage)
        names = {}
        for key in weights:
            name = key.removeprefix(root) if key.startswith(root) else ""
            if name.startswith("head."):
                new = self.prefix.removesuffix("backbone.") + name.replace("head.", "head.fc.", 1)
                if new not in target:
                    weights.drop(key, "the model has no such classifier")
                elif purpose == "init" and weights.shape(key) != tuple(target[new].shape):
                    weights.drop(key, "the model has another number of classes")
                else:
                    names[key] = new
            elif name.endswith(".attn_mask"):
                weights.drop(key, "OpenMMLab's backbone has no counterpart")
            elif _BACKBONE.match(name):
                names[key] = self.prefix + _renamed(name, last_stage)
                if name.endswith(_MERGED):
                    weights.put(key, _by_channel(weights[key]), "merged patches reordered")
        weights.rename(names)


def _renamed(name: str, last_stage: int) -> str:
    for pattern, new in {**_RENAMES, r"^norm\.": f"norm{last_stage}."}.items():
        name = re.sub(pattern, new, name)
    return name


def _by_channel(tensor: Tensor) -> Tensor:
    """Turn the last axis from the official (column, row, channel) into (channel, row, column)."""
    return tensor.reshape(*tensor.shape[:-1], 2, 2, -1).transpose(-1, -3).flatten(-3)


def _refuse_lookalikes(weights: Weights, root: str, last_stage: int) -> None:
    """These have the official names but merge patches differently, so they would convert wrong."""
    signs = {
        "Swin V2": "layers.0.blocks.0.attn.logit_scale",
        "timm's Swin": f"layers.{last_stage}.downsample.reduction.weight",
    }
    for model, key in signs.items():
        if root + key in weights:
            raise MismatchError(
                f"These weights have {root + key!r}, as those of {model} do. swin_to_mm takes "
                "the files of the official Swin V1."
            )
