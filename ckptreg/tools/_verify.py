"""Every byte of a file, or of a run's files, against its checksum."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

from ckptreg._errors import CheckpointError, CorruptCheckpointError, NotFoundError, without_secrets
from ckptreg._formats.sharded import MANIFEST
from ckptreg._run.header import header_of
from ckptreg._storage.sources import Source, StorageOptions, as_text, open_source, store_at
from ckptreg.tools._layouts import SUFFIXES
from ckptreg.tools._runs import Run, is_folder, size_of

Status = Literal["ok", "unverified", "non-finite", "damaged", "unreadable"]


@dataclass(frozen=True)
class Verification:
    """The outcome for one file.

    An ``"unverified"`` file reads to its end but has no checksums. An ``"unreadable"`` one could
    not be opened or is of a newer format, which is no sign of damage. ``non_finite`` counts the
    NaN and Inf values of each tensor that has any.
    """

    path: str
    status: Status
    problem: str | None = None
    non_finite: dict[str, int] | None = None

    @property
    def sound(self) -> bool:
        return self.status in ("ok", "unverified")


class _Job(NamedTuple):
    source: str
    size: int
    in_run: bool


def verify(
    sources: Source | Iterable[Source],
    *,
    finite: bool = False,
    progress: Callable[[int, int], object] | None = None,
    storage_options: StorageOptions = None,
) -> list[Verification]:
    """Check files, and every checkpoint directly in each directory. A bad one is a result.

    ``finite`` also looks for NaN and Inf, which needs torch. ``progress`` is called with the bytes
    read so far and the total.
    """
    results, jobs = [], list[_Job]()
    for source in [sources] if isinstance(sources, str | os.PathLike) else sources:
        try:
            jobs += _jobs(as_text(source), storage_options)
        except CheckpointError as error:
            results.append(Verification(without_secrets(source), "unreadable", str(error)))
    done, total = 0, sum(job.size for job in jobs)

    def advance(size: int) -> None:
        nonlocal done
        done += size
        if progress:
            progress(done, max(done, total))

    for job in jobs:
        end = done + job.size
        if result := _check(job, storage_options, advance, finite=finite):
            results.append(result)
        advance(max(end - done, 0))
    return results


def _jobs(source: str, options: StorageOptions) -> Iterator[_Job]:
    if not is_folder(source, options):
        yield _Job(source, os.path.getsize(source) if os.path.isfile(source) else 0, False)
        return
    store = store_at(source, options)
    items = store.list()
    if MANIFEST in items and any(name.endswith(".distcp") for name in items):
        yield _Job(source, sum(item.size for item in items.values()), False)
        return
    run = Run(source, (), options)
    names = [
        name
        for name, item in items.items()
        if (name.endswith(SUFFIXES) or run.layout.match(name)) and not name.startswith(".")
        if item.target not in items and name not in run.scan.unfinished
    ]
    if not names:
        raise NotFoundError(f"{store.locate()} has no checkpoints directly in it.")
    for name in sorted(names, key=lambda name: (len(name), name)):
        link = items[name].target is not None
        yield _Job(f"{source.rstrip('/')}/{name}", size_of(store, name, items[name]), not link)


def _check(
    job: _Job, options: StorageOptions, advance: Callable[[int], None], *, finite: bool
) -> Verification | None:
    path = without_secrets(job.source)
    try:
        with open_source(job.source, options) as contents:
            header_of(contents)
            contents.verify(advance)
            counts = None
            if finite:
                from ckptreg.tools._tensors import non_finite

                counts = non_finite(contents)
    except CheckpointError as error:
        if job.in_run and isinstance(error, NotFoundError):
            return None  # A live run has pruned it since the listing.
        damaged = isinstance(error, CorruptCheckpointError)
        return Verification(path, "damaged" if damaged else "unreadable", str(error))
    if counts:
        return Verification(path, "non-finite", f"{path} holds NaN or Inf.", counts)
    return Verification(path, "ok" if contents.checksummed else "unverified", None, counts)
