"""A run directory's one writer, and the order in which it changes the directory."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from ckptreg._errors import (
    ConfigError,
    DirectoryBusyError,
    StorageError,
    listing,
    logger,
    warn,
)
from ckptreg._formats.contents import Contents
from ckptreg._policy.history import Checkpoint, History
from ckptreg._policy.policy import Policy
from ckptreg._policy.retention import Verdict
from ckptreg._policy.scores import warn_if_score_stopped
from ckptreg._run import aliases, inbox, pruning, temporary
from ckptreg._run.catalog import Catalog, File
from ckptreg._run.draft import Draft
from ckptreg._run.files import Files
from ckptreg._run.inbox import Inbox, Message, Scored
from ckptreg._run.index import INDEX, read_index, write_index
from ckptreg._run.position import Lineage, Position
from ckptreg._run.scan import KeptOpen, Scan
from ckptreg._run.sharing import SharedFolder
from ckptreg._storage.sources import open_in
from ckptreg._storage.store import Ready, Store

# Seconds after a claim in which a commit does not repeat it, since that takes requests in a store.
_CLAIM_IS_FRESH = 1.0


class Directory:
    """A run directory under a policy. It takes no lock until its first change.

    ``take_over`` is called if another writer in this process takes the directory. Without one,
    this is a visitor, such as a command: it never displaces a live writer, and it leaves the run's
    recorded policy as it is.
    """

    def __init__(
        self,
        store: Store,
        policy: Policy,
        *,
        take_over: Callable[[], None] | None = None,
    ) -> None:
        self.store, self.policy, self._take_over = store, policy, take_over
        self.files = Files(store, policy, Catalog(store.locate()))
        self.position = Position(Lineage())
        self.shared, self._inbox = SharedFolder(store), Inbox(store)
        self._scan: Scan | None = None
        self._claimed = self._has_saved = self._has_catalog = False
        self._claimed_at = 0.0
        self._kept_open: KeptOpen | None = None
        self._catalog_is_current = False  # False until the first claim, and after a failed change.
        self._indexed_names: set[str] = set()
        self._reported_gone: set[str] = set()

    @property
    def scan(self) -> Scan:
        """The last scan of the directory. The first is made when it is needed."""
        return self._scan or self.refresh()

    @property
    def catalog(self) -> Catalog:
        if not self._has_catalog:
            self.refresh()
        return self.files.catalog

    @property
    def history(self) -> History:
        return self.catalog.history

    def refresh(self) -> Scan:
        """Scan the directory again."""
        known = self.files.catalog if self._catalog_is_current else None
        look = partial(Scan, self.store, self.policy, self._inbox, known, self._kept_open)
        scan = look()
        # If a live writer has removed a file, whatever took its place has to be found too. If two
        # scans in a row miss the same files, no writer is the cause.
        while scan.missed:
            previous, scan = scan, look()
            if (scan.missed, scan.catalog.serial) == (previous.missed, previous.catalog.serial):
                break
        if not known:
            self._indexed_names = set(scan.index.files)
        # A scan reads no tensors, so it would forget the damage that a load has found in them.
        for file in (file for file in self.files.catalog.files.values() if file.damage):
            if (now := scan.catalog.files.get(file.name)) and now.fingerprint == file.fingerprint:
                scan.catalog.add(file)
        self.position.apply_to(scan.catalog)
        self._scan = scan
        self.use(scan.catalog)
        inbox.apply(scan.messages.values(), self.files, self.position)
        return scan

    @contextmanager
    def keeping_newest_open(self) -> Iterator[None]:
        """Have a scan leave the newest file open, so that ``open`` need not parse it again."""
        self._kept_open = kept = KeptOpen()
        try:
            yield
        finally:
            self._kept_open = None
            for contents in kept.values():
                contents.close()

    def open(self, file: File) -> Contents:
        kept = (self._kept_open or {}).pop((file.name, file.id), None)
        return kept or open_in(self.store, file.name, folder=file.folder)

    def use(self, catalog: Catalog) -> None:
        """Replace the catalog. Ranks other than 0 get rank 0's this way, and never scan."""
        self.files.catalog, self._has_catalog = catalog, True

    def forget_damage(self) -> None:
        """Forget all earlier scans, so that the next one opens the damaged files again."""
        self._scan, self._has_catalog, self._catalog_is_current = None, False, False
        self.files.catalog = Catalog(self.store.locate())

    def resumed_at(
        self, step: int | None, *, inherited: dict[str, float] | None = None, pin: bool = False
    ) -> None:
        """Have the next save follow a step. One from elsewhere brings ``inherited`` bests."""
        position = Position(self.position.lineage, step, inherited is not None)
        position.named = step if pin else None
        if step is not None and inherited:
            position.inherited = {step: inherited}
        position.apply_to(self.catalog)
        self.position = position

    def claim(self, *, as_visitor: bool = False) -> None:
        """Become the writer, or check that this still is, and scan the directory."""
        self.store.claim(None if as_visitor else self._take_over)
        self._claimed, self._claimed_at = True, time.monotonic()
        scan, attempt = self.refresh(), self.position.attempt
        if attempt and any(file.id == attempt.id for file in self.catalog.files.values()):
            self.position.advance_to(attempt)
        if not self._catalog_is_current:
            for name in scan.leftovers:
                self.store.delete(name)
            # Finish an interrupted rollback first, because the next index write erases its traces.
            if self.catalog.abandoned:
                with self._changing():
                    self._update_names()
        self._catalog_is_current = True
        self.warn_of_gone(
            scan.gone,
            "The latest and best names now go by the files that are left. If the directory was "
            "moved, the run goes on in a new one of the old name.",
        )

    def finish(self) -> None:
        """As the run's writer, release the directory, and leave no message waiting."""
        if self._claimed:
            self.release()
            self.empty_inbox()

    def empty_inbox(self) -> None:
        """Take in the waiting messages, unless the directory has another writer, which will.

        The inbox is read again after each release, since a message's sender may have found the
        directory busy, and left it to this writer.
        """
        while self._inbox.read():
            try:
                self._claim_and_take_in()
            except DirectoryBusyError:
                return
            finally:
                self.release()

    def release(self) -> None:
        self._claimed = self._catalog_is_current = False
        self.store.release()

    def commit(self, draft: Draft, ready: Ready) -> Checkpoint:
        """Write a drafted checkpoint, and then name it, tell the plugins and prune."""
        file, position = replace(draft.file, folder=ready.is_folder), self.position
        if not self._claimed or time.monotonic() - self._claimed_at > _CLAIM_IS_FRESH:
            self.store.claim(self._take_over)
        item = None if file.mark else self.scan.items.get(temporary.NAME)
        has_temporary = temporary.make_way(self.files, item, position.lineage, file)
        if draft.header.temporary:
            self._prepare_index_for(file.name)
            position.lineage.saves.add((draft.header.finished, file.id))
            temporary.replace_with(self.files, item, ready)
            self.collect_shared()
            self._take_in()
            return draft.checkpoint
        self._has_saved = True
        was_diverged = any(old in position.lineage for old in self.catalog.marked_since_newest())
        with self._changing():
            with self.files.making_way_for(file, draft.catalog):
                self._prepare_index_for(file.name)
                position.begin_writing(file)
                self.store.publish(file.name, ready)
            if position.is_at(file.step) and not file.mark:  # The step keeps its scores and pin.
                old = self.catalog.files_by_step().get(draft.header.step, ())
                self._inbox.redirect(old, file, self.scan.messages)
            self.use(draft.catalog)
            if self.policy.layout.match(file.name):  # A marked file may be in a subfolder.
                self.files.add(file)
            position.advance_to(file)
            if file.mark:
                pruning.prune_marked(self.files, file.name)
                self.collect_shared()
            else:
                if has_temporary:
                    temporary.delete(self.files)
                self._follow_up(saved=draft.header.step)
        if not file.mark:
            warn_if_score_stopped(self.policy.tracks, self.catalog.scores, self.history)
            return self.history.at(draft.header.step) or draft.checkpoint
        (logger.warning if was_diverged else warn)(
            f"{draft.checkpoint.path} is marked: {file.mark}. It replaces no sound checkpoint, and "
            "a resume passes over it."
        )
        return draft.checkpoint

    def record_unsaved_metrics(self, draft: Draft) -> None:
        """Keep the scores of a step that turned out not to need a file."""
        step, position = draft.header.step, self.position
        if step in position.marked:
            return
        # A save with no file must not start a rollback, nor give its scores to an earlier run's
        # file of this step. Its scores then wait for the next file.
        if draft.catalog.abandoned or (position.step != step and self.history.at(step)):
            position.scores[step], position.step = draft.header.metrics, draft.header.follows
            return
        with self._changing():
            self.use(draft.catalog.copy(files=self.catalog.files))
            position.step, position.named = step, None
        self._take_in()

    def record_metrics(self, step: int, scores: Mapping[str, float]) -> None:
        """Add late scores to a checkpoint, and then name, notify and prune as after a save."""
        self._claim_and_take_in()
        if step in self.position.marked or any(f.step == step for f in self.catalog.marked()):
            logger.info("Step %d is marked, so its scores do not count", step)
            return
        self._require(step)
        with self._changing():
            self.catalog.add_scores(step, scores)
            self._follow_up(scored=[(step, scores)])

    def set_pin(self, step: int, pinned: bool) -> None:
        self._claim_and_take_in()
        if pinned or not self.catalog.is_protected(step):  # A pin can outlive its file.
            self._require(step)
        with self._changing():
            inbox.apply([Message(step, None, pinned=pinned)], self.files, self.position)

    def adopt(self, steps: set[int]) -> None:
        self.claim()
        with self._changing():
            self.catalog.adopt(steps)

    def verdicts(self) -> list[Verdict]:
        if not self._has_catalog:
            self.refresh()
        return pruning.judge(self.files)

    def prune(self) -> None:
        """Apply the policy now, with no save."""
        self._claim_and_take_in()
        with self._changing():
            self._prune()

    def collect_shared(self) -> None:
        """Delete the shared tensors that the last deletions have left without a checkpoint."""
        self.shared.collect(self.policy.layout, self.scan.items)

    def repair(self) -> None:
        """Finish what a dead writer left undone, unless a writer is at work.

        A reader with another policy than the run's must change no name, so it does nothing.
        """
        scan, catalog, was_claimed = self.scan, self.catalog, self._claimed
        ours = any(file.run == catalog.run for file in catalog.files.values())
        same = not scan.indexed or catalog.policy.get("names") == self.policy.describe()["names"]
        whole = not (scan.newest_gone or any(file.damage for file in catalog.files.values()))
        if not (ours and same and whole and (scan.leftovers or aliases.are_stale(self.files))):
            return
        try:
            if self.store.is_writable():
                self.claim(as_visitor=not was_claimed)
                with self._changing():
                    self._update_names()
        except DirectoryBusyError:
            logger.debug("A writer has come to %s, and will repair it", catalog.location)
        except StorageError as error:  # The state is loaded, and a full disk must not undo that.
            warn(f"The resume stands, but tidying up is left to the next save. {error}")
        finally:
            if self._claimed and not was_claimed:
                self.release()

    def warn_of_gone(self, gone: Iterable[str], consequence: str) -> None:
        """Say, once, that files which the last scan expected are not there."""
        if names := [name for name in gone if name not in self._reported_gone]:
            self._reported_gone.update(names)
            where = self.store.locate()
            warn(f"Checkpoints that {where} had are gone: {listing(names)}. {consequence}")

    def _claim_and_take_in(self) -> None:
        """Claim the directory for a change that must come after the messages that are waiting."""
        self.claim()
        self._take_in()

    def _take_in(self) -> None:
        if self.scan.messages:
            with self._changing():
                self._follow_up()

    def _follow_up(self, saved: int | None = None, scored: Iterable[Scored] = ()) -> None:
        """Do all that follows from a new file, from late scores, and from waiting messages."""
        messages, hook = self._inbox.read(), self.policy.plugins.hook
        scored = [*scored, *inbox.apply(messages.values(), self.files, self.position)]
        for step in {m.step for m in messages.values() if m.is_outdated(self.catalog)}:
            logger.warning("A score or pin for step %d is dropped, since its save has gone.", step)
        if scored or messages or self.scan.messages:
            self._write_index()  # First, so that a kill cannot lose what a deleted message said.
        self._inbox.delete(messages)
        # A visitor changes names only for a score, and only under a policy that it has not guessed.
        is_guessed = not (self.catalog.policy or self.policy.plugins.by_name)
        if self._take_over is None and (is_guessed or not scored):
            return
        self._update_names()
        history, winners = self.history, self.catalog.winners(self.policy.tracks).items()
        new_bests = {
            step
            for step, scores in scored
            for t, best in winners
            if t.metric in scores and best == step
        }
        for step, scores in scored:
            if checkpoint := history.at(step):
                hook.after_score(checkpoint=checkpoint, metrics=dict(scores), history=history)
        for step in sorted(new_bests if saved is None else {*new_bests, saved}):
            hook.after_save(checkpoint=history.at(step), history=history)
        self._prune()

    @contextmanager
    def _changing(self) -> Iterator[None]:
        """Store the index once the change is done, and tell the plugins what it has deleted."""
        before = self.history if self.policy.plugins.implements("after_delete") else History()
        try:
            yield
            self._write_index()
        except BaseException:
            self._catalog_is_current = False  # Only the disk can now say how far the change got.
            raise
        for checkpoint in before:
            if self.history.at(checkpoint.step) is None:
                self.policy.plugins.hook.after_delete(checkpoint=checkpoint, history=self.history)

    def _prepare_index_for(self, name: str) -> None:
        """Make the stored index safe against a kill between a new file and its next update."""
        if INDEX not in self.scan.items:  # Or a kill would make the index look as if it was lost.
            self._write_index()
        if name in self._indexed_names or name in self.catalog.links.values():
            # The index knows a file only by name and size, so it would take the new for the old.
            if (index := read_index(self.store)) is None:  # It is damaged.
                self._write_index()
                index = self.catalog
            write_index(self.store, index.copy(replacing=index.replacing | {name}))

    def _update_names(self) -> None:
        self.files.set_aside_abandoned()
        aliases.update(self.files)
        self.files.end_change()

    def _prune(self) -> None:
        judged = pruning.prune(self.files, self._take_late_pins, now=self._take_over is None)
        self.collect_shared()
        if self._take_over and (self._has_saved or self.catalog.policy == self.policy.describe()):
            self.catalog.reasons = {v.checkpoint.step: v.reasons for v in judged if v.keep}

    def _take_late_pins(self) -> bool:
        """Count the pins that came during this change. Their messages wait for the next one."""
        pins = [message for message in self._inbox.read().values() if message.pinned]
        inbox.apply(pins, self.files, self.position)
        return bool(pins)

    def _require(self, step: int) -> None:
        if step not in self.catalog.files_by_step():
            raise ConfigError(
                f"{self.store.locate()} has no checkpoint of step {step!r}; the newest are "
                f"{listing(c.step for c in reversed(self.history))}. For a step that was not "
                "saved, use save(step, metrics, only_if_best=True)."
            )

    def _write_index(self) -> None:
        catalog = self.catalog
        if self._take_over:
            catalog.follow(self.policy.tracks)
            # A process that only scores or pins may have other plugins than the run, or none.
            if self._has_saved or not catalog.policy:
                catalog.policy = self.policy.describe()
        elif not catalog.policy:
            # A visitor has only guessed the layout, so the run's first writer has to read other
            # programs' files for itself.
            ours = {name: file for name, file in catalog.files.items() if file.id}
            if not (ours or catalog.pins or catalog.awaited or INDEX in self.scan.items):
                return
            catalog = catalog.copy(files=ours, inherited={})
        write_index(self.store, catalog)
        self._indexed_names, self.position.inherited = set(catalog.files), {}
