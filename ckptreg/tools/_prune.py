"""Retention from outside a run: apply a policy once, or protect a step from all of them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from ckptreg._errors import ConfigError, CorruptCheckpointError, NotFoundError, listing, warn
from ckptreg._policy.specs import PluginSpec
from ckptreg._run import pruning, temporary
from ckptreg._run.catalog import SET_ASIDE
from ckptreg._run.directory import Directory
from ckptreg._run.header import header_of
from ckptreg._storage.sources import Source, StorageOptions, open_in
from ckptreg._storage.store import Item
from ckptreg.tools._folders import other_checkpoints
from ckptreg.tools._runs import (
    locked,
    open_run,
    saved_plugin_state,
    shared_size,
    size_of,
    verify_survivors,
)


@dataclass(frozen=True)
class PrunedFile:
    """A file, and why it goes or stays. One that was set aside has no step."""

    name: str
    step: int | None
    size: int
    reasons: tuple[str, ...]


@dataclass(frozen=True)
class Pruning:
    """What ``prune`` did, or with ``done`` false, what it would do.

    ``adoptable`` names the kept files that would go if they were adopted.
    """

    directory: str
    done: bool
    freed: int
    deleted: tuple[PrunedFile, ...]
    kept: tuple[PrunedFile, ...]
    adoptable: tuple[str, ...]


def prune(
    directory: Source,
    *,
    plugins: Iterable[PluginSpec] = (),
    set_aside: bool = False,
    delete: bool = False,
    adopt: bool = False,
    take_over: bool = False,
    storage_options: StorageOptions = None,
) -> Pruning:
    """Work out what a policy lets go of. The newest, the best and the pinned always stay.

    Args:
        directory: A run's, whoever wrote it. Names outside its layout are never touched.
        plugins: The policy. It does not replace the run's own.
        set_aside: Also clear what was set aside by a rollback.
        delete: Do it, once the newest and the best have been verified. A live run refuses.
        adopt: Include the files that this run did not write, and those that ckptreg holds.
        take_over: Change a directory at a URL although it has no lease, which stops any live run.
        storage_options: For fsspec, where the directory is a URL.

    Returns:
        The files that go and those that stay, with the reasons.

    Raises:
        ConfigError: Nothing was asked for: no plugin deletes, and ``set_aside`` is false.
        DirectoryBusyError: ``delete`` is true, and the run is live.
    """
    run = open_run(directory, plugins, storage_options, adopt=adopt)
    if not (set_aside or run.policy.plugins.implements("should_keep")):
        raise ConfigError(
            "No plugin that deletes checkpoints is listed. Add one, such as keep_last."
        )
    if not run.history and (others := other_checkpoints(run)):
        warn(f"{run.store.locate()} has no numbered checkpoints. {listing(others)} are left alone.")
    if not delete:
        with saved_plugin_state(run):
            return _plan(run, set_aside=set_aside)
    with locked(run, take_over=take_over), saved_plugin_state(run):
        plan = _plan(run, set_aside=set_aside)
        if plan.deleted:
            verify_survivors(run)
        shared = shared_size(run.store)
        run.prune()
        _clear(run, [file.name for file in plan.deleted if file.step is None])
        run.collect_shared()
        there, shared_freed = run.store.list(), shared - shared_size(run.store)
    # A file that proves to be damaged, or to have been replaced, is left where it is.
    spared = tuple(file for file in plan.deleted if file.name in there)
    deleted = tuple(file for file in plan.deleted if file not in spared)
    kept = plan.kept + tuple(PrunedFile(f.name, f.step, f.size, ("damaged",)) for f in spared)
    return Pruning(
        plan.directory, True, _total(deleted) + shared_freed, deleted, kept, plan.adoptable
    )


def _plan(run: Directory, *, set_aside: bool) -> Pruning:
    verdicts, steps = run.verdicts(), run.catalog.files_by_step()
    doomed = {file.name for file, _ in pruning.files_to_delete(run.files, verdicts)}
    adopting = run.files.adopt
    run.files.adopt = run.files.release_held = True
    if_adopted = [file.name for file, _ in pruning.files_to_delete(run.files, run.verdicts())]
    run.files.adopt = run.files.release_held = adopting
    files = [
        PrunedFile(
            file.name,
            file.step,
            size_of(run.store, file.name, run.scan.items[file.name]),
            verdict.reasons if verdict.keep or file.name in doomed else (file.role,),
        )
        for verdict in verdicts
        for file in steps[verdict.checkpoint.step]
    ]
    for name, item in _set_aside(run) if set_aside else ():
        goes = adopting or _is_ours(run, name, item)
        size = size_of(run.store, name, item)
        files.append(PrunedFile(name, None, size, ("set aside" if goes else pruning.FOREIGN,)))
        doomed |= {name} if goes else set()
        if_adopted.append(name)
    deleted = tuple(file for file in files if file.name in doomed)
    kept = tuple(file for file in files if file.name not in doomed)
    adoptable = tuple(name for name in if_adopted if name not in doomed)
    return Pruning(str(run.store.locate()), False, _total(deleted), deleted, kept, adoptable)


def _total(files: Iterable[PrunedFile]) -> int:
    return sum(file.size for file in files)


def _set_aside(run: Directory) -> Iterator[tuple[str, Item]]:
    """The checkpoints in the folders that rollbacks have made. Links are not followed."""
    top = run.scan.items.get(SET_ASIDE)
    folders = run.store.list(SET_ASIDE) if top and top.folder else {}
    for folder in sorted(name for name, item in folders.items() if item.folder and not item.target):
        for name, item in sorted(run.store.list(f"{SET_ASIDE}/{folder}").items()):
            if run.policy.layout.match(name) or name == temporary.NAME:
                yield f"{SET_ASIDE}/{folder}/{name}", item


def _is_ours(run: Directory, name: str, item: Item) -> bool:
    try:
        with open_in(run.store, name, folder=item.folder) as contents:
            header = header_of(contents)
    except (CorruptCheckpointError, NotFoundError):
        return False  # Nobody can tell whose it was.
    return header is not None and header.run == run.catalog.run


def _clear(run: Directory, names: list[str]) -> None:
    for name in names:
        run.files.delete(name, "it was set aside")
        for folder in (name.rpartition("/")[0], SET_ASIDE):
            if not run.store.list(folder):
                run.store.delete(folder)
