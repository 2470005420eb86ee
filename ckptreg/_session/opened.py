"""A file that is about to be loaded, with its entries under the state's own names."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from ckptreg import _torch_private
from ckptreg._errors import ConfigError
from ckptreg._formats.contents import Contents, reading
from ckptreg._formats.locate import candidates, find_weights
from ckptreg._formats.stored import StoredTensor, leaves, map_leaves
from ckptreg._policy.layout import Layout
from ckptreg._run.header import KEY, header_of
from ckptreg._run.scan import stored_step
from ckptreg._session.translator import Translator
from ckptreg._state.revive import Reviver

_USUAL_STEPS = ("epoch", "step", "global_step", "iteration", "iter")


class Opened(Mapping[str, Any]):
    """As a mapping, it gives copies with real tensors: that is what ``on_resume`` sees."""

    def __init__(self, contents: Contents, layout: Layout, rank: int | None = None) -> None:
        self.name, self.data, self._layout = contents.name, contents.data, layout
        self.header = header_of(contents)
        self.described: dict[str, Any] = self.header.state if self.header else {}
        # Our own files say how they were written, so they open under any layout.
        self._keys = self.header.keys if self.header else layout.keys
        self._prefix = self.header.key_prefix if self.header else layout.key_prefix
        ranks = self.header.ranks if self.header else []
        with reading(self.name):
            self.mine = (ranks[rank] if rank is not None and rank < len(ranks) else None) or {}
            own = self.mine.get("state", {})
            notes = [note for note in self.described.get("notes", ()) if note[0][0] not in own]
            self.reviver = Reviver(self.name, [*notes, *self.mine.get("notes", ())])
        self.entries = self._named()

    def read_all(self, translator: Translator | None) -> None:
        """Read and verify every tensor but the sharded ones, of which a rank needs only its own."""
        reader = self.reviver.reader
        reader.load([leaf for leaf in leaves(self.data) if not _is_sharded(leaf)])
        if translator and isinstance(self.data, dict):
            self.data = map_leaves(self.data, lambda v: v if _is_sharded(v) else reader.load(v))
            translator.incoming(self.data)
            self.entries = self._named()

    def _named(self) -> dict[str, Any]:
        if not isinstance(self.data, Mapping):
            return {}
        names = {key: name for name, key in self._keys.items()}
        entries = {
            names.get(key, key): value
            for key, value in self.data.items()
            if key != KEY and not (key in self._keys and self._keys[key] in self.data)
        }
        if isinstance(entries.get("model"), Mapping):
            entries["model"] = self._without_prefix(entries["model"])
        return {**entries, **self.mine.get("state", {})}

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
            return self.header.step
        with reading(self.name):
            for step in (stored_step(self.data, self._layout), named):
                if step is not None:
                    return step
            found = {key: stored_step(self.data, Layout(step_key=key)) for key in _USUAL_STEPS}
        steps = {key: step for key, step in found.items() if step is not None}
        if len(set(steps.values())) > 1:
            raise ConfigError(
                f"{self.name} has {steps}. Say which is the step, with layout=Layout(step_key=...)."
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
