"""What a file says about itself, under its ``ckptreg`` key."""

from __future__ import annotations

from dataclasses import dataclass, field, fields
from typing import Any

from ckptreg._errors import CheckpointError
from ckptreg._formats.contents import Contents, reading
from ckptreg._formats.limits import MalformedError

KEY = "ckptreg"
FORMAT = 1
# A checkpoint has format 2 only if its ranks hold different parameters or optimizer state, if it
# refers to shared tensors, if it is a sealed folder, or if it is temporary. A reader of format 1
# would misread any of them.
NEWEST_FORMAT = 2


@dataclass
class Header:
    """``docs/format.md`` describes each field. A payload fills those from ``keys`` on."""

    run: str
    id: str
    step: int
    time: float
    metrics: dict[str, float]
    serial: int = 0
    home: str = ""
    follows: int | None = None
    abandons: dict[str, str] = field(default_factory=dict)
    scores: dict[int, dict[str, float]] = field(default_factory=dict)
    pins: list[int] = field(default_factory=list)
    held: dict[int, str] = field(default_factory=dict)
    mark: str = ""
    retried: int | None = None
    temporary: dict[str, Any] = field(default_factory=dict)
    keys: dict[str, str] = field(default_factory=dict)
    key_prefix: str = ""
    state: dict[str, Any] = field(default_factory=dict)
    plugins: dict[str, Any] = field(default_factory=dict)
    ranks: list[dict[str, Any] | None] = field(default_factory=list)
    files: dict[str, tuple[int, int]] = field(default_factory=dict)

    @property
    def finished(self) -> int:
        """The last step that the state has finished."""
        return self.step - 1 if self.temporary else self.step

    def dump(self) -> dict[str, Any]:
        unused = {name for name in ("files", "temporary") if not getattr(self, name)}
        version = NEWEST_FORMAT if self.files or self.temporary else FORMAT
        return {"format": version, **{k: v for k, v in vars(self).items() if k not in unused}}


def header_of(contents: Contents) -> Header | None:
    """The header of a file that ckptreg wrote."""
    stored = contents.data.get(KEY) if isinstance(contents.data, dict) else None
    if not isinstance(stored, dict):
        return None
    with reading(contents.name):
        check_format(stored["format"], contents.name, NEWEST_FORMAT)
        header = Header(**{f.name: stored[f.name] for f in fields(Header) if f.name in stored})
        for name, blank in vars(Header("", "", 0, 0.0, {})).items():
            if blank is not None and not isinstance(getattr(header, name), type(blank)):
                raise MalformedError(f"its header's {name} is of the wrong type")
        ranks = [rank for rank in header.ranks if rank is not None]
        texts = [*header.keys, *header.keys.values(), *header.state.get("modules", ())]
        tables = [*ranks, *(rank.get("state", {}) for rank in ranks)]
        tables.append(header.state.get("parameters", {}))
        if not (
            0 <= header.step < 2**63
            and all(isinstance(text, str) for text in [*texts, *header.state.get("names", ())])
            and all(isinstance(table, dict) for table in tables)
        ):
            raise MalformedError("its header is not as ckptreg writes it")
        header.follows = None if header.follows is None else int(header.follows)
        header.retried = None if header.retried is None else int(header.retried)
        header.pins = [int(step) for step in header.pins]
        header.held = {int(step): str(why) for step, why in header.held.items()}
        header.metrics = scores_of(header.metrics)
        header.scores = scores_by_step(header.scores)
    return header


def scores_of(stored: Any) -> dict[str, float]:
    return {str(name): float(value) for name, value in stored.items()}


def scores_by_step(stored: Any) -> dict[int, dict[str, float]]:
    return {int(step): scores_of(scores) for step, scores in stored.items()}


def check_format(version: int, name: object, newest: int = FORMAT) -> None:
    # Not damage: falling back to an older file would quietly throw away the newer one's progress.
    if version > newest:
        raise CheckpointError(
            f"{name} is in ckptreg's format version {version}, and this ckptreg reads up to "
            f"{newest}. Upgrade ckptreg."
        )
