"""From live objects to the plain entries of a file."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from torch import nn

from ckptreg import _torch_private
from ckptreg._errors import ConfigError, listing
from ckptreg._formats.stored import map_leaves
from ckptreg._formats.tensors import memory_key
from ckptreg._policy.scores import entry_path, put_entry, write_bests
from ckptreg._run.draft import Draft
from ckptreg._run.header import KEY, Header
from ckptreg._secrets import scrub_data
from ckptreg._session.comparing import DESCRIBED, PLUGINS, STATE, Holdings
from ckptreg._session.entries import Marks, bookkeeping_keys, reserved_keys
from ckptreg._session.incremental import refuse_sharded
from ckptreg._session.job import Job
from ckptreg._session.ranks import Ranks, world_size
from ckptreg._state import divergence, rng, zero
from ckptreg._state.plain import Flattener
from ckptreg._state.shards import LocalShard, is_sharded, local_shard, refuse_fsdp1
from ckptreg._state.wrappers import Unwrapped

# The endings of keys that hold no parameter, even after a plugin has renamed them.
_NEVER_TRAINED = ("running_mean", "running_var", "num_batches_tracked", "_extra_state")


@dataclass
class Payload:
    """One rank's state as plain data. Its tensors are the live ones, unless they were copied.

    Attributes:
        entries: The file's entries, less its header.
        described: The header's fields that describe the state.
        marks: The plugins' reasons to mark the checkpoint.
        watched: The tensors that show whether the model has diverged.
        holdings: What the ranks compare, if there are several or the state is sharded.
        expect_replicas: Whether the state is large, and probably the same on all ranks.
    """

    entries: dict[str, Any] = field(default_factory=dict)
    described: dict[str, Any] = field(default_factory=dict)
    marks: Marks = field(default_factory=Marks)
    watched: list[divergence.Watched] = field(default_factory=list)
    holdings: Holdings | None = None
    expect_replicas: bool = False

    def reason_to_mark(self) -> str | None:
        """Why the checkpoint is unfit to resume, if it is. This reads the model's tensors."""
        return "; ".join(filter(None, [divergence.diverged(self.watched), *self.marks])) or None

    def header(self, draft: Draft) -> Header:
        return replace(draft.header, **self.described)

    def transform(self, change: Callable[[Any], Any]) -> None:
        """Replace all the data that holds tensors, in one call, so that tied ones can stay tied."""
        trees = self.holdings.trees if self.holdings else {}
        data = (self.entries, self.described, self.watched, trees)
        self.entries, self.described, self.watched, trees = change(data)
        if self.holdings:
            self.holdings.trees = trees


def check_state(job: Job) -> None:
    """Refuse a state that could not be saved."""
    for name, module in job.state.modules.items():
        refuse_fsdp1(name, module)
    if job.incremental:
        refuse_sharded(sharded=job.state.is_sharded())
    layout, own = job.directory.policy.layout, bookkeeping_keys(job)
    keys = [layout.keys.get(name, name) for name in job.state.objects]
    if clashes := [key for key in keys if key in own or keys.count(key) > 1]:
        raise ConfigError(f"The name {clashes[0]!r} is taken in the file; rename it in state.")


def gather(job: Job, ranks: Ranks, draft: Draft, extra: Mapping[str, Any]) -> Payload:
    """Take the state on every rank."""
    payload = Payload()

    def fill() -> bool:
        sharded = _fill(payload, job, draft, extra, many_ranks=ranks.size > 1)
        if job.incremental:  # An object other than a module may hold the DTensors.
            refuse_sharded(sharded=sharded)
        if sharded and ranks.size < world_size():
            raise ConfigError("Sharded state is saved by all ranks, so distributed must be True.")
        if sharded:
            payload.transform(_with_local_shards)
        if ranks.rank:
            payload.entries = {}  # The file has rank 0's, and what differs comes from `holdings`.
        if job.snapshotter:
            payload.transform(job.snapshotter.take)
        alike = job.ranks_were_alike and not sharded
        return alike and payload.holdings is not None and payload.holdings.is_large()

    payload.expect_replicas = ranks.agree("save.gather", fill, all)
    return payload


