"""From live objects to the plain entries of a file."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from ckptreg import _torch_private
from ckptreg._errors import ConfigError, PluginError, listing, warn
from ckptreg._formats.encoding import Encoded
from ckptreg._formats.stored import leaves, map_leaves
from ckptreg._policy.scores import entry_path, put_entry, write_bests
from ckptreg._run.directory import Directory
from ckptreg._run.draft import Draft
from ckptreg._run.header import KEY
from ckptreg._secrets import scrub_data
from ckptreg._session.translator import Translator
from ckptreg._state import divergence, rng
from ckptreg._state.live import LiveState
from ckptreg._state.plain import Flattener
from ckptreg._state.shards import block_of, is_sharded

# State up to this size, such as a loader's, may differ between ranks. Of larger, rank 0's is saved.
_PER_RANK_BYTES = 2**20


@dataclass
class Payload:
    """A file's entries, less its header. Tensors are still the live ones.

    ``marks`` are the plugins' reasons to mark the checkpoint. ``watched`` are the tensors that
    may give one more.
    """

    entries: dict[str, Any]
    sharded: bool
    mine: dict[str, Any]
    marks: list[str]
    watched: list[divergence.Watched]

    def mark(self) -> str | None:
        """Why the checkpoint is unfit to resume, if it is. This reads the model's tensors."""
        return "; ".join(filter(None, [divergence.diverged(self.watched), *self.marks])) or None


class PayloadBuilder:
    def __init__(
        self,
        state: LiveState,
        run: Directory,
        translator: Translator | None,
        *,
        check_finite: bool,
        storage_options: Mapping[str, Any] | None,
    ) -> None:
        self._state, self._translator, self._options = state, translator, storage_options
        self._checked = state.modules if check_finite else {}
        for module in self._checked.values():
            divergence.remember_start(module)
        self._plugins, self._tracks = run.plugins, run.tracks
        self._layout = layout = run.layout
        entries = [entry for track in self._tracks for entry in track.entries]
        entries += [layout.step_key] if layout.step_key else []
        # A nested entry shares its top-level key with whatever else is in there.
        own = {KEY, *(entry for entry in entries if len(entry_path(entry)) == 1)}
        keys = [layout.keys.get(name, name) for name in state.objects]
        if clashes := [key for key in keys if key in own or keys.count(key) > 1]:
            raise ConfigError(f"The name {clashes[0]!r} is taken in the file; rename it in state.")
        self._reserved = {*own, *keys, *state.objects, *layout.keys, *layout.keys.values()}

    def check_extra(self, extra: Mapping[str, Any] | None) -> dict[str, Any]:
        if extra is not None and not isinstance(extra, Mapping):
            raise ConfigError(f"extra must be a mapping, not a {type(extra).__name__}.")
        if taken := [name for name in extra or () if name in self._reserved]:
            raise ConfigError(f"extra cannot have {listing(taken)}: the checkpoint uses that name.")
        return dict(extra or {})

    def build(self, draft: Draft, extra: Mapping[str, Any], *, many_ranks: bool) -> Payload:
        """Gather the entries, and fill in the parts of the draft's header that describe them."""
        header, live = draft.header, self._state
        flattener = Flattener([*live.objects, *live.plugins])
        state, header.state = live.capture(many_ranks=many_ranks)
        # Flattened first, so that plugins edit containers of their own and not the live objects'.
        payload = flattener.payload(state) | scrub_data(flattener.payload(extra), self._options)
        header.state = Flattener().payload(header.state)
        marks: list[str] = []
        write_bests(payload, self._tracks, draft.history, header.step)
        if self._plugins.implements("on_save"):
            arguments = {"checkpoint": draft.checkpoint, "history": draft.history}
            self._plugins.notify("on_save", payload=payload, mark=_marker(marks), **arguments)
            payload = flattener.payload(payload)
        header.plugins = flattener.payload({n: p.state_dict() for n, p in live.plugins.items()})
        watched = divergence.watched(self._checked, payload)
        own = {name: payload[name] for name in live.others if many_ranks and name in payload}
        entries = self._in_file_terms(payload, header.step)
        if self._translator:
            self._translator.outgoing(entries)
            entries = flattener.payload(entries)
        if flattener.sharded:
            entries = map_leaves(entries, lambda v: block_of(v) if is_sharded(v) else v)
        header.state["notes"] = flattener.notes
        header.keys, header.key_prefix = dict(self._layout.keys), self._layout.key_prefix
        # Last, since asking a loader for its state can draw from the generators.
        mine: dict[str, Any] = {"rng": rng.capture()}
        mine["samples"] = {name: _sample(v) for name, v in own.items() if not _is_small(v)}
        if own := {n: map_leaves(v, _on_cpu) for n, v in own.items() if n not in mine["samples"]}:
            mine.update(state=own, notes=[note for note in flattener.notes if note[0][0] in own])
        return Payload(entries, flattener.sharded, mine, marks, watched)

    def _in_file_terms(self, payload: dict[str, Any], step: int) -> dict[str, Any]:
        layout = self._layout
        if layout.key_prefix and "model" in payload:
            prefix, weights = layout.key_prefix, payload["model"]
            versions = _torch_private.versions(weights)
            payload["model"] = _torch_private.with_versions(
                {prefix + key: value for key, value in weights.items()},
                {(prefix + path).rstrip("."): version for path, version in versions.items()},
            )
        entries = {layout.keys.get(name, name): value for name, value in payload.items()}
        if KEY in entries or layout.step_key in entries or len(entries) < len(payload):
            taken = self._reserved & payload.keys() - self._state.objects.keys()
            raise ConfigError(f"A plugin has put a reserved name in the payload: {listing(taken)}.")
        if layout.step_key:
            put_entry(entries, layout.step_key, step)
        return entries


