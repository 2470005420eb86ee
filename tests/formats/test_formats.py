"""Files as people really save them load, whatever they are called."""

import argparse
import collections
import io
import os
import pathlib
import pickle
import struct
import sys
import tarfile
import types
import zipfile

import numpy as np
import pytest
import torch
from torch import nn

import ckptreg
from ckptreg._formats import sharded
from ckptreg._formats.tensors import memory_key
from support.faults import fork, outcome
from support.runs import assert_same, network, python, snapshot


def resaved(data, tmp_path, **options):
    path = tmp_path / "mödel [v2] (final).bin"
    torch.save(data, path, **options)
    return path


def assert_loads(source, path):
    target = network()
    assert ckptreg.load_weights(target, path, purpose="eval").coverage == 1
    assert_same(dict(target.state_dict()), dict(source.state_dict()))


FORMATS = [
    {"pickle_protocol": protocol, "_use_new_zipfile_serialization": zipped}
    for protocol in (1, 2, 3, 4, 5)
    for zipped in (True, False)
]


@pytest.mark.parametrize("options", FORMATS, ids=str)
def test_every_container_and_protocol(options, tmp_path):
    base = torch.arange(24.0).reshape(2, 3, 2, 2)
    tensors = {
        "parameter": nn.Parameter(torch.ones(2)),
        "view": base[1, :, 1:],
        "transposed": base.transpose(0, 2),
        "channels_last": base.contiguous(memory_format=torch.channels_last),
        "expanded": torch.ones(1).expand(3, 2),
        "empty": torch.empty(0, 3),
        "scalar": torch.tensor(3),
    }
    others = {
        "args": (argparse.Namespace(lr=0.1, out=pathlib.Path("/a/é")), {"lr": 0.1, "out": "/a/é"}),
        "windows": (pathlib.PureWindowsPath("C:/a/b"), "C:\\a\\b"),
        "numpy": (
            [np.float32(0.5), np.int8(-3), np.bool_(True), np.str_("é")],
            [0.5, -3, True, "é"],
        ),
        "array": (np.asfortranarray(np.arange(6).reshape(2, 3)), torch.arange(6).reshape(2, 3)),
        "big_endian": (np.arange(3, dtype=">f4"), torch.arange(3.0)),
        "strings": (np.array([["a", "bc"], ["d", ""]]), [["a", "bc"], ["d", ""]]),
        "objects": (np.array([None, {"a": 1}]), [None, {"a": 1}]),
        "defaultdict": (collections.defaultdict(float, a=1.0), {"a": 1.0}),
        "deque": (collections.deque([1, 2], 5), [1, 2]),
        "plain": ([b"", b"\xff", {1}, frozenset([2]), 2**80, -1.5, 1j, collections.Counter("aa")],)
        * 2,
        "torch": ([torch.bfloat16, torch.Size([1, 2]), torch.device("cuda", 1)],) * 2,
    }
    data = {**tensors, **{key: given for key, (given, _) in others.items()}}
    loaded = ckptreg.read(resaved(data, tmp_path, **options))
    assert_same(loaded, {**tensors, **{key: plain for key, (_, plain) in others.items()}})
    assert loaded["channels_last"].is_contiguous(memory_format=torch.channels_last)
    assert loaded["view"].untyped_storage().data_ptr() == loaded["transposed"].data_ptr()


DTYPES = sorted(
    {d for d in vars(torch).values() if isinstance(d, torch.dtype) and "qu" not in str(d)}
    - {torch.qint8, torch.qint32}
    - {getattr(torch, f"{sign}int{bits}", None) for sign in ("", "u") for bits in range(1, 8)},
    key=str,
)


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype_both_ways(dtype, tmp_path):
    if dtype == torch.complex32 and torch.__version__ < "2.3":
        pytest.skip("this torch cannot save it")
    raw = torch.randint(2, (32,), dtype=torch.uint8)
    ckptreg.write({"x": raw.view(dtype)}, tmp_path / "ours.pth")
    theirs = ckptreg.read(resaved({"x": raw.view(dtype)}, tmp_path))
    for loaded in (theirs["x"], torch.load(tmp_path / "ours.pth", weights_only=True)["x"]):
        assert loaded.dtype == dtype
        assert torch.equal(loaded.view(torch.uint8), raw)


