"""Whatever the bytes, the reader gives data or a CheckpointError, at a bounded cost."""

import collections
import contextlib
import io
import pickle
import random
import signal
import struct
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch

import ckptreg
from support.faults import fork, outcome
from support.runs import network, train, training

pytestmark = pytest.mark.filterwarnings("ignore")


def zipped(pickled, compression=zipfile.ZIP_DEFLATED, **records):
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w", compression) as archive:
        archive.writestr("a/data.pkl", pickled)
        for name, data in {"0": bytes(2**16), **records}.items():
            archive.writestr(f"a/data/{name}", data)
    return stream.getvalue()


def text(value):
    return b"X" + struct.pack("<I", len(value)) + value


def tensor(size, stride, flags=b""):
    storage = b"(" + text(b"storage") + b"ctorch\nFloatStorage\n" + text(b"0") + text(b"cpu")
    shape = b"K\0J" + struct.pack("<i", size) + b"\x85K" + bytes([stride]) + b"\x85\x89N"
    return b"ctorch._utils\n_rebuild_tensor_v2\n(" + storage + b"K\1tQ" + shape + flags + b"tR"


def module(children):
    parts = text(b"_parameters") + b"}" + text(b"_buffers") + b"}" + text(b"_modules")
    return b"cm\nM\n)R}(" + parts + b"}(" + children + b"uub"


def nested(inner):
    return b"ctorch.storage\n_load_from_bytes\nB" + struct.pack("<I", len(inner)) + inner + b"\x85R"


def doubling(levels):
    return b"\x80\2N" + b"2\x86" * levels + b"."


def tar_header(size):
    return b"x".ljust(124, b"\0") + size.ljust(32, b"\0") + b"L".ljust(101, b"\0") + b"ustar"


NEGATED = b"}" + text(b"neg") + b"\x88s"
COLLIDING = b"".join(pickle.dumps(n * (2**61 - 1), 2)[2:-1] + b"N" for n in range(50_000))
BOMBS = {
    "length": lambda: b"\x80\4\x8e" + struct.pack("<Q", 2**40),
    "depth": lambda: b"\x80\2}N" + b"\x85" * 300_000 + b"Ns.",
    "sharing": lambda: doubling(60),
    "sharing, in nested files": lambda: b"\x80\2(" + nested(doubling(19)) * 2000 + b"l.",
    "instructions": lambda: zipped(b"\x80\2" + b"N0" * 7_000_000 + b"N."),
    "objects": lambda: zipped(b"\x80\2(" + b"}" * 3_900_000 + b"l."),
    "metadata": lambda: zipped(b"\x80\2" + text(bytes(10**8)) + b"."),
    "compression": lambda: zipped(b"\x80\2N.", big=bytes(2 * 10**8)),
    "repeated elements": lambda: zipped(b"\x80\2" + tensor(2**31 - 1, 0) + b"."),
    "negated views": lambda: zipped(b"\x80\2(" + tensor(2**14, 1, NEGATED) + b"2" * 10**5 + b"l."),
    "colliding keys": lambda: b"\x80\2}(" + COLLIDING + b"u.",
    "text as a list": lambda: b"\x80\2c__builtin__\nlist\n" + text(b"a" * 10**6) + b"\x85R.",
    "long module names": lambda: zipped(
        b"\x80\2"
        + module(
            text(b"n" * 10**6)
            + module(b"".join(text(b"%d" % n) + tensor(1, 1) for n in range(5000)))
        )
        + b"."
    ),
    "a tar header's size": lambda: tar_header(b"77777777777").ljust(1024, b"\0"),
    "a tar that loops": lambda: tar_header(b"-1000").ljust(1024, b"\0"),
    "a safetensors header": lambda: struct.pack("<Q", 2**32 - 1) + b"{}",
}
# These are within the limits, and must merely be cheap.
ODDITIES = {
    "memo index": lambda: b"\x80\2Nr\xff\xff\xff\xff.",
    "keys within keys": lambda: b"\x80\2" + b"}" * 60 + text(b"\\'\"") + b"Ns" * 60 + b".",
    "views": lambda: zipped(b"\x80\2(" + tensor(2**14, 1) + b"2" * 30_000 + b"l."),
}


def loaders(path):
    yield lambda: ckptreg.read(path)
    yield lambda: ckptreg.load_weights(network(), path)
    yield lambda: ckptreg.Checkpointer(path.parent / "run", training()).resume(path)


