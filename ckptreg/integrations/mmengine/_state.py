"""A Runner's objects as named state, and that state in the shape of mmengine's files."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping
from typing import Any

from mmengine.dist import is_main_process
from mmengine.hooks import EMAHook, Hook
from mmengine.model import is_model_wrapper
from mmengine.optim import OptimWrapperDict
from mmengine.runner import Runner
from torch import nn

from ckptreg import MismatchError, ResumePlan, hookimpl
from ckptreg.integrations.mmengine import _hub, _private
from ckptreg.integrations.mmengine._log import warn

Place = tuple[Any, ...]


def model_of(runner: Runner) -> nn.Module:
    model: nn.Module = runner.model.module if is_model_wrapper(runner.model) else runner.model
    return model


def ema_of(runner: Runner) -> Any:
    return next((hook.ema_model for hook in runner.hooks if isinstance(hook, EMAHook)), None)


def load_listeners(runner: Runner) -> list[Hook]:
    """The hooks that want to see a loaded file, less EMAHook, which would load unchecked."""
    others = (hook for hook in runner.hooks if not isinstance(hook, EMAHook))
    return [h for h in others if type(h).after_load_checkpoint is not Hook.after_load_checkpoint]


def show_to_hooks(runner: Runner, entries: dict[str, Any], *, resuming: bool) -> None:
    if isinstance(entries.get("meta"), dict):
        entries["meta"].pop("config", None)  # mmengine would run it as Python.
    before = _private.resumes(runner)
    _private.set_resumes(runner, resuming)
    try:
        for hook in load_listeners(runner):
            hook.after_load_checkpoint(runner, checkpoint=entries)
    finally:
        _private.set_resumes(runner, before)


class RunnerState:
    """The state, its ``Translator``, and a plugin that knows what a file may lack.

    Each optimizer and scheduler is an entry of its own, named for its place in the file, as in
    ``"param_schedulers.0"``. That is what lets the core match and check them one by one.
    """

    def __init__(self, runner: Runner, hub: _hub.HubState, unsaved: set[str]) -> None:
        self._runner, self._unsaved = runner, unsaved
        nested = dict(_nested(runner))
        self._places = {_name(place): place for place in nested}
        self.objects: dict[str, Any] = {"model": model_of(runner), "message_hub": hub}
        self.objects.update({_name(place): value for place, value in nested.items()})
        if (ema := ema_of(runner)) is not None:
            # Under the model's own keys, so that remap plugins treat the two alike.
            self.objects.update(ema=ema.module, ema_steps=_Steps(ema))

    def names_under(self, entry: str) -> list[str]:
        return [name for name, place in self._places.items() if place[0] == entry]

    def schedulers(self) -> dict[str, Any]:
        return {name: self.objects[name] for name in self.names_under("param_schedulers")}

    def names_for(self, skip: str) -> list[str]:
        """What goes with an item of ``skip``. Schedulers build on each other's values."""
        if skip.partition(".")[0] == "param_schedulers":
            return self.names_under("param_schedulers")
        return ["ema", "ema_steps"] if skip == "ema" else self.names_under(skip) or [skip]

    def outgoing(self, entries: dict[str, Any]) -> None:
        states = {place: entries.pop(n) for n, place in self._places.items() if n in entries}
        for place, state in states.items():
            if place[0] not in self._unsaved:
                _put(entries, place, state)
        for name in ("ema", "ema_steps"):
            entries.pop(name, None)  # EMAHook adds them in its own way.
        if is_main_process():
            self._runner.call_hook("before_save_checkpoint", checkpoint=entries)

    def incoming(self, entries: dict[str, Any]) -> None:
        if not has_progress(entries):
            raise MismatchError(
                "The file to resume has no state_dict, or no epoch and iter in its meta, so it is "
                "not from an mmengine run. To start from its weights, give it as init_from."
            )
        show_to_hooks(self._runner, entries, resuming=True)
        if isinstance(entries.get("message_hub"), Mapping):
            entries["message_hub"] = _hub.from_stock(entries["message_hub"])
        self._unswap_ema(entries)
        stored = {entry: entries.pop(entry, None) for entry in ("optimizer", "param_schedulers")}
        if (optimizer := stored["optimizer"]) and "param_groups" not in optimizer:
            entries.update({f"optimizer.{key}": state for key, state in optimizer.items()})
        elif optimizer:
            entries["optimizer"] = optimizer
        entries.update({_name(p): state for p, state in _schedulers(stored["param_schedulers"])})

    def _unswap_ema(self, entries: dict[str, Any]) -> None:
        """EMAHook stores the average as ``state_dict``, and the trained weights as its own."""
        weights, swapped = entries["state_dict"], entries.pop("ema_state_dict", None)
        if "ema" in self.objects:
            entries["ema"] = copy.copy(weights)
        if swapped:
            entries["ema_steps"] = _without_module(swapped)
            weights.update({k[7:]: v for k, v in swapped.items() if k.startswith("module.")})

    @hookimpl
    def on_resume(self, payload: Mapping[str, Any], plan: ResumePlan) -> None:
        if "ema" in plan.names and "ema_steps" not in payload:
            plan.skip("ema_steps", "not in the file")
            warn("The checkpoint has no EMA weights, so their average starts from the model's.")
        for entry in ("optimizer", "param_schedulers"):
            live = set(self.names_under(entry)) - plan.skipped.keys()
            stored = {name for name in payload if str(name).partition(".")[0] == entry}
            if live and not stored:
                for name in live:
                    plan.skip(name, "not in the file")
                if entry not in self._unsaved:
                    warn(f"The checkpoint has no {entry!r}, so this resume is not exact.")
            elif live and live != stored - plan.skipped.keys():
                raise MismatchError(
                    f"The checkpoint has {sorted(stored)}, but the config makes {sorted(live)}. "
                    f"Nothing was changed. To go on with the config's, pass skip=[{entry!r}]."
                )
        if plan.skipped.keys() >= set(self.names_under("optimizer")):
            # A schedule's effect so far is in the optimizer, so it has to be brought about again.
            for name, scheduler in self.schedulers().items():
                if not follows_scores(scheduler):
                    plan.skip(name, "it is stepped up instead, for the fresh optimizer")


