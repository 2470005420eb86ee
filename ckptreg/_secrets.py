"""The one scrubber, which keeps credentials out of files, errors and logs.

Changing a value that is no credential would corrupt a user's data, so a value is hidden only on
evidence: its name, its place in a URL, a form that only credentials have, or its being one of the
run's own ``storage_options``.
"""

from __future__ import annotations

import copy
import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, TypeVar, cast

T = TypeVar("T")
HIDDEN = "***"

# Names are matched by their last words, in snake case. These mean a credential wherever they are.
_SERVICES = "aws|azure|comet|gh|github|gitlab|hf|hub|huggingface|mlflow|neptune|openai|s3|wandb"
_ALWAYS = re.compile(
    r"(^|_)(pass(word|wd|phrase)|secret(_id)?|credentials?|authorization|conn(ection)?_str(ing)?"
    rf"|(access|account|api|app|auth|private|secret|subscription|{_SERVICES})_?key(_id)?"
    rf"|(access|api|o?auth|bearer|bot|refresh|sas|security|session|slack|tracking|{_SERVICES})"
    r"_?token|webhook(_url)?)$"
)
# These also have innocent meanings, so they count only among the settings of a connection.
_IN_CONNECTION = re.compile(r"(^|_)(ak|auth|cookie|key|pass|pw|pwd|sas|sig|signature|sk|token)$")
_CONNECTION = re.compile(
    r"(^|_)(storage_options|backend_args|client_(args|kwargs)|init_kwargs|headers|login|auth"
    rf"|credentials?|oss|petrel|{_SERVICES})$"
)
# What stands in a credential's place and only says where to find it.
_REFERENCE = re.compile(
    r"|None|null|[Tt]rue|[Ff]alse|anon|browser|cache|cloud|google_default"
    r"|\S+\.(json|pem|conf)|\$\{.*\}|\{\{.*\}\}"
)
_RANDOM = re.compile(r"(?=.*\d)(?=.*[A-Za-z])[\w.~+/=-]{6,}|[\w.~+/=-]{20,}")
_UNMISTAKABLE = re.compile(
    r"\b(hf_[A-Za-z]{34}|gh[opsu]_[A-Za-z0-9]{36}|A[KS]IA[A-Z0-9]{16})\b"
    r"|-----BEGIN [A-Z ]*PRIVATE KEY-----[^'\"]*?-----END [A-Z ]*PRIVATE KEY-----"
)

# A password may hold an unescaped "/" or "@", but "host:8020/a@b" and "C:/a@b" have no password.
_URL_LOGIN = re.compile(
    r"(?<=://)(?P<user>[^\s/:@\['\"]*):"
    r"(?P<password>[^\s/'\"]*|(?<!/.:)(?!\d+/)[^\s@'\"]*)@"
)
_URL_TOKEN = re.compile(r"(?:(?<=http://)|(?<=https://))[^\s/:@'\"]+@")
_URL_QUERY = re.compile(r"(?<=[^\s'\"])\?[^\s'\")]\S*?(?=['\")\].,:;]{0,8}(\s|$))")
_URL_PARAMETER = re.compile(r"(?<=[?&#])(?P<name>[\w.-]+)=(?P<value>[^\s&#'\"]+)")

_STRING = r"""(?<!\\)'(?:[^'\\\n]|\\.)*'|(?<!\\)"(?:[^"\\\n]|\\.)*\""""
_SYNTAX = re.compile(
    rf"""
      (?P<key>{_STRING})(?:\s*:|\]\s*=)                   # 'name': and ['name'] =
    | (?P<string>{_STRING})
    | (?<![\w./?&-])(?P<name>--[\w.-]+\ (?!-|[\w.]+=[^\s=])|[\w.-]+\ *=|^\ *[\w.-]+:\ (?=\S+$))
      (?P<word>(?<!\ =)[^\s'",;()\[\]{{}}]+(?=[\s;]|$))?  # A value with no quotes.
    | (?P<open>(?:(?<=\w)\(|[(\[{{]))
    | (?P<close>[)\]}}])
    | ,
    """,
    re.VERBOSE | re.MULTILINE,
)


def scrub(text: object, options: Mapping[str, Any] | None = None) -> str:
    """Make text fit for an error or a log. Unlike stored data, it also loses every URL's query."""
    text = str(text)
    for secret in _secrets_in(options):
        text = _without(secret, text)
    start, mark, rest = text.partition("://")
    text = start + mark + _URL_QUERY.sub("", rest)
    return _Scrubber().text(_URL_TOKEN.sub("", _URL_LOGIN.sub("", text)))


def scrub_data(data: T, options: Mapping[str, Any] | None = None) -> T:
    """Make plain data, or the text of a config, fit to be stored in a checkpoint.

    Credentials become ``"***"``, and the log names each once. The argument is not changed, and
    whatever holds no credential is returned as the same object.
    """
    # A secret such as "test" may also be the name of a split, so only its own entry is hidden.
    known = [s for s in _secrets_in(options) if len(s) >= 10 or _RANDOM.fullmatch(s)]
    scrubber = _Scrubber(known)
    result = scrubber.data(data, _Place())
    for name, _ in scrubber.found:
        _log_once(name)
    return cast(T, result)


@dataclass(frozen=True)
class _Place:
    """Where a value stands: its name, and whether that is among a connection's settings."""

    name: str = ""
    in_connection: bool = False

    def child(self, name: str) -> _Place:
        outer = self.in_connection or bool(_CONNECTION.search(self.name))
        return _Place(_snake_case(name), outer)

    def holds_credential(self, value: str) -> bool:
        named = (
            _ALWAYS.search(self.name)
            or (self.in_connection and _IN_CONNECTION.search(self.name))
            or (self.name == "token" and _RANDOM.fullmatch(value))
        )
        return bool(named) and not _REFERENCE.fullmatch(value)


