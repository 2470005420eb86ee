"""A run directory in an object store, through fsspec.

An upload is atomic by itself, so nothing is renamed. There are no links, and no lock: the newest
writer leaves its mark, and an older one that finds the mark changed stops.
"""

from __future__ import annotations

import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from ckptreg._errors import (
    CheckpointError,
    ConfigError,
    DirectoryBusyError,
    NotFoundError,
    StorageError,
    logger,
)
from ckptreg._formats.blob import Blob
from ckptreg._formats.limits import MalformedError
from ckptreg._formats.sharded import MANIFEST
from ckptreg._secrets import scrub
from ckptreg._storage.store import LOCK, Item, Store

_PART = 2**23
_MAX_PARTS = 9000  # S3 takes 10,000.


class RemoteStore(Store):
    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self._url = scrub(url).rstrip("/")
        self._options = {**options, "url": url}
        self._mark: bytes | None = None
        try:
            import fsspec

            driver = fsspec.get_filesystem_class(url.partition("://")[0].rpartition("::")[2])
        except ImportError as error:
            raise ConfigError(f"{self._url} needs a package that is missing: {error}.") from error
        except ValueError as error:
            raise ConfigError(f"{self._url} is not a URL that fsspec knows: {error}.") from error
        with self._doing(f"connect with {driver.__name__} to", ""):
            self._fs, root = fsspec.core.url_to_fs(url, **{"use_listings_cache": False, **options})
        self._root: str = root.rstrip("/")

    def locate(self, name: str = "") -> str:
        return f"{self._url}/{name}".rstrip("/")

    def list(self, folder: str = "") -> dict[str, Item]:
        try:
            with self._doing("list", folder):
                self._fs.invalidate_cache()
                found = self._fs.ls(self._path(folder), detail=True)
        except NotFoundError:
            return {}
        start = len(self._path(folder)) + 1
        items = {
            entry["name"][start:].rstrip("/"): Item(0, True)
            if entry["type"] == "directory"
            else Item(entry["size"])
            for entry in found
        }
        items.pop("", None)
        return items

    def is_folder(self, name: str) -> bool:
        with self._doing("open", name):
            return bool(self._fs.info(self._path(name))["type"] == "directory")

    def open(self, name: str) -> Blob:
        with self._doing("open", name):
            file = self._fs.open(self._path(name), "rb", block_size=2**18)
        return Blob(_Guarded(file, lambda: self._doing("read", name)), self.locate(name), 2**24)

    def read(self, name: str) -> bytes:
        with self._doing("read", name):  # In one request, which no writer can come between.
            return bytes(self._fs.cat_file(self._path(name)))

    def write(self, name: str, pieces: Iterable[Any], size_hint: int = 0) -> None:
        path, part = self._path(name), max(_PART, size_hint // _MAX_PARTS)
        with self._doing("write", name):
            if not {"s3", "gs", "az", "oss"} & set(self._fs.protocol):  # Folders are real there.
                self._fs.makedirs(path.rpartition("/")[0], exist_ok=True)
            file = self._fs.open(path, "wb", block_size=part, autocommit=False)
            try:
                for piece in pieces:
                    file.write(piece)
                file.close()
                file.commit()
            except BaseException:
                self._abandon(file, name)
                raise

    def _abandon(self, file: Any, name: str) -> None:
        try:
            with self._doing("abandon the upload of", name):
                file.discard()
        except StorageError as error:  # The caller is about to raise what caused it.
            logger.warning("%s", error)
        finally:
            if hasattr(file, "forced"):
                file.closed = True  # Or it would try to finish the upload when it is collected.

    def link(self, name: str, target: str) -> bool:
        return False

    def copy_file(self, name: str, new: str) -> None:
        if not {"s3", "gs"} & set(self._fs.protocol):
            return super().copy_file(name, new)
        with self._doing("copy", name):  # On the server, and atomic there.
            self._fs.cp_file(self._path(name), self._path(new))
        return None

    def move_file(self, name: str, new: str) -> None:
        self.copy_file(name, new)
        self.delete(name)

    def delete(self, name: str) -> None:
        parts = sorted(self.list(name), key=lambda part: part != MANIFEST)
        for path in [f"{name}/{part}" for part in parts] or [name]:
            try:
                with self._doing("delete", path):
                    self._fs.rm_file(self._path(path))
            except NotFoundError:
                logger.debug("%s had already gone", self.locate(path))

    def claim(self, take_over: Callable[[], None] | None) -> None:
        if self._mark is None:
            mark = uuid.uuid4().hex.encode()
            self.write(LOCK, [mark])
            self._mark = mark
        elif LOCK in self.list() and self.read(LOCK) != self._mark:
            raise DirectoryBusyError(
                f"Another run has started writing checkpoints in {self._url}, so this one may "
                "not. Give each run a directory of its own."
            )

    def release(self) -> None:
        self._mark = None

    def is_free(self) -> bool:
        return self._mark is not None

    def _path(self, name: str) -> str:
        return f"{self._root}/{name}".rstrip("/")

    @contextmanager
    def _doing(self, verb: str, name: str) -> Iterator[None]:
        try:
            yield
        except (CheckpointError, MalformedError):
            raise
        except Exception as error:  # Each driver has exceptions of its own.
            text = scrub(f"{type(error).__name__}: {error}", self._options)
            # s3fs says FileExpired of an object that has been replaced since it was opened.
            gone = isinstance(error, FileNotFoundError) or type(error).__name__ == "FileExpired"
            kind = NotFoundError if gone else StorageError
            # The cause is left off, since a traceback would print it with any secret in it.
            raise kind(f"Could not {verb} {self.locate(name)}: {text}") from None


class _Guarded:
    """A driver's open file, failing as ckptreg does."""

    def __init__(self, file: Any, guard: Callable[[], Any]) -> None:
        self._file, self._guard = file, guard

    def __getattr__(self, name: str) -> Any:
        method = getattr(self._file, name)

        def guarded(*args: Any) -> Any:
            with self._guard():
                return method(*args)

        return guarded
