"""Bring a catalog into line with what is really in the directory. This only reads."""

from __future__ import annotations

import hashlib
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from types import MappingProxyType
from typing import Any, NamedTuple

from ckptreg._errors import CorruptCheckpointError, NotFoundError, advice, warn
from ckptreg._formats import trainer_folder
from ckptreg._formats.contents import Contents, reading
from ckptreg._formats.sharded import MANIFEST, are_all_ours
from ckptreg._formats.stored import StoredTensor
from ckptreg._policy.layout import Layout, Match
from ckptreg._policy.policy import Policy
from ckptreg._policy.scores import get_entry, read_bests
from ckptreg._run.catalog import Catalog, File
from ckptreg._run.header import Header, header_of
from ckptreg._run.inbox import INBOX, Inbox
from ckptreg._run.index import INDEX, read_index
from ckptreg._storage.sources import no_manifest, open_in
from ckptreg._storage.store import REPLACED, TEMPORARY, UNFINISHED, Item, Store

KeptOpen = dict[tuple[str, str | None], Contents]  # Parsed files, by name and by their save's id.


def home_of(store: Store) -> str:
    """A hash that identifies the directory a file was written in, without giving its path away."""
    return hashlib.sha256(ascii(str(store.locate())).encode()).hexdigest()[:16]


def stored_step(data: Any, layout: Layout) -> int | None:
    """The step that another program's file holds where the layout would put it."""
    step = get_entry(data, layout.step_key) if layout.step_key else None
    if isinstance(step, StoredTensor):
        step = step.integer()
    whole = type(step) is int or (type(step) is float and step.is_integer())
    return int(step) if whole and step is not None else None


class _Found(NamedTuple):
    """A file that has been opened, with the best scores so far that it holds."""

    file: File
    header: Header | None
    bests: dict[str, float]
    scores: Mapping[str, float] = MappingProxyType({})  # Its own, if another program wrote it.


