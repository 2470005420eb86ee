"""Optimizer state, matched to parameters by name instead of by position."""

from __future__ import annotations

import math
import traceback
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ckptreg._errors import MismatchError, advice, listing, warn
from ckptreg._formats.stored import leaves, map_leaves
from ckptreg._state import moments
from ckptreg._state.objects import refill
from ckptreg._state.revive import ABSENT, Reviver, is_tensor
from ckptreg._state.shards import is_sharded, sharded_like

# A parameter's module in the state and its key there; None if no module in the state has it.
Name = tuple[str, str] | None

# The entries of a group that are always the live optimizer's. The switches choose how a step is
# computed and not what it computes, and the stored ones may not work on this device.
_NOT_SETTINGS = frozenset(
    ["params", "param_names", "foreach", "fused", "capturable", "differentiable"]
)
# The options by which one algorithm is told from another. Each means that it keeps state.
_SIGNATURE = frozenset(["betas", "momentum", "alpha", "rho", "etas", "lr_decay", "history_size"])


def innermost(optimizer: Any) -> Any:
    """The optimizer that a wrapper, such as mmengine's or accelerate's, has inside."""
    inner = getattr(optimizer, "optimizer", None)
    wraps = inner is not optimizer and hasattr(inner, "param_groups")
    return innermost(inner) if wraps else optimizer


def groups_of(value: Any) -> Sequence[Mapping[str, Any]] | None:
    """The parameter groups of an optimizer or of a wrapper around one; None for anything else."""
    groups = innermost(value).param_groups if hasattr(value, "param_groups") else None
    return groups if isinstance(groups, Sequence) else None


def parameters_of(optimizer: Any) -> list[torch.Tensor]:
    return [parameter for group in groups_of(optimizer) or () for parameter in group["params"]]


def moments_of(optimizer: Any) -> Any:
    """The live mapping from each parameter to its moments, or None if it cannot be found."""
    inner = innermost(optimizer)
    # ZeRO keeps this rank's share in another optimizer, which it calls `optim`.
    return getattr(getattr(inner, "optim", None), "state", getattr(inner, "state", None))


def load(optimizer: Any, state: Any) -> None:
    """Call ``load_state_dict`` with the live moments on the host, so that no GPU holds both sets.

    That is done only where the moments are in an optimizer with torch's own ``load_state_dict``.
    Other code may write into the live moments, or need them to stay views of one buffer.
    """
    holder = _holder(optimizer)
    old = moments.on_gpus(holder.state) if _has_torchs(holder, "load_state_dict") else {}
    try:
        moments.move(old, "cpu")
        optimizer.load_state_dict(state)
    except BaseException as error:
        # Its frames hold the new moments that were made so far, and the old ones need that room.
        traceback.clear_frames(error.__traceback__)
        raise
    finally:  # Some are still in use after a failure, or if ZeRO was given no others for them.
        moments.move({p: entry for p, entry in old.items() if holder.state.get(p) is entry})


def undo_load_with(undo: ExitStack, optimizer: Any, before: Any) -> None:
    """Have ``undo``, which runs in reverse, go back to the live state dict, ``before``."""
    holder, live = _holder(optimizer), moments_of(optimizer)
    old = dict(live) if has_torchs_form(before) and isinstance(live, dict) else None
    is_zero, replaces = holder is not innermost(optimizer), _has_torchs(holder, "load_state_dict")
    if old is not None and (is_zero or (replaces and _has_torchs(holder, "__setstate__"))):
        # The load of `before` casts the moments, and has none of ZeRO's, so the old entries are
        # then put back, and return from the host.
        undo.callback(moments.move, moments.on_gpus(old))
        undo.callback(lambda: refill(moments_of(optimizer), [*old.items()]))
    elif old is not None:
        # The optimizer's own code may refer to the moments that it loads, so those have to stay.
        undo.callback(lambda: moments.undo_all_casts(old, moments_of(optimizer)))
    if replaces or not has_torchs_form(before):
        undo.callback(load, optimizer, before)
    else:  # That code may also write into the live entries and tensors, which `before` shares.
        entries = {key: map_leaves(entry, lambda v: v) for key, entry in before["state"].items()}
        undo.callback(load, optimizer, {**before, "state": entries})
        moments.undo_writes_with(undo, entries)


def _holder(optimizer: Any) -> Any:
    """The optimizer that has the moments. ZeRO has another inside."""
    inner = innermost(optimizer)
    return getattr(inner, "optim", inner)


