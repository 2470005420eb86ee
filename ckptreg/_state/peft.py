"""A peft adapter's weights, under the keys that they have in a model that peft has wrapped.

peft saves only what an adapter trains, and takes the adapter's name out of each key: the model's
``q.lora_A.default.weight`` is the file's ``q.lora_A.weight``. peft itself is not imported.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from ckptreg._errors import MismatchError, advice, listing
from ckptreg._policy.weights import Weights
from ckptreg._state.wrappers import Unwrapped

_PREFIX = "base_model.model."  # A `PeftModel` has it, but a model after `add_adapter` does not.
# The settings that change what an adapter computes without changing any key or shape.
_SETTINGS = ("peft_type", "lora_alpha", "alpha", "alpha_pattern", "use_rslora", "scaling")


def fit_adapter(
    weights: Weights, config: Any, module: Unwrapped, target: Collection[str], file: str
) -> None:
    """Give an adapter's weights the model's keys. ``config`` is its ``adapter_config.json``."""
    owners = (part for part in module.parts.values() if getattr(part, "peft_config", None))
    owner: Any = next(owners, None)
    if owner is None:  # Such a model takes an adapter only if plugins have given each key a place.
        if any(key not in target for key in weights):
            raise MismatchError(
                f"{file} is a peft adapter, but the model has no adapter's layers. Add them first, "
                "with peft.get_peft_model(model, peft.PeftConfig.from_pretrained(folder))."
            )
        return
    active = getattr(owner, "active_adapters", list(owner.peft_config))
    names = active() if callable(active) else active
    if len(names) != 1:
        raise MismatchError(
            f"{file} is one adapter, but the model has {len(names)} active. Choose the one to fill "
            "with set_adapter."
        )
    for setting in _SETTINGS:
        ours = getattr(owner.peft_config[names[0]], setting, None)
        theirs = config.get(setting, ours)
        if (ours or None) != (theirs or None):
            raise MismatchError(
                f"{file} was trained with {setting}={theirs!r}, but the model's adapter has "
                f"{getattr(ours, 'value', ours)!r}, so it would compute something else. Build the "
                "model's adapter from the adapter_config.json beside that file."
            )
    _rename(weights, target, names[0], file)


def _rename(weights: Weights, target: Collection[str], adapter: str, file: str) -> None:
    own = {_saved_key(key, adapter): key for key in target if adapter in key.split(".")}
    # An adapter may also hold some of the base model's tensors, such as biases and embeddings.
    places = {key.replace(_PREFIX, "", 1): key for key in target} | own
    for key, place in own.items():
        if key.endswith("lora_magnitude_vector.weight"):  # DoRA's is saved without `.weight`.
            places[key.removesuffix(".weight")] = place
    places["prompt_embeddings"] = f"prompt_encoder.{adapter}.embedding.weight"
    weights.rename({key: places.get(key.replace(_PREFIX, "", 1), key) for key in weights})
    if spare := [key for key in weights if key not in target]:
        raise MismatchError(
            f"The model's adapter has no place for {listing(spare, 3)} of {file}. Build it from "
            "the adapter_config.json beside that file"
            + advice(", or leave those out with a 'drop' plugin.", ".")
        )
    for key in {*target} - {*weights, *own.values()}:
        weights.keep_target(key, "not a part of the adapter")


def _saved_key(key: str, adapter: str) -> str:
    """The key under which peft saves one of the model's tensors."""
    parts = key.replace(_PREFIX, "", 1).split(".")
    del parts[len(parts) - 1 - parts[::-1].index(adapter)]
    return ".".join(part for part in parts if part != "modules_to_save")