def _fill(
    payload: Payload, job: Job, draft: Draft, extra: Mapping[str, Any], *, many_ranks: bool
) -> bool:
    """Fill a payload from the live objects. Gives whether any of them is sharded."""
    check_state(job)  # Again, since a model is wrapped in place.
    live, policy, step = job.state, job.directory.policy, draft.header.finished
    flattener, describer = Flattener({**live.objects, **live.plugins}), Flattener()
    state, description = live.capture(many_ranks=many_ranks)
    description = describer.payload(description)
    # Flattened first, so that plugins edit containers of their own and not the live objects'.
    named = flattener.payload(state) | scrub_data(flattener.payload(extra), job.storage_options)
    history = draft.catalog.history
    write_bests(named, policy.tracks, history, step)
    if policy.plugins.implements("on_save"):
        policy.plugins.hook.on_save(
            payload=named, checkpoint=draft.checkpoint, history=history, mark=payload.marks.add
        )
        named = flattener.payload(named)
    plugins = flattener.payload(
        {name: plugin.state_dict() for name, plugin in live.plugins.items()}
    )
    payload.watched = divergence.watched(live.modules if job.check_finite else {}, named)
    if job.check_finite and job.trainers_model is not None:
        # Checked now, since these are the live tensors, which a background save does not copy.
        payload.marks += filter(
            None, [divergence.diverged(divergence.watched_live(job.trainers_model))]
        )
    sharded = flattener.sharded or describer.sharded
    if many_ranks or sharded:
        payload.holdings = _holdings(job, named, plugins, description, step)
    payload.entries = _in_file_terms(job, named, step)
    if job.translator:
        job.translator.outgoing(payload.entries)
        payload.entries = flattener.payload(payload.entries)
    payload.described = {
        "keys": dict(policy.layout.keys),
        "key_prefix": policy.layout.key_prefix,
        "state": {**description, "notes": flattener.notes},
        "plugins": plugins,
        # Last, since asking a loader for its state can draw from the generators.
        "ranks": [{"rng": rng.capture(live.modules.values()), "state": {}, "notes": []}],
    }
    if job.incremental:
        payload.described["state"]["start"] = job.directory.position.lineage.start
    return sharded


def _holdings(
    job: Job, payload: dict[str, Any], plugins: dict[str, Any], description: Any, step: int
) -> Holdings:
    """What the ranks will compare: the state under its own names, before any translation."""
    live, step_key = job.state, job.directory.policy.layout.step_key
    # A ZeRO optimizer is whole on rank 0, and an adapter's extra entries are rank 0's.
    named = {
        name: value
        for name, value in payload.items()
        if not (name in live.optimizers and zero.inside(live.optimizers[name]))
        and (name in live.objects or not job.translator)
    }
    if step_key and entry_path(step_key)[0] in named:
        put_entry(named, step_key, step)
    trees = {(STATE, name): value for name, value in named.items()}
    trees |= {(PLUGINS, name): value for name, value in plugins.items()}
    trees[DESCRIBED] = description
    modules = {n: m for n, m in live.modules.items() if isinstance(named.get(n), Mapping)}
    return Holdings(
        map_leaves(trees, lambda leaf: leaf),  # A translator edits the containers in place.
        {name: _buffer_keys(module, named[name]) for name, module in modules.items()},
        set(live.optimizers),
        translated=job.translator is not None,
    )


def _in_file_terms(job: Job, payload: dict[str, Any], step: int) -> dict[str, Any]:
    """The payload under the layout's keys, with the step."""
    layout = job.directory.policy.layout
    if layout.key_prefix and "model" in payload:
        prefix, weights = layout.key_prefix, payload["model"]
        versions = _torch_private.versions(weights)
        payload["model"] = _torch_private.with_versions(
            {prefix + key: value for key, value in weights.items()},
            {(prefix + path).rstrip("."): version for path, version in versions.items()},
        )
    entries = {layout.keys.get(name, name): value for name, value in payload.items()}
    if KEY in entries or layout.step_key in entries or len(entries) < len(payload):
        taken = reserved_keys(job) & payload.keys() - job.state.objects.keys()
        raise ConfigError(f"A plugin has put a reserved name in the payload: {listing(taken)}.")
    if layout.step_key:
        put_entry(entries, layout.step_key, step)
    return entries


def _buffer_keys(module: nn.Module, stored: Any) -> set[str]:
    """The keys of a module's stored state that are not parameters. Unknown keys count as such."""
    keys = Unwrapped(module).buffers()
    return {key for key in stored if key in keys or str(key).endswith(_NEVER_TRAINED)}


def _with_local_shards(data: Any) -> Any:
    """A copy of nested data, in which one ``LocalShard`` stands for all views of each DTensor."""
    shards: dict[Any, LocalShard] = {}

    def convert(value: Any) -> Any:
        if not is_sharded(value):
            return value
        if id(value) not in shards:
            shard = local_shard(value)
            view = (memory_key(shard.values) or id(value), shard.shape)
            shards[id(value)] = shards.setdefault(view, shard)
        return shards[id(value)]

    return map_leaves(data, convert)
