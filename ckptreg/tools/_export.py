"""A folder that ``from_pretrained`` opens: safetensors shards, their index, and a config."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, closing
from decimal import Decimal
from typing import Any

from ckptreg._errors import ConfigError, listing, warn
from ckptreg._formats import pretrained, safetensors
from ckptreg._formats.stored import StoredTensor
from ckptreg._storage.sources import Source, StorageOptions, split, store_at
from ckptreg._storage.store import TEMPORARY, Store
from ckptreg.tools._output import TO_OVERWRITE, drain, refuse_inputs

_SIZE = re.compile(r"(\d+(?:\.\d+)?) *(?:([KMGT])(I?))?B?")
_DEFAULT_SHARD_SIZE = "5GB"


class OutputFolder:
    """Writes the weights into a folder, and leaves its other files, such as a tokenizer, alone."""

    def __init__(
        self,
        path: Source,
        inputs: Iterable[Source],
        *,
        shard_size: int | str | None,
        config: Source | None,
        is_adapter: bool,
        overwrite: bool,
        options: StorageOptions,
    ) -> None:
        self._store, self._overwrite = store_at(path, options), overwrite
        self.path = str(self._store.locate())
        if is_adapter and shard_size is not None:
            raise ConfigError("peft reads no shards of an adapter. Give no shard size.")
        self._shard_size = _in_bytes(_DEFAULT_SHARD_SIZE if shard_size is None else shard_size)
        self._stem = "adapter_model" if is_adapter else "model"
        self._config_name = pretrained.ADAPTER_CONFIG if is_adapter else pretrained.CONFIG
        self._config = None if config is None else _read_json(*split(config, options))
        self._existing = self._store.list()
        ours = re.compile(rf"{self._stem}(-\d+-of-\d+)?\.safetensors(\.index\.json)?")
        self._old = sorted(filter(ours.fullmatch, self._existing))
        refuse_inputs([self.path, *map(self._store.locate, self._old)], inputs)
        if self._old and not overwrite:
            raise ConfigError(f"{self.path} has {listing(self._old)}. {TO_OVERWRITE}")

    def choose_config(self, of_source: dict[str, Any] | None, dtype: str | None) -> None:
        """Take the source's config if there is no other, and have it name the weights' dtype."""
        if self._config is None and (self._overwrite or self._config_name not in self._existing):
            self._config = of_source
        if self._config and dtype:  # `from_pretrained` casts the weights to the config's dtype.
            self._config = _with_dtype(self._config, dtype)

    def write(self, weights: Mapping[str, Any], *, dry_run: bool) -> None:
        """Write the folder. A tied tensor goes under each of its keys, as the format has no ties.

        Leaving one out would be right only for a model that ties the same keys again.
        """
        files = {**self._config_file(), **self._weight_files(weights)}
        if dry_run:
            for pieces, _ in files.values():
                drain(pieces)
            return
        # A folder is a model only once its last file, the index or the one file of weights, is
        # there. An older model stays whole until all of the new one has been written beside it.
        prefix = TEMPORARY if self._old or files.keys() & self._existing.keys() else ""
        with ExitStack() as on_error:
            for name, (pieces, size) in files.items():
                self._store.write(prefix + name, pieces, size)
                on_error.callback(self._store.delete, prefix + name)
            on_error.pop_all()
        for name in sorted(self._old, key=lambda name: "-of-" in name):  # The index goes first.
            self._store.delete(name)
        for name in files if prefix else ():
            self._store.move_file(prefix + name, name)
        if self._config is None and self._config_name not in self._existing:
            warn(f"{self.path} has no {self._config_name}. Copy one, or pass config= (--config).")

    def _config_file(self) -> dict[str, tuple[Iterable[bytes], int]]:
        if self._config is None:
            return {}
        if self._overwrite or self._config_name not in self._existing:
            return {self._config_name: _json_file(self._config)}
        if _read_json(self._store, self._config_name) != self._config:
            raise ConfigError(f"{self.path} has another {self._config_name}. {TO_OVERWRITE}")
        return {}

    def _weight_files(self, weights: Mapping[str, Any]) -> dict[str, tuple[Iterable[bytes], int]]:
        safetensors.check(weights)
        shards: list[dict[str, StoredTensor]] = [{}]
        room = self._shard_size
        for key, tensor in weights.items():
            if tensor.nbytes > room and shards[-1] and self._stem == "model":
                shards.append({})
                room = self._shard_size
            shards[-1][key], room = tensor, room - tensor.nbytes
        if len(shards) == 1:
            return {f"{self._stem}.safetensors": safetensors.encode(weights)}
        named = {
            f"model-{number:05}-of-{len(shards):05}.safetensors": shard
            for number, shard in enumerate(shards, start=1)
        }
        index = {
            "metadata": {"total_size": sum(tensor.nbytes for tensor in weights.values())},
            "weight_map": {key: name for name, shard in named.items() for key in shard},
        }
        files = {name: safetensors.encode(shard) for name, shard in named.items()}
        return {**files, "model.safetensors.index.json": _json_file(index)}


def _with_dtype(config: dict[str, Any], dtype: str) -> dict[str, Any]:
    """A config with its dtype replaced, also in the nested configs of the model's parts."""
    inner = {
        k: _with_dtype(v, dtype)
        for k, v in config.items()
        if k.endswith("_config") and isinstance(v, dict) and "model_type" in v
    }
    return config | inner | {key: dtype for key in ("dtype", "torch_dtype") if key in config}


def _read_json(store: Store, name: str) -> dict[str, Any]:
    with closing(store.open(name)) as blob:
        return pretrained.read_json(blob)


def _json_file(data: Any) -> tuple[Iterable[bytes], int]:
    content = json.dumps(data, indent=2).encode() + b"\n"
    return [content], len(content)


def _in_bytes(size: int | str) -> int:
    if match := _SIZE.fullmatch(str(size).strip().upper()):
        number, unit, binary = match.groups()
        scale = (1024 if binary else 1000) ** " KMGT".index(unit or " ")
        if count := int(Decimal(number) * scale):
            return count
    raise ConfigError(f"A shard's size is like '5GB', '500MiB' or a number of bytes, not {size!r}.")
