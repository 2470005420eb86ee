"""Everything that decides a run's names and retention: its plugins, layout and tracks."""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from ckptreg._errors import ConfigError
from ckptreg._policy.history import Track
from ckptreg._policy.layout import Layout
from ckptreg._policy.registry import Plugins
from ckptreg._policy.specs import PluginSpec


@dataclass
class Policy:
    """``origin`` is what probably wrote a directory, where a tool has worked its layout out."""

    plugins: Plugins
    layout: Layout
    tracks: list[Track]
    origin: str | None = None

    @classmethod
    def of(cls, specs: Iterable[PluginSpec] = (), layout: Layout | None = None) -> Policy:
        """The policy of a list of plugins. ``layout`` outranks the one that they offer."""
        plugins = Plugins(specs)
        policy = cls(plugins, plugins.layout(layout), [])
        for track in plugins.tracks():
            policy.add_track(track)
        return policy

    def add_track(self, track: Track) -> None:
        """Follow one more metric, unless its best file would take another file's name."""
        taken = {self.layout.latest: "the latest checkpoint"}
        for named in self.named_tracks([*self.tracks, track]):
            name = str(self.layout.best_name(named.metric, 1))
            match = self.layout.match(name)
            if name in taken or match is None or match.role != "best":
                raise ConfigError(
                    f"The best checkpoint by {named.metric!r} cannot be called {name!r}: that is "
                    f"the name of {taken.get(name, 'another kind of file')}. Rename the metric, or "
                    "change the layout's best."
                )
            taken[name] = f"the best by {named.metric!r}"
        self.tracks.append(track)

    def named_tracks(self, tracks: Sequence[Track] | None = None) -> list[Track]:
        """The tracks whose best gets a name: each metric's first, or else only the very first."""
        by_metric: dict[str, Track] = {}
        for track in self.tracks if tracks is None else tracks:
            if track.keep and self.layout.best:
                by_metric.setdefault(track.metric, track)
        return list(by_metric.values())[: None if "{metric}" in (self.layout.best or "") else 1]

    def describe(self) -> dict[str, Any]:
        """The policy as the index stores it. ``names`` is the part that decides file names."""
        names = {"layout": asdict(self.layout), "tracks": [asdict(t) for t in self.tracks]}
        return {"names": json.loads(json.dumps(names)), "plugins": list(self.plugins.by_name)}
