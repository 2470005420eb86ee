"""From live objects to the plain entries of a file."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn

from ckptreg import _torch_private
from ckptreg._errors import ConfigError, PluginError, listing
from ckptreg._formats.stored import map_leaves
from ckptreg._formats.tensors import memory_key
from ckptreg._policy.scores import entry_path, put_entry, write_bests
from ckptreg._run.directory import Directory
from ckptreg._run.draft import Draft
from ckptreg._run.header import KEY, Header
from ckptreg._secrets import scrub_data
from ckptreg._session.comparing import DESCRIBED, PLUGINS, STATE, Holdings
from ckptreg._session.translator import Translator
from ckptreg._state import divergence, rng, zero
from ckptreg._state.live import LiveState
from ckptreg._state.plain import Flattener
from ckptreg._state.shards import LocalShard, is_sharded, local_shard, refuse_fsdp1
from ckptreg._state.wrappers import Unwrapped

# The endings of keys that hold no parameter, even after a plugin has renamed them.
_NEVER_TRAINED = ("running_mean", "running_var", "num_batches_tracked", "_extra_state")


@dataclass
class Payload:
    """A file's entries, less its header. Tensors are still the live ones.

    ``marks`` are the plugins' reasons to mark the checkpoint. ``watched`` are the tensors that
    may give one more. ``holdings`` is there if the ranks have anything to compare or to join.
    """

    entries: dict[str, Any]
    sharded: bool
    holdings: Holdings | None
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
        self._refuse_fsdp1()
        self.ranks_were_alike = True  # Whether the large tensors were replicas at the last save.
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

    def _refuse_fsdp1(self) -> None:
        for name, module in self._state.modules.items():
            refuse_fsdp1(name, module)

    def check_extra(self, extra: Mapping[str, Any] | None) -> dict[str, Any]:
        if extra is not None and not isinstance(extra, Mapping):
            raise ConfigError(f"extra must be a mapping, not a {type(extra).__name__}.")
        if taken := [name for name in extra or () if name in self._reserved]:
            raise ConfigError(f"extra cannot have {listing(taken)}: the checkpoint uses that name.")
        return dict(extra or {})

    def build(self, draft: Draft, extra: Mapping[str, Any], *, many_ranks: bool) -> Payload:
        """Gather the entries, and fill in the parts of the draft's header that describe them."""
        header, live = draft.header, self._state
        self._refuse_fsdp1()  # Again, since a model is wrapped in place.
        flattener, describer = Flattener({**live.objects, **live.plugins}), Flattener()
        state, header.state = live.capture(many_ranks=many_ranks)
        # Flattened first, so that plugins edit containers of their own and not the live objects'.
        payload = flattener.payload(state) | scrub_data(flattener.payload(extra), self._options)
        header.state = describer.payload(header.state)
        marks: list[str] = []
        write_bests(payload, self._tracks, draft.history, header.step)
        if self._plugins.implements("on_save"):
            arguments = {"checkpoint": draft.checkpoint, "history": draft.history}
            self._plugins.notify("on_save", payload=payload, mark=_marker(marks), **arguments)
            payload = flattener.payload(payload)
        header.plugins = flattener.payload({n: p.state_dict() for n, p in live.plugins.items()})
        watched = divergence.watched(self._checked, payload)
        sharded = flattener.sharded or describer.sharded
        holdings = self._holdings(payload, header) if many_ranks or sharded else None
        entries = self._in_file_terms(payload, header.step)
        if self._translator:
            self._translator.outgoing(entries)
            entries = flattener.payload(entries)
        header.state["notes"] = flattener.notes
        header.keys, header.key_prefix = dict(self._layout.keys), self._layout.key_prefix
        # Last, since asking a loader for its state can draw from the generators.
        header.ranks = [{"rng": rng.capture(live.modules.values()), "state": {}, "notes": []}]
        if holdings and sharded:
            entries, header.state, header.plugins, holdings.trees = _with_local_shards(
                entries, header.state, header.plugins, holdings.trees
            )
        return Payload(entries, sharded, holdings, marks, watched)

    def _holdings(self, payload: dict[str, Any], header: Header) -> Holdings:
        """What the ranks will compare: the state under its own names, before any translation."""
        live, step_key = self._state, self._layout.step_key
        # A ZeRO optimizer is whole on rank 0, and an adapter's extra entries are rank 0's.
        named = {
            name: value
            for name, value in payload.items()
            if not (name in live.optimizers and zero.inside(live.optimizers[name]))
            and (name in live.objects or not self._translator)
        }
        if step_key and entry_path(step_key)[0] in named:
            put_entry(named, step_key, header.step)
        trees = {(STATE, name): value for name, value in named.items()}
        trees |= {(PLUGINS, name): value for name, value in header.plugins.items()}
        trees[DESCRIBED] = header.state
        modules = {n: m for n, m in live.modules.items() if isinstance(named.get(n), Mapping)}
        return Holdings(
            map_leaves(trees, lambda leaf: leaf),  # A translator edits the containers in place.
            {name: _buffer_keys(module, named[name]) for name, module in modules.items()},
            set(live.optimizers),
            translated=self._translator is not None,
        )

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


def _buffer_keys(module: nn.Module, stored: Any) -> set[str]:
    """The keys of a module's stored state that are not parameters. Unknown keys count as such."""
    bare = Unwrapped(module)
    names = (name for name, _ in bare.module.named_buffers(remove_duplicate=False))
    keys = {bare.bare_key(name).replace("_checkpoint_wrapped_module.", "") for name in names}
    return {key for key in stored if key in keys or str(key).endswith(_NEVER_TRAINED)}


def _with_local_shards(*trees: Any) -> list[Any]:
    """Copies of nested data, in which one ``LocalShard`` stands for all views of each DTensor."""
    shards: dict[Any, LocalShard] = {}

    def convert(value: Any) -> Any:
        if not is_sharded(value):
            return value
        if id(value) not in shards:
            shard = local_shard(value)
            view = (memory_key(shard.values) or id(value), shard.shape)
            shards[id(value)] = shards.setdefault(view, shard)
        return shards[id(value)]

    return [map_leaves(tree, convert) for tree in trees]
