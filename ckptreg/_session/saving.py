"""One save: agree on it, gather the state, then write it now or in the background."""

from __future__ import annotations

import operator
from collections.abc import Mapping
from typing import Any

from ckptreg._errors import ConfigError, logger
from ckptreg._formats.encoding import Encoded
from ckptreg._formats.sharded import MANIFEST
from ckptreg._policy.history import Checkpoint, History
from ckptreg._policy.scores import as_metrics, mistyped_metric, warn_if_unranked
from ckptreg._run.directory import Directory
from ckptreg._run.draft import Draft
from ckptreg._run.header import KEY
from ckptreg._session.leading import lead
from ckptreg._session.payload import Payload, PayloadBuilder, merge_ranks
from ckptreg._session.ranks import Ranks
from ckptreg._state.snapshot import Snapshotter


def as_step(step: Any) -> int:
    try:
        number = -1 if isinstance(step, bool) else operator.index(step)
    except TypeError:
        number = -1
    if number < 0:
        raise ConfigError(f"A step is a whole number of 0 or more, not {step!r}.")
    return number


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
        self._directory, self._ranks = directory, ranks
        self._payload: Payload | None = None

        def check() -> tuple[int, int | None]:
            self._metrics, self._extra = as_metrics(metrics), builder.check_extra(extra)
            return as_step(step), signal

        def gather() -> dict[str, Any]:
            payload = builder.build(self.draft, self._extra, many_ranks=ranks.size > 1)
            if snapshotter and (ranks.rank == 0 or payload.sharded):
                header = self.draft.header
                payload.entries, payload.watched, header.state, header.plugins = snapshotter.take(
                    (payload.entries, payload.watched, header.state, header.plugins)
                )
            self._payload = payload
            return payload.mine

        def merge(parts: list[dict[str, Any] | None]) -> None:
            if self._payload and self._payload.sharded and None in parts:
                raise ConfigError(
                    "Sharded state needs every rank to call save(). Nothing was saved."
                )
            self.draft.header.ranks = merge_ranks(parts)

        self.draft, self.signal, self._problem = ranks.agree(
            "save", check, lambda calls: self._plan(calls, only_if_best=only_if_best)
        )
        if metrics is not None and not self._metrics and ranks.rank == 0:
            warn_if_unranked(directory.tracks, self.draft.header.step)
        if self.draft.wanted:
            ranks.agree("save.gather", gather, merge)
        # Made here, since making a group is a collective call that belongs on the calling thread.
        self._group = ranks.group() if self._payload and self._payload.sharded else None

    def _plan(
        self, calls: list[tuple[int, int | None] | None], *, only_if_best: bool
    ) -> tuple[Draft, int | None, str | None]:
        steps = sorted({call[0] for call in calls if call})
        if steps[1:]:
            raise ConfigError(f"The ranks are saving different steps: {steps}.")
        signal = next((call[1] for call in calls if call and call[1]), None)
        directory, step = self._directory, steps[0]
        directory.claim()
        earlier = History(scores=directory.catalog.scores)
        problem = mistyped_metric(directory.tracks, self._metrics, earlier, step)
        # If the job is about to end, by a signal or by that error, this step must not be lost.
        optional = only_if_best and bool(directory.tracks) and not (signal or problem)
        return directory.draft(step, self._metrics, only_if_best=optional), signal, problem

    def finish(self) -> Checkpoint | None:
        directory, draft, payload = self._directory, self.draft, self._payload
        if payload is None:
            lead(self._ranks, directory, "save.write", lambda: directory.note(draft))
            return None
        if self._ranks.rank == 0 and not payload.sharded and (reason := payload.mark()):
            self.draft = directory.marked(draft, reason)
        commit = self._sharded(payload) if payload.sharded else self._whole(payload)
        checkpoint: Checkpoint = lead(self._ranks, directory, "save.write", commit)
        logger.info("Saved step %d to %s", checkpoint.step, checkpoint.path)
        if self._problem:
            raise ConfigError(self._problem)
        return checkpoint

    def _encode(self, entries: dict[str, Any]) -> Encoded:
        return Encoded({**entries, KEY: self.draft.header.dump()})

    def _whole(self, payload: Payload) -> Any:
        def write(name: str) -> None:
            encoded = self._encode(payload.entries)
            self._directory.store.write(name, encoded, encoded.size_hint)

        return lambda: self._directory.commit(self.draft, write, folder=False)

    def _sharded(self, payload: Payload) -> Any:
        from ckptreg._session.sharding import write_shards

        store, save_id = self._directory.store, self.draft.header.id
        staging = store.staging(self.draft.file.name, save_id)
        entries, parts = write_shards(payload.entries, store, staging, save_id, self._group)

        def write(name: str) -> None:
            store.write(f"{staging}/{MANIFEST}", self._encode(entries))
            store.move(staging, name, folder=True)
            store.keep_only(name, parts)

        return lambda: self._directory.commit(self.draft, write, folder=True)
