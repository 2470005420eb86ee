"""Loading one module, all or nothing."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from contextlib import ExitStack, nullcontext
from typing import Any

import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel

from ckptreg import _torch_private
from ckptreg._errors import ConfigError, MismatchError, advice, listing, logger, printable, warn
from ckptreg._formats.stored import map_leaves
from ckptreg._policy.registry import Plugins
from ckptreg._policy.report import FILLED
from ckptreg._policy.weights import Purpose
from ckptreg._state.adapters import adapter_edit
from ckptreg._state.backup import Backup
from ckptreg._state.casts import cast_problem, same
from ckptreg._state.fit import Fit
from ckptreg._state.meta import MetaTensors
from ckptreg._state.misfits import misfit
from ckptreg._state.objects import is_unused_lazy, is_wrapper_tensor
from ckptreg._state.observed_load import ObservedLoad
from ckptreg._state.remapping import Remapped
from ckptreg._state.revive import Reviver
from ckptreg._state.shards import local, refuse_fsdp1
from ckptreg._state.verdict import Verdict, drop_plugin, matches
from ckptreg._state.wrappers import Unwrapped


def check_min_coverage(share: float | None) -> None:
    if share is not None and not (isinstance(share, int | float) and 0 <= share <= 1):
        raise ConfigError(f"min_coverage is a share from 0 to 1, not {share!r}.")


class ModuleLoad:
    """``check``, then ``attempt``, then ``commit``.

    An ordinary module is checked completely beforehand, and changes only in ``commit``. One with
    loading code of its own may rename, convert or raise, so nothing is known until that has run:
    it is loaded in ``attempt``, behind a backup, and judged afterwards.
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
        entry: str | None = None,
        strict: bool = True,
        min_coverage: float | None = None,
    ) -> None:
        refuse_fsdp1(name, module)
        if isinstance(module, AveragedModel) and "n_averaged" not in stored:
            module = module if purpose == "resume" else module.module  # A plain model's weights.
        self._module, self._purpose = Unwrapped(module), purpose
        self._name, self._file = name, reviver.name
        self._target = self._module.state_dict()
        self._meta = MetaTensors(
            self._module, self._target, reviver.name, resuming=purpose == "resume"
        )
        known = {k: v for k, v in self._target.items() if not is_unused_lazy(v)}
        adapter = adapter_edit(self._module, stored, known, reviver.name)
        self.weights = Remapped(
            stored, reviver, known, plugins, purpose, name, entry, adapter=adapter
        )
        self.fit = Fit(self.weights, self._target, name, reviver.name, self._module)
        self._verdict = Verdict(self.fit, purpose, strict, min_coverage)
        parts, tensors = self._module.parts, self._module.tensors()
        self._coded = {
            path for path, part in parts.items() if _torch_private.has_loading_code(part)
        }
        self._is_ordinary = not (
            self._coded
            or tensors.keys() != self._target.keys()
            or any(is_wrapper_tensor(local(tensor)) for tensor in tensors.values())
        )
        self._state: dict[str, Any] = {}
        self._filled: list[str] = []
        self._shortfall: str | None = None
        for key in self.fit.having("missing"):
            owner, _, leaf = key.rpartition(".")
            old = self.weights.versions.get(owner, {}).get("version", 1) < 2
            mean = key.removesuffix(leaf) + "running_mean"
            if leaf == "num_batches_tracked" and old and mean in self.weights.values:
                self.fit.account(key, "not in files from before torch 0.4.1")

    @property
    def is_certain(self) -> bool:
        """Whether the keys can be paired up without running the module's own code."""
        return self._is_ordinary or not self.fit.having("missing", "unexpected", "mismatched")

    def check(self, *, dry_run: bool = False) -> None:
        """Judge what can be judged, and read and verify the tensors that will be needed."""
        fit, values = self.fit, self.weights.values
        if self._is_ordinary:
            self._verdict.enforce()
        keys = [key for key in fit.having(*FILLED) if key in values]
        self._meta.check_filled({key: values[key] for key in keys}, strict=self._verdict.strict)
        self._filled = [] if dry_run and self._is_ordinary else keys
        if repeating := [key for key in keys if _repeats_elements(self._target[key])]:
            raise MismatchError(
                f"{self._file} cannot be loaded into {listing(repeating)}, made by expand(). "
                "Register a clone of it, or register it with persistent=False."
            )
        if not self._is_ordinary:
            firm = {key for key, problem in fit.misfits.items() if problem.firm}
            keys = [key for key in values if key not in firm and not is_unused_lazy(values[key])]
            # The module's code may make fit what a plugin has dropped for its shape.
            for key, (_, value) in self.weights.set_aside.items():
                problem = misfit(value, self._target.get(key))
                keys += [] if problem and problem.firm else [key]
        elif dry_run:  # Only a cast or a tie can make the verdict depend on a tensor's values.
            tied = {key for group in fit.ties for key in group}
            keys = [k for k in keys if k in tied or _dtype(values[k]) != _dtype(self._target[k])]
        cast = self._meta.read_and_cast(values, self._filled)
        self._state = self.weights.load([k for k in keys if k not in cast], self._target) | cast
        self._check_ties()
        if self._is_ordinary:
            live = self._target
            casts = {k: cast_problem(v, live[k], before=live[k]) for k, v in self._state.items()}
            self._refuse_casts({key: problem for key, problem in casts.items() if problem})
        if self._purpose == "resume":
            self._warn_of_rounding()

    def attempt(self, undo: ExitStack) -> None:
        self._meta.fill({k: self._state.get(k) for k in self._filled}, self._may_take, undo)
        if not self._is_ordinary:
            self._load_with_own_code(undo)
        if self.fit.having("missing", "mismatched", "kept"):
            self._shortfall = self._verdict.shortfall()

    def commit(self) -> None:
        if self._is_ordinary:
            self._load(self._state)
        if self._shortfall:
            logger.warning("%s", printable(self._shortfall))

    def _load_with_own_code(self, undo: ExitStack) -> None:
        backup = Backup(self._module)
        undo.callback(backup.restore)
        try:
            observed = self._load_what_it_takes(backup)
        except Exception as error:
            if self.fit.having("mismatched") or not matches(self.fit):
                self._verdict.enforce()  # This is the likely cause, and has the better message.
            cause = str(error).expandtabs(2)
            raise MismatchError(f"{self._name!r} refused {self._file}: {cause}") from error
        trust_result = not _torch_private.overrides_loading(self._module.module)
        self.fit.revise(observed, trust_result=trust_result)
        self._refuse_casts(observed.bad_casts | self.fit.nesting.bad_casts)
        self._refuse_save_only_keys(observed)
        self._verdict.enforce()

    def _load_what_it_takes(self, backup: Backup) -> ObservedLoad:
        """Offer the module's code the values that do not fit too, since it may resize them."""
        doubtful = self._state.keys() & {*self.fit.misfits, *self.weights.set_aside}
        required = self._verdict.strict and doubtful.intersection(self.fit.having("mismatched"))
        try:
            return self._load_observed(backup, without=(), may_repeat=bool(doubtful))
        except Exception:
            if required or not doubtful:
                raise
        # Code that copies by hand raises on such a value. The caller allows going without them.
        backup.restore()
        return self._load_observed(backup, without=doubtful, may_repeat=False)

    def _load_observed(
        self, backup: Backup, *, without: Collection[str], may_repeat: bool
    ) -> ObservedLoad:
        state = {key: value for key, value in self._state.items() if key not in without}
        for key, value in state.items():
            # Loading code may change or keep what it is given. It gets a copy of any value that
            # is the caller's, or that may be needed again.
            shared = may_repeat or value is self.weights.values.get(key)
            if shared and not self._coded.isdisjoint(_prefixes(key)):
                state[key] = map_leaves(value, _cloned)
        # Quantized layers raise if a key is absent, so they get their own values back.
        left_out = {*self.fit.misfits, *self.weights.kept} - self._module.tensors().keys()
        own = {k: v for k, v in self._target.items() if k in left_out and "_extra_state" not in k}
        observed = ObservedLoad(self._module, state, backup.state)
        observed.run(lambda: self._load(own | state))
        return observed

    def _load(self, state: Mapping[str, Any]) -> Any:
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
            return self._module.load(state, versions)

    def _may_take(self, key: str) -> bool:
        """Whether a tensor was read just for this load, and no loading code is going to edit it."""
        is_ours = self._state[key] is not self.weights.values.get(key)
        return is_ours and self._coded.isdisjoint(_prefixes(key))

    def _refuse_casts(self, problems: Mapping[str, str]) -> None:
        if problems:
            lines = [f"{key!r} {problem}" for key, problem in problems.items()]
            lines[6:] = [f"and {len(lines) - 6} more"] if lines[6:] else []
            way_out = "Build the model with the file's dtypes"
            if problems.keys() <= self.weights.values.keys():
                plugin = drop_plugin(problems, self._purpose)
                way_out += advice(f", or keep its own values with: {plugin}")
            heading = f"Loading {self._file} would change its values:"
            raise MismatchError("\n  ".join([heading, *lines]) + f"\n{way_out}")

    def _refuse_save_only_keys(self, observed: ObservedLoad) -> None:
        """Such keys belong with others that were loaded, so going on would mix old and new."""
        given = [key for key in self.fit.having("missing") if key in self._state]
        refused, tensors = observed.unexpected or (), self._module.tensors().keys()
        # Old torch does not report a key under a tensor's name, such as "weight.scale".
        if keys := [k for k in given if k in refused or not tensors.isdisjoint(_prefixes(k))]:
            raise MismatchError(
                f"{self._name!r} saves {listing(keys)}, but has no code to load them, and its "
                f"values differ from those in {self._file}. For a quantized model, build it from "
                "the same weights as the stored one, or load unquantized weights and then quantize."
            )

    def _check_ties(self) -> None:
        for keys in self.fit.ties:
            given = [k for k in keys if k in self._state and self.fit.entries[k].action in FILLED]
            if not all(same(self._state[given[0]], self._state[key]) for key in given[1:]):
                plugin = drop_plugin(given[1:], self._purpose)
                raise MismatchError(
                    f"{listing(given)} are one tensor in the model, but differ in {self._file}. "
                    "Untie them" + advice(f", or use {given[0]!r} alone with: {plugin}", ".")
                )

    def _warn_of_rounding(self) -> None:
        floats = [
            (key, value.dtype, self._target[key].dtype)
            for key, value in self._state.items()
            if isinstance(value, torch.Tensor) and isinstance(self._target.get(key), torch.Tensor)
            if value.dtype.is_floating_point and self._target[key].dtype.is_floating_point
        ]
        if rounded := [k for k, old, new in floats if torch.finfo(new).eps > torch.finfo(old).eps]:
            warn(
                f"{listing(rounded)} in {self._file} lose precision in the model's dtype, so this "
                "resume is not exact."
            )


def _dtype(value: Any) -> str:
    return str(value.dtype).removeprefix("torch.")


def _cloned(value: Any) -> Any:
    return value.detach().clone() if type(value) in (torch.Tensor, nn.Parameter) else value


def _repeats_elements(value: Any) -> bool:
    if type(value) is not torch.Tensor or value.layout != torch.strided or not value.numel():
        return False
    return any(n > 1 and step == 0 for n, step in zip(value.shape, value.stride(), strict=True))


def _prefixes(key: str) -> list[str]:
    parts = key.split(".")
    return [".".join(parts[:end]) for end in range(len(parts))]
