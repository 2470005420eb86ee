"""Work out the layout of a run directory that the caller has not described."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

from ckptreg._errors import ConfigError, CorruptCheckpointError, NotFoundError
from ckptreg._formats import trainer_folder
from ckptreg._formats.locate import TORCH_SUFFIXES
from ckptreg._formats.pretrained import SHARD
from ckptreg._policy.history import Track
from ckptreg._policy.layout import Layout, Match
from ckptreg._policy.lightning_layout import with_stock_names
from ckptreg._policy.policy import Policy
from ckptreg._policy.registry import Plugins
from ckptreg._run.directory import Directory
from ckptreg._run.header import KEY
from ckptreg._run.index import INDEX, read_index, track_of
from ckptreg._run.origins import MM_BESTS, origin_of
from ckptreg._storage.sources import (
    Source,
    StorageOptions,
    as_text,
    is_download,
    is_url,
    open_in,
    split,
    store_at,
)
from ckptreg._storage.store import Item, Store

SUFFIXES = (*TORCH_SUFFIXES, ".safetensors")

_TRAINERS = ("mmengine", "mmcv 1.x")
# A number is a step only after a word such as "epoch", so `fold_3.pth` and `resnet50.pth` are not
# a run's checkpoints. A decimal or the start of a date is not a step either.
_COUNTER = re.compile(
    r"(epoch|iter|iteration|step|ckpt|checkpoint)s?[_=-]?([0-9]+)"
    r"(?![0-9]|\.[0-9]|[-_][0-9]+(?![0-9]|\.[0-9]))"
)
_SCORE = re.compile(r"-?[0-9]+\.[0-9]+(e-?[0-9]+)?|(?<==)-?(nan|inf)")
_BEST = re.compile(r"^best|(?<![a-z])best(?![a-z])")


@dataclass(frozen=True)
class ListedLayout(Layout):
    """For names that no template describes, such as Lightning's ``epoch=3-step=400.ckpt``."""

    numbered: str = "(listed) {step}"  # A layout needs a template. No file is named by this one.
    steps: Mapping[str, int] = field(default_factory=dict, hash=False)

    def match(self, name: str) -> Match | None:
        return Match("numbered", self.steps[name]) if name in self.steps else super().match(name)


def recognise_run(directory: Source, plugins: Plugins, options: StorageOptions) -> Directory:
    """Open anyone's run directory as a visitor, under the layout that it proves to have."""
    if not is_folder(directory, options):
        raise ConfigError(f"{as_text(directory)} is a file. Name its run's directory.")
    store = store_at(directory, options)
    return Directory(store, _policy_for(store, store.list(), plugins))


def is_folder(source: Source, options: StorageOptions) -> bool:
    """Whether a path or a URL is a folder. One that does not exist raises."""
    if is_download(as_text(source)):
        return False
    if is_url(as_text(source)) and "/" not in as_text(source).partition("://")[2].rstrip("/"):
        return bool(store_at(source, options).list())  # A bucket, which is in no folder.
    store, name = split(source, options)
    if store.is_folder(name):
        return True
    store.open(name).close()
    return False


def has_trainers_folders(store: Store, items: Mapping[str, Item]) -> bool:
    """Whether transformers' Trainer has written here. Others also name folders as it does."""
    named = (
        name for name, item in items.items() if item.folder and trainer_folder.is_one(name, {})
    )
    return any(trainer_folder.STATE in store.list(name) for name in named)


def _policy_for(store: Store, items: Mapping[str, Item], plugins: Plugins) -> Policy:
    """These plugins, under the index's layout, else their own, else one that fits the files.

    The run's own tracks count whatever is listed, so that its best is never let go. The plugins
    that the index names are not imported.
    """
    index = read_index(store) if INDEX in items else None
    if index and (names := index.policy.get("names")):
        layout = with_stock_names(Layout(**names["layout"]))
        found = Policy(plugins, layout, [*map(track_of, names["tracks"])])
        found.origin = "ckptreg"
    else:
        found = _guess(store, items, plugins)
        # As in a run, a trainer's layout outranks one that a plugin offers.
        offered = any(getattr(plugin, "layout", None) for plugin in plugins.by_name.values())
        if offered and found.origin not in (*_TRAINERS, trainer_folder.FORMAT):
            found = replace(found, layout=plugins.layout(), tracks=[])
    return replace(found, tracks=[*found.tracks, *plugins.tracks()])


