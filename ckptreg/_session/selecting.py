"""``run@best``, ``run@latest`` and ``run@1200``: a source that picks one checkpoint of a run."""

from __future__ import annotations

import os
import re

from ckptreg._errors import NotFoundError, listing
from ckptreg._policy.registry import Plugins
from ckptreg._run import finding
from ckptreg._run.recognising import recognise_run
from ckptreg._storage.hub import is_on_hub
from ckptreg._storage.sources import Source, StorageOptions, as_text, is_download, is_url, split

_SELECTION = re.compile(r"(.+)@(best|latest|[0-9]{1,18})")
_MISSPELLED = re.compile(r"(.+)[@:/](best|latest|last)", re.IGNORECASE)


def selected(source: Source, options: StorageOptions) -> Source:
    """The path of the checkpoint that a source picks. Any other source is given back as it is."""
    text = as_text(source)
    match = _SELECTION.fullmatch(text) or _MISSPELLED.fullmatch(text)
    if not match or is_on_hub(text) or is_download(text):
        return source
    store, name = split(text, options)
    # A file may really have such a name.
    if name in store.list() if is_url(text) else os.path.lexists(store.locate(name)):
        return source
    if match.re is _MISSPELLED:
        raise NotFoundError(
            f"{text} does not exist. To pick a checkpoint of a run, write {match[1]}@best, "
            "@latest or @STEP."
        )
    run, choice = recognise_run(match[1], Plugins(), options), match[2]
    if choice == "best":
        file = finding.named(run, choice)
    elif choice == "latest":
        if file := finding.newest_sound(run) if run.catalog.files else None:
            finding.warn_of_fallback(run, file)
    else:
        file = next(iter(run.catalog.files_by_step().get(int(choice), ())), None)
    if file is None:
        raise NotFoundError(
            f"{run.store.locate()} has no checkpoint for @{choice}. The steps that it has are: "
            f"{listing(sorted(run.catalog.files_by_step(), reverse=True))}."
        )
    return run.store.locate(file.name)
