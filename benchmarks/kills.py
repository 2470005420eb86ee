"""Kill back-to-back saves with SIGKILL at random moments, and see whether the run resumes.

    python benchmarks/kills.py [--kills 1000] [--megabytes 1] [--directory DIR]

Both sides are a real mmengine Runner that saves at every iteration and keeps one checkpoint. A
kill counts as resumed if a new Runner with ``resume=True`` then has the weights of the last
finished save or of a later one, and can save again. That Runner is the next to be killed.
"""

import argparse
import contextlib
import gc
import logging
import os
import tempfile
import warnings
from functools import partial

import torch
from killing import count_outcomes
from mmengine.hooks import Hook
from mmengine.model import BaseModel
from mmengine.runner import Runner
from mmengine.runner import runner as runner_module

import ckptreg

HOOKS = {
    "mmengine": {"type": "CheckpointHook"},
    "ckptreg": {"type": ckptreg.MMEngineHook},
}


class Counting(BaseModel):
    """Every weight equals the number of iterations done, so a mixed or stale state shows."""

    def __init__(self, megabytes):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(int(megabytes * 2**18)))

    def train_step(self, data, optim_wrapper):
        self.weight.data += 1
        return {}

    def forward(self, *args, **kwargs):
        raise NotImplementedError


class Reporter(Hook):
    """Says before each iteration how many are saved, or -1 if the weights are not those."""

    def __init__(self, report):
        self.report = report

    def before_train_iter(self, runner, batch_idx, data_batch=None):
        whole = bool((runner.model.weight == runner.iter).all())
        self.report(runner.iter if whole else -1)


def train(side, directory, megabytes, hooks=(), iterations=10**6):
    checkpoint = {**HOOKS[side], "by_epoch": False, "interval": 1, "max_keep_ckpts": 1}
    with contextlib.redirect_stdout(None):
        Runner(
            Counting(megabytes),
            directory,
            train_dataloader=torch.utils.data.DataLoader(range(1000)),
            train_cfg={"by_epoch": False, "max_iters": iterations},
            optim_wrapper={"optimizer": {"type": "SGD", "lr": 0.1}},
            default_hooks={"checkpoint": checkpoint},
            custom_hooks=list(hooks),
            resume=True,
            log_level="CRITICAL",
        ).train()


def job(side, megabytes, directory, report):
    train(side, directory, megabytes, [Reporter(report)])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=1000, help="for each side")
    parser.add_argument("--megabytes", type=float, default=1, help="the size of the model")
    parser.add_argument("--directory", help="where to write; the temporary directory by default")
    options = parser.parse_args()
    # Or the stock hook could not resume from any of its files on torch 2.6 and later.
    os.environ["TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"] = "1"
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    torch.set_num_threads(1)
    runner_module.collect_env = dict  # Only for speed: it runs the compiler, for the log.
    for side in HOOKS:
        with tempfile.TemporaryDirectory() as warm:
            for iterations in (1, 2):  # So that no fork has anything left to import.
                train(side, warm, 0.01, iterations=iterations)
    gc.freeze()

    jobs = {side: partial(job, side, options.megabytes) for side in HOOKS}
    results = count_outcomes(jobs, options.kills, options.directory)
    raise SystemExit(results["ckptreg"]["resumed"] != options.kills)


if __name__ == "__main__":
    main()
