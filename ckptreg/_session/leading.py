"""Rank 0 changes the directory; the others hear what it now holds."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from typing import TypeVar

from ckptreg._errors import ConfigError
from ckptreg._run.catalog import Catalog
from ckptreg._run.directory import Directory
from ckptreg._session.ranks import Ranks

T = TypeVar("T")

Address = tuple[str, str]


def lead(ranks: Ranks, directory: Directory, topic: str, change: Callable[[], T]) -> T:
    """Run ``change`` on rank 0. Every rank gets its result or its error, and the new catalog."""
    if ranks.size == 1:
        return change()

    def leading(addresses: list[Address]) -> tuple[T, Catalog]:
        check_one_directory(addresses)
        return change(), directory.catalog

    result, catalog = ranks.agree(topic, lambda: address_of(directory), leading)
    if ranks.rank:
        directory.files.use(catalog)
    return result


def address_of(directory: Directory) -> Address:
    """The directory as it was given, and with links resolved. Nodes may differ in either one."""
    location = directory.store.locate()
    return str(location), location if isinstance(location, str) else os.path.realpath(location)


def check_one_directory(addresses: Sequence[Address]) -> None:
    first = addresses[0]
    for rank, address in enumerate(addresses):
        if not {*address} & {*first}:
            raise ConfigError(
                f"Rank 0 has the directory {first[0]}, but rank {rank} has {address[0]}. Give all "
                "ranks the same one: it holds each rank's own state. For a separate run on each "
                "rank, pass distributed=False."
            )
