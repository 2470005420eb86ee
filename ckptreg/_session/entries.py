"""The rules for what goes into a checkpoint that hold whether or not the state is empty."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ckptreg._errors import ConfigError, PluginError, listing
from ckptreg._policy.scores import entry_path
from ckptreg._run.header import KEY
from ckptreg._session.job import Job


class Marks(list[str]):
    """The reasons to mark a checkpoint. ``on_save`` gets ``add`` as its ``mark``."""

    def add(self, reason: str) -> None:
        if not isinstance(reason, str) or not reason:
            raise PluginError(f"mark takes the reason as text, not {reason!r}.")
        self.append(reason)


def check_extra(job: Job, extra: Mapping[str, Any] | None) -> None:
    if extra is not None and not isinstance(extra, Mapping):
        raise ConfigError(f"extra must be a mapping, not a {type(extra).__name__}.")
    reserved = {*reserved_keys(job), *(job.live.objects if job.live else ())}
    if taken := [name for name in extra or () if name in reserved]:
        raise ConfigError(f"extra cannot have {listing(taken)}: the checkpoint uses that name.")


def bookkeeping_keys(job: Job) -> set[Any]:
    """The file's keys for the header, the step and the best scores."""
    policy = job.directory.policy
    entries = [entry for track in policy.tracks for entry in track.entries]
    entries += [policy.layout.step_key] if policy.layout.step_key else []
    # A nested entry shares its top-level key with whatever else is in there.
    return {KEY, *(entry for entry in entries if len(entry_path(entry)) == 1)}


def reserved_keys(job: Job) -> set[Any]:
    keys = job.directory.policy.layout.keys
    return {*bookkeeping_keys(job), *keys, *keys.values()}
