"""One call of ``fit``: from Lightning's state and metrics to checkpoints, and back."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import torch

from ckptreg._errors import ConfigError
from ckptreg._state.loader import ResumableLoader
from ckptreg._state.rng import GlobalRNG
from ckptreg.integrations._guest import GuestCheckpointer, Held
from ckptreg.integrations.lightning import _files, _framework


class Fit:
    """``options`` are the ``Checkpointer``'s.

    Attributes:
        collected: Lightning's checkpoint while a save is collecting it, and otherwise None.
        earlier_metrics: What had been logged before the last batch began.
        validated_at: The optimizer step of the last validation.
    """

    def __init__(self, model: Any, directory: str, **options: Any) -> None:
        self._model, self._translator = model, _files.Translator()
        # Each rank has its own of these. The weights and the optimizers are stored as rank 0's.
        self._held = {"scheduler": Held(), "trainer": Held()}
        self.checkpointer = GuestCheckpointer(
            directory, self._held, ("model", "optimizer"), translator=self._translator, **options
        )
        self.collected: dict[str, Any] | None = None
        self.earlier_metrics: dict[str, Any] = {}
        self.is_resumed, self.validated_at, self._saved = False, -1, -1
        self._generators: dict[str, Any] | None = None
        self._epoch_metrics: Mapping[str, float] | None = None

    def resume(self, path: str, skip: Collection[str], *, pin: bool) -> dict[str, Any]:
        """Resume the run and its plugins. Gives the checkpoint for Lightning to apply."""
        resumed = self.checkpointer.resume_from(path, skip=skip, pin=pin)
        self.is_resumed, skipped = True, resumed.report.skipped
        if "trainer" in skipped:
            raise ConfigError(
                f"{path} cannot be resumed without Lightning's own entries ({skipped['trainer']}). "
                "To take its weights and start anew, use init_from."
            )
        self._generators = None if "rng" in skipped else GlobalRNG().state_dict()
        named = {**resumed.extra, **{name: held.value for name, held in self._held.items()}}
        self._release()
        if "optimizer" in skipped:
            named["optimizer"] = []
        if "model" in skipped or self._load_if_remapped(named["model"]):
            named["model"] = self._model.state_dict()
        checkpoint = _files.join(named)
        self._epoch_metrics = checkpoint.pop(_files.OWN, {}).get("epoch_metrics")
        return checkpoint

    def begin(self, trainer: Any) -> None:
        """Finish a resume, now that Lightning has applied the checkpoint."""
        if self._epoch_metrics is not None:
            _framework.finish_epoch(trainer, self._epoch_metrics)
        if self._generators:  # Again, since setting up may have drawn from them.
            GlobalRNG().load_state_dict(self._generators)

    def save(self, trainer: Any, step: int, *, is_due: bool, ends_epoch: bool) -> bool:
        """Save a step that is due or a new best, or add to its scores. Gives whether it saved."""
        ckpt, scores = self.checkpointer, self._scores(trainer, ends_epoch=ends_epoch)
        if step == self._saved:
            if self.validated_at == trainer.global_step:
                ckpt.record_metrics(step, scores)
            return False
        # The ranks' scores may differ, and rank 0's count.
        if not (is_due or (ckpt.tracks and trainer.strategy.broadcast(ckpt.is_new_best(scores)))):
            return False
        for loader in _framework.train_loaders(trainer) if ends_epoch else ():
            if isinstance(loader, ResumableLoader):
                loader.end_pass()  # Lightning counts the batches, and never reads past the last.
        self.store(trainer, step, scores, whole_epoch=ends_epoch and trainer.is_last_batch)
        self._saved = step
        return True

    def store(
        self,
        trainer: Any,
        step: int,
        scores: Mapping[str, float],
        *,
        whole_epoch: bool = False,
        temporary: bool = False,
    ) -> None:
        """Collect Lightning's state, and save it."""
        self.collected = {}
        try:
            trainer.save_checkpoint(_framework.NOWHERE, weights_only=False)
            metrics = _numbers(trainer.callback_metrics) if whole_epoch else None
            own = {"epoch_metrics": metrics, "keys": list(self.collected)}
            named = _files.split({**self.collected, _files.OWN: own})
            self._translator.take_objects(named)
            for name, held in self._held.items():
                held.value = named.pop(name)
            self.checkpointer.save(step, scores or None, named, temporary=temporary)
        finally:
            self._release()

    def _scores(self, trainer: Any, *, ends_epoch: bool) -> dict[str, float]:
        # Lightning keeps a metric until it is logged again, but an old value is not this step's.
        logged = trainer.callback_metrics.items()
        scores = _numbers({k: v for k, v in logged if self.earlier_metrics.get(k) is not v})
        is_validated = self.validated_at == trainer.global_step
        are_all = is_validated or (ends_epoch and not trainer.enable_validation)
        # A plugin's metric would be taken for mistyped if other scores came before its first value.
        awaited = {track.metric for track in self.checkpointer.tracks}
        return scores if are_all or not awaited or awaited & scores.keys() else {}

    def _load_if_remapped(self, weights: Mapping[str, Any]) -> bool:
        if not self.checkpointer.has_hook("remap_keys"):
            return False
        report = self.checkpointer.remap_for_resume(weights, self._model)
        if edited := any(entry.plugin for entry in report.entries):
            self.checkpointer.fill(self._model, weights, "resume", strict=True)
        return edited

    def _release(self) -> None:
        self.collected = None
        for held in self._held.values():
            held.value = {}


def _numbers(metrics: Mapping[str, Any]) -> dict[str, float]:
    values = {name: torch.as_tensor(value) for name, value in metrics.items()}
    return {name: float(value) for name, value in values.items() if value.numel() == 1}
