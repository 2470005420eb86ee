"""Decide whether weights fit a module well enough to be loaded. If not, give advice that works."""

from __future__ import annotations

import json
import re
import shlex
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ckptreg._errors import ConfigError, MismatchError, advice, listing, suggestion
from ckptreg._policy.matching import propose
from ckptreg._policy.remappers import Rename
from ckptreg._policy.report import FILLED, LoadReport
from ckptreg._policy.weights import PURPOSES, Purpose
from ckptreg._secrets import scrub
from ckptreg._state.fit import Fit
from ckptreg._state.nesting import tensors_in
from ckptreg._state.objects import without_lazy

_MAX_RULES = 4
_MAX_PATTERNS = 24
_CHOOSE = (
    " Then choose with a 'rename' plugin. If they are unrelated, leave the unused ones out with a "
    "'drop' plugin, or pass min_coverage=0."
)
_MATCH = "run `ckptreg match SOURCE TARGET`"


# What is wrong, and the way out.
Objection = tuple[str, str]


@dataclass(frozen=True)
class Requirements:
    """How well the weights have to fit. The fields are those arguments of ``load_weights``."""

    purpose: Purpose = "init"
    strict: bool = True
    min_coverage: float | None = None

    def __post_init__(self) -> None:
        purpose, share = self.purpose, self.min_coverage
        if share is not None and not (isinstance(share, int | float) and 0 <= share <= 1):
            raise ConfigError(f"min_coverage is a share from 0 to 1, not {share!r}.")
        if purpose not in PURPOSES:
            hint = suggestion(str(purpose), PURPOSES)
            raise ConfigError(f"There is no purpose {purpose!r}. {hint}")

    def enforce(self, fit: Fit) -> None:
        """Raise a ``MismatchError`` unless the load may go ahead."""
        if objection := self._objection(fit):
            problem, way_out = objection
            raise MismatchError(f"{problem}\n{self._rename_advice(fit) or way_out}".strip())

    def shortfall(self, fit: Fit) -> str | None:
        """For a load that goes ahead, a line that says what it leaves unfilled, if anything."""
        if not fit.having("missing", "mismatched", "kept"):
            return None
        report = fit.report()
        unfilled = [
            entry.key
            for entry in report.entries
            if entry.action in ("missing", "mismatched")
            or (self.purpose == "init" and entry.action == "kept" and entry.kind == "parameter")
        ]
        if not unfilled:
            return None
        renames = (self._rename_advice(fit) or "").replace("\n", " ")
        return (
            f"{fit.file} fills {_percent(report.coverage)} of {fit.label}. These keep their "
            f"initial, random values: {listing(unfilled)}. {renames}"
        ).strip()

    def _objection(self, fit: Fit) -> Objection | None:
        report = fit.report()
        too_little = _nothing_matches(fit) or self._fills_too_little(fit, report)
        # Shapes that differ are the likely cause of a poor fit, and so make the better message.
        if too_little and not (self.strict and fit.having("mismatched")):
            return too_little
        misnamed = self._uses_default_limits(fit) and not too_little and _misnamed(fit, report)
        return misnamed or self._does_not_fit(fit)

    def _uses_default_limits(self, fit: Fit) -> bool:
        """Whether this is a warm start of a live module, for which the caller has set no limit."""
        return self.purpose == "init" and fit.module is not None and self.min_coverage is None

    def _fills_too_little(self, fit: Fit, report: LoadReport) -> Objection | None:
        if self.min_coverage is not None and report.coverage < self.min_coverage:
            return (
                f"Less than {self.min_coverage * 100:g}% of {fit.label} is filled by {report}",
                "Check that this is the right file, or lower min_coverage.",
            )
        actions = {entry.action for entry in report.entries if entry.kind == "parameter"}
        if self._uses_default_limits(fit) and actions and not actions & FILLED:
            return (
                f"{fit.file} fills none of the parameters of {fit.label}: {report}",
                "Check that this is the right file."
                + advice(" To load it all the same, pass min_coverage=0."),
            )
        return None

    def _does_not_fit(self, fit: Fit) -> Objection | None:
        mismatched = [entry for entry in fit.entries.values() if entry.action == "mismatched"]
        lines = first_few([f"{entry.key!r} is {entry.reason}" for entry in mismatched])
        if self.purpose != "init":
            found = {kind: fit.having(kind) for kind in ("missing", "unexpected")}
            lines += [f"{kind}: {listing(keys)}" for kind, keys in found.items() if keys]
        if not (lines and self.strict):
            return None
        problem = "\n  ".join([f"{fit.file} does not fit {fit.label}:", *lines])
        if replace(self, strict=False)._objection(fit):  # Leaving these out would not be enough.
            return problem, "Too little else fits, so check that this is the right file."
        if self.purpose != "init":
            anew = " To start anew from its weights, use init_from." * (self.purpose == "resume")
            return problem, advice(
                f"If the model was changed on purpose, add a plugin with when=[{self.purpose!r}] "
                f"that accounts for these keys, or pass strict=False.{anew}"
            )
        plugin = "'drop_mismatched'"
        if not all(fit.misfits[entry.key].shapes for entry in mismatched):
            plugin = drop_plugin((entry.key for entry in mismatched), self.purpose)
        return problem, advice(f"To keep the model's own values, add the plugin {plugin}.")

    def _rename_advice(self, fit: Fit) -> str | None:
        """If renaming keys would fill more of the module, say how to do that."""
        if not (fit.unused() and fit.having("missing")):
            return None
        found = propose(without_lazy(fit.weights.values), without_lazy(fit.target))
        moved = (key for key, sources in found.matched.items() if sources != (key,))
        gain = sum(fit.entries[key].action in ("missing", "mismatched") for key in moved)
        if not gain:
            return None
        count = f"All {gain}" if gain == len(fit.weights.values) else f"{gain} more"
        if how := self._working_rename(fit, found.plugins):
            return f"For a policy, {_MATCH}.\n{count} would match {how}"
        return f"{count} would match under other names. For the rules, {_MATCH}."

    def _working_rename(self, fit: Fit, plugins: list[dict[str, Any]]) -> str | None:
        """How to apply the plugins, if they are a short rename that lets the load go ahead."""
        rename, *others = plugins
        only_renames = rename["type"] == "rename" and others in ([], [{"type": "drop_mismatched"}])
        if not only_renames or len(rules := rename["rules"]) > _MAX_RULES:
            return None
        if scrub(json.dumps(rules)) != json.dumps(rules):
            rules = list(dict(rules).items())  # After a key such as "token", a value is cut out.
        text = _plugin("rename", self.purpose, rules=rules)
        trial = fit.renamed({key: Rename(rules).renamed(key) for key in fit.weights.values})
        if not self._objection(trial):
            command = "ckptreg convert FILE new.pth -p "
            command += shlex.quote(_plugin("rename", "init", rules=rules))
            return advice(f"with: {text}", f"in the file that this writes: {command}")
        resized = all(problem.shapes for problem in trial.misfits.values())
        if self.purpose == "init" and resized and not replace(self, strict=False)._objection(trial):
            return advice(f'with: [{text}, "drop_mismatched"]')
        return None


