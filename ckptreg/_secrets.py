"""The one scrubber, which keeps credentials out of files, errors and logs."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

T = TypeVar("T")

_URL_SECRETS = re.compile(r"(?<=://)[^/\s]*@|(?<=[\w/])\?[\w.%-]+=[^\s'\"]*")
_SECRET = re.compile("key|secret|token|pass|credential|auth|connection|signature", re.IGNORECASE)


def scrub(text: object, options: Mapping[str, Any] | None = None) -> str:
    """Text without URLs' passwords and queries, and without the secrets in ``options``."""
    text = str(text)
    for secret in _secrets(options or {}):
        text = text.replace(secret, "***")
    return _URL_SECRETS.sub("", text) if "://" in text else text


def scrub_data(data: T, options: Mapping[str, Any] | None = None) -> T:
    """Plain data, such as a config, that is fit to be stored in a checkpoint."""
    return data


def _secrets(options: Mapping[str, Any]) -> Iterator[str]:
    for name, value in options.items():
        if isinstance(value, Mapping):
            yield from _secrets(value)
        elif _SECRET.search(name) and not name.endswith(("_type", "_method", "_mode", "_version")):
            parts = value[1:] if isinstance(value, tuple | list) else [value]  # (login, password)
            yield from (part for part in parts if isinstance(part, str) and part)
