"""ckptreg's warnings and errors in a script's own log, with advice that its user can follow.

The core advises callers of the library, who can pass ``skip=`` or list a plugin. A script's user
has only its config, its command line and the ``ckptreg`` command.
"""

from __future__ import annotations

import logging
import re
import shlex
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from ckptreg import CheckpointError, CheckpointWarning, MismatchError
from ckptreg._errors import logger as core_logger
from ckptreg.integrations._relay import relay_to

_BY_PATH = "give its path as --resume, with auto-resume off"
_IN_SCRIPT_TERMS: dict[str, str | Callable[[re.Match[str]], str]] = {
    # The scripts tell an epoch's score only if it is the best, so a long silence means nothing.
    r"^The metric .* has not arrived in the .*": "",
    r"name (it|one) as the source": _BY_PATH,
    r"name a checkpoint to resume": f"choose a checkpoint and {_BY_PATH}",
    r", or call ckptreg\.tools\.match\(source, model\)": "",
    r"resume with no source": "move it back, and give its path as --resume",
    r"with: (\{\"type\": \"rename\".*?)(, \"when\": \[[^]]*\])?\}$": lambda rule: (
        "in the file that this writes: ckptreg convert FILE new.pth -p "
        + shlex.quote(rule[1] + "}")
    ),
}
_LIBRARY_ADVICE = re.compile(
    r"\b(skip|settings|key|layout)=|strict=False|min_coverage|init_from|init_key|check_finite"
    r"|record_metrics|\bplugins?\b|with: \{\"type\"|; settings"
)
_BETWEEN_SENTENCES = re.compile(r"(?<=\.) (?=[A-Z])")


def in_script_terms(message: str) -> str:
    """A message of the core's, less the sentences that only a caller of the library can act on.

    It is empty if the message does not apply to a script at all.
    """
    for library, script in _IN_SCRIPT_TERMS.items():
        message = re.sub(library, script, message, flags=re.MULTILINE)
    lines = []
    for number, line in enumerate(message.split("\n")):
        sentences = _BETWEEN_SENTENCES.split(line)
        # The first sentence, and an indented list, say what happened.
        facts = 1 if not number or line.startswith(" ") else 0
        kept = sentences[:facts] + [s for s in sentences[facts:] if not _LIBRARY_ADVICE.search(s)]
        lines += [" ".join(kept)] if kept else []
    return "\n".join(lines)


@contextmanager
def speaking_to(logger: Any, if_mismatched: str = "") -> Iterator[None]:
    """Send what the core has to say during a call to ``logger``, in the script's terms.

    Warnings and errors are still raised. ``if_mismatched`` is the way out of a ``MismatchError``.
    """

    def log_warnings(level: int, message: str) -> None:
        # The drop-ins report their progress themselves, in epochs.
        if level >= logging.WARNING and (message := in_script_terms(message)):
            logger.log(logging.WARNING, message)

    propagate = core_logger.propagate
    if logger is not core_logger:
        relay_to(log_warnings)
        core_logger.propagate = False  # Or the root logger would also get the core's own words.
    try:
        with _warnings_reworded():
            yield
    except CheckpointError as error:
        way_out = if_mismatched if isinstance(error, MismatchError) else ""
        error.args = (f"{in_script_terms(str(error))}\n{way_out}".strip(),)
        logger.log(logging.ERROR, str(error))  # A traceback does not reach the log file.
        raise
    finally:
        relay_to(None)
        core_logger.propagate = propagate


@contextmanager
def _warnings_reworded() -> Iterator[None]:
    caught: list[warnings.WarningMessage] = []
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", CheckpointWarning)
            yield
    finally:
        for warning in caught:
            ours = warning.category is CheckpointWarning
            message = in_script_terms(str(warning.message)) if ours else warning.message
            if message:
                warnings.warn_explicit(message, warning.category, warning.filename, warning.lineno)
