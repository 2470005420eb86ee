"""The temporary checkpoint: one file, saved within a step, that is no part of the run's history.

It is in neither the catalog nor the index. Its header has the writer's ``Position`` instead, so
that after a resume the next regular save does just what it would have done without the stop.
"""

from __future__ import annotations

from dataclasses import replace

from ckptreg._errors import (
    ConfigError,
    CorruptCheckpointError,
    NotFoundError,
    later_if_in_use,
    warn,
)
from ckptreg._formats.contents import reading
from ckptreg._formats.sharded import MANIFEST
from ckptreg._run.catalog import Catalog, File
from ckptreg._run.draft import Draft, draft_save
from ckptreg._run.files import Files
from ckptreg._run.header import Header, header_of, scores_by_step
from ckptreg._run.position import Lineage, Position
from ckptreg._storage.sources import open_in
from ckptreg._storage.store import Item, Ready

NAME = "ckptreg_temporary.pth"


def draft_temporary(files: Files, position: Position, step: int) -> Draft:
    """A save within ``step``. Plugins see the history that the step's regular save will follow."""
    layout, catalog, lineage = files.policy.layout, files.catalog, position.lineage
    if layout.match(NAME):
        raise ConfigError(f"A temporary checkpoint is called {NAME}, which this layout also uses.")
    if step < layout.first_step:
        raise ConfigError(f"The run's first step is {layout.first_step}, so it has no step {step}.")
    regular = draft_save(files, position, step, {}, only_if_best=False)
    regular.catalog.remove(regular.file.name)
    record = {
        "seen": sorted(_files_from(step, catalog)),
        "saves": [(file.step, file.id) for file in catalog.files.values() if file in lineage],
        "left_out": [(*save, names) for save, names in lineage.left_out.items()],
        "step": position.step,
        "elsewhere": position.elsewhere,
        "scores": dict(position.scores),
        "inherited": dict(position.inherited),
        "named": position.named,
    }
    return replace(
        regular,
        file=replace(regular.file, name=NAME),
        header=replace(regular.header, abandons={}, temporary=record),
        checkpoint=replace(regular.checkpoint, path=catalog.path_of(NAME), temporary=True),
    )


def current(files: Files, item: Item | None) -> File | None:
    """The stored temporary checkpoint, unless a later save has outdated it. It may be damaged."""
    if item is None:
        return None
    file = File(NAME, "numbered", None, item.size, item.folder)
    try:
        if item.folder and MANIFEST not in files.store.list(NAME):
            return None  # Its first write never finished.
        with open_in(files.store, NAME, folder=item.folder) as contents, reading(contents.name):
            header = header_of(contents)
            if header is None or not header.temporary:
                raise CorruptCheckpointError(f"{contents.name} is not a temporary checkpoint.")
            # A rollback leaves later files standing for now. Any other has been saved since.
            if _files_from(header.step, files.catalog) - set(header.temporary["seen"]):
                return None
    except NotFoundError:  # A live writer has just removed it.
        return None
    except CorruptCheckpointError as error:
        return replace(file, damage=str(error))
    return replace(file, step=header.step, id=header.id, run=header.run, time=header.time)


def make_way(files: Files, item: Item | None, lineage: Lineage, new: File) -> bool:
    """Before a save outdates the temporary checkpoint, set it aside if the model lacks its work.

    Gives whether it is still there.
    """
    old = current(files, item)
    if old is None or (not old.damage and ((old.step or 0) - 1, old.id) in lineage.saves):
        return item is not None
    # In an object store, the ranks' parts of the next temporary checkpoint are in its folder.
    files.set_aside(old, as_copy=new.name == NAME)
    warn(f"This run does not go on from {NAME}, so that is now in {files.aside_path()}.")
    return new.name == NAME


def replace_with(files: Files, old: Item | None, ready: Ready) -> None:
    """Store a new temporary checkpoint in place of the old one."""
    if old and old.folder != ready.is_folder:  # A file and a folder cannot replace each other.
        files.store.delete(NAME)
    files.store.publish(NAME, ready)
    files.catalog.remove(NAME)  # A resume may have noted the old one's damage.
    files.end_change()


def delete(files: Files) -> None:
    with later_if_in_use():
        files.delete(NAME, "a later checkpoint is stored")


def restore_position(position: Position, header: Header) -> None:
    """Have a writer that has just resumed this checkpoint go on where its writer was."""
    record, lineage = header.temporary, position.lineage
    position.step, position.named = record["step"], record["named"]
    position.elsewhere = record["elsewhere"]
    position.scores = scores_by_step(record["scores"])
    position.inherited = scores_by_step(record["inherited"])
    saves = [(step, save_id) for step, save_id in record["saves"]]
    lineage.saves.update(saves)
    # State that this resume has left out is last in the regular checkpoint that came before.
    left_out = [name for names in lineage.left_out.values() for name in names]
    lineage.left_out = {(step, save_id): names for step, save_id, names in record["left_out"]}
    if left_out and saves:
        lineage.left_out.setdefault(max(saves, key=lambda save: save[0]), []).extend(left_out)


def _files_from(step: int, catalog: Catalog) -> set[str]:
    """The sound checkpoints of this step and of later ones, each as its step and fingerprint."""
    found = catalog.primary_files().items()
    return {f"{number}:{file.fingerprint}" for number, file in found if number >= step}
