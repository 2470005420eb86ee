"""Bring a catalog into line with what is really in the directory. This only reads."""

from __future__ import annotations

import hashlib
import json
import re
from collections import Counter
from collections.abc import Container, Iterable, Sequence
from dataclasses import asdict, replace
from typing import Any

from ckptreg._errors import CorruptCheckpointError, NotFoundError, warn
from ckptreg._formats.contents import reading
from ckptreg._formats.sharded import MANIFEST
from ckptreg._formats.stored import StoredTensor
from ckptreg._policy.history import Checkpoint, History, Track
from ckptreg._policy.layout import Layout, Match
from ckptreg._policy.scores import get_entry, read_bests
from ckptreg._run.catalog import INDEX, Catalog, File
from ckptreg._run.header import Header, header_of
from ckptreg._storage.sources import no_manifest, open_in
from ckptreg._storage.store import Item, Store

_OUR_PART = re.compile(r"[0-9a-f]{12}_\d+\.distcp")


def home_of(store: Store) -> str:
    """A mark of the directory that a file was written in, which does not give its path away."""
    return hashlib.sha256(ascii(str(store.locate())).encode()).hexdigest()[:16]


def stored_step(data: Any, layout: Layout) -> int | None:
    """The step that somebody else's file holds where the layout would put it."""
    step = get_entry(data, layout.step_key) if layout.step_key else None
    if isinstance(step, StoredTensor):
        step = step.integer()
    whole = type(step) is int or (type(step) is float and step.is_integer())
    return int(step) if whole and step is not None else None


def best_owners(layout: Layout, tracks: Sequence[Track]) -> list[Track]:
    """The tracks that have a best name."""
    kept: dict[str, Track] = {}
    for track in tracks:
        if track.keep and layout.best:
            kept.setdefault(track.metric, track)
    return list(kept.values())[: None if "{metric}" in (layout.best or "") else 1]


def described(layout: Layout, tracks: Sequence[Track]) -> Any:
    """The part of a policy that decides names, as the index stores it."""
    return json.loads(json.dumps({"layout": asdict(layout), "tracks": [*map(asdict, tracks)]}))


