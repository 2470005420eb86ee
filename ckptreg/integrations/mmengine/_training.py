"""One call of ``Runner.train``, as calls of one ``Checkpointer``."""

from __future__ import annotations

import hashlib
import math
import os
from collections.abc import Mapping
from typing import Any

from mmengine.dist import is_main_process
from mmengine.hooks import CheckpointHook
from mmengine.runner import Runner

import ckptreg
from ckptreg._errors import logger
from ckptreg._run import temporary
from ckptreg._storage.sources import Source
from ckptreg.integrations import _stock
from ckptreg.integrations._checkpointer import scores_among
from ckptreg.integrations._epochs import Generators
from ckptreg.integrations.mmengine import (
    _data,
    _files,
    _other_hooks,
    _private,
    _progress,
    _sources,
    _state,
)
from ckptreg.integrations.mmengine._announcer import Announcer


class Training:
    """Starts or resumes a run, and saves it. ``hook`` gives the stock hook's arguments."""

    def __init__(self, hook: CheckpointHook, runner: Runner) -> None:
        self._hook, self._options, self._runner = hook, hook.options, runner
        # The hook may count epochs in a loop that counts iterations, or the other way round.
        self._counts_like_loop = hook.by_epoch == _progress.counts_epochs(runner)
        is_timed = hook.options.preemption or hook.options.every_minutes
        if is_timed and hook.by_epoch and not self._counts_like_loop:
            raise ckptreg.ConfigError(
                "This loop counts iterations, so preemption and every_minutes need by_epoch=False."
            )
        folder, layout = _files.place(hook, runner.work_dir)
        self._state = _state.RunnerState(runner, hook)
        self._announcer = Announcer(hook, runner.message_hub, folder, layout)
        self.checkpointer = _stock.open_run(hook, folder, layout, self._state, self._announcer)
        hook.out_dir = str(self.checkpointer.directory)
        self.data, self.before_validation = self._state.data, Generators()
        self._saves_within_epochs = False
        self._config_resumes = _private.resumes(runner)
        self._owes_validation = False
        self._scored: int | None = None
        self._warm_start: str | None = None

    def start(self) -> None:
        """Resume, warm-start or do neither, as the config says."""
        options, runner, resume = self._options, self._runner, self._config_resumes
        load_from = _private.load_from(runner)
        if load_from and resume and _sources.on_all_ranks(lambda: self._is_resumable(load_from)):
            self._resume(_sources.resolved(load_from), pin=True)
            return
        if load_from and options.init_from:
            raise ckptreg.ConfigError(
                "load_from and init_from both give weights to start from. Set one of them to None; "
                "load_from may come from a base config."
            )
        if resume or options.init_from:
            pointed = None
            if not self._temporary():  # A temporary checkpoint is newer than `last_checkpoint`'s.
                run = self.checkpointer.run
                pointed = _files.pointed_to(runner.work_dir, run, options.storage_options)
            if self._resume(pointed):
                return
        if source := load_from or options.init_from:
            _private.set_resumes(runner, False)  # mmpretrain's EMAHook asks again in before_train.
            _sources.load(runner, source, options, "init")
            self._warm_start = _fingerprint(source)
            self.checkpointer.note_warm_start()

    def _temporary(self) -> Source | None:
        """The path of the run's temporary checkpoint, if it has one that can be resumed."""
        run = self.checkpointer.run
        file = temporary.current(run.files, run.scan.items.get(temporary.NAME))
        return run.store.locate(file.name) if file and not file.damage else None

    def _is_resumable(self, load_from: str) -> bool:
        """Whether this is a checkpoint to resume, and not weights for the first start."""
        try:
            entries = _sources.read(load_from, self._options)
        except ckptreg.StorageError:
            if self._began_with(load_from):
                return False
            raise
        needed = {"message_hub", "optimizer"} if self._hook.save_optimizer else {"message_hub"}
        if not _state.has_progress(entries):
            return False
        if lacks := needed - set(entries):
            logger.warning(
                "load_from has no %s, so it is not resumed. It only gives a new run its weights.",
                " or ".join(sorted(lacks)),
            )
        return not lacks

    def _began_with(self, source: str) -> bool:
        """A run that has had its warm start must not depend on that file any more."""
        history = self.checkpointer.history
        newest = history[-1].path if history else self._temporary()
        entries = _sources.read(newest, self._options) if newest else {}
        return bool(entries.get("meta", {}).get("warm_start") == _fingerprint(source))

    def _resume(self, source: str | None, *, pin: bool = False) -> bool:
        runner, state, checkpointer = self._runner, self._state, self.checkpointer
        with _other_hooks.ema_models_restored(runner):
            resumed = checkpointer.resume_as_configured(source, skip=state.skipped(), pin=pin)
        if resumed.step is None:
            return False
        if "rng" not in resumed.report.skipped:
            self.data.generators.remember()
        meta = resumed.extra["meta"]
        self._warm_start = meta.get("warm_start")
        state.hub.commit()
        _progress.restore(runner, meta)
        if not self._counts_like_loop and not self._hook.by_epoch and not self.data.position:
            logger.warning("This loop counts epochs, so it starts the interrupted one again.")
        self._continue_announcing(resumed.step, resumed)
        # Validation comes after the save, so its scores or its effect on the schedule may be lost.
        scored = (own := checkpointer.history.at(resumed.step)) and own.metrics
        lost = meta.get("validated") is False and (state.follows_scores() or not scored)
        self._owes_validation = (
            lost and self._counts_like_loop and _progress.validation_is_due(runner)
        )
        return True

    def repeat_lost_validation(self) -> None:
        if self._owes_validation:
            self._owes_validation = False
            _progress.validate_again(self._runner)

    def _continue_announcing(self, step: int, resumed: ckptreg.Resumed) -> None:
        """Go on with the resumed hub's best metric, and with the files that it lists as kept."""
        checkpointer, announcer = self.checkpointer, self._announcer
        if announcer.awaits_metric and (metric := announcer.metric_before_resume()):
            self._follow(metric)
        own = checkpointer.history.before(step + 1)
        store = checkpointer.run.store
        path = store.locate(temporary.NAME) if resumed.temporary else own and own.path
        if own and str(path) == str(resumed.path):  # Else the hub lists another directory's files.
            listed = self._runner.message_hub.get_info("keep_ckpt_ids") or ()
            checkpointer.saved_step, announcer.numbered_steps = own.step, {*listed, own.step}
            if listed and self._hook.max_keep_ckpts > 0:
                checkpointer.adopt(listed)
        announcer.step = step
        announcer.announce(checkpointer.history)

    def _follow(self, metric: str) -> None:
        """Make ``save_best="auto"`` stand for a metric."""
        _private.settle_auto(self._hook, metric)
        self.checkpointer.follow(self._announcer.tracks[0])

    def after_iteration(self) -> None:
        """Save within the epoch if that is due. Any stop waits for the optimizer's step."""
        runner, checkpointer = self._runner, self.checkpointer
        wrappers = _stock.named_optimizers(runner.optim_wrapper).values()
        accumulating = [wrapper for wrapper in wrappers if hasattr(wrapper, "should_update")]
        checkpointer.defer_stop(not all(wrapper.should_update() for wrapper in accumulating))
        self._saves_within_epochs = self._hook.by_epoch and self.data.position > 0
        if self._saves_within_epochs and checkpointer.due():
            extra = self._extra()
            extra["meta"]["iter"] += 1
            checkpointer.save(runner.epoch + 1, extra=extra, temporary=True)

    def is_due(self) -> bool:
        """Whether a signal or the clock calls for a regular save, as no temporary one will come."""
        return not self._saves_within_epochs and self.checkpointer.due()

    def save(self, step: int, scores: Mapping[str, Any] | None = None) -> None:
        self.checkpointer.save(step, scores, self._extra(validated=scores is not None))
        self._announce_unless_writing()

    def _extra(self, *, validated: bool = True) -> dict[str, Any]:
        seed = getattr(_data.sampler_of(self._runner.train_dataloader), "seed", None)
        ours = {"sampler_seed": seed, "validated": validated, "warm_start": self._warm_start}
        return {"meta": {**_files.meta(self._runner), **ours}}

    def _announce_unless_writing(self) -> None:
        if not self._options.background:  # Asking for the history would wait for the write.
            self._announcer.announce(self.checkpointer.history)

    def validated(self, step: int, metrics: Mapping[str, Any]) -> None:
        # A resume does not repeat a validation, so its random draws must not affect training.
        self.before_validation.put_back()
        checkpointer, announcer = self.checkpointer, self._announcer
        announcer.announce(checkpointer.history)
        results = {name: math.nan if value is None else value for name, value in metrics.items()}
        if not (scores := scores_among(results)):
            logger.warning("Validation gave no scores, so step %d is not ranked.", step)
            return
        if announcer.awaits_metric:
            self._follow(next(iter(scores)))
        again, self._scored = self._scored == step, step
        if again and not checkpointer.is_new_best(scores, checkpointer.tracks, step):
            # A Hook that counts epochs in a loop of iterations sees many validations of one step.
            return
        if self.is_due():
            self.save(step, scores)
            return
        # The stock hook saves a step again when it wins, so that the file has the new best score.
        rewrite = again or checkpointer.is_new_best(scores, announcer.tracks, step)
        checkpointer.record_validation(step, scores, self._extra, rewrite=rewrite)
        self._announce_unless_writing()

    def finish(self) -> None:
        hook, announcer = self._hook, self._announcer
        try:
            self.checkpointer.wait()
            announcer.announce(self.checkpointer.history)
            if hook.published_keys is not None and is_main_process():
                last = [hook.last_ckpt] if hook.save_last and hook.last_ckpt else []
                for path in [*last, *announcer.best_paths(self.checkpointer.history).values()]:
                    _files.publish(path, hook.published_keys, self._options.storage_options)
        finally:
            self.close()

    def close(self) -> None:
        self.data.end_epoch()
        _private.set_resumes(self._runner, self._config_resumes)
        self.checkpointer.close()


def _fingerprint(source: Source) -> str:
    """Stands for a source in a file, without giving away a token in its URL."""
    return hashlib.sha256(os.fsencode(source)).hexdigest()[:16]
