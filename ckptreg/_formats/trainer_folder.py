"""A ``checkpoint-N`` folder that transformers' own ``Trainer`` wrote, which has no manifest.

The Trainer writes in place, and ``trainer_state.json`` last. So a folder is complete if that file
parses, and so do the weights and the training state that come before it.
"""

from __future__ import annotations

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing
from functools import partial
from typing import Any, Literal

from ckptreg._formats import detect
from ckptreg._formats.blob import Blob, LazyRecord
from ckptreg._formats.contents import Contents, reading
from ckptreg._formats.limits import MAX_HEADER_BYTES, LimitError, MalformedError
from ckptreg._formats.sealed import OpenFile

NAME = "checkpoint-{step}"
STATE = "trainer_state.json"
FORMAT = "transformers"

_INCOMPLETE = "checkpoint-is-incomplete.txt"  # From a save on SIGTERM that did not finish.
_WEIGHTS = re.compile(
    r"([^/]+/)?(model|pytorch_model|adapter_model)(-\d+-of-\d+)?\.(safetensors|bin)"
)
_SHARD = re.compile(r"(.*-)\d+-of-(\d{5})(\.\w+)")
_TRAINING = ("optimizer.pt", "scheduler.pt", "scaler.pt")
# DeepSpeed, FSDP and XLA store the optimizer, and some of them the weights, in their own ways.
_OTHER_ENGINE = re.compile(r"global_step\d+/|pytorch_model_fsdp|optimizer(\.bin|_\d+/)|rank\d+-of-")


def is_one(name: str, files: Mapping[str, object]) -> bool:
    """Whether a folder without a manifest is the Trainer's, finished or not."""
    return STATE in files or bool(re.fullmatch(r"(.*/)?checkpoint-[0-9]+", name))


def parse(name: str, sizes: Mapping[str, int], open_file: OpenFile) -> Contents:
    """The step and the scores of the folder ``name``, which holds files of these sizes."""
    with ExitStack() as on_error, reading(name):
        _check_names(sizes)
        contents = on_error.enter_context(Contents(open_file(STATE), FORMAT, None))
        contents.blob.name, contents.data = name, _progress(contents.blob)
        for path, size in sizes.items():
            chunks = partial(_chunks, open_file, path, size)
            contents.folder[path] = LazyRecord(contents.blob, size, chunks)
            if path in _TRAINING or _WEIGHTS.fullmatch(path):
                part = detect.parse(open_file(path))
                contents.others[path] = part.blob
                contents.records += part.records
            elif path.startswith("rng_state"):  # Small, and one for each rank.
                with detect.parse(open_file(path)) as part:
                    part.verify()
        on_error.pop_all()
    return contents


def scores_in(contents: Contents) -> dict[str, float]:
    """The results of the evaluations at a folder's step. Nothing, if it is not the Trainer's."""
    return contents.data["scores"] if contents.format == FORMAT else {}


def best_metric_in(contents: Contents) -> tuple[str, Literal["max", "min"]] | None:
    """The score by which the Trainer has chosen its best so far, and which way is better."""
    return contents.data["best_by"] if contents.format == FORMAT else None


def _check_names(files: Mapping[str, int]) -> None:
    if STATE not in files or _INCOMPLETE in files:
        raise MalformedError(f"it has neither a manifest nor a finished {STATE}")
    if any(map(_OTHER_ENGINE.match, files)):
        return
    weights = [*filter(_WEIGHTS.fullmatch, files)]
    if not weights:
        raise MalformedError("it has no weights")
    needed = set()
    for start, count, end in {shard.groups() for shard in map(_SHARD.fullmatch, weights) if shard}:
        needed |= {f"{start}{number + 1:05d}-of-{count}{end}" for number in range(int(count))}
        needed.add(f"{start[:-1]}{end}.index.json")
    # With `save_only_model` there is none of these. The Trainer would resume without any one.
    generators = [path for path in files if path.startswith("rng_state")]
    if generators or files.keys() & _TRAINING:
        needed |= {"optimizer.pt", "scheduler.pt", *(generators or ["rng_state.pth"])}
    if missing := sorted(needed - files.keys()):
        raise MalformedError(f"its file {missing[0]!r} is missing")


def _progress(state: Blob) -> dict[str, Any]:
    if state.size > 4 * MAX_HEADER_BYTES:
        raise LimitError(f"its {STATE} is larger than {4 * MAX_HEADER_BYTES:,} bytes")
    stored = json.loads(state.read(0, state.size))
    scores: dict[int, dict[str, float]] = defaultdict(dict)
    for entry in stored.get("log_history") or ():
        for key, value in entry.items():
            if key.startswith("eval_") and isinstance(value, int | float):
                scores[entry.get("step")][key] = float(value)
    # Only the pickled arguments name the metric. Here it is the one that had the best's value.
    best, best_by = stored.get("best_metric"), None
    for key, value in scores[stored.get("best_global_step")].items():
        others = [held[key] for held in scores.values() if key in held]
        if value == best and best_by is None:
            is_highest = best == max(others) and (best != min(others) or not key.endswith("loss"))
            best_by = (key, "max" if is_highest else "min")
    step = int(stored["global_step"])
    return {"global_step": step, "scores": scores[step], "best_by": best_by}


def _chunks(open_file: OpenFile, path: str, size: int) -> Iterator[bytes]:
    """One of the folder's files, which has no checksum as a whole."""
    with closing(open_file(path)) as blob:
        yield from blob.chunks(0, size)