def _marker(marks: list[str]) -> Callable[[str], None]:
    def mark(reason: str) -> None:
        if not isinstance(reason, str) or not reason:
            raise PluginError(f"mark takes the reason as text, not {reason!r}.")
        marks.append(reason)

    return mark


def merge_ranks(parts: list[dict[str, Any] | None]) -> list[dict[str, Any] | None]:
    """Each rank's generators, and of its small state only what differs from rank 0's."""
    first = (parts[0] or {}).get("state", {})
    usual = {name: _encoded(value) for name, value in first.items()}
    samples = [part["samples"] for part in parts if part]
    if lost := {n for s in samples for n in {*s, *samples[0]} if s.get(n) != samples[0].get(n)}:
        warn(
            f"{listing(sorted(lost))} differs between the ranks, and is over 1 MB, so only rank "
            "0's is saved. Make it a DTensor, or save it on each rank with ckptreg.write."
        )
    merged: list[dict[str, Any] | None] = []
    for part in parts:
        state = (part or {}).get("state", {})
        own = {name: value for name, value in state.items() if _encoded(value) != usual.get(name)}
        notes = [note for note in (part or {}).get("notes", ()) if note[0][0] in own]
        merged.append(part and {"rng": part["rng"], "state": own, "notes": notes})
    return merged


def _encoded(value: Any) -> bytes:
    return b"".join(map(bytes, Encoded(value)))


def _is_small(value: Any) -> bool:
    found = list(leaves(value))
    tensors = [leaf for leaf in found if isinstance(leaf, torch.Tensor)]
    size = 8 * len(found) + sum(tensor.numel() * tensor.element_size() for tensor in tensors)
    return size <= _PER_RANK_BYTES and not any(map(is_sharded, tensors))


def _sample(value: Any) -> int:
    """A checksum of a few elements of each tensor: enough to notice that the ranks differ."""
    few = [
        leaf.flatten()[:: leaf.numel() // 16 + 1].tolist() if type(leaf) is torch.Tensor else leaf
        for leaf in leaves(value)
        if not is_sharded(leaf) and getattr(leaf, "layout", torch.strided) == torch.strided
    ]
    return zlib.crc32(ascii(few).encode())


def _on_cpu(value: Any) -> Any:
    return value.to("cpu", copy=True) if isinstance(value, torch.Tensor) else value
