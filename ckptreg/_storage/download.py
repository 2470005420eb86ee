"""http(s) sources, kept in torch hub's cache and fetched again only when they change."""

from __future__ import annotations

import hashlib
import json
import re
import socket
import ssl
import uuid
from contextlib import ExitStack, closing
from email.utils import parsedate_to_datetime
from pathlib import Path
from urllib.parse import unquote, urlsplit

import requests
from zlib_ng import zlib_ng

from ckptreg._errors import CorruptCheckpointError, NotFoundError, StorageError, logger, warn
from ckptreg._formats import detect
from ckptreg._formats.blob import Blob
from ckptreg._secrets import scrub

# torch hub's `name-<sha256 prefix>.ext`, less the step counts and dates that look like one.
_HASH = re.compile(r"-(?!20[0-4]\d[01]\d[0-3]\d|0000\d*\.)([a-f0-9]{8,64})\.")
_TIMEOUT = 30.0  # Seconds without a byte, unless the program has set a default for all sockets.


def open_url(url: str) -> Blob:
    """The file at a URL. Only one that parsed and verified is ever kept in the cache."""
    download = _Download(url)
    try:
        return download.open()
    except OSError as error:  # This includes every error of requests.
        # The cause is left off, since a traceback would print the URL with any secret in it.
        raise download.explained(error) from None


