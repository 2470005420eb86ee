"""A list of plugins, kept in a TOML file."""

from __future__ import annotations

import os
import sys
from pathlib import Path
from typing import Any

from ckptreg._errors import CheckpointError, ConfigError, StorageError
from ckptreg._policy.specs import build

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib


def read_policy(path: str | os.PathLike[str]) -> list[Any]:
    """The ``[[plugins]]`` tables of a TOML file, checked, as a list for ``plugins=``."""
    try:
        policy = tomllib.loads(Path(path).expanduser().read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise StorageError.of(f"Could not read the policy {path}", error) from error
    except UnicodeDecodeError as error:
        raise ConfigError(
            f"{path} is not UTF-8 text, at byte {error.start}. Save it so."
        ) from error
    except tomllib.TOMLDecodeError as error:
        raise ConfigError(f"{path} is not valid TOML: {error}.") from error
    plugins = policy.pop("plugins", None)
    if policy or not isinstance(plugins, list):
        found = f"has {next(iter(policy))!r} at its top level" if policy else "lists no plugins"
        raise ConfigError(f'{path} {found}. Start each with [[plugins]], then type = "its name".')
    for position, plugin in enumerate(plugins, start=1):
        try:
            build(plugin if isinstance(plugin, str | dict) else {"value": plugin})
        except CheckpointError as error:
            raise type(error)(f"{path}, plugin {position}: {error}") from error
    return plugins
