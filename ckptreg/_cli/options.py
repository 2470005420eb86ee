"""The options that commands share, and how their text becomes the library's arguments."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import wraps
from pathlib import Path
from typing import Any

import click

from ckptreg import ConfigError, read_policy

_OPTION = re.compile(r"\s*([A-Za-z_][\w-]*)\s*=\s*")
_NEXT_OPTION = re.compile(r"\s*(,(?=\s*[A-Za-z_][\w-]*\s*=)|,?\s*\Z)")


def _storage_options(
    context: click.Context, option: click.Parameter, path: str | None
) -> dict[str, Any] | None:
    """No message repeats the argument or the file's content, since either may be the secret."""
    if path is None:
        return None
    wanted = "--storage-options takes the path of a file that holds one JSON object"
    try:
        options = json.loads(Path(path).expanduser().read_bytes())
    except OSError as error:
        raise ConfigError(f"{wanted}: {error.strerror}.") from None
    except ValueError as error:
        raise ConfigError(f"{wanted}: see its line {getattr(error, 'lineno', 1)}.") from None
    if not isinstance(options, dict):
        raise ConfigError(f"{wanted}.")
    return options


# A file and not the values, which would show in the process list and the shell's history.
storage = click.option(
    "--storage-options",
    metavar="FILE",
    envvar="CKPTREG_STORAGE_OPTIONS",
    callback=_storage_options,
    help="A JSON file of fsspec's options, for URLs.",
)
key = click.option("--key", metavar="ENTRY", help="Where the weights are, such as model_ema.")
as_json = click.option("--json", "as_json", is_flag=True, help="Print the whole result as JSON.")
overwrite = click.option("--overwrite", is_flag=True, help="Replace the output if it exists.")
take_over = click.option(
    "--take-over",
    is_flag=True,
    help="Change a run at a URL that has no lease, stopping it if live.",
)


def plugins(command: Callable[..., Any]) -> Callable[..., Any]:
    """Two options that reach the command as one list, ``plugins``."""

    @click.option("--policy", metavar="FILE", multiple=True, help="A TOML file of plugins.")
    @click.option(
        "-p", "--plugin", metavar="PLUGIN", multiple=True, help="name, or name:key=value,key=value."
    )
    @wraps(command)
    def with_plugins(policy: Sequence[str], plugin: Sequence[str], **arguments: Any) -> Any:
        from_files = [spec for path in policy for spec in read_policy(path)]
        return command(plugins=[*from_files, *map(plugin_spec, plugin)], **arguments)

    return with_plugins


def plugin_spec(text: str) -> Any:
    """From ``name:key=value,key=value``, or from a JSON object such as the errors suggest."""
    if text.lstrip().startswith("{"):
        try:
            return json.loads(text)
        except json.JSONDecodeError as error:
            raise ConfigError(f"-p {text} is not valid JSON: {error}.") from error
    name, _, rest = text.partition(":")
    if re.search(r"[=,]", name):
        raise ConfigError(f"-p {text} should be name:key=value,key=value, with a -p for each name.")
    spec: dict[str, Any] = {"type": name.strip()}
    if not rest:
        return spec["type"]
    while rest.strip():
        if not (option := _OPTION.match(rest)):
            raise ConfigError(f"-p {text} has {rest!r} where key=value should be.")
        value, rest = _first_value(rest[option.end() :], text)
        if option[1] in spec:
            raise ConfigError(f"-p {text} gives {option[1]!r} twice.")
        spec[option[1]] = value
    return spec


def _first_value(rest: str, text: str) -> tuple[Any, str]:
    """The value at the start of ``rest``, and the options that follow it.

    A value is JSON if it can be. Otherwise it is text, up to the next option.
    """
    with suppress(json.JSONDecodeError):
        value, length = json.JSONDecoder().raw_decode(rest)
        if end := _NEXT_OPTION.match(rest, length):
            return value, rest[end.end() :]
    value, _, rest = _NEXT_OPTION.split(rest, maxsplit=1)
    # Taken for a regex, a list that lost its quotes to the shell would match nearly every key.
    if value.startswith(("[", "{", '"', "'")):
        raise ConfigError(
            f"-p {text}: {value} is not valid JSON. Put its strings in double quotes, and the "
            """whole in single ones: -p 'drop:patterns=["^head", "^neck"]'."""
        )
    if value in ("True", "False", "None"):
        raise ConfigError(f"-p {text}: write true, false or null, as in JSON.")
    return value, rest
