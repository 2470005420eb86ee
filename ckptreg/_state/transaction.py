"""Several loads that happen together or not at all."""

from __future__ import annotations

import copy
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

from ckptreg._errors import MismatchError, advice
from ckptreg._policy.report import LoadReport

if TYPE_CHECKING:  # A run with an empty state uses a transaction too, and must not import torch.
    from ckptreg._state.modules import ModuleLoad

_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGALRM", "SIGUSR1", "SIGUSR2", "SIGBREAK")
_SIGNALS = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]


class Transaction:
    """A list of loads, each with its undo.

    All that can fail is done in ``attempt``, and can be undone. ``commit`` then copies the weights
    of ordinary modules, which have been checked so that this cannot fail and needs no backup.

    Attributes:
        modules: The modules' loads, by name. They are attempted after those given to ``add``.
        accept: A function that gets the final report, and may raise to refuse it.
    """

    def __init__(self) -> None:
        self.modules: dict[str, ModuleLoad] = {}
        self.accept: Callable[[LoadReport], None] | None = None
        self._steps: list[Callable[[ExitStack], object]] = []
        self._last_steps: list[Callable[[ExitStack], object]] = []

    def add(
        self, name: str, file: str, load: Callable[[Any], object], state: Any, before: Any
    ) -> None:
        """Plan ``load(state)``, which ``load(before)`` undoes."""
        self.on_undo(partial(load, before))
        self.then(partial(_load_or_refuse, name, file, partial(load, state)))

    def add_last(self, name: str, file: str, load: Callable[[], object]) -> None:
        """Plan a load that follows the modules' own loading code. It has no undo of its own."""
        self._last_steps.append(lambda _: _load_or_refuse(name, file, load))

    def then(self, action: Callable[[], object]) -> None:
        """Plan a call that follows the loads so far, such as a check of what they have done."""
        self._steps.append(lambda _: action())

    def on_undo(self, action: Callable[[], object]) -> None:
        """Plan a call that undoes the steps that are added next. Undoing goes in reverse order."""
        self._steps.append(lambda undo: undo.callback(action))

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
        modules = [load.attempt for load in self.modules.values()]
        for step in [*self._steps, *modules, *self._last_steps]:
            step(undo)
        if self.accept:
            self.accept(self.report())

    def commit(self) -> None:
        for load in self.modules.values():
            load.commit()

    def report(self) -> LoadReport:
        return sum((load.fit.report() for load in self.modules.values()), LoadReport())


def _load_or_refuse(name: str, file: str, load: Callable[[], object]) -> None:
    try:
        load()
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


def detached(state: Any) -> Any:
    """A copy of a state dict that a load into its object cannot change."""
    if type(state) in (list, tuple):
        return type(state)(map(detached, state))
    if isinstance(state, dict):
        result = copy.copy(state)
        for key, value in state.items():
            result[key] = detached(value)
        return result
    if (torch := sys.modules.get("torch")) and isinstance(state, torch.Tensor):
        return copy.deepcopy(state) if state.is_leaf else state.detach().clone()
    return copy.copy(state) if hasattr(state, "__array__") or hasattr(state, "pop") else state
