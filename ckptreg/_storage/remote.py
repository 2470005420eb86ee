"""A run directory at a URL, through fsspec.

In an object store, an upload shows only once it is complete. Any other file system is written like
a disk, under a temporary name that is then changed. There are no links, and the lock is a lease.
"""

from __future__ import annotations

import inspect
import io
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, nullcontext, suppress
from functools import cached_property, partial
from typing import Any, TypeVar

import fsspec
from fsspec.core import split_protocol, url_to_fs
from fsspec.spec import AbstractBufferedFile, AbstractFileSystem

from ckptreg._errors import CheckpointError, ConfigError, NotFoundError, StorageError, logger
from ckptreg._formats import threads
from ckptreg._formats.blob import Blob
from ckptreg._formats.limits import MalformedError
from ckptreg._formats.sharded import MANIFEST, are_all_ours
from ckptreg._secrets import scrub
from ckptreg._storage import multipart
from ckptreg._storage.lease import Lease
from ckptreg._storage.ranges import RangedBlob
from ckptreg._storage.store import TEMPORARY, UNFINISHED, Item, Store, temporary_name

T = TypeVar("T")

# HDFS cannot rename over a file, so the old one first takes a name with this prefix. Until the new
# one is in place, it is listed and read under its own name. After that it is a leftover.
_OLD = f"{TEMPORARY}old-"
_OBJECT_STORES = {"s3", "gs", "az", "oss"}
_SSH = {"sftp", "ssh"}
# These have one connection or one open file for all their work, which threads cannot share.
_ONE_CONNECTION = {"ftp", *_SSH}
_SINGLE_LANE = {*_ONE_CONNECTION, "zip", "tar", "blockcache", "filecache", "simplecache"}
_ONE_COPY = 2**27  # S3 copies a file of up to this size with one request.
# Each driver has its own names for what changes when a file is replaced.
_TIMES = ("last_modified", "mtime", "created", "modify")
_VERSION = ("ETag", "etag", "generation", "unique", *_TIMES, "size")


class RemoteStore(Store):
    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self._url = scrub(url).rstrip("/")
        self._options = {**options, "url": url}
        self._lease, self._another_store = Lease(self), partial(RemoteStore, url, options)
        try:
            driver = fsspec.get_filesystem_class(split_protocol(url)[0].rpartition("::")[2])
        except ImportError as error:
            raise ConfigError(f"{self._url} needs a package that is missing: {error}.") from error
        except ValueError as error:
            raise ConfigError(f"{self._url} is not a URL that fsspec knows: {error}.") from error
        # fsspec would give all the stores that one thread makes for a server the same connection.
        self._has_one_connection = split_protocol(url)[0] in _ONE_CONNECTION
        own = {"skip_instance_cache": True} if self._has_one_connection else {}
        self._is_ssh = split_protocol(url)[0] in _SSH
        if not self._is_ssh:  # That driver caches no listings, and gives all options to paramiko.
            own["use_listings_cache"] = False
        self._connect = partial(url_to_fs, url, **{**own, **options})
        with self._doing(f"connect with {driver.__name__} to", ""):
            self._fs, root = self._connect()
        if self._is_ssh:  # Nothing else ends the connection. A last save may still need it at exit.
            weakref.finalize(self._fs, self._fs.client.close).atexit = False
        self._root: str = root.rstrip("/")
        protocol = self._fs.protocol
        self._protocols = {protocol} if isinstance(protocol, str) else set(protocol)
        self._is_single_lane = bool(self._protocols & _SINGLE_LANE)
        self._one_reader = threading.RLock() if self._is_single_lane else nullcontext()
        self._is_s3fs = hasattr(type(self._fs), "call_s3")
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
        # FTP lists a file as if it were a folder that holds a file of the same name.
        if [*paths] == [f"{self._path(folder)}/{folder.rpartition('/')[2]}".strip("/")]:
            paths = paths if self.is_folder(folder) else {}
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
        size, paths = self._info(name)["size"], (self._path(name), self._path(new))
        self._lease.confirm()
        with self._doing("copy", name):  # On the server, and atomic there.
            if self._is_s3fs and size > _ONE_COPY:
                multipart.copy_in_s3(self._fs, *paths, size, self._lease.confirm)
            else:
                self._fs.cp_file(*paths)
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
        if self._has_one_connection and is_new:
            # A thread renews the lease, so the lease needs a connection of its own.
            self._lease_store = self._another_store()
            self._lease = Lease(self._lease_store)
        if self._has_one_connection and not self._is_ssh:  # FTP servers close one that is idle.
            with self._doing("connect to", ""):
                self._fs, _ = self._connect()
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
        path, part = self._path(name), multipart.part_size(size_hint)
        if self._is_s3fs and size_hint > 2 * part:
            multipart.upload_to_s3(self._fs, path, pieces, size_hint, self._lease.confirm)
            return
        file = self._fs.open(path, "wb", block_size=part, **self._write_options)
        # adlfs sends the blocks of one write together.
        batch = part * multipart.lanes_for(2 * part) if "az" in self._protocols else part
        parts = multipart.parts_of(pieces, batch)
        try:
            if self._is_single_lane:  # The parts may be read over the same connection.
                for data in parts:
                    file.write(data)
            else:  # Each write goes out while the next is being made.
                list(threads.ahead(file.write, parts, 1))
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


