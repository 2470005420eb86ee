"""What is saved can be read back. Anything else fails as a save, and costs no checkpoint."""

import collections
import random
import zipfile

import pytest
import torch

import ckptreg
from ckptreg._formats import limits, readable, torch_zip
from ckptreg._formats.blob import Blob
from ckptreg._formats.encoding import Encoded
from support.runs import assert_same

pytestmark = pytest.mark.filterwarnings("ignore")


class Holder:
    def __init__(self, value):
        self.value = value

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


def freed():
    tensor = torch.ones(4)
    tensor.untyped_storage().resize_(0)
    return tensor


def padding_in(path):
    with zipfile.ZipFile(path) as archive:
        return sum(info.file_size for info in archive.infolist() if "padding" in info.filename)


REPEATED = {
    "text": lambda: ["prompt " * 20_000] * 1500,
    "bytes": lambda: [b"\xff" * 140_000] * 1500,
    "a size": lambda: [torch.Size([1] * 1000)] * 2500,
}


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=pytest.mark.slow) if n == "a size" else n for n in REPEATED]
)
def test_a_value_that_is_repeated_past_the_limits_is_padded_for_and_resumes(name, tmp_path):
    value, fresh = REPEATED[name](), Holder(None)
    with ckptreg.Checkpointer(tmp_path, {"queue": Holder(value)}) as checkpointer:
        path = checkpointer.save(1).path
    with ckptreg.Checkpointer(tmp_path, {"queue": fresh}) as checkpointer:
        checkpointer.resume()
    assert fresh.value == value
    assert 0 < padding_in(path) < 2**20
    assert len(torch.load(path, weights_only=False)["queue"]["value"]) == len(value)


REFUSED = {
    "64 axes": lambda: torch.ones([1] * 65),
    "same hash": lambda: {n * (2**61 - 1): n for n in range(300)},
    "unfold": lambda: ["x" * 2**20] * 40_000,
    "no memory": freed,
    "mkldnn": lambda: torch.ones(2, 2).to_mkldnn(),
    "index 7": lambda: torch.sparse_coo_tensor([[7]], [1.0], (2,), check_invariants=False),
}


@pytest.mark.parametrize("why", REFUSED)
def test_what_the_reader_would_refuse_fails_as_a_save(why, tmp_path):
    holder, plugins = Holder(1), [{"type": "keep_last", "n": 1}]
    message = rf"queue\['value'\] cannot be stored.*{why}"
    with ckptreg.Checkpointer(tmp_path, {"queue": holder}, plugins=plugins) as checkpointer:
        checkpointer.save(1)
        holder.value = REFUSED[why]()
        with pytest.raises(ckptreg.ConfigError, match=message):
            checkpointer.save(2)
    with pytest.raises(ckptreg.ConfigError, match=message):
        ckptreg.write({"queue": holder.state_dict()}, tmp_path / "other.pth")
    assert sorted(path.name for path in tmp_path.glob("*.pth")) == ["latest.pth", "step_1.pth"]
    assert ckptreg.read(tmp_path / "latest.pth")["queue"] == {"value": 1}


def test_nesting_and_integers_past_the_limits_are_refused_whoever_encodes_them():
    deep = []
    for _ in range(limits.MAX_DEPTH):
        deep = [deep]
    for value, why in [(deep, "nested"), (2**9000, "integer")]:
        with pytest.raises(ckptreg.ConfigError, match=why):
            Encoded({"x": value})


def test_every_dtype_comes_back_as_a_tensor_and_as_a_value(tmp_path):
    dtypes = {value for value in vars(torch).values() if isinstance(value, torch.dtype)}
    plain = {str(dtype): dtype for dtype in dtypes if not str(dtype).startswith("torch.q")}
    raw = torch.randint(2, (32,), dtype=torch.uint8)
    data = {name: raw.view(dtype) for name, dtype in plain.items()}
    if torch.__version__ < "2.1":
        with pytest.raises(ckptreg.ConfigError, match="no way to store torch.complex32"):
            ckptreg.write({"x": data.pop("torch.complex32")}, tmp_path / "x.pth")
    ckptreg.write({"tensors": data, "values": list(dtypes)}, tmp_path / "x.pth")
    loaded = ckptreg.read(tmp_path / "x.pth")
    assert loaded["values"] == list(dtypes)
    for name, tensor in loaded["tensors"].items():
        assert tensor.dtype == plain[name]
        assert torch.equal(tensor.view(torch.uint8), raw)


@pytest.mark.parametrize("name", ["qint8", "quint8", "qint32", "quint4x2", "quint2x4"])
def test_every_quantized_dtype_comes_back(name, tmp_path):
    values, dtype = torch.arange(16.0).view(2, 8) / 4, getattr(torch, name)
    zeros = torch.ones(2, dtype=torch.float32 if "x" in name else torch.int64)
    data = {
        "whole": torch.quantize_per_tensor(values, 0.5, 1, dtype),
        "rows": torch.quantize_per_channel(values, torch.ones(2), zeros, 0, dtype),
    }
    ckptreg.write(data, tmp_path / "x.pth")
    for key, tensor in ckptreg.read(tmp_path / "x.pth").items():
        assert (tensor.dtype, tensor.qscheme()) == (dtype, data[key].qscheme())
        assert_same(tensor.int_repr(), data[key].int_repr())


def random_value(chance, depth):
    atoms = [None, 1.5, 2**1900, "text", b"\xff" * 9, 1j, torch.Size([1] * 20), torch.float32]
    atoms += [torch.device("cuda", 1), torch.ones([1] * 6), torch.ones(2, dtype=torch.uint8)]
    atoms += [torch.ones([1] * 6, dtype=getattr(torch, "uint16", torch.int16))]
    if not depth or chance.random() < 0.2:
        return chance.choice(atoms)
    items = [random_value(chance, depth - 1) for _ in range(chance.randrange(3))] * 2
    kind = chance.choice([list, tuple, set, dict, collections.OrderedDict, collections.Counter])
    if kind is set:
        return set(range(len(items)))
    return kind(items) if kind in (list, tuple) else kind(dict(enumerate(items)))


def test_the_quick_count_never_allows_less_than_the_reader_spends():
    chance, whole = random.Random(0), limits.Budget(0)
    for _ in range(300):
        data = random_value(chance, chance.randrange(4))
        blob, left = Blob.of(b"".join(map(bytes, Encoded(data)))), limits.Budget(0)
        torch_zip.parse(blob, left)
        for name in ("values", "bytes"):  # With one less than the reader needs, it must not pass.
            short = limits.Budget(0)
            setattr(short, name, getattr(whole, name) - getattr(left, name) - 1)
            assert not readable.is_plainly_readable(data, 0, 0, short), (name, data)
        assert readable.is_plainly_readable(data, 0, 0, limits.Budget(0))
