"""The ``Checkpointer`` under a trainer that collects and applies its state by itself."""

from __future__ import annotations

import weakref
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from torch import nn

from ckptreg._errors import ConfigError, PluginError
from ckptreg._policy.registry import Plugins
from ckptreg._policy.report import LoadReport
from ckptreg._session.opened import open_weights
from ckptreg._session.preemption import Cadence
from ckptreg._session.resuming import Request, Resumed
from ckptreg._state import divergence
from ckptreg._state.fit import Fit
from ckptreg._storage.sources import Source, StorageOptions
from ckptreg.integrations import _weights
from ckptreg.integrations._checkpointer import TrainerCheckpointer


class Held:
    """Stands in the state for something that the trainer hands over, and takes back."""

    def __init__(self) -> None:
        self.value: Any = {}

    def state_dict(self) -> Any:
        return self.value

    def load_state_dict(self, state: Any) -> None:
        self.value = state


class GuestCheckpointer(TrainerCheckpointer):
    """``trainers_own`` names the state that the trainer loads, which a resume may ask to skip."""

    def __init__(
        self,
        directory: Source,
        state: Mapping[str, Held],
        trainers_own: Collection[str],
        *,
        plugins: Iterable[Any],
        **options: Any,
    ) -> None:
        self._plugins = list(plugins)
        super().__init__(directory, state, plugins=self._plugins, **options)
        self._job.trainers_own = tuple(trainers_own)

    def begin_training(
        self, model: nn.Module, preemption: bool | Iterable[int], every_minutes: float | None
    ) -> None:
        """Watch the model, the clock and the signals, now that the trainer has set all up."""
        job = self._job
        job.trainers_model, job.cadence = model, Cadence(preemption, every_minutes)
        if job.check_finite:
            divergence.remember_start(model)
        job.cadence.listen()
        weakref.finalize(self, job.cadence.close)

    def has_hook(self, hook: str) -> bool:
        return self._job.directory.policy.plugins.implements(hook)

    def is_new_best(self, scores: Mapping[str, float]) -> bool:
        """Whether a step with these scores would be the best by a metric that is followed."""
        return any(
            track.keep and track.beats(scores[track.metric], track.so_far(self.history))
            for track in self.tracks
            if track.metric in scores
        )

    def resume_from(
        self, source: Source, *, skip: Collection[str], pin: bool, verified: bool = False
    ) -> Resumed:
        """Go on from the checkpoint that the trainer was given."""
        resumed = self._resume(Request(source, skip=skip, pin=pin, verified=verified))
        if resumed.step is not None and resumed.next_step != resumed.step + 1:
            raise PluginError(
                f"A plugin's on_resume has set next_step to {resumed.next_step}, but this trainer "
                f"counts its own steps, and goes on after {resumed.step}. Leave that plugin out."
            )
        return resumed

    def remap_for_resume(self, weights: Mapping[str, Any], model: nn.Module) -> LoadReport:
        """What the plugins would do to stored weights that are about to be resumed."""
        target, plugins = model.state_dict(), self._job.directory.policy.plugins
        with open_weights(weights, None) as file:
            remapped = file.remap(None, plugins, target, "resume")
        return Fit(remapped, target).report()

    def fill(
        self, model: nn.Module, source: Source | Mapping[str, Any], purpose: Any, **options: Any
    ) -> None:
        """Load weights through the plugins. ``options`` are ``key`` and ``strict``."""
        storage: StorageOptions = self._job.storage_options
        _weights.fill(
            model,
            source,
            purpose=purpose,
            plugins=self._plugins,
            storage_options=storage,
            **options,
        )


def check_options(plugins: Any, preemption: Any, every_minutes: Any, **flags: Any) -> None:
    """Refuse a wrong option when a callback is made, and not once the data has loaded."""
    Plugins(plugins)
    Cadence(preemption, every_minutes)
    for name, value in flags.items():
        if not isinstance(value, bool):
            raise ConfigError(f"{name} must be True or False, not {value!r}.")
