"""The one writer of a run directory: commit a file, then name, notify and prune, in that order."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

from ckptreg._errors import (
    ConfigError,
    DirectoryBusyError,
    NotFoundError,
    StorageError,
    listing,
    logger,
    warn,
)
from ckptreg._policy.history import Checkpoint, History
from ckptreg._policy.layout import Layout
from ckptreg._policy.registry import Plugins
from ckptreg._policy.retention import Verdict
from ckptreg._policy.scores import warn_if_score_stopped
from ckptreg._run import names, pruning
from ckptreg._run.catalog import INDEX, Catalog
from ckptreg._run.draft import Draft, draft_marked, draft_save
from ckptreg._run.files import Files
from ckptreg._run.position import Lineage, Position
from ckptreg._run.scan import Scan, described, home_of
from ckptreg._storage.store import TEMPORARY, Store


class Directory:
    """A run directory under a policy. It is a reader, and takes no lock, until its first change.

    ``take_over`` is called if another writer in this process takes the directory. Without one,
    this is a visitor, which never displaces a live writer.
    """

    def __init__(
        self,
        store: Store,
        plugins: Plugins,
        layout: Layout,
        *,
        adopt: bool = False,
        take_over: Callable[[], None] | None = None,
        lineage: Lineage | None = None,
    ) -> None:
        self.store, self.layout, self.plugins = store, layout, plugins
        self.files = Files(store, layout, plugins, adopt)
        self.tracks = self.files.tracks
        self.position = Position()
        self.lineage = lineage or Lineage()
        self._take_over = take_over
        self._has_saved = False
        self._told_gone: set[str] = set()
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
        self, step: int | None, *, inherited: dict[str, float] | None = None, pin: bool = False
    ) -> None:
        """The next save follows this step. ``inherited`` are its best scores, if from elsewhere."""
        self.position = Position(step, elsewhere=inherited is not None, named=step if pin else None)
        if step is not None and inherited:
            self.position.inherited = {step: inherited}
        self._apply_position(self.catalog)

    def warn_of_gone(self, gone: Iterable[str], consequence: str) -> None:
        """Say, once, that files which the last look expected are not there."""
        if untold := [name for name in gone if name not in self._told_gone]:
            self._told_gone.update(untold)
            where = self.store.locate()
            warn(f"Checkpoints that {where} had are gone: {listing(untold)}. {consequence}")

    def _apply_position(self, catalog: Catalog) -> None:
        catalog.named = self.position.named
        catalog.inherited.update(self.position.inherited)
        self.files.use(catalog)

    def draft(self, step: int, metrics: Mapping[str, float], *, only_if_best: bool) -> Draft:
        """Work out a save, once the directory is claimed."""
        draft = draft_save(
            self.files, self.position, self.lineage, step, metrics, only_if_best=only_if_best
        )
        draft.header.home = home_of(self.store)
        return draft

    def marked(self, draft: Draft, reason: str) -> Draft:
        """The same save as a marked one, which may have another name. Nothing is written."""
        return draft_marked(self.files, self.lineage, draft, reason)

    def note(self, draft: Draft) -> None:
        """Keep the scores of a step that turned out not to need a file."""
        step, catalog = draft.header.step, draft.catalog
        if step in self.position.marked:
            return
        # Only a new file may push old ones aside, or take the scores of one from an earlier run.
        if catalog.abandoned or (self.position.step != step and self.history.at(step)):
            self.position.scores[step] = draft.header.metrics
            self.position.step = draft.header.follows
            return
        with self._changing():
            self._take_on(replace(catalog, files=self.catalog.files))
            self.position.step = step

    def commit(self, draft: Draft, write: Callable[[str], None], *, folder: bool) -> Checkpoint:
        """Have ``write`` put the file under a name, and do all that follows from it."""
        file, step = replace(draft.file, folder=folder), draft.header.step
        self.store.claim(self._take_over)
        self._has_saved = True
        was_diverged = any(marked in self.lineage for marked in self.catalog.marked_since_newest())
        with self._changing():
            self.files.prepare_for(draft, folder=folder)
            self._announce(file.name)
            self.position.attempt = file
            self.lineage.saves.add((step, file.id))
            write(file.name)
            self._take_on(draft.catalog)
            if self.layout.match(file.name):  # A marked file may have gone into a subfolder.
                self.files.add(file)
            self.position.advance_to(file)
            if file.mark:
                pruning.prune_marked(self.files, file.name)
            else:
                self.lineage.left_out = {}
                self._settle()
                checkpoint = self._notify(step)
                pruning.prune(self.files)
        if not file.mark:
            warn_if_score_stopped(self.tracks, self.catalog.scores, self.history)
            return checkpoint
        (logger.warning if was_diverged else warn)(
            f"{draft.checkpoint.path} is marked: {file.mark}. It replaces no sound checkpoint, and "
            "a resume passes over it."
        )
        return draft.checkpoint

    def _take_on(self, catalog: Catalog) -> None:
        """Go on with a draft's catalog, which has the pin that a resume by name called for."""
        self.files.use(catalog)
        self.position.named = None

    def record(self, step: int, metrics: Mapping[str, float]) -> None:
        """Add late scores to a checkpoint, and do all that follows from them."""
        self.claim()
        if step in self.position.marked or self._is_marked(step):
            logger.info("Step %d is marked, so its scores do not count", step)
            return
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
        """Pin a step, or release it from its pin and from all that the core holds it for."""
        self.claim()
        catalog = self.catalog
        if pinned or not catalog.is_protected(step):
            self._require(step)
        with self._changing():
            if pinned:
                catalog.pins = catalog.pins | {step}
                return
            catalog.pins = catalog.pins - {step}
            catalog.held = {held: why for held, why in catalog.held.items() if held != step}
            ended = {track for track, best in self.files.former_winners().items() if best == step}
            catalog.followed = tuple(track for track in catalog.followed if track not in ended)
            self.lineage.left_out = {k: v for k, v in self.lineage.left_out.items() if k[0] != step}
            if step == self.position.named:
                self.position.named = catalog.named = None

    def adopt(self, steps: set[int]) -> None:
        self.claim()
        with self._changing():
            for name, file in self.catalog.files.items():
                if file.step in steps and file.role == "numbered":
                    self.catalog.files[name] = replace(file, run=self.catalog.run)

    def verdicts(self) -> list[Verdict]:
        judged = pruning.judge(self.files) + pruning.judge_marked(self.files)
        return sorted(judged, key=lambda verdict: verdict.checkpoint.step)

    def prune(self) -> None:
        """Apply the policy now, with no save."""
        self.claim()
        with self._changing():
            pruning.verify_newest(self.files)
            pruning.prune(self.files, now=True)

    def tidy(self) -> None:
        """Finish what a dead writer left undone, unless a writer is at work.

        Only under the policy that the index records: a reader with another must change no name.
        """
        ours = any(file.run == self.catalog.run for file in self.catalog.files.values())
        same = not self.scan.indexed or self.catalog.policy.get("names") == self._policy()["names"]
        whole = not (
            self.scan.newest_gone or any(file.damage for file in self.catalog.files.values())
        )
        repair = ours and same and whole and (self._leftovers() or names.are_stale(self.files))
        claimed = self._claimed
        try:
            if repair and self.store.is_free():
                self.claim()
                with self._changing():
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
            self.position.advance_to(attempt)
        if first:
            for name in self._leftovers():
                self.store.delete(name)
            # Now, since the next index will no longer show that a going back was cut off.
            if self.catalog.abandoned:
                with self._changing():
                    self._settle()
        self._writing = True
        self.warn_of_gone(
            self.scan.gone,
            "The latest and best names now go by the files that are left. If the directory was "
            "moved, the run goes on in a new one of the old name.",
        )

    def _announce(self, name: str) -> None:
        """Prepare the stored index for a kill between a new file and the index's next update."""
        if INDEX not in self.scan.items:  # A file with no index would pass for a sign of its loss.
            self._write_index()
        if name not in self._listed and name not in self.catalog.links.values():
            return
        # The index knows a file by name and size, so it must hear that the name gets a new one.
        if (index := self._stored_index()) is None:
            self._write_index()
            index = self.catalog
        self.store.write(INDEX, [replace(index, replacing=index.replacing | {name}).dump()])

    def _stored_index(self) -> Catalog | None:
        try:
            return Catalog.parse(self.store.read(INDEX), self.store.locate(INDEX))
        except NotFoundError:
            return None

    def _leftovers(self) -> list[str]:
        return [
            name for name in self.scan.items if name.startswith(TEMPORARY)
        ] + self.scan.unfinished

    @contextmanager
    def _changing(self) -> Iterator[None]:
        try:
            yield
            self._write_index()
        except BaseException:
            self._writing = False  # The disk, not memory, now says how far the change got.
            raise

    def _settle(self) -> None:
        abandoned = [name for name, file in self.catalog.abandoned.items() if not file.mark]
        folder = self.files.set_aside_abandoned()
        if abandoned:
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
        if self.history.at(step) is None and not self._is_marked(step):
            raise ConfigError(
                f"{self.store.locate()} has no checkpoint of step {step!r}; the newest are "
                f"{listing(c.step for c in reversed(self.history))}. For a step that was not "
                "saved, use save(step, metrics, only_if_best=True)."
            )

    def _is_marked(self, step: int) -> bool:
        return any(file.step == step for file in self.catalog.marked())

    def _policy(self) -> dict[str, object]:
        return {"names": described(self.layout, self.tracks), "plugins": list(self.plugins.by_name)}

    def _write_index(self) -> None:
        # A process that only scores or pins may have other plugins than the run, or none.
        if self._has_saved or not self.catalog.policy:
            self.catalog.policy = self._policy()
        self.catalog.follow(self.tracks)
        self.store.write(INDEX, [self.catalog.dump()])
        self._listed = set(self.catalog.files)
        self.position.inherited = {}
