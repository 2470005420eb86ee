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
from ckptreg._formats.pretrained import ADAPTER
from ckptreg._formats.stored import StoredTensor
from ckptreg._formats.tensors import TensorReader
from ckptreg._policy.keys import moved_versions, unwrapped
from ckptreg._policy.registry import Plugins
from ckptreg._policy.report import KeyReport
from ckptreg._policy.weights import Purpose, Weights
from ckptreg._state.objects import is_unused_lazy
from ckptreg._state.peft import fit_adapter
from ckptreg._state.revive import ABSENT, Reviver, Unrevivable, is_tensor
from ckptreg._state.shards import is_sharded, sharded_like
from ckptreg._state.wrappers import Unwrapped

Spill = Callable[[Any], Any]


class _StoredWeights(Weights):
    """Weights whose tensors stay in their file until a plugin looks at their values."""

    def __init__(
        self, values: Mapping[str, Any], name: str, reader: TensorReader, spill: Spill | None
    ) -> None:
        super().__init__(values, name)
        self._reader, self._spill = reader, spill

    def __getitem__(self, key: str) -> Any:
        value = super().__getitem__(key)
        return self._reader.load(value) if isinstance(value, StoredTensor) else value

    def _set(self, origin: KeyReport, value: Any) -> None:
        super()._set(origin, self._spill(value) if self._spill else value)


class Remapped:
    """The result of ``remap_keys`` for one module.

    Args:
        stored: The file's state dict.
        reviver: The file's reviver.
        target: The module's state dict.
        plugins: Those with ``remap_keys`` edit the weights.
        purpose: What the plugins are told that the load is for.
        name: The module's name in the state.
        entry: Its name in the file, if that differs.
        module: The live module, without which a peft adapter keeps the file's keys.
        spill: A function that may put a tensor that a plugin has made into a file, to save memory.

    Attributes:
        values: The weights. A tensor is still a ``StoredTensor``, unless a plugin has replaced it.
        origins: What the plugins have done to each of the values.
        kept: The keys for which the plugins keep the module's own value.
        dropped: The keys that they have dropped.
        drops_mismatched: The plugin that drops tensors for their shape, if there is one.
        wrong_shape: The origins of the tensors that it has dropped.
        offered: The values and those tensors, since a module's own code may make them fit.
        written: The file's spelling of each key that the plugins were given.
        count: An averaged model's count, which the plugins are not given.
        versions: The version of each layer, under its new path.
        unusable: For each value that could not be made into the object that it was, the reason.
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
        module: Unwrapped | None = None,
        spill: Spill | None = None,
    ) -> None:
        self.name, self.file, self._reader = name, reviver.name, reviver.reader
        versions = _torch_private.versions(stored)
        with reading(self.file):  # The work for a key grows with the square of its depth.
            if any(key.count(".") > MAX_DEPTH and key not in target for key in stored):
                raise LimitError(f"one of its weights' keys has more than {MAX_DEPTH} dots")
        others = [key for key in stored if not key.startswith("module.")]
        self.count: dict[str, Any] = {}
        if len(stored) > 1 and others in (["n_averaged"], ["steps"]) and others[0] not in target:
            # An averaged model of torch's or mmengine's is a wrapper, with a count of its own.
            self.count = {key: stored[key] for key in others}
            stored = {key: value for key, value in stored.items() if key not in others}
        bare = unwrapped(stored, target)
        if twice := [key for key, count in Counter(bare.values()).items() if count > 1]:
            raise MismatchError(
                f"{self.file} has {listing(twice)} both with and without a wrapper's prefix. "
                "Remove one of each pair."
            )
        values = {
            bare[key]: value if isinstance(value, StoredTensor) else self._reader.load(value)
            for key, value in stored.items()
        }
        weights = _StoredWeights(values, name, self._reader, spill)
        plugins.remap(weights, target, purpose)
        if module and isinstance(config := versions.get("", {}).get(ADAPTER), Mapping):
            weights._editor = "peft"
            fit_adapter(weights, config, module, target, self.file)
        self.values = dict(weights._values)
        aside = {key: pair for key, pair in weights._set_aside.items() if key not in weights}
        self.wrong_shape = {key: origin for key, (origin, _) in aside.items()}
        self.drops_mismatched = weights._drops_mismatched
        self.origins: dict[str, KeyReport] = weights._origins
        self.kept: dict[str, KeyReport] = weights._kept
        self.dropped: list[KeyReport] = weights._dropped + [
            KeyReport(key, key, "dropped", None, "an averaged model's count", name)
            for key in self.count
        ]
        self.written = {new: old for old, new in bare.items()}
        origins = self.origins | self.wrong_shape
        moves = {k: self.written[o.source] for k, o in origins.items() if o.source is not None}
        self.versions = moved_versions(versions, moves)
        self.unusable: dict[str, str] = {}
        for key, value in self.values.items():
            if not _is_ready(key, value, target.get(key)):
                path = (entry or name, moves.get(key, key))
                try:
                    self.values[key] = reviver.revive(value, target.get(key, ABSENT), path)
                except Unrevivable as error:  # It matters only if the module needs this key.
                    self.unusable[key] = error.reason
        self.offered = self.values | {key: value for key, (_, value) in aside.items()}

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
        wanted = {key: self.offered[key] for key in keys}
        sharded = {
            key: sharded_like(target[key], value, self._reader, device="cpu")
            for key, value in wanted.items()
            if is_sharded(target.get(key)) and is_tensor(value) and not is_sharded(value)
            if tuple(target[key].shape) == tuple(value.shape)
        }
        wanted |= sharded
        unread = {key: value for key, value in wanted.items() if isinstance(value, StoredTensor)}
        return {**wanted, **self._reader.load(unread)}


def _is_ready(key: str, value: Any, live: Any) -> bool:
    """Whether a value needs no reviving. torch copies a tensor to the module's device itself."""
    if is_tensor(value):
        return live is None or (is_tensor(live) and not key.endswith("_extra_state"))
    return is_unused_lazy(value)