def capped(job):
    """The exit status of a job that may take 512 MB more memory and a minute of processor."""

    def limited():
        import resource

        used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + 2**29, used + 2**29))
        signal.setitimer(signal.ITIMER_VIRTUAL, 60)
        job()

    if sys.platform != "linux":
        pytest.skip("caps memory in Linux's way")
    training()  # Imports what an optimizer needs, outside the cap.
    return outcome(fork(limited))


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=pytest.mark.slow) if n == "instructions" else n for n in BOMBS]
)
def test_a_file_past_the_limits_is_refused_cheaply(name, tmp_path):
    def job():
        for load in loaders(path):
            with pytest.raises(ckptreg.CorruptCheckpointError, match="bomb.pth"):
                load()

    (path := tmp_path / "bomb.pth").write_bytes(BOMBS[name]())
    assert capped(job) == 0


@pytest.mark.parametrize("name", ODDITIES)
def test_an_odd_file_within_the_limits_is_cheap(name, tmp_path):
    (path := tmp_path / "odd.pth").write_bytes(ODDITIES[name]())
    assert capped(lambda: ckptreg.read(path)) == 0


def test_a_weight_tied_a_thousand_times_is_within_the_limits(tmp_path):
    weight = torch.randn(2**18)
    ckptreg.write({f"{n}.weight": weight for n in range(1000)}, tmp_path / "x.pth")
    assert torch.equal(ckptreg.read(tmp_path / "x.pth")["999.weight"], weight)


@pytest.mark.slow
def test_long_histories_are_within_the_limits(tmp_path):
    data = {"order": list(range(5_000_000)), "log": [{"loss": (0.5,)} for _ in range(300_000)]}
    torch.save(data, tmp_path / "x.pth")
    assert ckptreg.read(tmp_path / "x.pth") == data


def samples(directory):
    """Files of each format, each with a way to put an edit of its bytes back into a file."""
    dense = torch.eye(2)
    data = {
        "model": network().state_dict(),
        "epoch": 1,
        "module": torch.nn.Linear(1, 1),
        "numpy": [np.float32(1), np.ones((2, 2)), np.array(["a"]), collections.deque([{1}])],
        "kinds": [dense.to_sparse(), dense.to_sparse_csr(), (dense * 1j).conj()],
        "quantized": torch.quantize_per_channel(
            dense, dense[0] + 1, dense[0].long(), 0, torch.qint8
        ),
    }
    torch.save(data, directory / "old", _use_new_zipfile_serialization=False)
    torch.save(data, directory / "new")
    with ckptreg.Checkpointer(directory / "ours", train(training())) as ckpt:
        ours = ckpt.save(0).path
    header = b'{"w": {"dtype": "F32", "shape": [1, 2], "data_offsets": [0, 8]}}'
    yield struct.pack("<Q", len(header)) + header + bytes(8), bytes
    yield pickle.dumps(data["model"], 4), bytes
    yield (directory / "old").read_bytes(), bytes
    yield (directory / "new").read_bytes(), bytes
    for path in (directory / "new", ours):  # With fresh checksums, or few edits would get far.
        with zipfile.ZipFile(path) as archive:
            found = {n.partition("/")[2]: archive.read(n) for n in archive.namelist()}
        records = {n[5:]: record for n, record in found.items() if n.startswith("data/")}
        yield found["data.pkl"], lambda edit, r=records: zipped(edit, zipfile.ZIP_STORED, **r)


def mutated(data, chance):
    data = bytearray(data)
    for _ in range(chance.choice([1, 1, 2, 4])):
        at, other = chance.randrange(len(data)), chance.randrange(len(data))
        data[at : at + chance.choice([0, 1, 1, 1, 4])] = chance.choice(
            [chance.randbytes(1), bytes([data[at] ^ 1]), b"\xff", data[other : other + 6], b""]
        )
    return bytes(data)


@pytest.mark.parametrize("rounds", [15, pytest.param(400, marks=pytest.mark.slow)])
def test_fuzzed_files_give_data_or_a_checkpoint_error(rounds, tmp_path):
    def job():
        chance, path, read = random.Random(rounds), tmp_path / "fuzzed.pth", 0
        for data, wrap in seeds:
            for _ in range(rounds):
                path.unlink(missing_ok=True)
                path.write_bytes(wrap(mutated(data, chance)))
                for load in loaders(path):
                    with contextlib.suppress(ckptreg.CheckpointError):
                        load()
                        read += 1
        assert read > rounds // 4

    seeds = list(samples(tmp_path))
    assert capped(job) == 0
