"""A folder that plain ``torch.distributed.checkpoint`` wrote.

Its ``.metadata`` is a pickle that says where each block of each tensor is. That pickle goes through
the same parser as any other, so none of the classes that it names is imported or called.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection
from typing import Any

from ckptreg._errors import ConfigError, CorruptCheckpointError, listing
from ckptreg._formats import pickles, sharded, torch_zip
from ckptreg._formats.blob import Blob, Window
from ckptreg._formats.contents import Contents, no_collection, reading
from ckptreg._formats.limits import MAX_DEPTH, MAX_ENTRIES, Budget, LimitError, MalformedError
from ckptreg._formats.objects import Interpreter
from ckptreg._formats.torch_objects import dtype_name

METADATA = ".metadata"

Place = tuple[str, int, int]  # A part's name, an offset in it, and a size.


def parse(name: str, files: Collection[str], open_part: Callable[[str], Blob]) -> Contents:
    """The nested state that was saved in the folder ``name``, which holds ``files``."""
    if METADATA not in files:
        raise CorruptCheckpointError(
            f"{name} has no {METADATA}, which torch.distributed.checkpoint writes last. Its save "
            "did not finish, or it was copied without its hidden files."
        )
    contents = Contents(open_part(METADATA), "sharded", None)
    try:
        with reading(name), no_collection():
            budget = Budget(contents.blob.size)
            metadata = _read_metadata(contents.blob, budget)
            places = _places(metadata["storage_data"], name)
            parts = {part for blocks in places.values() for part, _, _ in blocks.values()}
            if missing := sorted(parts - {*files}):
                raise MalformedError(f"it lacks {listing(missing)}, which its {METADATA} lists")
            flat = {}
            for key, entry in metadata["state_dict_metadata"].items():
                if not entry.name.endswith(".BytesStorageMetadata"):
                    flat[key] = _table(entry["state"], places[key])
                    continue
                # Anything but a tensor is stored whole, as a little .pth inside a part.
                ((part, offset, size),) = places[key].values()
                if part not in contents.others:
                    contents.others[part] = open_part(part)
                    budget.grow(contents.others[part].size)
                budget.spend(size=size)
                flat[key] = torch_zip.parse(
                    Window(contents.others[part], offset, size), budget
                ).data
            contents.data = _nested(flat, metadata.get("planner_data") or {})
    except BaseException:
        contents.close()
        raise
    return sharded.assemble(contents, name, open_part, METADATA)


def _read_metadata(blob: Blob, budget: Budget) -> dict[str, Any]:
    def persistent(identity: Any) -> Any:
        raise MalformedError(f"its {METADATA} refers to data outside it")

    root, _ = pickles.parse(blob.read(0, blob.size), budget)
    fields = root.state.pairs
    # `storage_data` is a dict whose keys are objects, which the interpreter would turn into text.
    # So it is read as a flat list of its keys and values.
    position = fields.index("storage_data") + 1
    fields[position] = fields[position].pairs or []
    metadata: dict[str, Any] = Interpreter(budget, persistent).plain(root.state)
    return metadata


def _places(storage_data: list[Any], name: str) -> dict[str, dict[tuple[int, ...], Place]]:
    """For each key, where each of its blocks is, by the block's start in the whole tensor."""
    places: dict[str, dict[tuple[int, ...], Place]] = defaultdict(dict)
    for block, location in zip(storage_data[::2], storage_data[1::2], strict=True):
        index, info = block["state"], location["state"]
        if extensions := info.get("transform_descriptors"):
            raise ConfigError(
                f"{name} was written with {listing(extensions)}, which ckptreg cannot undo. Save "
                "it again without extensions."
            )
        start = index["offset"].value if index.get("offset") else ()
        places[index["fqn"]][start] = (info["relative_path"], info["offset"], info["length"])
    return places


def _table(tensor: dict[str, Any], places: dict[tuple[int, ...], Place]) -> dict[str, Any]:
    properties = tensor["properties"]["state"]
    dtype = properties["dtype"] if isinstance(properties, dict) else properties[0]
    blocks = [(c["state"]["offsets"].value, c["state"]["sizes"].value) for c in tensor["chunks"]]
    shards = [(start, shape, *places[start]) for start, shape in blocks if 0 not in shape]
    return sharded.table(dtype_name(dtype), tensor["size"].value, shards)


def _nested(flat: dict[str, Any], paths: dict[str, tuple[str | int, ...]]) -> dict[str, Any]:
    """Undo torch's flattening. A number in a path is a position in a list."""
    root: dict[str, Any] = {}
    room = MAX_ENTRIES
    for key, value in flat.items():
        path: Any = paths.get(key, (key,))
        if len(path) > MAX_DEPTH:
            raise LimitError(f"its values are nested more than {MAX_DEPTH} deep")
        node: Any = root
        for depth, step in enumerate(path, start=1):
            if isinstance(node, dict):
                node.setdefault(step, None)
            elif (gap := step + 1 - len(node)) > 0:
                if (room := room - gap) < 0:
                    raise LimitError(f"its lists have more than {MAX_ENTRIES:,} items")
                node.extend([None] * gap)
            if depth == len(path):
                node[step] = value
            elif node[step] is None:
                node[step] = [] if isinstance(path[depth], int) else {}
            node = node[step]
    return root
