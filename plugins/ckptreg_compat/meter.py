"""X-CLIP's and SoftGroup's running mean."""

from __future__ import annotations

from ckptreg._session.ranks import world_size
from ckptreg_compat.ranks import over_ranks


class AverageMeter:
    """The last value, ``val``, and the weighted mean, ``avg``, which is ``sum / count``.

    With ``apply_dist_reduce``, ``get_val`` and ``get_avg`` give the mean over the ranks.
    """

    def __init__(self, apply_dist_reduce: bool = False) -> None:
        self.apply_dist_reduce = apply_dist_reduce
        self.reset()

    def reset(self) -> None:
        self.val: float = 0
        self.sum: float = 0
        self.count: float = 0
        self.avg: float = 0

    def update(self, val: float, n: float = 1) -> None:
        self.val = val
        if n:  # The mean of an empty batch is NaN, and NaN times 0 would spoil the sum.
            self.sum = self.sum + val * n
            self.count = self.count + n
            self._average()

    def sync(self) -> None:
        """Average ``val``, and add up ``sum`` and ``count``, over the ranks. All must call it."""
        val, self.sum, count = over_ranks(self.val, self.sum, self.count)
        self.val, self.count = val / world_size(), int(count) if count.is_integer() else count
        self._average()

    def dist_reduce(self, val: float) -> float:
        """The mean of a number over the ranks. All must call it."""
        return over_ranks(val)[0] / world_size() if world_size() > 1 else val

    def get_val(self) -> float:
        return self.dist_reduce(self.val) if self.apply_dist_reduce else self.val

    def get_avg(self) -> float:
        return self.dist_reduce(self.avg) if self.apply_dist_reduce else self.avg

    def _average(self) -> None:
        self.avg = self.sum / self.count if self.count else 0
