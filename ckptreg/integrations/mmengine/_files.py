"""Where the stock hook puts its files, what it calls them, and what it says in them."""

from __future__ import annotations

import hashlib
import os
import re
import string
import tempfile
import time
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import mmengine
from mmengine.runner import Runner
from mmengine.utils import get_git_hash

import ckptreg
from ckptreg.integrations.mmengine._log import logger

POINTER = "last_checkpoint"
_SECRET = re.compile("key|secret|token|pass|credential|auth|connection|signature", re.IGNORECASE)
_URL_SECRETS = re.compile(r"(?<=://)[^/\s'\"]*@|(?<=[\w/])\?[\w.%-]+=[^\s'\"]*")


def layout(filename_tmpl: str, *, by_epoch: bool, pointer: str = POINTER) -> ckptreg.Layout:
    try:
        parts = list(string.Formatter().parse(filename_tmpl))
    except (TypeError, ValueError) as error:
        raise ckptreg.ConfigError(f"filename_tmpl {filename_tmpl!r} is unfit: {error}.") from error
    if [field for _, field, _, _ in parts if field is not None] not in ([""], ["0"]):
        raise ckptreg.ConfigError(
            f"filename_tmpl must have one {{}} for the step, which {filename_tmpl!r} has not."
        )
    numbered = re.sub(r"(?<!\{)\{0?(?=[:}])", "{step", filename_tmpl)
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


def directory(out_dir: str | os.PathLike[str] | None, work_dir: str) -> str:
    if out_dir is None or os.fspath(out_dir) == work_dir:
        return work_dir
    return joined(out_dir, os.path.basename(work_dir.rstrip(os.sep)))


def joined(folder: str | os.PathLike[str], name: str) -> str:
    folder = os.fspath(folder)
    return f"{folder.rstrip('/')}/{name}" if "://" in folder else os.path.join(folder, name)


class Meta:
    """A file's ``meta`` entry. The slow parts, formatting the config and asking git, run once."""

    def __init__(self, runner: Runner, storage_options: Mapping[str, Any] | None) -> None:
        self._runner, hub = runner, runner.message_hub
        self._version = hub.get_info("mmengine_version") or mmengine.__version__ + get_git_hash()
        self.cfg: str = _URL_SECRETS.sub("", hub.get_info("cfg") or runner.cfg.pretty_text)
        for secret in _secrets(storage_options or {}):
            self.cfg = self.cfg.replace(repr(secret), "'***'")

    def now(self) -> dict[str, Any]:
        """As of this moment. The layout then puts the finished step over its own counter."""
        runner = self._runner
        meta = {
            "epoch": runner.epoch,
            "iter": runner.iter,
            "cfg": self.cfg,
            "seed": runner.seed,
            "experiment_name": runner.experiment_name,
            "time": time.strftime("%Y%m%d_%H%M%S"),
            "mmengine_version": self._version,
        }
        if hasattr(dataset := runner.train_dataloader.dataset, "metainfo"):
            meta["dataset_meta"] = dataset.metainfo
        return meta


def _secrets(options: Mapping[str, Any]) -> Iterator[str]:
    for name, value in options.items():
        if isinstance(value, Mapping):
            yield from _secrets(value)
        elif _SECRET.search(name) and not name.endswith(("_type", "_method", "_mode", "_version")):
            parts = value[1:] if isinstance(value, tuple | list) else [value]  # (login, password)
            yield from (part for part in parts if isinstance(part, str) and part)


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
