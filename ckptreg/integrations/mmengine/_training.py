"""One call of ``Runner.train``, as calls of one ``Checkpointer``."""

from __future__ import annotations

import hashlib
import math
import numbers
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from mmengine.dist import is_main_process
from mmengine.runner import Runner

import ckptreg
from ckptreg.integrations.mmengine import _files, _private, _progress, _sources, _state
from ckptreg.integrations.mmengine._best import SaveBest
from ckptreg.integrations.mmengine._hub import HubState
from ckptreg.integrations.mmengine._log import logger
from ckptreg.integrations.mmengine._pointer import Pointer

if TYPE_CHECKING:
    from ckptreg.integrations.mmengine._hook import MMEngineHook


class Training:
    def __init__(self, hook: MMEngineHook, runner: Runner) -> None:
        self._hook, self._runner, self._hub = hook, runner, runner.message_hub
        self._folder, layout = hook.place(runner)
        self._in_step = hook.by_epoch == _progress.counts_epochs(runner)
        if hook.by_epoch and not self._in_step and (hook.preemption or hook.every_minutes):
            raise ckptreg.ConfigError(
                "This loop counts iterations, so preemption and every_minutes need by_epoch=False."
            )
        saved = {"optimizer": hook.save_optimizer, "param_schedulers": hook.save_param_scheduler}
        self._meta = _files.Meta(runner, hook.sources.storage_options)
        self._hub_state = HubState(self._hub, self._meta.cfg)
        self._state = _state.RunnerState(
            runner, self._hub_state, {entry for entry, wanted in saved.items() if not wanted}
        )
        self._best = SaveBest(hook, self._hub, self._folder, layout) if hook.save_best else None
        self.checkpointer = hook.open(
            self._folder,
            layout,
            self._state.objects,
            translator=self._state,
            plugins=[self._state, *filter(None, [self._best])],
        )
        self.generators = _progress.Generators()
        self.owes_validation = False
        self._saved: int | None = None
        self._scored: int | None = None
        self._warm_start: str | None = None

    def start(self) -> None:
        """Resume, warm-start or do neither, as the config says."""
        hook, runner = self._hook, self._runner
        load_from, resume = _private.load_from(runner), _private.resumes(runner)
        if load_from and resume and self._is_whole(load_from):
            self._resume(_sources.resolved(load_from), pin=True)
            return
        if load_from and hook.init_from:
            raise ckptreg.ConfigError(
                "load_from and init_from both give weights to start from. Set one of them to None; "
                "load_from may come from a base config."
            )
        if (resume or hook.init_from) and self._resume_own():
            return
        if source := load_from or hook.init_from:
            hook.sources.load(runner, source, "init", key=hook.init_key, strict=hook.strict)
            self._warm_start = _mark(source)

    def _is_whole(self, load_from: str) -> bool:
        """Whether this is a checkpoint to resume, and not weights for the first start."""
        hook, entries = self._hook, None
        with _sources.on_all_ranks():
            try:
                entries = hook.sources.read(load_from)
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
        history, sources = self.checkpointer.history, self._hook.sources
        entries = sources.read(history[-1].path) if history else {}
        return bool(entries.get("meta", {}).get("warm_start") == _mark(source))

    def _resume_own(self) -> bool:
        pointer, checkpointer = Pointer(self._runner.work_dir), self.checkpointer
        source = pointer.before_leftovers(checkpointer.history)
        return self._resume(source) or pointer.follow(checkpointer.layout, self._resume)

    def _resume(self, source: str | None, *, pin: bool = False) -> bool:
        runner, state, checkpointer = self._runner, self._state, self.checkpointer
        skip = [name for item in self._hook.skip for name in state.names_for(item)]
        schedule = _progress.FreshSchedule(state.schedulers())
        resumed = checkpointer.resume(source, skip=skip, strict=self._hook.strict, pin=pin)
        if resumed.step is None:
            return False
        if "rng" not in resumed.report.skipped:
            self.generators.hold()
        meta = resumed.extra["meta"]
        self._warm_start = meta.get("warm_start")
        self._hub_state.commit()
        _progress.restore(runner, meta)
        schedule.catch_up(runner, resumed.report.skipped)
        if not self._in_step and not self._hook.by_epoch:
            logger.warning("This loop counts epochs, so it starts the interrupted one again.")
        self._pick_up_files(resumed)
        # Validation comes after the save, so its scores or its effect on the schedule may be lost.
        scored = (own := checkpointer.history.at(resumed.step)) and own.metrics
        steers = any(map(_state.follows_scores, state.schedulers().values()))
        lost = meta.get("validated") is False and (steers or not scored)
        self.owes_validation = bool(lost and self._in_step and _progress.validation_is_due(runner))
        return True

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
        self._hub.update_info("last_ckpt", str(own.path))
        if self._hook.max_keep_ckpts > 0 and (listed := self._hub.get_info("keep_ckpt_ids")):
            checkpointer.adopt(listed)

    def save(
        self, step: int, scores: Mapping[str, Any] | None = None, *, only_if_best: bool = False
    ) -> None:
        hook, hub = self._hook, self._hub
        before = {key: hub.get_info(key) for key in ("last_ckpt", "keep_ckpt_ids")}
        path = _files.joined(self._folder, self.checkpointer.layout.name(step))
        hub.update_info("last_ckpt", path)
        if hook.max_keep_ckpts > 0:  # For the stock hook, should it resume this run.
            kept = [kept for kept in before["keep_ckpt_ids"] or () if kept < step]
            hub.update_info("keep_ckpt_ids", [*kept, step][-hook.max_keep_ckpts :])
        meta = self._meta.now()
        meta["sampler_seed"] = getattr(_progress.sampler_of(self._runner), "seed", None)
        meta.update(validated=scores is not None, warm_start=self._warm_start)
        saved = self.checkpointer.save(step, scores, {"meta": meta}, only_if_best=only_if_best)
        if saved and os.path.basename(saved.path) == os.path.basename(path):
            self._saved, hook.last_ckpt = step, path
            return
        for key, value in before.items():
            hub.pop_info(key) if value is None else hub.update_info(key, value)

    def validated(self, step: int, metrics: Mapping[str, Any]) -> None:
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
        hook = self._hook
        with self.checkpointer as checkpointer:
            checkpointer.wait()
            if hook.published_keys is None or not is_main_process() or not checkpointer.history:
                return
            history, best = checkpointer.history, self._best
            last = history.at(self._saved) if hook.save_last and self._saved is not None else None
            paths = [str(last.path)] if last else []
            if best:
                paths += [path for _, path in best.files(best.tracks, history, history[-1].step)]
            for path in paths:
                _files.publish(path, hook.published_keys, hook.sources.storage_options)


def _mark(source: _sources.Source) -> str:
    """Stands for a source in a file, without giving away a token in its URL."""
    return hashlib.sha256(os.fsencode(source)).hexdigest()[:16]


def _is_score(value: Any) -> bool:
    """Evaluators also return tables and text."""
    if hasattr(value, "shape"):
        return all(size == 1 for size in value.shape) and isinstance(value.item(), numbers.Real)
    return isinstance(value, numbers.Real)
