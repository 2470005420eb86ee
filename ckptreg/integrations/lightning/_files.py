"""A Lightning checkpoint's entries, and what the core and the plugins call them."""

from __future__ import annotations

import enum
import os
from collections.abc import Mapping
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


def split(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    """Lightning's entries under the names that plugins know from other trainers.

    One optimizer's or scheduler's state stands by itself, and several are a list. ``"trainer"``
    has all else that a resume hands back: the loops, the callbacks and the user's own entries.
    """
    rest = dict(checkpoint)
    named = {key: rest.pop(key) for key in (*_SETTINGS, "ckptreg") if key in rest}
    if "state_dict" in rest:
        named["model"] = rest.pop("state_dict")
    for name, key in _LISTS.items():
        if (states := rest.pop(key, None)) is not None:
            named[name] = states[0] if len(states) == 1 else states
    if (keys := rest.get(OWN, {}).get("keys")) is not None:  # Plugins have added the others.
        named |= {key: rest.pop(key) for key in rest.keys() - {*keys, OWN}}
    return {**named, "trainer": rest}


def join(named: Mapping[str, Any]) -> dict[str, Any]:
    """Undo ``split``."""
    rest = dict(named)
    checkpoint = dict(rest.pop("trainer", {}))
    if "model" in rest:
        checkpoint["state_dict"] = rest.pop("model")
    for name, key in _LISTS.items():
        if (states := rest.pop(name, None)) is not None:
            checkpoint[key] = states if isinstance(states, list) else [states] if states else []
    return {**rest, **checkpoint}


class Translator:
    """Makes a file one that ``load_from_checkpoint`` opens."""

    def __init__(self) -> None:
        self._objects: dict[str, AsPickled] = {}

    def outgoing(self, entries: dict[str, Any]) -> None:
        checkpoint = join(entries) | self._objects
        entries.clear()
        entries.update(checkpoint)

    def incoming(self, entries: dict[str, Any]) -> None:
        named = split(entries)
        entries.clear()
        entries.update(named)

    def take_objects(self, named: dict[str, Any]) -> None:
        """Take out the hyperparameters that are not plain data, to be pickled as Lightning does.

        A model's constructor needs its dataclasses, enums and classes back as what they were.
        """
        self._objects = {}
        for key in _SETTINGS:
            if key in named and not _is_plain(named[key]):
                self._objects[key] = AsPickled(scrub_data(named.pop(key)))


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
