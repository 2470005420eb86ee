"""One contract, kept by a disk and by every kind of URL."""

import itertools
import os
import signal
import threading
import time
from contextlib import nullcontext
from dataclasses import dataclass

import fsspec
import pytest
import torch
from fsspec.implementations.local import LocalFileSystem

import ckptreg
from ckptreg._storage.sources import store_at
from support import emulators, faults
from support.clocks import skipped_sleeps
from support.faults import BEST, LAST, Run, fork, outcome

KINDS = ["disk", "memory"]
SLOW_KINDS = ["hdfs", "s3", "gcs", "azure", "ftp"]
KINDS += [pytest.param(kind, marks=pytest.mark.slow) for kind in SLOW_KINDS]


@dataclass
class Place:
    url: str
    options: dict

    def store(self):
        return store_at(self.url, self.options)

    def run(self, size=4, **options):
        model = torch.nn.ParameterDict({"w": torch.nn.Parameter(torch.zeros(size))})
        state = {"model": model}
        return ckptreg.Checkpointer(self.url, state, storage_options=self.options, **options), model

    def visible(self):
        return sorted(name for name in self.store().list() if not name.startswith("."))


@pytest.fixture(scope="module", params=KINDS)
def service(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    if request.param == "s3":
        yield Place("s3://runs", request.getfixturevalue("s3").options)
    elif request.param in ("gcs", "azure"):
        with getattr(emulators, request.param)(folder) as options:
            yield Place("gs://runs" if request.param == "gcs" else "az://runs", options)
    elif request.param == "ftp":
        with emulators.ftp(folder) as url:
            yield Place(url, {"timeout": 10})
    elif request.param == "hdfs":
        from fsspec.implementations.arrow import ArrowFSWrapper
        from pyarrow import fs

        class Arrow(ArrowFSWrapper):
            """What hdfs:// is, with pyarrow's client for a disk in place of that for Hadoop."""

            def __init__(self, **options):
                super().__init__(fs.LocalFileSystem(), **options)

        fsspec.register_implementation("arrow", Arrow, clobber=True)
        yield Place(f"arrow://{folder}", {})
    else:
        yield Place(f"memory:/{folder}" if request.param == "memory" else str(folder), {})


@pytest.fixture
def place(service, request):
    return Place(f"{service.url}/{request.node.originalname} [é]", service.options)


def save(run, model, step, score=0.0):
    model["w"].data.fill_(step)
    run.save(step, {"score": score})


def test_files_and_folders_are_written_moved_and_deleted(place):
    store, large = place.store(), bytes(range(256)) * 36_000
    assert store.list() == {}
    store.write("a", [b"old"])
    store.write("a", [large[:100], memoryview(large)[100:]], len(large))
    store.write("empty", [])
    store.write("folder/manifest.pth", [b"m"])
    store.write("folder/0.distcp", [b"part"])
    store.copy("a", "b", folder=False)
    store.move("b", "aside/b", folder=False)
    store.copy("folder", "copy", folder=True)
    store.move("copy", "moved", folder=True)
    for name in ("folder", "a", "never there"):
        store.delete(name)
    sizes = {name: "folder" if item.folder else item.size for name, item in store.list().items()}
    assert sizes == {"aside": "folder", "empty": 0, "moved": "folder"}
    assert (store.is_folder("moved"), store.is_folder("empty")) == (True, False)
    assert (store.read("moved/0.distcp"), store.read("empty")) == (b"part", b"")
    blob = store.open("aside/b")
    assert b"".join(blob.chunks(3, blob.size - 3)) == large[3:]
    blob.close()
    for call in (store.open, store.read):
        with pytest.raises(ckptreg.NotFoundError):
            call("a")


def test_a_write_shows_whole_or_not_at_all(place):
    def pieces():
        yield bytes(9 * 2**20)
        assert (place.visible(), store.read("a")) == (["a"], b"old")
        raise KeyboardInterrupt

    store = place.store()
    store.write("a", [b"old"])
    for name in "ab":
        with pytest.raises(KeyboardInterrupt):
            store.write(name, pieces())
    assert (list(store.list()), store.read("a")) == (["a"], b"old")


@pytest.mark.parametrize(
    "new", [None, b"n" * 2**20, b"n" * 9], ids=["gone", "same size", "shorter"]
)
def test_an_open_file_gives_its_own_bytes_or_is_not_found(new, place):
    store = place.store()
    store.write("a", [b"o" * 2**20])
    blob = place.store().open("a")
    assert blob.read(0, 2) == b"oo"
    store.write("a", [new]) if new else store.delete("a")
    try:
        assert blob.read(2**20 - 2, 2) == b"oo"
    except ckptreg.NotFoundError:
        assert "://" in place.url
    blob.close()


def test_a_run_keeps_its_policy_with_a_new_checkpointer_for_each_save(place):
    for step, score in enumerate([1, 3, 2]):
        run, model = place.run(plugins=[BEST, LAST])
        with run:
            assert run.resume().next_step == step
            save(run, model, step, score)
    assert place.visible() == ["best.pth", "latest.pth", "step_1.pth", "step_2.pth"]
    assert len(place.store().list(".ckptreg.lease")) == ("://" in place.url)
    for name, step in [("best", 1), ("latest", 2)]:
        stored = ckptreg.read(f"{place.url}/{name}.pth", storage_options=place.options)
        assert stored["model"]["w"].tolist() == [step] * 4


def test_a_reader_beside_a_writer_gets_whole_checkpoints(place):
    def write():
        for step in range(1, 5):
            save(writer, written, step)
            time.sleep(0.02)

    (writer, written), (reader, read) = (place.run(2**18, plugins=[LAST]) for _ in range(2))
    with writer:
        save(writer, written, 0)
        (thread := threading.Thread(target=write)).start()
        try:
            while thread.is_alive():
                step = reader.resume().step
                assert read["w"].unique().tolist() == [step]
        finally:
            thread.join()
    assert reader.resume().step == 4


def test_a_second_writer_is_refused_and_the_live_run_goes_on(place):
    (first, model), second = place.run(), place.store()
    with first:
        save(first, model, 0)
        with skipped_sleeps(), pytest.raises(ckptreg.DirectoryBusyError, match="Another run"):
            second.claim(None)
        save(first, model, 1)
    second.claim(None)
    second.release()


def test_the_lease_is_renewed_while_files_are_being_written(place, monkeypatch):
    monkeypatch.setenv("CKPTREG_LEASE_SECONDS", "0.3")
    run, model = place.run(2**22, plugins=[LAST])
    with run:
        for step in range(3):
            save(run, model, step)
    assert place.visible() == ["latest.pth", "step_2.pth"]
    assert place.run(2**22)[0].resume().step == 2


def test_only_one_creates_a_file(place):
    if place.url.startswith("gs:"):
        pytest.skip("this emulator ignores conditions")
    store = place.store()
    store.write("first", [])
    assert store.put("folder/a", b"mine", only_if_new=True)
    assert not store.put("folder/a", b"theirs", only_if_new=True)
    assert store.read("folder/a") == b"mine"


def test_a_first_save_waits_for_a_visitor_in_another_thread(place, monkeypatch):
    monkeypatch.setenv("CKPTREG_LEASE_SECONDS", "12")
    (run, model), visitor = place.run(), place.store()
    visitor.claim(None)
    (leaving := threading.Timer(0.2, visitor.release)).start()
    with run, nullcontext() if "://" in place.url else skipped_sleeps():
        save(run, model, 0)
    leaving.join()
    assert place.visible() == ["latest.pth", "step_0.pth"]


@pytest.mark.slow
def test_a_kill_while_hdfs_replaces_a_file_loses_nothing(tmp_path):
    """pyarrow's client for HDFS deletes the file that a rename would replace."""

    class Hadoop(LocalFileSystem):
        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(path.removeprefix("hadoop://"))

        def mv(self, old, new):
            strike()
            if os.path.exists(old) and os.path.exists(new):
                os.unlink(new)
            strike()
            os.rename(old, new)

    def strike():
        if next(calls) == moment:
            faults.die()

    def save_again():
        run = Run(url)
        run.resume()
        run.save(0, value=7)

    fsspec.register_implementation("hadoop", Hadoop, clobber=True)
    found = set()
    for moment in itertools.count():
        url, calls = f"hadoop://{tmp_path}/{moment}", itertools.repeat(None)
        with Run(url) as run:
            run.save(0, value=5)
        calls = itertools.count()
        status = outcome(fork(save_again))
        assert status in (0, -signal.SIGKILL)
        calls = itertools.repeat(None)
        with Run(url) as run:
            found.add(faults.value_in(f"{url}/step_0.pth"))
            assert ".ckptreg.json" in store_at(url).list()
            assert run.resume()[0] == 0
            run.save(1)
        assert not list((tmp_path / str(moment)).glob(".ckptreg-tmp-*"))
        if status == 0:
            break
    assert found == {5, 7}