class Scan:
    """One look at a directory.

    ``known`` is a writer's own catalog, which nothing but a person can have outdated. Without
    one, the index is a hint: a crash may have come between a file and its entry.
    ``missed`` has the listed names that could not be opened, as when a writer is removing them.
    ``gone`` has the run's newest and best files that are no longer there, with their steps.
    """

    def __init__(
        self, store: Store, layout: Layout, tracks: Sequence[Track], known: Catalog | None = None
    ) -> None:
        self._store, self._layout, self._tracks = store, layout, tracks
        self.items = store.list()
        self.missed: set[str] = set()
        index = known or self._read_index()
        self.indexed = index is not None
        index = index or Catalog()
        self.listed = index.files
        self.catalog = replace(
            index, files={}, links={}, tracks=tuple(tracks), replacing=frozenset()
        )
        self.unfinished: list[str] = []
        self._new: list[tuple[File, Header | None, dict[str, float]]] = []
        # Which best scores others' files hold depends on the tracks that they are read for.
        self._retracked = (
            known.tracks != self.catalog.tracks
            if known
            else self.catalog.policy.get("names") != described(layout, tracks)
        )
        trusted = self._trusted(index.replacing, writer=known is not None)
        self.catalog.files.update(trusted)
        self._look_at_all(name for name in self.items if name not in trusted)
        run, serial = self.catalog.run, self.catalog.serial
        if any(h and h.run == run and h.serial > serial + 1 for _, h, _ in self._new):
            self._look_at_all(trusted)  # The index is older than one crash explains.
        if not self.indexed:
            self._recognise_run()
        for file, header, bests in sorted(self._new, key=self._age):
            self._learn(file, header, bests)
        if not self.indexed:
            self._hold_all()
        # A listing can be older than the index, so this too calls for a second look.
        self.gone = self._gone(index) if self.catalog.serial == serial or not self.indexed else {}
        self.missed.update(self.gone)

    @property
    def strays(self) -> list[str]:
        """Files that the index lists and that exist, but that this layout has no name for."""
        return [name for name in self.listed if name in self.items and not self._layout.match(name)]

    @property
    def newest_gone(self) -> list[str]:
        """The files that are gone, and were newer than any that is left."""
        newest = max((file.step or 0 for file in self.catalog.files.values()), default=-1)
        return [name for name, step in self.gone.items() if step > newest]

    def _gone(self, index: Catalog) -> dict[str, int]:
        catalog = self.catalog
        if not self.indexed:
            absent = sorted(set(catalog.links.values()) - self.items.keys())
            return {name: m.step or 0 for name in absent if (m := self._layout.match(name))}
        if self.listed.keys() <= catalog.files.keys():
            return {}
        had = index.firsts()
        ranked = History(Checkpoint(step, index.scores.get(step, {})) for step in had)
        bests = (track.winner(ranked) for track in index.followed)
        steps = {*list(had)[-1:], *(best.step for best in bests if best)}
        steps -= {file.step for file in catalog.files.values()}
        return {had[s].name: s for s in sorted(steps) if self._layout.match(had[s].name)}

    def _read_index(self) -> Catalog | None:
        if INDEX not in self.items:
            return None
        try:
            index = Catalog.parse(self._store.read(INDEX), self._store.locate(INDEX))
        except NotFoundError:
            return None
        if index is None:
            warn(f"{self._store.locate(INDEX)} is damaged, and is rebuilt from the checkpoints.")
        return index

    def _trusted(self, replacing: Container[str], *, writer: bool) -> dict[str, File]:
        """The files that need not be opened. An unfinished change may have replaced the others."""
        newest = max((file.step or 0 for file in self.listed.values()), default=0)
        return {
            name: file
            for name, file in self.listed.items()
            if (item := self.items.get(name))
            and (file.size, file.folder, None) == (item.size, item.folder, item.target)
            and not (self._retracked and file.run != self.catalog.run)
            and name not in replacing
            and (
                writer
                or (file.role == "numbered" and file.step != newest and self._layout.match(name))
            )
        }

    def _look_at_all(self, names: Iterable[str]) -> None:
        for name in names:
            if name not in self.catalog.abandoned and (match := self._layout.match(name)):
                self._look_at(name, self.items[name], match)

    def _look_at(self, name: str, item: Item, match: Match) -> None:
        inside = item.target in self.items or item.size < 0
        if item.target is not None and inside:
            if match.role != "numbered":
                self.catalog.links[name] = item.target
            return
        file = File(name, match.role, match.step, item.size, item.folder)
        try:
            if item.folder and MANIFEST not in (parts := self._store.list(name)):
                shards = parts.keys() - {".metadata"}
                if name in self.listed or not all(map(_OUR_PART.fullmatch, shards)):
                    raise no_manifest(self._store, name)
                self.unfinished += [name] if shards else []
                self.missed.add(name)
                return
            with open_in(self._store, name, folder=item.folder) as contents:
                header, data = header_of(contents), contents.data
                with reading(contents.name):
                    step = stored_step(data, self._layout)
        except NotFoundError:
            self.catalog.files.pop(name, None)
            self.missed.add(name)
            return
        except CorruptCheckpointError as error:
            if item.folder:
                self.missed.add(name)
            before = self.listed.get(name)
            step = before.step if before and match.step is None else match.step
            self.catalog.files[name] = replace(file, step=step, damage=str(error))
            return
        if header:
            # A copy that somebody made under another step's name, or linked to, is theirs.
            run = header.run if match.step in (None, header.step) and not item.target else None
            file = replace(file, step=header.step, id=header.id, run=run, time=header.time)
            file = replace(file, mark=header.mark or None, retried=header.retried)
        elif step is not None:
            file = replace(file, step=step)
        elif match.step is None:
            file = replace(file, damage=f"{self._store.locate(name)} does not record its step.")
        before, foreign = self.listed.get(name), not header or header.run != self.catalog.run
        if before and replace(file, run=before.run) == before:
            file = before  # It may have been adopted.
        self.catalog.files[name] = file
        if before and before.id != file.id and match.role == "numbered" and not file.damage:
            self.catalog.scores.pop(before.step or 0, None)  # They were another file's.
        if not file.damage and (before != file or (self._retracked and foreign)):
            self._new.append((file, header, read_bests(data, self._tracks)))

    def _age(self, found: tuple[File, Header | None, Any]) -> tuple[Any, ...]:
        file, header, _ = found
        # A best file of its own is written again with the scores that came late.
        return (header.serial if header else -1, file.step, file.role == "best")

    def _recognise_run(self) -> None:
        """Without an index, the run is the one that wrote here, or that the latest name follows."""
        latest = (self._layout.latest, self.catalog.links.get(self._layout.latest or ""))
        here = home_of(self._store)
        ours = [h for f, h, _ in self._new if h and (h.home == here or f.name in latest)]
        if ours:
            self.catalog.run = Counter(header.run for header in ours).most_common(1)[0][0]
        for _, header, _ in self._new:
            if header and header.abandons:
                self._go_back(header)

    def _go_back(self, header: Header) -> None:
        """Finish, in memory, what a save that went back had begun when it was cut off."""
        if header.run == self.catalog.run and header.follows is not None:
            marks, files = header.abandons, self.catalog.files.values()
            names = [file.name for file in files if marks.get(file.name) == file.fingerprint]
            self.catalog.go_back(header.follows, names)

    def _learn(self, file: File, header: Header | None, bests: dict[str, float]) -> None:
        catalog, step = self.catalog, file.step
        assert step is not None
        if file.name not in catalog.files:
            return
        if header and header.run == catalog.run and header.serial > catalog.serial:
            catalog.serial = header.serial  # The index has not heard of this save.
            if self.indexed:
                self._go_back(header)
            catalog.scores.update(header.scores if file.mark else {**header.scores, step: {}})
            catalog.held = {**header.held, **(catalog.held if self.indexed else {})}
            catalog.pins = set(header.pins) | (catalog.pins if self.indexed else set())
        if file.mark:  # Its scores never count.
            return
        if bests and (header is None or header.run != catalog.run):
            catalog.inherited[step] = {**catalog.inherited.get(step, {}), **bests}
        if header:
            if self.listed.get(file.name) != file:  # Else its late scores are known, and stand.
                catalog.scores[step] = {**catalog.scores.get(step, {}), **header.metrics}
        elif file.role == "best":  # Its best so far is its own score.
            for track in best_owners(self._layout, self._tracks):
                named = self._layout.best_name(track.metric, step) == file.name
                if named and track.metric in bests:
                    own = {track.metric: bests[track.metric]}
                    catalog.scores[step] = {**catalog.scores.get(step, {}), **own}

    def _hold_all(self) -> None:
        """Pins and scores that came after the last save were in the index alone."""
        catalog = self.catalog
        for step, file in catalog.firsts().items():
            if file.id:
                catalog.held.setdefault(step, "perhaps pinned or scored before the index was lost")
        for name in [*catalog.links, *catalog.files]:
            best = catalog.files.get(catalog.links.get(name, name))
            match = self._layout.match(name)
            if not (match and match.role == "best" and best and best.run == catalog.run):
                continue
            step, owners = best.step or 0, best_owners(self._layout, self._tracks)
            named = (t for t in owners if self._layout.best_name(t.metric, step) == name)
            scores = catalog.scores.get(step, {})
            if not scores or any(track.metric not in scores for track in named):
                warn(
                    f"The score of step {step}, the best in {self._store.locate()}, was lost with "
                    "the index. The checkpoint stays; give its score again with record_metrics."
                )
