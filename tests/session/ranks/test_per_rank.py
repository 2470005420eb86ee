"""Ranks that hold different state: each gets its own back, and replicas are stored once."""

import copy
import math
import os
import shutil
import warnings
import zlib
from collections import deque
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

import ckptreg
from ckptreg import tools
from support.ranks import on_ranks
from support.reference import Attributes
from support.runs import assert_same, fill, names, snapshot, train, training

FROZEN = Path(__file__).parents[2] / "data" / "format2" / "stages"
WIDE = 600  # State with such a square weight is compared while rank 0 is writing it.


def round_trip(directory, build, **options):
    """Save `build(True)`, resume into `build(False)`, and check that this rank has its own."""
    state, fresh = build(True), build(False)
    expected = snapshot(state)
    with ckptreg.Checkpointer(directory, state, **options) as ckpt:
        ckpt.save(0)
        fill(state, -1)  # A background save must not see this.
    ckptreg.Checkpointer(directory, fresh, **options).resume()
    assert_same(snapshot(fresh), expected)
    return fresh


def resume_alone(directory, state, **options):
    with pytest.warns(ckptreg.CheckpointWarning, match="not exact"):
        return ckptreg.Checkpointer(directory, state).resume(**options)


def size_of(folder):
    return sum(file.stat().st_size for file in folder.iterdir())


class Counting:
    def __init__(self, count):
        self.count = count

    @ckptreg.hookimpl
    def on_save(self):
        """It only has state."""

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


def data_parallel(rank, trained):
    torch.manual_seed(trained)
    state = training(nn.Sequential(nn.Linear(WIDE, WIDE), nn.BatchNorm1d(WIDE)))
    if trained:
        train(state)["model"](torch.randn(3, WIDE) + rank)
    state["ema"] = copy.deepcopy(state["model"])
    state["average"] = Attributes(weights=copy.deepcopy(state["model"].state_dict()))
    state["loader"] = Attributes(position=rank * trained, empty=b"", seen=torch.zeros(2))
    state["loader"].unseen = torch.zeros(2)
    return state


def save_data_parallel(rank, directory):
    for background in (False, True):
        path = directory / str(background)
        state = round_trip(path, lambda t: data_parallel(rank, t), background=background)
        assert state["loader"].seen.data_ptr() != state["loader"].unseen.data_ptr()
    plugin = Counting(rank + 1)
    with ckptreg.Checkpointer(directory / "more", state, plugins=[plugin]) as ckpt:
        ckpt.save(0, extra={"loss": float(rank), **({} if rank else {"config": "rank 0's"})})
        plugin.count = 0
        return ckpt.resume().extra, plugin.count


def test_plain_ddp_gives_one_ordinary_file_with_each_ranks_statistics(tmp_path):
    assert on_ranks(2, save_data_parallel, tmp_path) == [
        ({"loss": rank, "config": "rank 0's"}, rank + 1) for rank in (0, 1)
    ]
    for directory in (tmp_path / "False", tmp_path / "True"):
        stored = torch.load(directory / "step_0.pth", weights_only=True)
        assert stored["ckptreg"]["format"] == 1
        # Five large tensors: the weight, its two moments, and its two averages.
        assert (directory / "step_0.pth").stat().st_size < 5.9 * 4 * WIDE**2
        assert not list(directory.glob(".ckptreg-tmp*"))
        resume_alone(directory, state := data_parallel(0, False))
        assert_same(snapshot(state), snapshot(data_parallel(0, True)))


def one_difference(rank, trained, where):
    torch.manual_seed(trained)
    state = training(nn.Linear(WIDE, WIDE))
    state["model"].register_buffer("queue", torch.zeros(WIDE, WIDE))
    state["replay"] = Attributes(values=torch.zeros(300_000), blob=b"")
    if not trained:
        return state
    model, replay = train(state)["model"], state["replay"]
    tensors = {
        "parameter": model.weight.data,
        "moment": state["optimizer"].state[model.weight]["exp_avg"],
        "buffer": model.queue,
        "replay": replay.values,
    }
    if where in tensors:
        tensors[where].view(-1).view(torch.int32)[12_345] ^= rank  # One bit.
    elif where == "bytes":
        replay.blob = bytes([rank]) * 9 * 2**20
    elif where == "same crc":
        record = bytes([rank]) * 12
        record += zlib.crc32(record).to_bytes(4, "little")
        replay.values = torch.tensor(list(record), dtype=torch.uint8)
    elif where == "bfloat16":
        replay.values = torch.full((4, 4), rank, dtype=torch.bfloat16)[::2, 1]
    elif where == "transposed":
        square = torch.arange(2.0**16).view(256, 256)  # Large, so that it is compared late.
        replay.values = square.t() if rank else square
    return state


