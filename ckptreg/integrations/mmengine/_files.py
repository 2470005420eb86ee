"""Where the stock hook puts its files, what it calls them, and what it says in them."""

from __future__ import annotations

import hashlib
import os
import tempfile
import time
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import mmengine
from mmengine.runner import Runner
from mmengine.utils import get_git_hash

import ckptreg
from ckptreg._errors import logger
from ckptreg.integrations import _stock

POINTER = "last_checkpoint"


def layout(filename_tmpl: str, *, by_epoch: bool, pointer: str = POINTER) -> ckptreg.Layout:
    numbered = _stock.numbered_name(filename_tmpl)
    return ckptreg.Layout(
        numbered,
        first_step=1,
        latest=pointer,
        latest_kind="pointer",
        best="best_{metric}_" + numbered,
        best_kind="file",
        best_omits=("optimizer", "param_schedulers"),
        keys={"model": "state_dict"},
        step_key=("meta", "epoch" if by_epoch else "iter"),
    )


class Meta:
    """A file's ``meta`` entry. The slow parts, formatting the config and asking git, run once."""

    def __init__(self, runner: Runner) -> None:
        self._runner, hub = runner, runner.message_hub
        self._version = hub.get_info("mmengine_version") or mmengine.__version__ + get_git_hash()
        self._cfg = hub.get_info("cfg") or runner.cfg.pretty_text

    def now(self) -> dict[str, Any]:
        """The entry as of now. The core scrubs it, and puts in the step that has just ended."""
        runner = self._runner
        meta = {
            "epoch": runner.epoch,
            "iter": runner.iter,
            "cfg": self._cfg,
            "seed": runner.seed,
            "experiment_name": runner.experiment_name,
            "time": time.strftime("%Y%m%d_%H%M%S"),
            "mmengine_version": self._version,
        }
        if hasattr(dataset := runner.train_dataloader.dataset, "metainfo"):
            meta["dataset_meta"] = dataset.metainfo
        return meta


def publish(path: str, keys: Collection[str], storage_options: Mapping[str, Any] | None) -> None:
    """Write some of a file's entries beside it, under a name that ends in their file's hash."""
    entries = ckptreg.read(path, storage_options=storage_options)
    entries = {key: value for key, value in entries.items() if key in keys}
    digest = hashlib.sha256()
    with tempfile.TemporaryDirectory() as scratch:
        ckptreg.write(entries, draft := Path(scratch, "published.pth"))
        with draft.open("rb") as file:
            while block := file.read(2**20):
                digest.update(block)
    published = f"{os.path.splitext(path)[0]}-{digest.hexdigest()[:8]}.pth"
    ckptreg.write(entries, published, storage_options=storage_options)
    logger.info("Published %s as %s", *map(os.path.basename, (path, published)))