class _Download:
    """A URL, its file in the cache, and beside that a record of its version and checksum."""

    def __init__(self, url: str) -> None:
        import torch.hub

        self._url, self._shown, parts = url, scrub(url), urlsplit(url)
        name = re.sub(r"[^\w.\-+ ]", "_", unquote(parts.path).rpartition("/")[2])[-120:]
        found = _HASH.search(name) if parts.fragment != "nohash" else None
        self._hash = found.group(1) if found else ""
        # torch hub goes by name alone, which is safe only if the name says what the content is.
        if not self._hash:
            name = f"{hashlib.sha256(url.encode()).hexdigest()[:16]}_{name}"
        self._path = Path(torch.hub.get_dir(), "checkpoints", name)
        self._record = self._path.with_name(f".{name}.json")
        self._version: str | None = None  # That of the cached file, if the server named one.
        self._outdated = self._damaged = False

    def open(self) -> Blob:
        cached = self._cached()
        if cached and self._hash:
            return cached
        with ExitStack() as stack:
            if cached:
                stack.callback(cached.close)
            try:
                fresh = self._fetch()
            except OSError as error:
                if cached is None or self._outdated:
                    raise
                offline = isinstance(error, requests.ConnectionError | requests.Timeout)
                (logger.warning if offline else warn)(
                    f"{self.explained(error)} Using the copy in {self._path}, which may be older."
                )
                fresh = None
            if fresh:
                return fresh
            assert cached is not None
            stack.pop_all()
            return cached

    def explained(self, error: OSError) -> StorageError:
        what = f"Could not download {self._shown}"
        if isinstance(error, requests.HTTPError) and error.response is not None:
            status = error.response.status_code
            kind = NotFoundError if status in (404, 410) else StorageError
            result = kind(f"{what}: HTTP {status} {error.response.reason}. Check the link.")
        else:
            result = StorageError.of(what, error)
        if self._damaged:
            return type(result)(f"{result} The copy in {self._path} is damaged, and of no use.")
        return result

    def _cached(self) -> Blob | None:
        """The cached file if it is sound. It is open, so another process cannot replace it."""
        try:
            blob = self._open(self._path)
        except FileNotFoundError:
            return None
        with ExitStack() as stack:
            stack.callback(blob.close)
            self._damaged = not self._is_sound(blob)
            if self._damaged:
                return None
            stack.pop_all()
        return blob

    def _is_sound(self, blob: Blob) -> bool:
        if self._hash:
            return _sha256(blob).startswith(self._hash)
        try:
            record = json.loads(self._record.read_bytes())
            version, checksum = record["version"], record["crc32"]
        except (FileNotFoundError, ValueError, LookupError, TypeError):
            version = checksum = None
        if checksum is None:  # With no record, only the file's own checksums can speak for it.
            try:
                self._verify(self._path)
            except CorruptCheckpointError:
                return False
        elif checksum != _crc32(blob):
            return False
        self._version = version
        return True

    def _fetch(self) -> Blob | None:
        """Download the file, or return None if the cached one is still the server's."""
        timeout = socket.getdefaulttimeout() or _TIMEOUT
        with requests.Session() as session:
            session.headers["Accept-Encoding"] = "identity"
            # The system's certificates, which include a company's own, and not only certifi's.
            session.verify = ssl.get_default_verify_paths().cafile or True
            if self._version:
                head = session.head(self._url, timeout=timeout, allow_redirects=True)
                if head.ok and self._is_current(head):
                    return None
            # A signed URL refuses HEAD, so the version is compared here too, before the body.
            with session.get(self._url, timeout=timeout, stream=True) as response:
                response.raise_for_status()
                return None if self._is_current(response) else self._store(response)

    def _is_current(self, response: requests.Response) -> bool:
        current = self._version is not None and _version_of(response) == self._version
        self._outdated = self._version is not None and not current
        return current

    def _store(self, response: requests.Response) -> Blob:
        logger.info("Downloading %s to %s", self._shown, self._path)
        self._path.parent.mkdir(parents=True, exist_ok=True)
        partial = self._path.with_name(f".{uuid.uuid4().hex}.partial")
        try:
            self._receive(response, partial)
            self._verify(partial)
            with closing(self._open(partial)) as blob:
                if self._hash and not _sha256(blob).startswith(self._hash):
                    raise CorruptCheckpointError(
                        f"{self._shown} does not have the SHA-256 hash {self._hash}... that its "
                        "name promises. Try again; if that part of the name is not a hash, add "
                        "#nohash to the URL."
                    )
                record = {"version": _version_of(response), "crc32": _crc32(blob)}
            self._record.unlink(missing_ok=True)
            partial.replace(self._path)
            if not self._hash:
                self._record.write_text(json.dumps(record))
        finally:
            partial.unlink(missing_ok=True)
        return self._open(self._path)

    def _receive(self, response: requests.Response, path: Path) -> None:
        from rich import progress
        from rich.console import Console

        length = response.headers.get("Content-Length", "")
        bar = progress.Progress(
            progress.BarColumn(),
            progress.TaskProgressColumn(),
            progress.DownloadColumn(),
            progress.TransferSpeedColumn(),
            console=Console(stderr=True),
            redirect_stdout=False,
            redirect_stderr=False,
        )
        with bar, path.open("wb") as file:
            task = bar.add_task("", total=int(length) if length.isdecimal() else None)
            try:
                for chunk in response.iter_content(2**20):
                    bar.advance(task, file.write(chunk))
            except requests.exceptions.ChunkedEncodingError:
                raise CorruptCheckpointError(
                    f"The download of {self._shown} was cut short. Try again."
                ) from None

    def _verify(self, path: Path) -> None:
        with detect.parse(self._open(path)) as contents:
            contents.verify()

    def _open(self, path: Path) -> Blob:
        return Blob(path.open("rb", buffering=0), self._shown)


def _version_of(response: requests.Response) -> str | None:
    """What changes whenever the content does, or None if the server sends no such thing."""
    headers = response.headers
    if tag := headers.get("ETag"):
        return tag
    try:
        modified, now = (parsedate_to_datetime(headers[key]) for key in ("Last-Modified", "Date"))
        # Dates are in whole seconds, so a file that is new could change again under the same one.
        settled = (now - modified).total_seconds() > 1
    except (KeyError, ValueError, TypeError):
        return None
    return f"{modified.isoformat()} {headers.get('Content-Length')}" if settled else None


def _sha256(blob: Blob) -> str:
    digest = hashlib.sha256()
    for chunk in blob.chunks(0, blob.size):
        digest.update(chunk)
    return digest.hexdigest()


def _crc32(blob: Blob) -> int:
    checksum = 0
    for chunk in blob.chunks(0, blob.size):
        checksum = zlib_ng.crc32(chunk, checksum)
    return checksum
