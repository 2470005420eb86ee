"""Scores and pins from other processes, which wait as small files until a writer takes them in.

A sender needs no lock, since each message is a new file with a name of its own. The writer stores
what a message says in the index before it deletes the message, so a kill of either side loses none.
"""

from __future__ import annotations

import json
import time
import uuid
from dataclasses import asdict, dataclass, field

from ckptreg._errors import NotFoundError, logger
from ckptreg._run.catalog import Catalog, File
from ckptreg._run.header import scores_of
from ckptreg._storage.store import Store

INBOX = ".ckptreg.inbox"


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


def send(inbox: Store, message: Message) -> None:
    """Store a message durably. ``inbox`` is a store of the inbox folder itself."""
    # Messages count in the order of their names. A clock that is behind must not change that.
    earlier = [int(name.partition("-")[0]) for name in _names(inbox, "")]
    name = f"{max(time.time_ns(), max(earlier, default=0) + 1):020d}-{uuid.uuid4().hex}.json"
    inbox.write(name, [json.dumps(asdict(message)).encode()])


def read(store: Store) -> dict[str, Message]:
    """The messages that wait in a run directory, by their names there, oldest first."""
    messages = {}
    for name in (f"{INBOX}/{name}" for name in _names(store, INBOX)):
        try:
            sent = json.loads(store.read(name))
            messages[name] = Message(
                int(sent["step"]), sent["save"], scores_of(sent["scores"]), sent["pinned"]
            )
        except NotFoundError:
            continue  # The writer has just taken it in.
        except (ValueError, TypeError, LookupError, AttributeError, OverflowError) as error:
            logger.warning("%s is damaged, and is left alone: %r", store.locate(name), error)
    return messages


def _names(store: Store, folder: str) -> list[str]:
    names = store.list(folder)
    return sorted(n for n in names if n.endswith(".json") and n.partition("-")[0].isdecimal())
