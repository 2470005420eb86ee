"""Kill Lightning and transformers during back-to-back saves, with ckptreg and without.

    python benchmarks/trainer_kills.py [--kills 100] [--megabytes 1] [--directory DIR]

Each side saves after every step and keeps one checkpoint. The stock sides resume in the way that
their manuals give: ``ckpt_path="last"`` and ``resume_from_checkpoint=True``. A kill counts as
resumed if the next run has the weights and the optimizer of the last finished save or of a later
one, and can save again.
"""

import argparse
import contextlib
import gc
import logging
import os
import tempfile
import warnings
from functools import partial

import lightning
import torch
import transformers
from killing import count_outcomes
from transformers.trainer_utils import get_last_checkpoint

import ckptreg

DATA = [{"x": 0}] * 1000
LAST = [{"type": "keep_last", "n": 1}]


class Counting(torch.nn.Module):
    """Each weight and its momentum count the steps, so a mixed or stale state shows."""

    def __init__(self, megabytes, report):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(int(megabytes * 2**18)))
        self.sgd, self.report = torch.optim.SGD(self.parameters(), lr=0.0, momentum=1), report

    def loss(self, step):
        momentum = self.sgd.state[self.weight].get("momentum_buffer", torch.zeros(1))
        self.report(step if (self.weight == step).all() and (momentum == step).all() else -1)
        self.weight.data += 1
        return self.weight.sum()


def with_lightning(directory, report, steps=10**6, *, megabytes, ours):
    class Model(Counting, lightning.LightningModule):
        def training_step(self, batch):
            return self.loss(self.global_step)

        def configure_optimizers(self):
            return self.sgd

    if ours:
        callback = ckptreg.LightningCallback(directory, plugins=LAST, by_epoch=False)
    else:
        stock = lightning.pytorch.callbacks.ModelCheckpoint
        callback = stock(directory, save_last=True, every_n_train_steps=1)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    lightning.Trainer(max_steps=steps, callbacks=[callback], accelerator="cpu", **quiet).fit(
        Model(megabytes, report),
        torch.utils.data.DataLoader(DATA),
        ckpt_path=callback.resume_path() if ours else "last",
    )


def with_transformers(directory, report, steps=10**6, *, megabytes, ours):
    class Model(Counting):
        def forward(self, x):
            return {"loss": self.loss(trainer.state.global_step)}

    model, callbacks = Model(megabytes, report), [ckptreg.TransformersCallback(directory)] * ours
    args = transformers.TrainingArguments(
        directory,
        max_steps=steps,
        save_steps=1,
        save_total_limit=1,
        max_grad_norm=0,
        use_cpu=True,
        disable_tqdm=True,
    )
    trainer = transformers.Trainer(
        model, args, train_dataset=DATA, callbacks=callbacks, optimizers=(model.sgd, None)
    )
    source = callbacks[0].resume_path() if ours else bool(get_last_checkpoint(directory))
    with contextlib.redirect_stdout(None):
        trainer.train(resume_from_checkpoint=source)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=100, help="for each side")
    parser.add_argument("--megabytes", type=float, default=1, help="the size of the model")
    parser.add_argument("--directory", help="where to write; the temporary directory by default")
    options = parser.parse_args()
    os.environ["HF_HUB_OFFLINE"] = "1"
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    torch.set_num_threads(1)
    sides = {
        name + " with ckptreg" * ours: partial(train, megabytes=options.megabytes, ours=ours)
        for name, train in {"Lightning": with_lightning, "transformers": with_transformers}.items()
        for ours in (False, True)
    }
    for train in sides.values():
        with tempfile.TemporaryDirectory() as warm:
            for steps in (1, 2):  # So that no fork has anything left to import.
                train(warm, lambda step: None, steps)
    gc.freeze()
    results = count_outcomes(sides, options.kills, options.directory)
    raise SystemExit(any(results[s]["resumed"] != options.kills for s in sides if "ckptreg" in s))


if __name__ == "__main__":
    main()
