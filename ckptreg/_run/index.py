"""The hidden index: a catalog as checksummed JSON. ``docs/format.md`` describes it."""

from __future__ import annotations

import json
from dataclasses import asdict
from typing import Any

from zlib_ng.zlib_ng import crc32

from ckptreg._errors import NotFoundError
from ckptreg._policy.history import Track
from ckptreg._run.catalog import Catalog, File
from ckptreg._run.header import FORMAT, check_format, scores_by_step
from ckptreg._storage.store import Store

INDEX = ".ckptreg.json"


def write_index(store: Store, catalog: Catalog) -> None:
    rows = [
        (f.name, f.role, f.step, f.size, f.folder, f.id, f.run, f.time)
        + ((f.mark, f.retried) if f.mark else ())
        for f in catalog.files.values()
        if not f.damage
    ]
    index = {
        "run": catalog.run,
        "serial": catalog.serial,
        "policy": catalog.policy,
        "pins": sorted(catalog.pins),
        "held": catalog.held,
        "followed": [asdict(track) for track in catalog.followed],
        "awaited": sorted(catalog.awaited),
        "files": rows,
        "scores": {step: scores for step, scores in catalog.scores.items() if scores},
        "inherited": catalog.inherited,
        "reasons": catalog.reasons,
        "replacing": sorted(catalog.replacing),
    }
    body = json.dumps(index).encode()
    # The checksum starts from the version, so that a damaged version is not taken for a newer one.
    fields = (FORMAT, crc32(body, FORMAT), body)
    store.write(INDEX, [b'{"format": %d, "crc32": %d, "index":\n%s\n}\n' % fields])


def read_index(store: Store) -> Catalog | None:
    """The stored catalog, or None if the index is absent or damaged."""
    try:
        data = store.read(INDEX)
    except NotFoundError:
        return None
    try:
        outer = json.loads(data)
        version, index = outer["format"], outer["index"]
        if outer["crc32"] != crc32(json.dumps(index).encode(), version):
            return None
        check_format(version, store.locate(INDEX))
        last_tracks = index["policy"].get("names", {}).get("tracks", ())
        followed = map(track_of, index.get("followed", last_tracks))
        return Catalog(
            store.locate(),
            run=index["run"],
            serial=index["serial"],
            files={row[0]: File(*row) for row in index["files"]},
            scores=scores_by_step(index["scores"]),
            inherited=scores_by_step(index["inherited"]),
            pins=set(index["pins"]),
            held={int(step): str(why) for step, why in index.get("held", {}).items()},
            followed=tuple(track for track in followed if track.keep),
            awaited=frozenset(map(str, index.get("awaited", ()))),
            policy=index["policy"],
            reasons={int(step): reasons for step, reasons in index["reasons"].items()},
            replacing=frozenset(index.get("replacing", ())),
        )
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError):
        return None


def track_of(stored: dict[str, Any]) -> Track:
    """A track from the index, whose JSON has turned its tuples into lists."""
    entries = (tuple(entry) if isinstance(entry, list) else entry for entry in stored["entries"])
    return Track(**{**stored, "entries": tuple(entries)})
