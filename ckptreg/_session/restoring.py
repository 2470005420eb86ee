"""Everything that a resume from one file will do, checked before any of it is done."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, Literal

from ckptreg._errors import MismatchError, listing, suggestion, warn
from ckptreg._policy.plan import ResumePlan
from ckptreg._policy.registry import Plugins
from ckptreg._policy.report import FILLED, LoadReport
from ckptreg._session.opened import Opened
from ckptreg._session.ranks import Ranks
from ckptreg._state import rng, zero
from ckptreg._state.live import LiveState
from ckptreg._state.modules import ModuleLoad
from ckptreg._state.optimizers import Alignment, Name, is_usual, warn_if_narrowed
from ckptreg._state.schedules import warn_if_edited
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
        settings: Literal["new", "stored"] | None,
    ) -> None:
        super().__init__()
        self._settings = settings
        self._file, self._state, self._plan, self._strict = file, state, plan, strict
        self.used: set[str] = set()
        generators_before = rng.capture()
        for name, module in state.modules.items():
            if name not in plan.skipped and (stored := self._weights(name)) is not None:
                self.modules[name] = ModuleLoad(
                    module, stored, file.reviver, plugins, "resume", name=name, strict=strict
                )
        plugins.notify("on_resume", payload=file, plan=plan)
        self.modules = {n: load for n, load in self.modules.items() if n not in plan.skipped}
        for load in self.modules.values():
            load.check()
        self._warn_of_shared()
        try:
            for name in state.modules.keys() - self.modules.keys() - plan.skipped.keys():
                self._absent(name)
            self._plan_others()
            self._plan_optimizers()
        finally:
            rng.restore(generators_before)  # Asking a loader for its state can draw from them.
        self._plan_generators(ranks, generators_before)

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
        for name, value in self._state.others.items():
            self._plan_object(name, value, self._entry(name))
        for name, plugin in self._state.plugins.items():
            self._plan_object(name, plugin, saved_plugins.get(name))

    def _plan_object(self, name: str, value: Any, stored: Any) -> None:
        if name in self._plan.skipped:
            return
        file, live = self._file, detached(value.state_dict())
        if stored is None and (name in self._state.plugins or _is_empty(live)):
            self._plan.skip(name, "not in the file")
        elif stored is None:
            self._absent(name)
        elif _is_empty(stored) and not _is_empty(live) and hasattr(value, "get_scale"):
            self._leave(name, "it was disabled when it was saved")
        else:
            stored = file.reviver.revive(stored, live, (name,))
            warn_if_edited(name, value, stored, live, file.name)
            self.add(name, file.name, partial(_load_now, value), stored, live)

    def _plan_optimizers(self) -> None:
        file = self._file
        sources: dict[tuple[str, str], Name] = {
            (name, key): (name, entry.source) if entry.action in FILLED and entry.source else None
            for name, load in self.modules.items()
            for key, entry in load.fit.entries.items()
            if entry.action != "loaded" and (load.is_certain or entry.action != "missing")
        }
        names = self._state.parameter_names()
        for name, optimizer in self._state.optimizers.items():
            stored = self._entry(name)
            if name in self._plan.skipped:
                continue
            if stored is None:
                self._absent(name)
                continue
            # No copy of the moments is needed: loading replaces them, and does not write in them.
            if shared := zero.inside(optimizer):
                live, mine = zero.groups_only(optimizer), shared.optim.state_dict()
                self.add(name, file.name, shared.optim.load_state_dict, mine, mine)  # For the undo.
            elif not is_usual(live := optimizer.state_dict()):
                self._plan_object(name, optimizer, stored)
                continue
            scheduled = any(
                getattr(value, "optimizer", None) is optimizer and other not in self._plan.skipped
                for other, value in self._state.others.items()
            )
            alignment = Alignment(
                name,
                optimizer,
                names,
                sources,
                file.reviver,
                strict=self._strict,
                scheduled=scheduled,
            )
            described = file.described.get("parameters", {}).get(name)
            aligned = alignment.aligned(stored, described, live)
            if alignment.fresh:
                self._leave(f"{name} state of {listing(alignment.fresh)}", "it starts afresh")
            self.add(name, file.name, optimizer.load_state_dict, aligned, live)
            self.then(partial(warn_if_narrowed, name, aligned, optimizer))

    def _plan_generators(self, ranks: Ranks, before: dict[str, Any]) -> None:
        file = self._file
        saved = len(file.header.ranks) if file.header else 0
        if RNG in self._plan.skipped:
            return
        if saved and saved != ranks.size:
            warn(f"{file.name} is from {saved} ranks, not {ranks.size}; this resume is not exact.")
        if RNG in file.mine:
            self.add(RNG, file.name, rng.restore, file.reviver.reader.load(file.mine[RNG]), before)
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
