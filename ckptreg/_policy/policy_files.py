"""A list of plugins, kept in a TOML file."""

from __future__ import annotations

import os
import re
import sys
from pathlib import Path
from typing import Any

from ckptreg._errors import CheckpointError, ConfigError, storage_error
from ckptreg._policy.specs import build

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_TABLE = re.compile(r"\s*\[\[\s*plugins\s*\]\]")


def read_policy(path: str | os.PathLike[str]) -> list[Any]:
    """Read the ``[[plugins]]`` tables of a TOML file, and check that each plugin can be built.

    Args:
        path: The file.

    Returns:
        A list for ``plugins=``.

    Raises:
        StorageError: The file cannot be read.
        ConfigError: It is no such TOML, or a plugin's name or options are wrong.
        PluginError: A plugin cannot be imported or built.
    """
    try:
        text = Path(path).expanduser().read_text(encoding="utf-8-sig")
        policy = tomllib.loads(text)
    except OSError as error:
        raise storage_error(f"Could not read the policy {path}", error) from error
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{path}, line {line}, is not UTF-8 text. Save it as UTF-8.") from error
    except tomllib.TOMLDecodeError as error:
        raise ConfigError(f"{path} is not valid TOML: {error}.") from error
    plugins = policy.pop("plugins", None)
    if policy or not isinstance(plugins, list):
        found = f"has {next(iter(policy))!r} at its top level" if policy else "lists no plugins"
        raise ConfigError(f'{path} {found}. Start each with [[plugins]], then type = "its name".')
    for place, plugin in zip(_places(text, len(plugins)), plugins, strict=True):
        try:
            build(plugin if isinstance(plugin, dict) else {"type": plugin})
        except CheckpointError as error:
            raise type(error)(f"{path}, {place}: {error}") from error
    return plugins


def _places(text: str, count: int) -> list[str]:
    """Where each plugin is. The parser keeps no lines, and an inline list has none to find."""
    lines = [n for n, line in enumerate(text.split("\n"), start=1) if _TABLE.match(line)]
    where = [f" (line {line})" for line in lines] if len(lines) == count else [""] * count
    return [f"plugin {position}{line}" for position, line in enumerate(where, start=1)]
