"""The one writer of a run directory: commit a file, then name, notify and prune, in that order."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

from ckptreg._errors import (
    ConfigError,
    DirectoryBusyError,
    NotFoundError,
    StorageError,
    listing,
    warn,
)
from ckptreg._policy.history import Checkpoint, History
from ckptreg._policy.layout import Layout
from ckptreg._policy.registry import Plugins
from ckptreg._policy.retention import Verdict
from ckptreg._run import names, pruning
from ckptreg._run.catalog import INDEX, Catalog
from ckptreg._run.draft import Draft, Position, draft_save
from ckptreg._run.files import Files
from ckptreg._run.scan import Scan, described, home_of
from ckptreg._storage.store import TEMPORARY, Store


class Directory:
    """A run directory under a policy. It is a reader, and takes no lock, until its first change."""

    def __init__(
        self,
        store: Store,
        plugins: Plugins,
        layout: Layout,
        *,
        adopt: bool = False,
        take_over: Callable[[], None] | None = None,
    ) -> None:
        self.store, self.layout, self.plugins = store, layout, plugins
        self.files = Files(store, layout, plugins, adopt)
        self.tracks = self.files.tracks
        self.position = Position()
        self._take_over = take_over or self.release
        self._claimed = False
        self._writing = False  # Whether memory knows all that has been done to the directory.
        self._listed: set[str] = set()  # The names in the index as it is stored.
        self.scan = self.refresh()

    @property
    def catalog(self) -> Catalog:
        return self.files.catalog

    @property
    def history(self) -> History:
        return self.files.history

    def refresh(self) -> Scan:
        """Look at the directory again."""
        damaged = [file for file in self.catalog.files.values() if file.damage]
        before = None
        while True:
            known = self.catalog if self._writing else None
            self.scan = Scan(self.store, self.layout, self.tracks, known)
            # What took a missed file's place must be found, unless no writer is the cause.
            seen = (self.scan.missed, self.scan.catalog.serial)
            if not self.scan.missed or seen == before:
                break
            before = seen
        if not self._writing:
            self._listed = set(self.scan.listed)
        catalog = self.scan.catalog
        # A scan reads no tensors, so it would forget the damage that a load has found in them.
        for file in damaged:
            if (now := catalog.files.get(file.name)) and now.fingerprint == file.fingerprint:
                catalog.files[file.name] = file
        self._apply_position(catalog)
        return self.scan

    def release(self) -> None:
        self._claimed = self._writing = False
        self.store.release()

    def resumed_at(
        self, step: int | None, *, inherited: dict[str, float] | None, pin: bool
    ) -> None:
        """The next save follows this step. ``inherited`` are its best scores, if from elsewhere."""
        self.position = Position(step, pins=self.position.pins, elsewhere=inherited is not None)
        if step is not None:
            self.position.pins |= {step} - self.catalog.pins if pin else set()
            self.position.inherited = {step: inherited} if inherited else {}
            self._apply_position(self.catalog)

    def _apply_position(self, catalog: Catalog) -> None:
        catalog.pins |= self.position.pins
        catalog.inherited.update(self.position.inherited)
        self.files.use(catalog)

    def draft(self, step: int, metrics: Mapping[str, float], *, only_if_best: bool) -> Draft:
        """Work out a save, once the directory is claimed."""
        draft = draft_save(
            self.catalog,
            self.position,
            step,
            metrics,
            only_if_best=only_if_best,
            layout=self.layout,
            tracks=self.tracks,
            history_of=self.files.history_of,
        )
        draft.header.home = home_of(self.store)
        return draft

    def marked(self, draft: Draft, reason: str) -> Draft:
        """The same save as a marked one, which may have another name. Nothing is written."""
        return replace(draft, header=replace(draft.header, mark=reason))

    def note(self, draft: Draft) -> None:
        """Keep the scores of a step that turned out not to need a file."""
        step, catalog = draft.header.step, draft.catalog
        # Only a new file may push old ones aside, or take the scores of one from an earlier run.
        if catalog.abandoned or (self.position.step != step and self.history.at(step)):
            self.position.scores[step] = draft.header.metrics
            self.position.step = draft.header.follows
            return
        with self._changing():
            self.files.use(replace(catalog, files=self.catalog.files))
            self.position.step = step

    def commit(self, draft: Draft, write: Callable[[str], None], *, folder: bool) -> Checkpoint:
        """Have ``write`` put the file under a name, and do all that follows from it."""
        name, step = draft.file.name, draft.header.step
        self.store.claim(self._take_over)
        with self._changing():
            self.files.prepare_for(draft, folder=folder)
            self._announce(name)
            self.position.attempt = draft.file
            write(name)
            self.files.use(draft.catalog)
            self.files.add(replace(draft.file, folder=folder))
            self._arrive(step)
            self._settle()
            checkpoint = self._notify(step)
            pruning.prune(self.files)
        return checkpoint

    def record(self, step: int, metrics: Mapping[str, float]) -> None:
        """Add late scores to a checkpoint, and do all that follows from them."""
        self.claim()
        self._require(step)
        before = self.files.winners()
        with self._changing():
            self.files.score(step, metrics)
            self._write_index()  # Before any file is replaced or deleted on the strength of it.
            self._settle()
            if any(
                now == step != was for now, was in zip(self.files.winners(), before, strict=True)
            ):
                self._notify(step)
            pruning.prune(self.files)

    def pin(self, step: int, *, pinned: bool) -> None:
        self.claim()
        if pinned or step not in self.catalog.pins:
            self._require(step)
        with self._changing():
            self.position.pins.discard(step)
            self.catalog.pins = self.catalog.pins | {step} if pinned else self.catalog.pins - {step}

    def adopt(self, steps: set[int]) -> None:
        self.claim()
        with self._changing():
            for name, file in self.catalog.files.items():
                if file.step in steps and file.role == "numbered":
                    self.catalog.files[name] = replace(file, run=self.catalog.run)

    def verdicts(self) -> list[Verdict]:
        return pruning.judge(self.files)

    def prune(self) -> None:
        """Apply the policy now, with no save."""
        self.claim()
        with self._changing():
            pruning.verify_newest(self.files)
            pruning.prune(self.files)

    def tidy(self) -> None:
        """Finish what a dead writer left undone, and store a new pin, unless a writer is at work.

        Only under the policy that the index records: a reader with another must change no name.
        """
        ours = any(file.run == self.catalog.run for file in self.catalog.files.values())
        same = not self.scan.indexed or self.catalog.policy.get("names") == self._policy()["names"]
        sound = not any(file.damage for file in self.catalog.files.values())
        repair = ours and same and sound and (self._leftovers() or names.are_stale(self.files))
        claimed = self._claimed
        try:
            if (repair or self.position.pins) and self.store.is_free():
                self.claim()
                with self._changing(keep_policy=True):
                    if repair:
                        self._settle()
        except DirectoryBusyError:
            return  # A writer has come since, and it tidies.
        except StorageError as error:  # The state is loaded, and a full disk must not undo that.
            warn(f"The resume stands, but tidying up is left to the next save. {error}")
        finally:
            if self._claimed and not claimed:
                self.release()

    def claim(self) -> None:
        """Become the writer, or check that this still is, and look at the directory."""
        self.store.claim(self._take_over)
        self._claimed, first = True, not self._writing
        self.refresh()
        attempt = self.position.attempt
        if attempt and any(file.id == attempt.id for file in self.catalog.files.values()):
            self._arrive(attempt.step)
        if first:
            for name in self._leftovers():
                self.store.delete(name)
            # Now, since the next index will no longer show that a going back was cut off.
            if self.catalog.abandoned:
                with self._changing(keep_policy=True):
                    self._settle()
        self._writing = True

    def _announce(self, name: str) -> None:
        """The index knows a file by name and size, so it must hear of a new one beforehand."""
        linked = name in self.catalog.links.values()
        if not linked and name not in self._listed:
            return
        index = self._stored_index()
        if linked and not index:
            # With no index, a best link left on the new file would pass for a lost late score.
            self._write_index()
            index = self.catalog
        if index:  # Without one, every file is opened.
            self.store.write(INDEX, [replace(index, replacing=index.replacing | {name}).dump()])

    def _stored_index(self) -> Catalog | None:
        try:
            return Catalog.parse(self.store.read(INDEX), self.store.locate(INDEX))
        except NotFoundError:
            return None

    def _arrive(self, step: int | None) -> None:
        self.position.step, self.position.scores, self.position.attempt = step, {}, None
        self.position.elsewhere = False

    def _leftovers(self) -> list[str]:
        return [
            name for name in self.scan.items if name.startswith(TEMPORARY)
        ] + self.scan.unfinished

    @contextmanager
    def _changing(self, *, keep_policy: bool = False) -> Iterator[None]:
        try:
            yield
            self._write_index(keep_policy=keep_policy)
        except BaseException:
            self._writing = False  # The disk, not memory, now says how far the change got.
            raise

    def _settle(self) -> None:
        if abandoned := list(self.catalog.abandoned):
            folder = self.files.set_aside_abandoned()
            warn(
                f"The run has gone back, so {listing(abandoned)} now "
                f"{'are' if abandoned[1:] else 'is'} in {folder}. Nothing there is deleted, ranked "
                "or resumed. To carry on from the newest checkpoint, resume with no source."
            )
        names.update(self.files)
        self.files.aside = None

    def _notify(self, step: int) -> Checkpoint:
        checkpoint = self.history.at(step)
        assert checkpoint is not None
        self.plugins.notify("after_save", checkpoint=checkpoint, history=self.history)
        return checkpoint

    def _require(self, step: int) -> None:
        if self.history.at(step) is None:
            raise ConfigError(
                f"{self.store.locate()} has no checkpoint of step {step!r}; the newest are "
                f"{listing(c.step for c in reversed(self.history))}. For a step that was not "
                "saved, use save(step, metrics, only_if_best=True)."
            )

    def _policy(self) -> dict[str, object]:
        return {"names": described(self.layout, self.tracks), "plugins": list(self.plugins.by_name)}

    def _write_index(self, *, keep_policy: bool = False) -> None:
        if not (keep_policy and self.catalog.policy):
            self.catalog.policy = self._policy()
        self.store.write(INDEX, [self.catalog.dump()])
        self._listed = set(self.catalog.files)
        self.position.pins, self.position.inherited = set(), {}
