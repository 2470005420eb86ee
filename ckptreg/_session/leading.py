"""Rank 0 changes the directory; the others hear what it now holds."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from ckptreg._run.catalog import Catalog
from ckptreg._run.directory import Directory
from ckptreg._session.ranks import Ranks

T = TypeVar("T")


def lead(ranks: Ranks, directory: Directory, topic: str, change: Callable[[], T]) -> T:
    def leading() -> tuple[T, Catalog]:
        return change(), directory.catalog

    if "." in topic:  # A later part of a call that the ranks have already met in.
        result, catalog = ranks.share(topic, leading)
    else:
        result, catalog = ranks.agree(topic, lambda: None, lambda _: leading())
    if ranks.rank:
        directory.files.use(catalog)
    return result
