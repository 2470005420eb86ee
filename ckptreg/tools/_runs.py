"""A run directory as a visitor opens it: under its own layout, and leaving its policy as it is."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from ckptreg._errors import (
    ConfigError,
    DirectoryBusyError,
    suggestion,
    warn,
)
from ckptreg._policy.registry import Plugins
from ckptreg._policy.specs import PluginSpec
from ckptreg._run.catalog import INDEX, Catalog, File
from ckptreg._run.directory import Directory
from ckptreg._run.scan import Scan
from ckptreg._storage.sources import Source, StorageOptions, as_text, is_url, split, store_at
from ckptreg._storage.store import Item, Store
from ckptreg.tools._layouts import TRAINERS, Linked, Naming, recognised, recorded


class Run(Directory):
    """The layout is the index's, else a listed plugin's, else the one that the files suggest."""

    def __init__(
        self,
        directory: Source,
        plugins: Iterable[PluginSpec] = (),
        options: StorageOptions = None,
        *,
        adopt: bool = False,
    ) -> None:
        if not is_folder(directory, options):
            raise ConfigError(f"{as_text(directory)} is a file. Name its run's directory.")
        specs = list(plugins) if isinstance(plugins, Iterator) else plugins
        store, self.listed = store_at(directory, options), Plugins(specs)
        items = store.list()
        index = Catalog.parse(store.read(INDEX), store.locate(INDEX)) if INDEX in items else None
        naming = recorded(index)
        if naming is None:
            naming = recognised(store, items)
            offered = any(getattr(p, "layout", None) for p in self.listed.by_name.values())
            if offered and naming.origin not in TRAINERS:  # As in a run, theirs outranks it.
                naming = Naming(self.listed.layout(), origin=naming.origin)
        self.origin = naming.origin
        # The run's own tracks count whatever is listed, so that its best is never let go.
        voters = Plugins([naming, *specs, Linked(store, items, naming.layout)])
        super().__init__(store, voters, naming.layout, adopt=adopt)
        self.files.releases_held = adopt
        self._check_listed()

    def _check_listed(self) -> None:
        held = {metric for scores in self.catalog.scores.values() for metric in scores}
        for track in self.listed.tracks():
            if track.keep and held and track.metric not in held:
                raise ConfigError(
                    f"{self.store.locate()} has no score {track.metric!r}. "
                    f"{suggestion(track.metric, held)}"
                )
        for name, plugin in self.listed.stateful().items():
            if hasattr(plugin, "should_keep"):
                warn(f"Plugin {name!r} votes without the state that it had in the run.")

    @contextmanager
    def locked(self, *, take_over: bool) -> Iterator[None]:
        """Be the directory's writer for a moment."""
        where = self.store.locate()
        if is_url(str(where)) and not take_over:
            raise ConfigError(
                f"{where} has no lock, and a change would stop any run that is still writing "
                "there. If none is, pass take_over=True."
            )
        try:
            self.claim()
            yield
        except DirectoryBusyError as error:
            raise DirectoryBusyError(
                f"A run is writing in {where}, and only it may change what is there. Try again "
                "once it has stopped."
            ) from error
        finally:
            self.release()

    def refresh(self) -> Scan:
        scan = super().refresh()
        if not self._writing:
            self._reasons, self._indexed = self.catalog.reasons, scan.indexed
        return scan

    def _write_index(self) -> None:
        """Store pins and deletions. The policy and its reasons are the run's, not the visitor's."""
        catalog = replace(self.catalog, reasons=self._reasons)
        if not catalog.policy:
            if not (self._indexed or catalog.pins or any(f.id for f in catalog.files.values())):
                return
            # The layout was a guess, so the run's first writer must read others' files for itself.
            ours = {name: file for name, file in catalog.files.items() if file.id}
            catalog = replace(catalog, files=ours, inherited={})
        self.store.write(INDEX, [catalog.dump()])


def files_by_step(run: Run) -> dict[int, list[File]]:
    """The undamaged files of each step, marked ones included."""
    return {file.step or 0: [file] for file in run.catalog.marked()} | run.catalog.by_step()


def is_folder(source: Source, options: StorageOptions) -> bool:
    """Whether a path or a URL is a folder. One that does not exist raises."""
    if as_text(source).startswith(("http://", "https://")):
        return False
    if is_url(as_text(source)) and "/" not in as_text(source).partition("://")[2].rstrip("/"):
        return bool(store_at(source, options).list())  # A bucket, which is in no folder.
    store, name = split(source, options)
    if store.is_folder(name):
        return True
    store.open(name).close()
    return False


def size_of(store: Store, name: str, item: Item) -> int:
    """The room that a name takes, with all that is in it. A link takes none."""
    if item.target is not None:
        return 0
    if not item.folder:
        return item.size
    return sum(size_of(store, f"{name}/{part}", inner) for part, inner in store.list(name).items())
