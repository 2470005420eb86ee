"""One process's view of a checkpoint whose ranks hold different parameters or optimizer state."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from ckptreg._errors import MismatchError, listing
from ckptreg._formats.contents import Contents, reading
from ckptreg._run.header import KEY, Header, header_of

_NOTHING: dict[str, Any] = {"modules": {}, "optimizers": []}


class PerRank:
    """What a checkpoint's ranks hold of their own, beyond buffers and small objects.

    Attributes:
        modules: The names of the modules whose parameters differ.
        optimizers: The names of the optimizers whose state differs.
        problem: Why those modules cannot be read as one model, if they cannot.
    """

    def __init__(self, header: Header | None, file: str) -> None:
        with reading(file):
            stored = header.state.get("per_rank", _NOTHING) if header else _NOTHING
            self.modules, self.optimizers = list(stored["modules"]), list(stored["optimizers"])
            self.problem = None
            for name, keys in stored["modules"].items():
                if keys:
                    where = f"{listing(keys, 3)} of {name!r}"
                    self.problem = f"its ranks hold different parameters under {where}"
                elif stored["translated"]:
                    self.problem = f"only rank 0's stage of {name!r} is in its trainer's own form"


def unite(contents: Contents) -> Header | None:
    """Make ``contents.data`` hold the union of the ranks' modules, and give its header.

    An optimizer that differs becomes ``{"ranks": [state of rank 0, ...]}``. Any other checkpoint
    is left as it is.

    Raises:
        MismatchError: Ranks hold different parameters under one key.
    """
    header = header_of(contents)
    per_rank = PerRank(header, contents.name)
    if not header or not (per_rank.modules or per_rank.optimizers):
        return header
    if per_rank.problem:
        raise MismatchError(
            f"{contents.name} cannot be read as one model: {per_rank.problem}. Resume it on "
            f"{len(header.ranks)} ranks, and store what you need from there with ckptreg.write."
        )
    with reading(contents.name):
        data, ranks = dict(contents.data), [rank or {} for rank in header.ranks]
        for name in per_rank.modules:
            key, prefix = header.keys.get(name, name), header.key_prefix if name == "model" else ""
            stages = [rank["state"][name] for rank in ranks if name in rank["state"]]
            data[key] = _union(data.get(key, {}), stages, prefix)
        for name in per_rank.optimizers:
            key = header.keys.get(name, name)
            data[key] = {"ranks": [rank["state"].get(name, data.get(key)) for rank in ranks]}
        # What is now at the top level leaves the header, which becomes an ordinary one.
        moved = {*per_rank.modules, *per_rank.optimizers}
        state = {name: value for name, value in header.state.items() if name != "per_rank"}
        state["names"] = list(dict.fromkeys([*state["names"], *sorted(moved)]))
        state["modules"] = list(dict.fromkeys([*state["modules"], *per_rank.modules]))
        header = replace(header, state=state, ranks=[_without(rank, moved) for rank in ranks])
        contents.data = {**data, KEY: header.dump()}
    return header


def _union(first: Any, stages: list[Any], prefix: str) -> Any:
    """All the stages' weights together. Where a buffer differs, the lowest rank's is taken."""
    from ckptreg import _torch_private  # Only here, so that `inspect` starts without torch.

    weights, versions = dict(first), _torch_private.versions(first)
    for stage in stages:
        for key, value in stage.items():
            weights.setdefault(prefix + key, value)
        for path, version in _torch_private.versions(stage).items():
            versions.setdefault((prefix + path).rstrip("."), version)
    return _torch_private.with_versions(weights, versions)


def _without(rank: dict[str, Any], names: set[str]) -> dict[str, Any]:
    state = {name: value for name, value in rank["state"].items() if name not in names}
    return {key: value for key, value in rank.items() if key != "described"} | {"state": state}
