"""The seam for trainers whose files differ from the payload by more than names."""

from __future__ import annotations

from typing import Any, Protocol


class Translator(Protocol):
    """Edits a file's entries in place, just outside the layout's renaming.

    It is for adapters. Plugins never see its work, which is what keeps them portable.
    """

    def outgoing(self, entries: dict[str, Any]) -> None:
        """Change what is about to be written. Called on every rank."""

    def incoming(self, entries: dict[str, Any]) -> None:
        """Undo that for a file that is about to be resumed, whoever wrote it."""