def _guess(store: Store, items: Mapping[str, Item], plugins: Plugins) -> Policy:
    """Go by the files' names, and by the entries of one of them."""
    if has_trainers_folders(store, items):
        return _of_transformers(store, items, plugins)
    series = next(iter(series_in(items)), [])
    guess = _layout_of(series) if series else None
    numbered = guess and guess.numbered
    data = _sample(store, items, series)
    origin = origin_of(data)
    name = origin.name if origin else "ckptreg" if isinstance(data, dict) and KEY in data else None
    if origin and origin.plugin:
        policy = Policy.of([origin.plugin])
        if numbered in (None, policy.layout.numbered):
            return replace(policy, plugins=plugins, origin=name)
    # In a file of its own, an unknown script's latest or best does not say which step it is.
    latest, best = (
        alias if name == "ckptreg" or (alias in items and items[alias].target) else None
        for alias in ("latest.pth", "best.pth")
    )
    if name not in _TRAINERS:
        return Policy(plugins, replace(guess or Layout(), latest=latest, best=best), [], name)
    unit = "iter" if "_iter_" in "".join(items) or "iter" in (numbered or "") else "epoch"
    layout = replace(
        guess or Layout(unit + "_{step}.pth"),
        latest=latest,
        best=f"best_{{metric}}_{unit}_{{step}}.pth",
        best_kind="file",
        best_omits=("optimizer",),
    )
    return Policy(plugins, layout, [Track("score", entries=MM_BESTS, keep=False)], name)


def _of_transformers(store: Store, items: Mapping[str, Item], plugins: Plugins) -> Policy:
    """The policy of a directory of ``checkpoint-N`` folders, which keeps the Trainer's own best."""
    layout = Layout(trainer_folder.NAME, latest=None, best=None)
    steps = {name: m.step for name in items if items[name].folder and (m := layout.match(name))}
    policy = Policy(plugins, layout, [], trainer_folder.FORMAT)
    for name in sorted(steps, key=lambda name: -(steps[name] or 0)):
        try:
            with open_in(store, name, folder=True) as contents:
                if best := trainer_folder.best_metric_in(contents):
                    policy.tracks.append(Track(*best))
                break
        except (CorruptCheckpointError, NotFoundError):
            continue  # The scan that follows reports it.
    return policy


def _sample(store: Store, items: Mapping[str, Item], series: list[str]) -> Any:
    """The entries of a file that can be read; of a numbered one, if there is any."""
    names = sorted(name for name in items if name.endswith(SUFFIXES))
    for name in dict.fromkeys([*series, *names]):
        try:
            with open_in(store, name, folder=items[name].folder) as contents:
                return contents.data
        except (CorruptCheckpointError, NotFoundError):
            continue  # The scan that follows reports it.
    return None


def series_in(names: Iterable[str]) -> list[list[str]]:
    """The groups of files whose names differ only in counters and scores, the largest first."""
    groups = defaultdict(list)
    for name in sorted(names):
        first = _COUNTER.search(name)
        excluded = name.startswith(".") or _BEST.search(name) or SHARD.search(name)
        if first and name.endswith(SUFFIXES) and not excluded and not {"{", "}"} & set(name):
            # A decimal before the first counter, as in `lr0.1_epoch_3.pth`, names the run.
            rest = _SCORE.sub("#", _COUNTER.sub(r"\1#", name[first.start() :]))
            groups[name[: first.start()] + rest].append(name)
    return [groups[shape] for shape in sorted(groups, key=lambda s: (-len(groups[s]), len(s)))]


def _layout_of(series: list[str]) -> Layout | None:
    """The layout that gives each of these files its step, if their names put them in one order."""
    counters = {name: list(_COUNTER.finditer(name)) for name in series}
    if all(len(found) == 1 for found in counters.values()):
        numbers = [found[0] for found in counters.values()]
        templates = {(n.string[: n.start(2)], n.string[n.end(2) :]) for n in numbers}
        if len(templates) == 1:
            (start, end), padded = templates.pop(), [n[2] for n in numbers if n[2][0] == "0"]
            width = max(map(len, padded), default=1)
            return Layout(f"{start}{{step{f':0{width}d' if width > 1 else ''}}}{end}")
    # Epochs order the files first. The step is the finest counter that rises all along that order,
    # which one that starts again in each epoch does not.
    counts = {
        name: [int(n[2]) for n in sorted(found, key=lambda n: n[1] != "epoch")]
        for name, found in counters.items()
    }
    for column in reversed(list(zip(*sorted(counts.values()), strict=True))):
        if all(earlier < later for earlier, later in pairwise(column)):
            ordered = sorted(counts, key=counts.__getitem__)
            return ListedLayout(steps=dict(zip(ordered, column, strict=True)))
    return None
