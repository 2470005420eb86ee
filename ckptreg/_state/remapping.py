"""A file's weights, unwrapped and put through the plugins. Tensors are read only when needed."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

from ckptreg import _torch_private
from ckptreg._errors import MismatchError, listing
from ckptreg._formats.contents import reading
from ckptreg._formats.limits import MAX_DEPTH, LimitError
from ckptreg._formats.stored import StoredTensor
from ckptreg._formats.tensors import TensorReader
from ckptreg._policy.keys import moved_versions, unwrapped
from ckptreg._policy.registry import Plugins
from ckptreg._policy.report import KeyReport
from ckptreg._policy.weights import Deferred, Purpose, Weights
from ckptreg._state.objects import is_unused_lazy
from ckptreg._state.revive import ABSENT, Reviver, Unrevivable, is_tensor
from ckptreg._state.shards import is_sharded, sharded_like


class _InFile(Deferred):
    def __init__(self, stored: StoredTensor, reader: TensorReader) -> None:
        self.stored, self.shape, self._reader = stored, stored.shape, reader

    def load(self) -> Any:
        return self._reader.load(self.stored)


class _Spilling(Weights):
    """Weights that pass each tensor that a plugin makes through ``spill``, to save memory."""

    spill: Callable[[Any], Any]

    def _set(self, origin: KeyReport, value: Any) -> None:
        super()._set(origin, self.spill(value))


class Remapped:
    """The result of ``remap_keys`` for one module.

    ``values`` holds tensors that are still stored, unless a plugin replaced them. ``origins``,
    ``kept`` and ``dropped`` are the plugins' log. ``written`` has the file's spelling of each key
    that the plugins were given. ``count`` has an averaged model's, which they are not given.
    ``set_aside`` has what was dropped for its shape, which the module's own code may still take.
    ``unusable`` says why a value could not be made into the object that it was.

    ``name`` is the module's name in the state, and ``entry`` its name in the file, if that differs.
    ``adapter`` is peft's edit, which follows the plugins. ``spill`` may give a ``StoredTensor`` in
    place of a tensor that a plugin has made.
    """

    def __init__(
        self,
        stored: Mapping[str, Any],
        reviver: Reviver,
        target: Mapping[str, Any],
        plugins: Plugins,
        purpose: Purpose,
        name: str = "model",
        entry: str | None = None,
        *,
        adapter: Callable[[Weights], None] | None = None,
        spill: Callable[[Any], Any] | None = None,
    ) -> None:
        self._reader = reviver.reader
        with reading(reviver.name):  # Much of what follows lists all the modules above each key.
            if any(key.count(".") > MAX_DEPTH and key not in target for key in stored):
                raise LimitError(f"one of its weights' keys has more than {MAX_DEPTH} dots")
        others = [key for key in stored if not key.startswith("module.")]
        self.count: dict[str, Any] = {}
        if len(stored) > 1 and others in (["n_averaged"], ["steps"]) and others[0] not in target:
            # torch's or mmengine's averaged model: but for its count, a wrapper like any other.
            self.count = {key: stored[key] for key in others}
            rest = {key: value for key, value in stored.items() if key not in others}
            stored = _torch_private.with_versions(rest, _torch_private.versions(stored))
        bare = unwrapped(stored, target)
        if twice := [key for key, count in Counter(bare.values()).items() if count > 1]:
            raise MismatchError(
                f"{reviver.name} has {listing(twice)} both with and without a wrapper's prefix. "
                "Remove one of each pair."
            )
        weights = (_Spilling if spill else Weights)(
            {
                bare[key]: _InFile(value, self._reader)
                if isinstance(value, StoredTensor)
                else self._reader.load(value)
                for key, value in stored.items()
            },
            name,
        )
        if spill and isinstance(weights, _Spilling):
            weights.spill = lambda value: self._deferred(spill(value))
        plugins.remap(weights, target, purpose)
        if adapter:
            weights._editor = "peft"
            adapter(weights)
        self.values = {key: _unread(value) for key, value in weights._values.items()}
        self.set_aside = {
            key: (origin, _unread(value))
            for key, (origin, value) in weights._set_aside.items()
            if key not in self.values
        }
        self.drops_mismatched = weights._drops_mismatched
        self.origins: dict[str, KeyReport] = weights._origins
        self.kept: dict[str, KeyReport] = weights._kept
        self.dropped: list[KeyReport] = weights._dropped + [
            KeyReport(key, key, "dropped", None, "an averaged model's count", name)
            for key in self.count
        ]
        self.written = {new: old for old, new in bare.items()}
        origins = self.origins | {key: origin for key, (origin, _) in self.set_aside.items()}
        moves = {k: self.written[o.source] for k, o in origins.items() if o.source is not None}
        self.versions = moved_versions(_torch_private.versions(stored), moves)
        self.unusable: dict[str, str] = {}
        for key, value in self.values.items():
            if not _is_ready(key, value, target.get(key)):
                path = (entry or name, moves.get(key, key))
                try:
                    self.values[key] = reviver.revive(value, target.get(key, ABSENT), path)
                except Unrevivable as error:  # It matters only if the module needs this key.
                    self.unusable[key] = error.reason

    def _deferred(self, value: Any) -> Any:
        return _InFile(value, self._reader) if isinstance(value, StoredTensor) else value

    def renamed(self, names: Mapping[str, str]) -> Remapped:
        """A copy with other keys, on which to try a rename before it is suggested."""
        result = copy.copy(self)
        result.values = {names.get(key, key): value for key, value in self.values.items()}
        result.origins = {
            names.get(key, key): replace(origin, key=names.get(key, key))
            for key, origin in self.origins.items()
        }
        return result

    def load(self, keys: Iterable[str], target: Mapping[str, Any]) -> dict[str, Any]:
        """Read and verify these entries. Of a sharded target's, only this rank's block is kept."""
        wanted = {k: self.values[k] if k in self.values else self.set_aside[k][1] for k in keys}
        sharded = {
            key: sharded_like(target[key], value, self._reader, device="cpu")
            for key, value in wanted.items()
            if is_sharded(target.get(key)) and is_tensor(value) and not is_sharded(value)
            if tuple(target[key].shape) == tuple(value.shape)
        }
        stored = {
            k: v for k, v in wanted.items() if isinstance(v, StoredTensor) and k not in sharded
        }
        return {**wanted, **self._reader.load(stored), **sharded}


def _unread(value: Any) -> Any:
    return value.stored if isinstance(value, _InFile) else value


def _is_ready(key: str, value: Any, live: Any) -> bool:
    """Whether a value needs no reviving. torch copies a tensor to the module's device itself."""
    if is_tensor(value):
        return live is None or (is_tensor(live) and not key.endswith("_extra_state"))
    return is_unused_lazy(value)
