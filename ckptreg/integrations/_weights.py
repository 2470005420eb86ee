"""How closely weights must fit a model under the adapters.

OpenMMLab's users fine-tune with another class count and evaluate released files that hold more
than the model does. Both are allowed here, but a load that points to the wrong file is not.
"""

from __future__ import annotations

import re
from collections.abc import Container, Mapping
from typing import Any

from torch import nn

from ckptreg._errors import MismatchError, listing
from ckptreg._policy.report import LoadReport
from ckptreg._policy.weights import Purpose
from ckptreg._session.loading import load_module
from ckptreg._state import divergence
from ckptreg._state.requirements import Requirements
from ckptreg._state.wrappers import Unwrapped
from ckptreg._storage.sources import Source
from ckptreg.integrations._options import Options

# The usual names of learned tensors, for a spare key about which the model itself says nothing.
_LEARNED = re.compile(
    r"(?!ema_)(\w+_)?(weight|bias|bias_table|gamma|beta|token|embed|embedding|layer_scale)"
    r"(_?\d+|_[gv]|_orig|_[ih]h\w*)?|running_(mean|var)|lora_\w+|logit_scale|rel_pos_[hw]"
)
_NOT_LEARNED = ("class_weight", "loss_weight", "masked_bias", "pos_weight")
_NUMBERS = re.compile(r"\d+")


def fill(
    module: nn.Module,
    source: Source | Mapping[str, Any],
    options: Options,
    purpose: Purpose,
    key: str | None = None,
    *,
    name: str | None = None,
    averages: Container[str] = (),
) -> None:
    """Load weights into a module, all or nothing.

    ``name`` is what messages call a source that is a mapping. ``averages`` are the keys of an EMA
    copy that lives among the module's buffers, which do not count towards its size.
    """
    strict, plugins, storage_options = options.strict, options.plugins, options.storage_options

    def accept(report: LoadReport) -> None:
        if strict and purpose == "init":
            _check_warm_start(report, averages)
        elif strict and purpose == "eval":
            _check_evaluation(report, Unwrapped(module))

    requirements = Requirements(purpose, strict and purpose == "resume", None if strict else 0)
    report = load_module(
        module, source, plugins, requirements, key, storage_options, accept=accept, name=name
    )
    divergence.remember_loaded([module], str(report.source))


def _check_warm_start(report: LoadReport, averages: Container[str]) -> None:
    entries = [entry for entry in report.entries if entry.key not in averages]
    left_out = [entry for entry in entries if entry.action == "mismatched"]
    size, total = (sum(entry.elements for entry in some) for some in (left_out, entries))
    if 2 * size > total:
        raise MismatchError(
            f"{report.source} is probably the wrong file: {size / total:.0%} of the model's "
            f"elements have another shape there, in {listing(e.key for e in left_out)}. If it is "
            "the right one, add 'drop_mismatched' to the Hook's plugins, and the rest is loaded."
        )


def _check_evaluation(report: LoadReport, model: Unwrapped) -> None:
    mismatched = [entry for entry in report.entries if entry.action == "mismatched"]
    problems = [f"{entry.key!r} is {entry.reason}" for entry in mismatched[:6]]
    # A model makes its own counts, indices and masks, so the file may lack those.
    indices = {
        k for k, t in model.tensors().items() if not (t.is_floating_point() or t.is_complex())
    }
    absent = [entry for entry in report.entries if entry.action == "missing"]
    missing = [entry.key for entry in absent if entry.kind != "buffer" or entry.key not in indices]
    if missing:
        problems.append(f"the file lacks {listing(missing)}")
    if spare := _spare_layers(report.unexpected, model):
        problems.append(f"the model lacks {listing(spare)}, so it has another architecture")
    if problems:
        raise MismatchError(
            "\n  ".join([f"{report.source} does not fit the model that is evaluated:", *problems])
            + "\nUse the config that the file was trained with. If the model was changed on "
            "purpose, give the Hook a plugin with when=['eval'] that accounts for these keys, or "
            "strict=False."
        )


def _spare_layers(keys: list[str], model: Unwrapped) -> list[str]:
    """Those of a file's spare keys that are learned tensors within a part that the model has.

    A file does not say which tensors were learned. But the model may have a tensor of the same
    name, in this layer or in one with another number, and that is either a parameter or a buffer.
    """
    is_parameter = {}
    for path, part in model.parts.items() if keys else ():
        for name, _ in part.named_buffers(path, recurse=False):
            is_parameter[_NUMBERS.sub("", name)] = name.endswith("running_mean")
        for name, _ in part.named_parameters(path, recurse=False):
            is_parameter[_NUMBERS.sub("", name)] = True
    # "layer4" beside "layer3" is one more layer, and not another part.
    parts = {_NUMBERS.sub("", path.partition(".")[0]) for path in model.parts}

    def is_layer(key: str) -> bool:
        (owner, _, leaf), unnumbered = key.rpartition("."), _NUMBERS.sub("", key)
        if unnumbered in is_parameter:
            return is_parameter[unnumbered]
        in_a_part = not owner or unnumbered.partition(".")[0] in parts
        return in_a_part and leaf not in _NOT_LEARNED and bool(_LEARNED.fullmatch(leaf))

    return [key for key in keys if is_layer(key)]
