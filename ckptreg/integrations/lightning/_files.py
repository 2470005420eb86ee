"""A Lightning checkpoint's entries, and what the core and the plugins call them."""

from __future__ import annotations

import enum
import os
from typing import Any

from torch import nn

from ckptreg._errors import ConfigError
from ckptreg._formats.encoding import AsPickled, Encoded
from ckptreg._secrets import scrub_data

OWN = "ckptreg_callback"  # The entry with what the callback needs to carry on.
_SETTINGS = (
    "hyper_parameters",
    "hparams_type",
    "datamodule_hyper_parameters",
    "datamodule_hparams_type",
)
_LISTS = {"optimizer": "optimizer_states", "scheduler": "lr_schedulers"}


def split(entries: dict[str, Any]) -> None:
    """Give Lightning's entries the names that plugins know from other trainers.

    One optimizer's or scheduler's state stands by itself, and several are a list. ``"trainer"``
    has all else that a resume hands back: the loops, the callbacks and the user's own entries.
    """
    lightnings = {*entries.get(OWN, {}).get("keys", entries), OWN}  # Plugins have added the others.
    rest = lightnings - {*_SETTINGS, *_LISTS.values(), "state_dict", "ckptreg"}
    entries["trainer"] = {key: entries.pop(key) for key in list(entries) if key in rest}
    if "state_dict" in entries:
        entries["model"] = entries.pop("state_dict")
    for name, key in _LISTS.items():
        if (states := entries.pop(key, None)) is not None:
            entries[name] = states[0] if len(states) == 1 else states


def join(entries: dict[str, Any]) -> None:
    """Undo ``split``."""
    if "model" in entries:
        entries["state_dict"] = entries.pop("model")
    for name, key in _LISTS.items():
        if (states := entries.pop(name, None)) is not None:
            entries[key] = states if isinstance(states, list) else [states] if states else []
    entries.update(entries.pop("trainer", {}))


def take_objects(entries: dict[str, Any]) -> dict[str, AsPickled]:
    """Take out the hyperparameters that are not plain data, to be pickled as Lightning does.

    A model's constructor needs its dataclasses, enums and classes back as what they were.
    """
    keys = [key for key in _SETTINGS if not _is_plain(entries.get(key))]
    return {key: AsPickled(scrub_data(entries.pop(key))) for key in keys}


def check_hyperparameters(owner: Any) -> None:
    """Refuse, before any training, a module's or a datamodule's that could not be stored."""
    for name, value in dict(getattr(owner, "hparams", None) or {}).items():
        try:
            if isinstance(value, nn.Module) and next(value.parameters(), None) is not None:
                raise ConfigError("It is a module with weights, which state_dict holds already.")
            if not _is_plain(value):
                Encoded(AsPickled({name: value}))
        except Exception as error:
            raise ConfigError(
                f"The hyperparameter {name!r} of {type(owner).__name__} cannot be stored. {error} "
                f"Leave it out with save_hyperparameters(ignore=[{name!r}])."
            ) from error


def _is_plain(value: Any) -> bool:
    if type(value) in (list, tuple):
        return all(map(_is_plain, value))
    if type(value) is dict:
        return all(map(_is_plain, [*value, *value.values()]))
    simple = isinstance(value, str | int | float | None)
    return simple and not isinstance(value, enum.Enum | os.PathLike)
