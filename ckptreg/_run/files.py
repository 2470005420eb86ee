"""Changes to a run's files, each made in the store and in the catalog together."""

from __future__ import annotations

import time
import uuid
from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from ckptreg._errors import logger, warn
from ckptreg._policy.history import Checkpoint, History, Track
from ckptreg._policy.layout import Layout, Role
from ckptreg._policy.registry import Plugins
from ckptreg._policy.retention import verdict
from ckptreg._run.catalog import MARKED, SET_ASIDE, Catalog, File
from ckptreg._run.draft import Draft
from ckptreg._storage.store import Store


class Files:
    def __init__(self, store: Store, layout: Layout, plugins: Plugins, adopt: bool) -> None:
        self.store, self.layout, self.plugins, self.adopt = store, layout, plugins, adopt
        self.tracks = plugins.tracks()
        self._described: dict[int, tuple[File, Checkpoint]] = {}
        self.aside: str | None = None
        self.releases_held = False  # Only for `ckptreg prune --adopt`, which shows its plan first.
        self.use(Catalog())

    def use(self, catalog: Catalog) -> None:
        self.catalog = catalog
        self._history: History | None = None

    @property
    def history(self) -> History:
        if self._history is None:
            self._history = self.history_of(self.catalog)
        return self._history

    def history_of(self, catalog: Catalog) -> History:
        """Every save asks for this, so checkpoints that have not changed are not made anew."""
        described, checkpoints = {}, []
        for step, file in catalog.firsts().items():
            known, scores = self._described.get(step), catalog.scores.get(step, {})
            if not known or known[0] is not file or known[1].metrics != scores:
                known = file, Checkpoint(step, scores, file.time, self.store.locate(file.name))
            described[step] = known
            checkpoints.append(known[1])
        self._described = described
        return History(checkpoints, catalog.scores, catalog.inherited)

    def winners(self) -> list[int | None]:
        """The best step of each track that keeps its best."""
        found = (track.winner(self.history) for track in self.tracks if track.keep)
        return [checkpoint.step if checkpoint else None for checkpoint in found]

    def former_winners(self) -> dict[Track, int]:
        """The best step by each score that the run has followed, but this policy does not."""
        current = {(track.metric, track.mode) for track in self.tracks if track.keep}
        former = (t for t in self.catalog.followed if (t.metric, t.mode) not in current)
        return {track: best.step for track in former if (best := track.winner(self.history))}

    def naming_tracks(self) -> list[Track]:
        """The tracks that the best names go by: the run's own, if this policy keeps no best."""
        keeps_best = any(track.keep for track in self.tracks)
        return self.tracks if keeps_best else [*self.tracks, *self.catalog.followed]

    def owns(self, file: File) -> bool:
        return self.adopt or file.run == self.catalog.run

    def score(self, step: int, metrics: Mapping[str, float]) -> None:
        self.catalog.scores[step] = {**self.catalog.scores.get(step, {}), **metrics}
        self._history = None

    def add(self, file: File) -> None:
        """Record a file that has just been put in place."""
        if not file.folder:
            with closing(self.store.open(file.name)) as blob:
                file = replace(file, size=blob.size)
        self.catalog.files[file.name] = file
        self.catalog.links.pop(file.name, None)
        self._history = None

    def forget(self, name: str) -> None:
        self.catalog.links.pop(name, None)
        if self.catalog.files.pop(name, None):
            self._history = None

    def mark_damaged(self, file: File, damage: str) -> None:
        self.catalog.files[file.name] = replace(file, damage=damage)
        self._history = None

    def copy(self, file: File, name: str, role: Role) -> None:
        self.store.copy(file.name, name, folder=file.folder)
        self.add(replace(file, name=name, role=role))

    def move(self, file: File, name: str, role: Role) -> None:
        self.store.move(file.name, name, folder=file.folder)
        self.forget(file.name)
        self.add(replace(file, name=name, role=role))

    def delete(self, name: str, why: str) -> None:
        self.store.delete(name)
        self.forget(name)
        logger.info("Deleted %s: %s", self.store.locate(name), why)

    def prepare_for(self, draft: Draft, *, folder: bool) -> None:
        """Save from the draft's name whatever is under it now and must not be lost."""
        name, after = draft.file.name, draft.catalog
        self.catalog.held = {**self.catalog.held, **after.held}
        old = after.abandoned.get(name) or self.catalog.files.get(name)
        if old and (name in after.abandoned or old.folder != folder):
            # Copied, not moved: until the new file is in place, this may be the one to resume.
            self._copy_aside(old)
            if old.folder != folder:  # One cannot be renamed over the other.
                self.store.delete(name)
        elif old and old.role != "numbered":
            both = after.copy()  # The old file is judged beside the new one.
            both.files[""] = old
            same_step = old.step == draft.file.step and not old.damage
            if not same_step and (spare := self.make_room(name, self.history_of(both))):
                after.files[spare.name] = spare

    def make_room(self, name: str, history: History | None = None) -> File | None:
        """Before a latest or best name is replaced, rescue what only it holds, if that matters."""
        old = self.catalog.files.get(name)
        if old is None or (not (old.damage or old.mark) and self._has_twin(old)):
            return None
        kind = self.layout.best_kind if old.role == "best" else self.layout.latest_kind
        unranked = old.role == "best" and not self.catalog.scores.get(old.step or 0)
        partial = old.role == "best" and bool(self.layout.best_omits)
        foreign = not self.owns(old) and (kind == "link" or unranked)
        held = partial and (old.step in self.catalog.held or self._is_former_best(old))
        if old.damage or old.mark or old.step is None or foreign or held:
            self._copy_aside(old)
            warn(f"{name} is about to be replaced, so a copy of it is in {self._folder()}.")
        elif not partial and self._is_needed(old.step, history or self.history):
            spare = self.layout.name(old.step)
            if spare in self.catalog.files:  # A damaged one, or this would not be the only copy.
                self._copy_aside(self.catalog.files[spare])
            self.copy(old, spare, "numbered")
            return self.catalog.files[spare]
        return None

    def set_aside_abandoned(self) -> Path | str:
        for name, file in list(self.catalog.abandoned.items()):
            if name not in self.catalog.files:  # Else it was copied, and has been replaced.
                self.store.move(name, self._aside_name(file), folder=file.folder)
            del self.catalog.abandoned[name]
        return self._folder()

    def _has_twin(self, file: File) -> bool:
        """Whether another sound file holds all that this one does."""
        return any(
            other is not file
            and other.step == file.step
            and not (other.damage or other.mark)
            and (file.role == "best" or other.role != "best" or not self.layout.best_omits)
            for other in self.catalog.files.values()
        )

    def _is_needed(self, step: int, history: History) -> bool:
        checkpoint = history.at(step)
        assert checkpoint is not None
        tracks = (*self.tracks, *self.catalog.followed)
        return (
            any(track.keep and track.winner(history) == checkpoint for track in tracks)
            or self.catalog.is_protected(step)
            or verdict(self.plugins, checkpoint, history).needed
        )

    def _is_former_best(self, file: File) -> bool:
        return file.step in self.former_winners().values()

    def _copy_aside(self, file: File) -> None:
        self.store.copy(file.name, self._aside_name(file), folder=file.folder)

    def _aside_name(self, file: File) -> str:
        replaceable = file.mark and file.role == "numbered" and self.owns(file)
        return f"{MARKED if replaceable else self._aside()}/{file.name}"

    def _aside(self) -> str:
        """One folder for all that one change sets aside."""
        if self.aside is None:
            self.aside = f"{SET_ASIDE}/{time.strftime('%Y%m%d_%H%M%S')}_{uuid.uuid4().hex[:6]}"
        return self.aside

    def _folder(self) -> Path | str:
        return self.store.locate(self._aside())
