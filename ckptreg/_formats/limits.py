"""How much a file may ask of the reader.

The limits grow with the file, so that a real checkpoint of any size is within them and a small
file can cost only a little time and memory. ``docs/promises.md`` states them.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection

MAX_DEPTH = 200
MAX_ENTRIES = 1_000_000
MAX_COLLISIONS = 256
MAX_HEADER_BYTES = 100_000_000  # A zip's directory, or a safetensors header.


def max_inflated(file_size: int) -> int:
    """The most bytes that compression, or views that repeat elements, may turn a file into."""
    return 100 * file_size + 128 * 2**20


class MalformedError(Exception):
    """The bytes are not what their format says. The message is a clause that says how."""


class CutShortError(MalformedError):
    def __init__(self) -> None:
        super().__init__("it ends too soon, so it was probably cut short")


class LimitError(MalformedError):
    """The file asks for more than a limit allows."""


def check_collisions(keys: Collection[object]) -> None:
    """Refuse keys of one dict or set that share a hash, since storing them takes quadratic time."""
    if len(keys) > MAX_COLLISIONS and max(Counter(map(hash, keys)).values()) > MAX_COLLISIONS:
        raise LimitError(f"more than {MAX_COLLISIONS} keys of one dict or set have the same hash")


class Budget:
    """What is left for one file. All its pickles, those inside others too, draw on the same one."""

    __slots__ = ("bytes", "instructions", "metadata", "objects", "values")

    def __init__(self, file_size: int) -> None:
        self.metadata = 16 * 2**20 + 10 * file_size  # Bytes of a zip's pickles and code, unpacked.
        self.instructions = min(2_000_000 + 2 * file_size, 200_000_000)
        self.objects = min(400_000 + file_size // 4, 40_000_000)
        # Of the result, in which whatever is shared counts each time that it appears.
        self.values = min(2_000_000 + file_size, 200_000_000)
        self.bytes = max_inflated(file_size)

    def grow(self, size: int) -> None:
        """Allow for one more part of the same checkpoint."""
        more, base = Budget(size), Budget(0)
        for name in self.__slots__:
            setattr(self, name, getattr(self, name) + getattr(more, name) - getattr(base, name))

    def spend(self, values: int = 0, size: int = 0) -> None:
        self.values -= values
        self.bytes -= size
        if self.values < 0 or self.bytes < 0:
            raise LimitError("its shared values would unfold into far more than the file holds")
