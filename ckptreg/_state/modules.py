"""Loading one module, all or nothing."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel

from ckptreg import _torch_private
from ckptreg._errors import MismatchError, advice, listing, logger, printable, warn
from ckptreg._formats.stored import map_leaves
from ckptreg._policy.registry import Plugins
from ckptreg._policy.report import FILLED
from ckptreg._state.backup import Backup
from ckptreg._state.casts import cast_problem, same
from ckptreg._state.fit import Fit
from ckptreg._state.meta import MetaTensors
from ckptreg._state.misfits import misfit
from ckptreg._state.objects import is_unused_lazy, is_wrapper_tensor, torch_dtype, without_lazy
from ckptreg._state.observed_load import ObservedLoad
from ckptreg._state.remapping import Remapped
from ckptreg._state.requirements import Requirements, drop_plugin, first_few
from ckptreg._state.revive import Reviver
from ckptreg._state.shards import local, refuse_fsdp1
from ckptreg._state.wrappers import Unwrapped


class ModuleLoad:
    """The load of one module, in three stages: ``check``, ``attempt`` and ``commit``.

    An ordinary module is checked completely beforehand, and changes only in ``commit``. One with
    loading code of its own may rename, convert or raise, so nothing is known until that has run:
    it is backed up and loaded in ``attempt``, and checked afterwards.

    ``name`` is the module's name in the state, and ``entry`` its name in the file, if that differs.
    """

    def __init__(
        self,
        module: nn.Module,
        stored: Mapping[str, Any],
        reviver: Reviver,
        plugins: Plugins,
        requirements: Requirements,
        name: str = "model",
        entry: str | None = None,
    ) -> None:
        refuse_fsdp1(name, module)
        self._name, self._file = name, reviver.name
        self._requirements, self._purpose = requirements, requirements.purpose
        resuming = self._purpose == "resume"
        if isinstance(module, AveragedModel) and "n_averaged" not in stored and not resuming:
            module = module.module  # The file has the weights of a plain model.
        self._module = Unwrapped(module)
        self._target = self._module.state_dict()
        self._meta = MetaTensors(self._module, self._target, self._file, resuming=resuming)
        known = without_lazy(self._target)
        self.weights = Remapped(
            stored, reviver, known, plugins, self._purpose, name, entry, module=self._module
        )
        self.fit = Fit(self.weights, self._target, self._module)
        parts, tensors = self._module.parts, self._module.tensors()
        self._with_code = {path for path in parts if _torch_private.has_loading_code(parts[path])}
        self._is_ordinary = not (
            self._with_code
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
                why = "not in files from before torch 0.4.1"
                self.fit.entries[key] = replace(self.fit.entries[key], action="kept", reason=why)

    @property
    def is_certain(self) -> bool:
        """Whether the keys can be paired up without running the module's own code."""
        return self._is_ordinary or not self.fit.having("missing", "unexpected", "mismatched")

    def check(self, *, dry_run: bool = False) -> None:
        """Make the checks that need no load, and read and verify the tensors for the load."""
        fit, values = self.fit, self.weights.values
        if self._is_ordinary:
            self._requirements.enforce(self.fit)
        keys = [key for key in fit.having(*FILLED) if key in values]
        self._meta.check_filled({k: values[k] for k in keys}, strict=self._requirements.strict)
        self._filled = [] if dry_run and self._is_ordinary else keys
        if repeating := [key for key in keys if _repeats_elements(self._target[key])]:
            raise MismatchError(
                f"{self._file} cannot be loaded into {listing(repeating)}, made by expand(). "
                "Register a clone of it, or register it with persistent=False."
            )
        if not self._is_ordinary:
            keys = [key for key in self.weights.offered if self._may_offer(key)]
        elif dry_run:  # Only the checks of casts and of ties depend on a tensor's values.
            tied = {key for group in fit.ties for key in group}
            keys = [k for k in keys if k in tied or torch_dtype(values[k]) != self._target[k].dtype]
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
        self._shortfall = self._requirements.shortfall(self.fit)

    def commit(self) -> None:
        if self._is_ordinary:
            self._load(self._state)
        if self._shortfall:
            logger.warning("%s", printable(self._shortfall))

    def _may_offer(self, key: str) -> bool:
        """Whether the module's own code is given a value, which it may yet make fit."""
        value, problem = self.weights.offered[key], self.fit.misfits.get(key)
        if key in self.weights.wrong_shape:
            problem = misfit(value, self._target.get(key))
        return not is_unused_lazy(value) and not (problem and problem.withheld)

    def _load_with_own_code(self, undo: ExitStack) -> None:
        backup = Backup(self._module)
        undo.callback(backup.restore)
        try:
            observed = self._load_what_it_takes(backup)
        except Exception as error:
            if self.fit.having("mismatched") or not self.fit.takes_anything():
                self._requirements.enforce(self.fit)  # The likely cause, in clearer words.
            cause = str(error).expandtabs(2)
            raise MismatchError(f"{self._name!r} refused {self._file}: {cause}") from error
        self.fit.revise(observed)
        self._refuse_casts(observed.bad_casts | self.fit.nesting.bad_casts)
        self._refuse_save_only_keys(observed)
        self._requirements.enforce(self.fit)

    def _load_what_it_takes(self, backup: Backup) -> ObservedLoad:
        """Offer the module's code the values that do not fit too, since it may resize them."""
        doubtful = self._state.keys() & {*self.fit.misfits, *self.weights.wrong_shape}
        required = self._requirements.strict and doubtful.intersection(
            self.fit.having("mismatched")
        )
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
            if shared and not self._with_code.isdisjoint(_prefixes(key)):
                state[key] = map_leaves(value, _cloned)
        # Quantized layers raise if a key is absent, so they get their own values back.
        left_out = {*self.fit.misfits, *self.weights.kept} - self._module.tensors().keys()
        own = {k: v for k, v in self._target.items() if k in left_out and "_extra_state" not in k}
        return ObservedLoad(self._module, state, backup.state, lambda: self._load(own | state))

    def _load(self, state: Mapping[str, Any]) -> Any:
        # A layer that is absent from the file must not run its code for upgrading old files.
        present = {path for key in self._state for path in _prefixes(key)}
        current = _torch_private.versions(self._target)
        versions = self.weights.versions | {p: v for p, v in current.items() if p not in present}
        for path, module in self._module.parts.items():
            if _torch_private.is_norm(module) and path in current:
                versions[path] = current[path]  # Older torch would zero a batch count that is kept.
        # A buffer that was made in inference mode can be written only in it.
        made_there = any(v.is_inference() for v in self._target.values() if type(v) is torch.Tensor)
        with torch.inference_mode() if made_there else nullcontext():
            return self._module.load(state, versions)

    def _may_take(self, key: str) -> bool:
        """Whether a tensor was read just for this load, and no loading code is going to edit it."""
        is_ours = self._state[key] is not self.weights.values.get(key)
        return is_ours and self._with_code.isdisjoint(_prefixes(key))

    def _refuse_casts(self, problems: Mapping[str, str]) -> None:
        if problems:
            lines = first_few([f"{key!r} {problem}" for key, problem in problems.items()])
            way_out = "Build the model with the file's dtypes"
            if problems.keys() <= self.weights.values.keys():
                plugin = drop_plugin(problems, self._purpose)
                way_out += advice(f", or keep its own values with: {plugin}")
            heading = f"Loading {self._file} would change its values:"
            raise MismatchError("\n  ".join([heading, *lines]) + f"\n{way_out}")

    def _refuse_save_only_keys(self, observed: ObservedLoad) -> None:
        """Refuse keys that the module saves but cannot load. They belong with the loaded ones."""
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


def _cloned(value: Any) -> Any:
    return value.detach().clone() if type(value) in (torch.Tensor, nn.Parameter) else value


def _repeats_elements(value: Any) -> bool:
    if type(value) is not torch.Tensor or value.layout != torch.strided or not value.numel():
        return False
    return any(n > 1 and step == 0 for n, step in zip(value.shape, value.stride(), strict=True))


def _prefixes(key: str) -> list[str]:
    """The paths of all the modules above a tensor, from the root's, which is empty."""
    parts = key.split(".")
    return [".".join(parts[:end]) for end in range(len(parts))]
