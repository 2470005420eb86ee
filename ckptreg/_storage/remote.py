"""A run directory at a URL, through fsspec.

In an object store, an upload shows only once it is complete. Any other file system is written like
a disk, under a temporary name that is then changed. There are no links, and the lock is a lease.
"""

from __future__ import annotations

import inspect
import io
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from functools import cached_property, partial
from typing import Any, TypeVar

import fsspec
from fsspec.core import split_protocol, url_to_fs
from fsspec.spec import AbstractBufferedFile, AbstractFileSystem

from ckptreg._errors import CheckpointError, ConfigError, NotFoundError, StorageError, logger
from ckptreg._formats.blob import Blob
from ckptreg._formats.limits import MalformedError
from ckptreg._formats.sharded import MANIFEST, are_all_ours
from ckptreg._secrets import scrub
from ckptreg._storage.lease import Lease
from ckptreg._storage.store import TEMPORARY, UNFINISHED, Item, Store, temporary_name

T = TypeVar("T")

# HDFS cannot rename over a file, so the old one first takes a name with this prefix. Until the new
# one is in place, it is listed and read under its own name. After that it is a leftover.
_OLD = f"{TEMPORARY}old-"
_OBJECT_STORES = {"s3", "gs", "az", "oss"}
_LEAST_REQUEST = 2**18
_PART = 2**23
_COPY_PART = 50 * 2**20  # s3fs's own, with which it runs out of parts at 488 GiB.
_MAX_PARTS = 9000  # S3 takes 10,000.
# Each driver has its own names for what changes when a file is replaced.
_VERSION = ("ETag", "etag", "generation", "last_modified", "mtime", "created", "size")


