"""One call of ``Runner.train``, as calls of one ``Checkpointer``."""

from __future__ import annotations

import hashlib
import math
import numbers
import os
from collections.abc import Mapping
from typing import Any

from mmengine.dist import is_main_process
from mmengine.hooks import CheckpointHook
from mmengine.runner import Runner

import ckptreg
from ckptreg._errors import logger
from ckptreg.integrations import _stock
from ckptreg.integrations._checkpointer import TrainerCheckpointer
from ckptreg.integrations.mmengine import _files, _listeners, _private, _progress, _sources, _state
from ckptreg.integrations.mmengine._best import SaveBest
from ckptreg.integrations.mmengine._options import Options
from ckptreg.integrations.mmengine._pointer import Pointer


class Training:
    """Starts or resumes a run, and saves it. ``hook`` gives the stock hook's arguments."""

    def __init__(self, hook: CheckpointHook, options: Options, runner: Runner) -> None:
        self._hook, self._options, self._runner = hook, options, runner
        self._hub, self._sources = runner.message_hub, options.sources
        self._folder, layout = options.place(hook, runner)
        self._in_step = hook.by_epoch == _progress.counts_epochs(runner)
        if hook.by_epoch and not self._in_step and (options.preemption or options.every_minutes):
            raise ckptreg.ConfigError(
                "This loop counts iterations, so preemption and every_minutes need by_epoch=False."
            )
        saved = {"optimizer": hook.save_optimizer, "param_schedulers": hook.save_param_scheduler}
        unsaved = {entry for entry, wanted in saved.items() if not wanted}
        self._meta = _files.Meta(runner)
        self._state = _state.RunnerState(runner, options, unsaved)
        self._best = SaveBest(hook, self._hub, self._folder, layout) if hook.save_best else None
        self.checkpointer = TrainerCheckpointer(
            self._folder,
            self._state.objects,
            plugins=[
                *self._sources.plugins,
                *_stock.retention(hook.max_keep_ckpts),
                *filter(None, [self._state, self._best]),
            ],
            layout=layout,
            background=options.background,
            check_finite=options.check_finite,
            preemption=options.preemption,
            every_minutes=options.every_minutes,
            storage_options=self._sources.storage_options,
            translator=self._state,
        )
        self.generators, self.before_validation = _progress.Generators(), _progress.Generators()
        self._config_resumes = _private.resumes(runner)
        self._owes_validation = False
        self._saved: int | None = None
        self._scored: int | None = None
        self._warm_start: str | None = None
        self._unconfirmed: tuple[int, dict[str, Any]] | None = None

    def start(self) -> None:
        """Resume, warm-start or do neither, as the config says."""
        options, runner, resume = self._options, self._runner, self._config_resumes
        load_from = _private.load_from(runner)
        if load_from and resume and self._is_whole(load_from):
            self._resume(_sources.resolved(load_from), pin=True)
            return
        if load_from and options.init_from:
            raise ckptreg.ConfigError(
                "load_from and init_from both give weights to start from. Set one of them to None; "
                "load_from may come from a base config."
            )
        if (resume or options.init_from) and self._resume_own():
            return
        if source := load_from or options.init_from:
            _private.set_resumes(runner, False)  # mmpretrain's EMAHook asks again in before_train.
            self._sources.load(
                runner, source, purpose="init", strict=options.strict, key=options.init_key
            )
            self._warm_start = _fingerprint(source)

    def _is_whole(self, load_from: str) -> bool:
        """Whether this is a checkpoint to resume, and not weights for the first start."""
        hook, entries = self._hook, None
        with _sources.on_all_ranks():
            try:
                entries = self._sources.read(load_from)
            except ckptreg.StorageError:
                if not self._began_with(load_from):
                    raise
        needed = {"message_hub", "optimizer"} if hook.save_optimizer else {"message_hub"}
        if not _state.has_progress(entries):
            return False
        if lacks := needed - set(entries or ()):
            logger.warning(
                "load_from has no %s, so it is not resumed. It only gives a new run its weights.",
                " or ".join(sorted(lacks)),
            )
        return not lacks

    def _began_with(self, source: str) -> bool:
        """A run that has had its warm start must not depend on that file any more."""
        history = self.checkpointer.history
        entries = self._sources.read(history[-1].path) if history else {}
        return bool(entries.get("meta", {}).get("warm_start") == _fingerprint(source))

    def _resume_own(self) -> bool:
        pointer, checkpointer = Pointer(self._runner.work_dir), self.checkpointer
        source = pointer.before_leftovers(checkpointer.history)
        return self._resume(source) or pointer.follow(checkpointer.layout, self._resume)

    def _resume(self, source: str | None, *, pin: bool = False) -> bool:
        runner, state, checkpointer = self._runner, self._state, self.checkpointer
        with _listeners.averages_restored(runner):
            resumed = checkpointer.resume_as_configured(
                source, skip=state.skipped(), strict=self._options.strict, pin=pin
            )
        if resumed.step is None:
            return False
        if "rng" not in resumed.report.skipped:
            self.generators.hold()
        meta = resumed.extra["meta"]
        self._warm_start = meta.get("warm_start")
        state.hub.commit()
        _progress.restore(runner, meta)
        if not self._in_step and not self._hook.by_epoch:
            logger.warning("This loop counts epochs, so it starts the interrupted one again.")
        self._pick_up_files(resumed)
        # Validation comes after the save, so its scores or its effect on the schedule may be lost.
        scored = (own := checkpointer.history.at(resumed.step)) and own.metrics
        lost = meta.get("validated") is False and (state.follows_scores() or not scored)
        self._owes_validation = bool(lost and self._in_step and _progress.validation_is_due(runner))
        return True

    def repeat_lost_validation(self) -> None:
        if self._owes_validation:
            self._owes_validation = False
            _progress.validate_again(self._runner)

    def _pick_up_files(self, resumed: ckptreg.Resumed) -> None:
        checkpointer, best, step = self.checkpointer, self._best, resumed.step or 0
        if best and best.is_open and (metric := best.earlier_choice()):
            checkpointer.follow(best.settle(metric))
        if best:
            best.announce(checkpointer.history, step)
        own = checkpointer.history.at(step)
        if own is None or str(own.path) != str(resumed.path):
            self._hub.pop_info("keep_ckpt_ids")  # Those are another directory's files.
            return
        self._saved = step
        self._announce({"last_ckpt": str(own.path)})
        if self._hook.max_keep_ckpts > 0 and (listed := self._hub.get_info("keep_ckpt_ids")):
            checkpointer.adopt(listed)

    def save(
        self, step: int, scores: Mapping[str, Any] | None = None, *, only_if_best: bool = False
    ) -> None:
        self._confirm()
        before = {key: self._hub.get_info(key) for key in ("last_ckpt", "keep_ckpt_ids")}
        path = _stock.joined(self._folder, self.checkpointer.layout.name(step))
        # The file holds the hub, so the hub has to name the file before it is written.
        self._announce({"last_ckpt": path})
        if (count := self._hook.max_keep_ckpts) > 0:  # For the stock hook, should it resume.
            kept = [kept for kept in before["keep_ckpt_ids"] or () if kept < step]
            self._announce({"keep_ckpt_ids": [*kept, step][-count:]})
        self._unconfirmed = step, before
        meta = self._meta.now()
        meta["sampler_seed"] = getattr(_progress.sampler_of(self._runner), "seed", None)
        meta.update(validated=scores is not None, warm_start=self._warm_start)
        saved = self.checkpointer.save(step, scores, {"meta": meta}, only_if_best=only_if_best)
        if saved and os.path.basename(saved.path) == os.path.basename(path):
            self._saved = step
        else:
            self._announce(before)
        if not self._options.background:
            self._confirm()

    def _confirm(self) -> None:
        """Take the last save out of the hub again if it has failed, or was marked as diverged."""
        if self._unconfirmed is None:
            return
        (step, before), self._unconfirmed = self._unconfirmed, None
        history = self.checkpointer.history
        if history.at(step) is None:
            self._announce(before)
        if self._best:
            self._best.announce(history, step)

    def _announce(self, info: Mapping[str, Any]) -> None:
        for key, value in info.items():
            self._hub.pop_info(key) if value is None else self._hub.update_info(key, value)
        self._hook.last_ckpt = self._hub.get_info("last_ckpt")

    def validated(self, step: int, metrics: Mapping[str, Any]) -> None:
        # Training must not notice validation, which follows the save and is not repeated.
        self.before_validation.put_back()
        self._confirm()
        checkpointer, best = self.checkpointer, self._best
        scores = {name: math.nan if value is None else value for name, value in metrics.items()}
        if not (scores := {name: value for name, value in scores.items() if _is_score(value)}):
            logger.warning("Validation gave no scores, so step %d is not ranked.", step)
            return
        if best and best.is_open:
            checkpointer.follow(best.settle(next(iter(scores))))
        again, self._scored = self._scored == step, step
        if again and not self._wins(checkpointer.tracks, step, scores):
            return  # Other weights under the same number, as when the hook counts the wrong unit.
        if checkpointer.due():
            self.save(step, scores)
        # The stock hook saves a step again when it wins, so that the file has the new best score.
        elif self._saved == step and not (
            again or (best and self._wins(best.tracks, step, scores))
        ):
            checkpointer.record_metrics(step, scores)
        elif checkpointer.tracks:
            self.save(step, scores, only_if_best=True)

    def _wins(self, tracks: Any, step: int, scores: Mapping[str, Any]) -> bool:
        history = self.checkpointer.history
        return any(
            track.beats(float(scores[track.metric]), track.so_far(history, up_to=step))
            for track in tracks
            if track.metric in scores
        )

    def finish(self) -> None:
        try:
            self.checkpointer.wait()
            self._confirm()
            if self._hook.published_keys is not None and is_main_process():
                self._publish()
        finally:
            self.close()

    def _publish(self) -> None:
        hook, history, best = self._hook, self.checkpointer.history, self._best
        last = history.at(self._saved) if hook.save_last and self._saved is not None else None
        paths = [str(last.path)] if last else []
        if best and history:
            paths += [path for _, path in best.files(best.tracks, history, history[-1].step)]
        for path in paths:
            _files.publish(path, hook.published_keys, self._sources.storage_options)

    def close(self) -> None:
        _private.set_resumes(self._runner, self._config_resumes)
        self.checkpointer.close()


def _fingerprint(source: _sources.Source) -> str:
    """Stands for a source in a file, without giving away a token in its URL."""
    return hashlib.sha256(os.fsencode(source)).hexdigest()[:16]


def _is_score(value: Any) -> bool:
    """Evaluators also return tables and text."""
    if hasattr(value, "shape"):
        return all(size == 1 for size in value.shape) and isinstance(value.item(), numbers.Real)
    return isinstance(value, numbers.Real)
