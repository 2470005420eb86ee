"""Weights from elsewhere: mmengine's aliases, ``load_from``, and the scheme for ``init_cfg``."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from mmengine import runner as zoo
from mmengine.dist import all_gather_object
from mmengine.runner import CheckpointLoader, Runner
from torch import nn

import ckptreg
from ckptreg.integrations.mmengine import _private, _state
from ckptreg.integrations.mmengine._log import logger

Source = str | os.PathLike[str]

SCHEME = "ckptreg://"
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
    return str(url) if "://" in url else os.path.join(_private.cache_home(), url)


@dataclass(frozen=True)
class Sources:
    """Reads anyone's weights safely, through one Hook's plugins."""

    plugins: Sequence[Any] = ()
    storage_options: Mapping[str, Any] | None = None

    def serve_scheme(self, model: nn.Module | None = None) -> None:
        """Have ``init_cfg=dict(type="Pretrained", checkpoint="ckptreg://...")`` come here."""
        takers = list(_takers(model)) if model else []

        # mmengine logs a loader's name, less its first ten letters.
        def load_from_ckptreg(filename: str, map_location: Any = None) -> dict[str, Any]:
            weights, report = ckptreg.read_weights(
                resolved(filename),
                plugins=self._plugins_for(filename),
                storage_options=self.storage_options,
            )
            logger.info("Read %s", report)
            for source, owner, keys in takers:
                if source == filename and keys.isdisjoint(weights):
                    raise ckptreg.MismatchError(
                        f"None of the {len(weights)} tensors in {filename} match the {owner} whose "
                        f"init_cfg names it: its keys are like {min(weights, default=None)!r}. "
                        "List a plugin that renames them."
                    )
            return {"state_dict": weights}

        CheckpointLoader.register_scheme(SCHEME, load_from_ckptreg, force=True)

    def read(self, source: Source) -> Any:
        return ckptreg.read(resolved(source), storage_options=self.storage_options)

    def load(
        self,
        runner: Runner,
        source: Source,
        purpose: ckptreg.Purpose,
        *,
        key: str | None,
        strict: bool,
    ) -> None:
        """Fill the model, and make its EMA copy equal to it."""
        model = _state.model_of(runner)
        logger.info("Loading weights for %s", "a warm start" if purpose == "init" else "evaluation")
        with on_all_ranks():
            entries = self.read(source) if _state.load_listeners(runner) else None
            if entries is not None:
                _state.show_to_hooks(runner, entries, resuming=False)
            ckptreg.load_weights(
                model,
                resolved(source) if entries is None else entries,
                plugins=self._plugins_for(source),
                purpose=purpose,
                key=key,
                strict=strict,
                storage_options=self.storage_options,
            )
        if (ema := _state.ema_of(runner)) is not None:
            ema.module.load_state_dict(model.state_dict())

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


def _takers(model: nn.Module) -> Iterator[tuple[str, str, set[str]]]:
    """For each use of the scheme: the source, the module's class, and the keys it would take."""
    for module in model.modules():
        init_cfg = getattr(module, "init_cfg", None)
        for item in init_cfg if isinstance(init_cfg, list) else [init_cfg]:
            if isinstance(item, Mapping) and str(item.get("checkpoint")).startswith(SCHEME):
                # Backbones that do their own loading take their keys out of a whole model's.
                prefixes = ("", "backbone.", f"{item.get('prefix') or ''}".rstrip(".") + ".")
                keys = {prefix + key for prefix in prefixes for key in module.state_dict()}
                yield item["checkpoint"], type(module).__name__, keys
