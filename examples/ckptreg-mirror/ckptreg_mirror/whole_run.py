"""Keep a second place in step with a whole run: its checkpoints, their scores, their deletion."""

from __future__ import annotations

import json
import os

import fsspec

from ckptreg import Checkpoint, hookimpl
from ckptreg_mirror._copying import copy


class MirrorRun:
    """Keep ``<to>/step_<N>.pth`` and ``<to>/step_<N>.json`` for each checkpoint that the run has.

    ``to`` is a directory or an fsspec URL that belongs to this run alone. A plugin for an
    experiment tracker has the same three hooks, with the tracker's calls in them.
    """

    def __init__(self, to: str | os.PathLike[str]) -> None:
        self.to = os.fspath(to).rstrip("/")

    @hookimpl
    def after_save(self, checkpoint: Checkpoint) -> None:
        copy(checkpoint, f"{self.to}/step_{checkpoint.step}.pth")
        self.after_score(checkpoint)

    @hookimpl
    def after_score(self, checkpoint: Checkpoint) -> None:
        with fsspec.open(f"{self.to}/step_{checkpoint.step}.json", "w") as file:
            json.dump(checkpoint.metrics, file)

    @hookimpl
    def after_delete(self, checkpoint: Checkpoint) -> None:
        for suffix in ("pth", "json"):
            file_system, path = fsspec.core.url_to_fs(f"{self.to}/step_{checkpoint.step}.{suffix}")
            if file_system.exists(path):  # It may be from before this plugin was listed.
                file_system.rm(path)
