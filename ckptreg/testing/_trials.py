"""The rules of the conformance check, each with the trial that raises if it is broken."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

from ckptreg._errors import MismatchError, PluginError
from ckptreg._policy.history import Checkpoint, History
from ckptreg._policy.registry import Plugins
from ckptreg._policy.weights import PURPOSES, Weights
from ckptreg._session.loading import load_weights, read_weights
from ckptreg._state import rng
from ckptreg.hookspecs import hookimpl
from ckptreg.testing._bench import Bench, require_same, state_dicts, unchanged, values

TRIALS: dict[str, Callable[[Bench], None]] = {}


def _rule(text: str) -> Callable[[Callable[[Bench], None]], Callable[[Bench], None]]:
    return lambda trial: TRIALS.setdefault(text, trial)


@_rule("It copes with scores that are absent, late, tied or NaN.")
def _runs(bench: Bench) -> None:
    bench.run(bench.plugin)


@_rule("Saving changes no tensor in place.")
def _saves_only(bench: Bench) -> None:
    state = bench.fresh_state()
    bench.run(*bench.watched(lambda: state_dicts(state), "on_save"), state=state)


@_rule("It leaves the run's files to the core.")
def _leaves_files(bench: Bench) -> None:
    def files() -> dict[str, tuple[int, int]]:
        found = {p.name: p.lstat() for p in bench.folder.iterdir() if bench.layout.match(p.name)}
        return {name: (stat.st_size, stat.st_mtime_ns) for name, stat in found.items()}

    bench.run(*bench.watched(files, "on_save", "after_save", "should_keep"))


@_rule("It draws from no global random generator, since that would alter the training.")
def _draws_nothing(bench: Bench) -> None:
    bench.run(*bench.watched(rng.capture, "on_save", "after_save"))


@_rule("A vote depends on the history and the saved state alone.")
def _votes_alike(bench: Bench) -> None:
    recorder = _Recorder(bench.plugin)
    bench.run(bench.plugin, recorder)
    history = History(recorder.checkpoints.values())
    votes = _votes(bench.plugin, history, history)
    require_same(
        votes, _votes(bench.plugin, reversed(history), history), "asked again, it differs:"
    )
    restarted, _, _ = _resumed(bench)
    require_same(votes, _votes(restarted, history, history), "after a restart, it differs:")


@_rule("A resume gives back what was saved, the plugin's own state included.")
def _resumes(bench: Bench) -> None:
    if hasattr(bench.plugin, "state_dict") != hasattr(bench.plugin, "load_state_dict"):
        raise PluginError("it has only one of state_dict and load_state_dict, so nothing is saved.")
    recorder = _Recorder(bench.plugin)
    saved = bench.run(bench.plugin, recorder)
    restarted, state, skipped = _resumed(bench)
    require_same(_trained(bench, saved, skipped), _trained(bench, state, skipped), "these differ:")
    require_same(recorder.state, _own_state(restarted), "load_state_dict did not restore:")


@_rule("on_resume changes nothing but the plan, since the load may still fail.")
def _only_plans(bench: Bench) -> None:
    bench.run(bench.fresh_plugin())
    plugins = bench.watched(lambda: getattr(bench.plugin, "__dict__", {}), "on_resume")
    bench.resume(bench.fresh_state(), *plugins)


@_rule("It can be added to a run that began without it.")
def _joins(bench: Bench) -> None:
    bench.run()
    _resumed(bench)


@_rule("Warm-start surgery spares a run's own checkpoints: check `purpose`.")
def _spares_own_weights(bench: Bench) -> None:
    saved = bench.run()
    for purpose in PURPOSES:
        if purpose != "init":
            state, own = bench.fresh_state(), saved["model"].state_dict()
            load_weights(state["model"], own, plugins=[bench.plugin], purpose=purpose)
            before, after = (_trained(bench, s, ["optimizer"]) for s in (saved, state))
            require_same(before, after, f"on {purpose}, these differ:")


@_rule("remap_keys edits only through Weights' methods, and copes with an empty target.")
def _remaps_openly(bench: Bench) -> None:
    model, registry = bench.fresh_state()["model"], Plugins([bench.plugin])
    source, _ = read_weights(bench.source or bench.fresh_state()["model"].state_dict())
    given: dict[str, dict[str, Any]] = {"source": source, "target": model.state_dict()}
    for target in (given["target"], {}):
        # A plugin may refuse weights, as long as it says why.
        with unchanged(lambda: given, "it wrote in:"), suppress(MismatchError):
            registry.remap(Weights(source), target, "init")
    if bench.source is not None:
        load_weights(model, bench.source, plugins=[bench.plugin])


class _Recorder:
    """Notes every checkpoint, and the plugin's state as it goes into each file."""

    def __init__(self, plugin: Any) -> None:
        self._plugin = plugin
        self.checkpoints: dict[int, Checkpoint] = {}
        self.state: dict[str, Any] = {}

    @hookimpl(trylast=True)
    def on_save(self) -> None:
        self.state = _own_state(self._plugin)

    @hookimpl
    def after_save(self, history: History) -> None:
        self.checkpoints.update({checkpoint.step: checkpoint for checkpoint in history})


def _resumed(bench: Bench) -> tuple[Any, dict[str, Any], list[str]]:
    plugin, state = bench.fresh_plugin(), bench.fresh_state()
    return plugin, state, bench.resume(state, plugin)


def _trained(bench: Bench, state: dict[str, Any], skipped: list[str]) -> dict[str, Any]:
    found = state_dicts({name: value for name, value in state.items() if name not in skipped})
    for key in bench.rebuilt:
        found.get("model", {}).pop(key, None)
    return values(found)


def _own_state(plugin: Any) -> dict[str, Any]:
    return values(plugin.state_dict()) if hasattr(plugin, "state_dict") else {}


def _votes(plugin: Any, asked: Iterable[Checkpoint], history: History) -> dict[str, Any]:
    registry = Plugins([plugin])
    return {f"step {c.step}": list(registry.votes(c, history)) for c in asked}
