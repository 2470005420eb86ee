"""``save_best`` as tracks, and the places where stock code looks for a run's files and scores."""

from __future__ import annotations

import os
from collections.abc import MutableMapping
from typing import Any

from mmengine.hooks import CheckpointHook
from mmengine.logging import MessageHub

from ckptreg import Checkpoint, History, Layout, Track, hookimpl
from ckptreg._secrets import scrub_data
from ckptreg.integrations import _stock


class Announcer:
    """A plugin that tells the message hub and the hook of the last, the kept and the best files.

    Each value is worked out anew from the history, so a failed or marked save drops out of them.

    Attributes:
        step: The step that was last saved or resumed. Later files are an abandoned run's.
        numbered_steps: The steps that have had a numbered file in this run.
    """

    def __init__(self, hook: CheckpointHook, hub: MessageHub, folder: str, layout: Layout) -> None:
        self._hook, self._hub, self._folder, self._layout = hook, hub, folder, layout
        self.step = 0
        self.numbered_steps: set[int] = set()

    @property
    def awaits_metric(self) -> bool:
        """Whether ``save_best="auto"`` has yet to become a metric."""
        return bool(self._hook.save_best) and "auto" in self._hook.key_indicators

    @property
    def tracks(self) -> list[Track]:
        if self.awaits_metric or not self._hook.save_best:
            return []
        tracks = []
        for metric, rule in zip(self._hook.key_indicators, self._hook.rules, strict=True):
            entry = ("message_hub", "runtime_info", self._key("best_score", metric))
            tracks.append(Track(metric, "max" if rule == "greater" else "min", entries=(entry,)))
        return tracks

    def metric_before_resume(self) -> str | None:
        """What ``"auto"`` stood for, going by the best file's name in the resumed hub."""
        name = str(self._hub.get_info("best_ckpt", "")).replace("\\", "/").rpartition("/")[2]
        match = self._layout.match(name)
        scored = [key[4:] for key in self._hub.log_scalars if key.startswith("val/")]
        named = (m for m in scored if match and self._layout.best_name(m, match.step or 0) == name)
        return next(named, None)

    @hookimpl
    def on_save(
        self, payload: MutableMapping[str, Any], checkpoint: Checkpoint, history: History
    ) -> None:
        """A file holds the hub, which has to name that very file."""
        self.step = checkpoint.step
        if os.path.basename(checkpoint.path) == self._layout.name(self.step):
            self.numbered_steps.add(self.step)
        info = scrub_data(self.announce(history))
        payload["message_hub"]["runtime_info"].update(info)
        payload["message_hub"]["resumed_keys"].update(dict.fromkeys(info, True))

    def announce(self, history: History) -> dict[str, Any]:
        """Bring the hub and the hook up to date, and give the hub's entries."""
        hook, paths = self._hook, self.best_paths(history)
        files = [c for c in history if c.step in self.numbered_steps and c.step <= self.step]
        hook.last_ckpt = str(files[-1].path) if files else None
        info: dict[str, Any] = {"last_ckpt": hook.last_ckpt, "keep_ckpt_ids": None}
        if hook.max_keep_ckpts > 0:  # For the stock hook, should it resume this run.
            info["keep_ckpt_ids"] = [file.step for file in files[-hook.max_keep_ckpts :]]
        for track in self.tracks:
            info[self._key("best_score", track.metric)] = track.so_far(history, up_to=self.step)
            info[self._key("best_ckpt", track.metric)] = paths.get(track.metric)
        hook.best_ckpt_path, hook.best_ckpt_path_dict = info.get("best_ckpt"), paths
        for key in info:
            self._hub.pop_info(key)
        info = {key: value for key, value in info.items() if value is not None}
        self._hub.update_info_dict(info)
        return info

    def best_paths(self, history: History) -> dict[str, str]:
        """The best file for each metric that has one."""
        paths = {}
        for track in self.tracks:
            if (best := track.winner(history)) and best.step <= self.step:
                name = str(self._layout.best_name(track.metric, best.step))
                paths[track.metric] = _stock.joined(self._folder, name)
        return paths

    def _key(self, kind: str, metric: str) -> str:
        return kind if len(self._hook.key_indicators) == 1 else f"{kind}_{metric}"
