"""Plan how each object of the state takes its part of one file. Nothing is changed by planning."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from ckptreg._errors import MismatchError, advice, listing, logger, suggestion, warn
from ckptreg._policy.plan import ResumePlan
from ckptreg._policy.registry import Plugins
from ckptreg._policy.report import FILLED, LoadReport
from ckptreg._run.position import lineage_of
from ckptreg._session.opened import Opened
from ckptreg._session.optimizer_load import OptimizerLoad
from ckptreg._state import divergence, rng, schedules
from ckptreg._state.backup import StateBackup
from ckptreg._state.casts import check_casts
from ckptreg._state.edits import Choice
from ckptreg._state.live import LiveState, parameter_names
from ckptreg._state.modules import ModuleLoad
from ckptreg._state.objects import copy_of
from ckptreg._state.optimizers import Name, Naming
from ckptreg._state.requirements import Requirements, first_few
from ckptreg._state.transaction import Transaction, as_mismatch
from ckptreg._state.wrappers import Unwrapped

RNG = "rng"


def plan_restoration(
    file: Opened,
    state: LiveState,
    plugins: Plugins,
    plan: ResumePlan,
    *,
    world_size: int,
    strict: bool,
    settings: Choice,
) -> Restoration:
    """Check that a file fits the state, and give the transaction that will load it."""
    restoration = Restoration(file, state, plan, strict=strict)
    try:
        # 1. `remap_keys` edits each module's weights.
        loads, requirements = {}, Requirements("resume", strict)
        for name, module in state.modules.items():
            if name not in plan.skipped and (stored := restoration.weights_for(name)) is not None:
                loads[name] = ModuleLoad(module, stored, file.reviver, plugins, requirements, name)
        # 2. `on_resume` may skip parts of the state. The modules that are left must fit.
        plugins.hook.on_resume(payload=file, plan=plan)
        wanted = {*state.objects, *state.plugins, RNG} - plan.skipped.keys()
        file.check_world_size(world_size, wanted)
        restoration.add_modules({name: load for name, load in loads.items() if name in wanted})
        # 3. Optimizers follow their parameters' names. Edited settings are found here.
        restoration.add_optimizers_and_schedulers(settings)
        # 4. Every other object, and each stateful plugin, is given its state as it was stored.
        scheduled = {name for unit in state.units for name in unit.schedulers}
        for name, value in {**state.others, **state.plugins}.items():
            if name not in scheduled and (stored := restoration.state_for(name, value)) is not None:
                restoration.add_object(name, value, stored)
    finally:
        rng.restore(restoration.generators_before)
    # 5. The generators come last, since any of those loads may draw from them.
    if RNG in wanted and RNG in file.mine:
        restoration.generators = file.reviver.reader.load(file.mine[RNG])
    elif RNG in wanted:
        plan.skip(RNG, "the file has no generator state for this process")
    return restoration


class Restoration(Transaction):
    """The loads of one resume.

    Attributes:
        file: The checkpoint.
        plan: The step to go on with, and the parts of the state that are skipped.
        edits: A sentence for each edited setting that the resume applies.
        generators: The stored state of the random generators, if they are resumed.
        generators_before: Their state before the planning. Asking a loader for its state draws
            from them, so they are put back after the planning and after an undo.
    """

    def __init__(self, file: Opened, state: LiveState, plan: ResumePlan, *, strict: bool) -> None:
        super().__init__()
        self.file, self.plan, self._state, self._strict = file, plan, state, strict
        self.edits: list[str] = []
        self.generators, self.generators_before = None, rng.capture()
        self._optimizers: list[OptimizerLoad] = []
        self._used = {schedules.POSITION, *(file.entry(name)[0] for name in state.objects)}

    def weights_for(self, name: str) -> Mapping[str, Any] | None:
        """A module's stored state dict, or None if the file has none."""
        file = self.file
        if name == "model" and not file.header and not isinstance(file.entries.get(name), Mapping):
            found = file.weights()  # Another program may keep them under any key, or under none.
            self._used.update(k for k, v in file.entries.items() if v is found or k in found)
            return found
        _, stored = file.entry(name)
        if stored is None or (
            isinstance(stored, Mapping) and all(isinstance(key, str) for key in stored)
        ):
            return stored
        raise MismatchError(f"{name!r} in {file.name} is not a module's state dict.")

    def state_for(self, name: str, value: Any) -> Any:
        """The stored state as its object expects it, or None if it is not to be loaded."""
        if name in self.plan.skipped:
            return None
        file, is_plugin = self.file, name in self._state.plugins
        stored = file.header.plugins.get(name) if is_plugin and file.header else file.entry(name)[1]
        live = copy_of(value.state_dict(), lambda tensor: tensor)  # They are only looked at.
        if stored is None and (is_plugin or _is_empty(live)):
            self.plan.skip(name, "not in the file")
        elif stored is None:
            self._go_without(name)
        elif _is_empty(stored) and not _is_empty(live) and hasattr(value, "get_scale"):
            self._skip_with_warning(name, "it was disabled when it was saved")
        else:
            return file.reviver.revive(stored, live, (name,))
        return None

    def add_modules(self, loads: dict[str, ModuleLoad]) -> None:
        self.modules, modules = loads, self._state.modules
        for load in loads.values():
            load.check()
        for name in sorted(modules.keys() - loads.keys()):
            loaded = {id(p) for other in loads for p in modules[other].parameters()}
            if name not in self.plan.skipped:
                self._go_without(name)
            elif any(id(parameter) in loaded for parameter in modules[name].parameters()):
                warn(f"{name!r} is skipped, but shares parameters with a module that is loaded.")

    def add_object(self, name: str, value: Any, stored: Any) -> None:
        backup, waiting = StateBackup(value.state_dict()), [stored]

        def attempt(undo: ExitStack) -> None:
            state = waiting.pop()  # So that it is freed, and an undo has its room on a GPU.
            undo.callback(lambda: _load_now(value, backup.state()))
            with as_mismatch(name, self.file.name):
                _load_now(value, state)
            check_casts(state, value.state_dict(), name, self.file.name)

        self.steps.append(attempt)

    def add_optimizers_and_schedulers(self, settings: Choice) -> None:
        file, state, plan = self.file, self._state, self.plan
        state.note_settings("resume")
        naming, loads = _naming(state, self.modules), self._optimizers
        for unit in state.units:
            if unit.name and unit.name not in plan.skipped and file.entry(unit.name)[1] is None:
                self._go_without(unit.name)
            found = {name: self.state_for(name, state.others[name]) for name in unit.schedulers}
            schedulers = {name: stored for name, stored in found.items() if stored is not None}
            load = OptimizerLoad(unit, file, schedulers, naming, plan, settings, self._strict)
            if load.fresh:
                what = f"{unit.name} state of {listing(load.fresh)}"
                self._skip_with_warning(what, "it starts afresh")
            loads.append(load)
        edits = [sentence for load in loads for sentence in load.edits]
        if edits and settings is None:
            lines = "\n  ".join(first_few(edits, limit=12))
            raise MismatchError(
                f"The run in {file.name} was built with other settings:\n  {lines}\n"
                "Nothing was changed. Pass settings='new' to go on from there with the new ones, "
                "or settings='stored' to keep the stored ones."
            )
        self.edits = [] if settings == "stored" else edits
        for load in loads:
            self.steps.append(load.attempt)
            for name, stored in load.adjust().items():
                self.add_object(name, state.others[name], stored)
            load.add_loose_parameters(self, state)

    def attempt(self, undo: ExitStack) -> None:
        undo.callback(rng.restore, self.generators_before)
        super().attempt(undo)
        if self.generators is not None:
            with as_mismatch(RNG, self.file.name):
                rng.restore(self.generators, self._state.modules.values())

    def commit(self) -> None:
        super().commit()
        for load in self._optimizers:
            load.commit()
        for edit in self.edits:
            logger.warning("Going on from %s with a new setting. %s.", self.file.name, edit)

    def report(self) -> LoadReport:
        return replace(super().report(), source=self.file.name, skipped=dict(self.plan.skipped))

    def note_origin(self) -> None:
        """Remember where the model comes from, for any ``Checkpointer`` that saves it."""
        file, state, header = self.file, self._state, self.file.header
        save = (self.plan.step, header.id if header else None)
        lineage = lineage_of(state.main_object())
        lineage.start_from(save, _left_out(file, state, self.report()))
        lineage.start = header.state.get("start", {}) if header else {}
        if not (header and header.mark):
            divergence.remember_loaded((state.modules[name] for name in self.modules), file.name)

    def extra(self, hidden: Collection[Any]) -> dict[str, Any]:
        """The file's entries that are neither state nor bookkeeping."""
        taken = {*hidden, *self._used, *self._state.objects, *self.file.described.get("names", ())}
        return {key: self.file[key] for key in self.file if key not in taken}

    def _go_without(self, name: str) -> None:
        """Skip a part of the state that the file lacks, unless the resume is strict."""
        if self._strict:
            spare = [key for key in self.file.entries if key not in self._state.objects]
            hint = suggestion(name, map(str, spare)) if spare else ""
            way_out = advice(
                f" To resume without it, pass skip=[{name!r}]; to take only the weights and start "
                "anew, use init_from."
            )
            raise MismatchError(f"{self.file.name} has no {name!r}. {hint}{way_out}")
        self._skip_with_warning(name, "not in the file")

    def _skip_with_warning(self, name: str, why: str) -> None:
        self.plan.skip(name, why)
        warn(f"{name!r} was not resumed from {self.file.name}: {why}.")


