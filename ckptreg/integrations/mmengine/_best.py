"""``save_best`` as a plugin, and the entries in which stock code expects to find its results."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, MutableMapping
from typing import Any

from mmengine.hooks import CheckpointHook
from mmengine.logging import MessageHub

from ckptreg import Checkpoint, History, Layout, Track, hookimpl
from ckptreg._secrets import scrub_data
from ckptreg.integrations import _stock
from ckptreg.integrations.mmengine import _private


class SaveBest:
    """Has the core follow the hook's metrics, and keeps the hub and the hook told of the best."""

    def __init__(self, hook: CheckpointHook, hub: MessageHub, folder: str, layout: Layout) -> None:
        self._hook, self._hub, self._folder, self._layout = hook, hub, folder, layout

    @property
    def is_open(self) -> bool:
        """Whether ``"auto"`` has yet to become a metric."""
        return "auto" in self._hook.key_indicators

    @property
    def tracks(self) -> list[Track]:
        pairs = zip(self._hook.key_indicators, self._hook.rules, strict=True)
        return [
            Track(
                metric,
                "max" if rule == "greater" else "min",
                entries=(("message_hub", "runtime_info", self._key("best_score", metric)),),
            )
            for metric, rule in pairs
            if not self.is_open
        ]

    def settle(self, metric: str) -> Track:
        _private.settle_auto(self._hook, metric)
        return self.tracks[0]

    def earlier_choice(self) -> str | None:
        """What ``"auto"`` stood for before a resume, going by the best file's name in the hub."""
        name = str(self._hub.get_info("best_ckpt", "")).replace("\\", "/").rpartition("/")[2]
        match = self._layout.match(name)
        scored = [key[4:] for key in self._hub.log_scalars if key.startswith("val/")]
        named = (m for m in scored if match and self._layout.best_name(m, match.step or 0) == name)
        return next(named, None)

    @hookimpl
    def on_save(
        self, payload: MutableMapping[str, Any], checkpoint: Checkpoint, history: History
    ) -> None:
        info = scrub_data(self.announce(history, checkpoint.step))
        payload["message_hub"]["runtime_info"].update(info)
        payload["message_hub"]["resumed_keys"].update(dict.fromkeys(info, True))

    def announce(self, history: History, step: int) -> dict[str, Any]:
        """Put the best scores and files as of a step in the hub, and give what was put there."""
        info: dict[str, Any] = {}
        paths = dict(self.files(self.tracks, history, step))
        for track in self.tracks:
            metric, path = track.metric, paths.get(track.metric)
            for kind, value in (
                ("best_score", track.so_far(history, up_to=step)),
                ("best_ckpt", path),
            ):
                self._hub.pop_info(key := self._key(kind, metric))
                if value is not None:
                    info[key] = value
            if len(self.tracks) == 1:
                self._hook.best_ckpt_path = path
            elif path:
                self._hook.best_ckpt_path_dict[metric] = path
            else:
                self._hook.best_ckpt_path_dict.pop(metric, None)
        self._hub.update_info_dict(info)
        return info

    def files(
        self, tracks: Iterable[Track], history: History, step: int
    ) -> Iterator[tuple[str, str]]:
        for track in tracks:
            if (best := track.winner(history)) and best.step <= step:
                name = str(self._layout.best_name(track.metric, best.step))
                yield track.metric, _stock.joined(self._folder, name)

    def _key(self, kind: str, metric: str) -> str:
        return kind if len(self._hook.key_indicators) == 1 else f"{kind}_{metric}"