def _has_torchs(holder: Any, method: str) -> bool:
    """Whether an optimizer has this method from one of torch's own optimizers."""
    owner = next((kind for kind in type(holder).__mro__ if method in vars(kind)), None)
    return owner is not None and owner.__module__.startswith("torch.optim")


def settings_of(group: Mapping[str, Any]) -> dict[str, Any]:
    """The entries of a parameter group that a resume restores and compares."""
    return {key: value for key, value in group.items() if key not in _NOT_SETTINGS}


def has_stepped(optimizer: Any) -> bool | None:
    """Whether an optimizer has taken a step. None if it would not show, as with plain SGD."""
    if isinstance(state := moments_of(optimizer), Mapping):
        if any(not isinstance(entry, Mapping) or entry for entry in state.values()):
            return count_of_steps(state) != 0  # Adagrad makes its state when it is built.
        signature = _SIGNATURE.intersection(getattr(innermost(optimizer), "defaults", ()))
        groups = groups_of(optimizer) or ()
        if signature - {"momentum"} or (signature and all(g.get("momentum") for g in groups)):
            return False
    return any(parameter.grad is not None for parameter in parameters_of(optimizer)) or None


def count_of_steps(state: Mapping[Any, Any]) -> int | None:
    """How often an optimizer with this ``state`` has stepped, if it counts that."""
    steps: list[Any] = [entry.get("step") for entry in state.values() if isinstance(entry, Mapping)]
    counts = [step for step in steps if isinstance(step, int | float) or _is_one_number(step)]
    return int(max(float(count) for count in counts)) if counts else None


def _is_one_number(value: Any) -> bool:
    return type(value) is torch.Tensor and value.numel() == 1 and not value.is_meta


def has_torchs_form(state: Any) -> bool:
    """Whether a state dict has torch's form. A wrapper such as Lookahead may have its own."""
    kinds = {"state": dict, "param_groups": list}
    return isinstance(state, dict) and all(isinstance(state.get(k), t) for k, t in kinds.items())


def describe(optimizer: Any, names: Mapping[int, tuple[str, str]]) -> list[list[Any]]:
    """Each group's parameters, as ``(name, shape)``, for the file's header."""
    return [
        [(names.get(id(parameter)), _shape(parameter)) for parameter in group["params"]]
        for group in groups_of(optimizer) or ()
    ]


def _shape(parameter: torch.Tensor) -> tuple[int, ...] | None:
    return None if torch.nn.parameter.is_lazy(parameter) else tuple(parameter.shape)


@dataclass(frozen=True)
class Naming:
    """What the parameters of a state's modules are called.

    Attributes:
        names: Each one's name, by its ``id``.
        sources: The name under which a file has one, where that differs from its own. None means
            that the file's optimizer state is not to be used for it.
        upgradable: The names that the file lacks, but that a module's own loading code may fill.
        frozen: The names of those that need no gradient.
    """

    names: Mapping[int, tuple[str, str]]
    sources: Mapping[tuple[str, str], Name]
    upgradable: Collection[tuple[str, str]]
    frozen: Collection[tuple[str, str]]


class _Stored(NamedTuple):
    """A parameter of the stored optimizer. ``number`` is its key in that optimizer's ``state``."""

    group: int
    number: Any
    name: Name
    shape: Any


