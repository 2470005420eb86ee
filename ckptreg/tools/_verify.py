"""Every byte of a file, or of a run's files, against its checksum."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

from ckptreg._errors import CheckpointError, CorruptCheckpointError, NotFoundError
from ckptreg._formats.sharded import MANIFEST, has_parts
from ckptreg._run.header import header_of
from ckptreg._secrets import scrub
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
    run: str | None = None  # The run to look at again, if its writer takes the file away.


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
            results.append(Verification(scrub(source), "unreadable", str(error)))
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
        else:
            jobs += _in_its_place(job, jobs, storage_options)
        advance(max(end - done, 0))
    return results


def _jobs(source: str, options: StorageOptions) -> Iterator[_Job]:
    if not is_folder(source, options):
        yield _Job(source, os.path.getsize(source) if os.path.isfile(source) else 0)
        return
    store = store_at(source, options)
    items = store.list()
    if MANIFEST in items and has_parts(items):
        yield _Job(source, sum(item.size for item in items.values()))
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
        path, link = f"{source.rstrip('/')}/{name}", items[name].target is not None
        yield _Job(path, size_of(store, name, items[name]), None if link else source)


def _in_its_place(missed: _Job, known: list[_Job], options: StorageOptions) -> list[_Job]:
    """What the run has gained since it was listed, and a last try of a name that is still there."""
    assert missed.run is not None
    last_try, others = missed._replace(run=None), {job.source for job in known} - {missed.source}
    try:
        new = [job for job in _jobs(missed.run, options) if job.source not in others]
    except CheckpointError:
        return [last_try]  # Which reports it.
    return [last_try if job.source == missed.source else job for job in new]


def _check(
    job: _Job, options: StorageOptions, advance: Callable[[int], None], *, finite: bool
) -> Verification | None:
    path = scrub(job.source)
    try:
        with open_source(job.source, options) as contents:
            header_of(contents)
            contents.verify(advance)
            counts = None
            if finite:
                from ckptreg.tools._tensors import non_finite

                counts = non_finite(contents)
    except CheckpointError as error:
        if job.run and isinstance(error, NotFoundError):
            return None  # A live run has pruned or replaced it since the listing.
        damaged = isinstance(error, CorruptCheckpointError)
        return Verification(path, "damaged" if damaged else "unreadable", str(error))
    if counts:
        return Verification(path, "non-finite", f"{path} holds NaN or Inf.", counts)
    return Verification(path, "ok" if contents.checksummed else "unverified", None, counts)
