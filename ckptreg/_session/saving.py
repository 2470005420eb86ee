"""One save: agree on it, gather the state, then write it now or in the background."""

from __future__ import annotations

import operator
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from ckptreg._errors import ConfigError, StorageError, logger
from ckptreg._formats.encoding import Encoded
from ckptreg._policy.history import Checkpoint, History
from ckptreg._policy.scores import as_metrics, mistyped_metric, warn_if_unranked
from ckptreg._run.directory import Directory
from ckptreg._run.draft import Draft
from ckptreg._run.header import KEY
from ckptreg._session.collecting import Collection
from ckptreg._session.comparing import Holdings
from ckptreg._session.leading import Address, address_of, check_one_directory, lead
from ckptreg._session.payload import Payload, PayloadBuilder
from ckptreg._session.ranks import Ranks, world_size
from ckptreg._state.snapshot import Snapshotter


def as_step(step: Any) -> int:
    try:
        number = -1 if isinstance(step, bool) else operator.index(step)
    except TypeError:
        number = -1
    if number < 0:
        raise ConfigError(f"A step is a whole number of 0 or more, not {step!r}.")
    return number


class _Call(NamedTuple):
    """What each rank tells rank 0 about its call of ``save``."""

    step: int
    signal: int | None
    address: Address


class Save:
    """Building one does all that needs the live state. ``finish`` does the rest, on any thread."""

    def __init__(
        self,
        directory: Directory,
        builder: PayloadBuilder,
        ranks: Ranks,
        snapshotter: Snapshotter | None,
        *,
        step: Any,
        metrics: Mapping[str, Any] | None,
        extra: Mapping[str, Any] | None,
        only_if_best: bool,
        signal: int | None,
    ) -> None:
        self._directory, self._builder = directory, builder
        self._payload: Payload | None = None

        def check() -> _Call:
            self._metrics, self._extra = as_metrics(metrics), builder.check_extra(extra)
            return _Call(as_step(step), signal, address_of(directory))

        def plan(calls: list[_Call]) -> tuple[Draft, int | None, str | None]:
            draft, signal, problem = self._plan(calls, only_if_best=only_if_best)
            if metrics is not None and not self._metrics:
                warn_if_unranked(directory.tracks, draft.header.step)
            return draft, signal, problem

        self.draft, self.signal, self._problem = ranks.agree("save", check, plan)
        self._ranks = ranks.apart(self.draft.header.id)
        if self.draft.wanted:
            gather = partial(self._gather, snapshotter)
            self._expect_replicas = self._ranks.agree("save.gather", gather, all)

    def finish(self) -> Checkpoint | None:
        directory, payload = self._directory, self._payload
        if payload is None:
            lead(self._ranks, directory, "save.write", lambda: directory.note(self.draft))
            return None
        self._agree_on_mark(payload)
        if payload.holdings:
            checkpoint = self._write_together(payload.entries, payload.holdings)
        else:
            checkpoint = self._write_alone(payload.entries)
        logger.info("Saved step %d to %s", checkpoint.step, checkpoint.path)
        if self._problem:
            raise ConfigError(self._problem)
        return checkpoint

    def _plan(
        self, calls: list[_Call], *, only_if_best: bool
    ) -> tuple[Draft, int | None, str | None]:
        check_one_directory([call.address for call in calls])
        steps = sorted({call.step for call in calls})
        if steps[1:]:
            raise ConfigError(f"The ranks are saving different steps: {steps}.")
        signal = next((call.signal for call in calls if call.signal), None)
        directory, step = self._directory, steps[0]
        directory.claim()
        earlier = History(scores=directory.catalog.scores)
        problem = mistyped_metric(directory.tracks, self._metrics, earlier, step)
        # If the job is about to end, by a signal or by that error, this step must not be lost.
        optional = only_if_best and bool(directory.tracks) and not (signal or problem)
        return directory.draft(step, self._metrics, only_if_best=optional), signal, problem

    def _gather(self, snapshotter: Snapshotter | None) -> bool:
        """Take this rank's state. Gives whether it is large, and probably a replica."""
        many_ranks, header = self._ranks.size > 1, self.draft.header
        payload = self._payload = self._builder.build(
            self.draft, self._extra, many_ranks=many_ranks
        )
        if payload.sharded and self._ranks.size < world_size():
            raise ConfigError("Sharded state is saved by all ranks, so distributed must be True.")
        if self._ranks.rank:
            payload.entries = {}  # The file has rank 0's, and what differs comes from `holdings`.
        if snapshotter:
            # Every rank copies its state, since what it alone holds is found out only later.
            trees = payload.holdings.trees if payload.holdings else {}
            live = (payload.entries, payload.watched, header.state, header.plugins, trees)
            payload.entries, payload.watched, header.state, header.plugins, trees = (
                snapshotter.take(live)
            )
            if payload.holdings:
                payload.holdings.trees = trees
        alike = self._builder.ranks_were_alike and not payload.sharded
        return alike and payload.holdings is not None and payload.holdings.is_large()

    def _agree_on_mark(self, payload: Payload) -> None:
        """Mark the save if any rank has a reason. That may rename it, so nothing is written yet."""

        def mark(reasons: list[str | None]) -> Draft | None:
            if not (reason := _joined(reasons)):
                return None
            self.draft = self._directory.marked(self.draft, reason)
            header = replace(self.draft.header, state={}, plugins={}, ranks=[])
            return replace(self.draft, header=header)

        marked = self._ranks.agree("save.mark", payload.mark, mark)
        if marked and self._ranks.rank:
            own = self.draft.header
            header = replace(marked.header, state=own.state, plugins=own.plugins, ranks=own.ranks)
            self.draft = replace(marked, header=header)

    def _write_alone(self, entries: dict[str, Any]) -> Checkpoint:
        def write(name: str) -> None:
            encoded = Encoded({**entries, KEY: self.draft.header.dump()})
            self._directory.store.write(name, encoded, encoded.size_hint)

        return self._directory.commit(self.draft, write, folder=False)

    def _write_together(self, entries: dict[str, Any], holdings: Holdings) -> Checkpoint:
        directory = self._directory
        collection = Collection(self._ranks, directory.store, self.draft, entries, holdings)
        try:
            if not collection.collect(expect_replicas=self._expect_replicas):
                self._builder.ranks_were_alike = False
            commit = partial(
                directory.commit, self.draft, collection.write, folder=collection.folder
            )
            return lead(self._ranks, directory, "save.write", commit)
        except Exception:
            try:
                collection.discard()
            except StorageError as error:  # The next writer removes it, and the cause matters more.
                logger.warning("A failed save has left hidden files. %s", error)
            raise


def _joined(reasons: list[str | None]) -> str | None:
    """One reason from those of all ranks. It names the first ranks, unless all ranks agree."""
    if len(set(reasons)) == 1:
        return reasons[0]
    named = [f"on rank {rank}, {reason}" for rank, reason in enumerate(reasons) if reason]
    return "; ".join(named[:3]) + (f"; and {len(named) - 3} more ranks" if named[3:] else "")
