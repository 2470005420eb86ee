"""The seams by which a callback saves and loads for Lightning."""

from __future__ import annotations

import importlib
import math
import sys
from collections.abc import Callable, Mapping
from importlib.util import find_spec
from typing import Any

import torch

from ckptreg._errors import ConfigError

# Lightning comes under two names, and the Trainer of one takes no callback of the other.
_IS_OLD_NAME = "pytorch_lightning" in sys.modules and "lightning.pytorch" not in sys.modules
pl: Any = importlib.import_module(
    "pytorch_lightning" if _IS_OLD_NAME or not find_spec("lightning") else "lightning.pytorch"
)

# `Trainer.save_checkpoint` with this path has every rank collect its state, and writes nothing.
NOWHERE = "<collected for ckptreg>"


class Reader(pl.plugins.CheckpointIO):  # type: ignore[misc]
    """Reads through ``load``, unless that gives None. All else is left to Lightning's own."""

    def __init__(self, stock: Any, load: Callable[[str], dict[str, Any] | None]) -> None:
        super().__init__()
        self._stock: Any = stock._stock if isinstance(stock, Reader) else stock
        self._load = load

    def load_checkpoint(self, path: Any, *args: Any, **kwargs: Any) -> Any:
        return self._load(str(path)) or self._stock.load_checkpoint(path, *args, **kwargs)

    def save_checkpoint(self, checkpoint: Any, path: Any, storage_options: Any = None) -> None:
        if path != NOWHERE:
            self._stock.save_checkpoint(checkpoint, path, storage_options=storage_options)

    def remove_checkpoint(self, path: Any) -> None:
        self._stock.remove_checkpoint(path)

    def teardown(self) -> None:
        self._stock.teardown()


def check_trainer(trainer: Any, callback: Any) -> None:
    strategy = type(trainer.strategy)
    if strategy.save_checkpoint is not pl.strategies.Strategy.save_checkpoint:
        raise ConfigError(
            f"LightningCallback cannot save under {strategy.__name__}, which writes checkpoints in "
            "its own way. Call trainer.save_checkpoint inside Checkpointer.save_folder instead."
        )
    for other in trainer.checkpoint_callbacks:
        if other is not callback and getattr(other, "dirpath", None) == callback.dirpath:
            raise ConfigError(
                f"{type(other).__name__} also writes and deletes in {callback.dirpath}. "
                "LightningCallback replaces it: remove it, or give it another dirpath."
            )


def check_validation_ends_epochs(trainer: Any) -> None:
    """Refuse a run by epoch whose checkpoints would have no scores, and so no best."""
    every, batches = trainer.val_check_batch, trainer.num_training_batches
    if not trainer.enable_validation or every == math.inf:  # That means at the loader's end.
        return
    # `every` is None for validation by the clock, and `batches` is `inf` if it is not known.
    if every is None or (batches % every != 0 and every % batches != 0):
        raise ConfigError(
            f"With val_check_interval={trainer.val_check_interval!r}, validation does not come at "
            "the end of an epoch. A plugin follows a best, but the epochs' checkpoints would have "
            "no scores. Pass by_epoch=False to LightningCallback, or change the interval."
        )


def train_loaders(trainer: Any) -> list[Any]:
    """The training loaders, out of any lists and dicts that they were given in."""
    return list(pl.utilities.CombinedLoader(trainer.train_dataloader).flattened)


def finish_epoch(trainer: Any, metrics: Mapping[str, float]) -> None:
    """After a resume, do what the interrupted run did between its save and the next epoch."""
    # Lightning steps `ReduceLROnPlateau` only after it has saved.
    trainer.callback_metrics.update({name: torch.tensor(value) for name, value in metrics.items()})
    trainer.fit_loop.epoch_loop.update_lr_schedulers("epoch", update_plateau_schedulers=True)
    # A resumed loop keeps the iterator that it made before the generators were restored, and
    # before the sampler knew the epoch. With this private flag off, it makes one as usual.
    trainer.fit_loop._resuming_from_checkpoint = False


def end_restart(trainer: Any) -> None:
    """Tell the loop that it trains again, or it would not step ``ReduceLROnPlateau`` this epoch."""
    trainer.fit_loop._restarting = False
