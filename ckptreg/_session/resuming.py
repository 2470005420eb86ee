"""A resume, from top to bottom."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from ckptreg._errors import (
    ConfigError,
    CorruptCheckpointError,
    NotFoundError,
    logger,
    suggestion,
)
from ckptreg._policy.history import History
from ckptreg._policy.plan import ResumePlan
from ckptreg._policy.policy import Policy
from ckptreg._policy.report import LoadReport
from ckptreg._policy.scores import read_bests
from ckptreg._run import finding, temporary
from ckptreg._run.catalog import File
from ckptreg._run.header import Header, header_of
from ckptreg._session import folders
from ckptreg._session.job import Job
from ckptreg._session.selecting import selected
from ckptreg._session.stateless import PlainRestoration
from ckptreg._storage.hub import is_on_hub
from ckptreg._storage.sources import (
    Source,
    as_text,
    is_download,
    is_url,
    open_source,
    split,
)

# A run with an empty state does without torch, so what imports torch is imported on use.
if TYPE_CHECKING:
    from ckptreg._session.restoring import Restoration
    from ckptreg._state.edits import Choice


@dataclass(frozen=True)
class Resumed:
    """What ``resume`` did.

    Attributes:
        next_step: The step to go on with.
        path: The checkpoint that was loaded. None after a warm or a fresh start. A folder from
            ``save_folder`` has been verified, and one at a URL copied to this machine until exit.
        step: The last step that it had finished.
        metrics: Its metrics.
        extra: What its save was given as ``extra``.
        report: What became of each tensor, and which parts of the state were skipped.
        edits: A sentence for each setting that differs from the stored run's and was applied.
        temporary: Whether the checkpoint is from within ``next_step``, which is partly done.
    """

    next_step: int
    path: Path | str | None = None
    step: int | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    extra: dict[str, Any] = field(default_factory=dict)
    report: LoadReport = field(default_factory=LoadReport)
    edits: tuple[str, ...] = ()
    temporary: bool = False


@dataclass(frozen=True)
class Request:
    """The arguments of ``Checkpointer.resume``. With ``pin``, the next save pins the source.

    ``verified`` says that the source is a folder whose files a trainer has checked and loaded.
    """

    source: Source | None = None
    init_from: Source | Mapping[str, Source] | None = None
    init_key: str | Mapping[str, str] | None = None
    skip: Collection[str] = ()
    strict: bool = True
    min_coverage: float | None = None
    settings: Choice = None
    pin: bool = True
    verified: bool = False


class _Checked(NamedTuple):
    """A file that has been read, and found to fit. ``bests`` are for one from another directory."""

    restoration: Restoration | PlainRestoration
    header: Header | None
    extra: dict[str, Any]
    bests: dict[str, float] | None


def as_names(skip: str | Iterable[str] | None) -> tuple[str, ...]:
    """The names in a ``skip`` option, which may be a single one."""
    return (skip,) if isinstance(skip, str) else tuple(skip or ())


def resume(job: Job, request: Request) -> Resumed:
    """Resume a run. Every rank runs this, and an error on any rank is raised on all."""
    if request.source is not None:
        request = replace(request, source=_select(job, request.source))
    directory, ranks, source = job.directory, job.ranks, request.source
    warm_sources = _check_request(job, request)
    if job.live:
        job.live.note_settings("resume")
    find = finding.newest_or_temporary if source is None else partial(finding.named, source=source)
    vanished = None
    # With several ranks, a file that rank 0 had kept open could be older than what the others open.
    with directory.keeping_newest_open() if ranks.size == 1 else nullcontext():
        while True:
            # 1. Rank 0 picks the file. A source in another directory is not listed in this one.
            listed = job.on_rank_zero("resume", lambda: find(directory))
            if listed is None and source is None:
                directory.resumed_at(None)
                return _start_afresh(job, request, warm_sources)
            try:
                # 2. Every rank reads and verifies it, calls `remap_keys` and `on_resume`, and
                # checks that it fits. Nothing has changed so far.
                folder = None if request.verified else _fetch_folder(job, request, listed)
                checked = ranks.together("resume.check", partial(_check, job, request, listed))
                # 3. All the objects take their state, or none does.
                checked.restoration.apply(partial(ranks.together, "resume.attempt"))
                break
            except CorruptCheckpointError as error:
                if listed is None or source is not None:
                    raise
                directory.catalog.add_damage(listed, error)  # The next round picks an older file.
            except NotFoundError as error:
                # A live writer may have pruned the file, but not if that is listed a second time.
                if listed is None or vanished == (listed.name, listed.fingerprint):
                    raise
                vanished = (listed.name, listed.fingerprint)
                logger.info("Looking again, since the run may have moved on. %s", error)

    # 4. The next save follows this step, and rank 0 finishes what a killed writer left undone.
    restoration, header, extra, bests = checked
    plan, report = restoration.plan, restoration.report()
    directory.resumed_at(plan.step, inherited=bests, pin=bool(source and listed and request.pin))
    restoration.note_origin()
    _note_start(job, is_new_run=False)
    within_step = bool(header and header.temporary)
    if header and within_step and (listed or header.run == directory.catalog.run):
        temporary.restore_position(directory.position, header)
    if listed:
        job.on_rank_zero("resume.repair", directory.repair)
    resumed = f"within step {plan.next_step}" if within_step else f"step {plan.step}"
    logger.info("Resumed %s from %s", resumed, report)
    if listed and source is None and ranks.rank == 0:
        finding.warn_of_fallback(directory, listed)
    path = folder or (directory.store.locate(listed.name) if listed else _path_of(source))
    edits = tuple(restoration.edits)
    return Resumed(plan.next_step, path, plan.step, plan.metrics, extra, report, edits, within_step)


def _check_request(job: Job, request: Request) -> dict[str, Source]:
    """Refuse wrong arguments, also those that this start will not use. Gives ``init_from``."""
    modules, objects = (job.live.modules, job.live.objects) if job.live else ({}, {})
    if request.min_coverage is not None:
        from ckptreg._state.requirements import Requirements

        Requirements(min_coverage=request.min_coverage)  # This checks the value.
    # The adapters pass "edited": the new settings win where the file records the old ones.
    if request.settings not in (None, "new", "stored", "edited"):
        raise ConfigError(f"settings must be 'new' or 'stored', not {request.settings!r}.")
    names = [*objects, *job.trainers_own, *job.directory.policy.plugins.stateful(), "rng"]
    for name in request.skip:
        if name not in names:
            raise ConfigError(f"skip has {name!r}, but state does not. {suggestion(name, names)}")
    sources = {} if request.init_from is None else request.init_from
    if not isinstance(sources, Mapping):
        sources = {next(iter(modules)) if len(modules) == 1 else "model": sources}
    for name, source in sources.items():
        as_text(source)
        if name not in modules:
            raise ConfigError(
                f"init_from is for {name!r}, which is not a module in state. "
                f"{suggestion(name, modules)} Give it as {{name: source}}."
            )
    return dict(sources)


def _fetch_folder(job: Job, request: Request, listed: File | None) -> Path | None:
    """If the checkpoint is a framework's folder, verify that and give a local path to it."""
    if listed:
        return folders.fetch(job, job.directory.store, listed.name) if listed.folder else None
    if is_download(source := str(_path_of(request.source))) or is_on_hub(source):
        return None
    return folders.fetch(job, *split(source, job.storage_options))


