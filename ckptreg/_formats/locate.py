"""Find the weights in somebody's file."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from ckptreg._errors import ConfigError, MismatchError, advice, listing, suggestion
from ckptreg._formats.stored import Inert

# Where training code usually puts its main weights. EMA copies have to be asked for.
_USUAL = {
    "model",
    "state_dict",
    "net",
    "model_state_dict",
    "model_state",
    "module",
    "network",
    "weights",
    "params",
    "model_weights",
    "net_state_dict",
}
_MAX_NESTING = 3
# Where training code usually puts the step, and how it usually ends its files' names.
STEP_KEYS = ("epoch", "step", "global_step", "iteration", "iter")
TORCH_SUFFIXES = (".pth", ".pt", ".ckpt", ".pth.tar")


def find_weights(data: Any, name: str, key: str | None = None) -> Mapping[str, Any]:
    """The state dict at the top level, under a usual entry, or under a (dotted) ``key``."""
    if key is not None:
        key = str(key)
        data = _entry(data, key, name)
    choices = list(_likeliest(dict(candidates(data))).items())
    if not choices:
        where = name if key is None else f"{key!r} in {name}"
        kind = "tensor" if _is_tensor(data) else type(data).__name__
        held = listing(data) if isinstance(data, Mapping) else f"a {kind}"
        raise MismatchError(f"{where} has no state dict in it; it holds {held}.")
    if any(value is not choices[0][1] for _, value in choices):
        options = listing((".".join([*filter(None, [key]), *path]) for path, _ in choices), 20)
        raise ConfigError(
            f"{name} holds several sets of weights: {options}."
            + advice(" Choose with key= (--key in a command, init_key in a resume).")
        )
    return choices[0][1]


def _likeliest(found: dict[tuple[str, ...], Mapping[str, Any]]) -> dict[Any, Mapping[str, Any]]:
    """Those of a file's state dicts that are most likely to be its main weights."""
    if usual := {path: value for path, value in found.items() if path and set(path) <= _USUAL}:
        return usual
    if () in found:
        return {(): found[()]}
    # The first key decides, since `ema.model` is not the main model. If all the state dicts share
    # their first key, the last one decides.
    deciding = slice(-1, None) if len({path[:1] for path in found}) == 1 else slice(1)
    return {path: value for path, value in found.items() if _USUAL & set(path[deciding])} or found


def candidates(data: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Each mapping that looks like a state dict, with the keys that lead to it."""
    if isinstance(data, Mapping) and not isinstance(data, Inert):
        if _is_state_dict(data):
            yield path, data
        entries = [(key, value) for key, value in data.items() if isinstance(key, str)]
    elif isinstance(data, list | tuple) and not path:
        entries = [(str(position), value) for position, value in enumerate(data)]
    else:
        return
    for key, value in entries:
        hidden = key in ("ckptreg", "message_hub") or key.endswith("_extra_state")
        if len(path) < _MAX_NESTING and not hidden and not _is_optimizer(value):
            yield from candidates(value, (*path, key))


def _is_state_dict(data: Mapping[Any, Any]) -> bool:
    if not all(isinstance(key, str) for key in data):
        return False
    values = [value for key, value in data.items() if not key.endswith("_extra_state")]
    tensors = sum(map(_is_tensor, values))
    nested = any(isinstance(value, Mapping) and _has_tensors(value) for value in values)
    # A few tensors beside a nested state dict are a score or an RNG state, not the weights.
    return (tensors > len(values) / 2 if nested else tensors > 0) or (bool(data) and not values)


def _has_tensors(data: Mapping[Any, Any]) -> bool:
    return any(map(_is_tensor, data.values()))


def _is_tensor(value: Any) -> bool:
    # The class is asked first, since a lazy layer's tensor raises if it is asked for its shape.
    return hasattr(type(value), "shape") or hasattr(value, "shape")


def _is_optimizer(value: Any) -> bool:
    return isinstance(value, Mapping) and "param_groups" in value


def _entry(data: Any, key: str, name: str) -> Any:
    if isinstance(data, Mapping) and key in data:
        return data[key]
    for path, value in candidates(data):
        if ".".join(path) == key:
            return value
    choices = [".".join(path) for path, _ in candidates(data) if path]
    hint = suggestion(key, choices) if choices else "Its weights are at the top, so give no key."
    raise ConfigError(f"{name} has no entry {key!r}. {hint}")
