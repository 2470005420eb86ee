"""Everything that a resume from one file will do, checked before any of it is done."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from ckptreg._errors import MismatchError, listing, logger, suggestion, warn
from ckptreg._policy.plan import ResumePlan
from ckptreg._policy.registry import Plugins
from ckptreg._policy.report import FILLED, LoadReport
from ckptreg._session.opened import Opened
from ckptreg._session.optimizer_load import OptimizerLoad
from ckptreg._session.ranks import Ranks
from ckptreg._state import rng, schedules
from ckptreg._state.casts import check_casts
from ckptreg._state.edits import Choice
from ckptreg._state.live import LiveState
from ckptreg._state.modules import ModuleLoad
from ckptreg._state.optimizers import Name, Naming
from ckptreg._state.transaction import Transaction, detached

RNG = "rng"


class Restoration(Transaction):
    def __init__(
        self,
        file: Opened,
        state: LiveState,
        plugins: Plugins,
        plan: ResumePlan,
        ranks: Ranks,
        *,
        strict: bool,
        settings: Choice,
    ) -> None:
        super().__init__()
        self._file, self._state, self._plan, self._strict = file, state, plan, strict
        self.used: set[str] = {schedules.POSITION}
        self.edits: list[str] = []
        generators_before = rng.capture()
        for name, module in state.modules.items():
            if name not in plan.skipped and (stored := self._weights(name)) is not None:
                self.modules[name] = ModuleLoad(
                    module, stored, file.reviver, plugins, "resume", name=name, strict=strict
                )
        plugins.hook.on_resume(payload=file, plan=plan)
        file.check_world_size(
            ranks.size, {*state.objects, *state.plugins, RNG} - plan.skipped.keys()
        )
        self.modules = {n: load for n, load in self.modules.items() if n not in plan.skipped}
        for load in self.modules.values():
            load.check()
        self._warn_of_shared()
        try:
            for name in state.modules.keys() - self.modules.keys() - plan.skipped.keys():
                self._absent(name)
            self._plan_optimizers(settings)
            self._plan_others()
        finally:
            rng.restore(generators_before)  # Asking a loader for its state can draw from them.
        self._plan_generators(generators_before)

    def _entry(self, name: str) -> Any:
        key, value = self._file.entry(name)
        self.used.add(key)
        return value

    def _weights(self, name: str) -> Mapping[str, Any] | None:
        file = self._file
        if name == "model" and not file.header and not isinstance(file.entries.get(name), Mapping):
            found = file.weights()
            self.used.update(k for k, v in file.entries.items() if v is found or k in found)
            return found
        stored = self._entry(name)
        if stored is not None and not (
            isinstance(stored, Mapping) and all(isinstance(key, str) for key in stored)
        ):
            raise MismatchError(f"{name!r} in {file.name} is not a module's state dict.")
        return stored

    def _warn_of_shared(self) -> None:
        modules = self._state.modules
        for name in modules.keys() & self._plan.skipped.keys():
            loaded = {id(p) for other in self.modules for p in modules[other].parameters()}
            if any(id(parameter) in loaded for parameter in modules[name].parameters()):
                warn(f"{name!r} is skipped, but shares parameters with a module that is loaded.")

    def _absent(self, name: str) -> None:
        if self._strict:
            spare = [key for key in self._file.entries if key not in self._state.objects]
            hint = suggestion(name, map(str, spare)) if spare else ""
            raise MismatchError(
                f"{self._file.name} has no {name!r}. {hint} To resume without it, pass "
                f"skip=[{name!r}]; to take only the weights and start anew, use init_from."
            )
        self._leave(name, "not in the file")

    def _leave(self, name: str, why: str) -> None:
        self._plan.skip(name, why)
        warn(f"{name!r} was not resumed from {self._file.name}: {why}.")

    def _plan_others(self) -> None:
        saved_plugins = self._file.header.plugins if self._file.header else {}
        scheduled = {name for unit in self._state.units for name in unit.schedulers}
        for name, value in self._state.others.items():
            if name not in scheduled:
                self._plan_object(name, value, self._entry(name))
        for name, plugin in self._state.plugins.items():
            self._plan_object(name, plugin, saved_plugins.get(name))

    def _plan_object(self, name: str, value: Any, stored: Any) -> None:
        if (stored := self._revived(name, value, stored)) is not None:
            self._plan_load(name, value, stored)

    def _plan_load(self, name: str, value: Any, state: Any) -> None:
        before = detached(value.state_dict())
        self.add(name, self._file.name, partial(_load_now, value), state, before)
        self.then(lambda: check_casts(state, value.state_dict(), name, self._file.name))

    def _revived(self, name: str, value: Any, stored: Any) -> Any:
        """The stored state as its object expects it, or None if it is not to be loaded."""
        if name in self._plan.skipped:
            return None
        live = detached(value.state_dict())
        if stored is None and (name in self._state.plugins or _is_empty(live)):
            self._plan.skip(name, "not in the file")
        elif stored is None:
            self._absent(name)
        elif _is_empty(stored) and not _is_empty(live) and hasattr(value, "get_scale"):
            self._leave(name, "it was disabled when it was saved")
        else:
            return self._file.reviver.revive(stored, live, (name,))
        return None

    def _plan_optimizers(self, settings: Choice) -> None:
        file, state = self._file, self._state
        state.note_settings("resume")
        naming, loads = self._naming(), []
        for unit in state.units:
            stored = self._entry(unit.name) if unit.name else None
            if unit.name and unit.name not in self._plan.skipped and stored is None:
                self._absent(unit.name)
            resumed = unit.name is not None and unit.name not in self._plan.skipped
            revived = {
                n: self._revived(n, state.others[n], self._entry(n)) for n in unit.schedulers
            }
            states = {n: v for n, v in revived.items() if v is not None}
            load = OptimizerLoad(unit, file, naming, settings, strict=self._strict)
            load.compare(stored, states, self._plan.next_step, resumed=resumed)
            if load.fresh:
                self._leave(f"{unit.name} state of {listing(load.fresh)}", "it starts afresh")
            loads.append(load)
        edits = [sentence for load in loads for sentence in load.edits]
        if edits and settings is None:
            raise MismatchError(
                f"The run in {file.name} was built with other settings:\n  "
                + "\n  ".join(edits[:12] + [f"and {len(edits) - 12} more"] * bool(edits[12:]))
                + "\nNothing was changed. Pass settings='new' to go on from there with the new "
                "ones, or settings='stored' to keep the stored ones."
            )
        self.edits = [] if settings == "stored" else edits
        for load in loads:
            for name, stored in load.plan(self).items():
                self._plan_load(name, state.others[name], stored)
            load.plan_loose(self, state)

    def _naming(self) -> Naming:
        names = self._state.parameter_names() if self._state.optimizers else {}
        sources: dict[tuple[str, str], Name] = {}
        upgradable = set()
        for name, load in self.modules.items():
            for key, entry in load.fit.entries.items():
                if entry.action == "missing" and not load.is_certain:
                    upgradable.add((name, key))
                elif entry.action != "loaded":
                    filled = entry.action in FILLED and entry.source
                    sources[name, key] = (name, filled) if filled else None
        parameters = (p for module in self._state.modules.values() for p in module.parameters())
        frozen = {names[id(p)] for p in parameters if not p.requires_grad and id(p) in names}
        return Naming(names, sources, upgradable, frozen)

    def commit(self) -> None:
        super().commit()
        for edit in self.edits:
            logger.warning("Going on from %s with a new setting. %s.", self._file.name, edit)

    def _plan_generators(self, before: dict[str, Any]) -> None:
        file = self._file
        if RNG in self._plan.skipped:
            return
        if RNG in file.mine:
            restore = partial(rng.restore, modules=self._state.modules.values())
            self.add(RNG, file.name, restore, file.reviver.reader.load(file.mine[RNG]), before)
        else:
            self._plan.skip(RNG, "the file has no generator state for this process")

    def report(self) -> LoadReport:
        return replace(super().report(), source=self._file.name, skipped=dict(self._plan.skipped))

    def extra(self, hidden: Collection[Any]) -> dict[str, Any]:
        """The entries that are neither state nor bookkeeping."""
        taken = {*hidden, *self.used, *self._state.objects, *self._file.described.get("names", ())}
        return {key: self._file[key] for key in self._file if key not in taken}


def _load_now(value: Any, state: Any) -> None:
    value.load_state_dict(state)
    # A StatefulDataLoader puts off loading until it is used, and then draws a seed. Asking for its
    # state makes it load now: its errors can be rolled back, and the generators are restored after.
    value.state_dict()


def _is_empty(state: Any) -> bool:
    return state is None or (isinstance(state, Mapping) and not state)
