"""The latest and best names. They follow from the catalog, so any writer can repair them."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from ckptreg._errors import CorruptCheckpointError, NotFoundError, later_if_in_use, logger, warn
from ckptreg._formats import detect, shared
from ckptreg._formats.sharded import MANIFEST
from ckptreg._policy.history import Track
from ckptreg._policy.layout import Role
from ckptreg._policy.retention import verdict
from ckptreg._policy.scores import write_bests
from ckptreg._run.catalog import File
from ckptreg._run.files import Files
from ckptreg._run.header import KEY
from ckptreg._storage.sources import split
from ckptreg._storage.store import Ready


class Alias(NamedTuple):
    """A latest or best name, and the file that it should stand for."""

    name: str
    role: Role
    kind: str
    source: File


def are_stale(files: Files) -> bool:
    wrong = any(not _is_current(files, alias) for alias in _aliases(files))
    return wrong or bool(files.catalog.abandoned or _outdated_names(files))


def update(files: Files) -> None:
    """Point each name at its checkpoint; only then remove the names that this outdates."""
    tried: set[Alias] = set()  # Each is tried once, since two names could undo each other.
    while due := [a for a in _aliases(files) if not (a in tried or _is_current(files, a))]:
        tried.add(alias := due[0])
        try:
            with later_if_in_use():
                _write_alias(files, alias)
        except CorruptCheckpointError as error:
            warn(f"{error} It cannot become {alias.name}.")
            files.catalog.add_damage(alias.source, error)
    for name in _outdated_names(files):
        with later_if_in_use():
            files.rescue(name)
            files.delete(name, "it no longer names the best or the latest")


def _tracks(files: Files) -> list[Track]:
    """The policy's tracks. If it keeps no best, the best names go on following the run's."""
    tracks = files.policy.tracks
    return tracks if any(track.keep for track in tracks) else [*tracks, *files.catalog.followed]


def _aliases(files: Files) -> Iterator[Alias]:
    catalog, layout = files.catalog, files.policy.layout
    for track, step in catalog.winners(files.policy.named_tracks(_tracks(files))).items():
        name = str(layout.best_name(track.metric, step))
        yield Alias(name, "best", layout.best_kind, catalog.primary_files()[step])
    if layout.latest and (file := catalog.newest()):
        yield Alias(layout.latest, "latest", layout.latest_kind, file)


def _is_current(files: Files, alias: Alias) -> bool:
    name, _, kind, source = alias
    if kind == "pointer":
        store, name = split(name) if os.path.isabs(name) else (files.store, name)
        try:
            return store.read(name) == os.fsencode(files.store.locate(source.name))
        except NotFoundError:
            return False
    if copy := files.catalog.files.get(name):
        return (copy.step, copy.id, copy.damage) == (source.step, source.id, None)
    return kind == "link" and files.catalog.links.get(name) == source.name


def _write_alias(files: Files, alias: Alias) -> None:
    name, role, kind, source = alias
    if kind == "pointer":
        store = split(name)[0] if os.path.isabs(name) else files.store
        store.write(name, [os.fsencode(files.store.locate(source.name))])
        return
    files.rescue(name)
    old = files.catalog.files.get(name)
    if old and old.folder != source.folder:
        files.delete(name, "a file and a folder cannot replace each other")
    if kind == "link" and source.role == "numbered" and files.store.link(name, source.name):
        files.catalog.add_link(name, source.name)
    elif kind == "file" and role == "best" and source.id:
        _write_best_file(files, source, name)
    elif kind == "file" and role == "latest" and _is_about_to_be_deleted(files, source):
        files.move(source, name, role)  # A copy would be wasted.
    else:
        files.copy(source, name, role)
    if role == "best":
        logger.info("Step %s is the best so far: %s", source.step, files.store.locate(name))


def _is_about_to_be_deleted(files: Files, file: File) -> bool:
    if files.awaits_a_score(file.step, files.catalog):
        return False
    history = files.catalog.history
    checkpoint = history.at(file.step or 0)
    assert checkpoint is not None
    unwanted = not verdict(files.policy.plugins, checkpoint, history).keep
    return unwanted and files.owns(file) and not files.catalog.is_protected(file.step)


def _write_best_file(files: Files, source: File, name: str) -> None:
    """Copy a file record by record, verified, with the scores that have come since it was saved."""
    store, layout, step = files.store, files.policy.layout, source.step or 0
    inner = f"/{MANIFEST}" if source.folder else ""
    with detect.parse(store.open(source.name + inner)) as contents:
        data = contents.data
        if "files" in data[KEY]:  # Nothing can be left out of another program's files.
            files.copy(source, name, "best")
            return
        from ckptreg._formats.encoding import Encoded  # It imports torch, which few callers need.

        for entry in layout.best_omits:
            data.pop(layout.keys.get(entry, entry), None)
        write_bests(data, _tracks(files), files.catalog.history, step)
        data[KEY]["metrics"] = dict(files.catalog.scores.get(step, {}))
        encoded = Encoded(shared.with_tables(data))
        if source.folder:
            staging, parts = store.staging(name, str(source.id)), store.list(source.name)
            for part in parts.keys() - {MANIFEST}:
                store.copy_file(f"{source.name}/{part}", f"{staging}/{part}")
            store.publish(name, Ready(encoded, staging, parts))
        else:
            store.publish(name, Ready(encoded))
    files.add(replace(source, name=name, role="best"))


def _outdated_names(files: Files) -> list[str]:
    """Links that lead nowhere, and best names that hold a step which is no longer the best."""
    catalog, layout = files.catalog, files.policy.layout
    links = catalog.links.items()
    names = [name for name, target in links if target not in catalog.files and layout.match(target)]
    best_names = [*catalog.links, *(n for n, file in catalog.files.items() if file.role == "best")]
    for track in files.policy.named_tracks(_tracks(files)):
        winner = track.winner(catalog.history)
        for name in best_names:
            file, match = catalog.resolve(name), layout.match(name)
            step = match.step if match and match.step is not None else file and file.step
            if not isinstance(step, int) or layout.best_name(track.metric, step) != name:
                continue
            beaten = winner and "{step" in str(layout.best) and step != winner.step
            # A rollback can put a checkpoint with no score under the name that a link leads to.
            ours = name in catalog.links and file and file.run == catalog.run
            unscored = math.isnan(catalog.scores.get(step, {}).get(track.metric, math.nan))
            if beaten or (ours and unscored and not catalog.is_protected(step)):
                names.append(name)
    return list(dict.fromkeys(names))
