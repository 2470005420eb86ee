"""Files for the command line's tests."""

import struct
from pathlib import Path

from support.runs import TESTS

LEGACY = TESTS / "data" / "legacy"
BEST = {"type": "keep_best", "metric": "accuracy", "mode": "max"}


def damage(path, value):
    """Flip one bit of a weight that was filled with this value."""
    data = bytearray(Path(path).read_bytes())
    data[data.index(struct.pack("<f", value) * 4)] ^= 1
    Path(path).write_bytes(data)
