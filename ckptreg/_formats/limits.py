"""How much a file may ask of the reader. Each limit is far above any real checkpoint."""

from __future__ import annotations

MAX_OPCODES = 16_000_000  # About 500,000 tensors.
MAX_OBJECTS = 4_000_000  # Containers built, and values once shared ones are counted each time.
MAX_DEPTH = 200
MAX_ENTRIES = 1_000_000
MAX_HEADER_BYTES = 100_000_000  # A zip's directory, or a safetensors header.


def max_inflated(file_size: int) -> int:
    """The most bytes that compression, or views that repeat elements, may turn a file into."""
    return 100 * file_size + 128 * 2**20


class MalformedError(Exception):
    """The bytes are not what their format says. The message is a clause that says how."""


class LimitError(MalformedError):
    """The file asks for more than a limit allows."""
