"""The latest and best names. They are derived from the catalog, so any writer can repair them."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from ckptreg._errors import (
    ConfigError,
    CorruptCheckpointError,
    NotFoundError,
    later_if_in_use,
    logger,
    warn,
)
from ckptreg._formats import detect
from ckptreg._formats.sharded import MANIFEST
from ckptreg._policy.history import Track
from ckptreg._policy.layout import Layout, Role
from ckptreg._policy.retention import verdict
from ckptreg._policy.scores import write_bests
from ckptreg._run.catalog import File
from ckptreg._run.files import Files
from ckptreg._run.header import KEY
from ckptreg._run.scan import best_owners
from ckptreg._storage.sources import split


class _Wish(NamedTuple):
    name: str
    role: Role
    kind: str
    source: File


def newest(files: Files) -> File | None:
    """The newest checkpoint that was saved for its own sake, and not only as a best."""
    firsts = reversed(files.catalog.firsts().values())
    return next((file for file in firsts if file.role != "best"), None)


def check_best_names(layout: Layout, tracks: Sequence[Track]) -> None:
    """Refuse a policy under which a best file would take another file's name."""
    taken = {layout.latest: "the latest checkpoint"}
    for track in best_owners(layout, tracks):
        name = str(layout.best_name(track.metric, 1))
        match = layout.match(name)
        if name in taken or match is None or match.role != "best":
            rival = f"that is the name of {taken.get(name, 'another kind of file')}"
            raise ConfigError(
                f"The best checkpoint by {track.metric!r} cannot be called {name!r}: {rival}. "
                "Rename the metric, or change the layout's best."
            )
        taken[name] = f"the best by {track.metric!r}"


def are_stale(files: Files) -> bool:
    wrong = any(not _holds(files, wish) for wish in _wishes(files))
    return wrong or bool(files.catalog.abandoned or _outdated(files))


def update(files: Files) -> None:
    """Point each name at its checkpoint; only then remove the names that this outdates."""
    tried: set[_Wish] = set()  # Two names that undo each other must not go on for ever.
    while wish := next((w for w in _wishes(files) if not (w in tried or _holds(files, w))), None):
        tried.add(wish)
        try:
            with later_if_in_use():
                _grant(files, wish)
        except CorruptCheckpointError as error:
            warn(f"{error} It cannot become {wish.name}.")
            files.mark_damaged(wish.source, str(error))
    for name in _outdated(files):
        with later_if_in_use():
            files.make_room(name)
            files.delete(name, "it no longer names the best or the latest")


def _wishes(files: Files) -> Iterator[_Wish]:
    layout = files.layout
    for track in best_owners(layout, files.naming_tracks()):
        if best := track.winner(files.history):
            name = str(layout.best_name(track.metric, best.step))
            yield _Wish(name, "best", layout.best_kind, files.catalog.firsts()[best.step])
    if layout.latest and (file := newest(files)):
        yield _Wish(layout.latest, "latest", layout.latest_kind, file)


def _holds(files: Files, wish: _Wish) -> bool:
    if wish.kind == "pointer":
        store, name = split(wish.name) if os.path.isabs(wish.name) else (files.store, wish.name)
        try:
            return store.read(name) == _pointer(files, wish)
        except NotFoundError:
            return False
    if held := files.catalog.files.get(wish.name):
        return (held.step, held.id, held.damage) == (wish.source.step, wish.source.id, None)
    return wish.kind == "link" and files.catalog.links.get(wish.name) == wish.source.name


def _grant(files: Files, wish: _Wish) -> None:
    name, role, kind, source = wish
    if kind == "pointer":
        (split(name)[0] if os.path.isabs(name) else files.store).write(
            name, [_pointer(files, wish)]
        )
        return
    files.make_room(name)
    if kind == "link" and source.role == "numbered" and files.store.link(name, source.name):
        files.forget(name)
        files.catalog.links[name] = source.name
    elif kind == "file" and role == "best" and source.id:
        _restamp(files, source, name)
    elif kind == "file" and role == "latest" and _can_give_up_its_name(files, source):
        files.move(source, name, role)
    else:
        files.copy(source, name, role)
    if role == "best":
        logger.info("Step %s is the best so far: %s", source.step, files.store.locate(name))


def _pointer(files: Files, wish: _Wish) -> bytes:
    return os.fsencode(files.store.locate(wish.source.name))


def _can_give_up_its_name(files: Files, file: File) -> bool:
    """Whether retention would delete the numbered file anyway, so that a copy would be wasted."""
    checkpoint = files.history.at(file.step or 0)
    assert checkpoint is not None
    unwanted = not verdict(files.plugins, checkpoint, files.history).keep
    return unwanted and files.owns(file) and not files.catalog.is_protected(file.step)


def _restamp(files: Files, source: File, name: str) -> None:
    """Copy a file record by record, verified, with the scores that have come since it was saved."""
    from ckptreg._formats.encoding import Encoded

    store, step = files.store, source.step or 0
    inner = f"/{MANIFEST}" if source.folder else ""
    with detect.parse(store.open(source.name + inner)) as contents:
        data = contents.data
        for entry in files.layout.best_omits:
            data.pop(files.layout.keys.get(entry, entry), None)
        write_bests(data, files.naming_tracks(), files.history, step)
        data[KEY]["metrics"] = dict(files.catalog.scores.get(step, {}))
        encoded = Encoded(data)
        if source.folder:
            staging = store.staging(name, str(source.id))
            parts = store.list(source.name)
            for part in parts.keys() - {MANIFEST}:
                store.copy_file(f"{source.name}/{part}", f"{staging}/{part}")
            store.write(staging + inner, encoded, encoded.size_hint)
            store.move(staging, name, folder=True)
            store.keep_only(name, parts)
        else:
            store.write(name, encoded, encoded.size_hint)
    files.add(replace(source, name=name, role="best"))


def _outdated(files: Files) -> list[str]:
    """Links that lead nowhere, and best names that hold a step which is no longer the best."""
    catalog, layout = files.catalog, files.layout
    names = [name for name, target in catalog.links.items() if target not in catalog.files]
    names = [name for name in names if layout.match(catalog.links[name])]
    for track in best_owners(layout, files.naming_tracks()):
        # Going back can put a checkpoint with no score under the name that a best link leads to.
        for name, target in catalog.links.items():
            file = catalog.files.get(target)
            ours = file and file.run == catalog.run and not catalog.is_protected(file.step)
            held = (file and file.step) or 0
            unscored = math.isnan(catalog.scores.get(held, {}).get(track.metric, math.nan))
            if ours and unscored and layout.best_name(track.metric, held) == name:
                names.append(name)
        if "{step" in str(layout.best) and (best := track.winner(files.history)):
            for name in [
                *catalog.links,
                *(n for n, f in catalog.files.items() if f.role == "best"),
            ]:
                step = match.step if (match := layout.match(name)) else None
                if (
                    step not in (None, best.step)
                    and layout.best_name(track.metric, step or 0) == name
                ):
                    names.append(name)
    return list(dict.fromkeys(names))
