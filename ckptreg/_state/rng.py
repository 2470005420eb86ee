"""The process's random generators: Python's, numpy's, torch's and CUDA's."""

from __future__ import annotations

import importlib.util
import random
import sys
from array import array
from typing import Any

import torch

from ckptreg._errors import warn


def capture() -> dict[str, Any]:
    version, words, gauss = random.getstate()
    packed = torch.frombuffer(array("q", words), dtype=torch.int64)
    state = {"python": (version, packed, gauss), "torch": torch.get_rng_state()}
    if numpy_random := sys.modules.get("numpy.random"):
        state["numpy"] = _listed(numpy_random.get_state(legacy=False))
    if torch.cuda.is_available() and torch.cuda.is_initialized():
        state["cuda"] = torch.cuda.get_rng_state_all()
    return state


def restore(state: dict[str, Any]) -> None:
    version, words, gauss = state["python"]
    random.setstate((version, tuple(words.tolist()), gauss))
    torch.set_rng_state(state["torch"].clone())
    if "numpy" in state and importlib.util.find_spec("numpy"):
        import numpy as np

        np.random.set_state(state["numpy"])
    if "cuda" in state:
        count = torch.cuda.device_count()
        if count != len(state["cuda"]):
            warn(f"The run had {len(state['cuda'])} GPUs and now has {count}, so it is not exact.")
        for device, generator in enumerate(state["cuda"][:count]):
            torch.cuda.set_rng_state(generator.clone(), device)


class GlobalRNG:
    """The process's generators, as state. Every checkpoint has them already; this is for a
    trainer that has to put them back at a moment of its own.
    """

    def state_dict(self) -> dict[str, Any]:
        return capture()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        restore(state)


def _listed(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _listed(item) for key, item in value.items()}
    return value.tolist() if hasattr(value, "tolist") else value
