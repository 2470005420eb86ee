"""Put a loop back at its place in the data, without loading the batches before that place."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from itertools import repeat
from typing import Any

from mmengine.dataset import InfiniteSampler

from ckptreg._state.loader import has_own_state, skip_batches
from ckptreg.integrations._epochs import EpochData, Generators
from ckptreg.integrations.mmengine import _private


def sampler_of(loader: Any) -> Any:
    return getattr(getattr(loader, "batch_sampler", None) or loader, "sampler", None)


class EpochLoopData(EpochData):
    """For a loop that counts epochs."""

    def __init__(self, loop: Any) -> None:
        super().__init__()
        self._loop = loop
        self._run_iter: Any = None

    def before_reading(self) -> None:
        loop = self._loop
        if skipped := self.replace_loader(loop, "dataloader", loop.epoch):
            # The loop numbers its batches from 0, and tells the hooks that number.
            self._run_iter = run_iter = loop.run_iter
            loop.run_iter = lambda idx, *args, **kwargs: run_iter(idx + skipped, *args, **kwargs)

    def end_epoch(self) -> None:
        super().end_epoch()
        if self._run_iter:
            self._loop.run_iter, self._run_iter = self._run_iter, None


class IterationLoopData:
    """For a loop that counts iterations. That count is its place, unless the loader has a state."""

    position = 0  # It has no epochs to be within.

    def __init__(self, loop: Any) -> None:
        self._loop, self.generators = loop, Generators()
        self._loaded: Mapping[str, Any] | None = None
        self._hidden_count = 0

    def state_dict(self) -> dict[str, Any]:
        loop = self._loop
        if self._loaded is not None or not has_own_state(loop.dataloader):
            return dict(self._loaded or {})
        passes = _private.passes(loop.dataloader_iterator)
        return {"passes": passes, "own": loop.dataloader.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._loaded = state

    def before_reading(self) -> None:
        """The loop is about to load and drop as many batches as its counter says."""
        loop, loaded, self._loaded = self._loop, self._loaded, None
        # With that option of onedl-mmengine's, the user has asked for the data's beginning.
        if loaded is None or getattr(loop, "fast_forward_on_resume", False):
            self.generators.put_back()
        elif loop.iter >= loop.max_iters:  # Nothing is left to train, so no batch has to be real.
            _private.read_from(loop.dataloader_iterator, repeat(None, loop.iter))
        else:
            self._hidden_count = loop.iter
            _private.set_progress(loop, loop.epoch, 0)
            _private.read_from(loop.dataloader_iterator, self._rest(loaded))

    def _rest(self, loaded: Mapping[str, Any]) -> Iterator[Any]:
        """The rest of the interrupted pass. The loop begins the later ones by itself."""
        self.hand_back()
        loop, loader, then = self._loop, self._loop.dataloader, self.generators.put_back
        batches, sampler = loop.dataloader_iterator, sampler_of(loader)

        def begin_pass(number: int) -> None:
            _private.set_passes(batches, number)
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(number)

        if isinstance(sampler, InfiniteSampler):
            _private.rewind(sampler)  # Workers have read ahead since the loop was built.
        if loaded.get("own") is not None and has_own_state(loader):
            begin_pass(loaded["passes"])
            loader.load_state_dict(loaded["own"])
            rest = iter(loader)
            then()
        else:
            begin_pass(0)
            rest = skip_batches(
                loader, loop.iter, then, lambda: begin_pass(_private.passes(batches) + 1)
            )
        yield from rest

    def hand_back(self) -> None:
        """Give the loop its counter back."""
        if self._hidden_count:
            _private.set_progress(self._loop, self._loop.epoch, self._hidden_count)
        self._hidden_count = 0

    end_epoch = hand_back