def _nothing_matches(fit: Fit) -> Objection | None:
    if not fit.target or fit.takes_anything():
        return None
    values = fit.weights.values
    return (
        f"none of the {len(values)} tensors in {fit.file} match {fit.label}.",
        f"The file has {listing(values, 3)}, where {fit.label} has {listing(fit.target, 3)}. "
        f"To see the candidates for each tensor, {_MATCH}.",
    )


def _misnamed(fit: Fit, report: LoadReport) -> Objection | None:
    """Object if unused tensors have the shapes to fill more than a quarter of the module."""
    spare = {key: [value] for key, value in fit.unused().items()} | fit.nesting.unexpected
    shapes = Counter(tuple(tensor.shape) for tensors in spare.values() for tensor in tensors)
    paired: list[tuple[str, Any]] = []
    parameters = (e for e in report.entries if e.kind == "parameter" and e.elements)
    for key in (entry.key for entry in parameters if entry.action in ("missing", "mismatched")):
        for tensor in tensors_in(fit.nesting.missing.get(key, fit.target.get(key))):
            if shapes[tuple(tensor.shape)] > 0:
                shapes[tuple(tensor.shape)] -= 1
                paired.append((key, tensor))
    size = sum(tensor.numel() for _, tensor in paired)
    if size * 4 <= report.total:
        return None
    wanted = {tuple(tensor.shape) for _, tensor in paired}
    unused = [key for key, tensors in spare.items() if wanted & {tuple(t.shape) for t in tensors}]
    return (
        f"{fit.file} would leave {_percent(size / report.total)} of {fit.label} random, "
        "though it has unused tensors of the same shapes. Their names probably differ.\n"
        f"  unfilled: {listing(dict(paired))}\n  unused: {listing(unused)}",
        f"To see the candidates, {_MATCH}.{advice(_CHOOSE)}",
    )


def first_few(lines: Sequence[str], limit: int = 6) -> list[str]:
    """The first lines of a list in a message, and then a count of the rest."""
    return [*lines[:limit], f"and {len(lines) - limit} more"] if lines[limit:] else list(lines)


def drop_plugin(keys: Iterable[str], purpose: Purpose) -> str:
    """The plugin that leaves out exactly these keys, as text for a message."""
    patterns = [f"^{re.escape(key)}$" for key in keys]
    if len(patterns) > _MAX_PATTERNS:
        return f"'drop', with when=[{purpose!r}] and patterns for these {len(patterns)} keys"
    return _plugin("drop", purpose, patterns=patterns)


def _plugin(name: str, purpose: Purpose, **options: Any) -> str:
    when = {} if purpose == "init" else {"when": [purpose]}
    return json.dumps({"type": name, **options, **when}, ensure_ascii=False)


def _percent(share: float) -> str:
    return f"{int(share * 1000) / 10:g}%"  # Rounded down, so that 100% means all.
