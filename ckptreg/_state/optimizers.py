"""Optimizer state, matched to parameters by name instead of by position."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ckptreg._errors import MismatchError, listing, warn
from ckptreg._state.revive import ABSENT, Reviver, is_tensor
from ckptreg._state.shards import is_sharded

# A parameter's module in the state and its key there; None if no module in the state has it.
Name = tuple[str, str] | None

# torch's optimizers keep these in the shape of their parameter.
_MOMENTS = frozenset(
    [
        "exp_avg",
        "exp_avg_sq",
        "max_exp_avg_sq",
        "exp_inf",
        "momentum_buffer",
        "square_avg",
        "grad_avg",
        "acc_delta",
        "sum",
        "ax",
        "prev",
        "step_size",
    ]
)
# The options by which one algorithm is told from another.
_SIGNATURE = frozenset(["betas", "momentum", "alpha", "rho", "etas", "lr_decay", "history_size"])


def groups_of(value: Any) -> Sequence[Mapping[str, Any]] | None:
    """The parameter groups of an optimizer or of a wrapper around one; None for anything else."""
    if not hasattr(value, "param_groups"):
        return None
    inner = getattr(value, "optimizer", value)
    groups: Sequence[Mapping[str, Any]] = getattr(inner, "param_groups", value.param_groups)
    return groups


def is_usual(state: Any) -> bool:
    """Whether a state dict has torch's form. A wrapper such as Lookahead may have its own."""
    kinds = {"state": dict, "param_groups": list}
    return isinstance(state, dict) and all(isinstance(state.get(k), t) for k, t in kinds.items())


def warn_if_narrowed(name: str, given: Any, optimizer: Any) -> None:
    """torch casts loaded state to its parameter's dtype, even state that was kept wider."""
    parameters = (p for group in groups_of(optimizer) or () for p in group["params"])
    now = getattr(optimizer, "state", {})
    for number, parameter in enumerate(parameters):
        before = given["state"].get(number)
        for key, value in before.items() if isinstance(before, dict) else ():
            after = now.get(parameter, {}).get(key)
            both = key != "step" and is_tensor(value) and is_tensor(after)
            if both and after.element_size() < value.element_size():
                return warn(f"Loading narrowed {name!r} from {value.dtype} to {after.dtype}.")
    return None


def describe(optimizer: Any, names: Mapping[int, tuple[str, str]]) -> list[list[Any]]:
    """Each group's parameters, as ``(name, shape)``, for the file's header."""
    return [
        [(names.get(id(parameter)), tuple(parameter.shape)) for parameter in group["params"]]
        for group in groups_of(optimizer) or ()
    ]