_CONNECTED = _Place(in_connection=True)


class _Scrubber:
    """Hides credentials, and lists in ``found`` the name and the value of each."""

    def __init__(self, known: list[str] | None = None) -> None:
        self._known = known or []
        self.found: list[tuple[str, str]] = []

    def data(self, value: Any, place: _Place) -> Any:
        if isinstance(value, str):
            return self._hide(value, place) if place.holds_credential(value) else self.text(value)
        if isinstance(value, bytes) and place.holds_credential(text := value.decode("latin-1")):
            return self._hide(text, place).encode()
        if type(value) is int and place.name.endswith("password"):
            return self._hide(str(value), place)
        if isinstance(value, Mapping):
            return self._mapping(value, place)
        if isinstance(value, list | tuple | set):
            return self._sequence(value, place)
        return value

    def _mapping(self, value: Mapping[Any, Any], place: _Place) -> Any:
        # A vocabulary has the word "password" too, and its number is no credential.
        is_vocabulary = len(value) > 1 and all(isinstance(v, int | float) for v in value.values())
        items = [
            (self.data(k, _Place()), v if is_vocabulary else self.data(v, place.child(str(k))))
            for k, v in value.items()
        ]
        if all(k is key and v is value[key] for (k, v), key in zip(items, value, strict=True)):
            return value
        result = copy.copy(value) if isinstance(value, dict) else {}
        result.clear()
        for key, item in items:
            result[key] = item
        return result

    def _sequence(self, value: Any, place: _Place) -> Any:
        items, here = [], place
        for item in value:
            items.append(self.data(item, here))
            is_flag = isinstance(item, str) and re.fullmatch(r"--[\w.-]+", item)  # As in sys.argv.
            here = place.child(item) if is_flag else place
        if all(new is old for new, old in zip(items, value, strict=True)):
            return value
        return getattr(value, "_make", type(value))(items)

    def text(self, original: str) -> str:
        text = self._assignments(original) if re.search("[=:]|--", original) else original
        if "://" in text:
            text = _URL_LOGIN.sub(lambda m: f"{m['user']}:{self._hide(m['password'])}@", text)
            text = _URL_TOKEN.sub(lambda m: f"{self._hide(m[0][:-1])}@", text)
            text = _URL_PARAMETER.sub(self._parameter, text)
        text = _UNMISTAKABLE.sub(lambda m: self._hide(m[0]), text)
        for secret in self._known:
            if (shorter := _without(secret, text)) != text:
                text = shorter
                self._hide(secret)
        return original if text == original else text

    def _parameter(self, match: re.Match[str]) -> str:
        place = _CONNECTED.child(match["name"])
        if not place.holds_credential(match["value"]):
            return match[0]
        return f"{match['name']}={self._hide(match['value'], place)}"

    def _assignments(self, text: str) -> str:
        """Hide the values of credentials' names in Python, JSON, YAML or a command line."""
        # For each open bracket: the place of what it opened, and that of an item with no name.
        brackets = [(_Place(), _Place())]
        place = _Place()

        def visit(match: re.Match[str]) -> str:
            nonlocal place
            if match["string"]:
                quote = match[0][0]
                return f"{quote}{self.data(match[0][1:-1], place)}{quote}"
            if match["key"] or match["name"]:
                place = brackets[-1][0].child(match["key"] or match["name"])
                # Within brackets, a word with no quotes is a variable's name.
                if match["word"] and len(brackets) == 1 and place.holds_credential(match["word"]):
                    return match["name"] + self._hide(match["word"], place)
            elif match["open"]:
                is_call = match[0] == "(" and text[match.start() - 1 : match.start()].isalnum()
                brackets.append((place, _Place() if is_call else place))
                place = brackets[-1][1]
            else:
                if match["close"] and len(brackets) > 1:
                    brackets.pop()
                place = brackets[-1][1]
            return match[0]

        return _SYNTAX.sub(visit, text)

    def _hide(self, value: str, place: _Place = _CONNECTED) -> str:
        if value != HIDDEN:
            self.found.append((place.name, value))
        return HIDDEN


def _secrets_in(options: Mapping[str, Any] | None) -> list[str]:
    """The credentials among a store's options, longest first, since one may contain another."""
    scrubber = _Scrubber()
    scrubber.data(options, _CONNECTED)
    # A driver may quote only the key in a connection string, or the token after "Bearer".
    for _, secret in list(scrubber.found):
        scrubber.text(secret)
    found = {secret for _, secret in scrubber.found}
    found |= {re.sub("^(Bearer|Basic) ", "", secret) for secret in found}
    return sorted(filter(None, found), key=len, reverse=True)


def _without(secret: str, text: str) -> str:
    if secret not in text or len(secret) >= 16:
        return text.replace(secret, HIDDEN)
    return re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", HIDDEN, text)


@lru_cache(4096)
def _snake_case(name: str) -> str:
    return "_".join(re.findall(r"[A-Z]+\d*(?![a-z])|[A-Z]?[a-z\d]+", name)).lower()


@lru_cache(256)
def _log_once(name: str) -> None:
    what = f"The value of {name!r}" if name else "Part of a text"
    logging.getLogger("ckptreg").warning("%s is a credential, and is stored as %s.", what, HIDDEN)
