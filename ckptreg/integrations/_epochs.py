"""What both Hooks need to go on within an epoch: the place in the data, and the generators."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch.utils.data import DataLoader

from ckptreg._errors import logger
from ckptreg._state.loader import ResumableLoader, place
from ckptreg._state.rng import GlobalRNG

ENTRY = "dataloader"  # A file lacks this entry if it is empty, as it is between most epochs.


class EpochData:
    """A runner's place in its epoch, as state.

    No hook point lies between a runner and its loader. So a ``ResumableLoader`` takes the loader's
    place from the last hook before an epoch until the first batch has come.

    Attributes:
        generators: Remembered as a resume has left them, and put back as the runner begins to read.
    """

    def __init__(self) -> None:
        self.generators = Generators()
        self._batches = ResumableLoader(())
        self._loaded: Mapping[str, Any] | None = None
        self._replaced: tuple[Any, str] | None = None

    @property
    def position(self) -> int:
        """The epoch's batches that are done. It stays 0 in a custom loop with other data."""
        return int(self._loaded["position"]) if self._loaded else self._batches.position

    def state_dict(self) -> dict[str, Any]:
        state = dict(self._loaded or self._batches.state_dict())
        return state if state["position"] or state["generators"] or state["own"] else {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._loaded = state or place(0)

    def replace_loader(self, runner: Any, attribute: str, epoch: int) -> int:
        """Replace the runner's loader. Gives the number of batches that will be skipped."""
        self.generators.put_back()
        loader, loaded, self._loaded = getattr(runner, attribute), self._loaded, None
        if not isinstance(loader, DataLoader):  # A custom loop may need more of it than batches.
            return 0
        self._batches, self._replaced = ResumableLoader(loader), (runner, attribute)
        if loaded:
            self._batches.load_state_dict({**loaded, "passes": epoch})
        setattr(runner, attribute, self._batches)
        return self._batches.position

    def end_epoch(self) -> None:
        """Forget the place, even if the loop has stopped reading early and kept its iterator."""
        self.hand_back()
        self._batches = ResumableLoader(self._batches.loader)

    def hand_back(self) -> None:
        """Give the runner its own loader again."""
        if self._replaced:
            setattr(*self._replaced, self._batches.loader)
        self._replaced = None


def recounted(iterations: int, then: int, now: int) -> int:
    """A count of iterations, once another batch size or number of GPUs has changed an epoch's.

    ``then`` and ``now`` are the iterations in an epoch, or 0 if that is not known.
    """
    if then in (0, now) or not now:
        return iterations
    logger.warning(
        "An epoch had %d iterations and now has %d, so the run goes on at iteration %d and not %d.",
        *(then, now, iterations * now // then, iterations),
    )
    return iterations * now // then


class Generators:
    """The random generators as they were at one moment, to be put back once."""

    def __init__(self) -> None:
        self._state: dict[str, Any] | None = None

    def remember(self) -> None:
        self._state = GlobalRNG().state_dict()

    def put_back(self) -> bool:
        """Gives whether any had been remembered."""
        state, self._state = self._state, None
        if state is not None:
            GlobalRNG().load_state_dict(state)
        return state is not None
