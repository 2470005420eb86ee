"""The arguments and file conventions that mmengine's and mmcv's stock hooks have in common."""

from __future__ import annotations

import inspect
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import fields
from typing import Any

from ckptreg._errors import ConfigError, logger, near
from ckptreg._policy.layout import Layout
from ckptreg._storage.sources import is_url
from ckptreg.integrations import _epochs
from ckptreg.integrations._checkpointer import TrainerCheckpointer
from ckptreg.integrations._options import Options

_ONE_OF_SEVERAL = "optimizer."


def open_run(
    hook: Any, folder: str, layout: Layout, state: Any, *more_plugins: Any
) -> TrainerCheckpointer:
    """The Hook's ``Checkpointer``. Its ``state`` is a plugin too."""
    kept = [{"type": "keep_last", "n": hook.max_keep_ckpts}] if hook.max_keep_ckpts > 0 else []
    plugins = [*hook.options.plugins, *kept, state, *more_plugins]
    checkpointer = TrainerCheckpointer(folder, layout, state, hook.options, plugins)
    checkpointer.watch()
    logger.info("Checkpoints will be saved to %s.", checkpointer.directory)
    return checkpointer


def take_options(hook: Any, *, but: Iterable[str]) -> Options:
    """Take ours from the arguments that the stock hook did not know, and check all the others."""
    ours = [field.name for field in fields(Options) if field.name not in but]
    constructors = (vars(kind).get("__init__") for kind in type(hook).__mro__)
    known = [name for init in constructors if init for name in inspect.signature(init).parameters]
    for name in sorted(hook.args.keys() - ours):
        hints = "".join(f" Did you mean {close!r}?" for close in near(name, ours + known)[:1])
        raise ConfigError(f"{type(hook).__name__} has no argument {name!r}.{hints}")
    for name in ("interval", "max_keep_ckpts", "save_begin"):
        if type(number := getattr(hook, name, 0)) is not int:
            raise ConfigError(f"{name} must be a whole number, not {number!r}.")
    return Options(**{name: hook.args.pop(name) for name in list(hook.args)})


def check_only_one(hook: Any, runner: Any, stock_class: type, config_key: str) -> None:
    if any(isinstance(other, stock_class) and other is not hook for other in runner.hooks):
        raise ConfigError(
            "The runner has a second checkpoint hook, which would write the same files. "
            f"Give {type(hook).__name__} as {config_key}, not in custom_hooks."
        )


def numbered_name(filename_tmpl: str) -> str:
    """``filename_tmpl`` as a ``Layout`` writes it, with ``{step}`` in place of ``{}``."""
    numbered, count = re.subn(r"(?<!\{)\{0?(?=[:}])", "{step", str(filename_tmpl))
    if count != 1:
        raise ConfigError(f"filename_tmpl must have one {{}} for the step, not {filename_tmpl!r}.")
    return numbered


def directory(out_dir: str | os.PathLike[str] | None, work_dir: str) -> str:
    """The run's directory: ``work_dir``, or a folder of the same name in ``out_dir``."""
    if not out_dir or os.fspath(out_dir) == work_dir:
        return work_dir
    return joined(out_dir, os.path.basename(work_dir.rstrip(os.sep)))


def joined(folder: str | os.PathLike[str], name: str) -> str:
    folder = os.fspath(folder)
    return f"{folder.rstrip('/')}/{name}" if is_url(folder) else os.path.join(folder, name)


def named_optimizers(optimizer: Any) -> dict[str, Any]:
    """One optimizer or a mapping of several, under names by which the core checks them singly."""
    if hasattr(optimizer, "items"):
        return {_ONE_OF_SEVERAL + name: value for name, value in optimizer.items()}
    return {"optimizer": optimizer}


def to_stock(entries: dict[str, Any]) -> None:
    """Put several optimizers' states under one entry, and add no entry that is not needed."""
    if not entries.get(_epochs.ENTRY):
        entries.pop(_epochs.ENTRY, None)
    for key in [key for key in entries if key.startswith(_ONE_OF_SEVERAL)]:
        entries.setdefault("optimizer", {})[key.removeprefix(_ONE_OF_SEVERAL)] = entries.pop(key)


def from_stock(entries: dict[str, Any]) -> None:
    """Undo ``to_stock``."""
    entries.setdefault(_epochs.ENTRY, {})
    stored = entries.get("optimizer")
    if isinstance(stored, Mapping) and "param_groups" not in stored:
        entries.update(named_optimizers(entries.pop("optimizer")))
