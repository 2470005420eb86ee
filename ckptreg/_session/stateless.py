"""Saving and resuming with an empty state, where all else is in a framework's own files.

Nothing here imports torch, so a manifest holds plain data only: ``extra``, the plugins' state, and
what ``on_save`` adds.
"""

from __future__ import annotations

import copy
import pickle
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from types import MappingProxyType
from typing import Any

from ckptreg._errors import ConfigError, CorruptCheckpointError, MismatchError, listing
from ckptreg._formats import detect, zip_frames
from ckptreg._formats.blob import Blob
from ckptreg._formats.contents import Contents
from ckptreg._formats.stored import StoredTensor, TorchValue, leaves
from ckptreg._policy.plan import ResumePlan
from ckptreg._policy.report import LoadReport
from ckptreg._policy.scores import put_entry, write_bests
from ckptreg._run.draft import Draft
from ckptreg._run.header import KEY, Header
from ckptreg._secrets import scrub_data
from ckptreg._session.entries import Marks
from ckptreg._session.job import Job
from ckptreg._state.transaction import Transaction

_SIMPLE = (type(None), bool, int, float, str)
_MAX_DEPTH = 100


class PlainPayload:
    """What a manifest holds besides its header, as taken on one rank."""

    def __init__(self, job: Job, draft: Draft, extra: Mapping[str, Any]) -> None:
        self._marks = Marks()
        policy, history, step = job.directory.policy, draft.catalog.history, draft.header.step
        entries = scrub_data(_plain(dict(extra), ()), job.storage_options)
        write_bests(entries, policy.tracks, history, step)
        policy.plugins.hook.on_save(
            payload=entries, checkpoint=draft.checkpoint, history=history, mark=self._marks.add
        )
        if taken := entries.keys() & {KEY, policy.layout.step_key}:
            raise ConfigError(f"A plugin has put a reserved name in the payload: {listing(taken)}.")
        if policy.layout.step_key:
            put_entry(entries, policy.layout.step_key, step)
        self._entries = _plain(entries, ())
        plugins = {name: plugin.state_dict() for name, plugin in policy.plugins.stateful().items()}
        self.described: dict[str, Any] = {"plugins": _plain(plugins, ())}

    def reason_to_mark(self) -> str | None:
        return "; ".join(self._marks) or None

    def encode(self, draft: Draft) -> _Manifest:
        return _Manifest({**self._entries, KEY: replace(draft.header, **self.described).dump()})


class _Manifest:
    """Plain data as the bytes of a ``.pth``."""

    def __init__(self, data: dict[str, Any]) -> None:
        self._bytes = b"".join(zip_frames.archive(pickle.dumps(data, protocol=2), [], {}))
        self.size_hint = len(self._bytes)
        try:
            detect.parse(Blob.of(self._bytes, "The manifest")).close()
        except CorruptCheckpointError as error:
            raise ConfigError(
                f"extra or a plugin's state cannot be stored: {error.__cause__}. Put it in a file "
                "of the folder instead. Nothing was saved."
            ) from error

    def __iter__(self) -> Iterator[bytes]:
        yield self._bytes


class PlainRestoration(Transaction):
    """A resume that has only the plugins' state to load."""

    edits: tuple[str, ...] = ()

    def __init__(
        self, job: Job, contents: Contents, header: Header | None, plan: ResumePlan
    ) -> None:
        super().__init__()
        tensors = any(isinstance(v, StoredTensor | TorchValue) for v in leaves(contents.data))
        if tensors or not contents.folder:
            raise MismatchError(
                f"{contents.name} was saved with state, such as a model, but this Checkpointer's "
                "state is empty. Give it the same objects. Nothing was changed."
            )
        self.plan, self._name, self._save_id = plan, contents.name, header.id if header else None
        self._lineage, plugins = job.directory.position.lineage, job.directory.policy.plugins
        self._entries = {k: v for k, v in contents.data.items() if k != KEY} if header else {}
        plugins.hook.on_resume(payload=MappingProxyType(copy.deepcopy(self._entries)), plan=plan)
        self._left_out = dict(header.plugins if header else {})
        for name, plugin in plugins.stateful().items():
            if name not in self._left_out:
                plan.skip(name, "not in the file")
            elif name not in plan.skipped:
                stored, before = self._left_out.pop(name), copy.deepcopy(plugin.state_dict())
                self.add(name, self._name, plugin.load_state_dict, stored, before)

    def report(self) -> LoadReport:
        return LoadReport(self._name, skipped=dict(self.plan.skipped))

    def extra(self, hidden: Collection[Any]) -> dict[str, Any]:
        return {key: value for key, value in self._entries.items() if key not in hidden}

    def note_origin(self) -> None:
        """Remember the checkpoint, and any plugin's state in it that the run goes on without."""
        left_out = sorted(name for name, state in self._left_out.items() if state)
        self._lineage.start_from((self.plan.step, self._save_id), left_out)


def _plain(value: Any, path: tuple[Any, ...]) -> Any:
    """A copy of nested data. Only what comes back exactly as it was is taken."""
    kind = type(value)
    if kind in _SIMPLE:
        return value
    if len(path) < _MAX_DEPTH and kind in (list, tuple):
        return kind(_plain(item, (*path, number)) for number, item in enumerate(value))
    if len(path) < _MAX_DEPTH and kind is dict:
        return {_plain(key, (*path, key)): _plain(v, (*path, key)) for key, v in value.items()}
    name = str(path[0]) + "".join(f"[{key!r}]" for key in path[1:4])
    why = f"it is a {kind.__name__}" if len(path) < _MAX_DEPTH else "it is nested too deep"
    raise ConfigError(
        f"{name} cannot be stored: {why}. With an empty state, a checkpoint's manifest takes only "
        "numbers, strings, None, lists, tuples and dicts. Convert it, or put it in a file of the "
        "folder. Nothing was saved."
    )
