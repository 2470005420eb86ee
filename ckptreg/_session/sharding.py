"""Every rank writes its own shards, through ``torch.distributed.checkpoint``.

torch plans who writes what, so that replicas are written once. The bytes go through ckptreg's
store, in torch's own arrangement: ``torch.distributed.checkpoint.load`` opens the result.
"""

from __future__ import annotations

import dataclasses
import pickle
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    Metadata,
    MetadataIndex,
    TensorProperties,
)
from torch.distributed.checkpoint.planner import SavePlan, TensorWriteData, WriteItem, WriteItemType
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

from ckptreg import _torch_private
from ckptreg._errors import CheckpointError
from ckptreg._formats import sharded
from ckptreg._formats.encoding import Encoded
from ckptreg._formats.stored import map_leaves
from ckptreg._state.shards import Block
from ckptreg._storage.store import Store


def write_shards(
    entries: dict[str, Any], store: Store, folder: str, save_id: str, group: Any
) -> tuple[dict[str, Any], set[str]]:
    """Write all ranks' blocks. Gives the entries with a table for each, and the parts' names."""
    blocks = dict(_blocks(entries, ()))
    writer = _Writer(store, folder, save_id)
    try:
        metadata = dcp.save(  # type: ignore[attr-defined]
            {}, storage_writer=writer, planner=_Planner(blocks), process_group=group
        )
    except dcp.CheckpointException as failure:  # type: ignore[attr-defined]
        rank, (error, _) = min(failure.failures.items())
        kind = type(error) if isinstance(error, CheckpointError) else CheckpointError
        raise kind(f"On rank {rank}: {error}") from error
    except RuntimeError as error:
        raise CheckpointError(
            f"Lost a rank while writing {store.locate(folder)}: {error}"
        ) from error
    places = {(index.fqn, index.offset): place for index, place in metadata.storage_data.items()}
    shards = defaultdict(list)
    for name, block in blocks.items():
        for chunk in metadata.state_dict_metadata[name].chunks:
            at = places[name, chunk.offsets]
            shard = (
                tuple(chunk.offsets),
                tuple(chunk.sizes),
                at.relative_path,
                at.offset,
                at.length,
            )
            shards[id(block)].append(shard)

    def tabled(value: Any) -> Any:
        if not isinstance(value, Block):
            return value
        dtype = str(value.values.dtype).removeprefix("torch.")
        return sharded.table(dtype, value.whole, shards[id(value)])

    return map_leaves(entries, tabled), {place.relative_path for place in places.values()}


def _blocks(value: Any, path: tuple[str, ...]) -> Iterator[tuple[str, Block]]:
    if isinstance(value, Block):
        yield ".".join(path), value
    elif isinstance(value, dict | list | tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _blocks(item, (*path, str(key)))


class _Planner(dcp.DefaultSavePlanner):  # type: ignore[name-defined,misc]
    """Plans from blocks, which unlike DTensors can be a snapshot on the CPU."""

    def __init__(self, blocks: dict[str, Block]) -> None:
        super().__init__(flatten_state_dict=False)
        self._blocks = blocks

    def create_local_plan(self) -> SavePlan:
        items = []
        for name, block in self._blocks.items():
            if block.values.numel() or 0 in block.whole:  # A small tensor leaves some ranks none.
                start = torch.Size(block.start)
                chunk = ChunkStorageMetadata(start, block.values.shape)
                properties = TensorProperties(dtype=block.values.dtype)
                data = TensorWriteData(chunk, properties, torch.Size(block.whole))
                index = MetadataIndex(name, start)
                items.append(WriteItem(index, WriteItemType.SHARD, tensor_data=data))
        self.plan = SavePlan(items)
        return self.plan

    def resolve_data(self, write_item: WriteItem) -> torch.Tensor:
        return self._blocks[write_item.index.fqn].values


class _Writer(dcp.StorageWriter):  # type: ignore[name-defined,misc]
    def __init__(self, store: Store, folder: str, save_id: str) -> None:
        self._store, self._folder, self._save_id = store, folder, save_id

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        names = (f"{self._save_id[:12]}_{rank}.distcp" for rank in range(len(plans)))
        return [dataclasses.replace(p, storage_data=n) for p, n in zip(plans, names, strict=True)]

    def write_data(self, plan: SavePlan, planner: Any) -> Future[list[WriteResult]]:
        encoded = [Encoded(planner.resolve_data(item)) for item in plan.items]
        results: list[WriteResult] = []

        def pieces() -> Iterator[Any]:
            end = 0
            for item, shard in zip(plan.items, encoded, strict=True):
                start = end
                for piece in shard:
                    end += len(piece)
                    yield piece
                place = _torch_private.shard_location(plan.storage_data, start, end - start)
                results.append(WriteResult(item.index, end - start, place))

        if encoded:
            size = sum(shard.size_hint for shard in encoded)
            self._store.write(f"{self._folder}/{plan.storage_data}", pieces(), size)
        done: Future[list[WriteResult]] = Future()
        done.set_result(results)
        return done

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        metadata.storage_data = {r.index: r.storage_data for rank in results for r in rank}
        self._store.write(f"{self._folder}/.metadata", [pickle.dumps(metadata)])

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        return plan

    def set_up_storage_writer(self, *args: Any, **kwargs: Any) -> None:
        """The store makes folders as it writes."""

    def reset(self, checkpoint_id: Any = None) -> None:
        """One writer serves one save."""

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Any) -> bool:
        return True
