"""Which of a folder's files are the numbered checkpoints of one run, going by their names."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import pairwise

from ckptreg._formats.pretrained import SHARD
from ckptreg._policy.layout import Layout, Match
from ckptreg.tools._folders import SUFFIXES

# Only a word for a step makes a number one: `fold_3.pth` and `resnet50.pth` are no run. A decimal
# or the start of a date is none either.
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


def layout_of(series: list[str]) -> Layout | None:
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
