"""What a run directory's files are called, and what their entries are called."""

from __future__ import annotations

import re
import string
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Literal, NamedTuple

from ckptreg._errors import ConfigError

Role = Literal["numbered", "latest", "best"]


class Match(NamedTuple):
    """What a file's name says about it."""

    role: Role
    step: int | None = None


@dataclass(frozen=True)
class Layout:
    """The names in a run directory, used both to write files and to find them.

    Attributes:
        numbered: A format string with ``{step}``, such as ``"epoch_{step:03d}.pth"``.
        first_step: Where a fresh run starts.
        latest: The name that follows the newest checkpoint, if any.
        latest_kind: A relative symlink (a copy where links fail), a file of its own, or a text
            file that holds the checkpoint's path. A pointer's name may be an absolute path.
        best: The name of the best checkpoint, if any. It may hold ``{step}``. With ``{metric}``
            each tracked score has its own; without, it follows the first.
        best_kind: A relative symlink, or a file of its own.
        best_omits: Entries that a best file of its own leaves out.
        keys: The file's key for each name in the state that goes by another one.
        step_key: The file's key for the step, or a path of nested keys.
        key_prefix: Put before the keys of the main weights.
    """

    numbered: str = "step_{step}.pth"
    first_step: int = 0
    latest: str | None = "latest.pth"
    latest_kind: Literal["link", "file", "pointer"] = "link"
    best: str | None = "best.pth"
    best_kind: Literal["link", "file"] = "link"
    best_omits: tuple[str, ...] = ()
    keys: Mapping[str, str] = field(default_factory=dict, hash=False)
    step_key: str | tuple[str, ...] | None = None
    key_prefix: str = ""

    def __post_init__(self) -> None:
        _check_name("numbered", self.numbered, allowed={"step"}, required={"step"})
        if self.latest is not None and self.latest_kind != "pointer":
            _check_name("latest", self.latest, allowed=set(), required=set())
        if self.best is not None:
            _check_name("best", self.best, allowed={"step", "metric"}, required=set())
        if self.latest_kind not in ("link", "file", "pointer"):
            raise ConfigError("A layout's latest_kind must be 'link', 'file' or 'pointer'.")
        if self.best_kind not in ("link", "file"):
            raise ConfigError("A layout's best_kind must be 'link' or 'file'.")
        if self.latest is not None and self.latest == self.best:
            raise ConfigError(f"A layout's latest and best cannot both be {self.best!r}.")
        if len(set(self.keys.values())) < len(self.keys):
            raise ConfigError(f"A layout's keys must differ from each other: {self.keys!r}.")
        if any(self.match(self.name(step)) != ("numbered", step) for step in (1, 12345)):
            raise ConfigError(f"A layout's numbered must give plain digits, not {self.numbered!r}.")
        object.__setattr__(self, "keys", dict(self.keys))
        object.__setattr__(self, "best_omits", tuple(self.best_omits))
        if isinstance(self.step_key, list):
            object.__setattr__(self, "step_key", tuple(self.step_key))

    def name(self, step: int) -> str:
        """Name a step's file.

        Args:
            step: The step.

        Returns:
            Its numbered name.
        """
        return self.numbered.format(step=step)

    def best_name(self, metric: str, step: int) -> str | None:
        """Name the best checkpoint.

        Args:
            metric: The metric by which it is the best.
            step: Its step.

        Returns:
            The best name, or None if the layout has none.
        """
        return self.best and self.best.format(metric=metric.replace("/", "_"), step=step)

    def match(self, name: str) -> Match | None:
        """Recognize a file's name.

        Args:
            name: A name in the run directory.

        Returns:
            Its ``role`` (``"numbered"``, ``"latest"`` or ``"best"``) and any ``step`` that it
            holds. None if the name is not a checkpoint's in this layout.
        """
        if name == self.latest:
            return None if self.latest_kind == "pointer" else Match("latest")
        templates: dict[Role, str | None] = {"numbered": self.numbered, "best": self.best}
        for role, template in templates.items():
            if template and (found := _pattern(template).fullmatch(name)):
                fields = found.groupdict()
                step = int(fields["step"]) if "step" in fields else None
                # `step_007.pth` is somebody else's unless the template pads like that.
                if template.format(step=step, metric=fields.get("metric")) == name:
                    return Match(role, step)
        return None


@lru_cache
def _pattern(template: str) -> re.Pattern[str]:
    groups = {"step": r"(?P<step>[0-9]+)", "metric": r"(?P<metric>.+)", None: ""}
    parts = string.Formatter().parse(template)
    return re.compile("".join(re.escape(text) + groups[name] for text, name, _, _ in parts))


def _check_name(option: str, template: str, allowed: set[str], required: set[str]) -> None:
    wanted = " and ".join(f"{{{name}}}" for name in sorted(allowed)) or "no field"
    problem = ConfigError(
        f"A layout's {option} must be a plain file name with {wanted}, not {template!r}."
    )
    try:
        fields = [name for _, name, _, _ in string.Formatter().parse(template) if name is not None]
    except (TypeError, ValueError) as error:
        raise problem from error
    if not required <= set(fields) <= allowed or len(set(fields)) < len(fields):
        raise problem
    if not template or template.startswith(".") or re.search(r"[/\\]", template):
        raise problem
