"""Make good the Trainer's own load of weights, which only warns of the keys that it misses."""

from __future__ import annotations

import os
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from ckptreg._errors import MismatchError, listing
from ckptreg._formats import pretrained
from ckptreg._formats.tensors import memory_key
from ckptreg._state.wrappers import Unwrapped
from ckptreg._storage.local import LocalStore


def refuse_weights_alone(folder: str) -> None:
    """The Trainer would go on from them with a new optimizer and schedule, and not say so."""
    if not os.path.exists(os.path.join(folder, "scheduler.pt")):  # XLA has no `optimizer.pt`.
        raise MismatchError(
            f"{folder} has no optimizer or scheduler, as under save_only_model=True, so the run "
            "cannot be resumed. To take its weights and start anew, use from_pretrained and "
            "another output_dir."
        )


def finish_load(
    model: nn.Module, folder: str, inspect: Callable[[Mapping[str, Any]], None] | None = None
) -> None:
    """Load what the Trainer has not, or raise. ``inspect`` is first shown the stored weights.

    Some models, such as ViT, have other keys on disk than in memory. Only ``from_pretrained``
    converts them, so the Trainer would go on with those layers untrained.
    """
    if (contents := pretrained.open_folder(folder, LocalStore(folder).open)) is None:
        return  # They are several adapters, each in a folder of its own.
    with contents:
        if inspect:
            inspect(contents.data)
    if contents.adapter_config is not None:
        return
    bare, keys, converted = Unwrapped(model).module, {*contents.data}, {}
    if keys - {*bare.state_dict(), *model.state_dict()} and isinstance(bare, PreTrainedModel):
        options = {"config": bare.config, "dtype": bare.dtype, "output_loading_info": True}
        twin, outcome = type(bare).from_pretrained(folder, **options)
        converted = {k: v for k, v in twin.state_dict().items() if k not in outcome["missing_keys"]}
        keys = {*converted, *outcome["unexpected_keys"]}
    if missed := _differences(keys, model):
        on_purpose = (
            " If the run leaves these keys out on purpose, list them in the model's "
            "_keys_to_ignore_on_save."
        )
        raise MismatchError(
            f"{folder} and the model differ in {listing(sorted(missed), 3)}, so the Trainer has "
            "loaded only a part of it. Build the model as that run did, or start anew with "
            f"init_from.{on_purpose if missed.isdisjoint(keys) else ''}"
        )
    if converted:
        bare.load_state_dict(converted, strict=False)


def _differences(stored: set[str], model: nn.Module) -> set[str]:
    """The stored keys that the model lacks, and the model's keys that they leave unfilled."""
    bare = Unwrapped(model)
    live = {**model.state_dict(), **bare.module.state_dict()}
    tensors = bare.tensors()
    # A tied tensor is stored under only one of its keys.
    places = {key: _place(tensors.get(key, value)) for key, value in live.items()}
    filled = {places[key] for key in stored & live.keys()}
    left_out = getattr(bare.module, "_keys_to_ignore_on_save", None) or ()
    unfilled = {key for key in bare.module.state_dict() if places[key] not in filled}
    return unfilled.difference(left_out) | (stored - live.keys())


def _place(value: Any) -> Hashable:
    return (isinstance(value, torch.Tensor) and memory_key(value)) or id(value)
