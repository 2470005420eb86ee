"""A data loader's place in its epoch, and how to return to it without loading any batch."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from ckptreg import _torch_private
from ckptreg._errors import ConfigError, logger
from ckptreg._state.rng import GlobalRNG


class ResumableLoader:
    """Iterates over a data loader, and after a resume goes on with the very next batch.

    Put it in the state, and save from inside the loop over it: leaving that loop ends the pass.
    Attributes that it lacks, such as ``dataset`` and ``sampler``, are the loader's.

    Args:
        loader: A ``DataLoader``, or anything else that can be iterated over again and again.

    Attributes:
        passes: How many passes over the data have ended.

    Raises:
        ConfigError: ``loader`` cannot be iterated over more than once.

    Example:
        >>> batches = ResumableLoader(loader)
        >>> ckpt = Checkpointer("run", {"model": model, "loader": batches}, preemption=True)
        >>> for epoch in range(ckpt.resume().next_step, 100):
        ...     for batch in batches:
        ...         train_on(batch)
        ...         if ckpt.due():
        ...             ckpt.save(epoch, temporary=True)
        ...     ckpt.save(epoch)
    """

    def __init__(self, loader: Any) -> None:
        if not isinstance(loader, Iterable) or isinstance(loader, Iterator):
            raise ConfigError(
                f"ResumableLoader takes a loader that starts anew for each epoch, such as a "
                f"DataLoader, and not a {type(loader).__name__}."
            )
        self.loader: Any = loader
        self.passes = self._position = 0
        self._pass: object = None  # A token for the pass that is under way.
        self._start: dict[str, Any] | None = None  # The generators as this pass began.
        self._loaded: Mapping[str, Any] | None = None  # A state for the next pass to go on from.

    @property
    def position(self) -> int:
        """How many batches of this pass have been given out, those before a resume included."""
        if self._loaded is None:
            return self._position
        done, then, now = self._loaded["position"], self._loaded["length"], self._length()
        # With another batch size or number of ranks, the same share of the pass is done.
        return int(done * now // then if then and now else done)

    def __iter__(self) -> Iterator[Any]:
        self.end_pass()  # The last one's iterator may have been left unfinished.
        self._position, loaded, self._loaded = self.position, self._loaded, None
        self._pass = this_pass = object()
        try:
            if loaded and self._position:
                batches = self._continue_pass(loaded)
            else:
                self._start = self._randomness()
                with _seed_not_drawn(self.loader, is_restart=bool(loaded and self.passes)):
                    batches = iter(self.loader)
            for batch in batches:
                self._position += 1
                yield batch
        finally:
            if self._pass is this_pass:
                self.end_pass()

    def __len__(self) -> int:
        return len(self.loader)

    def __getattr__(self, name: str) -> Any:
        if name == "loader":  # It is not set yet while a copy is being made.
            raise AttributeError(name)
        return getattr(self.loader, name)

    def state_dict(self) -> dict[str, Any]:
        """The place in the data, and what the order of this pass was drawn from."""
        if self._loaded is not None:
            return dict(self._loaded)
        return {
            "passes": self.passes,
            "position": self._position,
            "length": self._length(),
            "start": self._start if self._position else None,
            "generators": [generator.get_state() for generator in self._generators()],
            "own": self.loader.state_dict() if has_own_state(self.loader) else None,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Have the next pass go on from a place that ``state_dict`` gave."""
        self.end_pass()
        self.passes, self._loaded = state["passes"], state
        self._set_generators(state["generators"])
        # Within a pass this waits for `__iter__`, since the loop has yet to call `set_epoch`.
        if not state["position"] and state["own"] is not None and has_own_state(self.loader):
            before = self._randomness()
            self.loader.load_state_dict(state["own"])
            self.loader.state_dict()  # torchdata loads only now, and draws a seed as it does.
            self._set_randomness(before)

    def end_pass(self) -> None:
        """End the pass that is under way, for a loop that takes its batches with ``next``."""
        if self._pass is not None:
            self.passes, self._position, self._pass = self.passes + 1, 0, None

    def _continue_pass(self, loaded: Mapping[str, Any]) -> Iterator[Any]:
        """Begin the pass as it began before, so that it has the same order, and then skip."""
        loader, now, self._start = self.loader, self._randomness(), loaded["start"]
        if getattr(loader, "num_workers", 0):
            now["generators"] = []  # With workers the sampler runs ahead, and will draw again.
        self._set_randomness(loaded["start"])
        with _seed_not_drawn(loader, is_restart=self.passes > 0):
            if loaded["own"] is None or not has_own_state(loader):
                return skip_batches(loader, self._position, lambda: self._set_randomness(now))
            loader.load_state_dict(loaded["own"])
            batches: Iterator[Any] = iter(loader)
        self._set_randomness(now)
        return batches

    def _length(self) -> int | None:
        try:
            return len(self.loader)
        except (TypeError, NotImplementedError):  # It is a stream, or its sampler has no length.
            return None

    def _generators(self) -> list[torch.Generator]:
        """The generators that the loader and its samplers have of their own."""
        batch_sampler = getattr(self.loader, "batch_sampler", None)
        samplers = [getattr(owner, "sampler", None) for owner in (self.loader, batch_sampler)]
        found = [getattr(x, "generator", None) for x in (self.loader, batch_sampler, *samplers)]
        return [generator for generator in found if isinstance(generator, torch.Generator)]

    def _set_generators(self, states: Iterable[torch.Tensor]) -> None:
        for generator, state in zip(self._generators(), states, strict=False):
            generator.set_state(state.cpu().clone())

    def _randomness(self) -> dict[str, Any]:
        own = [generator.get_state() for generator in self._generators()]
        return {"global": GlobalRNG().state_dict(), "generators": own}

    def _set_randomness(self, state: Mapping[str, Any]) -> None:
        GlobalRNG().load_state_dict(state["global"])
        self._set_generators(state["generators"])


