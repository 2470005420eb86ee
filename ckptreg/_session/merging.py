"""On rank 0, merge every rank's differences into one checkpoint that holds each tensor once."""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from ckptreg._errors import ConfigError
from ckptreg._formats.stored import leaves, map_leaves
from ckptreg._session.comparing import (
    DESCRIBED,
    LARGE,
    PLUGINS,
    STATE,
    Content,
    Differences,
    Holdings,
    Joined,
    Outline,
    Path,
    ShardOutline,
    same,
)
from ckptreg._state.plain import describe

Key = tuple[Path, Content]

# Up to this many bytes of the other ranks' own tensors pass through rank 0 into one file. Beyond
# it the checkpoint is a folder, in which each rank writes its own.
_ONE_FILE_BYTES = 2**28


@dataclass
class Report:
    """What a rank tells rank 0. Its ``holdings`` come without their trees."""

    differences: Differences
    holdings: Holdings
    notes: list[Any]
    rng: dict[str, Any]


@dataclass
class Orders:
    """Which of its tensors each rank is to send to rank 0, and which to write to its part."""

    folder: bool
    send: dict[int, list[Key]]
    write: dict[int, list[Key]]


class Merger:
    """Works out what the checkpoint holds for each rank, and which rank stores each tensor.

    Args:
        outline: Rank 0's state.
        reports: What each rank has reported, in rank order. Rank 0's has no differences.

    Attributes:
        per_rank: The header's entry of that name. It is empty if ranks differ only in buffers.
    """

    def __init__(self, outline: Outline, reports: list[Report]) -> None:
        self._outline, self._reports = outline, reports
        self._holders: dict[Key, list[int]] = defaultdict(list)
        self._blocks: dict[Any, dict[tuple[int, ...], Content]] = defaultdict(dict)
        self._joined: dict[Any, Joined] = {}
        self._usual: dict[Any, Joined] = {}
        self._note_holder(0, outline.trees)
        for rank, report in enumerate(reports):
            self._note_holder(rank, vars(report.differences))
        self._first = map_leaves(outline.trees, self.join)
        self._own = [self._differences(report) for report in reports]
        modules, optimizers = self._differing_modules(), self._differing_optimizers()
        self.per_rank: dict[str, Any] = {}
        if modules or optimizers:
            translated = reports[0].holdings.translated
            self.per_rank = {"modules": modules, "optimizers": optimizers, "translated": translated}

    def join(self, value: Any) -> Any:
        """The whole DTensor that a rank sees: its own blocks, and the rest from its mesh."""
        if type(value) is not ShardOutline:
            return value
        group = _group(value)
        usual = self._blocks[group]
        if any(usual[start] != content for start, content in value.blocks.items()):
            return self._whole(value, usual | value.blocks)  # Its replicas have drifted apart.
        if group not in self._usual:
            self._usual[group] = self._whole(value, usual)
        return self._usual[group]

    def orders(self) -> Orders | None:
        """Which rank stores which tensor. None if that depends on tensors not yet compared."""
        found = [*leaves(self._first), *leaves([vars(own) for own in self._own])]
        joined = {leaf: None for leaf in found if type(leaf) is Joined}
        blocks = {block.key: None for whole in joined for block in whole.blocks.values()}
        contents = (leaf.key for leaf in found if type(leaf) is Content)
        plain = {key: None for key in contents if key not in self._outline.tensors}
        size = sum(content.size for _, content in plain)
        folder = bool(joined or self.per_rank) or size > _ONE_FILE_BYTES
        if any(c.digest is None for _, c in (self._holders if folder else plain)):
            return None
        orders = Orders(folder, defaultdict(list), defaultdict(list))
        load = [0] * len(self._reports)
        for key in [*blocks, *plain]:
            rank = min(self._holders[key], key=load.__getitem__)  # Replicas share the writing.
            load[rank] += key[1].size
            in_part = key in blocks or (folder and key[1].size >= LARGE)
            (orders.write if in_part else orders.send)[rank].append(key)
        return orders

    def ranks(self) -> list[dict[str, Any]]:
        """The header's ``ranks``, still with stand-ins for tensors."""
        entries = []
        first_notes = {note[0]: note for note in self._reports[0].notes}
        for report, own in zip(self._reports, self._own, strict=True):
            state = {name: tree for (kind, name), tree in own.trees.items() if kind == STATE}
            plugins = {name: tree for (kind, name), tree in own.trees.items() if kind == PLUGINS}
            names = {*state, *plugins}
            # A note can differ where the stored value does not, as with a deque's greatest length.
            notes = [
                note
                for note in report.notes
                if note[0][0] in names or not same(note, first_notes.get(note[0]))
            ]
            rare = {"patches": own.patches, PLUGINS: plugins, "described": own.trees.get(DESCRIBED)}
            entry = {"rng": report.rng, STATE: state, "notes": notes}
            entries.append(entry | {name: value for name, value in rare.items() if value})
        return entries

    def _note_holder(self, rank: int, data: Any) -> None:
        """Record that a rank holds the tensors and the shards in this data."""
        for leaf in leaves(data):
            if type(leaf) is Content:
                self._holders[leaf.key].append(rank)
            elif type(leaf) is ShardOutline:
                blocks = self._blocks[_group(leaf)]
                for start, content in leaf.blocks.items():
                    self._holders[content.key].append(rank)
                    blocks.setdefault(start, content)

    def _whole(self, shard: ShardOutline, blocks: dict[tuple[int, ...], Content]) -> Joined:
        """The one ``Joined`` for these blocks, so that equal tensors are the same object."""
        if sum(math.prod(block.shape) for block in blocks.values()) != math.prod(shard.shape):
            raise ConfigError(
                f"The ranks' shards of {describe(shard.path[1:])} do not add up to it. Every rank "
                "of its mesh must hold it under the same name, with the same placements."
            )
        value = (shard.path, shard.dtype, shard.shape, frozenset(blocks.items()))
        return self._joined.setdefault(value, Joined(shard.dtype, shard.shape, blocks))

    def _differences(self, report: Report) -> Differences:
        """A rank's differences once its shards are joined, when whole tensors may well be equal."""
        trees = map_leaves(report.differences.trees, self.join)
        for name, patch in report.differences.patches.items():
            trees[STATE, name] = {**self._first[STATE, name], **map_leaves(patch, self.join)}
        return Differences.between(self._first, trees, report.holdings)

    def _differing_modules(self) -> dict[str, list[str]]:
        """The modules that differ, each with its clashing keys. A pipeline's stages have none."""
        first = {
            name: _without(self._first[STATE, name], buffers)
            for name, buffers in self._reports[0].holdings.buffers.items()
        }
        seen = {name: dict(parameters) for name, parameters in first.items()}
        clashes: dict[str, set[str]] = {}
        for report, own in zip(self._reports, self._own, strict=True):
            for name, buffers in report.holdings.buffers.items():
                whole = own.trees.get((STATE, name))
                held = _without(own.patches.get(name, {}) if whole is None else whole, buffers)
                if not same(held, {} if whole is None else first.get(name, {})):
                    known = seen.setdefault(name, {})
                    keys = [k for k, v in held.items() if not same(known.setdefault(k, v), v)]
                    clashes.setdefault(name, set()).update(keys)
        return {name: sorted(keys) for name, keys in clashes.items()}

    def _differing_optimizers(self) -> list[str]:
        names = set()
        first = self._first[DESCRIBED]
        for report, own in zip(self._reports, self._own, strict=True):
            # The description holds the values of trained parameters that are in no module.
            loose = [each.get("loose", {}) for each in (first, own.trees.get(DESCRIBED, first))]
            for name in report.holdings.optimizers:
                if (STATE, name) in own.trees or not same(loose[0].get(name), loose[1].get(name)):
                    names.add(name)
        return sorted(names)


def _without(state: dict[str, Any], keys: set[str]) -> dict[str, Any]:
    return {key: value for key, value in state.items() if key not in keys}


def _group(shard: ShardOutline) -> tuple[Any, ...]:
    """What one tensor's shards have in common. Stages may share a name, but not a mesh."""
    return shard.path, shard.dtype, shard.shape, shard.mesh
