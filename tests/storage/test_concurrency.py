"""Requests to a store: few, several at once, and within a budget."""

import gc
import io
import random
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import fsspec
import pytest
import torch
import torch.distributed.checkpoint as dcp
from fsspec.implementations.memory import MemoryFileSystem
from fsspec.spec import AbstractBufferedFile

import ckptreg
from ckptreg import tools
from ckptreg._storage.ranges import RangedBlob
from ckptreg._storage.sources import store_at
from support.runs import assert_same


class Traffic:
    """Counts requests. With `company`, a large one waits until that many are in flight."""

    def __init__(self, company=1):
        self.sizes, self.most_in_flight = [], 0
        self.company, self._in_flight, self._changed = company, 0, threading.Condition()

    def request(self, size, answer):
        with self._changed:
            self.sizes.append(size)
            self._in_flight += 1
            self.most_in_flight = max(self.most_in_flight, self._in_flight)
            self._changed.notify_all()
            if size > 2**20:
                self._changed.wait_for(lambda: self.most_in_flight >= self.company, 20)
        try:
            return answer()
        finally:
            with self._changed:
                self._in_flight -= 1


@pytest.fixture
def traffic():
    """That of `ranged://`, a synchronous file system that fetches each range by name."""
    traffic = Traffic(company=3)

    class File(AbstractBufferedFile):
        def _fetch_range(self, start, end):
            return traffic.request(end - start, lambda: self.fs.cat_file(self.path, start, end))

    class Ranged(MemoryFileSystem):
        protocol, store, pseudo_dirs = "ranged", {}, [""]

        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(path.removeprefix("ranged://"))

        def _open(self, path, mode="rb", **options):
            if mode == "rb":
                return File(self, path, cache_type="none")
            return super()._open(path, mode, **options)

    fsspec.register_implementation("ranged", Ranged, clobber=True)
    return traffic


def many_tensors():
    return {"model": {str(i): torch.full((16_000 + i,), float(i)) for i in range(400)}}  # 26 MB


@pytest.mark.parametrize("how", ["read", "verify"])
def test_many_tensors_come_in_a_few_requests_at_once(how, traffic):
    ckptreg.write(data := many_tensors(), "ranged://bucket/x.pth")
    traffic.sizes.clear()
    if how == "read":
        assert_same(ckptreg.read("ranged://bucket/x.pth"), data)
    else:
        assert [result.status for result in tools.verify("ranged://bucket/x.pth")] == ["ok"]
    assert traffic.most_in_flight >= 3
    assert len(traffic.sizes) <= 8
    assert sum(traffic.sizes) < 27e6


def test_a_warm_start_leaves_the_optimizer_in_the_store(traffic):
    model = torch.nn.Linear(300, 300)
    ckptreg.write({"model": model.state_dict(), "other": [torch.ones(2**21)]}, "ranged://b/x.pth")
    traffic.sizes.clear()
    ckptreg.load_weights(model, "ranged://b/x.pth")
    assert sum(traffic.sizes) < 2**20


def test_neighbouring_shards_come_in_a_few_requests(traffic, tmp_path):
    weights = {str(i): torch.full((2**16,), float(i)) for i in range(200)}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch 2.0 has no other call, and later ones deprecate it.
        dcp.save_state_dict(weights, dcp.FileSystemWriter(tmp_path), no_dist=True)
    for path in tmp_path.iterdir():
        store_at("ranged://b/sharded").write(path.name, [path.read_bytes()])
    traffic.sizes.clear()
    traffic.company = 1
    assert_same(dict(ckptreg.read("ranged://b/sharded")), weights)
    assert len(traffic.sizes) <= 20
    assert sum(traffic.sizes) < 1.1 * 200 * 2**18


def test_nothing_is_fetched_ahead_for_shards_that_are_read_out_of_order():
    traffic = Traffic()
    blob = RangedBlob("x", 2**30, lambda _, size: traffic.request(size, lambda: bytes(size)), 8)
    for start in reversed(range(0, 2**24, 2**20)):
        assert blob.next_window(start, 2**20, ahead=2**26).size == 2**20
    blob.close()
    assert traffic.sizes == [2**20] * 16


