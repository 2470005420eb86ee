"""Which of the files in anyone's folder are checkpoints."""

from __future__ import annotations

import mimetypes
import re
from contextlib import closing

from ckptreg._errors import StorageError, warn
from ckptreg._formats.pretrained import SHARD
from ckptreg._run.catalog import SET_ASIDE
from ckptreg._run.directory import Directory
from ckptreg._run.recognising import SUFFIXES
from ckptreg._storage.store import Item, Store

# Data sets and other formats use `.bin` and `.pkl` too, so only these names promise torch's format.
# They are those of transformers, accelerate, peft and diffusers.
_KNOWN_NAME = re.compile(
    r"(.*pytorch_model|pytorch_lora_weights|adapter_model|optimizer|scheduler|sampler|training_args"
    r"|dl_state_dict|random_states|custom_checkpoint)([_.-].*)?\.(bin|pkl)"
)
# The first bytes of torch's zip, of its older format, and of safetensors.
_KNOWN_START = re.compile(
    rb"PK\x03\x04.{26}[^/]*/(data\.pkl|data/\d|byteorder|version|\.format_version|code/)"
    rb"|\x80.(\x95.{8})?\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19"
    rb"|.{4}\0{4}\{\"",
    re.DOTALL,
)
_FAILED_COPY = re.compile(rb"\Z|version https://git-lfs")
_MEDIA = ("text/", "image/", "audio/", "video/", "application/json")
_NESTING = 3  # As in Lightning's `lightning_logs/version_0/checkpoints`.


def has_checkpoint_name(name: str) -> bool:
    """Whether the name alone says that a file is a checkpoint, so that anything else is damage."""
    return name.lower().endswith(SUFFIXES) or bool(_KNOWN_NAME.fullmatch(name))


def starts_as_checkpoint(store: Store, name: str) -> bool:
    """Whether a file of some other name, such as ``weights.bin``, is one by its first bytes."""
    if (mimetypes.guess_type(name)[0] or "").startswith(_MEDIA):
        return False  # A folder of a million images is not opened one by one.
    with closing(store.open(name)) as blob:
        head = blob.read(0, min(blob.size, 512))
    return bool(_KNOWN_START.match(head) or (name.endswith(".bin") and _FAILED_COPY.match(head)))


def warn_if_shard(path: str) -> None:
    """Say so if a tool was given a part of a model, which would pass for the whole."""
    if (shard := SHARD.search(path)) and int(shard[2]) > 1:
        warn(
            f"{path} is shard {int(shard[1])} of {int(shard[2])}, so this covers only a part of "
            "the model. For all of it, name its folder or its index."
        )


def other_checkpoints(run: Directory) -> tuple[str, ...]:
    """The checkpoint files outside a run's layout, and with a slash the folders that hold any."""
    known = {*run.catalog.files, *run.catalog.links, SET_ASIDE}
    found = [
        f"{name}/" if item.folder else name
        for name, item in run.scan.items.items()
        if name not in known and _holds_any(run.store, name, item, _NESTING)
    ]
    return tuple(sorted(found, key=in_natural_order))


def in_natural_order(name: str) -> list[str | int]:
    """A key that sorts ``checkpoint-500`` before ``checkpoint-1000``."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"([0-9]+)", name))]


def _holds_any(store: Store, path: str, item: Item, depth: int) -> bool:
    name = path.rpartition("/")[2]
    if name.startswith("."):
        return False
    if has_checkpoint_name(name) or name.endswith(".distcp"):
        return True
    try:
        inside = store.list(path) if item.folder and depth else {}
    except StorageError:  # It may hold some, so it is named too.
        return True
    return any(_holds_any(store, f"{path}/{n}", inner, depth - 1) for n, inner in inside.items())
