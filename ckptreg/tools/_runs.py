"""A run directory as a visitor opens it: under its own layout, and leaving its policy as it is."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager

from ckptreg._errors import ConfigError, CorruptCheckpointError, DirectoryBusyError, suggestion
from ckptreg._formats import shared
from ckptreg._policy.layout import Layout
from ckptreg._policy.registry import Plugins
from ckptreg._policy.specs import PluginSpec
from ckptreg._run.directory import Directory
from ckptreg._run.recognising import recognise_run
from ckptreg._storage.lease import LEASE
from ckptreg._storage.sources import (
    Source,
    StorageOptions,
    is_url,
    open_in,
)
from ckptreg._storage.store import Item, Store

_POINTER = "last_checkpoint"


def open_run(
    directory: Source,
    plugins: Iterable[PluginSpec] = (),
    options: StorageOptions = None,
    *,
    adopt: bool = False,
    metrics_to_come: bool = False,
) -> Directory:
    """Open anyone's run directory as a visitor.

    A plugin's metric must be among the run's, unless there are ``metrics_to_come``.
    """
    listed = Plugins(plugins)
    run = recognise_run(directory, listed, options)
    store, run.files.adopt, run.files.release_held = run.store, adopt, adopt
    run.files.linked = _linked(store, run.scan.items, run.policy.layout)
    run.files.cautious = not listed.implements("should_keep")
    known = {metric for scores in run.catalog.scores.values() for metric in scores}
    for track in () if metrics_to_come else listed.tracks():
        if track.keep and known and track.metric not in known:
            raise ConfigError(
                f"{store.locate()} has no score {track.metric!r}. {suggestion(track.metric, known)}"
            )
    return run


def _linked(store: Store, items: Mapping[str, Item], layout: Layout) -> set[str]:
    """The names that ``last_checkpoint`` or a link leads to, other than a best name."""
    bests = {name for name in items if (match := layout.match(name)) and match.role == "best"}
    targets = [item.target for name, item in items.items() if name not in bests]
    if _POINTER in items and not items[_POINTER].folder and items[_POINTER].size >= 0:
        targets.append(os.fsdecode(store.read(_POINTER)).strip())
    return {os.path.basename(target) for target in targets if target}


@contextmanager
def saved_plugin_state(run: Directory) -> Iterator[None]:
    """Within the block, each plugin that votes has the state that it had at the last save."""
    stateful = run.policy.plugins.stateful()
    voters = {name: plugin for name, plugin in stateful.items() if hasattr(plugin, "should_keep")}
    with ExitStack() as undo:
        if voters and (newest := run.catalog.newest()):
            # These import torch, which a listing does not otherwise need.
            from ckptreg._session.opened import Opened
            from ckptreg._state.objects import copy_of

            with open_in(run.store, newest.name, folder=newest.folder) as contents:
                file = Opened(contents, run.policy.layout, rank=0)
                stored = file.header.plugins if file.header else {}
                for name in voters.keys() & stored.keys():
                    plugin, own = voters[name], copy_of(voters[name].state_dict())
                    undo.callback(plugin.load_state_dict, own)
                    plugin.load_state_dict(file.reviver.revive(stored[name], own, (name,)))
        yield


def may_lock(run: Directory) -> bool:
    """Whether locking is safe. At a URL with no lease, it could stop a writer that takes none."""
    return not is_url(str(run.store.locate())) or LEASE in run.scan.items


@contextmanager
def locked(run: Directory, *, take_over: bool) -> Iterator[None]:
    """Be the directory's writer for a moment."""
    where = run.store.locate()
    if not (take_over or may_lock(run)):
        raise ConfigError(
            f"{where} has no lease, and a change would stop any run that is still writing "
            "there. If none is, pass take_over=True (--take-over)."
        )
    try:
        run.claim()
        yield
    except DirectoryBusyError as error:
        raise DirectoryBusyError(
            f"A run is writing in {where}, and only it may change what is there. Try again "
            "once it has stopped."
        ) from error
    finally:
        run.release()


def verify_survivors(run: Directory) -> None:
    """Read the newest and the best in full, so that nothing is deleted if they are damaged."""
    steps = run.catalog.files_by_step()
    bests = run.catalog.winners(run.policy.tracks).values()
    for step in {*(newest.step for newest in run.history[-1:]), *bests}:
        for file in steps[step]:
            try:
                run.files.verify(file)
            except CorruptCheckpointError as error:
                raise CorruptCheckpointError(
                    f"{error}\nNothing was deleted. Move that file away, and prune again."
                ) from error


def shared_size(store: Store) -> int:
    """The room that a run's shared tensors take."""
    return sum(
        item.size for name, item in store.list(shared.FOLDER).items() if shared.NAME.fullmatch(name)
    )


def size_of(store: Store, name: str, item: Item) -> int:
    """The room that a name takes, with all that is in it. A link takes none."""
    if item.target is not None:
        return 0
    if not item.folder:
        return item.size
    return sum(size_of(store, f"{name}/{part}", inner) for part, inner in store.list(name).items())
