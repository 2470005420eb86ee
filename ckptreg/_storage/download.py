"""http(s) sources, downloaded once into torch hub's cache."""

from __future__ import annotations

import hashlib
import http.client
import re
import uuid
from contextlib import closing
from pathlib import Path
from urllib.error import HTTPError
from urllib.parse import quote, unquote, urlsplit

from ckptreg._errors import (
    ConfigError,
    CorruptCheckpointError,
    NotFoundError,
    StorageError,
    logger,
)
from ckptreg._formats import detect
from ckptreg._formats.blob import Blob
from ckptreg._secrets import scrub

# torch hub's `name-<sha256 prefix>.ext`, less the step counts and dates that look like one.
_HASH = re.compile(r"-(?!20[0-4]\d[01]\d[0-3]\d|0000\d*\.)([a-f0-9]{8,64})\.")


def open_url(url: str) -> Blob:
    """The file at a URL. Only one that parsed and verified is ever kept in the cache."""
    import torch.hub

    parts = urlsplit(url)
    if parts.username is not None:
        raise ConfigError(f"{url} has a user name in it. Download the file, and give its path.")
    name = re.sub(r"[^\w.\-+ ]", "_", unquote(parts.path).rpartition("/")[2])[-120:]
    found = _HASH.search(name) if parts.fragment != "nohash" else None
    expected = found.group(1) if found else ""
    # torch hub goes by name alone, which is safe only if the name says what the content is.
    folder = Path(torch.hub.get_dir()) / "checkpoints"
    if not expected:
        name = f"{hashlib.sha256(url.encode()).hexdigest()[:16]}_{name}"
    path = folder / name
    try:
        if not path.is_file() or not _has_hash(path, expected):
            folder.mkdir(parents=True, exist_ok=True)
            _download(url, path, expected)
        return _open(path, url)
    except HTTPError as error:
        error.close()
        kind = NotFoundError if error.code in (404, 410) else StorageError
        raise kind(f"Could not download {url}: {error}. Check the link.") from error
    except (OSError, http.client.HTTPException) as error:
        raise StorageError.of(f"Could not download {url}", error) from error


def _download(url: str, path: Path, expected: str) -> None:
    import torch.hub

    logger.info("Downloading %s to %s", scrub(url), path)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        torch.hub.download_url_to_file(quote(url, safe="%/:=&?~#+!$,;'@()*[]"), str(partial))
        with detect.parse(_open(partial, url)) as contents:
            contents.verify()
        if not _has_hash(partial, expected):
            raise CorruptCheckpointError(
                f"{url} does not have the SHA-256 hash {expected}... that its name promises. Try "
                "again; if that part of the name is not a hash, add #nohash to the URL."
            )
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _open(path: Path, url: str) -> Blob:
    return Blob(path.open("rb", buffering=0), scrub(url))


def _has_hash(path: Path, expected: str) -> bool:
    digest = hashlib.sha256()
    if expected:
        with closing(_open(path, "")) as blob:
            for chunk in blob.chunks(0, blob.size):
                digest.update(chunk)
    return digest.hexdigest().startswith(expected)
