"""``last_checkpoint``, for the two cases in which it knows more than the directory does."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path

from mmengine.dist import broadcast_object_list, is_main_process

from ckptreg import ConfigError, History, Layout, NotFoundError
from ckptreg._errors import warn
from ckptreg.integrations.mmengine._files import POINTER


class Pointer:
    """What rank 0 finds in its ``work_dir``, on every rank."""

    def __init__(self, work_dir: str) -> None:
        self._file = file = Path(work_dir, POINTER)
        text = [os.fsdecode(file.read_bytes()) if is_main_process() and file.exists() else ""]
        broadcast_object_list(text)
        self._target = text[0].strip()
        self._name = os.path.basename(self._target)

    def before_leftovers(self, history: History) -> str | None:
        """The stock hook's last save, if it left an earlier run's higher numbers standing."""
        for checkpoint in list(history)[:-1]:
            if os.path.basename(checkpoint.path) == self._name and not checkpoint.time:
                warn(
                    f"{self._file} names {self._name}, so the checkpoints after it are taken for "
                    "an earlier run's. To use one of those, give it as load_from."
                )
                return str(checkpoint.path)
        return None

    def follow(self, layout: Layout, load: Callable[[str], object]) -> bool:
        """Load the file named, for a run that has none where it now saves. False if it is new."""
        if not self._target:
            return False
        way_out = f"Give the checkpoint as load_from, or delete {self._file} to start afresh."
        if not layout.match(self._name):
            raise ConfigError(
                f"The run last saved {self._target}, which filename_tmpl does not match. {way_out}"
            )
        try:
            load(self._target)
        except NotFoundError as error:
            raise NotFoundError(
                f"The run last saved {self._target}, which is not there. {way_out}"
            ) from error
        return True
