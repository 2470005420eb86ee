"""What every save and resume of one ``Checkpointer`` works with."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from ckptreg._errors import ConfigError
from ckptreg._run.catalog import Catalog
from ckptreg._run.directory import Directory
from ckptreg._session.background import Background
from ckptreg._session.preemption import Cadence
from ckptreg._session.ranks import Ranks, current
from ckptreg._storage.sources import StorageOptions

if TYPE_CHECKING:  # These import torch, which a run with an empty state does without.
    from torch import nn

    from ckptreg._state.live import LiveState
    from ckptreg._state.snapshot import Snapshotter

T = TypeVar("T")

# A directory as it was given, and with links resolved. Nodes may differ in either one.
Address = tuple[str, str]


class Translator(Protocol):
    """Edits a file's entries in place, for a trainer whose files differ by more than names.

    Plugins never see its work, which is what keeps them portable.
    """

    def outgoing(self, entries: dict[str, Any]) -> None:
        """Change what is about to be written. Called on every rank."""

    def incoming(self, entries: dict[str, Any]) -> None:
        """Undo that for a file that is about to be resumed, whoever wrote it."""


@dataclass
class Job:
    """One process's part in a training run.

    Attributes:
        in_background: Whether saves are written on a thread.
        live: The caller's state, or None if that is empty.
        snapshotter: Copies the state for a background save.
        is_gathering: Whether a save has been drafted, and is now taking the live state.
        ranks_were_alike: Whether all ranks held the same large tensors at the last save.
        trainers_own: The names of state that a trainer loads by itself, which may be skipped.
        trainers_model: The model that such a trainer stores, which is watched for divergence.
    """

    directory: Directory
    background: Background
    cadence: Cadence
    in_background: bool
    storage_options: StorageOptions
    distributed: bool
    timeout: float
    check_finite: bool
    incremental: bool
    live: LiveState | None = None
    snapshotter: Snapshotter | None = None
    translator: Translator | None = None
    is_gathering: bool = False
    ranks_were_alike: bool = True
    trainers_own: tuple[str, ...] = ()
    trainers_model: nn.Module | None = None

    @property
    def state(self) -> LiveState:
        assert self.live is not None, "Only a save or a resume with state asks for it."
        return self.live

    @property
    def ranks(self) -> Ranks:
        # Looked up at each call, since the process group may be made after the Checkpointer.
        return current(distributed=self.distributed, timeout=self.timeout)

    @property
    def address(self) -> Address:
        store = self.directory.store
        return str(store.locate()), store.real_location()

    def on_rank_zero(self, topic: str, work: Callable[[], T], among: Ranks | None = None) -> T:
        """Have rank 0 work on the directory. All ranks get the outcome, and the new catalog."""

        def lead(addresses: list[Address]) -> tuple[T, Catalog]:
            check_one_directory(addresses)
            return work(), self.directory.catalog

        result, catalog = (among or self.ranks).agree(topic, lambda: self.address, lead)
        self.directory.use(catalog)
        return result


def check_one_directory(addresses: Sequence[Address]) -> None:
    first = addresses[0]
    for rank, address in enumerate(addresses):
        if not {*address} & {*first}:
            raise ConfigError(
                f"Rank 0 has the directory {first[0]}, but rank {rank} has {address[0]}. Give all "
                "ranks the same one: it holds each rank's own state. For a separate run on each "
                "rank, pass distributed=False."
            )