def place(passes: int) -> dict[str, Any]:
    """A ``ResumableLoader``'s state between two passes, for a file that has none."""
    unknown = dict.fromkeys(["length", "start", "own"])
    return {"passes": passes, "position": 0, "generators": [], **unknown}


def has_own_state(loader: Any) -> bool:
    return hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")


def skip_batches(
    loader: Any, count: int, then: Callable[[], object], next_pass: Callable[[], None] | None = None
) -> Iterator[Any]:
    """Begin a pass without its first batches. ``then`` is called once they are skipped.

    With ``next_pass``, which is called at the end of each, the skip may go over several passes.
    """
    is_plain = type(loader).__iter__ is DataLoader.__iter__
    if not is_plain or isinstance(loader.dataset, IterableDataset):
        logger.warning(
            "Loading %d batches only to skip them, since this loader has neither a sampler nor a "
            "state of its own. torchdata's StatefulDataLoader can resume a stream.",
            count,
        )
        return iter(_Skipping(loader, count, then, next_pass))
    _torch_private.forget_workers(loader)  # Persistent ones would go on with the old sampler.
    # A DataLoader refuses a new sampler, but an iterator keeps the one that it was made with.
    name = "sampler" if loader.batch_sampler is None else "batch_sampler"
    sampler = getattr(loader, name)
    vars(loader)[name] = _Skipping(sampler, count, then, next_pass)
    try:
        batches: Iterator[Any] = iter(loader)
        return batches
    finally:
        vars(loader)[name] = sampler


@dataclass
class _Skipping:
    """An iterable whose first pass lacks its first items. Persistent workers keep it for good."""

    source: Any
    count: int | None
    then: Callable[[], object]
    next_pass: Callable[[], None] | None

    def __len__(self) -> int:
        return len(self.source)

    def __iter__(self) -> Iterator[Any]:
        return self._skipped(iter(self.source))

    def _skipped(self, items: Iterator[Any]) -> Iterator[Any]:
        # A loader with workers asks for two iterators, and runs only the second.
        left, self.count = self.count, None
        while left and (skipped := sum(1 for _ in islice(items, left))):
            left -= skipped
            if left and self.next_pass:
                self.next_pass()
                items = iter(self.source)
        if left is not None:
            self.then()
        yield from items


@contextmanager
def _seed_not_drawn(loader: Any, *, is_restart: bool) -> Iterator[None]:
    """Have persistent workers that are restarted draw their seed from a copy of the generator.

    An unbroken run starts them only once, so a second draw would change the order of its data.
    """
    if not (is_restart and getattr(loader, "persistent_workers", False)):
        yield
        return
    own = loader.generator
    loader.generator = torch.Generator().set_state((own or torch.default_generator).get_state())
    try:
        yield
    finally:
        loader.generator = own