class _RemoteBlob(RangedBlob):
    """One version of a file. Once that is deleted or replaced, a read raises ``NotFoundError``.

    Most drivers fetch each range by name, so they would mix the bytes of two versions.
    """

    def __init__(self, store: RemoteStore, name: str) -> None:
        self._store, self._file_name = store, name
        with store._one_reader, store._doing("open", name):
            file, self._version = self._open()
            file.seek(0, os.SEEK_END)
            size = file.tell()
        self._idle = deque([file])  # An open file has one position, so each lane needs its own.
        # s3fs names the version in each request, so S3 itself refuses one that is out of date.
        self._may_mix = isinstance(file, AbstractBufferedFile) and "s3" not in store._protocols
        is_whole = isinstance(file, io.BytesIO)  # The driver has already fetched all of it.
        lanes = 1 if is_whole or store._is_single_lane else multipart.LANES
        super().__init__(store.locate(name), size, self._download_in_turn, lanes)

    def close(self) -> None:
        super().close()
        with self._store._one_reader, self._store._doing("close", self._file_name):
            while self._idle:
                self._idle.pop().close()

    def _open(self) -> tuple[Any, list[Any]]:
        store, name = self._store, self._file_name
        store._fs.invalidate_cache()
        file = store._at(name, partial(store._fs.open, mode="rb", cache_type="none"))
        info = file.details if isinstance(file, AbstractBufferedFile) else store._info(name)
        if isinstance(file, io.BytesIO):  # memory:// gives all readers one object.
            file = io.BytesIO(file.getvalue())
        return file, [info.get(key) for key in _VERSION]

    def _download_in_turn(self, offset: int, size: int) -> bytes:
        with self._store._one_reader:  # Other threads may be reading other files of the store.
            return self._download(offset, size)

    def _download(self, offset: int, size: int) -> bytes:
        try:
            with self._store._doing("read", self._file_name):
                file = self._idle_file()
                try:
                    file.seek(offset)
                    data: bytes = file.read(size)
                finally:
                    self._idle.append(file)
        except StorageError:
            self._check_version()
            raise
        if self._may_mix or len(data) != size:
            self._check_version()
        if len(data) != size:
            raise StorageError(f"The server of {self.name} sent {len(data)} bytes, not {size}.")
        return data

    def _idle_file(self) -> Any:
        with suppress(IndexError):
            return self._idle.pop()
        file, version = self._open()
        if version != self._version:
            file.close()
            raise self._replaced()
        return file

    def _check_version(self) -> None:
        now = self._store._info(self._file_name)
        if [now.get(key) for key in _VERSION] != self._version:
            raise self._replaced()

    def _replaced(self) -> NotFoundError:
        return NotFoundError(f"{self.name} was replaced while it was read. Read it again.")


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