class Alignment:
    """Rewrites a stored optimizer state for the parameters of a live optimizer.

    Args:
        name: The optimizer's name in the state.
        optimizer: The live optimizer.
        naming: What the live parameters are called, here and in the file.
        reviver: The file's reviver.
        strict: Whether to refuse what fits only in part.

    Attributes:
        moments: The stored state of each live parameter that has some.
        fresh: The parameters that are left without state.
        origins: The stored group that each live one takes its options from.
        options: The stored options of each live group.
        regrouped: Whether any parameter is in a group with another position than its own had.
        resized: Whether there are more or fewer groups.
        merged: Whether a live group unites stored ones that had different options.
    """

    def __init__(
        self, name: str, optimizer: Any, naming: Naming, reviver: Reviver, *, strict: bool
    ) -> None:
        self._name, self._naming, self._reviver, self._strict = name, naming, reviver, strict
        self._sources = {own: naming.sources.get(own, own) for own in naming.names.values()}
        self._inner, self._groups = innermost(optimizer), groups_of(optimizer) or ()
        self._names = {p: naming.names.get(id(p)) for p in parameters_of(optimizer)}
        self.moments: dict[torch.Tensor, Any] = {}
        self.fresh: list[str] = []
        self.origins: list[int | None] = []
        self.options: list[dict[str, Any]] = []
        self.regrouped = self.resized = self.merged = False

    def source(self, parameter: torch.Tensor) -> Name:
        """The name under which the file has a live parameter."""
        return (name := self._names[parameter]) and self._sources[name]

    def aligned(self, stored: Any, described: list[list[Any]] | None, live: Any) -> dict[str, Any]:
        """The state dict to load. ``described`` is what ``describe`` gave, if the file has that."""
        if not has_torchs_form(stored):
            raise self.mismatch("it is not an optimizer's state")
        groups, entries = stored["param_groups"], stored["state"]
        sizes = [len(group["params"]) for group in groups]
        if described is None or [len(group) for group in described] != sizes:
            described = self._from_torch_names(groups) or [[(None, None)] * n for n in sizes]
        theirs = [
            _Stored(index, number, tuple(name) if name else None, shape)
            for index, group in enumerate(groups)
            for number, (name, shape) in zip(group["params"], described[index], strict=True)
        ]
        found = self._paired(theirs, sizes)
        if [found.get(p) for group in self._groups for p in group["params"]] != theirs:
            self._check_order_is_free(stored)
            self._check_none_is_lost(theirs, found.values(), entries)
        self.resized = len(self._groups) != len(groups)
        rest = {key: value for key, value in stored.items() if key not in ("state", "param_groups")}
        result: dict[str, Any] = self._reviver.revive(rest, live, (self._name,))
        numbers = {each.number for each in theirs}
        shared = {key: value for key, value in entries.items() if key not in numbers}
        state = self._reviver.revive(shared, live["state"], (self._name, "state"))
        result.update(state=state, param_groups=[])
        for index, group in enumerate(self._groups):
            mine = live["param_groups"][index]
            origins = sorted({found[p].group for p in group["params"] if p in found})
            if not group["params"] and index < len(groups):
                origins = [index]
            self.regrouped |= any(origin != index for origin in origins)
            result["param_groups"].append(self._options(origins, groups, mine))
            for parameter, number in zip(group["params"], mine["params"], strict=True):
                if (old := found.get(parameter)) and old.number in entries:
                    state[number] = self._moments(parameter, old, entries[old.number])
                    self.moments[parameter] = state[number]
        return result

    def _check_order_is_free(self, stored: Any) -> None:
        """Refuse state in which the parameters are laid end to end, as in L-BFGS's vectors."""
        counts = [math.prod(_shape(parameter) or ()) for parameter in self._names]
        shapes = {tuple(leaf.shape) for leaf in leaves(stored["state"]) if is_tensor(leaf)}
        is_flat = len(counts) > 1 and (sum(counts),) in shapes and len(stored["state"]) == 1
        if is_flat or (shapes and "history_size" in stored["param_groups"][0]):
            raise self.mismatch(
                "its state spans all its parameters, so it needs the same ones in the same order"
            )

    def _check_none_is_lost(
        self, theirs: list[_Stored], found: Collection[_Stored], trained: Collection[Any]
    ) -> None:
        """The run may have trained parameters that the live optimizer has not been given yet."""
        claimed, in_use = {each.number for each in found}, {each.group for each in found}
        in_state, lost = {None, *self._sources.values()}, []
        for group, number, name, _ in theirs:
            # A frozen parameter that was never trained may be left out of its group.
            is_spare = name in self._naming.frozen and number not in trained and group in in_use
            if number not in claimed and name in in_state and not is_spare:
                lost.append(name[1] if name else "one outside the state")
        if lost and self._strict:
            raise self.mismatch(f"it also trains {listing(lost)}; add those before resuming")
        if lost:
            warn(f"The state of {listing(lost)} in {self._reviver.name} is left out.")

    def _from_torch_names(self, groups: list[Any]) -> list[list[Any]] | None:
        """torch 2.6 and later store names for an optimizer that was given named parameters."""
        if not all("param_names" in group for group in [*groups, *self._groups]):
            return None
        ours = {
            name: self._names[parameter]
            for group in self._groups
            for name, parameter in zip(group["param_names"], group["params"], strict=True)
        }
        if sorted(ours) != sorted(name for group in groups for name in group["param_names"]):
            return None
        return [[(ours[name], None) for name in group["param_names"]] for group in groups]

    def _paired(self, theirs: list[_Stored], sizes: list[int]) -> dict[torch.Tensor, _Stored]:
        """The stored parameter for each live one that has one: by name, or else by position."""
        named = {each.name: each for each in theirs if each.name}
        modules = {module for module, _ in self._sources}
        if not (any(module in modules for module, _ in named) and any(self._names.values())):
            if sizes != (ours := [len(group["params"]) for group in self._groups]):
                raise self.mismatch(f"its groups have {sizes} parameters, and the live ones {ours}")
            return dict(zip((p for g in self._groups for p in g["params"]), theirs, strict=True))
        self._follow_upgrades(named)
        nameless = (each for each in theirs if not each.name)
        found, lacking = {}, []
        for parameter, name in self._names.items():
            source = self.source(parameter)
            if each := (source and named.get(source)) if name else next(nameless, None):
                found[parameter] = each
            else:
                self.fresh.append(self._label(parameter))
                # A named parameter with no source is one that the resume leaves fresh on purpose.
                lacking += [self.fresh[-1]] if source or not name else []
        if lacking and self._strict:
            raise self.mismatch(f"it has no state for {listing(lacking)}")
        return found

    def _follow_upgrades(self, named: Mapping[tuple[str, str], _Stored]) -> None:
        """Give a parameter that its module fills from an older key the state that this key had.

        They are paired in order and by shape, as torch pairs all parameters.
        """
        taken = set(self._sources.values())
        spare = {name: each.shape for name, each in named.items() if name not in taken}
        for parameter, name in self._names.items():
            if name is None or name not in self._naming.upgradable or name in named:
                continue
            fits = [old for old in spare if old[0] == name[0] and spare[old] == _shape(parameter)]
            near = [old for old in fits if name[1].startswith(old[1][: old[1].rfind(".") + 1])]
            # Unless the load is strict, the module may leave the parameter unfilled.
            if old := next(iter(near or (fits if self._strict else ())), None):
                self._sources[name] = old
                del spare[old]

    def _options(self, origins: list[int], groups: list[Any], live: Any) -> dict[str, Any]:
        """A live group, with the options of the stored group that its parameters were in."""
        path = (self._name, "param_groups")
        options = [self._reviver.revive(settings_of(groups[i]), live, (*path, i)) for i in origins]
        self.merged |= any(repr(other) != repr(options[0]) for other in options)
        self.origins.append(origins[0] if origins else None)
        self.options.append(options[0] if options else {})
        if options:
            needed = getattr(self._inner, "defaults", live).keys() & live.keys()
            lacking, foreign = needed - options[0].keys(), options[0].keys() - live.keys()
            # A hand-written schedule may put a momentum in Adam's groups, or betas in SGD's.
            if _SIGNATURE & needed:
                foreign -= {"momentum", "betas"} if "nesterov" in options[0] else {"momentum"}
            if differing := _SIGNATURE & (lacking | foreign):
                raise self.mismatch(f"it is another optimizer's; see {listing(sorted(differing))}")
        return {**live, **self.options[-1]}

    def _moments(self, parameter: Any, old: _Stored, stored: Any) -> Any:
        """One parameter's state. If the file does not give its shape, the moments' are checked."""
        path = (self._name, "state", old.number)
        if (shape := _shape(parameter)) is None:  # It is lazy, and takes its shape from this file.
            return self._reviver.revive(stored, ABSENT, path)
        if moments.is_for_another_algorithm(self._inner, stored):
            raise self.mismatch("it is another optimizer's")
        entries = stored if isinstance(stored, dict) else {}
        tensors = {key: tuple(value.shape) for key, value in entries.items() if is_tensor(value)}
        like_parameter = [tensors[key] for key in moments.LIKE_PARAMETER & tensors.keys()]
        shapes = like_parameter if old.shape is None else [tuple(old.shape)]
        if wrong := [other for other in shapes if other != shape and (other, shape) != ((1,), ())]:
            label = self._label(parameter)
            raise self.mismatch(f"{label!r} is {shape}, but its state is for {wrong[0]}")
        if is_sharded(parameter) and entries:  # Like all moments, these wait on the host.
            stored = entries | {
                key: sharded_like(parameter, entries[key], self._reviver.reader, device="cpu")
                for key in tensors
                if key != "step" and tensors[key] == shape
            }
        return moments.laid_out_like(parameter, self._reviver.revive(stored, ABSENT, path))

    def _label(self, parameter: Any) -> str:
        name = self._names[parameter]
        return name[1] if name else f"a {tuple(parameter.shape)} parameter outside the state"

    def mismatch(self, why: str) -> MismatchError:
        return MismatchError(
            f"{self._name!r} in {self._reviver.name} does not fit the optimizer: {why}."
            + advice(f" To resume with a fresh one, pass skip=[{self._name!r}].")
        )
