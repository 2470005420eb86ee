"""The steps by which all ranks put one checkpoint together."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from ckptreg._errors import ConfigError, StorageError, logger, warn
from ckptreg._formats import sharded
from ckptreg._formats.encoding import EmptyBytes, Encoded, checksum_of, in_memory_order
from ckptreg._formats.memory import memory_of, size_of
from ckptreg._formats.stored import map_leaves
from ckptreg._run.draft import Draft
from ckptreg._run.header import KEY, NEWEST_FORMAT
from ckptreg._session import incremental
from ckptreg._session.comparing import Content, Differences, Joined, Outline
from ckptreg._session.job import Job
from ckptreg._session.merging import Key, Merger, Orders, Report
from ckptreg._session.payload import Payload
from ckptreg._session.ranks import Ranks
from ckptreg._session.sharding import Place, check_parts, torch_metadata, write_part
from ckptreg._state.shards import LocalShard
from ckptreg._storage.store import TEMPORARY, Ready


@contextmanager
def collected(
    job: Job, ranks: Ranks, draft: Draft, payload: Payload, folder: str | None = None
) -> Iterator[Callable[[], Ready]]:
    """Put a checkpoint together on all ranks. Gives a function with which rank 0 encodes it.

    ``folder`` is the staging folder of a sealed checkpoint, whose manifest this becomes.
    """
    if payload.holdings is None:
        header = payload.header(draft).dump()
        yield lambda: Ready(incremental.encode(job, {**payload.entries, KEY: header}))
        return
    collection = _Collection(job, ranks, draft, payload, folder)
    try:
        collection.collect(expect_replicas=payload.expect_replicas and not folder)
        yield collection.encode
    except Exception:
        try:
            collection.discard()
        except StorageError as error:  # The next writer removes it, and the cause matters more.
            logger.warning("A failed save has left hidden files. %s", error)
        raise


class _Collection:
    """One save's state on all ranks. Every rank calls ``collect``, and rank 0 then ``encode``."""

    def __init__(
        self, job: Job, ranks: Ranks, draft: Draft, payload: Payload, folder: str | None
    ) -> None:
        assert payload.holdings is not None
        self._job, store = job, job.directory.store
        self._ranks, self._store, self._header = ranks, store, payload.header(draft)
        self._entries, self._holdings = payload.entries, payload.holdings
        # An object store takes the parts under their final name, unless that would mix them up
        # with an older checkpoint.
        name, save_id = draft.file.name, draft.header.id
        own = store.staging(name, save_id) if draft.name_is_free else TEMPORARY + save_id
        self._staging = folder or own
        self._hidden = self._staging != name
        self._received: dict[Key, Any] = {}
        self._places: dict[Key, Place] = {}
        self._is_staged = self._is_folder = False

    def collect(self, *, expect_replicas: bool) -> None:
        """Find what the ranks hold of their own, and get it to rank 0 or into their parts.

        With ``expect_replicas``, rank 0 writes the file under a hidden name while the large
        tensors are being compared, so that plain DDP does not wait for the comparison. If they
        differ after all, the file is dropped, and the job's later saves do not try this.
        """
        if expect_replicas and self._hidden:
            if self._compare(defer=True) and self._stage_while_comparing():
                return
            self._job.ranks_were_alike = False
            self.discard()
        self._compare(defer=False)

    def encode(self) -> Ready:
        if self._is_staged:
            return Ready(None, self._staging)
        data = self._data()
        if not self._is_folder:
            return Ready(incremental.encode(self._job, data))
        if self._job.incremental:
            warn(
                "The ranks hold different state, so this run's checkpoints are folders. Those are "
                "stored whole, in spite of incremental=True."
            )
        parts = {part for part, _, _ in self._places.values()}
        check_parts(self._store, self._staging, parts)
        metadata = None
        # torch knows only one value for each name, so it would take rank 0's for all the ranks'.
        if self._outline.shards and not self._merger.per_rank:
            metadata = torch_metadata({key: value for key, value in data.items() if key != KEY})
        return Ready(Encoded(data), self._staging, parts, metadata)

    def discard(self) -> None:
        """Remove whatever has been written under the hidden name."""
        if self._hidden and self._ranks.rank == 0:
            self._store.delete(self._staging)

    def _compare(self, *, defer: bool) -> bool:
        """Gives False, with nothing written, if the tensors that were put off are needed."""
        ranks, header = self._ranks, self._header

        def outline() -> None:
            self._outline = Outline(self._holdings.trees, ranks.rank, defer=defer)

        def report() -> Report:
            own = self._outline.trees if ranks.rank else {}
            differences = Differences.between(first, own, self._holdings)
            holdings, rng = replace(self._holdings, trees={}), (header.ranks[0] or {})["rng"]
            return Report(differences, holdings, header.state["notes"], rng)

        def merge(reports: list[Report]) -> Orders | None:
            self._merger = Merger(self._outline, reports)
            return self._merger.orders()

        first = ranks.agree("save.outline", outline, lambda _: self._outline.trees)
        orders = ranks.agree("save.compare", report, merge)
        self._is_folder = bool(orders and orders.folder)
        if orders and (orders.send or orders.write):
            deliver, receive = partial(self._deliver, orders), partial(self._receive, orders)
            ranks.agree("save.deliver", deliver, receive)
        return orders is not None

    def _deliver(self, orders: Orders) -> tuple[list[Any], list[Place]]:
        rank, tensors = self._ranks.rank, self._outline.tensors
        part = f"{self._header.id[:12]}_{rank}.distcp"
        written = [tensors[key] for key in orders.write[rank]]
        places = write_part(self._store, self._staging, part, written)
        return [_packed(tensors[key]) for key in orders.send[rank]], places

    def _receive(self, orders: Orders, deliveries: list[tuple[list[Any], list[Place]]]) -> None:
        for rank, (sent, places) in enumerate(deliveries):
            self._received.update(zip(orders.send[rank], map(_unpacked, sent), strict=True))
            self._places.update(zip(orders.write[rank], places, strict=True))

    def _stage_while_comparing(self) -> bool:
        def digests() -> Any:
            if self._ranks.rank:
                return self._outline.deferred_digests(checksum_of)
            encoded = incremental.encode(self._job, self._data())
            self._store.write(self._staging, encoded, encoded.size_hint)
            return self._outline.deferred_digests(encoded.checksum_of)

        self._is_staged = self._ranks.agree(
            "save.confirm", digests, lambda found: all(d.items() <= found[0].items() for d in found)
        )
        return self._is_staged

    def _data(self) -> dict[str, Any]:
        """The file's or the manifest's content, with a tensor or a table for each stand-in."""
        header = {**self._header.dump(), "ranks": self._merger.ranks()}
        if per_rank := self._merger.per_rank:
            header.update(format=NEWEST_FORMAT, state={**header["state"], "per_rank": per_rank})
        data: dict[str, Any] = map_leaves({**self._entries, KEY: header}, self._stored)
        return data

    def _stored(self, value: Any) -> Any:
        if type(value) is LocalShard:
            if value not in self._outline.shards:
                raise ConfigError(
                    "A hook has added a DTensor that is in no object of the state, so the other "
                    "ranks' shards of it are unknown. Add its owner to the state, or gather it."
                )
            value = self._merger.join(self._outline.shards[value])
        if type(value) is Content:
            for tensors in (self._outline.tensors, self._received):
                if value.key in tensors:
                    return tensors[value.key]
            # A tensor that belongs to one rank is stored as a sharded one with a single shard.
            value = Joined(value.dtype, value.shape, {(0,) * len(value.shape): value})
        if type(value) is Joined:
            shards = [(at, c.shape, *self._places[c.key]) for at, c in value.blocks.items()]
            return sharded.table(value.dtype, value.shape, shards)
        return EmptyBytes() if type(value) is bytes and not value else value


def _packed(tensor: torch.Tensor) -> Any:
    """A tensor as bytes. torch's own pickle is slow, and has all the memory that a view is of."""
    tensor = tensor.cpu()
    if not size_of(tensor):
        return tensor.clone()  # It is empty, sparse or quantized.
    if in_memory_order(tensor) is None:
        tensor = tensor.contiguous()
    return bytearray(memory_of(tensor)), tensor.dtype, tensor.shape, tensor.stride()


def _unpacked(packed: Any) -> torch.Tensor:
    if isinstance(packed, torch.Tensor):
        return packed
    data, dtype, shape, stride = packed
    return torch.frombuffer(data, dtype=dtype).as_strided(shape, stride)