@pytest.mark.filterwarnings("ignore")
def test_only_the_same_view_of_the_same_memory_has_the_same_key():
    weight = nn.Parameter(torch.ones(2, 2, dtype=torch.complex64))
    plain = weight.detach()
    assert memory_key(weight) == memory_key(plain) == memory_key(plain[:]) is not None
    views = [plain, plain.t(), plain[0], plain[1], plain.conj(), plain.view(torch.int64)]
    assert len({memory_key(tensor) for tensor in [*views, plain.clone()]}) == 7
    freed = torch.ones(4)[1:]
    freed.untyped_storage().resize_(0)
    unknown = [
        freed,
        torch.ones(0),
        torch.ones(4, device="meta")[1:],
        torch.eye(2).to_sparse(),
        torch.quantize_per_tensor(torch.ones(2), 1.0, 0, torch.qint8),
        plain.as_subclass(type("Subclass", (torch.Tensor,), {})),
    ]
    assert [memory_key(tensor) for tensor in unknown] == [None] * 6


def test_tensors_on_a_device_without_pointers_are_not_taken_for_tied(tmp_path):
    def job():  # In a process of its own, since the backend cannot be started twice.
        backend.init()
        rows = torch.arange(12.0).view(4, 3)
        first, second = rows[:2].to("lazy"), rows[2:].to("lazy")
        ckptreg.write({"a": first, "b": second, "c": first[1], "d": second[1]}, tmp_path / "x.pth")
        expected = {"a": rows[:2], "b": rows[2:], "c": rows[1], "d": rows[3]}
        assert_same(ckptreg.read(tmp_path / "x.pth"), expected)

    backend = pytest.importorskip("torch._lazy.ts_backend")
    assert outcome(fork(job)) == 0


def test_sparse_and_quantized_tensors_both_ways(tmp_path):
    dense = torch.tensor([[0.0, 1], [2, 0]])
    data = {
        "coo": dense.to_sparse(),
        "csr": dense.to_sparse_csr(),
        "per_tensor": torch.quantize_per_tensor(dense, 0.5, 1, torch.quint8),
        "per_channel": torch.quantize_per_channel(
            dense, torch.tensor([0.5, 1]), torch.tensor([0, 1]), 0, torch.qint8
        ),
    }
    ckptreg.write(data, tmp_path / "ours.pth")
    for loaded in (
        ckptreg.read(resaved(data, tmp_path)),
        ckptreg.read(tmp_path / "ours.pth"),
        torch.load(tmp_path / "ours.pth", weights_only=False),
    ):
        for key, value in loaded.items():
            assert (value.layout, value.dtype) == (data[key].layout, data[key].dtype)
            assert torch.equal(
                value.dequantize() if value.is_quantized else value.to_dense(), dense
            )


@pytest.mark.parametrize(
    "nest",
    [
        lambda w: w,
        lambda w: {"model": w, "model_ema": network().state_dict(), "best": torch.tensor(1.0)},
        lambda w: {"state_dict": w, "ema_state_dict": network().state_dict()},
        lambda w: {"net": w, "rng": torch.get_rng_state(), "criterion": nn.MSELoss()},
        lambda w: {
            "model_state_dict": w,
            "model": "resnet",
            "opt": {"state": {}, "param_groups": []},
        },
        lambda w: {"model": {"state_dict": w}},
        lambda w: {"student": w, "epoch": 3},
        lambda w: (w, 3),
        lambda w: {f"module.{key}": value for key, value in w.items()},
        lambda w: {f"module._orig_mod.{key}": value for key, value in w.items()},
        lambda w: {f"_orig_mod.module.module.{key}": value for key, value in w.items()},
    ],
)
def test_weights_are_found_wherever_they_usually_are(nest, tmp_path):
    source = network()
    assert_loads(source, resaved(nest(source.state_dict()), tmp_path))


