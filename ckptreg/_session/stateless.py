"""Saving and resuming with an empty state, where all else is in a framework's own files.

Nothing here imports torch, so a manifest holds plain data only: ``extra``, the plugins' state, and
what ``on_save`` adds.
"""

from __future__ import annotations

import copy
import pickle
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import replace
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
from ckptreg._run.header import KEY, header_of
from ckptreg._secrets import scrub_data
from ckptreg._session.entries import Marks, stateful_plugins
from ckptreg._session.job import Job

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
        plugins = {name: plugin.state_dict() for name, plugin in stateful_plugins(job).items()}
        self.described: dict[str, Any] = {"plugins": _plain(plugins, ())}

    def reason_to_mark(self) -> str | None:
        return "; ".join(self._marks) or None

    def encode(self, draft: Draft) -> _Manifest:
        return _Manifest({**self._entries, KEY: replace(draft.header, **self.described).dump()})


class _Manifest:
    """Plain data as the bytes of a ``.pth``."""

    def __init__(self, data: dict[str, Any]) -> None:
        records = {
            "data.pkl": pickle.dumps(data, protocol=2),
            "byteorder": sys.byteorder.encode(),
            "version": b"3\n",
        }
        entries = [(name, len(record), [record]) for name, record in records.items()]
        self._bytes = b"".join(zip_frames.archive(entries, checksums={}))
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


class PlainFile(Mapping[str, Any]):
    """A manifest's entries, for ``on_resume``."""

    def __init__(self, contents: Contents) -> None:
        self.name, self.header = contents.name, header_of(contents)
        tensors = any(isinstance(v, StoredTensor | TorchValue) for v in leaves(contents.data))
        if tensors or not contents.folder:
            raise MismatchError(
                f"{self.name} was saved with state, such as a model, but this Checkpointer's state "
                "is empty. Give it the same objects. Nothing was changed."
            )
        self.entries = {k: v for k, v in contents.data.items() if k != KEY} if self.header else {}

    def __getitem__(self, name: str) -> Any:
        return copy.deepcopy(self.entries[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self.entries)

    def __len__(self) -> int:
        return len(self.entries)


class PlainRestoration:
    """A resume that has only the plugins' state to load."""

    edits: tuple[str, ...] = ()

    def __init__(self, job: Job, file: PlainFile, plan: ResumePlan) -> None:
        self.file, self.plan, self._plugins = file, plan, stateful_plugins(job)
        self._lineage = job.directory.position.lineage
        self._step_key = job.directory.policy.layout.step_key
        job.directory.policy.plugins.hook.on_resume(payload=file, plan=plan)
        self._stored = file.header.plugins if file.header else {}
        for name in self._plugins.keys() - self._stored.keys():
            plan.skip(name, "not in the file")

    def apply(self, on_all_ranks: Callable[[Callable[[], None]], object]) -> None:
        """Load every plugin's state, or none. ``on_all_ranks`` raises if any rank has failed."""

        def attempt() -> None:
            for name, plugin in self._plugins.items():
                if name not in self.plan.skipped:
                    undo.callback(plugin.load_state_dict, copy.deepcopy(plugin.state_dict()))
                    try:
                        plugin.load_state_dict(self._stored[name])
                    except Exception as error:
                        raise MismatchError(
                            f"{name!r} refused its state in {self.file.name}: {error!r}. Nothing "
                            f"was changed. To resume without it, pass skip=[{name!r}]."
                        ) from error

        with ExitStack() as undo:
            on_all_ranks(attempt)
            undo.pop_all()

    def report(self) -> LoadReport:
        return LoadReport(self.file.name, skipped=dict(self.plan.skipped))

    def extra(self) -> dict[str, Any]:
        return {key: self.file[key] for key in self.file if key != self._step_key}

    def note_origin(self) -> None:
        """Remember the checkpoint, and any plugin's state in it that the run goes on without."""
        loaded, header = self._plugins.keys() - self.plan.skipped.keys(), self.file.header
        left_out = sorted(
            name for name, held in self._stored.items() if held and name not in loaded
        )
        self._lineage.start_from((self.plan.step, header.id if header else None), left_out)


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
