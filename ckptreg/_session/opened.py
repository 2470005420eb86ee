"""A file that is about to be loaded, with its entries under the state's own names."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from ckptreg import _torch_private
from ckptreg._errors import ConfigError, MismatchError, advice, listing, warn
from ckptreg._formats.blob import Blob
from ckptreg._formats.contents import Contents, reading
from ckptreg._formats.locate import STEP_KEYS, candidates, find_weights
from ckptreg._formats.stored import StoredTensor, leaves, map_leaves
from ckptreg._policy.layout import Layout
from ckptreg._policy.registry import Plugins
from ckptreg._policy.weights import Purpose
from ckptreg._run.header import KEY, header_of
from ckptreg._run.scan import stored_step
from ckptreg._session.job import Translator
from ckptreg._session.ranks import world_size
from ckptreg._session.selecting import selected
from ckptreg._session.uniting import PerRank, unite
from ckptreg._state.remapping import Remapped
from ckptreg._state.revive import Reviver
from ckptreg._storage.sources import Source, StorageOptions, open_model


@contextmanager
def open_weights(
    source: Source | Mapping[str, Any],
    options: StorageOptions,
    name: str | None = None,
    layout: Layout | None = None,
) -> Iterator[Opened]:
    """Open a source of weights. No tensor is read until it is asked for.

    ``name`` is what messages call a source that is a mapping.
    """
    if isinstance(source, Mapping):
        contents = Contents(Blob.of(b"", name or "the given state dict"), "memory", source)
    else:
        contents = open_model(selected(source, options), options)
    with contents:
        yield Opened(contents, layout or Layout())


class Opened(Mapping[str, Any]):
    """An open checkpoint. As a mapping it gives copies with real tensors, for ``on_resume``.

    With a ``rank``, it shows that rank's own state. With none, it shows the union of the ranks'.
    """

    def __init__(self, contents: Contents, layout: Layout, rank: int | None = None) -> None:
        self.header = unite(contents) if rank is None else header_of(contents)
        self.name, self.data, self._layout = contents.name, contents.data, layout
        self.contents = contents
        # Our own files say how they were written, so they open under any layout.
        self._keys = self.header.keys if self.header else layout.keys
        self._prefix = self.header.key_prefix if self.header else layout.key_prefix
        self._rank, self._ranks = rank, self.header.ranks if self.header else []
        self._first: dict[str, Any] = self.header.state if self.header else {}
        with reading(self.name):
            known = rank is not None and rank < len(self._ranks)
            self.mine: dict[str, Any] = (self._ranks[rank or 0] if known else None) or {}
            self.described = self._first
            if described := self.mine.get("described"):
                self.described = {
                    **described,
                    "names": [*self._first["names"], *described["names"]],
                }
            own = [*self.mine.get("state", {}), *self.mine.get("plugins", {})]
            if self.header:
                self.header.plugins = {**self.header.plugins, **self.mine.get("plugins", {})}
            notes = [note for note in self._first.get("notes", ()) if note[0][0] not in own]
            self.reviver = Reviver(self.name, [*notes, *self.mine.get("notes", ())])
            self.entries = self._named()

    def check_world_size(self, size: int, names: Collection[str]) -> None:
        """Refuse or warn if a job of this size cannot get these names back as they were saved."""
        saved, per_rank = len(self._ranks), PerRank(self.header, self.name)
        fixed = [name for name in (*per_rank.modules, *per_rank.optimizers) if name in names]
        if saved != size and fixed:
            way_out = f"pass skip={fixed!r} to resume the rest"
            if per_rank.modules and not per_rank.problem:
                way_out = "start a new run from its weights with init_from"
            raise MismatchError(
                f"{self.name} is from {saved} ranks that each hold their own {listing(fixed)}, and "
                f"this job has {size}. Resume it on {saved} ranks{advice(f', or {way_out}')}."
            )
        absent = [rank for rank in range(size) if rank >= saved or self._ranks[rank] is None]
        held = {name for rank in self._ranks for name in (rank or {}).get("state", ())}
        if not saved or (saved == size and not absent) or not {"rng", *held} & {*names}:
            return
        found = saved - self._ranks.count(None)
        if not absent:
            detail = f"The state that only {_span(range(size, saved))} had is left out."
        else:
            detail = (
                f"It has no state of {_span(absent)}: generators stay as they are there, and all "
                "else, such as a loader's position, is rank 0's."
            )
        warn(
            f"{self.name} is from {found} rank{'s' * (found != 1)}, not {size}, so this resume is "
            f"not exact. {detail}"
        )

    def read_all(self, translator: Translator | None) -> None:
        """Read and verify every tensor but the sharded ones, of which a rank needs only its own."""
        reader = self.reviver.reader
        if world_size() == 1:  # Several ranks on one machine share one read through the cache.
            with reading(self.name):
                self.contents.blob.expect_one_pass()
        # Rank 0 verifies the whole file, so another rank reads only what it is going to use.
        wanted = self.entries if self._rank and not translator else self.data
        reader.load([leaf for leaf in leaves(wanted) if not _is_sharded(leaf)])
        if translator and isinstance(self.data, dict):
            self.data = map_leaves(self.data, lambda v: v if _is_sharded(v) else reader.load(v))
            translator.incoming(self.data)
            self.entries = self._named()

    def _named(self) -> dict[str, Any]:
        if not isinstance(self.data, Mapping):
            return {}
        names = {key: name for name, key in self._keys.items()}
        entries: dict[Any, Any] = {
            names.get(key, key): value
            for key, value in self.data.items()
            if key != KEY and not (key in self._keys and self._keys[key] in self.data)
        }
        if isinstance(entries.get("model"), Mapping):
            entries["model"] = self._without_prefix(entries["model"])
        return self._with_own_state(entries)

    def _with_own_state(self, entries: dict[str, Any]) -> dict[str, Any]:
        for name, patch in self.mine.get("patches", {}).items():
            if isinstance(weights := entries.get(name), Mapping):
                patched = {key: patch.get(key, value) for key, value in weights.items()}
                versions = _torch_private.versions(weights)
                entries[name] = _torch_private.with_versions(patched, versions)
        # An entry that was left out of the file, as a best file may, is absent for every rank.
        left_out = set(self._first.get("names", ())) - entries.keys()
        return entries | {n: v for n, v in self.mine.get("state", {}).items() if n not in left_out}

    def _without_prefix(self, weights: Mapping[str, Any]) -> Mapping[str, Any]:
        prefix = self._prefix
        if not prefix or not all(str(key).startswith(prefix) for key in weights):
            return weights
        versions = _torch_private.versions(weights).items()
        return _torch_private.with_versions(
            {key.removeprefix(prefix): value for key, value in weights.items()},
            {f"{p}."[len(prefix) : -1]: v for p, v in versions if f"{p}.".startswith(prefix)},
        )

    def weights(self, name: str = "model", key: str | None = None) -> Mapping[str, Any]:
        """The file's weights for a module: those under ``key``, its own name, or the main ones."""
        if key is not None:
            found = find_weights(self.entries if key in self.entries else self.data, self.name, key)
            return self._without_prefix(found) if key == self._keys.get("model") else found
        for entry in (name, "model"):
            weights: Mapping[str, Any] = self.entry(entry)[1]
            ours = entry in self.described.get("modules", ()) and weights is not None
            if ours or (entry != "model" and any(not path for path, _ in candidates(weights))):
                return weights
        renamed = self._keys.get("model")
        key = renamed if isinstance(self.data, Mapping) and renamed in self.data else None
        return self._without_prefix(find_weights(self.data, self.name, key))

    def remap(
        self,
        key: str | None = None,
        plugins: Plugins | None = None,
        target: Mapping[str, Any] | None = None,
        purpose: Purpose = "init",
        spill: Callable[[Any], Any] | None = None,
    ) -> Remapped:
        """The main weights, or those under ``key``, without wrappers and after the plugins."""
        weights, plugins = self.weights(key=key), plugins or Plugins()
        target, entry = target or {}, self.name_of(weights)
        return Remapped(weights, self.reviver, target, plugins, purpose, entry=entry, spill=spill)

    def name_of(self, weights: Mapping[str, Any]) -> str | None:
        """The entry that these weights are. The notes on converted values go by its name."""
        return next((name for name, value in self.entries.items() if value is weights), None)

    def entry(self, name: str) -> tuple[str, Any]:
        """The key and value for a name in the state, by the ways in which people spell it."""
        for key in (name, f"{name}_state_dict", f"{name}_state"):
            if self.entries.get(key) is not None:
                return key, self.entries[key]
        for key in (f"{name}_states", f"{name}s"):  # Lightning's lists.
            if not self.header and isinstance(found := self.entries.get(key), list):
                return key, found[0] if len(found) == 1 else None
        return name, None

    def step(self, named: int | None) -> int | None:
        """The step by the header, the layout's key, the file's name, or the one usual key."""
        if self.header:
            return self.header.finished
        with reading(self.name):
            for step in (stored_step(self.data, self._layout), named):
                if step is not None:
                    return step
            found = {key: stored_step(self.data, Layout(step_key=key)) for key in STEP_KEYS}
        steps = {key: step for key, step in found.items() if step is not None}
        if len(set(steps.values())) > 1:
            raise ConfigError(
                f"{self.name} has {steps}, and any of them may be the step."
                + advice(" Say which is the step, with layout=Layout(step_key=...).")
            )
        return next(iter(steps.values()), None)

    def __getitem__(self, name: str) -> Any:
        return self.reviver.reader.load(self.entries[name])

    def __contains__(self, name: object) -> bool:
        return name in self.entries

    def __iter__(self) -> Iterator[str]:
        return iter(self.entries)

    def __len__(self) -> int:
        return len(self.entries)


def _is_sharded(value: Any) -> bool:
    return isinstance(value, StoredTensor) and value.kind == "sharded"


def _span(ranks: Sequence[int]) -> str:
    return f"ranks {ranks[0]} to {ranks[-1]}" if ranks[1:] else f"rank {ranks[0]}"