def test_a_real_ambiguity_lists_the_choices_and_key_picks_one(tmp_path):
    weights = {"G": network().state_dict(), "ema": {"G": network().state_dict()}}
    path, model = resaved(weights, tmp_path), network()
    with pytest.raises(ckptreg.ConfigError, match=r"'G', 'ema.G'. Choose with key="):
        ckptreg.load_weights(model, path)
    with pytest.raises(ckptreg.ConfigError, match="Did you mean 'ema.G'"):
        ckptreg.load_weights(model, path, key="ema.g")
    ckptreg.load_weights(model, path, key="ema.G")
    assert_same(model.state_dict(), weights["ema"]["G"])


def test_safetensors(tmp_path):
    safetensors = pytest.importorskip("safetensors.torch")
    source = network().to(torch.bfloat16)
    safetensors.save_file(source.state_dict(), tmp_path / "x.pth", {"format": "pt"})
    assert_same(ckptreg.read(tmp_path / "x.pth"), dict(source.state_dict()))


class Scripted(nn.Sequential):
    def __init__(self):
        super().__init__(*network())
        self.table = torch.ones(3)  # Neither a parameter nor a buffer.

    def forward(self, x):
        for layer in self:
            x = layer(x)
        return x * self.table[0]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("how", ["script", "trace"])
def test_torchscript(how, tmp_path):
    source = Scripted().eval()
    archive = (
        torch.jit.script(source) if how == "script" else torch.jit.trace(source, torch.ones(2, 3))
    )
    torch.jit.save(archive, str(tmp_path / "x.pt"))
    assert_loads(source, tmp_path / "x.pt")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("options", FORMATS[:4], ids=str)
@pytest.mark.parametrize("wrap", [lambda m: m, lambda m: {"model": nn.DataParallel(m).cpu()}])
def test_a_whole_module_whose_class_is_absent(wrap, options, tmp_path, monkeypatch):
    package = types.ModuleType("gone")
    package.Net = type("Net", (nn.Sequential,), {"__module__": "gone"})
    source = package.Net(*network())
    source.register_buffer("scratch", torch.ones(1), persistent=False)
    source.myself = [source]
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "gone", package)
        path = resaved(wrap(source), tmp_path, **options)
    assert_loads(source, path)


def test_a_plain_pickle(tmp_path):
    source = network()
    arrays = {key: value.numpy() for key, value in source.state_dict().items()}
    for data, protocol in [(source.state_dict(), 4), ({"model": arrays}, 0), (arrays, 5)]:
        (tmp_path / "x.pkl").write_bytes(pickle.dumps(data, protocol))
        assert_loads(source, tmp_path / "x.pkl")


def rezipped(path, edit=lambda name, data: data):
    with zipfile.ZipFile(path) as old:
        records = {name: edit(name, old.read(name)) for name in old.namelist()}
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as new:
        for name, data in records.items():
            new.writestr(name, data)
    return path


def test_a_file_saved_on_a_gpu_and_compressed_afterwards(tmp_path):
    def on_gpu(name, data):
        assert name.endswith("data.pkl") == (b"X\3\0\0\0cpu" in data)
        return data.replace(b"X\3\0\0\0cpu", b"X\6\0\0\0cuda:3")

    source = network()
    assert_loads(source, rezipped(resaved(source.state_dict(), tmp_path), on_gpu))


def test_our_own_file_after_other_tools_have_rewritten_it(tmp_path):
    source = network()
    with ckptreg.Checkpointer(tmp_path, {"model": source}) as ckpt:
        path = ckpt.save(0).path
    assert_loads(source, resaved(torch.load(path, weights_only=True), tmp_path))
    assert_loads(source, rezipped(path))


