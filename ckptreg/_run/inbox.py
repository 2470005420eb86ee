"""Scores and pins from other processes, which wait as small files until a writer takes them in.

A sender needs no lock, since each message is a new file with a name of its own. The writer stores
what a message says in the index before it deletes the message, so a kill of either side loses none.
"""

from __future__ import annotations

import json
import time
import uuid
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field

from ckptreg._errors import NotFoundError, later_if_in_use, logger
from ckptreg._run.catalog import Catalog, File
from ckptreg._run.files import Files
from ckptreg._run.header import scores_of
from ckptreg._run.position import Position
from ckptreg._storage.store import Store

INBOX = ".ckptreg.inbox"

Scored = tuple[int, Mapping[str, float]]  # A step, and scores that have come for it.


@dataclass(frozen=True)
class Message:
    """New scores for one save, or a change to its pin.

    Attributes:
        step: The save's step.
        save: The fingerprint of its file, since a rollback can give the step to another save.
        pinned: Whether it is to be pinned, or None to leave that as it is.
    """

    step: int
    save: str | None
    scores: dict[str, float] = field(default_factory=dict)
    pinned: bool | None = None

    def files_in(self, catalog: Catalog) -> list[File]:
        """The undamaged files of its save."""
        files = catalog.files_by_step().get(self.step, [])
        return [file for file in files if file.fingerprint == self.save]

    def is_outdated(self, catalog: Catalog) -> bool:
        """Whether its save has been deleted or replaced, so that it does not count."""
        return bool(self.save) and not self.files_in(catalog)


def send(inbox: Store, message: Message) -> None:
    """Store a message durably. ``inbox`` is a store of the inbox folder itself."""
    # Messages count in the order of their names. A clock that is behind must not change that.
    earlier = [int(name.partition("-")[0]) for name in _names(inbox, "")]
    name = f"{max(time.time_ns(), max(earlier, default=0) + 1):020d}-{uuid.uuid4().hex}.json"
    inbox.write(name, [json.dumps(asdict(message)).encode()])


class Inbox:
    """A run's inbox, as its reader or its writer sees it."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._taken_in: set[str] = set()  # Messages that count already, but could not be deleted.
        # For a step and a fingerprint, the save that took over. Other steps' files may have the
        # same fingerprint, since that of another program's file is only its size.
        self._successors: dict[tuple[int | None, str | None], str | None] = {}

    def read(self) -> dict[str, Message]:
        """The messages that wait, by their names in the run directory, oldest first."""
        store, messages = self._store, {}
        for name in sorted({f"{INBOX}/{name}" for name in _names(store, INBOX)} - self._taken_in):
            try:
                sent = json.loads(store.read(name))
                step = int(sent["step"])
                save = self._successors.get((step, sent["save"]), sent["save"])
                messages[name] = Message(step, save, scores_of(sent["scores"]), sent["pinned"])
            except NotFoundError:
                continue  # The writer has just taken it in.
            except (ValueError, TypeError, LookupError, AttributeError, OverflowError) as error:
                logger.warning("%s is damaged, and is left alone: %r", store.locate(name), error)
        return messages

    def redirect(self, old: Iterable[File], new: File, counted: Mapping[str, Message]) -> None:
        """Have messages for a step's old files count for the file in which it is saved again.

        Those in ``counted`` are in the new file already, and must not undo its own scores.
        """
        self._successors = {(file.step, file.fingerprint): new.id for file in old}
        self._taken_in.update(n for n, m in counted.items() if (m.step, m.save) in self._successors)

    def delete(self, names: Iterable[str]) -> None:
        """Delete messages that have been taken in. One that cannot be deleted fails no save."""
        self._taken_in.update(names)
        # Oldest first, since the next writer would let an older one that is left undo a newer one.
        with later_if_in_use():
            for name in sorted(self._taken_in):
                self._store.delete(name)
                self._taken_in.remove(name)


def apply(messages: Iterable[Message], files: Files, position: Position) -> list[Scored]:
    """Put what messages say in the catalog. Gives the steps that they score, and how."""
    catalog, scored = files.catalog, list[Scored]()
    for message in messages:
        step = message.step
        if message.is_outdated(catalog):
            continue
        if message.pinned:
            catalog.pins.add(step)
        elif message.pinned is False:
            catalog.unpin(step, files.policy.tracks)
            position.release(step)
        elif not any(file.mark for file in message.files_in(catalog)):
            catalog.add_scores(step, message.scores)
            catalog.awaited = catalog.awaited.union(message.scores)
            scored.append((step, message.scores))
    return scored


def _names(store: Store, folder: str) -> list[str]:
    return [n for n in store.list(folder) if n.endswith(".json") and n.split("-")[0].isdecimal()]
