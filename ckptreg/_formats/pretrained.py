"""The folders that ``save_pretrained`` writes: one file of weights, or shards and their index."""

from __future__ import annotations

import json
import re
from collections import OrderedDict
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import PureWindowsPath
from typing import Any

from ckptreg._errors import ConfigError, CorruptCheckpointError, NotFoundError, listing
from ckptreg._formats import detect
from ckptreg._formats.blob import Blob
from ckptreg._formats.contents import Contents, reading
from ckptreg._formats.limits import MAX_HEADER_BYTES, LimitError

CONFIG, ADAPTER_CONFIG = "config.json", "adapter_config.json"
ADAPTER = "peft_adapter"
# The names that transformers, diffusers and peft give their weights, in their order of preference.
WEIGHTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "diffusion_pytorch_model.safetensors",
    "diffusion_pytorch_model.safetensors.index.json",
    "diffusion_pytorch_model.bin",
    "diffusion_pytorch_model.bin.index.json",
    "adapter_model.safetensors",
    "adapter_model.bin",
)
_INDEX = re.compile(r".*\.(bin|safetensors|pth?)\.index(\.\w+)?\.json")
# The end of a name such as `model-00001-of-00003.safetensors`.
SHARD = re.compile(r"-(\d{5,})-of-(\d{5,})(?:\.\w+)?(\.\w+)$")

# Opens a file in the folder by its name there, or raises `NotFoundError`.
OpenFile = Callable[[str], Blob]


def is_index(name: str) -> bool:
    """Whether this is the name of an index of shards, such as ``model.safetensors.index.json``."""
    return bool(_INDEX.fullmatch(name))


def open_folder(folder: str, open_file: OpenFile) -> Contents | None:
    """The weights in a model's folder with its config, or None if it has none by a usual name."""
    for name in WEIGHTS:
        if blob := _open_if_present(name, open_file):
            break
    else:
        return None
    with ExitStack() as on_error:
        contents = on_error.enter_context(parse(name, blob, open_file))
        if contents.adapter_config is None:
            if _read_if_present(ADAPTER_CONFIG, open_file) is not None:
                raise ConfigError(
                    f"{folder} holds both a model and a peft adapter. Name the file to read: "
                    f"{name}, or the adapter's."
                )
            contents.config = _read_if_present(CONFIG, open_file)
        on_error.pop_all()
    return contents


def parse(name: str, blob: Blob, open_file: OpenFile) -> Contents:
    """A file, with those beside it that belong to it: an index's shards, an adapter's config."""
    contents = _join_shards(blob, open_file) if is_index(name) else detect.parse(blob)
    if name.startswith("adapter_model."):
        with ExitStack() as on_error:
            on_error.enter_context(contents)
            contents.adapter_config = _read_if_present(ADAPTER_CONFIG, open_file) or {}
            on_error.pop_all()
        if isinstance(contents.data, dict):
            # The config rides with the module versions, so it is still there after a `read`.
            contents.data = OrderedDict(contents.data)
            vars(contents.data)["_metadata"] = {"": {ADAPTER: contents.adapter_config}}
    return contents


def read_json(blob: Blob) -> dict[str, Any]:
    """The object in a JSON file, such as a config or an index."""
    with reading(blob.name):
        if blob.size > MAX_HEADER_BYTES:
            raise LimitError(f"it is larger than {MAX_HEADER_BYTES:,} bytes")
        try:
            return {**json.loads(blob.read(0, blob.size))}
        except (ValueError, TypeError, RecursionError) as error:
            raise CorruptCheckpointError(
                f"{blob.name} does not hold a JSON object ({str(error)[:120]}). Correct it, or "
                "copy or download it again."
            ) from error


def shard_of_each_key(index: Blob) -> dict[str, str]:
    """An index's ``weight_map``. Its files must be inside its own folder."""
    try:
        shards: dict[str, str] = read_json(index)["weight_map"]
        for file in {*shards.values()}:
            path = PureWindowsPath(file)  # It knows drives and both kinds of slash.
            if path.anchor or ".." in path.parts:
                raise ValueError(f"{file!r} is outside its folder")
            if not (path.name and file.isprintable()):
                raise ValueError(f"{file!r} is not the name of a file")
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise CorruptCheckpointError(
            f"{index.name} is not a sound index of shards ({type(error).__name__}: "
            f"{str(error)[:120]}). Copy or download it again."
        ) from error
    return shards


def _join_shards(index: Blob, open_file: OpenFile) -> Contents:
    """One state dict of all the shards' tensors. Only their tables of contents are read."""
    whole = Contents(index, "index", {})
    with ExitStack() as on_error:
        on_error.enter_context(whole)
        files, shards, missing = shard_of_each_key(index), {}, []
        for file in sorted({*files.values()}):
            if blob := _open_if_present(file, open_file):
                whole.others[file] = blob
                shards[file] = detect.parse(blob)
            else:
                missing.append(file)
        if missing:
            raise NotFoundError(
                f"{index.name} lists shards that are missing: {listing(missing)}. Copy or download "
                "them into its folder."
            )
        held = {file: s.data if isinstance(s.data, dict) else {} for file, s in shards.items()}
        for key, file in files.items():
            if key not in held[file]:
                raise CorruptCheckpointError(
                    f"{shards[file].name} lacks {key!r}, which its index lists. They may be from "
                    "different saves; copy or download both again."
                )
            whole.data[key] = held[file][key]
        # `from_pretrained` also loads the tensors of a shard that the index does not mention.
        for tensors in held.values():
            whole.data.update({key: value for key, value in tensors.items() if key not in files})
        whole.checksummed = bool(shards) and all(shard.checksummed for shard in shards.values())
        whole.records = [record for shard in shards.values() for record in shard.records]
        on_error.pop_all()
    return whole


def _open_if_present(name: str, open_file: OpenFile) -> Blob | None:
    try:
        return open_file(name)
    except NotFoundError:
        return None


def _read_if_present(name: str, open_file: OpenFile) -> dict[str, Any] | None:
    if blob := _open_if_present(name, open_file):
        with closing(blob):
            return read_json(blob)
    return None
