"""Show a file to the other hooks before it is loaded, as ``Runner.load_checkpoint`` does."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from mmengine.model import BaseTTAModel, is_model_wrapper
from mmengine.runner import Runner
from torch import nn

from ckptreg import _torch_private
from ckptreg.integrations.mmengine import _private

Load = Callable[[nn.Module, Mapping[str, Any]], object]


def unwrapped(model: nn.Module) -> nn.Module:
    """A model without the wrappers that mmengine's own loader sees through."""
    while is_model_wrapper(model) or isinstance(model, BaseTTAModel):
        model = model.get_submodule("module")
    return model


def ema_models(runner: Runner) -> list[Any]:
    """The averaged models of ``EMAHook``, of its subclasses and of its imitations."""
    found = (getattr(hook, "ema_model", None) for hook in runner.hooks)
    return [ema for ema in found if isinstance(ema, nn.Module) and hasattr(ema, "module")]


def show(runner: Runner, entries: dict[str, Any], load_average: Load) -> None:
    """Call ``after_load_checkpoint``. What an EMA hook loads goes through ``load_average``."""
    if isinstance(entries.get("meta"), dict):
        entries["meta"].pop("config", None)  # mmengine would run it as Python.
    versions = _torch_private.versions(entries.get("state_dict"))
    with ExitStack() as stack:
        for ema in ema_models(runner):
            # The copy was made before init_weights, so it lacks what the file does not fill.
            unwrapped(ema.module).load_state_dict(unwrapped(runner.model).state_dict())
            _Diversion(ema, versions, load_average).install(stack)
        runner.call_hook("after_load_checkpoint", checkpoint=entries)


@contextmanager
def ema_models_restored(runner: Runner, *, always: bool = False) -> Iterator[None]:
    """Put the averaged models back after an error, since their hooks load them before any check."""
    live = [value for ema in ema_models(runner) for value in ema.state_dict().values()]
    copies = [(value, value.to("cpu", copy=True)) for value in live if hasattr(value, "copy_")]
    restore = True
    try:
        yield
        restore = always
    finally:
        for value, copy in copies if restore else ():
            value.copy_(copy)


class _Diversion:
    """Lets an EMA hook choose the weights for its copy, and has ckptreg load them.

    The hook's own load knows nothing of remap plugins or checks, and would leave random weights in
    the copy, which is the one that gets evaluated. So that load is handed the copy's present state,
    and the chosen weights go in before it returns.
    """

    def __init__(self, ema: Any, versions: Mapping[str, Any], load: Load) -> None:
        self._ema, self._copy = ema, unwrapped(ema.module)
        self._versions, self._load = versions, load
        self._entered: nn.Module | None = None
        self._chosen: dict[str, Any] | None = None

    def install(self, stack: ExitStack) -> None:
        for module, path in ((self._ema, "module."), (self._copy, "")):
            before = partial(self._before, module, path)
            stack.callback(_private.watch_loads(module, before, self._after))

    def _before(self, module: nn.Module, path: str, state: dict[str, Any], prefix: str) -> None:
        if self._entered is None:
            start = prefix + path
            keys = [key for key in state if key.startswith(start)]
            self._entered, self._chosen = module, {k[len(start) :]: state.pop(k) for k in keys}
            present = module.state_dict(prefix=prefix)
            state.update({key: value for key, value in present.items() if key.startswith(start)})

    def _after(self, module: nn.Module, incompatible: Any) -> None:
        if module is self._entered and (chosen := self._chosen) is not None:
            self._chosen = None
            self._load(self._copy, _torch_private.with_versions(chosen, self._versions))
            self._entered = None
            for keys in incompatible:
                keys.clear()
