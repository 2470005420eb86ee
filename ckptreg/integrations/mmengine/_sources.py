"""Weights from elsewhere: paths, URLs and mmengine's aliases, for any kind of load."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from mmengine import runner as zoo
from mmengine.runner import Runner
from torch import nn

import ckptreg
from ckptreg._errors import logger
from ckptreg._mmengine_scheme import SCHEME
from ckptreg._secrets import scrub
from ckptreg._session import ranks
from ckptreg._storage.sources import Source, is_url
from ckptreg.integrations import _weights
from ckptreg.integrations._options import Options
from ckptreg.integrations.mmengine import _other_hooks, _private

T = TypeVar("T")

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


def read(source: Source, options: Options) -> Any:
    return ckptreg.read(resolved(source), storage_options=options.storage_options)


def plugins_for(source: Source, options: Options) -> list[Any]:
    is_classifier = os.fspath(source).removeprefix(SCHEME).startswith("mmcls://")
    return [*(_BACKBONE_ONLY if is_classifier else []), *options.plugins]


def load(runner: Runner, source: Source, options: Options, purpose: ckptreg.Purpose) -> None:
    """Show a file to the other hooks, and fill the model from what they leave of it."""
    name = scrub(resolved(source), options.storage_options)

    def fill(module: nn.Module, entries: Mapping[str, Any], label: str) -> None:
        plugins = [*plugins_for(source, options), _IntoWrappers(module)]
        key = "state_dict" if isinstance(entries.get("state_dict"), Mapping) else None
        _weights.fill(module, entries, replace(options, plugins=plugins), purpose, key, name=label)

    def load_on_this_rank() -> None:
        entries = _entries(runner, source, options, options.init_key if purpose == "init" else None)
        _other_hooks.show(runner, entries, partial(fill, label=f"{name} (for the EMA copy)"))
        fill(_other_hooks.unwrapped(runner.model), entries, name)

    logger.info("Loading weights for %s", "a warm start" if purpose == "init" else "evaluation")
    resumes = _private.resumes(runner)
    _private.set_resumes(runner, False)
    try:
        with _other_hooks.ema_models_restored(runner):
            on_all_ranks(load_on_this_rank)
    finally:
        _private.set_resumes(runner, resumes)


def _entries(runner: Runner, source: Source, options: Options, key: str | None) -> dict[str, Any]:
    """A file's entries. EMA hooks look for the weights only under ``state_dict``."""
    entries = read(source, options)
    if not isinstance(entries, dict):
        entries = {}
    elif key is None and ("state_dict" in entries or not _other_hooks.ema_models(runner)):
        return entries
    entries.pop("ema_state_dict", None)
    entries["state_dict"], _ = ckptreg.read_weights(
        resolved(source), key=key, storage_options=options.storage_options
    )
    return entries


def on_all_ranks(work: Callable[[], T]) -> T:
    """Do the work on each rank. If one fails, all raise, or the others would wait for it."""
    return ranks.current(distributed=True, timeout=1800).together("load.weights", work)


class _IntoWrappers:
    """A plugin that adds ``module.`` for each wrapper inside the model, as mmengine does."""

    def __init__(self, model: nn.Module) -> None:
        parts = model.named_modules()
        self._paths = [
            f"{path}." for path, part in parts if _other_hooks.unwrapped(part) is not part
        ]

    @ckptreg.hookimpl(trylast=True)
    def remap_keys(self, weights: ckptreg.Weights, target: Mapping[str, Any]) -> None:
        for path in self._paths:
            inside = {k: f"{path}module.{k[len(path) :]}" for k in weights if k.startswith(path)}
            weights.rename(
                {k: new for k, new in inside.items() if new in target and new not in weights}
            )
