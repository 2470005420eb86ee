"""A checkpoint whose files another program writes and reads: staging, sealing and fetching it."""

from __future__ import annotations

import atexit
import os
import shutil
import stat
import tempfile
import uuid
from collections.abc import Collection, Iterator
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

from ckptreg._errors import ConfigError, StorageError, logger, storage_error
from ckptreg._formats import sealed, threads, trainer_folder
from ckptreg._formats.contents import reading
from ckptreg._formats.limits import MalformedError
from ckptreg._formats.sharded import MANIFEST
from ckptreg._session.job import Job
from ckptreg._session.ranks import Ranks
from ckptreg._storage.local import LocalStore
from ckptreg._storage.sources import open_in
from ckptreg._storage.store import UNFINISHED, Ready, Store, temporary_name

_THREADS = 8


class Staging:
    """The folder into which a framework writes one checkpoint. Every rank makes one.

    Attributes:
        path: The folder, which has the checkpoint's own name. It is hidden in the run's directory
            or, for a run at a URL, among this machine's temporary files.
        name: Its name in the store. At a URL, that holds only what rank 0 cannot upload itself.
    """

    def __init__(self, job: Job, step: int) -> None:
        store, folder = job.directory.store, job.directory.policy.layout.name(step)
        self._store, self._is_on_disk = store, isinstance(store, LocalStore)

        def choose() -> tuple[str, Path]:
            job.directory.claim()  # Before anything is written, since that clears leftovers away.
            return temporary_name(), _temporary_path()

        self._hidden, temporary = job.on_rank_zero("save_folder", choose)
        self.name = f"{self._hidden}/{folder}"
        self.path = Path(store.locate(self.name)) if self._is_on_disk else temporary / folder
        self._local, self._rank = LocalStore(self.path), job.ranks.rank
        self._table: sealed.Table = {}
        job.ranks.together("save_folder.make", self._make)

    def seal(self, ranks: Ranks) -> sealed.Table:
        """Checksum every file, and make it durable. Gives the manifest's table."""
        shares = ranks.agree("save.list", partial(_list_files, self.path), self._share_out)
        self._table = ranks.agree("save.seal", lambda: self._seal(shares[ranks.rank]), self._join)
        return self._table

    def ready(self, manifest: Any) -> Ready:
        """Add the encoded manifest, which completes the folder. This runs on rank 0."""
        self._local.write(MANIFEST, manifest, manifest.size_hint)
        files = [path for path in self._table if not path.endswith("/")]
        return Ready(None, self.name, [*files, MANIFEST], sealed=self._local)

    def discard(self) -> None:
        """Remove whatever has not been published."""
        if not self._is_on_disk:
            _remove(self.path.parent)
        try:
            if self._rank == 0:
                self._store.delete(self._hidden)
        except StorageError as error:  # The next writer removes it.
            logger.warning("A save has left hidden files. %s", error)

    def _make(self) -> None:
        try:
            self.path.parent.mkdir(0o777 if self._is_on_disk else 0o700, True, exist_ok=True)
            self.path.mkdir(exist_ok=True)
        except OSError as error:
            raise storage_error(f"Could not make {self.path}", error) from error

    def _share_out(self, listings: list[set[str]]) -> list[list[str]]:
        """Give each file to the lowest rank that sees it. On one node, that is always rank 0."""
        shares, seen = [], set[str]()
        for listing in listings:
            shares.append(sorted(listing - seen))
            seen |= listing
        if all(path.endswith("/") for path in seen):
            raise ConfigError(f"No file was written into {self.path}, so nothing was saved.")
        return shares

    def _seal(self, paths: Collection[str]) -> sealed.Table:
        files = [path for path in paths if not path.endswith("/")]
        table: sealed.Table = dict.fromkeys(paths, (0, 0))

        def checksum(path: str) -> None:
            with closing(self._local.open(path)) as blob, reading(blob.name):
                table[path] = sealed.size_and_checksum(blob)

        def upload(path: str) -> None:
            self._store.copy_from(self._local, path, f"{self.name}/{path}")

        tasks = [partial(checksum, path) for path in files]
        if self._is_on_disk:  # The disk works on the syncs while the processor checksums.
            folders = {str(parent) for path in paths for parent in Path(path).parents}
            syncs = [partial(self._local.sync, path) for path in [*files, *folders]]
            tasks = [*syncs[: _THREADS // 2], *tasks, *syncs[_THREADS // 2 :]]
        elif self._rank:
            tasks += [partial(upload, path) for path in files]
        threads.share(lambda task: task(), tasks, _THREADS)
        return table

    def _join(self, tables: list[sealed.Table]) -> sealed.Table:
        for rank, table in enumerate(tables):
            for path in table if rank and self._is_on_disk else ():
                if not (self.path / path).exists():
                    raise ConfigError(
                        f"Rank 0 cannot see {path}, which rank {rank} has written in {self.path}. "
                        "Choose a directory on storage that all the nodes share. Nothing was saved."
                    )
        return dict(sorted(row for table in tables for row in table.items()))


def fetch(job: Job, store: Store, name: str) -> Path | None:
    """Verify a folder, and give a path at which every rank can read it.

    Gives None for a file or a sharded checkpoint, which only ckptreg reads.
    """

    def check(_: object) -> Path | None:
        if not store.is_folder(name):
            return None
        if not {MANIFEST, trainer_folder.STATE} & store.list(name).keys():
            return None  # Whoever opens it next says what it is.
        with open_in(store, name, folder=True) as contents:
            if not contents.folder:
                return None
            if not isinstance(store, LocalStore):
                return _temporary_path() / name
            contents.verify()
            return store.locate(name)

    path = job.ranks.agree("resume.verify", lambda: None, check)
    if path is None or isinstance(store, LocalStore):
        return path and Path(store.locate(name))
    job.ranks.together("resume.download", partial(_download, store, name, path))
    return path


def _download(store: Store, name: str, path: Path) -> None:
    """Make a verified copy that lasts until exit, unless another rank on this node is making it."""
    try:
        path.parent.mkdir(0o700)
    except FileExistsError:
        return
    except OSError as error:
        raise storage_error(f"Could not make {path}", error) from error
    atexit.register(_remove_if_maker, path.parent, os.getpid())
    local = LocalStore(path)
    try:
        with open_in(store, name, folder=True) as contents, reading(contents.name):
            if contents.format == trainer_folder.FORMAT:  # Its files have no checksums as wholes.
                contents.verify()
            for file, record in contents.folder.items():
                if not sealed.stays_inside(file):
                    raise MalformedError(f"it holds {file!r}, which leads out of it")
                if file.endswith("/"):
                    local.locate(file).mkdir(parents=True, exist_ok=True)
                else:
                    local.write(file, record.chunks(), record.size)
    except BaseException:
        _remove(path)  # Its parent stays, or another rank on this node would try again.
        raise


def _list_files(root: Path) -> set[str]:
    """The relative paths of a folder's files and of its empty subfolders."""
    try:
        return set(_walk(root, ""))
    except OSError as error:
        raise storage_error(f"Could not list {root}", error) from error


def _walk(root: Path, inside: str) -> Iterator[str]:
    names = os.listdir(root / inside)
    if inside and not names:
        yield inside
    for path in (inside + name for name in names):
        mode = os.lstat(root / path).st_mode
        if path in (MANIFEST, UNFINISHED) or not sealed.stays_inside(path):
            raise ConfigError(
                f"A checkpoint's folder cannot hold {path!r}: ckptreg uses that name, or it is no "
                "file name on Windows. Give it another. Nothing was saved."
            )
        if stat.S_ISDIR(mode):
            yield from _walk(root, f"{path}/")
        elif stat.S_ISREG(mode):
            yield path
        else:
            raise ConfigError(
                f"A checkpoint's folder cannot hold {path!r}, which is a link or a special file: "
                "what it leads to could change or go. Write a copy instead. Nothing was saved."
            )


def _temporary_path() -> Path:
    return Path(tempfile.gettempdir(), f"ckptreg-{uuid.uuid4().hex}")


def _remove(path: Path) -> None:
    shutil.rmtree(path, ignore_errors=True)  # The ranks of a node may all be removing it.


def _remove_if_maker(path: Path, process: int) -> None:
    if os.getpid() == process:  # A forked process inherits the exit handlers.
        _remove(path)