def test_a_file_saved_with_checksums_off_is_not_taken_for_damaged(tmp_path):
    if not hasattr(torch.serialization, "set_crc32_options"):
        pytest.skip("this torch always writes checksums")
    source = network()
    torch.serialization.set_crc32_options(False)
    try:
        path = resaved(source.state_dict(), tmp_path)
    finally:
        torch.serialization.set_crc32_options(True)
    assert_loads(source, path)


def old_string(data):
    return b"U" + bytes([len(data)]) + data


def test_a_python_2_file_from_a_gpu(tmp_path):
    """Byte strings, an OrderedDict made from a list, a CUDA storage, and a numpy scalar."""
    storage = b"(" + old_string(b"storage") + b"ctorch.cuda\nFloatStorage\n" + old_string(b"94")
    storage += old_string(b"cuda:0") + b"\x8a\1\2NtQ"
    tensor = b"ctorch._utils\n_rebuild_tensor\n(" + storage + b"K\0K\2\x85K\1\x85tR"
    weights = b"ccollections\nOrderedDict\n]](" + old_string(b"bias") + tensor + b"ea\x85R"
    dtype = b"cnumpy\ndtype\n" + old_string(b"f8") + b"K\0K\1\x87R(K\3" + old_string(b"<") + b"tb"
    best = (
        b"cnumpy.core.multiarray\nscalar\n" + dtype + old_string(struct.pack("<d", 0.9)) + b"\x86R"
    )
    body = (
        b"\x80\2}(" + old_string(b"state_dict") + weights + old_string("é".encode()) + best + b"u."
    )
    head = b"".join(pickle.dumps(value, 2) for value in (0x1950A86A20F9469CFC6C, 1001, {}))
    tail = b"\x80\2]" + old_string(b"94") + b"a." + struct.pack("<q2f", 2, 1.5, 2.5)
    (tmp_path / "x.pth").write_bytes(head + body + tail)
    expected = {"state_dict": {"bias": torch.tensor([1.5, 2.5])}, "é": 0.9}
    assert_same(ckptreg.read(tmp_path / "x.pth"), expected)


@pytest.mark.filterwarnings("ignore")
def test_the_tar_format_of_the_first_torchvision_models(tmp_path):
    def dumps(*values):
        return b"".join(pickle.dumps(value, 2) for value in values)

    data = struct.pack("<q4f", 4, 1, 2, 3, 4)
    parameter = b"ctorch.nn.parameter\nParameter\n" + old_string(b"8") + b"Q\x85R"
    members = {
        "storages": dumps(1, (7, "cpu", torch.FloatStorage)) + data + dumps([]),
        "tensors": dumps(1, (8, 7, None)) + struct.pack("<i4x5q", 2, 2, 2, 1, 2, 0),
        "pickle": b"\x80\2}" + old_string(b"weight") + parameter + b"s.",
    }
    with tarfile.open(tmp_path / "x.pth", "w", format=tarfile.PAX_FORMAT) as archive:
        for name, content in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    expected = {"weight": torch.tensor([[1.0, 3], [2, 4]])}
    assert_same(ckptreg.read(tmp_path / "x.pth"), expected)
    assert_same(torch.load(tmp_path / "x.pth", weights_only=False), expected)


