"""Make sure, before a file is written, that our own reader will take it.

Nearly all data is shown to be within the reader's limits by one quick count. The rest is given
to the reader itself. Since the limits grow with the file, a file that is too small for its
content, such as one text that a long list repeats, is padded until they allow it.
"""

from __future__ import annotations

from bisect import bisect_left
from collections import Counter, OrderedDict
from collections.abc import Mapping
from typing import Any

import torch

from ckptreg._formats import pickles
from ckptreg._formats.blob import Record
from ckptreg._formats.contents import no_collection
from ckptreg._formats.limits import MAX_DEPTH, MAX_ENTRIES, Budget, LimitError, check_collisions
from ckptreg._formats.memory import is_dense
from ckptreg._formats.objects import Interpreter
from ckptreg._formats.shared import Guard
from ckptreg._formats.stored import Inert, Storage, StoredTensor, leaves
from ckptreg._formats.tensors import TensorReader
from ckptreg._formats.torch_objects import dtype_name

MAX_PADDING = 2**28
_OTHER_RECORDS = 4  # The pickle, the byte order, the version and the padding.
# No single value costs the reader more than this, besides its text, its axes and its members.
_VALUES_EACH, _BYTES_EACH = 32, 256
_FREE = frozenset([float, bool, type(None)])
_SMALL = frozenset([complex, torch.dtype, torch.device, Guard])
_MAPPINGS = frozenset([dict, OrderedDict, Counter, Inert])


def is_plainly_readable(data: Any, pickle_size: int, records: int, budget: Budget) -> bool:
    """Whether a generous count shows that a file is within its budget, which is used up.

    False is no verdict: it only means that the reader has to be asked.
    """
    level = [data]
    # An instruction takes at least one byte of our pickles, and an object at least four.
    if pickle_size >= min(budget.instructions, 4 * budget.objects):
        return False
    if records + _OTHER_RECORDS > MAX_ENTRIES:
        return False
    for _ in range(MAX_DEPTH // 4):
        below: list[Any] = []
        values, text, others = len(level), 0, 0
        for value in level:
            kind = type(value)
            if kind is str:
                text += len(value)
            elif kind is int:
                if (bits := value.bit_length()) > 8 * _BYTES_EACH:
                    return False
                text += bits >> 3
            elif kind not in _FREE:
                others += 1
                if not _open(value, below) or len(below) > budget.values:
                    return False
        budget.values -= values + others * _VALUES_EACH
        budget.bytes -= text + others * _BYTES_EACH
        if budget.values < 0 or budget.bytes < 0:
            return False
        if not below:
            return True
        level = below
    return False


def _open(value: Any, members: list[Any]) -> bool:
    """Add what a value holds to ``members``. Gives False for one whose cost is not known."""
    kind = type(value)
    if kind is torch.Tensor:  # `_VALUES_EACH` covers the sizes and strides of six axes.
        return is_dense(value) and value.dim() <= 6
    if kind in _MAPPINGS or kind is set:
        check_collisions(value)
        members += value
        members += value.values() if kind is not set else ()
        members += [vars(value)] if kind is OrderedDict else ()
    elif kind in (list, tuple, torch.Size):
        members += value
    elif kind is bytes:
        members.append(value.decode("latin1"))
    else:
        return kind in _SMALL
    return True


def padding_for(pickled: bytes, records: Mapping[str, Record], size: int) -> int:
    """Have the reader parse a file of at least ``size`` bytes, and give the padding that it needs.

    Raises:
        MalformedError: No padding would make the reader take it.
    """
    if len(records) + _OTHER_RECORDS > MAX_ENTRIES:
        raise LimitError(f"it has more than {MAX_ENTRIES - _OTHER_RECORDS:,} tensors")

    def storage(identity: Any) -> Storage:
        return Storage(records[identity[2]], dtype_name(identity[1]))

    left, allowed = Budget(size + MAX_PADDING), Budget(size + MAX_PADDING)
    with no_collection():
        data = Interpreter(left, storage).plain(pickles.parse(pickled, left)[0])
    # torch checks a sparse or a quantized tensor only as the reader builds it.
    for tensor in {leaf for leaf in leaves(data) if isinstance(leaf, StoredTensor)}:
        if tensor.kind != "dense":
            TensorReader("a tensor").build(tensor)
    spent = {name: getattr(allowed, name) - getattr(left, name) for name in Budget.__slots__}

    def is_enough(padding: int) -> bool:
        budget = Budget(size + padding)
        return all(getattr(budget, name) > cost for name, cost in spent.items())

    return bisect_left(range(MAX_PADDING), True, key=is_enough)
