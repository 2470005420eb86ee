"""A file's weights while plugins edit them, with a log of who did what."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, Literal

from ckptreg._errors import PluginError, listing, suggestion
from ckptreg._policy.report import Action, KeyReport

Purpose = Literal["init", "resume", "eval"]
"""What weights are being loaded for: a warm start, a resume or an evaluation."""
PURPOSES: tuple[Purpose, ...] = ("init", "resume", "eval")


class Weights(Mapping[str, Any]):
    """The source tensors by key. Edit it through its methods, also while iterating.

    Entries that are not tensors, such as ``_extra_state``, are here too; their ``shape`` is None.

    Args:
        tensors: The source's entries by key.
        name: The state's name for the module being loaded.
    """

    def __init__(self, tensors: Mapping[str, Any], name: str = "model") -> None:
        self.name = name
        self._values = dict(tensors)
        self._origins = {key: KeyReport(key, key, "loaded", module=name) for key in tensors}
        self._dropped: list[KeyReport] = []
        self._kept: dict[str, KeyReport] = {}
        self._editor: str | None = None
        # What `drop_mismatched` has dropped, and the plugin that called it.
        self._set_aside: dict[str, tuple[KeyReport, Any]] = {}
        self._drops_mismatched: str | None = None

    def __getitem__(self, key: str) -> Any:
        return self._values[key]

    def __iter__(self) -> Iterator[str]:
        # Over a copy, and past the keys that have gone since, so that edits are safe.
        return (key for key in list(self._values) if key in self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __contains__(self, key: object) -> bool:
        return key in self._values

    def shape(self, key: str) -> tuple[int, ...] | None:
        """A tensor's shape, without reading it from the file.

        Args:
            key: One of the keys.

        Returns:
            The shape, or None if the entry is not a tensor.
        """
        shape = getattr(self._values[key], "shape", None)
        return None if shape is None else tuple(shape)

    def rename(self, names: Mapping[str, str]) -> None:
        """Rename keys, all at once, so that two may swap.

        Args:
            names: The new name of each key that is to change.

        Raises:
            PluginError: A key is absent, or two would get the same name.
        """
        names = {old: new for old, new in names.items() if self._existing(old) != new}
        taken = Counter(names.get(key, key) for key in self._values)
        for new in names.values():
            if not isinstance(new, str):
                raise PluginError(f"a key's new name must be a string, not {new!r}.")
            if taken[new] > 1:
                rivals = [key for key in self._values if names.get(key, key) == new]
                raise PluginError(f"{listing(rivals)} would both be {new!r}. Drop one first.")
        renamed = {new: self._edited(old, new, "renamed") for old, new in names.items()}
        self._values = {names.get(key, key): value for key, value in self._values.items()}
        self._origins = {key: renamed.get(key) or self._origins[key] for key in self._values}
        for new in renamed:
            self._kept.pop(new, None)

    def copy(self, src: str, dst: str) -> None:
        """Fill a second key from the same tensor.

        Args:
            src: The key that has the tensor.
            dst: The key to add.

        Raises:
            PluginError: ``src`` is absent, or ``dst`` exists.
        """
        if dst in self:
            raise PluginError(f"cannot copy {src!r} to {dst!r}, which exists. Drop it first.")
        self._set(self._edited(self._existing(src), dst, "copied"), self._values[src])

    def put(self, key: str, tensor: Any, reason: str) -> None:
        """Replace a tensor, or add one.

        Args:
            key: Its key.
            tensor: The new value.
            reason: What was done to it, for the report.
        """
        if key in self:
            self._set(self._edited(key, key, "transformed", reason), tensor)
        else:
            self._set(KeyReport(key, None, "created", self._editor, reason, self.name), tensor)

    def drop(self, key: str, reason: str) -> None:
        """Leave a source tensor out. If the model has that key, its own value stays.

        Args:
            key: The tensor's key.
            reason: Why it is left out, for the report.

        Raises:
            PluginError: The key is absent.
        """
        self._dropped.append(self._edited(self._existing(key), key, "dropped", reason))
        del self._values[key], self._origins[key]
        self._kept[key] = replace(self._dropped[-1], action="kept")

    def drop_mismatched(self, target: Mapping[str, Any]) -> None:
        """Leave out each tensor whose shape differs from the model's.

        The last word is the model's: a tensor that its own loading code makes fit is loaded after
        all, and one that turns out not to fit is left out as well.

        Args:
            target: The model's state dict, as ``remap_keys`` is given it.
        """
        self._drops_mismatched = self._editor or "drop_mismatched"
        for key in self:
            ours, theirs = getattr(target.get(key), "shape", None), self.shape(key)
            if ours is not None and theirs is not None and tuple(ours) != theirs:
                self._set_aside[key] = self._origins[key], self._values[key]
                self.drop(key, f"{theirs} does not fit {tuple(ours)}")

    def keep_target(self, key: str, reason: str) -> None:
        """Keep the model's own value, whether or not the source has one.

        Args:
            key: The key in the model.
            reason: Why its value is kept, for the report.
        """
        if key in self:
            self.drop(key, reason)
        else:
            self._kept.setdefault(
                key, KeyReport(key, None, "kept", self._editor, reason, self.name)
            )

    def _existing(self, key: str) -> str:
        if key not in self:
            raise PluginError(f"the weights have no {key!r}. {suggestion(str(key), self)}")
        return key

    def _set(self, origin: KeyReport, value: Any) -> None:
        self._values[origin.key] = value
        self._origins[origin.key] = origin
        self._kept.pop(origin.key, None)

    def _edited(self, old: str, new: str, action: Action, reason: str | None = None) -> KeyReport:
        before = self._origins[old]
        if action != "dropped" and before.action in ("transformed", "created"):
            action = before.action  # A later rename or copy must not hide that the values changed.
        plugins = dict.fromkeys(filter(None, [*(before.plugin or "").split(", "), self._editor]))
        reasons = "; ".join(filter(None, [before.reason, reason]))
        return KeyReport(
            new, before.source, action, ", ".join(plugins) or None, reasons or None, self.name
        )
