"""A save, from top to bottom."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from ckptreg._errors import ConfigError, logger, warn
from ckptreg._policy.history import Checkpoint, History
from ckptreg._policy.scores import as_metrics, as_step, mistyped_metric, warn_if_unranked
from ckptreg._run.directory import Directory
from ckptreg._run.draft import Draft, draft_marked, draft_save
from ckptreg._run.temporary import draft_temporary
from ckptreg._session.entries import check_extra
from ckptreg._session.folders import Staging
from ckptreg._session.job import Address, Job, check_one_directory
from ckptreg._session.ranks import Ranks
from ckptreg._session.stateless import PlainPayload
from ckptreg._storage.store import Ready

if TYPE_CHECKING:
    from ckptreg._session.payload import Payload

_STEP_IS_SAVED = "The step is saved: correct the plugin's metric option and resume."


class Saved(NamedTuple):
    """The new checkpoint, if one was called for, and the signal on which the job is now to stop."""

    checkpoint: Checkpoint | None
    signal: int | None


class _Call(NamedTuple):
    """What each rank tells rank 0 about its call of ``save``."""

    step: int
    signal: int | None
    address: Address


class _Plan(NamedTuple):
    """Rank 0's answer. ``problem`` is raised only once the step is safely stored."""

    draft: Draft
    signal: int | None
    problem: str | None


def save(
    job: Job,
    step: int,
    metrics: Mapping[str, Any] | None,
    extra: Mapping[str, Any] | None,
    *,
    only_if_best: bool,
    folder: Staging | None = None,
    temporary: bool = False,
) -> Saved:
    """Save one step. Every rank runs this, and an error on any rank is raised on all.

    ``folder`` holds the files that a framework has just written. The state becomes its manifest.
    """
    directory = job.directory

    def check_call() -> _Call:
        if (as_metrics(metrics) or only_if_best) and temporary:
            raise ConfigError("A temporary checkpoint is not ranked, so it takes no metrics.")
        check_extra(job, extra)
        return _Call(as_step(step), job.cadence.signal, job.address)

    # 1. Rank 0 locks the directory, and drafts what the save will do to the run.
    job.is_gathering = True
    plan = partial(_plan, job, metrics, only_if_best=only_if_best, temporary=temporary)
    draft, signal, problem = job.ranks.agree("save", check_call, plan)
    ranks = job.ranks.apart(draft.header.id)
    if not draft.wanted:
        job.on_rank_zero("save.write", lambda: directory.record_unsaved_metrics(draft), ranks)
        return Saved(None, None)

    # 2. Every rank takes its state and calls `on_save`. A background save also copies the state.
    payload = _gather(job, ranks, draft, extra or {})
    job.is_gathering = False

    def write() -> Checkpoint | None:
        # 3. A diverged model or a plugin marks the checkpoint. That may rename it.
        marked = ranks.agree("save.mark", payload.reason_to_mark, partial(_mark, directory, draft))
        final = marked or draft
        if not final.wanted:
            return None
        # 4. The ranks seal any folder, and put the file's content together.
        with _put_together(job, ranks, final, payload, folder) as encode:
            # 5. Rank 0 stores it, after any tensors that it shares with other checkpoints. Then it
            # updates the latest and best names, calls `after_save` and prunes.
            stored = job.on_rank_zero(
                "save.write", lambda: directory.commit(final, encode()), ranks
            )
        logger.info("Saved %sstep %d to %s", "within " * temporary, stored.step, stored.path)
        if problem:
            raise ConfigError(f"{problem} {_STEP_IS_SAVED}")
        return stored

    # A file that is written only as a best is not resumed, so it does not reset `every_minutes`.
    resumable = draft.file.role == "numbered"
    if resumable:
        job.cadence.restart()
    if job.in_background and not signal:
        job.background.start(write)
        return Saved(draft.checkpoint, None)
    checkpoint = write()
    if resumable and ranks.size == 1:
        # A signal that came during the write need not wait for another step.
        signal = signal or job.cadence.signal
    return Saved(checkpoint, signal)


def record_metrics(job: Job, step: int, metrics: Mapping[str, Any]) -> None:
    """Add late scores to a saved step. This runs on rank 0."""
    directory, scores = job.directory, as_metrics(metrics)
    directory.record_metrics(step, scores)
    if not scores:
        warn_if_unranked(directory.policy.tracks, step)
    if problem := mistyped_metric(directory.policy.tracks, scores, directory.history, step):
        raise ConfigError(f"{problem} {_STEP_IS_SAVED}")


def _plan(
    job: Job,
    metrics: Mapping[str, Any] | None,
    calls: list[_Call],
    *,
    only_if_best: bool,
    temporary: bool,
) -> _Plan:
    check_one_directory([call.address for call in calls])
    step, *others = sorted({call.step for call in calls})
    if others:
        raise ConfigError(f"The ranks are saving different steps: {[step, *others]}.")
    signal = next((call.signal for call in calls if call.signal), None)
    directory, tracks, scores = job.directory, job.directory.policy.tracks, as_metrics(metrics)
    directory.claim()
    if temporary:
        return _Plan(draft_temporary(directory.files, directory.position, step), signal, None)
    if metrics is not None and not scores:
        warn_if_unranked(tracks, step)
    earlier = History(scores=directory.catalog.scores)
    problem = mistyped_metric(tracks, scores, earlier, step, complete=only_if_best)
    # If the job is about to end, by a signal or by that error, this step must not be lost.
    optional = only_if_best and bool(tracks) and not (signal or problem)
    draft = draft_save(directory.files, directory.position, step, scores, only_if_best=optional)
    return _Plan(draft, signal, problem)


def _gather(
    job: Job, ranks: Ranks, draft: Draft, extra: Mapping[str, Any]
) -> Payload | PlainPayload:
    if job.live is None:
        return ranks.together("save.gather", lambda: PlainPayload(job, draft, extra))
    from ckptreg._session.payload import gather  # It imports torch.

    return gather(job, ranks, draft, extra)


@contextmanager
def _put_together(
    job: Job, ranks: Ranks, draft: Draft, payload: Payload | PlainPayload, folder: Staging | None
) -> Iterator[Callable[[], Ready]]:
    """Gives the function with which rank 0 makes the checkpoint ready to be published."""
    try:
        if folder:
            payload.described["files"] = folder.seal(ranks)
        if isinstance(payload, PlainPayload):
            assert folder is not None
            yield lambda: folder.ready(payload.encode(draft))
            return
        from ckptreg._session.collecting import collected  # It imports torch.

        with collected(job, ranks, draft, payload, folder.name if folder else None) as encode:
            yield (lambda: folder.ready(encode().encoded)) if folder else encode
    finally:
        if folder:
            folder.discard()


def _mark(directory: Directory, draft: Draft, reasons: list[str | None]) -> Draft | None:
    """The draft as a marked one, if any rank has a reason. Ranks are named unless all agree."""
    reason = reasons[0]
    if len(set(reasons)) > 1:
        named = [f"on rank {rank}, {reason}" for rank, reason in enumerate(reasons) if reason]
        reason = "; ".join(named[:3]) + (f"; and {len(named) - 3} more ranks" if named[3:] else "")
    if reason and draft.header.temporary:  # It would replace a sound one.
        warn(f"No temporary checkpoint is saved in step {draft.header.step}: {reason}.")
        return replace(draft, wanted=False)
    return (
        draft_marked(directory.files, directory.position.lineage, draft, reason) if reason else None
    )
