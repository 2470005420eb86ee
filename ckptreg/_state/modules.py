"""Loading one module, all or nothing."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import ExitStack, nullcontext
from typing import Any

import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel

from ckptreg import _torch_private
from ckptreg._errors import ConfigError, MismatchError, listing, warn
from ckptreg._policy.registry import Plugins
from ckptreg._policy.report import FILLED
from ckptreg._policy.weights import Purpose
from ckptreg._state.backup import Backup
from ckptreg._state.fit import Fit
from ckptreg._state.remapping import Remapped
from ckptreg._state.revive import Reviver
from ckptreg._state.shards import local
from ckptreg._state.wrappers import Unwrapped


def check_min_coverage(share: float | None) -> None:
    if share is not None and not (isinstance(share, int | float) and 0 <= share <= 1):
        raise ConfigError(f"min_coverage is a share from 0 to 1, not {share!r}.")


class ModuleLoad:
    """``check``, then ``attempt``, then ``commit``.

    An ordinary module is checked completely beforehand, and changes only in ``commit``. One with
    loading code of its own may rename, convert or raise, so nothing is known until that has run:
    it is loaded in ``attempt``, behind a copy of its state.
    """

    def __init__(
        self,
        module: nn.Module,
        stored: Mapping[str, Any],
        reviver: Reviver,
        plugins: Plugins,
        purpose: Purpose,
        *,
        name: str = "model",
        strict: bool = True,
        min_coverage: float | None = None,
    ) -> None:
        self._min_coverage = min_coverage
        if isinstance(module, AveragedModel) and "n_averaged" not in stored:
            module = module if purpose == "resume" else module.module  # A plain model's weights.
        self._module, self._purpose, self._strict = Unwrapped(module), purpose, strict
        self._name, self._file = name, reviver.name
        self._target = self._module.state_dict()
        if empty := [key for key, value in self._target.items() if getattr(value, "is_meta", 0)]:
            raise MismatchError(
                f"{self._file} cannot be loaded into {listing(empty)}, on the meta device. Call "
                "to_empty(device=...) on the module first."
            )
        known = {k: v for k, v in self._target.items() if not torch.nn.parameter.is_lazy(v)}
        self.weights = Remapped(stored, reviver, known, plugins, purpose, name)
        buffers = {k for k, v in self._module.tensors().items() if not isinstance(v, nn.Parameter)}
        self.fit = Fit(self.weights, self._target, name, reviver.name, buffers)
        self._has_code = any(map(_torch_private.has_loading_code, self._module.parts.values()))
        self._lazy = len(known) < len(self._target)
        self._state: dict[str, Any] = {}
        for key in self.fit.having("missing"):
            owner, _, leaf = key.rpartition(".")
            old = self.weights.versions.get(owner, {}).get("version", 1) < 2
            mean = key.removesuffix(leaf) + "running_mean"
            if leaf == "num_batches_tracked" and old and mean in self.weights.values:
                self.fit.account(key, "not in files from before torch 0.4.1")

    @property
    def is_certain(self) -> bool:
        """Whether the report is known without running the module's own code."""
        # Filling a lazy module cannot be undone, so it is judged by its keys alone.
        doubtful = self.fit.having("missing", "unexpected", "mismatched")
        return self._lazy or not (self._has_code and doubtful)

    def check(self, *, read: bool = True) -> None:
        """Judge what can be judged, and read and verify the tensors that will be needed."""
        if self.is_certain:
            self.fit.judge(self._purpose, strict=self._strict)
        keys = self.fit.having(*FILLED)
        if repeating := [key for key in keys if _repeats_elements(self._target[key])]:
            raise MismatchError(
                f"{self._file} cannot be loaded into {listing(repeating)}, made by expand(). "
                "Register a clone of it, or register it with persistent=False."
            )
        if not self.is_certain:
            keys += self.fit.having("unexpected", "mismatched")
        if read:
            self._state = self.weights.load(
                (k for k in keys if k in self.weights.values), self._target
            )
            self._check_ties()
        if self._purpose == "resume":
            self._check_precision()

    def attempt(self, undo: ExitStack) -> None:
        if not self._has_code:
            return
        certain = self.is_certain
        backup = Backup(self._module)
        undo.callback(backup.restore)
        try:
            result, unwritten = self._load_what_it_takes(backup)
        except Exception as error:
            if self.fit.having("mismatched"):
                self.fit.judge(self._purpose, strict=self._strict)
            cause = str(error).expandtabs(2)
            raise MismatchError(f"{self._name!r} refused {self._file}: {cause}") from error
        if isinstance(result, tuple | list) and len(result) == 2:
            missing, unexpected = ({*map(self._module.bare_key, keys)} for keys in result)
            self.fit.revise(missing | unwritten, unexpected)
        if not certain or self.fit.having("missing", "unexpected"):
            self.fit.judge(self._purpose, strict=self._strict)

    def commit(self) -> None:
        if not self._has_code:
            self._load()

    def _load_what_it_takes(self, backup: Backup) -> tuple[Any, set[str]]:
        """The module's code may resize what does not fit. Failing that, non-strict goes without."""
        mismatched = self.fit.having("mismatched")
        try:
            return self._load_watching()
        except RuntimeError:
            if self._strict or not mismatched:
                raise
        backup.restore()
        self._state = {key: value for key, value in self._state.items() if key not in mismatched}
        return self._load_watching()

    def _load_watching(self) -> tuple[Any, set[str]]:
        """The load's result, and the keys that are still missing whatever that says.

        Under an overridden ``load_state_dict`` the result may omit a key, or call it by a child's
        name for it. There, a key which the file lacks was filled only if its tensor was written or
        replaced.
        """
        parts, writes = self._module.parts, _torch_private.writes
        own = {path for path, part in parts.items() if _torch_private.overrides_loading(part)}
        before = {
            key: (writes(self._target[key]), self._module.attribute(key))
            for key in self.fit.having("missing", "mismatched")
            if key in self._target and key not in self._state and own.intersection(_prefixes(key))
        }
        result = self._load()
        return result, {
            key
            for key, (count, tensor) in before.items()
            if writes(self._target[key]) == count and self._module.attribute(key) is tensor
        }

    def _load(self) -> Any:
        # A module of which the file has nothing must not take that for an old version of itself.
        present = {path for key in self._state for path in _prefixes(key)}
        current = _torch_private.versions(self._target)
        versions = {
            **self.weights.versions,
            **{p: v for p, v in current.items() if p not in present},
        }
        for path, module in self._module.parts.items():
            if _torch_private.is_norm(module) and path in current:
                versions[path] = current[path]  # Or older torch would zero a batch count we keep.
        # A buffer that was made in inference mode can be written only in it.
        made_there = any(v.is_inference() for v in self._target.values() if type(v) is torch.Tensor)
        with torch.inference_mode() if made_there else nullcontext():
            return self._module.load(self._state, versions, lenient=not self._judges_itself())

    def _judges_itself(self) -> bool:
        """Whether all must fit and seems to, but for nested keys that only the module can check."""
        if not self._strict or self._purpose == "init" or not self.fit.nesting.total:
            return False
        return not (self.weights.kept or self.fit.having("missing", "unexpected", "mismatched"))

    def _check_ties(self) -> None:
        for keys in self.fit.ties:
            given = {key: local(self._state[key]) for key in keys if key in self._state}
            first, *others = [*given.values()] or [None]
            if not all(_same(first, other) for other in others):
                problem = (
                    f"{listing(given)} are one tensor in the model, but differ in {self._file}."
                )
                if self._strict and self._purpose != "init":
                    raise MismatchError(f"{problem} Drop all but one of them with a plugin.")
                warn(f"{problem} The last is used.")

    def _check_precision(self) -> None:
        narrowed = [
            key
            for key, value in self._state.items()
            if isinstance(value, torch.Tensor) and isinstance(self._target.get(key), torch.Tensor)
            if value.dtype != self._target[key].dtype
            and value.element_size() >= self._target[key].element_size()
        ]
        if narrowed:
            warn(f"{listing(narrowed)} in {self._file} lose precision in the model's dtype.")


def _repeats_elements(value: Any) -> bool:
    if type(value) is not torch.Tensor or value.layout != torch.strided or not value.numel():
        return False
    return any(n > 1 and step == 0 for n, step in zip(value.shape, value.stride(), strict=True))


def _same(a: Any, b: Any) -> bool:
    if a.data_ptr() == b.data_ptr():
        return True
    return bool(a.shape == b.shape and ((a == b) | (a.isnan() & b.isnan())).all())


def _prefixes(key: str) -> list[str]:
    parts = key.split(".")
    return [".".join(parts[:end]) for end in range(len(parts))]
