"""The arguments and file conventions that mmengine's and mmcv's stock hooks have in common."""

from __future__ import annotations

import inspect
import os
import pydoc
import re
import string
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from ckptreg._errors import ConfigError, logger, near
from ckptreg._policy.layout import Layout
from ckptreg._policy.registry import Plugins
from ckptreg._session.preemption import Cadence
from ckptreg._storage.sources import Source, StorageOptions, is_url
from ckptreg.integrations import _epochs
from ckptreg.integrations._checkpointer import TrainerCheckpointer

_ONE_OF_SEVERAL = "optimizer."
_KINDS: dict[str, tuple[Any, str]] = {
    "plugins": (list | tuple, "a list"),
    "init_from": (str | os.PathLike | None, "a path or a URL"),
    "init_key": (str | None, "an entry's name"),
    "resume": (bool | str | os.PathLike | None, "True, False, a path or a URL"),
    "skip": (Iterable, "a list of names"),
    "storage_options": (Mapping | None, "a dict"),
    **dict.fromkeys(
        ["strict", "background", "incremental", "check_finite"], (bool, "True or False")
    ),
}


@dataclass
class Options:
    """The arguments that a Hook adds to the stock hook's.

    A wrong one raises here, when the Hook is built, and not once the data has loaded.
    """

    plugins: Sequence[Any] = ()
    storage_options: StorageOptions = None
    init_from: Source | None = None
    skip: Any = ()
    strict: bool = True
    background: bool = False
    incremental: bool = False
    check_finite: bool = True
    preemption: bool | Iterable[int] = False
    every_minutes: float | None = None
    init_key: str | None = None
    resume: bool | Source = True

    def __post_init__(self) -> None:
        for name, (kind, wanted) in _KINDS.items():
            if not isinstance(value := getattr(self, name), kind):  # It may be a secret.
                raise ConfigError(f"{name} must be {wanted}, not {type(value).__name__}.")
        self.skip = [self.skip] if isinstance(self.skip, str) else list(self.skip)
        self.plugins = [_with_class(plugin) for plugin in self.plugins]
        self.plugin_names = list(Plugins(self.plugins).by_name)
        Cadence(self.preemption, self.every_minutes)

    def open_run(
        self, hook: Any, folder: str, layout: Layout, adapter: Any, *plugins: Any
    ) -> TrainerCheckpointer:
        """``adapter`` has the state as ``objects``, and is both its translator and a plugin."""
        kept = [{"type": "keep_last", "n": hook.max_keep_ckpts}] if hook.max_keep_ckpts > 0 else []
        checkpointer = TrainerCheckpointer(
            folder,
            adapter.objects,
            plugins=[*self.plugins, *kept, adapter, *plugins],
            layout=layout,
            background=self.background,
            incremental=self.incremental,
            check_finite=self.check_finite,
            preemption=self.preemption,
            every_minutes=self.every_minutes,
            storage_options=self.storage_options,
            translator=adapter,
        )
        logger.info("Checkpoints will be saved to %s.", checkpointer.directory)
        return checkpointer


def take_options(hook: Any, *, but: Iterable[str]) -> Options:
    """Take ours from the arguments that the stock hook did not know, and check all the others."""
    ours = [field.name for field in fields(Options) if field.name not in but]
    given = {name: hook.args.pop(name) for name in ours if name in hook.args}
    constructors = (vars(kind).get("__init__") for kind in type(hook).__mro__)
    known = [name for init in constructors if init for name in inspect.signature(init).parameters]
    for name in hook.args:
        hints = "".join(f" Did you mean {close!r}?" for close in near(name, ours + known)[:1])
        raise ConfigError(f"{type(hook).__name__} has no argument {name!r}.{hints}")
    for name in ("interval", "max_keep_ckpts", "save_begin"):
        if type(number := getattr(hook, name, 0)) is not int:
            raise ConfigError(f"{name} must be a whole number, not {number!r}.")
    return Options(**given)


def _with_class(plugin: Any) -> Any:
    """mmengine dumps a class in a pure Python config as its dotted name. Import that again."""
    name = plugin.get("type") if isinstance(plugin, Mapping) else None
    if isinstance(name, str) and "." in name and (found := pydoc.locate(name)):
        return {**plugin, "type": found}
    return plugin


def check_only_one(hook: Any, runner: Any, stock_class: type, config_key: str) -> None:
    if any(isinstance(other, stock_class) and other is not hook for other in runner.hooks):
        raise ConfigError(
            "The runner has a second checkpoint hook, which would write the same files. "
            f"Give {type(hook).__name__} as {config_key}, not in custom_hooks."
        )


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
