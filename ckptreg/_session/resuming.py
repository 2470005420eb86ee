"""Choose what to resume from, fall back past damage, and apply it on every rank."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from ckptreg._errors import (
    ConfigError,
    CorruptCheckpointError,
    MismatchError,
    NotFoundError,
    logger,
    suggestion,
)
from ckptreg._formats.contents import Contents
from ckptreg._policy.history import History
from ckptreg._policy.plan import ResumePlan
from ckptreg._policy.report import LoadReport
from ckptreg._policy.scores import read_bests
from ckptreg._run import finding
from ckptreg._run.catalog import File
from ckptreg._run.directory import Directory
from ckptreg._session.leading import lead
from ckptreg._session.opened import Opened
from ckptreg._session.ranks import Ranks
from ckptreg._session.restoring import RNG, Restoration
from ckptreg._session.translator import Translator
from ckptreg._state import divergence
from ckptreg._state.edits import Choice
from ckptreg._state.live import LiveState
from ckptreg._state.modules import ModuleLoad, check_min_coverage
from ckptreg._state.transaction import Transaction
from ckptreg._storage.sources import Source, StorageOptions, as_text, is_url, open_in, open_source


@dataclass(frozen=True)
class Resumed:
    """What ``resume`` did. ``path`` and ``step`` are None after a warm or a fresh start.

    ``edits`` has a sentence for each setting that differs from the stored run's and was applied.
    """

    next_step: int
    path: Path | str | None = None
    step: int | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    extra: dict[str, Any] = field(default_factory=dict)
    report: LoadReport = field(default_factory=LoadReport)
    edits: tuple[str, ...] = ()


@dataclass
class Resumer:
    """One call of ``resume``."""

    directory: Directory
    state: LiveState
    ranks: Ranks
    translator: Translator | None
    options: StorageOptions
    skip: Iterable[str]
    strict: bool
    min_coverage: float | None
    settings: Choice
    _missed: tuple[str, str] | None = None

    def __post_init__(self) -> None:
        self.skip = [self.skip] if isinstance(self.skip, str) else list(self.skip or ())
        check_min_coverage(self.min_coverage)
        # The adapters pass "edited": the new settings win where the file records the old ones.
        if self.settings not in (None, "new", "stored", "edited"):
            raise ConfigError(f"settings must be 'new' or 'stored', not {self.settings!r}.")
        names = [*self.state.objects, *self.state.plugins, RNG]
        for name in self.skip:
            if name not in names:
                raise ConfigError(
                    f"skip has {name!r}, but state does not. {suggestion(name, names)}"
                )
        self.state.note_settings("resume")

    def from_source(self, source: Source, *, pin: bool) -> Resumed:
        text = as_text(source)
        while file := self._find(
            lambda: finding.named(self.directory, text, is_best=source == "best")
        ):
            if resumed := self._from_file(file, pin=pin):
                return resumed
        path = text if is_url(text) else Path(text)
        match = self.directory.layout.match(os.path.basename(text))
        return self._restore(lambda: open_source(text, self.options), path, match and match.step)

    def from_newest(self) -> Resumed | None:
        while file := self._find(lambda: finding.newest_to_resume(self.directory)):
            try:
                if resumed := self._from_file(file, pin=False):
                    if self.ranks.rank == 0:
                        finding.warn_of_fallback(self.directory, file)
                    return resumed
            except CorruptCheckpointError as error:
                self.directory.files.mark_damaged(file, str(error))
        self.directory.resumed_at(None)
        return None

    def warm_start(self, sources: Mapping[str, Source], keys: Mapping[str, str | None]) -> Resumed:
        transaction, directory = Transaction(), self.directory
        sources = {name: source for name, source in sources.items() if name not in self.skip}

        def check() -> None:
            for name, source in sources.items():
                with open_source(source, self.options) as contents:
                    file = Opened(contents, directory.layout)
                    weights, module = file.weights(name, keys.get(name)), self.state.modules[name]
                    load = transaction.modules[name] = ModuleLoad(
                        module,
                        weights,
                        file.reviver,
                        directory.plugins,
                        "init",
                        name=name,
                        strict=self.strict,
                        min_coverage=self.min_coverage,
                    )
                    load.check()

        self.ranks.together("resume.check", check)
        self._apply(transaction)
        divergence.remember_loaded(self.state.modules[name] for name in sources)
        left = dict.fromkeys(self.state.modules.keys() - sources, "init_from has nothing for it")
        report = replace(transaction.report(), skipped=left)
        logger.info("Warm start from %s", report)
        return Resumed(directory.layout.first_step, report=report)

    def _find(self, find: Callable[[], File | None]) -> File | None:
        return lead(self.ranks, self.directory, "resume", find)

    def _from_file(self, file: File, *, pin: bool) -> Resumed | None:
        """None if a live writer has deleted or replaced the file since it was found."""
        store = self.directory.store
        open_it = partial(open_in, store, file.name, folder=file.folder)
        try:
            return self._restore(open_it, store.locate(file.name), file.step, file, pin=pin)
        except NotFoundError as error:
            missed = (file.name, file.fingerprint)
            if missed == self._missed:  # It is still listed, so no writer is the cause.
                raise
            self._missed = missed
            logger.info("Looking again, since the run may have moved on. %s", error)
            return None

    def _restore(
        self,
        open_it: Callable[[], Contents],
        path: Path | str,
        named_step: int | None,
        listed: File | None = None,
        *,
        pin: bool = False,
    ) -> Resumed:
        directory, layout = self.directory, self.directory.layout

        def check() -> tuple[Opened, Restoration, ResumePlan, dict[str, Any], dict[str, float]]:
            with open_it() as contents:
                file = Opened(contents, layout, self.ranks.rank)
                step = file.step(named_step)
                if self.translator or not self.state.is_sharded():
                    file.read_all(self.translator)
                bests = {} if listed else read_bests(contents.data, directory.tracks)
                plan = self._plan(file, step, bests, listed=listed is not None)
                restoration = Restoration(
                    file,
                    self.state,
                    directory.plugins,
                    plan,
                    self.ranks,
                    strict=self.strict,
                    settings=self.settings,
                )
                if step is None and plan.next_step == layout.first_step and self.strict:
                    raise MismatchError(
                        f"{file.name} does not record a step, so it cannot be resumed. To take its "
                        "weights and start anew, use init_from."
                    )
                return file, restoration, plan, restoration.extra([layout.step_key]), bests

        file, restoration, plan, extra, bests = self.ranks.together("resume.check", check)
        self._apply(restoration)
        step = plan.step
        report, header = restoration.report(), file.header
        directory.resumed_at(step, inherited=None if listed else bests, pin=pin)
        save_id = header.id if header else None
        directory.lineage.start_from((step, save_id), left_out(file, self.state, report))
        if not (header and header.mark):
            divergence.remember_loaded(self.state.modules.values())
        if listed:
            lead(self.ranks, directory, "resume.tidy", directory.tidy)
        logger.info("Resumed step %s from %s", step, report)
        return Resumed(
            plan.next_step, path, step, plan.metrics, extra, report, tuple(restoration.edits)
        )

    def _plan(
        self, file: Opened, step: int | None, bests: dict[str, float], *, listed: bool
    ) -> ResumePlan:
        metrics, history = dict(file.header.metrics if file.header else {}), self.directory.history
        if not listed:
            history = History(scores={step or 0: metrics}, inherited={step or 0: bests})
        elif step is not None and (checkpoint := history.at(step)):
            metrics.update(checkpoint.metrics)
        next_step = self.directory.layout.first_step if step is None else step + 1
        skipped = dict.fromkeys(self.skip, "as the caller asked")
        return ResumePlan(next_step, metrics, step, tuple(self.state.objects), history, skipped)

    def _apply(self, transaction: Transaction) -> None:
        transaction.apply(partial(self.ranks.together, "resume.attempt"))


def left_out(file: Opened, state: LiveState, report: LoadReport) -> list[str]:
    """The state in a file that the run goes on without, so that later files will lack it."""
    entries = {name: file.entries.get(name) for name in file.described.get("names", ())}
    entries.update(file.header.plugins if file.header else {})
    empty = (name for name, held in entries.items() if isinstance(held, Mapping) and not held)
    stored = sorted({name for name, held in entries.items() if held is not None} - set(empty))
    live = {*state.objects, *state.plugins} - report.skipped.keys()
    return [name for name in stored if name not in live] + report.unexpected


def warm_sources(
    init_from: Source | Mapping[str, Source] | None, state: LiveState
) -> dict[str, Source]:
    """``init_from`` by module. It is checked even when the run has checkpoints of its own."""
    if init_from is None:
        return {}
    if not isinstance(init_from, Mapping):
        init_from = {next(iter(state.modules)) if len(state.modules) == 1 else "model": init_from}
    for name, source in init_from.items():
        as_text(source)
        if name not in state.modules:
            raise ConfigError(
                f"init_from is for {name!r}, which is not a module in state. "
                f"{suggestion(name, state.modules)} Give it as {{name: source}}."
            )
    return dict(init_from)
