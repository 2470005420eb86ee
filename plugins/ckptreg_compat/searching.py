"""The search for the checkpoint that a restarted script goes on from."""

from __future__ import annotations

import logging
import os
from collections import defaultdict
from typing import Any

from ckptreg import ConfigError, DivergedError
from ckptreg._run import finding
from ckptreg_compat.messages import messages_to

FilePath = str | os.PathLike[str]


class Backlog(list[tuple[int, str]]):
    """Stands in for the logger in a call that is given none, until a later call has one."""

    def log(self, level: int, message: str) -> None:
        self.append((level, message))


# By directory. The scripts give `auto_resume_helper` no logger, but the next load or save has one.
_backlogs: defaultdict[str, Backlog] = defaultdict(Backlog)


def find_newest(output_dir: FilePath, policy: Any) -> str | None:
    """Print a directory's checkpoints, and give the newest sound one under the caller's path."""
    names = os.listdir(output_dir) if os.path.isdir(output_dir) else []
    print(f"Checkpoints in {output_dir}: {sorted(filter(policy.layout.match, names))}")
    way_out = "To resume a file by its path, give that as --resume, with auto-resume off."
    with messages_to(backlog_of(output_dir), way_out, DivergedError, ConfigError):
        run = finding.directory_at(output_dir, [policy])
        newest = finding.verified(finding.newest_to_resume, run)
    return None if newest is None else os.path.join(output_dir, os.path.basename(newest))


def backlog_of(directory: FilePath) -> Backlog:
    """The warnings from a search of this directory that no script's log has yet."""
    return _backlogs[os.path.realpath(directory)]


def log_search(directory: FilePath, logger: logging.Logger) -> None:
    """Put those warnings in the script's log."""
    for level, message in _backlogs.pop(os.path.realpath(directory), ()):
        logger.log(level, message)
