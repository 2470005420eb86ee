"""All that ckptreg uses of the Trainer's private parts. The tests fail when one of them moves.

No public event comes just before the Trainer writes a checkpoint or loads the best one, and no
event is given the Trainer itself.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from transformers import Trainer

from ckptreg._errors import ConfigError

_METHODS = ("_save_checkpoint", "_get_output_dir", "_push_from_checkpoint", "_load_best_model")


class RunningTrainer:
    """The Trainer whose ``train`` is calling the callback.

    Attributes:
        source: The checkpoint that it was given to resume from, if any.
        is_sharded: Whether DeepSpeed or FSDP loads the weights, from files of its own.
        uses_deepspeed: Whether it is DeepSpeed, which trains its own copy of the weights.
    """

    def __init__(self) -> None:
        frame = inspect.currentframe()
        while frame and not (
            isinstance(frame.f_locals.get("self"), Trainer)
            and "resume_from_checkpoint" in frame.f_locals
        ):
            frame = frame.f_back
        if frame is None or not all(hasattr(Trainer, name) for name in _METHODS):
            raise ConfigError(
                "TransformersCallback does not know how this Trainer saves. Upgrade ckptreg, or "
                "save with Checkpointer.save_folder."
            )
        self._trainer = frame.f_locals["self"]
        self.source: str | None = frame.f_locals["resume_from_checkpoint"] or None
        self.uses_deepspeed = bool(self._trainer.is_deepspeed_enabled)
        self.is_sharded = bool(self.uses_deepspeed or self._trainer.is_fsdp_enabled)

    def take_over(
        self,
        save: Callable[[Callable[[Path], None]], Path | str | None],
        load_best: Callable[[Callable[[], None]], None],
    ) -> None:
        """Have each save go through ``save``, until ``hand_back``.

        That gets a function with which the Trainer writes a checkpoint into a folder, and gives
        the checkpoint's path, unless it is marked. ``load_best`` gets the Trainer's own function
        for that.
        """
        trainer = self._trainer
        self.hand_back()
        stock_save, stock_load = trainer._save_checkpoint, trainer._load_best_model

        def save_checkpoint(*args: Any, **kwargs: Any) -> None:
            def write(folder: Path) -> None:
                trainer._get_output_dir = lambda trial: str(folder.parent)  # It adds the name.
                trainer._push_from_checkpoint = lambda folder: None  # It is yet to be renamed.
                try:
                    stock_save(*args, **kwargs)
                finally:
                    del trainer._get_output_dir, trainer._push_from_checkpoint

            if (path := save(write)) and trainer.args.push_to_hub:
                trainer._push_from_checkpoint(str(path))

        trainer._save_checkpoint = save_checkpoint
        trainer._load_best_model = lambda: load_best(stock_load)
        for manager in self._signal_managers():
            manager.execute_jit_checkpoint = partial(self._save_on_signal, manager)

    def hand_back(self) -> None:
        for name in ("_save_checkpoint", "_load_best_model"):
            vars(self._trainer).pop(name, None)
        for manager in self._signal_managers():
            vars(manager).pop("execute_jit_checkpoint", None)

    def _signal_managers(self) -> list[Any]:
        """The objects that save on SIGTERM under ``enable_jit_checkpoint``."""
        callbacks = self._trainer.callback_handler.callbacks
        return [each.jit_manager for each in callbacks if getattr(each, "jit_manager", None)]

    def _save_on_signal(self, manager: Any) -> None:
        """The manager would first make the folder, which would pass for a broken checkpoint."""
        manager.is_checkpoint_requested = False
        self._trainer._save_checkpoint(self._trainer.model, trial=None)
