"""http(s) sources, kept in torch hub's cache and fetched again only when they change."""

from __future__ import annotations

import hashlib
import json
import re
import socket
import ssl
import uuid
from contextlib import closing
from email.utils import parsedate_to_datetime
from pathlib import Path
from urllib.parse import unquote, urlsplit

import requests
from zlib_ng import zlib_ng

from ckptreg._errors import (
    CorruptCheckpointError,
    NotFoundError,
    StorageError,
    logger,
    storage_error,
    warn,
)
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
        is_cached = self._path.exists()
        self._damaged = is_cached and not self._is_sound()
        if not is_cached or self._damaged:
            self._fetch()
        elif not self._hash:
            try:
                self._fetch()
            except OSError as error:
                if self._outdated:
                    raise
                offline = isinstance(error, requests.ConnectionError | requests.Timeout)
                (logger.warning if offline else warn)(
                    f"{self.explained(error)} Using the copy in {self._path}, which may be older."
                )
        return self._open(self._path)

    def explained(self, error: OSError) -> StorageError:
        what = f"Could not download {self._shown}"
        if isinstance(error, requests.HTTPError) and error.response is not None:
            status = error.response.status_code
            kind = NotFoundError if status in (404, 410) else StorageError
            result = kind(f"{what}: HTTP {status} {error.response.reason}. Check the link.")
        else:
            result = storage_error(what, error)
        if self._damaged:
            return type(result)(f"{result} The copy in {self._path} is damaged, and of no use.")
        return result

    def _is_sound(self) -> bool:
        if self._hash:
            return self._digest(self._path).startswith(self._hash)
        try:
            version, digest = json.loads(self._record.read_bytes())
        except (FileNotFoundError, ValueError, TypeError):
            try:
                self._verify(self._path)  # Only the file's own checksums can speak for it.
            except CorruptCheckpointError:
                return False
            return True
        is_sound = bool(digest == self._digest(self._path))
        self._version = version if is_sound else None
        return is_sound

    def _fetch(self) -> None:
        """Download the file, unless the cached one is still the server's."""
        timeout = socket.getdefaulttimeout() or _TIMEOUT
        with requests.Session() as session:
            session.headers["Accept-Encoding"] = "identity"
            # The system's certificates, which include a company's own, and not only certifi's.
            session.verify = ssl.get_default_verify_paths().cafile or True
            if self._version:
                head = session.head(self._url, timeout=timeout, allow_redirects=True)
                if head.ok and self._is_current(head):
                    return
            # A signed URL refuses HEAD, so the version is compared here too, before the body.
            with session.get(self._url, timeout=timeout, stream=True) as response:
                response.raise_for_status()
                if not self._is_current(response):
                    self._store(response)

    def _is_current(self, response: requests.Response) -> bool:
        current = self._version is not None and _version_of(response) == self._version
        self._outdated = self._version is not None and not current
        return current

    def _store(self, response: requests.Response) -> None:
        logger.info("Downloading %s to %s", self._shown, self._path)
        self._path.parent.mkdir(parents=True, exist_ok=True)
        partial = self._path.with_name(f".{uuid.uuid4().hex}.partial")
        try:
            self._receive(response, partial)
            self._verify(partial)
            digest = self._digest(partial)
            if not digest.startswith(self._hash):
                raise CorruptCheckpointError(
                    f"{self._shown} does not have the SHA-256 hash {self._hash}... that its name "
                    "promises. Try again; if that part of the name is not a hash, add #nohash to "
                    "the URL."
                )
            self._record.unlink(missing_ok=True)
            partial.replace(self._path)
            if not self._hash:
                self._record.write_text(json.dumps([_version_of(response), digest]))
        finally:
            partial.unlink(missing_ok=True)

    def _receive(self, response: requests.Response, path: Path) -> None:
        from rich.console import Console
        from rich.progress import Progress

        length = response.headers.get("Content-Length", "")
        bar = Progress(console=Console(stderr=True), redirect_stdout=False, redirect_stderr=False)
        with bar, path.open("wb") as file:
            task = bar.add_task("Downloading", total=int(length) if length.isdecimal() else None)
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

    def _digest(self, path: Path) -> str:
        """The SHA-256 if the name promises one, and otherwise the much faster CRC-32."""
        sha256, crc32 = hashlib.sha256(), 0
        with closing(self._open(path)) as blob:
            for chunk in blob.chunks(0, blob.size):
                if self._hash:
                    sha256.update(chunk)
                crc32 = zlib_ng.crc32(chunk, crc32)
        return sha256.hexdigest() if self._hash else f"{crc32:08x}"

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