class Scan:
    """One reading of a directory: its listing, its index, and the files that these do not explain.

    ``known`` is a writer's own catalog, which only a person can have outdated. Without one, the
    index is just a hint, since a crash may have come between a file and its entry there. With
    ``kept``, the index's newest file is left open in that, for the caller to use and to close.

    Attributes:
        items: The directory's listing.
        index: What was known beforehand; an empty catalog if ``indexed`` is false.
        catalog: What is known now.
        messages: What waits in the inbox.
        leftovers: The names of writes that never finished.
        gone: The run's newest and best files that are no longer there, with their steps.
        missed: The names that could not be opened, as when a writer is removing them.
    """

    def __init__(
        self,
        store: Store,
        policy: Policy,
        inbox: Inbox,
        known: Catalog | None,
        kept: KeptOpen | None,
    ) -> None:
        self._store, self._policy, self._layout = store, policy, policy.layout
        self.items = store.list()
        self.leftovers = [name for name in self.items if name.startswith(TEMPORARY)]
        self.missed: set[str] = set()
        self._new: list[_Found] = []

        # The inbox is read before the index, since a live writer moves messages into the index.
        self.messages = inbox.read() if INBOX in self.items else {}
        index = known or self._read_index()
        self.indexed = index is not None
        self.index = index = index or Catalog(store.locate())
        # Which best scores other programs' files hold depends on the tracks they are read for.
        self._retracked = not known and index.policy.get("names") != policy.describe()["names"]
        newest = index.newest() if kept is not None else None
        self._name_to_keep = newest.name if newest and not newest.folder else None
        self._kept = {} if kept is None else kept
        trusted = self._trusted_files(writer=known is not None)
        self.catalog = index.copy(files=dict(trusted), links={}, replacing=frozenset())

        self._look_at(name for name in self.items if name not in trusted)
        self._look_at_replaced()
        if any(h and h.run == index.run and h.serial > index.serial + 1 for _, h, *_ in self._new):
            self._look_at(trusted)  # The index has missed several saves, so no row is trusted.
        if not self.indexed:
            self._recognise_run()
        for found in sorted(self._new, key=_order_of_writing):
            self._learn_from(found)
        if not self.indexed:
            self._hold_all()
        self.gone = self._find_gone()
        self.missed.update(self.gone)  # The listing may just be older than the index.

    @property
    def strays(self) -> list[str]:
        """Files that the index lists and that exist, but that this layout has no name for."""
        return [n for n in self.index.files if n in self.items and not self._layout.match(n)]

    @property
    def newest_gone(self) -> list[str]:
        """The files that are gone, and were newer than any that is left."""
        newest = max((file.step or 0 for file in self.catalog.files.values()), default=-1)
        return [name for name, step in self.gone.items() if step > newest]

    def _read_index(self) -> Catalog | None:
        index = read_index(self._store) if INDEX in self.items else None
        if index is None and INDEX in self.items:
            warn(f"{self._store.locate(INDEX)} is damaged, and is rebuilt from the checkpoints.")
        return index

    def _trusted_files(self, *, writer: bool) -> dict[str, File]:
        """The files that need not be opened. An unfinished change may have replaced the others."""
        index = self.index
        newest = max((file.step or 0 for file in index.files.values()), default=0)
        return {
            name: file
            for name, file in index.files.items()
            if (item := self.items.get(name))
            and (file.size, file.folder, None) == (item.size, item.folder, item.target)
            and not (self._retracked and file.run != index.run)
            and name not in index.replacing
            and (
                writer
                or (file.role == "numbered" and file.step != newest and self._layout.match(name))
            )
        }

    def _look_at(self, names: Iterable[str]) -> None:
        for name in names:
            item, match = self.items[name], self._layout.match(name)
            if match is None or name in self.catalog.abandoned:
                continue
            if item.target is not None and (item.target in self.items or item.size < 0):
                if match.role != "numbered":
                    self.catalog.add_link(name, item.target)
            elif found := self._open(name, item, match):
                self._add(found)
            else:
                self.catalog.remove(name)
                self.missed.add(name)

    def _look_at_replaced(self) -> None:
        """A checkpoint that has stepped aside for another counts if that never became whole."""
        for name in [name for name in self.items if name.startswith(REPLACED)]:
            successor = name.removeprefix(REPLACED)
            if successor in self.catalog.files:
                self.catalog.remove(name)
                self.leftovers.append(name)
            elif match := self._layout.match(successor):
                found = self._open(name, self.items[name], match)
                self._add(found) if found else self.catalog.remove(name)

    def _open(self, name: str, item: Item, match: Match) -> _Found | None:
        """What a file says about itself. None if it has gone, or is an unfinished folder."""
        file, listed = File(name, match.role, match.step, item.size, item.folder), self.index.files
        try:
            if item.folder and MANIFEST not in (parts := self._store.list(name)):
                if not parts:  # A writer was about to fill it, or to remove it.
                    self.leftovers += [name] if name in listed or name[0] == "." else []
                    return None
                if UNFINISHED in parts or (are_all_ours(parts) and name not in listed):
                    self.leftovers += [name] if parts.keys() - {".metadata"} else []
                    return None
                # One that was sealed must not pass for the Trainer's, which has no checksums.
                was_sealed = name in listed and listed[name].id
                if was_sealed or not trainer_folder.is_one(name, parts):
                    raise no_manifest(self._store, name)
            with ExitStack() as closing:
                contents = closing.enter_context(open_in(self._store, name, folder=item.folder))
                header, data = header_of(contents), contents.data
                with reading(contents.name):
                    step = stored_step(data, self._layout)
                if header and name == self._name_to_keep and (name, header.id) not in self._kept:
                    self._kept[name, header.id] = contents
                    closing.pop_all()
        except NotFoundError:
            return None
        except CorruptCheckpointError as error:
            self.missed.update([name] if item.folder else [])
            step = listed[name].step if name in listed and match.step is None else match.step
            return _Found(replace(file, step=step, damage=str(error)), None, {})
        if header and header.temporary:  # Somebody has given it the name of a finished step.
            file = replace(file, damage=f"{self._store.locate(name)} is a temporary checkpoint.")
        elif header:
            # A copy that somebody made under another step's name, or linked to, is theirs.
            run = header.run if match.step in (None, header.step) and not item.target else None
            file = replace(file, step=header.step, id=header.id, run=run, time=header.time)
            file = replace(file, mark=header.mark or None, retried=header.retried)
        elif step is not None:
            file = replace(file, step=step)
        elif match.step is None:
            file = replace(file, damage=f"{self._store.locate(name)} does not record its step.")
        bests = read_bests(data, self._policy.tracks)
        return _Found(file, header, bests, trainer_folder.scores_in(contents))

    def _add(self, found: _Found) -> None:
        file, before = found.file, self.index.files.get(found.file.name)
        if before and replace(file, run=before.run) == before:
            file = before  # It may have been adopted.
        self.catalog.add(file)
        if file.damage:
            return
        if before and before.id != file.id and file.role == "numbered":
            self.catalog.forget_scores(before.step or 0)  # They were the replaced file's.
        foreign = not found.header or found.header.run != self.catalog.run
        if before != file or (self._retracked and foreign):
            self._new.append(found._replace(file=file))

    def _recognise_run(self) -> None:
        """Without an index, the run is the one that wrote here, or that the latest name follows."""
        latest = (self._layout.latest, self.catalog.links.get(self._layout.latest or ""))
        here = home_of(self._store)
        runs = Counter(
            h.run for f, h, *_ in self._new if h and (h.home == here or f.name in latest)
        )
        for run, _ in runs.most_common(1):
            self.catalog = self.catalog.copy(run=run)
        for _, header, *_ in self._new:
            if header and header.abandons:
                self._redo_rollback(header)

    def _redo_rollback(self, header: Header) -> None:
        """Repeat, in memory, the rollback of a save that may have been cut off."""
        if header.run == self.catalog.run and header.follows is not None:
            files = self.catalog.files.values()
            names = [f.name for f in files if header.abandons.get(f.name) == f.fingerprint]
            self.catalog.roll_back(header.follows, names)

    def _learn_from(self, found: _Found) -> None:
        (file, header, bests, scores), catalog, step = found, self.catalog, found.file.step or 0
        if file.name not in catalog.files:
            return
        ours = header is not None and header.run == catalog.run
        if header and ours and header.serial > catalog.serial:
            if self.indexed:
                self._redo_rollback(header)
            catalog.catch_up_with(header, indexed=self.indexed)
        if file.mark:  # Its scores never count.
            return
        if bests and not ours:
            catalog.inherit(step, bests)
        if header and self.index.files.get(file.name) != file:  # Else its late scores stand.
            catalog.add_scores(step, header.metrics)
        elif not header:
            # In another program's best file, the stored best score belongs to that step.
            own = bests.keys() & self._metrics_named_by(file.name, step)
            catalog.add_scores(step, {**scores, **{metric: bests[metric] for metric in own}})

    def _metrics_named_by(self, name: str, step: int) -> set[str]:
        tracks = self._policy.named_tracks()
        return {t.metric for t in tracks if self._layout.best_name(t.metric, step) == name}

    def _hold_all(self) -> None:
        """Pins and scores that came after the last save were in the index alone."""
        catalog = self.catalog
        for step, file in catalog.primary_files().items():
            if file.id:
                catalog.hold(step, "perhaps pinned or scored before the index was lost")
        for name in [*catalog.links, *catalog.files]:
            best, match = catalog.resolve(name), self._layout.match(name)
            if match and match.role == "best" and best and best.run == catalog.run:
                scores = catalog.scores.get(best.step or 0, {})
                if not scores or self._metrics_named_by(name, best.step or 0) - scores.keys():
                    warn(
                        f"The score of step {best.step}, the best in {catalog.location}, was lost "
                        "with the index. The checkpoint stays."
                        + advice(" Give its score again with record_metrics.")
                    )

    def _find_gone(self) -> dict[str, int]:
        index, catalog = self.index, self.catalog
        if not self.indexed:
            absent = sorted(set(catalog.links.values()) - self.items.keys())
            return {name: m.step or 0 for name in absent if (m := self._layout.match(name))}
        # A save that the index has not heard of may have deleted files with good reason.
        if catalog.serial != index.serial or index.files.keys() <= catalog.files.keys():
            return {}
        had = index.primary_files()
        steps = {*list(had)[-1:], *index.winners(index.followed).values()}
        steps -= {file.step for file in catalog.files.values()}
        return {had[s].name: s for s in sorted(steps) if self._layout.match(had[s].name)}


def _order_of_writing(found: _Found) -> tuple[Any, ...]:
    # A best file of its own is written again, with the scores that came late.
    return (found.header.serial if found.header else -1, found.file.step, found.file.role == "best")