def _check(job: Job, request: Request, listed: File | None) -> _Checked:
    directory, policy = job.directory, job.directory.policy
    if listed:
        contents = directory.open(listed)
        step_in_name = listed.step
    else:
        contents = open_source(_path_of(request.source), job.storage_options, whole=True)
        match = policy.layout.match(os.path.basename(_path_of(request.source)))
        step_in_name = match.step if match else None
    with contents:
        header = header_of(contents)
        bests = None if listed else read_bests(contents.data, policy.tracks)
        plan_after = partial(_plan_after, job, request, bests, header)
        restoration: Restoration | PlainRestoration
        if job.live:
            from ckptreg._session.stateful import read_and_check

            restoration = read_and_check(job, request, contents, step_in_name, plan_after)
        else:
            plan = plan_after(header.finished if header else step_in_name)
            restoration = PlainRestoration(job, contents, header, plan)
        return _Checked(restoration, header, restoration.extra([policy.layout.step_key]), bests)


def first_plan(
    names: Iterable[str], policy: Policy, step: int | None, skip: Iterable[str]
) -> ResumePlan:
    """The plan to go on after ``step``, which ``on_resume`` may then edit."""
    next_step = policy.layout.first_step if step is None else step + 1
    skipped = dict.fromkeys(skip, "as the caller asked")
    return ResumePlan(next_step, step=step, names=tuple(names), skipped=skipped)


def _plan_after(
    job: Job,
    request: Request,
    bests: dict[str, float] | None,
    header: Header | None,
    step: int | None,
) -> ResumePlan:
    """The first plan, with the checkpoint's scores and the run's history."""
    names = [*(job.live.objects if job.live else ()), *job.trainers_own]
    plan = first_plan(names, job.directory.policy, step, request.skip)
    plan.metrics, plan.history = dict(header.metrics if header else {}), job.directory.history
    if bests is not None:
        plan.history = History(scores={step or 0: plan.metrics}, inherited={step or 0: bests})
    elif step is not None and (checkpoint := plan.history.at(step)):
        plan.metrics.update(checkpoint.metrics)
    return plan


def _select(job: Job, source: Source) -> Source:
    """What ``run@latest`` picks can change while that run is live, so rank 0 picks for all."""
    if "@" not in as_text(source):
        return source
    return job.on_rank_zero("resume.select", lambda: selected(source, job.storage_options))


def _start_afresh(job: Job, request: Request, sources: Mapping[str, Source]) -> Resumed:
    """Start at the first step, with any weights that ``init_from`` gives."""
    report = LoadReport()
    if sources:
        from ckptreg._session.stateful import warm_start

        wanted = {name: _select(job, s) for name, s in sources.items() if name not in request.skip}
        report = warm_start(job, request, wanted)
    _note_start(job, is_new_run=bool(sources) or not job.directory.position.lineage.saves)
    return Resumed(job.directory.policy.layout.first_step, report=report)


def _note_start(job: Job, *, is_new_run: bool) -> None:
    if job.live:
        from ckptreg._session.incremental import note_start

        note_start(job, is_new_run=is_new_run)


def _path_of(source: Any) -> Path | str:
    return text if is_url(text := as_text(source)) else Path(text)
