"""Where the stock hook puts its files, what it calls them, and what it says in them."""

from __future__ import annotations

import hashlib
import os
import time
from collections.abc import Collection
from functools import cache
from pathlib import Path
from typing import Any

import mmengine
from mmengine.dist import broadcast_object_list, is_main_process
from mmengine.hooks import CheckpointHook
from mmengine.runner import Runner
from mmengine.utils import get_git_hash

import ckptreg
from ckptreg._errors import logger, warn
from ckptreg._formats.encoding import Encoded
from ckptreg._run.directory import Directory
from ckptreg._state.plain import Flattener
from ckptreg._storage.sources import StorageOptions, split
from ckptreg.integrations import _stock

POINTER = "last_checkpoint"
_git_hash = cache(get_git_hash)


def place(hook: CheckpointHook, work_dir: str) -> tuple[str, ckptreg.Layout]:
    """The run's directory and layout. ``last_checkpoint`` is always in ``work_dir``."""
    folder = _stock.directory(hook.out_url, work_dir)
    pointer = POINTER if folder == work_dir else os.path.abspath(os.path.join(work_dir, POINTER))
    numbered = _stock.numbered_name(hook.filename_tmpl)
    return folder, ckptreg.Layout(
        numbered,
        first_step=1,
        latest=pointer,
        latest_kind="pointer",
        best="best_{metric}_" + numbered,
        best_kind="file",
        best_omits=("optimizer", "param_schedulers"),
        keys={"model": "state_dict"},
        step_key=("meta", "epoch" if hook.by_epoch else "iter"),
    )


def pointed_to(work_dir: str, run: Directory, storage_options: StorageOptions) -> str | None:
    """The file that rank 0's ``last_checkpoint`` names, if that knows more than the directory.

    It does if the stock hook has left an earlier run's higher numbers standing, and if the run
    has no files where it now saves.
    """
    pointer = Path(work_dir, POINTER)
    text = [os.fsdecode(pointer.read_bytes()) if is_main_process() and pointer.exists() else ""]
    broadcast_object_list(text)
    target = text[0].strip()
    name = os.path.basename(target)
    for checkpoint in run.history[:-1]:
        if os.path.basename(checkpoint.path) == name and not checkpoint.time:
            warn(
                f"{pointer} names {name}, so the checkpoints after it are taken for an earlier "
                "run's. To use one of those, give it as load_from."
            )
            return str(checkpoint.path)
    if not target or run.catalog.files:
        return None
    way_out = f"Give the checkpoint as load_from, or delete {pointer} to start afresh."
    if not run.policy.layout.match(name):
        raise ckptreg.ConfigError(
            f"The run last saved {target}, which filename_tmpl does not match. {way_out}"
        )
    if name not in split(target, storage_options)[0].list():
        raise ckptreg.NotFoundError(f"The run last saved {target}, which is not there. {way_out}")
    return target


def meta(runner: Runner) -> dict[str, Any]:
    """A file's ``meta`` entry. The core scrubs it, and puts in the step that has just ended."""
    entry = {
        "epoch": runner.epoch,
        "iter": runner.iter,
        "cfg": runner.message_hub.get_info("cfg") or runner.cfg.pretty_text,  # Which is slow.
        "seed": runner.seed,
        "experiment_name": runner.experiment_name,
        "time": time.strftime("%Y%m%d_%H%M%S"),
        "mmengine_version": mmengine.__version__ + _git_hash(),
    }
    if hasattr(dataset := runner.train_dataloader.dataset, "metainfo"):
        entry["dataset_meta"] = dataset.metainfo
    return entry


def publish(path: str, keys: Collection[str], storage_options: StorageOptions) -> None:
    """Write some of a file's entries beside it, under a name that ends in their file's hash."""
    entries = ckptreg.read(path, storage_options=storage_options)
    entries = {key: value for key, value in entries.items() if key in keys}
    digest = hashlib.sha256()
    for chunk in Encoded(Flattener().payload(entries)):
        digest.update(chunk)
    published = f"{os.path.splitext(path)[0]}-{digest.hexdigest()[:8]}.pth"
    ckptreg.write(entries, published, storage_options=storage_options)
    logger.info("Published %s as %s", *map(os.path.basename, (path, published)))