def follows_scores(scheduler: Any) -> bool:
    return bool(getattr(scheduler, "need_val_args", False))


def has_progress(entries: Any) -> bool:
    """Whether a file says how far an mmengine run had got."""
    meta = entries.get("meta") if isinstance(entries, Mapping) else None
    counted = isinstance(meta, Mapping) and all(type(meta.get(k)) is int for k in ("epoch", "iter"))
    return counted and isinstance(entries.get("state_dict"), Mapping)


class _Steps:
    """What an averaged model holds beside its copy of the weights."""

    def __init__(self, ema: nn.Module) -> None:
        self._ema = ema

    def state_dict(self) -> dict[str, Any]:
        return _without_module(self._ema.state_dict())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for key, live in self.state_dict().items():
            live.copy_(state[key])


def _without_module(state: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in state.items() if not key.startswith("module.")}


def _nested(runner: Runner) -> Iterator[tuple[Place, Any]]:
    if isinstance(runner.optim_wrapper, OptimWrapperDict):
        yield from ((("optimizer", key), value) for key, value in runner.optim_wrapper.items())
    else:
        yield ("optimizer",), runner.optim_wrapper
    yield from _schedulers(runner.param_schedulers)


def _schedulers(value: Any, place: Place = ("param_schedulers",)) -> Iterator[tuple[Place, Any]]:
    """Schedulers or their states, from a list, or from a list for each optimizer."""
    if isinstance(value, Mapping):
        for key, schedulers in value.items():
            yield from _schedulers(schedulers, (*place, key))
    else:
        yield from (((*place, index), item) for index, item in enumerate(value or ()))


def _name(place: Place) -> str:
    return ".".join(map(str, place))


def _put(into: Any, place: Place, value: Any) -> None:
    key, *rest = place
    if rest:
        _put(into.setdefault(key, [] if isinstance(rest[0], int) else {}), tuple(rest), value)
    elif isinstance(into, list):
        into.append(value)
    else:
        into[key] = value
