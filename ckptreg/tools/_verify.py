"""Every byte of a file, or of all the checkpoints under a folder, against its checksum."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Literal, NamedTuple

from ckptreg._errors import CheckpointError, CorruptCheckpointError, NotFoundError
from ckptreg._formats.contents import Contents
from ckptreg._formats.pretrained import SHARD, is_index, shard_of_each_key
from ckptreg._formats.sharded import MANIFEST, has_parts
from ckptreg._formats.shared import FOLDER as SHARED
from ckptreg._run.catalog import SET_ASIDE
from ckptreg._run.header import header_of
from ckptreg._run.index import INDEX
from ckptreg._run.recognising import has_trainers_folders, is_folder
from ckptreg._secrets import scrub
from ckptreg._session.selecting import selected
from ckptreg._storage.hub import is_on_hub
from ckptreg._storage.sources import (
    Source,
    StorageOptions,
    as_text,
    is_download,
    open_in,
    open_source,
    split,
    store_at,
)
from ckptreg._storage.store import Item, Store
from ckptreg.tools._folders import (
    has_checkpoint_name,
    in_natural_order,
    starts_as_checkpoint,
)
from ckptreg.tools._runs import open_run, size_of

Status = Literal["ok", "unverified", "skipped", "non-finite", "damaged", "unreadable"]


@dataclass(frozen=True)
class Verification:
    """The outcome for one file, or for a folder that was passed over.

    Attributes:
        status: An ``"unverified"`` file reads to its end but has no checksums. A ``"skipped"`` one
            was not checked, being no checkpoint that ckptreg reads. An ``"unreadable"`` one could
            not be opened or is of a newer format, which is no sign of damage.
        problem: What is wrong, or why a folder was skipped.
        non_finite: The number of NaN and Inf values in each tensor that has any.
    """

    path: str
    status: Status
    problem: str | None = None
    non_finite: dict[str, int] | None = None

    @property
    def sound(self) -> bool:
        """Whether nothing was found to be wrong."""
        return self.status in ("ok", "unverified", "skipped")


class _Job(NamedTuple):
    """One checkpoint to check.

    Attributes:
        folder: The folder to list again if a live writer takes the checkpoint away.
        outcome: The result, where that is known without reading the checkpoint.
    """

    source: str
    size: int = 0
    folder: str | None = None
    outcome: Verification | None = None


def _settled(source: str, status: Status, problem: str | None = None) -> _Job:
    return _Job(source, outcome=Verification(scrub(source), status, problem))


def verify(
    sources: Source | Iterable[Source],
    *,
    finite: bool = False,
    storage_options: StorageOptions = None,
) -> list[Verification]:
    """Check files, and every checkpoint in and below each folder. A bad one is a result.

    Args:
        sources: Files, indexes of shards, or folders.
        finite: Also look for NaN and Inf, which needs torch.
        storage_options: For fsspec, where any of the sources is a URL.

    Returns:
        An outcome for each checkpoint, and a ``"skipped"`` one for all else that is not hidden.
    """
    return verify_with_progress(sources, finite, storage_options, lambda done, total: None)


def verify_with_progress(
    sources: Source | Iterable[Source],
    finite: bool,
    storage_options: StorageOptions,
    progress: Callable[[int, int], object],
) -> list[Verification]:
    """``verify``, which also calls ``progress`` with the bytes read so far and the total."""
    results, jobs = [], list[_Job]()
    for source in [sources] if isinstance(sources, str | os.PathLike) else sources:
        try:
            jobs += _jobs(as_text(selected(source, storage_options)), storage_options)
        except CheckpointError as error:
            jobs.append(_settled(str(source), "unreadable", str(error)))
    done, total = 0, sum(job.size for job in jobs)

    def advance(size: int) -> None:
        nonlocal done
        done += size
        progress(done, max(done, total))

    sound: dict[str, set[str]] = defaultdict(set)  # By folder, the shared tensors read so far.
    for job in jobs:
        end, shared = done + job.size, sound[os.path.dirname(job.source)]
        if result := job.outcome or _check(job, storage_options, advance, shared, finite=finite):
            results.append(result)
        else:
            jobs += _replacements(job, jobs, storage_options)
        advance(max(end - done, 0))
    return results


def _jobs(source: str, options: StorageOptions) -> list[_Job]:
    if not is_on_hub(source) and is_folder(source, options):
        store = store_at(source, options)
        if MANIFEST in (items := store.list()) or has_parts(items):
            return [_Job(source, sum(store.walk().values()))]
        if jobs := _in_folder(source, options):
            return jobs
        raise NotFoundError(f"{source} has no checkpoints in it that ckptreg can check.")
    files = [source]
    if _is_index(source):
        store, index = split(source, options)
        # If the index is damaged, its own job reports that.
        with suppress(CorruptCheckpointError), closing(store.open(index)) as blob:
            shards = dict.fromkeys(shard_of_each_key(blob).values())
            files += [source.removesuffix(index) + shard for shard in shards]
    return [_Job(file, os.path.getsize(file) if os.path.isfile(file) else 0) for file in files]


def _is_index(source: str) -> bool:
    return is_index(source) and not (is_download(source) or is_on_hub(source))


def _in_folder(folder: str, options: StorageOptions) -> list[_Job]:
    """The jobs for all that is in and below a folder, or none if all of them would be skipped."""
    store, jobs = store_at(folder, options), []
    items = store.list()
    ours = INDEX in items or any(i.folder and has_checkpoint_name(n) for n, i in items.items())
    run = open_run(folder, (), options) if ours or has_trainers_folders(store, items) else None
    for name in sorted(items, key=in_natural_order):
        item, path = items[name], f"{folder.rstrip('/')}/{name}"
        if name.startswith(".") or item.target in items or (run and name in run.scan.leftovers):
            continue
        if name == SHARED and item.folder:
            continue  # Its files are checked with the checkpoints that need them.
        in_run = bool(run and INDEX in items and run.policy.layout.match(name))
        try:
            if in_run or _is_checkpoint(store, name, item):
                jobs.append(_Job(path, size_of(store, name, item), None if item.target else folder))
            elif item.folder:
                # The Trainer's folder may be unfinished although each file in it is sound.
                if run and (file := run.catalog.files.get(name)) and file.damage:
                    jobs.append(_settled(path, "damaged", file.damage))
                jobs += _in_subfolder(name, item, path, options)
            else:
                jobs.append(_settled(path, "skipped"))
        except NotFoundError:  # A live writer has removed it since the listing.
            continue
        except CheckpointError as error:
            jobs.append(_settled(path, "unreadable", str(error)))
    jobs += _shards_without_index(folder, items)
    return [] if all(job.outcome and job.outcome.status == "skipped" for job in jobs) else jobs


def _is_checkpoint(store: Store, name: str, item: Item) -> bool:
    if item.folder:
        inside = {} if name == SET_ASIDE else store.list(name)
        return has_parts(inside) or (MANIFEST in inside and not item.target)
    if has_checkpoint_name(name) or is_index(name):
        return True
    # A pipe or a socket has no size, and opening one could wait for ever.
    worth_opening = item.size > 0 or (item.size == 0 and name.endswith(".bin"))
    return worth_opening and not name.endswith(".distcp") and starts_as_checkpoint(store, name)


def _in_subfolder(name: str, item: Item, path: str, options: StorageOptions) -> list[_Job]:
    if name == SET_ASIDE:
        return [_settled(path, "skipped", "It is no part of the run. Name it to check it.")]
    if item.target:  # It could lead in a circle.
        return [_settled(path, "skipped", "It is a link to a folder. Name it to check it.")]
    return _in_folder(path, options) or [
        _settled(path, "skipped", "No checkpoint was found in it.")
    ]


def _shards_without_index(folder: str, items: Mapping[str, Item]) -> Iterator[_Job]:
    """An index is written after its shards, so its absence is the sign of an unfinished save."""
    shards = [
        shard for name in items if has_checkpoint_name(name) and (shard := SHARD.search(name))
    ]
    for stem, suffix in sorted({(shard.string[: shard.start()], shard[3]) for shard in shards}):
        if not any(is_index(name) and f"{suffix}.index" in name for name in items):
            path = f"{folder.rstrip('/')}/{stem}{suffix}.index.json"
            problem = "The index of these shards is absent, so the save or copy may be unfinished."
            yield _settled(path, "unreadable", problem)


def _replacements(gone: _Job, known: list[_Job], options: StorageOptions) -> list[_Job]:
    """The jobs for what a folder has gained since it was listed, and a last try of ``gone``."""
    assert gone.folder is not None
    last_try, others = gone._replace(folder=None), {job.source for job in known} - {gone.source}
    try:
        new = [job for job in _jobs(gone.folder, options) if job.source not in others]
    except CheckpointError:
        return [last_try]  # That will fail too, and so report the error.
    return [last_try if job.source == gone.source else job for job in new]


def _check(
    job: _Job,
    options: StorageOptions,
    advance: Callable[[int], None],
    shared: set[str],
    *,
    finite: bool,
) -> Verification | None:
    """A job's outcome, or None if a live writer has removed its checkpoint since the listing."""
    path = scrub(job.source)
    try:
        if _is_index(job.source):
            _check_index(job.source, options)
            return Verification(path, "unverified")
        with open_source(job.source, options, whole=True) as contents:
            header_of(contents)
            contents.verify(advance, shared)
            shared.update(contents.references.files if contents.references else ())
            counts = None
            if finite:
                from ckptreg.tools._tensors import non_finite

                counts = non_finite(contents) | _non_finite_in_files(job.source, contents, options)
    except CheckpointError as error:
        if job.folder and isinstance(error, NotFoundError):
            return None
        damaged = isinstance(error, CorruptCheckpointError)
        return Verification(path, "damaged" if damaged else "unreadable", str(error))
    if counts:
        return Verification(path, "non-finite", f"{path} holds NaN or Inf.", counts)
    return Verification(path, "ok" if contents.checksummed else "unverified", None, counts)


def _non_finite_in_files(source: str, folder: Contents, options: StorageOptions) -> dict[str, int]:
    """The counts for a framework's own files, each key after its file's name."""
    from ckptreg.tools._tensors import non_finite

    counts: dict[str, int] = {}
    for path in (path for path, file in folder.folder.items() if file.size):
        if starts_as_checkpoint(store := store_at(source, options), path):
            with open_in(store, path, folder=False) as contents:
                counts |= {f"{path}:{key}": count for key, count in non_finite(contents).items()}
    return counts


def _check_index(source: str, options: StorageOptions) -> None:
    """Raise unless each shard that an index lists is there, with the keys that it promises."""
    try:
        open_source(source, options).close()
    except NotFoundError as error:
        store, index = split(source, options)
        store.read(index)  # If a live writer has removed the whole folder, this says so.
        raise CorruptCheckpointError(str(error)) from error
