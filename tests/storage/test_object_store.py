"""Run directories and sources in S3, on a real server."""

import importlib.util
import logging
import traceback

import pytest
import torch

import ckptreg
from ckptreg._storage.remote import RemoteStore
from support.runs import assert_same, fill, filled_with, snapshot, steps, train, training
from support.s3 import KEY, SECRET, S3Server, answer_for_s3

BEST = {"type": "keep_best", "metric": "miou", "mode": "max"}


def opened(s3, name, state, **options):
    return ckptreg.Checkpointer(f"s3://runs/{name}", state, storage_options=s3.options, **options)


def listed(s3, name):
    paths = s3.fs.ls(f"runs/{name}", refresh=True)
    return sorted(name for path in paths if (name := path.rpartition("/")[2])[0] != ".")


@pytest.mark.parametrize(
    ("plugin", "background", "expected"),
    [
        (BEST, False, ["best.pth", "latest.pth", "step_1.pth", "step_3.pth"]),
        ("ovsegmentor", True, ["best_miou.pth", "checkpoint.pth"]),
    ],
)
def test_a_run_keeps_its_policy_in_a_store(plugin, background, expected, s3):
    name, state = f"policy é [{background}]", train(training())
    for step, score in enumerate([1, 3, 2, 1]):
        with opened(s3, name, state, plugins=[plugin], background=background) as ckpt:
            assert ckpt.resume().next_step == step
            fill(state, step)
            ckpt.save(step)
            ckpt.record_metrics(step, {"miou": score})
    assert listed(s3, name) == expected
    fresh = training()
    with opened(s3, name, fresh, plugins=[plugin]) as ckpt:
        assert ckpt.resume().path == f"s3://runs/{name}/{expected[-1]}"
        assert_same(snapshot(fresh), snapshot(state))
    best = f"s3://runs/{name}/{expected[0]}"
    ckptreg.load_weights(fresh["model"], best, storage_options=s3.options)
    assert filled_with(fresh) == 1


@pytest.mark.parametrize("plugins", [[], ["ovsegmentor"]], ids=["copy", "only file"])
def test_a_reader_follows_a_file_that_is_overwritten_after_it_is_opened(plugins, s3, monkeypatch):
    name, state, fresh = f"overwritten{len(plugins)}", training(), training()
    real, later = type(s3.fs).open, [3, 2, 1]
    latest, writing = "checkpoint.pth" if plugins else "latest.pth", []

    def overwritten(fs, path, mode="rb", **options):
        file = real(fs, path, mode, **options)
        if path.endswith(latest) and later and not writing:
            writing.append(True)
            fill(state, later[-1])
            writer.save(later.pop())
            writing.clear()
        return file

    with opened(s3, name, state, plugins=plugins) as writer:
        writer.save(0)
        reader = opened(s3, name, fresh, plugins=plugins)
        monkeypatch.setattr(type(s3.fs), "open", overwritten)
        assert (reader.resume().step, filled_with(fresh)) == (3, 3)


def test_damage_and_going_back(s3):
    state = training()
    with opened(s3, "damage", state) as ckpt:
        for step in range(3):
            ckpt.save(step)
    for name in ("step_2.pth", "latest.pth"):
        s3.fs.pipe(f"runs/damage/{name}", s3.fs.cat(f"runs/damage/{name}")[:-100])
    with opened(s3, "damage", state) as ckpt, pytest.warns(ckptreg.CheckpointWarning):
        assert [ckpt.resume().step, ckpt.save(0).step] == [1, 0]
    assert listed(s3, "damage") == ["latest.pth", "set_aside", "step_0.pth"]
    assert len(s3.fs.glob("runs/damage/set_aside/*/step_*")) == 3


@pytest.mark.slow
def test_a_listing_of_more_than_a_thousand_objects(s3):
    s3.fs.pipe({f"runs/many/event_{number}.log": b"" for number in range(1100)}, batch_size=4)
    with opened(s3, "many", training(), plugins=[{"type": "keep_last", "n": 1}]) as ckpt:
        ckpt.save(0)
        ckpt.save(1)
    assert listed(s3, "many")[1099:] == ["event_999.log", "latest.pth", "step_1.pth"]
    assert opened(s3, "many", training()).resume().step == 1


