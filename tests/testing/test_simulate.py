import math
import random
import time

import pytest
from torch import nn

import ckptreg
from ckptreg import Layout, hookimpl
from ckptreg.testing import simulate
from support.runs import names, python, steps

BEST_TWO = {"type": "keep_best", "metric": "miou", "mode": "min", "k": 2}
LAST_TWO = {"type": "keep_last", "n": 2}
LIKE_MMENGINE = Layout(
    "epoch_{step}.pth",
    first_step=1,
    latest="last_checkpoint",
    latest_kind="pointer",
    best="best_{metric}_epoch_{step}.pth",
    best_kind="file",
    best_omits=("optimizer",),
)


class ChangesItsMind:
    """Wants a checkpoint only once it has a successor, which a latest file of its own may hold."""

    @hookimpl
    def should_keep(self, checkpoint, history):
        return checkpoint.step % 3 == 0 and history[-1].step - checkpoint.step in range(1, 6)


@pytest.mark.parametrize(
    ("plugins", "kept"),
    [
        ([], list(range(1, 21))),
        (["softgroup"], [1, 2, 4, 8, 16, 20]),
        (["ovsegmentor"], [6, 10, 20]),
        ([LAST_TWO, {"type": "keep_every", "n": 7}], [7, 14, 19, 20]),
        ([BEST_TWO], [7, 14, 20]),
        ([{"type": "keep_every", "seconds": 3600}], [1, 7, 13, 19, 20]),
    ],
)
def test_what_a_policy_keeps(plugins, kept):
    scores = {"miou": [step % 7 for step in range(1, 21)]}
    result = simulate(plugins, range(1, 21), scores, seconds_per_step=600)
    assert result.kept == kept
    assert sorted([*result.kept, *result.deleted]) == list(range(1, 21))


def test_it_says_when_and_why():
    result = simulate([{"type": "keep_last", "n": 1}, "xclip"], [0, 5, 9], {"accuracy": [1, 3, 2]})
    assert result.deleted == {0: 5}
    assert result.files == {"best.pth": 5, "ckpt_epoch_9.pth": 9}
    assert [v.reasons for v in result.verdicts] == [("best",), ("keep_last", "newest")]


@pytest.mark.parametrize("late", [pytest.param(False, marks=pytest.mark.slow), True])
@pytest.mark.parametrize(
    "beside",
    [
        pytest.param([], marks=pytest.mark.slow),
        pytest.param([LAST_TWO], marks=pytest.mark.slow),
        pytest.param([BEST_TWO], marks=pytest.mark.slow),
        [ChangesItsMind()],
    ],
    ids=["alone", "last", "best", "fickle"],
)
@pytest.mark.parametrize(
    "policy", ["default", "mmengine", "swin", "ovsegmentor", "softgroup", "xclip", "vificlip"]
)
def test_it_agrees_with_a_real_run_after_every_save(policy, beside, late, tmp_path):
    layout = {"default": Layout(), "mmengine": LIKE_MMENGINE}.get(policy)
    plugins = [
        {"type": "keep_best", "metric": "miou", "mode": "max"} if layout else policy,
        *beside,
    ]
    draw = random.Random(f"{policy} {late}")
    saved = [1, 2, 3, 4, 6, 9, 10, 11, 12, 16, 17, 20, 21]
    choices = [None, math.nan, -1.0, *range(8)]
    miou = [draw.choice(choices) for _ in saved]
    scores = {"miou": miou, "accuracy": [score and 8 - score for score in miou]}

    state = {"model": nn.Linear(1, 1)}
    with ckptreg.Checkpointer(tmp_path, state, plugins=plugins, layout=layout) as real:
        for count, step in enumerate(saved, 1):
            so_far = {metric: values[:count] for metric, values in scores.items()}
            metrics = None if so_far["miou"][-1] is None else {m: v[-1] for m, v in so_far.items()}
            real.save(step, None if late else metrics)
            if late and metrics:
                real.record_metrics(step, metrics)

            paper = simulate(plugins, saved[:count], so_far, layout=layout, late=late)
            assert paper.kept == steps(real)
            assert sorted(paper.files) == [n for n in names(tmp_path) if n != "last_checkpoint"]
            assert [v.reasons for v in paper.verdicts] == [v.reasons for v in real.explain()]
    assert paper.files == {n: ckptreg.read(tmp_path / n)["ckptreg"]["step"] for n in paper.files}


def test_it_agrees_with_a_real_run_on_periods(tmp_path, monkeypatch):
    plugins = [{"type": "keep_every", "seconds": 100}]
    with ckptreg.Checkpointer(tmp_path, {"model": nn.Linear(1, 1)}, plugins=plugins) as real:
        for step in range(12):
            monkeypatch.setattr(time, "time", lambda now=1e9 + step * 30: now)
            real.save(step)
        assert steps(real) == simulate(plugins, range(12), seconds_per_step=30).kept
        assert steps(real) == [0, 4, 7, 10, 11]


def test_it_needs_no_torch_and_touches_no_file(tmp_path):
    python(
        """
        import os, sys
        from ckptreg import Layout, hookimpl
        from ckptreg.testing import simulate

        class Uploader:
            @hookimpl
            def after_save(self):
                raise SystemExit("after_save was called")

        def run():
            pointer = Layout(latest=os.path.abspath("last"), latest_kind="pointer")
            simulate([Uploader()], range(3), layout=pointer)
            for name in ("swin", "ovsegmentor", "softgroup", "xclip"):
                simulate([name], range(3), {"miou": [1, 3, 2], "accuracy": [1, 3, 2]})

        run()  # Imports the plugins.
        events = []
        sys.addaudithook(lambda e, _: e.startswith(("open", "os.", "shutil.")) and events.append(e))
        run()
        assert not events, events
        assert "torch" not in sys.modules
        """,
        cwd=tmp_path,
    )
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("saved", "scores", "message"),
    [
        ([2, 1], None, "that rise"),
        ([-1], None, "that rise"),
        ([0.5], None, "whole numbers"),
        ([1, 2], {"miou": [1]}, "1 scores for 2 steps"),
        ([1, 2], [0.1, 0.2], "map metrics to lists"),
        ([1], {1: {"miou": 1}}, "map metrics to lists"),
        ([1], {"mIoU": [1]}, "Did you mean 'mIoU'"),
    ],
)
def test_bad_input(saved, scores, message):
    with pytest.raises(ckptreg.ConfigError, match=message):
        simulate([BEST_TWO], saved, scores)