class Alignment:
    """Rewrites a stored optimizer state for the parameters of a live optimizer.

    ``sources`` says under what name the file has each live parameter, where that differs from its
    own; None means that the file's is not to be used. ``scheduled`` says that a scheduler is
    resumed too. ``fresh`` lists the parameters that are left without state.
    """

    def __init__(
        self,
        name: str,
        optimizer: Any,
        names: Mapping[int, tuple[str, str]],
        sources: Mapping[tuple[str, str], Name],
        reviver: Reviver,
        *,
        strict: bool,
        scheduled: bool,
    ) -> None:
        self._name, self._names, self._sources = name, names, sources
        self._reviver, self._strict = reviver, strict
        self._groups = groups_of(optimizer) or ()
        self._scheduled = scheduled
        self.fresh: list[str] = []

    def aligned(self, stored: Any, described: list[list[Any]] | None, live: Any) -> dict[str, Any]:
        if not is_usual(stored):
            raise self._mismatch("it is not an optimizer's state")
        groups = stored["param_groups"]
        sizes = [len(group["params"]) for group in groups]
        if described is None or [len(group) for group in described] != sizes:
            described = self._from_torch_names(groups)
        places = self._by_name(described) if described else self._by_position(sizes)
        self._check_groups(places)
        if described:
            self._check_none_is_lost(stored, described, places)
        rest = {key: value for key, value in stored.items() if key not in ("state", "param_groups")}
        result: dict[str, Any] = self._reviver.revive(rest, live, (self._name,))
        numbers = {number for group in groups for number in group["params"]}
        shared = {key: value for key, value in stored["state"].items() if key not in numbers}
        state = self._reviver.revive(shared, live["state"], (self._name, "state"))
        result.update(state=state, param_groups=[])
        for index, (group, found) in enumerate(zip(self._groups, places, strict=True)):
            mine = live["param_groups"][index]
            result["param_groups"].append(self._options(index, found, groups, mine))
            for parameter, number, place in zip(
                group["params"], mine["params"], found, strict=True
            ):
                old = place and groups[place[0]]["params"][place[1]]
                if place and old in stored["state"]:
                    shape = described[place[0]][place[1]][1] if described else None
                    state[number] = self._moments(parameter, old, stored["state"][old], shape)
        return result

    def _check_groups(self, places: list[list[tuple[int, int] | None]]) -> None:
        origins = [{place[0] for place in found if place} for found in places]
        if self._scheduled and any(found - {index} for index, found in enumerate(origins)):
            raise self._mismatch(
                "its parameters are grouped in another way or order, and a scheduler's state goes "
                "by the groups' positions"
            )
        if sum(map(len, origins)) > len(set().union(*origins)):
            warn(
                f"Groups of {self._name!r} that were one in {self._reviver.name} take its options."
            )

    def _check_none_is_lost(self, stored: Any, described: list[list[Any]], places: Any) -> None:
        """The run may have trained parameters that the live optimizer has not been given yet."""
        claimed = {place for found in places for place in found}
        in_model = {self._sources.get(name, name) for name in self._names.values()}
        lost = [
            name[1] if name else "one outside the state"
            for group, members in enumerate(described)
            for i, (name, _) in enumerate(members)
            if (group, i) not in claimed and (not name or tuple(name) in in_model)
            if stored["param_groups"][group]["params"][i] in stored["state"]
        ]
        if lost and self._strict:
            raise self._mismatch(f"it also trains {listing(lost)}; add those before resuming")
        if lost:
            warn(f"The state of {listing(lost)} in {self._reviver.name} is left out.")

    def _from_torch_names(self, groups: list[Any]) -> list[list[Any]] | None:
        """torch 2.6 and later store names for an optimizer that was given named parameters."""
        if not all("param_names" in group for group in [*groups, *self._groups]):
            return None
        ours = {
            name: self._names.get(id(parameter))
            for group in self._groups
            for name, parameter in zip(group["param_names"], group["params"], strict=True)
        }
        if sorted(ours) != sorted(name for group in groups for name in group["param_names"]):
            return None
        return [[(ours[name], None) for name in group["param_names"]] for group in groups]

    def _by_position(self, sizes: list[int]) -> list[list[tuple[int, int] | None]]:
        ours = [len(group["params"]) for group in self._groups]
        if sizes != ours:
            raise self._mismatch(f"its groups have {sizes} parameters, and the live ones {ours}")
        return [[(group, i) for i in range(size)] for group, size in enumerate(sizes)]

    def _by_name(self, described: list[list[Any]]) -> list[list[tuple[int, int] | None]]:
        stored = [
            (tuple(name) if name else None, (group, i))
            for group, members in enumerate(described)
            for i, (name, _) in enumerate(members)
        ]
        named = {name: place for name, place in stored if name}
        ours = {self._names.get(id(p)) for group in self._groups for p in group["params"]}
        modules = {name[0] for name in self._names.values()}
        if not any(name and name[0] in modules for name in named) or ours == {None}:
            return self._by_position([len(members) for members in described])
        nameless = iter(place for name, place in stored if not name)
        places, lacking = [], []
        for group in self._groups:
            found = []
            for parameter in group["params"]:
                name = self._names.get(id(parameter))
                source = self._sources.get(name, name) if name else None
                found.append(named.get(source or ()) if name else next(nameless, None))
                if found[-1] is None:
                    self.fresh.append(self._label(parameter))
                    lacking += [self.fresh[-1]] if source or not name else []
            places.append(found)
        if lacking and self._strict:
            raise self._mismatch(f"it has no state for {listing(lacking)}")
        return places

    def _options(
        self, index: int, found: list[Any], groups: list[Any], live: Any
    ) -> dict[str, Any]:
        """A live group takes the learning rate and the like of the group its parameters were in."""
        origins = sorted({place[0] for place in found if place})
        if not found and index < len(groups):
            origins = [index]
        options = [
            self._reviver.revive(
                {k: v for k, v in groups[origin].items() if k not in ("params", "param_names")},
                live,
                (self._name, "param_groups", origin),
            )
            for origin in origins
        ]
        if any(repr(other) != repr(options[0]) for other in options):
            raise self._mismatch(f"group {index}'s parameters were in groups with other options")
        if options and (differing := _SIGNATURE & (options[0].keys() ^ live.keys())):
            raise self._mismatch(f"it is another optimizer's; see {listing(sorted(differing))}")
        return {**live, **(options[0] if options else {})}

    def _moments(self, parameter: Any, number: Any, stored: Any, was: Any) -> Any:
        if torch.nn.parameter.is_lazy(parameter):  # It will take its shape from the same file.
            return self._reviver.revive(stored, ABSENT, (self._name, "state", number))
        shape = tuple(parameter.shape)
        entries = stored if isinstance(stored, dict) else {}
        tensors = {key: tuple(value.shape) for key, value in entries.items() if is_tensor(value)}
        shapes = (
            [tuple(was)] if was is not None else [tensors[k] for k in _MOMENTS & tensors.keys()]
        )
        if wrong := [other for other in shapes if other != shape and (other, shape) != ((1,), ())]:
            label = self._label(parameter)
            raise self._mismatch(f"{label!r} is {shape}, but its state is for {wrong[0]}")
        twins = {key: parameter for key in tensors if key != "step" and is_sharded(parameter)}
        return self._reviver.revive(stored, twins or ABSENT, (self._name, "state", number))

    def _label(self, parameter: Any) -> str:
        name = self._names.get(id(parameter))
        return name[1] if name else f"a {tuple(parameter.shape)} parameter outside the state"

    def _mismatch(self, why: str) -> MismatchError:
        return MismatchError(
            f"{self._name!r} in {self._reviver.name} does not fit the optimizer: {why}. To resume "
            f"with a fresh one, pass skip=[{self._name!r}]."
        )
