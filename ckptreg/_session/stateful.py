"""The parts of a start that work on the caller's objects, and so need torch.

A run with an empty state never imports this module, and uses ``stateless`` in its place.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from ckptreg._errors import MismatchError, logger
from ckptreg._formats.contents import Contents
from ckptreg._policy.plan import ResumePlan
from ckptreg._policy.policy import Policy
from ckptreg._policy.report import LoadReport
from ckptreg._policy.specs import PluginSpec
from ckptreg._run.position import lineage_of
from ckptreg._session.incremental import note_start
from ckptreg._session.job import Job
from ckptreg._session.opened import Opened, open_weights
from ckptreg._session.optimizer_load import read_moments_onto_device
from ckptreg._session.payload import check_state
from ckptreg._session.restoring import Restoration, plan_restoration
from ckptreg._session.resuming import Request, first_plan
from ckptreg._state import divergence
from ckptreg._state.live import LiveState
from ckptreg._state.modules import ModuleLoad
from ckptreg._state.requirements import Requirements
from ckptreg._state.snapshot import Snapshotter
from ckptreg._state.transaction import Transaction
from ckptreg._storage.sources import Source, open_source


def look_after(job: Job, state: Mapping[str, Any]) -> None:
    """Give a new job the caller's state, and note how that is before any training."""
    job.live = live = LiveState(state, job.directory.policy.plugins)
    job.snapshotter = Snapshotter() if job.in_background else None
    job.directory.position.lineage = lineage = lineage_of(live.main_object())
    check_state(job)
    for module in live.modules.values() if job.check_finite else ():
        divergence.remember_start(module)
    if not (lineage.saves or lineage.start):
        note_start(job, is_new_run=True)


def read_and_check(
    job: Job,
    request: Request,
    contents: Contents,
    step_in_name: int | None,
    plan_after: Callable[[int | None], ResumePlan],
) -> Restoration:
    """Read a checkpoint's tensors, and check that it fits the state. Nothing is changed."""
    policy, state = job.directory.policy, job.state
    file = Opened(contents, policy.layout, job.ranks.rank)
    step = file.step(step_in_name)
    if job.translator:
        file.read_all(job.translator)
    elif not state.is_sharded():
        for name in state.optimizers.keys() - set(request.skip):
            read_moments_onto_device(file, name, state.optimizers[name])
        file.read_all(None)
    restoration = plan_restoration(
        file,
        state,
        policy.plugins,
        plan := plan_after(step),
        world_size=job.ranks.size,
        strict=request.strict,
        settings=request.settings,
    )
    if step is None and plan.next_step == policy.layout.first_step and request.strict:
        raise MismatchError(
            f"{file.name} does not record a step, so it cannot be resumed. To take its weights and "
            "start anew, use init_from."
        )
    return restoration


def warm_start(job: Job, request: Request, sources: Mapping[str, Source]) -> LoadReport:
    """Load each module's weights from its source, all or nothing."""
    policy, keys, modules = job.directory.policy, request.init_key, job.state.modules
    transaction = Transaction()
    requirements = Requirements("init", request.strict, request.min_coverage)

    def check() -> None:
        for name, source in sources.items():
            with open_weights(source, job.storage_options, layout=policy.layout) as file:
                weights = file.weights(name, keys.get(name) if isinstance(keys, Mapping) else keys)
                entry = file.name_of(weights)
                load = transaction.modules[name] = ModuleLoad(
                    modules[name], weights, file.reviver, policy.plugins, requirements, name, entry
                )
                load.check()

    job.ranks.together("resume.check", check)
    transaction.apply(partial(job.ranks.together, "resume.attempt"))
    for name, load in transaction.modules.items():
        divergence.remember_loaded([modules[name]], load.fit.file)
    skipped = dict.fromkeys(modules.keys() - sources, "init_from has nothing for it")
    report = replace(transaction.report(), skipped=skipped)
    logger.info("Warm start from %s", report)
    return report


def resume_file(
    source: Source,
    objects: Mapping[str, Any],
    *,
    plugins: Iterable[PluginSpec],
    skip: Iterable[str],
    strict: bool,
) -> None:
    """Resume one file, for an adapter whose load has no run directory and no other ranks.

    Settings that the user has edited since the save win. A later ``Checkpointer`` around the same
    model continues the file's run.
    """
    policy = Policy.of(plugins)
    state = LiveState(objects, policy.plugins)
    for module in state.modules.values():
        divergence.remember_start(module)
    with open_source(source) as contents:
        file = Opened(contents, policy.layout, rank=0)
        plan = first_plan(state.objects, policy, file.step(None), skip)
        file.read_all(None)
        restoration = plan_restoration(
            file, state, policy.plugins, plan, world_size=1, strict=strict, settings="edited"
        )
    restoration.apply()
    restoration.note_origin()
