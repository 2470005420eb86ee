"""Weights from elsewhere: mmengine's aliases, ``load_from``, and the scheme for ``init_cfg``."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from mmengine import runner as zoo
from mmengine.dist import all_gather_object
from mmengine.runner import CheckpointLoader, Runner

import ckptreg
from ckptreg.integrations.mmengine import _private, _state
from ckptreg.integrations.mmengine._log import logger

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


def resolved(source: str | os.PathLike[str]) -> str:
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

    def serve_scheme(self) -> None:
        """Have ``init_cfg=dict(type="Pretrained", checkpoint="ckptreg://...")`` come here."""
        CheckpointLoader.register_scheme(SCHEME, self.load_from_ckptreg, force=True)

    # mmengine logs a loader's name, less its first ten letters.
    def load_from_ckptreg(self, filename: str, map_location: Any = None) -> dict[str, Any]:
        weights, report = ckptreg.read_weights(
            resolved(filename),
            plugins=self._plugins_for(filename),
            storage_options=self.storage_options,
        )
        logger.info("Read %s", report)
        return {"state_dict": weights}

    def read(self, source: str) -> Any:
        return ckptreg.read(resolved(source), storage_options=self.storage_options)

    def load(
        self,
        runner: Runner,
        source: str,
        purpose: ckptreg.Purpose,
        *,
        key: str | None,
        strict: bool,
    ) -> None:
        """Fill the model, and make its EMA copy equal to it."""
        model, weights = _state.model_of(runner), resolved(source)
        logger.info("Loading weights for %s", "a warm start" if purpose == "init" else "evaluation")
        failure = None
        try:
            if _state.load_listeners(runner):
                weights = self.read(source)
                _state.show_to_hooks(runner, weights, resuming=False)  # type: ignore[arg-type]
            ckptreg.load_weights(
                model,
                weights,
                plugins=self._plugins_for(source),
                purpose=purpose,
                key=key,
                strict=strict,
                storage_options=self.storage_options,
            )
        except Exception as error:
            failure = str(error)
            raise
        finally:
            failures = all_gather_object(failure)  # Or the other ranks would wait for this one.
        for rank, failure in enumerate(failures):
            if failure is not None:
                raise ckptreg.CheckpointError(f"Rank {rank} could not load its weights: {failure}")
        if (ema := _state.ema_of(runner)) is not None:
            ema.module.load_state_dict(model.state_dict())

    def _plugins_for(self, source: str) -> list[Any]:
        classifier = os.fspath(source).removeprefix(SCHEME).startswith("mmcls://")
        return [*(_BACKBONE_ONLY if classifier else []), *self.plugins]
