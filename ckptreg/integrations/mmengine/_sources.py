"""Weights from elsewhere: paths, URLs and mmengine's aliases, for any kind of load."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from mmengine import runner as zoo
from mmengine.dist import all_gather_object
from mmengine.runner import Runner
from mmengine.utils import get_object_from_string
from torch import nn

import ckptreg
from ckptreg._errors import logger
from ckptreg._mmengine_scheme import SCHEME
from ckptreg._secrets import scrub
from ckptreg._storage.sources import is_url
from ckptreg.integrations import _weights
from ckptreg.integrations.mmengine import _listeners, _private

Source = str | os.PathLike[str]

_ZOOS = {
    "open-mmlab": zoo.get_external_models,
    "openmmlab": zoo.get_external_models,
    "mmcls": zoo.get_mmcls_models,
    "modelzoo": zoo.get_torchvision_models,
    "torchvision": zoo.get_torchvision_models,
}
# An mmcls:// name stands for the backbone of a classifier.
_BACKBONE_ONLY = [
    {"type": "drop", "patterns": [r"^(?!backbone\.).*"], "when": ["init", "eval"]},
    {"type": "rename", "rules": {r"^backbone\.": ""}, "when": ["init", "eval"]},
]


def resolved(source: Source) -> str:
    """The path or URL that a source stands for."""
    text = os.fspath(source).removeprefix(SCHEME)
    alias, _, name = text.partition("://")
    if alias not in _ZOOS or not name:
        return text
    if _ZOOS[alias] is zoo.get_external_models:
        name = zoo.get_deprecated_model_names().get(name, name)
    if (url := _ZOOS[alias]().get(name)) is None:
        raise ckptreg.NotFoundError(f"mmengine knows no model {text}. Give its path or its URL.")
    return str(url) if is_url(url) else os.path.join(_private.cache_home(), url)


@dataclass(frozen=True)
class Sources:
    """Reads anyone's weights safely, through one Hook's plugins."""

    plugins: Sequence[Any] = ()
    storage_options: Mapping[str, Any] | None = None

    @classmethod
    def of(cls, plugins: Sequence[Any], storage_options: Mapping[str, Any] | None) -> Sources:
        """Take the plugins as a config lists them."""
        if isinstance(plugins, list | tuple):
            plugins = [*map(_with_class, plugins)]
        return cls(plugins, storage_options)

    def read(self, source: Source) -> Any:
        return ckptreg.read(resolved(source), storage_options=self.storage_options)

    def read_weights(self, source: Source) -> dict[str, Any]:
        weights, report = ckptreg.read_weights(
            resolved(source),
            plugins=self._plugins_for(source),
            storage_options=self.storage_options,
        )
        logger.info("Read %s", report)
        return weights

    def load(
        self,
        runner: Runner,
        source: Source,
        *,
        purpose: ckptreg.Purpose,
        strict: bool,
        key: str | None = None,
    ) -> None:
        """Show a file to the other hooks, and fill the model from what they leave of it."""
        name = scrub(resolved(source), self.storage_options)

        def fill(module: nn.Module, entries: Mapping[str, Any], label: str) -> None:
            _weights.fill(
                module,
                entries,
                purpose=purpose,
                plugins=[*self._plugins_for(source), _IntoWrappers(module)],
                strict=strict,
                key="state_dict" if isinstance(entries.get("state_dict"), Mapping) else None,
                name=label,
            )

        logger.info("Loading weights for %s", "a warm start" if purpose == "init" else "evaluation")
        resumes = _private.resumes(runner)
        _private.set_resumes(runner, False)
        try:
            with on_all_ranks(), _listeners.averages_restored(runner):
                entries = self._entries(runner, source, key)
                _listeners.show(runner, entries, partial(fill, label=f"{name} (for the EMA copy)"))
                fill(_listeners.unwrapped(runner.model), entries, name)
        finally:
            _private.set_resumes(runner, resumes)

    def _entries(self, runner: Runner, source: Source, key: str | None) -> dict[str, Any]:
        """A file's entries. EMA hooks look for the weights only under ``state_dict``."""
        entries = self.read(source)
        if not isinstance(entries, dict):
            entries = {}
        elif key is None and ("state_dict" in entries or not _listeners.averages(runner)):
            return entries
        entries.pop("ema_state_dict", None)
        entries["state_dict"], _ = ckptreg.read_weights(
            resolved(source), key=key, storage_options=self.storage_options
        )
        return entries

    def _plugins_for(self, source: Source) -> list[Any]:
        classifier = os.fspath(source).removeprefix(SCHEME).startswith("mmcls://")
        return [*(_BACKBONE_ONLY if classifier else []), *self.plugins]


@contextmanager
def on_all_ranks() -> Iterator[None]:
    """Raise on every rank if one fails, or the others would wait for it."""
    try:
        yield
    except Exception as error:
        all_gather_object(str(error))
        raise
    for rank, failure in enumerate(all_gather_object(None)):
        if failure is not None:
            raise ckptreg.CheckpointError(f"Rank {rank} could not load its weights: {failure}")


def _with_class(plugin: Any) -> Any:
    """mmengine dumps a class in a pure Python config as its dotted name, and imports that again."""
    name = plugin.get("type") if isinstance(plugin, Mapping) else None
    if isinstance(name, str) and "." in name and (found := get_object_from_string(name)):
        return {**plugin, "type": found}
    return plugin


class _IntoWrappers:
    """mmengine's loader sees through each registered wrapper, at any depth of the model."""

    def __init__(self, model: nn.Module) -> None:
        parts = model.named_modules()
        self._paths = [f"{path}." for path, part in parts if _listeners.unwrapped(part) is not part]

    @ckptreg.hookimpl(trylast=True)
    def remap_keys(self, weights: ckptreg.Weights, target: Mapping[str, Any]) -> None:
        for path in self._paths:
            inside = {k: f"{path}module.{k[len(path) :]}" for k in weights if k.startswith(path)}
            weights.rename(
                {k: new for k, new in inside.items() if new in target and new not in weights}
            )
