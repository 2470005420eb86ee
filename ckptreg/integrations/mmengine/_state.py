"""A Runner's objects as named state, and that state in the shape of mmengine's files."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

from mmengine.dist import is_main_process
from mmengine.hooks import CheckpointHook
from mmengine.runner import Runner
from torch import nn

from ckptreg import MismatchError, ResumePlan, hookimpl
from ckptreg._errors import warn
from ckptreg._run.header import KEY
from ckptreg._secrets import scrub_data
from ckptreg._state.schedules import POSITION
from ckptreg.integrations import _epochs, _stock, _weights
from ckptreg.integrations._checkpointer import StateHolder
from ckptreg.integrations.mmengine import _data, _hub, _other_hooks, _private, _progress


class RunnerState:
    """The state, its ``Translator``, and a plugin that knows what a file may lack.

    Each optimizer and scheduler is an entry of its own, named for its place in the file, as in
    ``"param_schedulers.0"``. That is what lets the core match and check them one by one.
    """

    def __init__(self, runner: Runner, hook: CheckpointHook) -> None:
        self._runner, self._options, self._file_is_ours = runner, hook.options, False
        saved = {"optimizer": hook.save_optimizer, "param_schedulers": hook.save_param_scheduler}
        self._unsaved = [entry for entry, wanted in saved.items() if not wanted]
        self.hub = _hub.HubState(runner.message_hub, hook.options.storage_options)
        kind = _data.EpochLoopData if _progress.counts_epochs(runner) else _data.IterationLoopData
        self.data = kind(runner.train_loop)
        self.objects: dict[str, Any] = {
            "model": _other_hooks.unwrapped(runner.model),
            "message_hub": self.hub,
            _epochs.ENTRY: self.data,
            **_stock.named_optimizers(runner.optim_wrapper),
            **_named_schedulers(runner.param_schedulers),
        }
        if _other_hooks.ema_models(runner):
            self.objects["ema"] = StateHolder()  # Its hook saves and loads it in its own events.

    def names_under(self, entry: str) -> list[str]:
        return [name for name in self.objects if name.partition(".")[0] == entry]

    def skipped(self) -> list[str]:
        """``skip`` by the state's names. Schedulers build on each other, so they go together."""
        names = []
        for item in self._options.skip:
            entry = "param_schedulers" if item.startswith("param_schedulers") else item
            optional = entry in ("param_schedulers", "ema")
            names += self.names_under(entry) or ([] if optional else [item])
        return names

    def follows_scores(self) -> bool:
        """Whether a scheduler or early stopping goes by the scores of each validation."""
        steps = any(getattr(value, "need_val_args", False) for value in self.objects.values())
        return steps or bool(_progress.early_stoppers(self._runner))

    def outgoing(self, entries: dict[str, Any]) -> None:
        _stock.to_stock(entries)
        if schedulers := self._runner.param_schedulers:
            entries["param_schedulers"] = _nested_like(schedulers, entries)
        for name in (*self._unsaved, "ema"):
            entries.pop(name, None)
        if is_main_process():
            self._runner.call_hook("before_save_checkpoint", checkpoint=entries)
            options = self._options.storage_options
            entries["meta"] = scrub_data(entries["meta"], options)  # A hook may add the config.

    def incoming(self, entries: dict[str, Any]) -> None:
        if not has_progress(entries):
            raise MismatchError(
                "The file to resume has no state_dict, or no epoch and iter in its meta, so it is "
                "not from an mmengine run. To start from its weights, give it as init_from."
            )
        self._file_is_ours = KEY in entries
        self._show_to_hooks(entries)
        if isinstance(entries.get("message_hub"), Mapping):
            entries["message_hub"] = _hub.from_stock(entries["message_hub"])
        entries[POSITION] = position = _progress.position(self._runner, entries)
        entries["meta"]["iter"] = position.iterations
        _stock.from_stock(entries)
        entries.update(_named_schedulers(entries.pop("param_schedulers", None)))

    def _show_to_hooks(self, entries: dict[str, Any]) -> None:
        """An EMA run's ``state_dict`` is the average, until its hook swaps the two sets back."""
        runner, options, stored = self._runner, self._options, dict(entries["state_dict"])
        averaged = entries.get("ema_state_dict")

        def load_average(module: nn.Module, weights: Mapping[str, Any]) -> None:
            if "ema" not in options.skip:
                name = "the checkpoint (for the EMA copy)"
                _weights.fill(module, weights, options, "resume", name=name)

        _private.set_resumes(runner, True)
        unchanged = _other_hooks.ema_models_restored(runner, always=True)
        with unchanged if "ema" in options.skip else nullcontext():
            _other_hooks.show(runner, entries, load_average)
        weights = entries["state_dict"]
        if "ema" in self.objects:
            if not averaged:
                warn("The checkpoint has no EMA weights, so their average starts from the model's.")
        elif averaged and all(weights.get(key) is value for key, value in stored.items()):
            weights.update({k[7:]: v for k, v in averaged.items() if k.startswith("module.")})
        # If the run goes on without its average, the core sees that here and keeps the file.
        is_resumed = "ema" in self.objects and "ema" not in options.skip
        entries["ema"] = {} if is_resumed else averaged

    @hookimpl
    def on_resume(self, payload: Mapping[str, Any], plan: ResumePlan) -> None:
        for entry in ("optimizer", "param_schedulers"):
            live = set(self.names_under(entry)) - plan.skipped.keys()
            stored = {name for name in payload if str(name).partition(".")[0] == entry}
            if not live or live == stored - plan.skipped.keys():
                continue
            if entry == "optimizer" and stored:
                raise MismatchError(
                    f"The checkpoint has {sorted(stored)}, but the config makes {sorted(live)}. "
                    "Nothing was changed. To go on with the config's, pass skip=['optimizer']."
                )
            if entry == "optimizer" and entry not in self._unsaved:
                warn("The checkpoint has no 'optimizer', so this resume is not exact.")
            # A stock file does not say which scheduler each state is from, so none can be trusted.
            for name in sorted(live - stored if self._file_is_ours else live):
                plan.skip(name, "the file has others" if stored else "not in the file")


def has_progress(entries: Any) -> bool:
    """Whether a file says how far an mmengine run had got."""
    meta = entries.get("meta") if isinstance(entries, Mapping) else None
    counted = isinstance(meta, Mapping) and all(type(meta.get(k)) is int for k in ("epoch", "iter"))
    return counted and isinstance(entries.get("state_dict"), Mapping)


def _named_schedulers(value: Any, name: str = "param_schedulers") -> dict[str, Any]:
    """Schedulers or their states by name, from a list, or from a list for each optimizer."""
    if not isinstance(value, Mapping):
        return {f"{name}.{index}": item for index, item in enumerate(value or ())}
    named = {}
    for key, schedulers in value.items():
        named.update(_named_schedulers(schedulers, f"{name}.{key}"))
    return named


def _nested_like(live: Any, entries: dict[str, Any], name: str = "param_schedulers") -> Any:
    """Take the schedulers' states out of the entries, and arrange them as the live ones are."""
    if isinstance(live, Mapping):
        return {key: _nested_like(inner, entries, f"{name}.{key}") for key, inner in live.items()}
    return [entries.pop(key) for key in _named_schedulers(live, name) if key in entries]