def test_a_file_that_is_replaced_during_the_download_is_not_called_damaged(traffic):
    store = store_at("ranged://bucket")
    store.write("a", [b"o" * 25 * 2**20])
    blob = store.open("a")
    store.write("a", [b"n" * 25 * 2**20 + b"!"])
    traffic.most_in_flight = 3
    with pytest.raises(ckptreg.NotFoundError, match="replaced"):
        list(blob.chunks(0, blob.size))
    blob.close()


def test_a_driver_with_one_connection_gets_one_request_at_a_time():
    traffic = Traffic()

    class File(AbstractBufferedFile):
        def _fetch_range(self, start, end):
            traffic.request(0, lambda: time.sleep(0.01))
            return self.fs.cat_file(self.path, start, end)

        def _upload_chunk(self, final=False):
            traffic.request(0, lambda: time.sleep(0.05))
            before = self.fs.cat_file(self.path) if self.offset else b""
            with MemoryFileSystem._open(self.fs, self.path, "wb") as file:
                file.write(before + self.buffer.getvalue())

    class OneConnection(MemoryFileSystem):
        protocol, store, pseudo_dirs = ("single", "ftp"), {}, [""]

        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(path.removeprefix("single://"))

        def _open(self, path, mode="rb", **options):
            return File(self, path, mode, cache_type="none")

    fsspec.register_implementation("single", OneConnection, clobber=True)
    store, data = store_at("single://bucket"), b"x" * 9 * 2**20
    store.write("a", [data])
    store.copy_file("a", "b")
    with ThreadPoolExecutor(2) as pool:
        blobs = [store.open("a"), store.open("b")]
        assert list(pool.map(lambda blob: blob.read(0, blob.size) == data, blobs)) == [True, True]
    assert traffic.most_in_flight == 1


def test_downloads_stay_within_their_budget_if_the_reader_is_slow():
    traffic = Traffic()
    blob = RangedBlob("x", 2**40, lambda _, size: traffic.request(size, lambda: bytes(size)), 3)
    next(chunks := blob.chunks(0, 2**30))
    time.sleep(0.05)
    next(chunks)
    blob.close()
    assert len(traffic.sizes) == 4


@pytest.mark.parametrize("seed", range(3))
def test_any_read_gives_the_right_bytes_whatever_was_expected(seed):
    chance = random.Random(seed)
    data = chance.randbytes(1021) * 20_000
    blob = RangedBlob("x", len(data), lambda offset, size: data[offset : offset + size], 2)

    def some_range():
        offset = chance.randrange(len(data))
        return offset, min(int(2 ** chance.uniform(0, 24)), len(data) - offset)

    for _ in range(8):
        blob.expect(ranges := sorted(some_range() for _ in range(4)))
        for offset, size in [*chance.sample(ranges, 3), some_range()]:
            assert blob.read(offset, size) == data[offset : offset + size]
    blob.close()


@pytest.mark.slow
def test_the_parts_of_an_upload_to_s3_go_out_together(s3, monkeypatch):
    traffic, real = Traffic(company=3), type(s3.fs).call_s3
    store = store_at("s3://runs/parts", s3.options)

    def call_s3(fs, method, **request):
        return traffic.request(len(request.get("Body", b"")), lambda: real(fs, method, **request))

    monkeypatch.setattr(type(s3.fs), "call_s3", call_s3)
    ckptreg.write(data := many_tensors(), "s3://runs/parts/x.pth", storage_options=s3.options)
    assert traffic.most_in_flight >= 3
    assert_same(torch.load(io.BytesIO(store.read("x.pth")), weights_only=True), data)


def test_connections_over_ssh_are_few_and_are_closed():
    connections = set()

    class LikeSftp(MemoryFileSystem):
        """Like fsspec's driver, it takes no option for caching, and never closes its client."""

        protocol, store, pseudo_dirs = ("sftp", "ssh"), {}, [""]

        def __init__(self):
            super().__init__()
            connections.add(token := object())
            self.client = SimpleNamespace(close=lambda: connections.remove(token))

        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(path.removeprefix("ssh://"))

    fsspec.register_implementation("ssh", LikeSftp, clobber=True)
    with ckptreg.Checkpointer("ssh://host/run", {"model": torch.nn.Linear(2, 2)}) as ckpt:
        for step in range(3):
            path = ckpt.save(step).path
        assert len(connections) == 2  # The lease has one of its own.
    ckptreg.load_weights(torch.nn.Linear(2, 2), path)
    LikeSftp.store.clear()  # Files in memory refer to their driver.
    del ckpt
    gc.collect()
    assert not connections