KINDS = ["parameter", "moment", "buffer", "replay", "bytes", "same crc", "transposed", "bfloat16"]


def save_each_difference(rank, directory):
    for number, where in enumerate(KINDS):
        options = {"background": bool(number % 2)}
        round_trip(directory / where, lambda t, w=where: one_difference(rank, t, w), **options)


def test_any_difference_comes_back_and_only_trained_state_fixes_the_world_size(tmp_path):
    on_ranks(2, save_each_difference, tmp_path)
    assert [k for k in KINDS if (tmp_path / k / "step_0.pth").is_dir()] == ["parameter", "moment"]
    assert not list(tmp_path.glob("*/.ckptreg-tmp*"))
    state = one_difference(0, False, None)
    before = snapshot(state)
    for where, name in [("parameter", "model"), ("moment", "optimizer")]:
        with pytest.raises(ckptreg.MismatchError, match=rf"their own '{name}'.*skip=\['{name}'\]"):
            ckptreg.Checkpointer(tmp_path / where, state).resume()
    assert_same(snapshot(state), before)
    for where in KINDS[2:]:
        resume_alone(tmp_path / where, state)
    resume_alone(tmp_path / "moment", state, skip=["optimizer"])

    path = tmp_path / "parameter" / "step_0.pth"
    for read in (
        lambda: ckptreg.read(path),
        lambda: ckptreg.load_weights(state["model"], path),
        lambda: tools.convert(path, tmp_path / "guess.pth"),
    ):
        with pytest.raises(ckptreg.MismatchError, match="different parameters under 'weight'"):
            read()


def keep_ties_and_limits(rank, directory):
    def build(trained):
        torch.manual_seed(rank + trained)
        values = torch.randn(WIDE, WIDE)
        return {"model": nn.Linear(2, 2), "replay": Attributes(values=values, view=values[:])}

    replay = round_trip(directory / "tied", build)["replay"]
    with ckptreg.Checkpointer(directory, {"log": Attributes(last=deque(maxlen=rank + 1))}) as ckpt:
        ckpt.save(0)
    ckptreg.Checkpointer(directory, {"log": (log := Attributes(last=deque()))}).resume()
    return replay.values.data_ptr() == replay.view.data_ptr(), log.last.maxlen


def test_a_ranks_own_ties_and_container_limits_come_back(tmp_path):
    assert on_ranks(2, keep_ties_and_limits, tmp_path) == [(True, 1), (True, 2)]


def stage(number, trained, width=WIDE):
    torch.manual_seed(number + 10 * trained)
    layer = nn.Sequential(nn.Linear(width, width), nn.BatchNorm1d(width))
    model = nn.ModuleDict({f"layer{number}": layer})
    state = {"model": model, "optimizer": torch.optim.Adam(model.parameters(), 0.1 * (number + 1))}
    state["scheduler"] = torch.optim.lr_scheduler.StepLR(state["optimizer"], 1)
    return train(state) if trained else state


def save_stages(rank, directory):
    layout = ckptreg.Layout(keys={"model": "net"}, key_prefix="module.")
    round_trip(directory, lambda trained: stage(rank % 2, trained), layout=layout)


@pytest.fixture(scope="module")
def stages(tmp_path_factory):
    """Two stages, of which the first has a replica."""
    directory = tmp_path_factory.mktemp("stages")
    on_ranks(3, save_stages, directory)
    return directory / "step_0.pth"


