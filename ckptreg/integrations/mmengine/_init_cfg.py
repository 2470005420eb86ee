"""``init_cfg=dict(type="Pretrained", checkpoint="ckptreg://...")``.

mmengine gives a scheme's loader nothing but the file's name, and may call it before any hook
exists. The module that asks and its Runner are therefore looked for among the loader's callers.
"""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping
from typing import Any

from mmengine.runner import Runner
from torch import nn

from ckptreg import MismatchError, read_weights
from ckptreg._errors import listing, logger
from ckptreg.integrations._options import Options
from ckptreg.integrations._relay import relay_to
from ckptreg.integrations.mmengine import _private, _sources

# Those of the Hook that was built last, for a module that is initialised outside any Runner.
latest_options = Options()


def read(filename: str) -> dict[str, Any]:
    """The file's weights after the plugins. The module then loads them in its own way."""
    options = _options_of_runner()
    weights, report = read_weights(
        _sources.resolved(filename),
        plugins=_sources.plugins_for(filename, options),
        storage_options=options.storage_options,
    )
    logger.info("Read %s", report)
    for caller in _callers():
        module = caller.get("self")
        if isinstance(module, nn.Module) and (item := _naming(module, filename)):
            _require_a_load(module, filename, item.get("prefix") or "", weights)
            break
    return {"state_dict": weights}


def _callers() -> Iterator[Mapping[str, Any]]:
    """The local variables of each method that is running, innermost first."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_varnames[:1] == ("self",):
            yield frame.f_locals


def _options_of_runner() -> Options:
    """The options of the Hook in the Runner that is at work."""
    callers = [caller for caller in _callers() if isinstance(caller.get("self"), Runner)]
    if not callers:
        return latest_options
    runner = callers[0]["self"]
    relay_to(runner.logger.log)
    # The constructor builds the hooks after the model, so there only their configs exist.
    configs = [c["default_hooks"] or {} for c in callers if "default_hooks" in c]
    for hook in [configs[0].get("checkpoint")] if configs else runner.hooks:
        if isinstance(hook, Mapping):
            return Options(hook.get("plugins", ()), hook.get("storage_options"))
        if isinstance(options := getattr(hook, "options", None), Options):
            return options
    return Options()


def _naming(module: nn.Module, filename: str) -> Mapping[str, Any] | None:
    """The item of a module's ``init_cfg`` that names the file."""
    init_cfg = getattr(module, "init_cfg", None)
    items = init_cfg if isinstance(init_cfg, list | tuple) else [init_cfg]
    named = (i for i in items if isinstance(i, Mapping) and i.get("checkpoint") == filename)
    return next(named, None)


def _require_a_load(
    module: nn.Module, filename: str, prefix: str, weights: Mapping[str, Any]
) -> None:
    """Have the module's next load raise if it fills no parameter, whatever it does to the keys."""
    refusal = MismatchError(
        f"None of the {len(weights)} tensors in {filename} match the {type(module).__name__} whose "
        f"init_cfg names it. The file has {listing(weights, 3)}, and the module has "
        f"{listing(module.state_dict(), 3)}. If the module is one part of the file's model, name "
        "that part in init_cfg, as in prefix='backbone'. Otherwise give the Hook a plugin that "
        "renames the keys."
    )
    if not any(key.startswith(prefix) for key in weights):
        raise refusal
    before = _private.writes(module)

    def after(loaded: nn.Module, incompatible: Any) -> None:
        stop_watching()
        if before and _private.writes(module) == before:
            raise refusal

    stop_watching = _private.watch_loads(module, lambda state, prefix: None, after)
