"""Reasoning about dotted key names: wrapper segments and module versions."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

# torch's own wrappers. Unlike `module`, nobody calls a real submodule this.
_WRAPPERS = frozenset(["_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"])

_Parts = tuple[str, ...]


def unwrapped(keys: Iterable[str], target: Collection[str] = ()) -> dict[str, str]:
    """Map a file's keys to what they would be had no wrapper been around any module.

    A parallel wrapper has one child, ``module``. So a ``module`` with siblings is real, and a
    lone one is a wrapper's unless the target has one there too.
    """
    keys = list(keys)
    if all(key in target for key in keys):
        return {key: key for key in keys}
    split = {key: tuple(p for p in key.split(".") if p not in _WRAPPERS) for key in keys}
    real = [tuple(key.split(".")) for key in target if "module" in key.split(".")]
    names = dict(_unwrap((), split, real, target))
    return {key: names[key] for key in keys}


def _unwrap(
    at: _Parts, below: dict[str, _Parts], real: list[_Parts], target: Collection[str]
) -> Iterator[tuple[str, str]]:
    """Each key with its bare name, for the keys ``below`` the module at the path ``at``.

    ``real`` has the target's keys in which ``module`` is a submodule's real name.
    """
    depths = [_wrappings(parts) for parts in below.values()]
    if cut := min(depths):
        wanted = max((_wrappings(p[len(at) :]) for p in real if p[: len(at)] == at), default=0)
        sample = next(iter(below.values()))
        if not wanted and ".".join(at + sample[cut:]) not in target:
            # A plugin may yet move these keys to where the target has its real `module`.
            tail = sample[cut - 1 :]
            wanted = any(parts[-len(tail) :] == tail for parts in real)
        cut = min(cut, max(max(depths) - wanted, 0))
    children: dict[str, dict[str, _Parts]] = defaultdict(dict)
    for key, parts in below.items():
        if parts[cut + 1 :]:
            children[parts[cut]][key] = parts[cut + 1 :]
        else:
            yield key, ".".join(at + parts[cut:])
    for name, child in children.items():
        if any("module" in parts for parts in child.values()):
            yield from _unwrap((*at, name), child, real, target)
        else:
            yield from ((key, ".".join((*at, name, *parts))) for key, parts in child.items())


def _wrappings(parts: _Parts) -> int:
    """How many ``module`` segments a key starts with. The last segment names the tensor."""
    return next((i for i, part in enumerate(parts[:-1]) if part != "module"), len(parts[:-1]))


def moved_versions(versions: Mapping[str, Any], moves: Mapping[str, str]) -> dict[str, Any]:
    """Carry a state dict's ``_metadata`` along with its keys. ``moves`` is new key -> old key."""
    if all(new == old for new, old in moves.items()):
        return dict(versions)
    pairs = [(_owners(new), _owners(old)) for new, old in moves.items()]
    moved: dict[str, Any] = {}
    # A module is best known by its own tensors, and failing that by its nearest descendants'.
    for distance in range(max(len(new) for new, _ in pairs)):
        for new, old in pairs:
            if distance < min(len(new), len(old)):
                moved.setdefault(new[distance], versions.get(old[distance], {}))
    return {**versions, **moved}


def _owners(key: str) -> list[str]:
    """The modules above a key, nearest first."""
    parts = key.split(".")[:-1]
    return [".".join(parts[:end]) for end in range(len(parts), -1, -1)]