def test_stages_are_stored_once_and_read_as_one_model(stages, tmp_path):
    assert size_of(stages) < 6.9 * 4 * WIDE**2
    parts = [stage(number, True) for number in (0, 1)]
    union = {key: value for part in parts for key, value in part["model"].state_dict().items()}
    tools.convert(stages, tmp_path / "whole.pth")
    for data in (ckptreg.read(stages), torch.load(tmp_path / "whole.pth", weights_only=True)):
        assert_same(data["net"], {f"module.{key}": value for key, value in union.items()})
        assert_same(data["optimizer"]["ranks"][1], parts[1]["optimizer"].state_dict())
    assert len(tools.inspect(stages).tensors) == len(union)
    whole = nn.ModuleDict({**stage(0, False)["model"], **stage(1, False)["model"]})
    with pytest.raises(ckptreg.MismatchError, match="Resume it on 3 ranks, or .*init_from"):
        ckptreg.Checkpointer(tmp_path / "run", {"model": whole}).resume(stages)
    ckptreg.Checkpointer(tmp_path / "run", {"model": whole}).resume(init_from=stages)
    assert_same(whole.state_dict(), union)


def test_damage_to_another_ranks_tensors_is_found(stages, tmp_path):
    copied = shutil.copytree(stages, tmp_path / "step_0.pth")
    part = next(copied.glob("*_1.distcp"))
    data = bytearray(part.read_bytes())
    data[len(data) // 2] ^= 1
    part.write_bytes(data)
    with pytest.raises(ckptreg.CorruptCheckpointError, match="checksum"):
        ckptreg.read(copied)


def resume_frozen_stages(rank, directory):
    state = stage(rank, False, width=2)
    ckptreg.Checkpointer(directory, state).resume()
    moments = [each["exp_avg"] for each in state["optimizer"].state.values()]
    return [
        {v for t in ts for v in t.flatten().tolist()}
        for ts in (state["model"].parameters(), moments)
    ]


def write_frozen_stages(rank, directory):
    state = stage(rank, True, width=2)
    fill(state, rank + 1)
    for moments in state["optimizer"].state.values():
        moments["exp_avg"].fill_(-rank - 1)
    # A tensor that is large enough to be in this rank's part.
    state["replay"] = Attributes(values=torch.full((2**16,), rank, dtype=torch.uint8))
    with ckptreg.Checkpointer(directory, state) as ckpt:
        ckpt.save(3)


def test_the_frozen_run_in_format_2_resumes(tmp_path):
    directory = shutil.copytree(FROZEN, tmp_path / "run", symlinks=True)
    assert on_ranks(2, resume_frozen_stages, directory) == [[{1}, {-1}], [{2}, {-2}]]
    data = ckptreg.read(directory / "latest.pth")
    assert {key.partition(".")[0] for key in data["model"]} == {"layer0", "layer1"}
    assert data["ckptreg"]["ranks"][1]["state"]["replay"]["values"].unique().tolist() == [1]


class Alarm:
    def __init__(self):
        self.reason = None

    @ckptreg.hookimpl
    def on_save(self, mark):
        if self.reason:
            mark(self.reason)


def diverge_on_rank_1(rank, directory):
    marks = []
    warnings.filterwarnings("ignore", ".* is marked")
    for background in (False, True):
        state, alarm = stage(rank, True, width=2), Alarm()
        path = directory / str(background)
        with ckptreg.Checkpointer(path, state, plugins=[alarm], background=background) as ckpt:
            ckpt.save(0)
            alarm.reason = rank and "a spike"
            marks.append(ckpt.save(1).mark)
            alarm.reason = None
            fill(state, math.nan if rank else 1)
            marks.append(ckpt.save(2).mark)
            ckpt.wait()
            assert [checkpoint.step for checkpoint in ckpt.history] == [0]
    return marks


def test_a_reason_on_any_rank_marks_the_checkpoint(tmp_path):
    first, second = on_ranks(2, diverge_on_rank_1, tmp_path)
    assert first == second
    assert first[0] == "on rank 1, a spike"
    assert first[1].startswith("on rank 1, NaN or infinite values in 'layer1.")


def save_on_separate_disks(rank, directory):
    state = stage(rank, True)
    if rank:  # What this rank writes stays on its own node.
        os.replace = lambda old, new: os.unlink(old)
    with pytest.raises(ckptreg.ConfigError, match="storage that all the nodes share"):
        ckptreg.Checkpointer(directory, state).save(0)
    dist.barrier()


def test_a_part_that_rank_0_cannot_see_fails_the_save(tmp_path):
    on_ranks(2, save_on_separate_disks, tmp_path)
    assert names(tmp_path) == []
    assert not list(tmp_path.glob(".ckptreg-tmp*"))
