"""The process's random generators: Python's, numpy's, torch's, and those of its GPUs."""

from __future__ import annotations

import importlib.util
import random
import sys
from array import array
from collections.abc import Collection
from typing import Any

import torch
import torch.distributed as dist
import torch.mps
from torch import nn

from ckptreg._errors import warn
from ckptreg._formats.stored import map_leaves

# The kinds of GPU that have one generator for each numbered device, and the same calls for them.
_NUMBERED = ("cuda", "xpu")


def capture(modules: Collection[nn.Module] = ()) -> dict[str, Any]:
    """The generators' state, with a record of the rank and of the GPUs that it works on."""
    version, words, gauss = random.getstate()
    packed = torch.frombuffer(array("q", words), dtype=torch.int64)
    state = {"python": (version, packed, gauss), "torch": torch.get_rng_state()}
    if numpy_random := sys.modules.get("numpy.random"):
        state["numpy"] = map_leaves(numpy_random.get_state(legacy=False), _listed)
    for kind in _NUMBERED:
        if (backend := getattr(torch, kind, None)) and backend.is_initialized():
            state[kind] = backend.get_rng_state_all()
            used = _devices_of(modules, kind)
            state[f"{kind}_job"] = {"modules": used, "current": backend.current_device()}
    if torch.backends.mps.is_available():
        state["mps"] = torch.mps.get_rng_state()
    state["rank"] = _rank() or 0
    return state


def restore(state: dict[str, Any], modules: Collection[nn.Module] = ()) -> None:
    """Put back what ``capture`` gave. The GPUs' generators follow a job to other GPUs."""
    # With `distributed=False`, every rank is offered the generators of the one that saved. If all
    # took them, all would draw the same dropout masks and augmentations from then on.
    if (rank := _rank()) is not None and state.get("rank", rank) != rank:
        warn(
            f"The checkpoint has no state of rank {rank}, so this resume is not exact. Generators "
            f"stay as they are there, and all else, such as a loader's position, is rank "
            f"{state['rank']}'s."
        )
        return
    version, words, gauss = state["python"]
    random.setstate((version, tuple(words.tolist()), gauss))
    torch.set_rng_state(state["torch"].cpu().clone())
    if "numpy" in state and importlib.util.find_spec("numpy"):
        import numpy as np

        np.random.set_state(state["numpy"])
    for kind in state.keys() & {*_NUMBERED, "mps"}:
        backend: Any = getattr(torch.backends if kind == "mps" else torch, kind, None)
        if not (backend and backend.is_available()):
            warn(f"The run used {kind}, which this process lacks, so the resume is not exact.")
        elif kind == "mps":
            torch.mps.set_rng_state(state[kind].cpu().clone())
        else:
            used = _devices_of(modules, kind)
            _restore_gpus(backend, state[kind], state.get(f"{kind}_job"), used)


def _rank() -> int | None:
    """This process's rank, if it is one of several."""
    several = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
    return dist.get_rank() if several else None


def _restore_gpus(
    backend: Any, stored: list[torch.Tensor], job: dict[str, Any] | None, used: list[int]
) -> None:
    """``job`` is ``capture``'s record of the GPUs, and ``used`` has those of the live modules."""
    # Until the backend has started, torch queues these calls, and runs any queued seed after them.
    backend.init()
    count = backend.device_count()
    # Each stored generator goes to the GPU that has its role now. An older file has only numbers.
    pairs = list(zip(job["modules"], used, strict=False)) if job else []
    pairs += [(job["current"], backend.current_device())] if job else []
    targets: dict[int, int] = {}
    for old, new in pairs:
        if old not in targets and new not in targets.values():
            targets[old] = new
    spare = [device for device in range(count) if device not in targets.values()]
    others = [device for device in range(len(stored)) if device not in targets]
    targets.update(zip(others, spare, strict=False))
    if len(job["modules"]) > count if job else len(stored) != count:
        warn(f"The run had {len(stored)} GPUs and now has {count}, so the resume is not exact.")
    for old, new in targets.items():
        backend.set_rng_state(stored[old].cpu().clone(), new)


def _devices_of(modules: Collection[nn.Module], kind: str) -> list[int]:
    """The numbers of the GPUs that hold the modules, in the order of their parameters."""
    devices = (parameter.device for module in modules for parameter in module.parameters())
    return list(dict.fromkeys(device.index for device in devices if device.type == kind))


class GlobalRNG:
    """The process's random generators, as an object with a state dict.

    Every checkpoint has them already. This is for a trainer that has to put them back at a moment
    of its own, such as after a validation.
    """

    def state_dict(self) -> dict[str, Any]:
        """Take the state of the generators of Python, numpy and torch.

        Returns:
            What ``load_state_dict`` needs to put them back.
        """
        state = capture()
        del state["rank"]  # The caller decides which process gets this state.
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Put the generators back.

        Args:
            state: What ``state_dict`` gave.
        """
        restore(state)


def _listed(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value