class RemoteStore(Store):
    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self._url = scrub(url).rstrip("/")
        self._options = {**options, "url": url}
        self._lease = Lease(self)
        try:
            driver = fsspec.get_filesystem_class(split_protocol(url)[0].rpartition("::")[2])
        except ImportError as error:
            raise ConfigError(f"{self._url} needs a package that is missing: {error}.") from error
        except ValueError as error:
            raise ConfigError(f"{self._url} is not a URL that fsspec knows: {error}.") from error
        with self._doing(f"connect with {driver.__name__} to", ""):
            self._fs, root = url_to_fs(url, **{"use_listings_cache": False, **options})
        self._root: str = root.rstrip("/")
        protocol = self._fs.protocol
        self._protocols = {protocol} if isinstance(protocol, str) else set(protocol)
        declared = getattr(self._fs, "is_object_store", False)  # By an adapter's own file system.
        self._is_object_store = declared is True or bool(self._protocols & _OBJECT_STORES)
        self._renames = type(self._fs).mv is not AbstractFileSystem.mv and not self._is_object_store

    def locate(self, name: str = "") -> str:
        return f"{self._url}/{name}".rstrip("/")

    def list(self, folder: str = "") -> dict[str, Item]:
        items = self._listed(folder)
        for name in _half_replaced(items):
            items[name] = items.pop(_old(name))
        return items

    def versions(self, folder: str) -> dict[str, Hashable]:
        entries = self._entries(folder).items()
        return {name: repr([entry.get(key) for key in _VERSION]) for name, entry in entries}

    def _listed(self, folder: str) -> dict[str, Item]:
        return {
            name: Item(0, True) if entry["type"] == "directory" else Item(entry["size"])
            for name, entry in self._entries(folder).items()
        }

    def _entries(self, folder: str) -> dict[str, Any]:
        try:
            with self._doing("list", folder):
                self._fs.invalidate_cache()
                found = self._fs.ls(self._path(folder), detail=True)
        except NotFoundError:
            return {}
        paths = {entry["name"].strip("/"): entry for entry in found}
        paths.pop(self._path(folder).strip("/"), None)
        return {path.rpartition("/")[2]: entry for path, entry in paths.items()}

    def is_folder(self, name: str) -> bool:
        return bool(self._info(name)["type"] == "directory")

    def open(self, name: str) -> Blob:
        return _RemoteBlob(self, name)

    def read(self, name: str) -> bytes:
        with self._doing("read", name):  # In one request, which no writer can come between.
            return bytes(self._at(name, self._fs.cat_file))

    def write(self, name: str, pieces: Iterable[Any], size_hint: int = 0) -> None:
        with self._doing("write", name):
            self._make_parent(name)
            if self._uploads_are_atomic:
                return self._upload(name, pieces, size_hint)
            temporary = temporary_name()
            try:
                self._upload(temporary, pieces, size_hint)
                return self._rename(temporary, name)
            except BaseException:
                with _only_logged():
                    self._remove(temporary)
                raise

    def put(self, name: str, data: bytes, *, only_if_new: bool = False) -> bool:
        with self._doing("write", name):
            self._make_parent(name)
            if only_if_new:
                return self._create(self._path(name), data)
            with self._fs.open(self._path(name), "wb", **self._write_options) as file:
                file.write(data)
        return True

    def link(self, name: str, target: str) -> bool:
        return False

    def copy_file(self, name: str, new: str) -> None:
        if not (self._protocols & {"s3", "gs"} and self._uploads_are_atomic):
            return super().copy_file(name, new)
        part = self._info(name)["size"] // _MAX_PARTS if "s3" in self._protocols else 0
        self._lease.confirm()
        with self._doing("copy", name):  # On the server, and atomic there.
            options = {"block": part} if part > _COPY_PART else {}
            self._fs.cp_file(self._path(name), self._path(new), **options)
        return None

    def move_file(self, name: str, new: str) -> None:
        if self._uploads_are_atomic:
            self.copy_file(name, new)
            self.delete(name)
        else:
            self._lease.confirm()
            with self._doing("move", name):
                self._make_parent(new)
                self._rename(name, new)

    def delete(self, name: str) -> None:
        self._lease.confirm()
        if self._renames:
            self._remove(_old(name))
        parts = self.list(name)
        # A kill must not leave what looks like another program's folder, which is never cleared.
        if not (are_all_ours(parts) or UNFINISHED in parts or name.startswith(TEMPORARY)):
            self._mark_unfinished(name)
            parts[UNFINISHED] = Item(0)
        for part in sorted(parts, key=lambda part: (part != MANIFEST, part == UNFINISHED)):
            (self.delete if parts[part].folder else self._remove)(f"{name}/{part}")
        if not parts or self._protocols.isdisjoint({"s3", "oss"}):  # Those have no real folders.
            self._remove(name)

    def claim(self, take_over: Callable[[], None] | None) -> None:
        is_new = not self._lease.is_held
        self._lease.acquire(take_over is None, self.patience)
        for name in _half_replaced(self._listed("")) if is_new and self._renames else ():
            self.move_file(_old(name), name)

    def release(self) -> None:
        self._lease.release()

    def is_writable(self) -> bool:
        return self._lease.is_held  # Nothing else shows that the credentials allow writing.

    @cached_property
    def _uploads_are_atomic(self) -> bool:
        if "gs" not in self._protocols:
            return self._is_object_store
        # A zonal bucket shows an upload as it grows. gcsfs opens another class of file there.
        probe = self._fs.open(self._path(f"{TEMPORARY}probe"), "wb")
        ordinary = type(probe).__name__ == "GCSFile"
        self._abandon(probe)
        return ordinary

    @property
    def _write_options(self) -> dict[str, Any]:
        zonal = "gs" in self._protocols and not self._uploads_are_atomic
        return {"finalize_on_close": True} if zonal else {}

    def _upload(self, name: str, pieces: Iterable[Any], size_hint: int) -> None:
        part = max(_PART, size_hint // _MAX_PARTS)
        file = self._fs.open(self._path(name), "wb", block_size=part, **self._write_options)
        try:
            for piece in pieces:
                file.write(piece)
            self._lease.confirm()
            file.close()
        except BaseException:
            with _only_logged(), self._doing("abandon the upload of", name):
                self._abandon(file)
            raise

    def _abandon(self, file: Any) -> None:
        if not self._is_object_store:
            file.close()
            return
        try:
            file.discard()
        finally:
            if not file.closed:
                file.closed = True  # Or it would finish the upload when it is collected.

    def _rename(self, name: str, new: str) -> None:
        old_path, new_path = self._path(name), self._path(new)
        if "gs" in self._protocols:
            self._fs.mv_file(old_path, new_path)
        elif self._renames:
            if self._fs.isfile(new_path):
                self._remove(_old(new))
                self._fs.mv(new_path, self._path(_old(new)))
            self._at(name, lambda path: self._fs.mv(path, new_path))
            self._remove(_old(name))
            self._remove(_old(new))
        else:  # The driver has no rename, and fsspec's stand-in would read "[" as a pattern.
            try:
                self._fs.cp_file(old_path, new_path)
            except NotImplementedError:
                with closing(self.open(name)) as blob:
                    self._upload(new, blob.chunks(0, blob.size), blob.size)
            self._remove(name)

    def _create(self, path: str, data: bytes) -> bool:
        """Write a file unless it exists: in one step where the store can, or else in two."""
        # pipe_file took `mode` from fsspec 2024.12 on, and some drivers still do not.
        pipe = getattr(self._fs, "_pipe_file", self._fs.pipe_file)
        if "az" in self._protocols or "mode" in inspect.signature(pipe).parameters:
            condition = {"overwrite": False} if "az" in self._protocols else {"mode": "create"}
            try:
                self._fs.pipe_file(path, data, **condition)
            except Exception as error:  # Stores word both "it exists" and "I cannot" in many ways.
                logger.debug("A conditional write failed: %s", scrub(error, self._options))
            else:
                return True
        self._fs.invalidate_cache()
        try:
            # A request that was sent twice finds the file that its first try wrote.
            return bool(self._fs.cat_file(path) == data)
        except FileNotFoundError:
            self._fs.pipe_file(path, data)
        return True

    def _remove(self, name: str) -> None:
        """Remove a file or an empty folder."""
        path = self._path(name)
        try:
            with self._doing("delete", name):
                flat = not self._protocols.isdisjoint({"s3", "oss", "az"})
                (self._fs.rm_file if flat or not self.is_folder(name) else self._fs.rmdir)(path)
        except NotFoundError:
            logger.debug("%s had already gone", self.locate(name))

    def _make_parent(self, name: str) -> None:
        if not self._is_object_store:
            self._fs.makedirs(self._path(name).rpartition("/")[0], exist_ok=True)

    def _info(self, name: str) -> dict[str, Any]:
        with self._doing("open", name):
            self._fs.invalidate_cache()
            return dict(self._at(name, self._fs.info))

    def _at(self, name: str, call: Callable[[str], T]) -> T:
        """Make a call with a file's path, or with that of the old version which stands for it."""
        for place in [name, _old(name)] if self._renames else []:
            with suppress(FileNotFoundError):
                return call(self._path(place))
        return call(self._path(name))  # A live writer may have just finished replacing it.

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
            gone = isinstance(error, FileNotFoundError) or getattr(error, "status_code", 0) == 404
            kind = NotFoundError if gone else StorageError
            # The cause is left off, since a traceback would print it with any secret in it.
            raise kind(f"Could not {verb} {self.locate(name)}: {text}") from None


class _RemoteBlob(Blob):
    """One version of a file. Once that is deleted or replaced, a read raises ``NotFoundError``.

    Most drivers fetch each range by name, so they would mix the bytes of two versions.
    """

    chunk_size = 2**24

    def __init__(self, store: RemoteStore, name: str) -> None:
        self._store, self._name = store, name
        self._last = (0, b"")  # The offset and the bytes of the last request.
        with store._doing("open", name):
            store._fs.invalidate_cache()
            file = store._at(name, partial(store._fs.open, mode="rb", cache_type="none"))
            by_name = isinstance(file, AbstractBufferedFile)
            self._info = dict(file.details) if by_name else store._info(name)
            if isinstance(file, io.BytesIO):  # memory:// gives all readers one object.
                file = io.BytesIO(file.getvalue())
            super().__init__(file, store.locate(name))
        # s3fs names the version in each request, so S3 itself refuses one that is out of date.
        self._may_mix = by_name and "s3" not in store._protocols

    def read_into(self, offset: int, view: memoryview) -> None:
        self.check(offset, len(view))
        start, data = self._last
        if not start <= offset <= start + len(data) - len(view):
            size = min(max(len(view), _LEAST_REQUEST), self.size - offset)
            start, data = self._last = offset, self._request(offset, size)
        view[:] = memoryview(data)[offset - start :][: len(view)]

    def close(self) -> None:
        with self._store._doing("close", self._name):
            self.file.close()

    def _request(self, offset: int, size: int) -> bytes:
        try:
            with self._lock, self._store._doing("read", self._name):
                self.file.seek(offset)
                data: bytes = self.file.read(size)
        except StorageError:
            self._check_version()
            raise
        if self._may_mix or len(data) != size:
            self._check_version()
        if len(data) != size:
            raise StorageError(f"The server of {self.name} sent {len(data)} bytes, not {size}.")
        return data

    def _check_version(self) -> None:
        now = self._store._info(self._name)
        if any(now.get(key) != self._info.get(key) for key in _VERSION):
            raise NotFoundError(f"{self.name} was replaced while it was read. Read it again.")


def _half_replaced(names: Collection[str]) -> set[str]:
    """The files that have stepped aside for a new version, which has not arrived."""
    return {name.removeprefix(_OLD) for name in names} - set(names)


def _old(name: str) -> str:
    folder, slash, file = name.rpartition("/")
    return f"{folder}{slash}{_OLD}{file}"


@contextmanager
def _only_logged() -> Iterator[None]:
    """For tidying up after a failure, when the caller is about to raise that failure."""
    try:
        yield
    except StorageError as error:
        logger.warning("%s", error)
