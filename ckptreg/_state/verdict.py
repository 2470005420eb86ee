"""Decide whether weights fit a module well enough to be loaded. If not, give advice that works."""

from __future__ import annotations

import json
import re
import shlex
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from ckptreg._errors import MismatchError, advice, listing
from ckptreg._policy.matching import propose
from ckptreg._policy.remappers import Rename
from ckptreg._policy.report import FILLED, LoadReport
from ckptreg._policy.weights import Purpose
from ckptreg._secrets import scrub
from ckptreg._state.fit import Fit
from ckptreg._state.nesting import is_nest, tensors_in
from ckptreg._state.objects import is_unused_lazy

_MAX_RULES = 4
_MAX_PATTERNS = 24
_CHOOSE = (
    " Then choose with a 'rename' plugin. If they are unrelated, leave the unused ones out with a "
    "'drop' plugin, or pass min_coverage=0."
)
_MATCH = "run `ckptreg match SOURCE TARGET`"


@dataclass(frozen=True)
class Verdict:
    """The rules for one load. Each gives what is wrong and a way out, or None."""

    fit: Fit
    purpose: Purpose
    strict: bool
    min_coverage: float | None

    def enforce(self) -> None:
        if objection := self._objection():
            problem, way_out = objection
            raise MismatchError(f"{problem}\n{self._rename_advice() or way_out}".strip())

    def shortfall(self) -> str | None:
        """For a load that goes ahead, a line that says what it leaves unfilled, if anything."""
        report, deliberate = self.fit.report(), self.purpose == "init"
        unfilled = [
            entry.key
            for entry in report.entries
            if entry.action in ("missing", "mismatched")
            or (deliberate and entry.action == "kept" and entry.kind == "parameter")
        ]
        if not unfilled:
            return None
        renames = (self._rename_advice() or "").replace("\n", " ")
        return (
            f"{report.source} fills {_percent(report.coverage)} of {self._what}. These keep their "
            f"initial, random values: {listing(unfilled)}. {renames}"
        ).strip()

    @property
    def _what(self) -> str:
        return "the model" if self.fit.name == "model" else repr(self.fit.name)

    def _objection(self) -> tuple[str, str] | None:
        report = self.fit.report()
        return self._nothing_matches() or self._too_little(report) or self._does_not_fit()

    def _nothing_matches(self) -> tuple[str, str] | None:
        fit = self.fit
        if not fit.target or matches(fit) or (self.strict and fit.having("mismatched")):
            return None
        values = fit.weights.values
        return (
            f"none of the {len(values)} tensors in {fit.file} match {self._what}.",
            f"The file has {listing(values, 3)}, where {self._what} has {listing(fit.target, 3)}. "
            f"To see the candidates for each tensor, {_MATCH}.",
        )

    def _too_little(self, report: LoadReport) -> tuple[str, str] | None:
        fit = self.fit
        if self.min_coverage is not None:
            if report.coverage >= self.min_coverage or (self.strict and fit.having("mismatched")):
                return None
            return (
                f"Less than {self.min_coverage * 100:g}% of {self._what} is filled by {report}",
                "Check that this is the right file, or lower min_coverage.",
            )
        if self.purpose != "init" or fit.module is None:
            return None
        parameters = [entry for entry in report.entries if entry.kind == "parameter"]
        if parameters and not any(entry.action in FILLED for entry in parameters):
            if self.strict and fit.having("mismatched"):
                return None  # The shapes say more, and the rule for them comes next.
            return (
                f"{fit.file} fills none of the parameters of {self._what}: {report}",
                "Check that this is the right file."
                + advice(" To load it all the same, pass min_coverage=0."),
            )
        unfilled, unused, size = self._pairs(report)
        if size * 4 <= report.total:
            return None
        return (
            f"{fit.file} would leave {_percent(size / report.total)} of {self._what} random, "
            "though it has unused tensors of the same shapes. Their names probably differ.\n"
            f"  unfilled: {listing(unfilled)}\n  unused: {listing(unused)}",
            f"To see the candidates, {_MATCH}.{advice(_CHOOSE)}",
        )

    def _pairs(self, report: LoadReport) -> tuple[list[str], list[str], int]:
        """The unfilled parameters and unused tensors that pair off by shape, and their size."""
        fit = self.fit
        spare = {key: [value] for key, value in fit.unused().items()} | fit.nesting.unexpected
        shapes = Counter(tuple(t.shape) for tensors in spare.values() for t in tensors)
        paired: list[tuple[str, Any]] = []
        for entry in report.entries:
            if (
                entry.action in ("missing", "mismatched")
                and entry.kind == "parameter"
                and entry.elements
            ):
                for tensor in tensors_in(
                    fit.nesting.missing.get(entry.key, fit.target.get(entry.key))
                ):
                    if shapes[tuple(tensor.shape)] > 0:
                        shapes[tuple(tensor.shape)] -= 1
                        paired.append((entry.key, tensor))
        wanted = {tuple(tensor.shape) for _, tensor in paired}
        unused = [
            k for k, tensors in spare.items() if any(tuple(t.shape) in wanted for t in tensors)
        ]
        return list(dict(paired)), unused, sum(tensor.numel() for _, tensor in paired)

    def _does_not_fit(self) -> tuple[str, str] | None:
        fit = self.fit
        mismatched = [entry for entry in fit.entries.values() if entry.action == "mismatched"]
        lines = [f"{entry.key!r} is {entry.reason}" for entry in mismatched[:6]]
        lines += [f"and {len(mismatched) - 6} more"] if mismatched[6:] else []
        if self.purpose != "init":
            found = {kind: fit.having(kind) for kind in ("missing", "unexpected")}
            lines += [f"{kind}: {listing(keys)}" for kind, keys in found.items() if keys]
        if not (lines and self.strict):
            return None
        problem = "\n  ".join([f"{fit.file} does not fit {self._what}:", *lines])
        if replace(self, strict=False)._objection():  # Leaving these out would not be enough.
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

    def _rename_advice(self) -> str | None:
        """If other names would fill more: the command that finds them, and its rules if few."""
        fit = self.fit
        if not (fit.unused() and fit.having("missing")):
            return None
        found = propose(with_shapes(fit.weights.values), with_shapes(fit.target))
        moved = (key for key, sources in found.matched.items() if sources != (key,))
        gain = sum(fit.entries[key].action in ("missing", "mismatched") for key in moved)
        if not gain:
            return None
        count = f"All {gain}" if gain == len(fit.weights.values) else f"{gain} more"
        if how := self._if_they_work(found.plugins):
            return f"For a policy, {_MATCH}.\n{count} would match {how}"
        return f"{count} would match under other names. For the rules, {_MATCH}."

    def _if_they_work(self, plugins: list[dict[str, Any]]) -> str | None:
        """How to apply the plugins, if they are a short rename that lets the load go ahead."""
        rename, *others = plugins
        if rename["type"] != "rename" or others not in ([], [{"type": "drop_mismatched"}]):
            return None
        rules = rename["rules"]
        if len(rules) > _MAX_RULES:
            return None
        if scrub(json.dumps(rules)) != json.dumps(rules):
            rules = list(dict(rules).items())  # After a key such as "token", a value is cut out.
        text = _plugin("rename", self.purpose, rules=rules)
        names = {key: Rename(rules).renamed(key) for key in self.fit.weights.values}
        trial = replace(self, fit=self.fit.renamed(names))
        if not trial._objection():
            command = "ckptreg convert FILE new.pth -p "
            command += shlex.quote(_plugin("rename", "init", rules=rules))
            return advice(f"with: {text}", f"in the file that this writes: {command}")
        resized = all(problem.shapes for problem in trial.fit.misfits.values())
        if self.purpose == "init" and resized and not replace(trial, strict=False)._objection():
            return advice(f'with: [{text}, "drop_mismatched"]')
        return None


def matches(fit: Fit) -> int:
    """How many of the module's tensors are filled from the file's."""
    converted = any(entry.action == "dropped" for entry in fit.rest)
    count = len(fit.nesting.filled)
    nests = bool(count or fit.nesting.missing)
    for key, entry in fit.entries.items():
        if entry.action in FILLED and (entry.source or (converted and entry.action == "upgraded")):
            # Beside nested weights, a counter or the like that is loaded says nothing.
            count += not is_nest(key, fit.target[key]) and not (nests and fit.kind(key) == "other")
    return count


def with_shapes(state: Mapping[str, Any]) -> dict[str, Any]:
    """A state dict without the lazy tensors that have no shape yet."""
    return {key: value for key, value in state.items() if not is_unused_lazy(value)}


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
