"""One tiny job under each of five trainers, all called alike.

A step is one epoch of one batch, and is followed by an evaluation that gives `scores[step - 1]` as
`eval_score`. Every call resumes if it can, as a requeued job does, and gives the `Model`.
"""

import logging
import math
from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import ckptreg

DATA = [{"x": torch.zeros(1)}]


@dataclass
class Job:
    directory: object
    steps: int
    plugins: tuple = ()
    scores: tuple = tuple(range(99))
    diverges_at: int = 0


class Model(nn.Module):
    """It counts its steps. With momentum, `w` is right only if the optimizer was resumed too."""

    def __init__(self, job):
        super().__init__()
        self.job, self.trained = job, []
        self.w = nn.Parameter(torch.zeros(1))
        self.register_buffer("step", torch.tensor(0))

    def loss(self):
        self.step += 1
        self.trained.append(int(self.step))
        return -self.w.sum() * (math.nan if self.step == self.job.diverges_at else 1)

    def score(self):
        return float(self.job.scores[int(self.step) - 1])

    def sgd(self):
        return torch.optim.SGD(self.parameters(), lr=1, momentum=0.5)


def w_after(steps):
    return sum(2 - 0.5**earlier for earlier in range(steps))


def plain_loop(job):
    model = Model(job)
    state, layout = {"model": model, "optimizer": model.sgd()}, ckptreg.Layout(first_step=1)
    with ckptreg.Checkpointer(job.directory, state, plugins=job.plugins, layout=layout) as ckpt:
        for step in range(ckpt.resume().next_step, job.steps + 1):
            model.zero_grad()
            model.loss().backward()
            state["optimizer"].step()
            ckpt.save(step, {"eval_score": model.score()})
    return model


def mmengine(job):
    pytest.importorskip("mmengine")
    from mmengine.evaluator import BaseMetric
    from mmengine.optim import OptimWrapper

    from support.runners import QuickRunner

    class Net(Model):
        def train_step(self, data, optim_wrapper):
            optim_wrapper.update_params(loss := self.loss())
            return {"loss": loss.detach()}

        def val_step(self, data):
            return [{}]

    class Score(BaseMetric):
        def process(self, data_batch, data_samples):
            self.results.append(0)

        def compute_metrics(self, results):
            return {"eval_score": model.score()}

    model = Net(job)
    QuickRunner(
        model,
        str(job.directory),
        train_dataloader=DataLoader(DATA),
        val_dataloader=DataLoader(DATA),
        val_evaluator=[Score()],
        train_cfg={"by_epoch": True, "max_epochs": job.steps},
        val_cfg={},
        optim_wrapper=OptimWrapper(model.sgd()),
        default_hooks={"checkpoint": ckptreg.MMEngineHook(interval=1, plugins=job.plugins)},
        resume=True,
        log_level="ERROR",
        experiment_name=f"run{id(model)}",
    ).train()
    return model


def mmcv(job):
    from support.mmcv_runs import Scored, runners

    class Net(Model):
        def train_step(self, data, optimizer):
            return {"loss": self.loss()}

    model, scored = Net(job), Scored([0])
    scored.evaluate = lambda results, logger: {"eval_score": model.score()}
    runner = runners.EpochBasedRunner(
        model,
        optimizer=model.sgd(),
        work_dir=str(job.directory),
        logger=logging.getLogger("runner"),
        max_epochs=job.steps,
    )
    hook = ckptreg.MMCVHook(interval=1, plugins=job.plugins)
    runner.register_training_hooks(None, optimizer_config={}, checkpoint_config=hook)
    evaluation = runners.EvalHook(DataLoader(scored), test_fn=lambda model, loader: list(loader))
    runner.register_hook(evaluation, priority="LOW")
    runner.run([DataLoader(DATA)], [("train", 1)])
    return model


QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}


def lightning(job):
    pl = pytest.importorskip("lightning.pytorch")

    class Net(Model, pl.LightningModule):
        def training_step(self, batch):
            return self.loss()

        def validation_step(self, batch):
            self.log("eval_score", self.score(), batch_size=1)

        def configure_optimizers(self):
            return self.sgd()

    model, callback = Net(job), ckptreg.LightningCallback(job.directory, plugins=job.plugins)
    trainer = pl.Trainer(max_epochs=job.steps, callbacks=[callback], accelerator="cpu", **QUIET)
    trainer.fit(model, DataLoader(DATA), DataLoader(DATA), ckpt_path=callback.resume_path())
    return model


def transformers(job):
    hf = pytest.importorskip("transformers")

    class Net(Model):
        def forward(self, x, return_loss=True):
            return {"loss": self.loss() if self.training else self.w.sum(), "logits": x}

    class Trainer(hf.Trainer):
        def evaluation_loop(self, *args, **kwargs):
            output = super().evaluation_loop(*args, **kwargs)
            output.metrics["eval_score"] = model.score()
            return output

    model, callback = Net(job), ckptreg.TransformersCallback(job.directory, plugins=job.plugins)
    args = hf.TrainingArguments(
        str(job.directory),
        num_train_epochs=job.steps,
        save_strategy="epoch",
        eval_strategy="epoch",
        lr_scheduler_type="constant",
        max_grad_norm=0,
        use_cpu=True,
        disable_tqdm=True,
    )
    data = {"train_dataset": DATA, "eval_dataset": DATA}
    trainer = Trainer(model, args, callbacks=[callback], optimizers=(model.sgd(), None), **data)
    trainer.train(resume_from_checkpoint=callback.resume_path())
    return model


TRAINERS = [plain_loop, mmengine, mmcv, lightning, transformers]