def test_a_stray_job_is_refused_and_the_live_run_goes_on(s3):
    with opened(s3, "two", training()) as live, opened(s3, "two", training()) as stray:
        live.save(1000)
        with pytest.raises(ckptreg.DirectoryBusyError):
            stray.save(0)
        live.save(1001)
        assert steps(live) == [1000, 1001]


@pytest.mark.slow
def test_a_copy_of_600_gib_fits_in_the_10_000_parts_that_s3_takes(s3, monkeypatch):
    ranges = []

    def answer(method, request):
        ranges.extend([request["CopySourceRange"]] if method == "upload_part_copy" else [])
        return {"ContentLength": 600 * 2**30, "UploadId": "1", "CopyPartResult": {"ETag": "1"}}

    store = RemoteStore("s3://runs/huge", s3.options)
    answer_for_s3(monkeypatch, answer)  # No emulator holds that much.
    store.copy("step_1.pth", "latest.pth", folder=False)
    assert len(ranges) <= 10_000
    assert any(text.endswith(f"-{600 * 2**30 - 1}") for text in ranges)


def cut_off(server, monkeypatch, interrupt):
    """Save step 0, then call `interrupt` once the first part of step 1 has gone up."""
    import s3fs

    opened(server, "cut", training()).save(0)
    real = s3fs.S3FileSystem.call_s3

    def call_s3(fs, method, *args, **request):
        answer = real(fs, method, *args, **request)
        if request.get("PartNumber") == 1:
            interrupt()
        return answer

    monkeypatch.setattr(s3fs.S3FileSystem, "call_s3", call_s3)
    monkeypatch.setattr(s3fs.S3FileSystem, "retries", 1)
    opened(server, "cut", {"model": torch.nn.Linear(2600, 2600)}).save(1)


def test_an_interrupted_upload_never_shows(s3, monkeypatch):
    def interrupt():
        assert listed(s3, "cut") == ["latest.pth", "step_0.pth"]
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        cut_off(s3, monkeypatch, interrupt)
    assert listed(s3, "cut") == ["latest.pth", "step_0.pth"]
    assert not s3.fs.list_multipart_uploads("runs")
    assert opened(s3, "cut", training()).resume().step == 0
    assert not any(SECRET.encode() in s3.fs.cat(path) for path in s3.fs.find("runs/cut"))


def test_a_server_that_stops_during_a_save_is_an_error_that_tells_no_secret(
    s3, monkeypatch, caplog
):
    caplog.set_level(logging.DEBUG, "ckptreg")
    with S3Server() as server:
        with pytest.raises(ckptreg.StorageError, match="s3://runs/cut/step_1.pth") as caught:
            cut_off(server, monkeypatch, lambda: (server.process.kill(), server.process.wait()))
        with pytest.raises(ckptreg.StorageError):  # And not a fresh start.
            opened(server, "cut", training()).resume()
    told = "".join(traceback.format_exception(caught.value)) + caplog.text
    assert SECRET not in told
    assert KEY not in told


def test_a_secret_that_a_driver_repeats_is_cut_out(s3, monkeypatch):
    async def refuse(*args, **kwargs):
        raise PermissionError(f"no such key: {KEY}")

    monkeypatch.setattr(type(s3.fs), "get_s3", refuse)
    with pytest.raises(ckptreg.StorageError, match=r"no such key: \*\*\*") as caught:
        opened(s3, "refused", training()).resume()
    assert KEY not in "".join(traceback.format_exception(caught.value))


def test_a_missing_driver_names_its_package():
    if importlib.util.find_spec("ossfs"):
        pytest.skip("ossfs is installed")
    with pytest.raises(ckptreg.ConfigError, match="ossfs"):
        ckptreg.Checkpointer("oss://bucket/run", training())


def test_any_fsspec_file_system_will_do():
    state = training()
    with ckptreg.Checkpointer("memory://run", state, plugins=["ovsegmentor"]) as ckpt:
        for step in range(2):
            ckpt.save(step, {"miou": 2 - step})
        assert (ckpt.resume().step, ckpt.resume("best").step) == (1, 0)
