"""A sealed folder: another program's files, and a manifest that lists them with their checksums."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import PureWindowsPath

from zlib_ng.zlib_ng import crc32

from ckptreg._errors import NotFoundError
from ckptreg._formats.blob import Blob, LazyRecord, Record
from ckptreg._formats.contents import Contents, reading
from ckptreg._formats.limits import MalformedError
from ckptreg._formats.sharded import MANIFEST, same_bytes

FORMAT = "folder"

# Each file's path in the folder, with its size and CRC-32. An empty subfolder's path ends in "/".
Table = dict[str, tuple[int, int]]
# Opens a file by its path in the folder, or raises `NotFoundError`.
OpenFile = Callable[[str], Blob]


def size_and_checksum(blob: Blob) -> tuple[int, int]:
    """A file's row in the table."""
    buffer, crc = memoryview(bytearray(blob.chunk_size)), 0
    for start in range(0, blob.size, len(buffer)):
        piece = buffer[: blob.size - start]
        blob.read_into(start, piece)
        crc = crc32(piece, crc)
    return blob.size, crc


def stays_inside(path: str) -> bool:
    """Whether a relative path names something in its folder, on every platform."""
    parts = path.removesuffix("/").split("/")
    return not ({"", ".", ".."} & {*parts} or "\\" in path or PureWindowsPath(path).drive)


def with_files(manifest: Contents, open_file: OpenFile) -> Contents:
    """Give a manifest the files that it lists, if it lists any. None of them is opened yet."""
    header = manifest.data.get("ckptreg") if isinstance(manifest.data, dict) else None
    if not (isinstance(header, dict) and header.get("format") == 2 and "files" in header):
        return manifest
    try:
        with reading(manifest.name):
            for path, (size, crc) in header["files"].items():
                if not stays_inside(path):
                    raise MalformedError(f"its manifest lists {path!r}, which is outside it")
                manifest.folder[path] = _listed_file(manifest.blob, open_file, path, int(size), crc)
    except BaseException:
        manifest.close()
        raise
    manifest.format, manifest.records = FORMAT, [*manifest.records, *manifest.folder.values()]
    return manifest


def has_modules(manifest: Contents) -> bool:
    """Whether the state that was saved beside the framework's files has a module in it."""
    with reading(manifest.name):
        return bool(manifest.data["ckptreg"]["state"].get("modules"))


def _listed_file(manifest: Blob, open_file: OpenFile, path: str, size: int, crc: int) -> Record:
    """One of a sealed folder's files. It is open only while it is read, since they may be many."""

    def damage(what: str) -> Exception:
        # If the manifest has gone or changed too, a live writer has pruned or replaced the folder.
        with closing(open_file(MANIFEST)) as now:
            if not same_bytes(now, manifest):
                return NotFoundError(f"{manifest.name} was replaced while it was read.")
        return MalformedError(f"its file {path!r} {what}")

    def chunks() -> Iterator[bytes]:
        if path.endswith("/"):
            return
        try:
            blob = open_file(path)
        except NotFoundError:
            raise damage("is missing") from None
        with closing(blob):
            if blob.size != size:
                raise damage(f"has {blob.size:,} bytes instead of {size:,}")
            found = 0
            for piece in blob.chunks(0, size):
                found = crc32(piece, found)
                yield piece
        if found != crc:
            raise damage("fails its checksum")

    return LazyRecord(manifest, size, chunks)
