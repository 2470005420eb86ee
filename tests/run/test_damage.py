"""Damage is noticed, passed over aloud, and never answered with a fresh start."""

import json
import shutil
import zlib

import pytest
import torch

import ckptreg
from support.faults import POLICIES, Run, surroundings, value_in, values_under
from support.runs import names, steps

INDEX = ".ckptreg.json"


def flip(data, position, mask=1):
    return data[:position] + bytes([data[position] ^ mask]) + data[position + 1 :]


DAMAGE = {
    "flipped": lambda data: flip(data, data.index(b"PK\7\x08", data.index(b"data/0")) - 1),
    "cut": lambda data: data[: len(data) // 2],
    "empty": lambda data: b"",
    "zeroed": lambda data: bytes(len(data)),
}


def damage(path, how):
    path.write_bytes(DAMAGE[how](path.read_bytes()))


@pytest.mark.parametrize("mask", [1, pytest.param(0x80, marks=pytest.mark.slow)])
def test_every_flip_and_every_cut_is_detected(mask, tmp_path):
    path = tmp_path / "x.pth"
    header = {"format": 1, "run": "", "id": "", "step": 0, "time": 0.0, "metrics": {}}
    ckptreg.write({"a": torch.ones(3), "b": torch.arange(2), "ckptreg": header}, path)
    good = path.read_bytes()
    assert ckptreg.read(path)["b"].tolist() == [0, 1]
    for position in range(len(good)):
        for bad in (flip(good, position, mask), good[:position]):
            path.unlink()
            path.write_bytes(bad)
            with pytest.raises(ckptreg.CorruptCheckpointError, match="x.pth"):
                ckptreg.read(path)


@pytest.mark.parametrize("how", DAMAGE)
@pytest.mark.parametrize("policy", sorted(POLICIES.keys() - {"no_symlinks"}))
def test_a_damaged_newest_file_gives_the_one_before_at_every_requeue(policy, how, tmp_path):
    with surroundings(policy), Run(tmp_path, policy) as run:
        run.ckpt.pin(run.save(0, 0.9).step)
        newest = run.save(1, 0.1).path
    damage(newest, how)
    broken = newest.read_bytes()
    for _ in range(2):
        run = Run(tmp_path, policy)
        with pytest.warns(ckptreg.CheckpointWarning, match=newest.name):
            assert run.resume() == (0, 0)
    with surroundings(policy), run:
        run.save(1, 0.2, value=10)
        run.assert_names_right()
    assert Run(tmp_path, policy).resume() == (1, 10)
    assert broken in [path.read_bytes() for path in tmp_path.glob("set_aside/*/*")]


@pytest.mark.parametrize("indexed", [True, False])
@pytest.mark.parametrize("how", DAMAGE)
@pytest.mark.parametrize("policy", ["default", "ovsegmentor"])
def test_with_nothing_sound_resume_raises_until_a_file_is_restored(policy, how, indexed, tmp_path):
    with surroundings(policy), Run(tmp_path, policy) as run:
        path = run.save(1).path
    good = path.read_bytes()
    damage(path, how)
    if not indexed:
        (tmp_path / INDEX).unlink()
    run = Run(tmp_path, policy)
    for attempt in (run, run, Run(tmp_path, policy)):
        with pytest.raises(ckptreg.CorruptCheckpointError, match="No checkpoint .* is sound"):
            attempt.resume()
    path.write_bytes(good)
    assert run.resume() == (1, 1)


@pytest.mark.parametrize("how", ["lost", "stale", "cut", "empty", "zeroed", "version", "score"])
def test_the_index_is_rebuilt(how, tmp_path):
    index = tmp_path / INDEX
    with Run(tmp_path) as run:
        run.save(0, 0.1)
        stale = index.read_bytes()
        run.save(1), run.record(1, 0.75), run.save(2, 0.2), run.ckpt.pin(2), run.save(3, 0.3)
    good = index.read_bytes()
    edits = {"version": (b'"format": 1', b'"format": 3'), "score": (b"0.75", b"0.05")}
    if how == "lost":
        index.unlink()
    elif how in DAMAGE:
        damage(index, how)
    else:
        index.write_bytes(stale if how == "stale" else good.replace(*edits[how]))
    with surroundings("default"), Run(tmp_path) as run:
        assert run.resume() == (3, 3)
        run.save(4, 0.4)
        # Only the index would have known of a pin or a score that came after the last save.
        assert steps(run.ckpt) == ([1, 2, 4] if how == "stale" else [1, 2, 3, 4])
        if how != "stale":
            run.ckpt.unpin(3)
        run.save(5, 0.5)
    assert steps(Run(tmp_path).ckpt) == [1, 2, 5]
    assert value_in(tmp_path / "best.pth") == 1


def test_a_best_whose_late_score_went_with_the_index_stays(tmp_path):
    with Run(tmp_path) as run:
        run.save(0, 0.1)
        run.model["w"].data.fill_(1)
        run.ckpt.save(1, {"loss": 2})
        run.record(1, 0.9)
    (tmp_path / INDEX).unlink()
    with pytest.warns(ckptreg.CheckpointWarning, match="lost with the index"), Run(tmp_path) as run:
        run.save(2, 0.2)
    assert 1 in values_under(tmp_path)


def test_a_newer_file_is_refused_and_not_passed_over(tmp_path):
    with Run(tmp_path, "swin") as run:
        run.save(0)
        path = run.save(1).path
    data = ckptreg.read(path)
    data["ckptreg"] = {"format": 99}
    ckptreg.write(data, path)
    for attempt in (lambda: ckptreg.read(path), lambda: Run(tmp_path, "swin").resume()):
        with pytest.raises(ckptreg.CheckpointError, match="format version 99") as caught:
            attempt()
        assert not isinstance(caught.value, ckptreg.CorruptCheckpointError)


def test_a_newer_index_is_refused(tmp_path):
    (tmp_path / INDEX).write_text(
        json.dumps({"format": 2, "crc32": zlib.crc32(b"{}", 2), "index": {}})
    )
    with pytest.raises(ckptreg.CheckpointError, match="format version 2"):
        Run(tmp_path).resume()


def test_running_out_of_memory_is_not_taken_for_damage(tmp_path, monkeypatch):
    def refuse(*args, **kwargs):
        raise RuntimeError("DefaultCPUAllocator: can't allocate memory")

    with Run(tmp_path) as run:
        run.save(0, 0.9), run.save(1)
    run = Run(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(torch, "empty", refuse)
        with pytest.raises(ckptreg.CheckpointError, match="not enough free memory"):
            run.resume()
    assert run.resume() == (1, 1)


def test_files_removed_by_hand(tmp_path):
    directory = tmp_path / "run"
    with Run(directory) as run:
        run.save(0, 0.9), run.save(1, 0.5)
        (directory / "step_0.pth").unlink(), (directory / "latest.pth").unlink()
        with pytest.warns(ckptreg.CheckpointWarning, match="are gone: 'step_0.pth'"):
            run.save(2, 0.1)
        run.assert_names_right()
        assert value_in(directory / "best.pth") == 1
        shutil.rmtree(directory)
        with pytest.warns(ckptreg.CheckpointWarning, match="If the directory was moved"):
            run.save(3)
        run.save(4, 0.1)
    assert names(directory) == ["best.pth", "latest.pth", "step_4.pth"]
    (directory / "step_4.pth").unlink()
    with pytest.warns(ckptreg.CheckpointWarning, match="are gone"):
        assert Run(directory).ckpt.resume().step is None
