"""Lightning's state on its way into a checkpoint, and back."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from ckptreg import ConfigError, Resumed
from ckptreg.integrations._checkpointer import StateHolder, scores_among
from ckptreg.integrations._epochs import Generators
from ckptreg.integrations.lightning import _files, _framework


class TrainerState:
    """The state of one call of ``fit``, and its ``Translator``.

    Attributes:
        collected: Lightning's checkpoint while a save is collecting it, and otherwise None.
    """

    trainers_own = ("model", "optimizer")
    incoming = staticmethod(_files.split)

    def __init__(self) -> None:
        # Each rank has its own of these. The weights and the optimizers are stored as rank 0's.
        self.objects = {"scheduler": StateHolder(), "trainer": StateHolder()}
        self.collected: dict[str, Any] | None = None
        self.is_resumed, self._generators = False, Generators()
        self._pickled: Mapping[str, Any] = {}
        self._epoch_metrics: Mapping[str, float] | None = None

    def outgoing(self, entries: dict[str, Any]) -> None:
        """Make the file one that ``load_from_checkpoint`` opens."""
        _files.join(entries)
        entries.update(self._pickled)

    @contextmanager
    def collecting(self, trainer: Any, *, whole_epoch: bool = False) -> Iterator[dict[str, Any]]:
        """Hold Lightning's state for a save. Gives the entries that are the save's ``extra``."""
        self.collected = {}
        try:
            trainer.save_checkpoint(_framework.NOWHERE, weights_only=False)
            metrics = scores_among(trainer.callback_metrics) if whole_epoch else None
            own = {"epoch_metrics": metrics, "keys": list(self.collected)}
            _files.split(entries := {**self.collected, _files.OWN: own})
            self._pickled = _files.take_objects(entries)
            for name, held in self.objects.items():
                held.value = entries.pop(name)
            yield entries
        finally:
            self._release()

    def checkpoint_after(self, resumed: Resumed) -> dict[str, Any]:
        """What the core has resumed, as the checkpoint for Lightning to apply."""
        self.is_resumed, skipped = True, resumed.report.skipped
        if "trainer" in skipped:
            raise ConfigError(
                f"{resumed.path} cannot be resumed without Lightning's own entries "
                f"({skipped['trainer']}). To take its weights and start anew, use init_from."
            )
        if "rng" not in skipped:
            self._generators.remember()
        entries = {**resumed.extra, **{name: held.value for name, held in self.objects.items()}}
        self._release()
        if "optimizer" in skipped:
            entries["optimizer"] = []
        _files.join(entries)
        self._epoch_metrics = entries.pop(_files.OWN, {}).get("epoch_metrics")
        return entries

    def finish_resume(self, trainer: Any) -> None:
        """Do what is left once Lightning has applied the checkpoint, if there was one."""
        if self._epoch_metrics is not None:
            _framework.finish_epoch(trainer, self._epoch_metrics)
        self._generators.put_back()  # Again, since setting up may have drawn from them.

    def _release(self) -> None:
        self.collected = None
        for held in self.objects.values():
            held.value = {}
