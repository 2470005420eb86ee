"""Follow a run from another process, and give it scores and pins while it trains."""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from ckptreg._errors import (
    ConfigError,
    CorruptCheckpointError,
    DirectoryBusyError,
    NotFoundError,
    listing,
    logger,
)
from ckptreg._policy.history import Checkpoint
from ckptreg._policy.scores import as_metrics, as_step
from ckptreg._policy.specs import PluginSpec
from ckptreg._run import inbox
from ckptreg._run.catalog import File
from ckptreg._run.directory import Directory
from ckptreg._run.inbox import INBOX, Message
from ckptreg._storage.sources import Source, StorageOptions, as_text, store_at
from ckptreg.tools._runs import locked, may_lock, open_run, saved_plugin_state, verify_survivors

# Seconds between two looks at a run. The pause grows while nothing new comes.
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.05, 5.0

# The save that `watch` last yielded in this process, by directory and step.
_YIELDED: dict[tuple[str, int], File] = {}
# The saves that `watch` is to yield again, since their name went to another save meanwhile.
_TO_REPEAT: set[str] = set()


def watch(
    directory: Source,
    *,
    timeout: float | None = None,
    unless_scored: str | None = None,
    storage_options: StorageOptions = None,
) -> Iterator[Checkpoint]:
    """Yield each sound checkpoint of a run once, oldest first, and wait for new ones.

    Each is verified first. Nothing is locked or changed.

    Args:
        directory: The run's directory, which need not exist yet.
        timeout: End after waiting this many seconds with nothing new. By default, never end.
        unless_scored: Skip the checkpoints that already have a score for this metric.
        storage_options: For fsspec, where the directory is a URL.

    Returns:
        An iterator of checkpoints. After a rollback, a step comes again with its new save.

    Raises:
        ConfigError: ``timeout`` is not a number of seconds, or ``directory`` is a file.

    Example:
        >>> for checkpoint in ckptreg.watch("run", timeout=3600, unless_scored="acc"):
        ...     ckptreg.record_metrics("run", checkpoint.step, {"acc": evaluate(checkpoint.path)})
    """
    if timeout is not None and not (isinstance(timeout, int | float) and timeout >= 0):
        raise ConfigError(f"timeout must be a number of seconds or None, not {timeout!r}.")
    return _watch(
        directory, float("inf") if timeout is None else timeout, unless_scored, storage_options
    )


def _watch(
    directory: Source, timeout: float, unless_scored: str | None, options: StorageOptions
) -> Iterator[Checkpoint]:
    seen: set[tuple[int | None, str]] = set()
    waiting_since = time.monotonic()
    while True:
        if checkpoint := _next_checkpoint(directory, seen, unless_scored, options):
            yield checkpoint
            waiting_since = time.monotonic()
            continue
        waited = time.monotonic() - waiting_since
        if waited >= timeout:
            return
        time.sleep(min(_SHORTEST_PAUSE + waited / 10, _LONGEST_PAUSE, timeout - waited))


def _next_checkpoint(
    directory: Source,
    seen: set[tuple[int | None, str]],
    unless_scored: str | None,
    options: StorageOptions,
) -> Checkpoint | None:
    """The oldest sound checkpoint that is not in ``seen``, to which it is added."""
    try:
        run = open_run(directory, (), options)
    except NotFoundError:
        return None
    for checkpoint, file in zip(run.history, run.catalog.primary_files().values(), strict=True):
        if file.fingerprint in _TO_REPEAT:
            _TO_REPEAT.remove(file.fingerprint)
            seen.discard((file.step, file.fingerprint))
        if (file.step, file.fingerprint) in seen or unless_scored in checkpoint.metrics:
            continue
        try:
            run.files.verify(file)
        except NotFoundError as error:
            # The writer has deleted, moved or replaced it. A later file must not come before it.
            logger.info("Looking again, since the run has moved on. %s", error)
            if run.refresh().catalog.files.get(file.name) != file:
                return _next_checkpoint(directory, seen, unless_scored, options)
        except CorruptCheckpointError as error:
            logger.warning("Step %d is passed over. %s", checkpoint.step, error)
            seen.add((file.step, file.fingerprint))
        else:
            seen.add((file.step, file.fingerprint))
            _YIELDED[run.store.real_location(), checkpoint.step] = file
            return checkpoint
    return None


