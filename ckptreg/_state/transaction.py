"""Several loads that happen together or not at all."""

from __future__ import annotations

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from ckptreg._errors import MismatchError, advice
from ckptreg._policy.report import LoadReport

if TYPE_CHECKING:  # A run with an empty state uses a transaction too, and must not import torch.
    from ckptreg._state.modules import ModuleLoad

_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGALRM", "SIGUSR1", "SIGUSR2", "SIGBREAK")
_SIGNALS = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]


@dataclass(eq=False)
class Transaction:
    """A list of loads, each with its undo.

    All that can fail is done in ``attempt``, and can be undone. ``commit`` then copies the weights
    of ordinary modules, which have been checked so that this cannot fail and needs no backup.

    Attributes:
        modules: The modules' loads, by name.
        accept: A function that gets the final report, and may raise to refuse it.
        steps: The other loads, which come first. Each puts its undo on the stack that it is given.
    """

    modules: dict[str, ModuleLoad] = field(default_factory=dict)
    accept: Callable[[LoadReport], None] | None = None
    steps: list[Callable[[ExitStack], object]] = field(default_factory=list)

    def add(
        self, name: str, file: str, load: Callable[[Any], object], state: Any, before: Any
    ) -> None:
        """Plan ``load(state)``, which ``load(before)`` undoes."""

        def step(undo: ExitStack) -> None:
            undo.callback(load, before)
            with as_mismatch(name, file):
                load(state)

        self.steps.append(step)

    def apply(
        self,
        on_all_ranks: Callable[[Callable[[], None]], object] = lambda attempt: attempt(),
        *,
        dry_run: bool = False,
    ) -> None:
        """Do it all, or nothing. ``on_all_ranks`` calls a function, and raises if any rank did."""
        undo = ExitStack()
        try:
            on_all_ranks(lambda: self.attempt(undo))
            if not dry_run:
                with _signals_deferred():
                    self.commit()
                    undo.pop_all()
        finally:
            with _signals_deferred():
                undo.close()

    def attempt(self, undo: ExitStack) -> None:
        """Do all that can fail, and put on ``undo`` the calls that take it back."""
        for step in [*self.steps, *(load.attempt for load in self.modules.values())]:
            step(undo)
        if self.accept:
            self.accept(self.report())

    def commit(self) -> None:
        for load in self.modules.values():
            load.commit()

    def report(self) -> LoadReport:
        return sum((load.fit.report() for load in self.modules.values()), LoadReport())


@contextmanager
def as_mismatch(name: str, file: str) -> Iterator[None]:
    """Turn an error that an object raises while it loads its state into a ``MismatchError``."""
    try:
        yield
    except Exception as error:
        raise MismatchError(
            f"{name!r} refused its state in {file}: {error!r}. Nothing was changed."
            + advice(f" To resume without it, pass skip=[{name!r}].")
        ) from error


@contextmanager
def _signals_deferred() -> Iterator[None]:
    """Hold back Ctrl-C and other signals, whose handlers may raise, until the block has ended."""
    if threading.current_thread() is not threading.main_thread():  # Only that one runs handlers.
        yield
        return
    arrived: list[int] = []
    try:
        with ExitStack() as handlers:
            for number in _SIGNALS:
                if callable(handler := signal.getsignal(number)):
                    handlers.callback(signal.signal, number, handler)
                    signal.signal(number, lambda number, _: arrived.append(number))
            yield
    finally:
        with ExitStack() as pending:  # Each is delivered, even if an earlier one's handler raises.
            for received in reversed(dict.fromkeys(arrived)):
                pending.callback(signal.raise_signal, received)
