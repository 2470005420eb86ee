"""The names in a Lightning run, which the callback and the commands both go by."""

from __future__ import annotations

import re

from ckptreg._policy.layout import Layout, Match

_STOCK_NAME = re.compile(r"epoch=([0-9]+)-step=([0-9]+)\.ckpt")
_FINISHED_EPOCHS = ("loops", "fit_loop", "epoch_progress", "total", "processed")


class _Layout(Layout):
    """Also finds the files that ``ModelCheckpoint`` has written under its default names."""

    def match(self, name: str) -> Match | None:
        if stock := _STOCK_NAME.fullmatch(name):
            by_epoch = self.step_key == _FINISHED_EPOCHS
            return Match("numbered", int(stock[1]) + 1 if by_epoch else int(stock[2]))
        return super().match(name)


def lightning_layout(*, by_epoch: bool) -> Layout:
    return _Layout(
        "epoch_{step}.ckpt" if by_epoch else "step_{step}.ckpt",
        first_step=1,
        latest="last.ckpt",
        best="best.ckpt",
        step_key=_FINISHED_EPOCHS if by_epoch else "global_step",
    )


def with_stock_names(layout: Layout) -> Layout:
    """A layout from an index, which also finds Lightning's own files if it is the callback's."""
    ours = (lightning_layout(by_epoch=by_epoch) for by_epoch in (True, False))
    return next((known for known in ours if vars(known) == vars(layout)), layout)