def _left_out(file: Opened, state: LiveState, report: LoadReport) -> list[str]:
    """The state in a file that the run goes on without, so that later files will lack it."""
    entries = {name: file.entries.get(name) for name in file.described.get("names", ())}
    entries.update(file.header.plugins if file.header else {})
    stored = sorted(name for name, held in entries.items() if not _is_empty(held))
    live = {*state.objects, *state.plugins} - report.skipped.keys()
    return [name for name in stored if name not in live] + report.unexpected


def _naming(state: LiveState, loads: Mapping[str, ModuleLoad]) -> Naming:
    """What each live parameter is called, and what the file called it before `remap_keys`."""
    modules = state.modules if state.optimizers else {}
    names = parameter_names({name: Unwrapped(module) for name, module in modules.items()})
    sources: dict[tuple[str, str], Name] = {}
    upgradable = set()
    for name, load in loads.items():
        for key, entry in load.fit.entries.items():
            if entry.action == "missing" and not load.is_certain:
                upgradable.add((name, key))
            elif entry.action != "loaded":
                filled = entry.action in FILLED and entry.source
                sources[name, key] = (name, filled) if filled else None
    parameters = (p for module in modules.values() for p in module.parameters())
    frozen = {names[id(p)] for p in parameters if not p.requires_grad and id(p) in names}
    return Naming(names, sources, upgradable, frozen)


def _load_now(value: Any, state: Any) -> None:
    value.load_state_dict(state)
    # A StatefulDataLoader puts off loading until it is used, and then draws a seed. Asking for its
    # state makes it load now: its errors can be undone, and the generators are restored after it.
    value.state_dict()


def _is_empty(state: Any) -> bool:
    return state is None or (isinstance(state, Mapping) and not state)