@pytest.mark.parametrize("options", FORMATS[2:4], ids=str)
def test_no_code_from_a_file_runs(options, tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    source = network()
    path = resaved({"model": source.state_dict(), "trap": Trap()}, tmp_path, **options)
    assert_loads(source, path)
    trap = ckptreg.read(path)["trap"]
    assert isinstance(trap, ckptreg.Inert)
    assert (trap.name.rpartition(".")[2], trap["args"]) == ("mkdir", [str(tmp_path / "ran")])
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (lambda good: b"", "is empty"),
        (lambda good: good[: len(good) // 2], "cut short"),
        (lambda good: bytes(len(good)), "zeros"),
        (lambda good: b"\n<!DOCTYPE html><title>Sign in</title>", "HTML"),
        (lambda good: b"version https://git-lfs.github.com/spec/v1\noid sha256:4d", "git lfs pull"),
        (lambda good: b'{"weight_map": {}}', "JSON"),
        (lambda good: b"\x1f\x8b\x08" + good, "Unpack"),
        (lambda good: b"Not Found", "not a checkpoint"),
    ],
)
def test_what_is_not_a_checkpoint_is_named_for_what_it_is(content, cause, tmp_path):
    state = {"model": network()}
    path, before = resaved(network().state_dict(), tmp_path), snapshot(state)
    path.write_bytes(content(path.read_bytes()))
    with pytest.raises(ckptreg.CorruptCheckpointError, match=cause) as caught:
        ckptreg.load_weights(state["model"], path)
    assert str(path) in str(caught.value)
    assert_same(snapshot(state), before)


def test_a_missing_file_and_a_directory(tmp_path):
    with pytest.raises(FileNotFoundError, match="absent.pth") as caught:
        ckptreg.read(tmp_path / "absent.pth")
    assert isinstance(caught.value, ckptreg.CheckpointError)
    (tmp_path / "model.pth").touch()
    with pytest.raises(ckptreg.CheckpointError, match="is a directory.*'model.pth'"):
        ckptreg.read(tmp_path)


def test_nothing_that_was_read_depends_on_the_file(tmp_path):
    ckptreg.write({"x": torch.ones(2**20)}, tmp_path / "x.pth")
    loaded = ckptreg.read(tmp_path / "x.pth")
    (tmp_path / "x.pth").write_bytes(b"")
    assert loaded["x"].sum() == 2**20


def sharded_folder(folder, count, *, spare=0, repeat=False):
    """A tensor of ones, in shards that are compressed and have `spare` bytes after their pickle."""
    plain, packed = io.BytesIO(), io.BytesIO()
    torch.save(torch.ones(1), plain)
    with zipfile.ZipFile(plain) as old, zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as new:
        for name in old.namelist():
            new.writestr(name, old.read(name) + bytes(spare if name.endswith("data.pkl") else 0))
    shard = packed.getvalue()
    (folder / "0.distcp").write_bytes(shard * (1 if repeat else count))
    step = 0 if repeat else len(shard)
    shards = [((i,), (1,), "0.distcp", i * step, len(shard)) for i in range(count)]
    torch.save({"x": sharded.table("float32", (count,), shards)}, folder / sharded.MANIFEST)
    return folder


@pytest.mark.parametrize("repeat", [False, True])
def test_the_shards_of_a_checkpoint_share_its_limits(tmp_path, repeat):
    assert ckptreg.read(sharded_folder(tmp_path, 5, repeat=repeat))["x"].sum() == 5
    with pytest.raises(ckptreg.CorruptCheckpointError, match="past the reader's limits"):
        ckptreg.read(sharded_folder(tmp_path, 5, spare=2**22, repeat=repeat))


def test_a_shard_that_is_read_again_is_not_counted_again(tmp_path):
    class Twice:
        @ckptreg.hookimpl
        def remap_keys(self, weights):
            weights.put("y", weights["x"] + 1, "one more")

    folder = sharded_folder(tmp_path, 3, spare=2**22)
    weights, _ = ckptreg.read_weights(folder, plugins=[Twice()])
    assert (weights["x"].sum(), weights["y"].sum()) == (3, 6)


def test_importing_ckptreg_imports_neither_torch_nor_a_plugin():
    code = "import sys, ckptreg; print(*sorted({m.split('.')[0] for m in sys.modules}))"
    imported = set(python(code).stdout.split())
    assert "ckptreg" in imported
    assert not imported & {"torch", "numpy", "mmengine", "mmcv", "ckptreg_swin", "fsspec"}


def test_a_file_cut_short_is_damaged_also_while_the_caller_handles_another_error(tmp_path):
    (tmp_path / "x.pth").write_bytes(b"PK")
    try:
        ckptreg.read(tmp_path / "absent.pth")
    except FileNotFoundError:
        with pytest.raises(ckptreg.CorruptCheckpointError, match="cut short"):
            ckptreg.read(tmp_path / "x.pth")
