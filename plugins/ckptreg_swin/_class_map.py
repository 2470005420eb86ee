"""Which of the source's classes each of the model's is."""

from __future__ import annotations

import operator
import os
from collections.abc import Sequence
from pathlib import Path


def read_class_map(source: Sequence[int] | str | os.PathLike[str]) -> list[int]:
    if isinstance(source, str | os.PathLike):
        rows = _from_file(Path(source).expanduser())
    else:
        rows = [operator.index(row) for row in source]
    if not rows or min(rows) < 0:
        raise ValueError("class_map must have one row number, of 0 or more, for each class.")
    return rows


def _from_file(path: Path) -> list[int]:
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text. Save it so.") from error
    rows = []
    for number, line in enumerate(lines, start=1):
        if text := line.partition("#")[0].strip():
            if not text.isdecimal():
                raise ValueError(f"{path}, line {number}: {text!r} is not one row number.")
            rows.append(int(text))
    if not rows:
        raise ValueError(f"{path} has no row numbers. It needs one for each class.")
    return rows
