"""The options that remap plugins share: regexes for keys, their inverses, and purposes."""

from __future__ import annotations

import re
from collections.abc import Sequence

from ckptreg._errors import suggestion
from ckptreg._policy.weights import PURPOSES, Purpose

# One piece of a regex that can be inverted. A bare dot is taken for the dot that users mean by it.
_PIECE = re.compile(
    r"""(?P<lookaround> \(\?<?[=!] (?:\\.|[^()\\])* \) | \\b )
      | \( (?:\?P<(?P<name>\w+)>)? (?P<group> (?!\?) (?:\\.|[^()\\]|\(\?:(?:\\.|[^()\\])*\))* ) \)
      | \\(?P<escaped>\W) | (?P<plain>[^\\()\[\]{}*+?|^$])""",
    re.VERBOSE,
)
_REFERENCE = re.compile(r"\\(\d\d?)|\\g<(\w+)>|\\?(.)")


def listed(values: Sequence[str]) -> list[str]:
    return [values] if isinstance(values, str) else list(values)


def purposes(when: Sequence[Purpose]) -> list[str]:
    for purpose in listed(when):
        if purpose not in PURPOSES:
            raise ValueError(f"when has no {purpose!r}. {suggestion(str(purpose), PURPOSES)}")
    return listed(when)


def compiled(pattern: str, *replacements: str) -> re.Pattern[str]:
    try:
        regex = re.compile(pattern)
        for replacement in replacements:
            regex.sub(replacement, "")  # Fails now on a reference to a group that is not there.
    except (re.error, IndexError) as error:
        raise ValueError(f"the regex {pattern!r} cannot be used: {error}.") from error
    return regex


def as_replacement(text: str) -> str:
    """The replacement that stands for exactly this text."""
    return text.replace("\\", "\\\\")


def inverted(regex: re.Pattern[str], replacement: str) -> tuple[str, str]:
    """The regex and the replacement that undo ``regex.sub(replacement, key)``.

    Raises:
        ValueError: The new key does not show what the old one was.
    """
    start, body, end = re.fullmatch(r"(?s)(\^?)(.*?)(\$?)", regex.pattern).groups()  # type: ignore[union-attr]
    problem = f"the rule from {regex.pattern!r} to {replacement!r}"
    groups: list[str] = []
    back, position = "", 0
    while position < len(body):
        if not (piece := _PIECE.match(body, position)):
            raise ValueError(f"{problem} matches text that it does not keep in a group")
        if piece["group"] is not None:
            groups.append(piece["group"])
            back += rf"\g<g{len(groups)}>"
        elif not piece["lookaround"]:
            back += as_replacement(piece["escaped"] or piece["plain"])
        position = piece.end()
    pattern, used = "", set()
    for number, name, character in _REFERENCE.findall(replacement):
        if character:
            pattern += re.escape(character)
        elif (index := regex.groupindex.get(name) or int(number or name)) == 0:
            raise ValueError(f"{problem} repeats its whole match; use a group instead")
        else:
            pattern += f"(?P=g{index})" if index in used else f"(?P<g{index}>{groups[index - 1]})"
            used.add(index)
    if len(used) < len(groups):
        raise ValueError(f"{problem} leaves out one of its groups")
    if not (start or pattern or end):
        raise ValueError(f"{problem} removes text, and does not say from where; add ^ or $")
    return start + pattern + end, back
