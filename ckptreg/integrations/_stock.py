"""The arguments and file conventions that mmengine's and mmcv's stock hooks have in common."""

from __future__ import annotations

import inspect
import os
import re
import string
from collections.abc import Iterable, Mapping
from typing import Any

from ckptreg._errors import ConfigError, near
from ckptreg._storage.sources import is_url

_ONE_OF_SEVERAL = "optimizer."
_KINDS: dict[str, tuple[Any, str]] = {
    "plugins": (list | tuple, "a list"),
    "init_from": (str | os.PathLike | None, "a path or a URL"),
    "init_key": (str | None, "an entry's name"),
    "resume": (bool | str | os.PathLike | None, "True, False, a path or a URL"),
    "skip": (Iterable, "a list of names"),
    "strict": (bool, "True or False"),
    "background": (bool, "True or False"),
    "check_finite": (bool, "True or False"),
    "storage_options": (Mapping | None, "a dict"),
}


def check_arguments(hook: Any, **added: object) -> None:
    """Check the arguments that the stock hook has taken unchecked, and those that ours adds."""
    constructors = (vars(kind).get("__init__") for kind in type(hook).__mro__)
    known = [name for init in constructors if init for name in inspect.signature(init).parameters]
    for name in hook.args:
        hints = "".join(f" Did you mean {close!r}?" for close in near(name, known)[:1])
        raise ConfigError(f"{type(hook).__name__} has no argument {name!r}.{hints}")
    for name in ("interval", "max_keep_ckpts", "save_begin"):
        if type(number := getattr(hook, name, 0)) is not int:
            raise ConfigError(f"{name} must be a whole number, not {number!r}.")
    for name, value in added.items():
        kind, wanted = _KINDS[name]
        if not isinstance(value, kind):  # The value itself may be a secret, so it is not shown.
            raise ConfigError(f"{name} must be {wanted}, not {type(value).__name__}.")


def retention(max_keep_ckpts: int) -> list[dict[str, Any]]:
    """``max_keep_ckpts`` as a list of plugins."""
    return [{"type": "keep_last", "n": max_keep_ckpts}] if max_keep_ckpts > 0 else []


def numbered_name(filename_tmpl: str) -> str:
    """``filename_tmpl`` as a ``Layout`` writes it, with ``{step}`` in place of ``{}``."""
    try:
        parts = list(string.Formatter().parse(filename_tmpl))
    except (TypeError, ValueError) as error:
        raise ConfigError(f"filename_tmpl {filename_tmpl!r} cannot be used: {error}.") from error
    if [field for _, field, _, _ in parts if field is not None] not in ([""], ["0"]):
        raise ConfigError(f"filename_tmpl must have one {{}} for the step, not {filename_tmpl!r}.")
    return re.sub(r"(?<!\{)\{0?(?=[:}])", "{step", filename_tmpl)


def directory(out_dir: str | os.PathLike[str] | None, work_dir: str) -> str:
    """The run's directory: ``work_dir``, or a folder of the same name in ``out_dir``."""
    if not out_dir or os.fspath(out_dir) == work_dir:
        return work_dir
    return joined(out_dir, os.path.basename(work_dir.rstrip(os.sep)))


def joined(folder: str | os.PathLike[str], name: str) -> str:
    folder = os.fspath(folder)
    return f"{folder.rstrip('/')}/{name}" if is_url(folder) else os.path.join(folder, name)


def named_optimizers(several: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """Name each of several optimizers, or their states, so that the core checks them singly."""
    return {_ONE_OF_SEVERAL + name: value for name, value in several}


def nest_optimizers(entries: dict[str, Any]) -> None:
    """Put several optimizers' states under one entry, as the stock hooks store them."""
    for key in [key for key in entries if key.startswith(_ONE_OF_SEVERAL)]:
        entries.setdefault("optimizer", {})[key.removeprefix(_ONE_OF_SEVERAL)] = entries.pop(key)


def unnest_optimizers(entries: dict[str, Any]) -> None:
    """Undo ``nest_optimizers``."""
    stored = entries.get("optimizer")
    if isinstance(stored, Mapping) and "param_groups" not in stored:
        entries.update(named_optimizers(entries.pop("optimizer").items()))
