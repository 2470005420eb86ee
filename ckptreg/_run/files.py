"""Changes to a run's files, each made in the store and in the catalog together."""

from __future__ import annotations

import time
import uuid
from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace

from ckptreg._errors import advice, later_if_in_use, listing, logger, warn
from ckptreg._policy.layout import Role
from ckptreg._policy.policy import Policy
from ckptreg._policy.retention import is_wanted
from ckptreg._run.catalog import MARKED, SET_ASIDE, Catalog, File
from ckptreg._storage.sources import open_in
from ckptreg._storage.store import REPLACED, Store


@dataclass
class Files:
    """A run's files under a policy.

    Attributes:
        adopt: Whether retention may delete files that the run did not write.
        release_held: Whether it may delete held ones, as ``ckptreg prune --adopt`` does.
        linked: The names that some link or pointer outside the layout leads to.
        cautious: Whether the run's plugins are unknown, so that they may want any checkpoint.
    """

    store: Store
    policy: Policy
    catalog: Catalog
    adopt: bool = False
    release_held: bool = False
    linked: Collection[str] = ()
    cautious: bool = False
    _aside: str | None = field(default=None, init=False)

    def owns(self, file: File) -> bool:
        return self.adopt or file.run == self.catalog.run

    def awaits_a_score(self, step: int | None, catalog: Catalog) -> bool:
        return bool(catalog.missing_scores(step, self.policy.tracks))

    def verify(self, file: File) -> None:
        """Read every byte of a file against its checksums."""
        with open_in(self.store, file.name, folder=file.folder) as contents:
            contents.verify()

    def add(self, file: File) -> None:
        """Record a file that has just been written, whose size only the store knows."""
        if not file.folder:
            with closing(self.store.open(file.name)) as blob:
                file = replace(file, size=blob.size)
        self.catalog.remove(REPLACED + file.name)
        self.catalog.add(file)

    def copy(self, file: File, name: str, role: Role) -> None:
        self.store.copy(file.name, name, folder=file.folder)
        self.catalog.add(replace(file, name=name, role=role))

    def move(self, file: File, name: str, role: Role) -> None:
        self.store.move(file.name, name, folder=file.folder)
        self.catalog.remove(file.name)
        self.catalog.add(replace(file, name=name, role=role))

    def delete(self, name: str, why: str) -> None:
        self.store.delete(name)
        self.catalog.remove(name)
        logger.info("Deleted %s: %s", self.store.locate(name), why)

    @contextmanager
    def making_way_for(self, new: File, after: Catalog) -> Iterator[None]:
        """Rescue what has the name of the file that the block stores.

        ``after`` is the catalog with the new file.
        """
        old = after.abandoned.get(new.name) or self.catalog.files.get(new.name)
        if old and (new.name in after.abandoned or old.folder != new.folder):
            # Until the new file is in place the old one may be the one to resume, so it is copied.
            self.set_aside(old, as_copy=True)
        elif old and old.role != "numbered" and (old.step != new.step or old.damage):
            both = after.copy(files={**after.files, "": old})  # It is judged beside the new file.
            if spare := self.rescue(new.name, both):
                after.add(spare)
        if old is None or old.folder == new.folder:
            yield
            return
        # A file and a folder cannot replace each other. A scan finds the old one under this name.
        self.store.delete(REPLACED + new.name)
        self.store.move(new.name, REPLACED + new.name, folder=old.folder)
        yield
        with later_if_in_use():
            self.store.delete(REPLACED + new.name)

    def rescue(self, name: str, judged_by: Catalog | None = None) -> File | None:
        """Before a latest or best name is replaced, copy what only it holds, if that matters.

        Returns:
            The copy, if it became a numbered file.
        """
        catalog, layout, judged_by = self.catalog, self.policy.layout, judged_by or self.catalog
        old = catalog.files.get(name)
        if old is None or (old.is_sound and self._has_twin(old)):
            return None
        kind = layout.best_kind if old.role == "best" else layout.latest_kind
        unranked = old.role == "best" and not catalog.scores.get(old.step or 0)
        foreign = not self.owns(old) and (kind == "link" or unranked)
        # A best file that omits entries cannot be resumed, so it gets no numbered name.
        partial = old.role == "best" and bool(layout.best_omits)
        former_bests = catalog.former_winners(self.policy.tracks).values()
        protected = judged_by.is_protected(old.step) or old.step in former_bests
        if not old.is_sound or old.step is None or foreign or (partial and protected):
            self.set_aside(old, as_copy=True)
            warn(f"{name} is about to be replaced, so a copy of it is in {self.aside_path()}.")
        elif not partial and self._is_needed(old.step, judged_by):
            spare = layout.name(old.step)
            if spare in catalog.files:  # It is damaged, or `old` would have had a twin.
                self.set_aside(catalog.files[spare], as_copy=True)
            self.copy(old, spare, "numbered")
            return catalog.files[spare]
        return None

    def set_aside_abandoned(self) -> None:
        """Move away the files that a rollback has abandoned."""
        abandoned = self.catalog.abandoned
        for name, file in abandoned.items():
            if name not in self.catalog.files:  # Else it was copied, and has been replaced.
                self.set_aside(file, as_copy=False)
        self.catalog.abandoned = {}
        if names := [name for name, file in abandoned.items() if not file.mark]:
            warn(
                f"A rollback has set aside {listing(names)}, in {self.aside_path()}. Nothing there "
                "is deleted, ranked or resumed. To carry on from the newest checkpoint, "
                + advice("resume with no source.", "move it back and resume it by its path.")
            )

    def set_aside(self, file: File, *, as_copy: bool) -> None:
        """Move or copy a file into ``set_aside``. The catalog is left as it is."""
        replaceable = file.mark and file.role == "numbered" and self.owns(file)
        folder = MARKED if replaceable else self._aside_folder()
        carry = self.store.copy if as_copy else self.store.move
        carry(file.name, f"{folder}/{file.name}", folder=file.folder)

    def aside_path(self) -> object:
        """The folder in which the current change sets files aside."""
        return self.store.locate(self._aside_folder())

    def end_change(self) -> None:
        """Have the next change set its files aside in a folder of its own."""
        self._aside = None

    def _has_twin(self, file: File) -> bool:
        """Whether another sound file holds all that this one does."""
        omits = self.policy.layout.best_omits
        return any(
            other is not file and other.step == file.step and other.is_sound
            for other in self.catalog.files.values()
            if file.role == "best" or other.role != "best" or not omits
        )

    def _is_needed(self, step: int, catalog: Catalog) -> bool:
        return (
            step in catalog.winners([*self.policy.tracks, *catalog.followed]).values()
            or catalog.is_protected(step)
            or (step in catalog.primary_files() and self.awaits_a_score(step, catalog))
            or (self.cautious and step in catalog.primary_files())
            or is_wanted(self.policy.plugins, step, catalog.history)
        )

    def _aside_folder(self) -> str:
        if self._aside is None:
            self._aside = f"{SET_ASIDE}/{time.strftime('%Y%m%d_%H%M%S')}_{uuid.uuid4().hex[:6]}"
        return self._aside
