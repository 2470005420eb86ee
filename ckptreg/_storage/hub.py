"""``hf://owner/name@revision/path``: a model on the Hugging Face Hub, through its own cache."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from ckptreg._errors import ConfigError, NotFoundError, StorageError, storage_error
from ckptreg._formats import pretrained
from ckptreg._formats.blob import Blob
from ckptreg._formats.contents import Contents

# The spelling is that of the Hub's own file system for fsspec.
_SOURCE = re.compile(
    r"hf://(?:(?P<kind>model|dataset|space)s/)?(?P<repository>[^/@]+/[^/@]+)"
    r"(?:@(?P<revision>refs/(?:pr|convert)/[^/]+|[^/]+))?(?:/(?P<path>.*))?"
)


def is_on_hub(source: str) -> bool:
    """Whether this names a repository. The Hub's buckets are an object store like any other."""
    return source.startswith("hf://") and not source.startswith("hf://buckets/")


def open_on_hub(source: str, options: Mapping[str, Any] | None) -> Contents:
    """Parse the file that a source names, or else the weights in the folder that it names."""
    match = _SOURCE.fullmatch(source.rstrip("/"))
    if not match or ".." in source.split("/"):
        raise ConfigError(
            f"{source} is not the name of a model. Write hf://owner/name, and if needed "
            "@revision and /path after it."
        )
    repository, path = _Repository(match, options or {}), match["path"] or ""

    def files_in(folder: str) -> pretrained.OpenFile:
        return lambda name: repository.open(posixpath.join(folder, name))

    try:
        try:
            blob = repository.open(path) if path else None
        except NotFoundError:  # Then it may be a folder, such as a pipeline's `unet`.
            blob = None
        if blob:
            folder, name = posixpath.split(path)
            return pretrained.parse(name, blob, files_in(folder))
        if contents := pretrained.open_folder(source, files_in(path)):
            return contents
    except _NoRepositoryError as error:
        raise NotFoundError(
            f"{source} does not exist, or is private or gated. Check its name and revision. To "
            "sign in, set HF_TOKEN."
        ) from error.__cause__
    if repository.unreachable:
        raise StorageError(
            f"{source} is not in the cache, and the Hub cannot be reached or refuses it. Check the "
            "name, the connection, HF_TOKEN and HF_HUB_OFFLINE."
        ) from repository.unreachable
    raise NotFoundError(
        f"{source} is neither a file nor a folder with weights by a usual name, such as "
        f"{pretrained.WEIGHTS[0]}. Name the file: hf://{match['repository']}/FILE."
    )


class _NoRepositoryError(Exception):
    """Unlike a missing file, this ends the search through the usual names."""


class _Repository:
    """Downloads single files. It lists nothing, so a model in the cache also opens offline."""

    def __init__(self, source: re.Match[str], options: Mapping[str, Any]) -> None:
        self._name = source.string[: source.start("path") - 1] if source["path"] else source.string
        self._arguments: dict[str, Any] = {
            "repo_id": source["repository"],
            "repo_type": source["kind"],
            "revision": source["revision"] and unquote(source["revision"]),
        }
        # One call's options serve all its URLs, and another service's token must not go to the Hub.
        if str(options.get("token")).startswith("hf_"):
            self._arguments["token"] = options["token"]
        self.unreachable: Exception | None = None

    def open(self, path: str) -> Blob:
        name = f"{self._name}/{path}"
        try:
            from huggingface_hub import errors, hf_hub_download
        except ImportError as error:
            raise ConfigError(
                f"Reading {self._name} needs a package that is missing: {error}. Install "
                "ckptreg's hub extra."
            ) from error
        try:
            file = Path(hf_hub_download(filename=path, **self._arguments))
            blob = Blob(file.open("rb", buffering=0), name)
        except IsADirectoryError as error:  # The client finds a folder in its cache too.
            raise NotFoundError(f"{name} is not a file.") from error
        except errors.EntryNotFoundError as error:
            if isinstance(error, errors.LocalEntryNotFoundError):
                # Without this, each further name would wait for the connection to fail again.
                self.unreachable, self._arguments["local_files_only"] = error, True
            raise NotFoundError(f"{name} does not exist.") from error
        except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError) as error:
            raise _NoRepositoryError from error
        except errors.HFValidationError as error:
            raise ConfigError(f"{self._name} is not the name of a model. {error}") from error
        except Exception as error:  # The Hub's client lets its HTTP library's errors through.
            raise storage_error(f"Could not download {name}", error) from error
        # The cache's folder is named for the commit. All further files come from that one, even
        # if the branch moves on between two shards.
        self._arguments["revision"] = file.parents[path.count("/")].name
        return blob