def record_metrics(
    directory: Source,
    step: int,
    metrics: Mapping[str, Any],
    *,
    plugins: Iterable[PluginSpec] = (),
    storage_options: StorageOptions = None,
) -> bool:
    """Give a checkpoint its scores from another process, whether or not the run is training.

    A live trainer takes them in at its next save, or when it closes. With no trainer, the best
    names change at once. Once this has returned, no kill can lose the scores.

    Args:
        directory: The run's directory.
        step: It means the save that ``watch`` yielded in this process, or else the current one.
        metrics: The scores, by name.
        plugins: If there is no trainer, these hear of the scores, and delete what they do not keep.
        storage_options: For fsspec, where the directory is a URL.

    Returns:
        False if the save that ``watch`` yielded has since been deleted, or its file replaced.
        The scores are then dropped.

    Raises:
        ConfigError: The step has no checkpoint, or a score is not a number.
        CorruptCheckpointError: ``plugins`` would prune, but the newest or the best is damaged.

    Example:
        >>> ckptreg.record_metrics("run", 12, {"accuracy": 0.81})
    """
    if not (scores := as_metrics(metrics)):
        raise ConfigError(f"The scores of step {step} are empty. Give {{'accuracy': 0.8}} or such.")
    run = open_run(directory, plugins, storage_options, metrics_to_come=True)
    message = Message(as_step(step), _save_meant_by(run, step), scores)
    if not message.files_in(run.catalog):
        logger.warning("The save of step %d that was evaluated is gone, so is not scored.", step)
        return False
    yielded = _YIELDED.get((run.store.real_location(), message.step))
    if yielded and (now := run.catalog.resolve(yielded.name)) and now.id != yielded.id:
        # A latest or best file has been replaced, so the evaluator may have read either save.
        logger.warning("%s now holds another step, so step %d is not scored.", now.name, step)
        _TO_REPEAT.add(yielded.fingerprint)
        return False
    _deliver(run, message, directory, storage_options, take_over=False)
    return True


def pin(
    directory: Source, step: int, *, take_over: bool = False, storage_options: StorageOptions = None
) -> None:
    """Protect a step from retention, whether or not the run is training.

    Args:
        directory: The run's directory.
        step: It means the save that ``watch`` yielded in this process, or else the current one.
        take_over: As in ``prune``. Without it, the pin still counts.
        storage_options: For fsspec, where the directory is a URL.

    Raises:
        ConfigError: The step has no checkpoint.
        NotFoundError: The trainer deleted or replaced it before the pin arrived.
    """
    run = open_run(directory, (), storage_options)
    message = Message(as_step(step), _save_meant_by(run, step), pinned=True)
    _deliver(run, message, directory, storage_options, take_over=take_over)
    if not message.files_in(run.refresh().catalog):
        raise NotFoundError(f"Step {step} left {run.store.locate()} before it could be pinned.")


def unpin(
    directory: Source, step: int, *, take_over: bool = False, storage_options: StorageOptions = None
) -> None:
    """Leave a step to the plugins again. Nothing is deleted until the next save or ``prune``.

    Args:
        directory: The run's directory.
        step: One that is pinned or held.
        take_over: As in ``prune``. Without it, the change still counts.
        storage_options: For fsspec, where the directory is a URL.

    Raises:
        ConfigError: The step has no checkpoint.
    """
    run = open_run(directory, (), storage_options)
    # A pin can outlive its file, if somebody has moved that away.
    is_orphan = run.catalog.is_protected(step) and step not in run.catalog.files_by_step()
    message = Message(as_step(step), None if is_orphan else _save_meant_by(run, step), pinned=False)
    _deliver(run, message, directory, storage_options, take_over=take_over)


def _save_meant_by(run: Directory, step: int) -> str:
    if yielded := _YIELDED.get((run.store.real_location(), as_step(step))):
        return yielded.fingerprint
    if files := run.catalog.files_by_step().get(as_step(step)):
        return files[0].fingerprint
    raise ConfigError(
        f"{run.store.locate()} has no checkpoint of step {step}. The newest are: "
        f"{listing(checkpoint.step for checkpoint in reversed(run.history))}."
    )


def _deliver(
    run: Directory, message: Message, directory: Source, options: StorageOptions, *, take_over: bool
) -> None:
    """Leave a message, and take it in now unless the run has a writer, which will."""
    # Not by the store's own URL, from which any password has been removed.
    inbox.send(store_at(f"{as_text(directory).rstrip('/')}/{INBOX}", options), message)
    if not (take_over or may_lock(run)):
        return
    if run.policy.plugins.implements("should_keep"):
        with suppress(DirectoryBusyError), locked(run, take_over=take_over):
            verify_survivors(run)
    with saved_plugin_state(run):
        run.empty_inbox()
