"""Copy each best checkpoint to a second place."""

from __future__ import annotations

import os
import time
import uuid
from collections.abc import Mapping
from typing import Literal

from ckptreg import Checkpoint, History, Track, hookimpl
from ckptreg_mirror._copying import copy

__all__ = ["Mirror"]


class Mirror:
    """Copy each new best by ``metric`` to ``<to>/<a folder for this run>/step_<N>.pth``.

    ``to`` is a directory or an fsspec URL. Many runs may share it.
    """

    def __init__(
        self, to: str | os.PathLike[str], metric: str, mode: Literal["max", "min"] = "max"
    ) -> None:
        self.to = os.fspath(to).rstrip("/")
        # The core then keeps the best, and calls `after_save` again when a late score makes one.
        self.tracks = [Track(metric, mode)]
        self.folder = f"{time.strftime('%Y%m%d_%H%M%S')}_{uuid.uuid4().hex[:8]}"
        self._copied: tuple[int, float] | None = None

    @hookimpl
    def after_save(self, history: History) -> None:
        # Going by the history, and not by the step just saved, makes up for a copy that failed.
        best = self.tracks[0].winner(history)
        if best and (best.step, best.time) != self._copied:
            copy(best, self.destination(best))
            self._copied = best.step, best.time

    def destination(self, checkpoint: Checkpoint) -> str:
        return f"{self.to}/{self.folder}/step_{checkpoint.step}.pth"

    def state_dict(self) -> dict[str, str]:
        """Saved in every checkpoint, so that a resumed run carries on in the same folder."""
        return {"folder": self.folder}

    def load_state_dict(self, state: Mapping[str, str]) -> None:
        folder = state["folder"]
        if not folder.replace("_", "").isalnum():  # It comes from a file, and goes in a path.
            raise ValueError(f"{folder!r} is not the name of a mirror's folder.")
        self.folder = folder
