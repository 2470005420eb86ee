"""The peak memory of a conversion and of a load, each in a process of its own."""

import re
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import ckptreg
from ckptreg import tools
from support.ranks import on_ranks

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")]
LAYERS, WIDTH = 10, 3072  # 378 MB in all.


class Transpose:
    @ckptreg.hookimpl
    def remap_keys(self, weights):
        for key in weights:
            weights.put(key, weights[key].T.contiguous(), "transposed")


def network(dtype=torch.float32):
    layers = (nn.Linear(WIDTH, WIDTH, False, "meta", dtype) for _ in range(LAYERS))
    return nn.Sequential(*layers)


JOBS = {
    "file": lambda a: tools.convert(a, f"{a}.safetensors"),
    "cast": lambda a: tools.convert(a, f"{a}.pth", dtype="float16"),
    "plugin": lambda a: tools.convert(a, f"{a}-out/", plugins=[Transpose()], config=f"{a}.json"),
    "load": lambda a: ckptreg.load_weights(network(), a),
    "load as half": lambda a: ckptreg.load_weights(network(torch.float16), a),
}


def peak_growth(rank, job, source):
    def read(field):
        return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024

    before = read("VmRSS")
    JOBS[job](source)
    return read("VmHWM") - before


@pytest.mark.parametrize(
    ("job", "share"),
    [("file", 0.25), ("cast", 0.5), ("plugin", 0.5), ("load", 1.2), ("load as half", 0.9)],
)
def test_peak_memory(tmp_path, job, share):
    torch.save({f"{i}.weight": torch.ones(WIDTH, WIDTH) for i in range(LAYERS)}, "a")
    Path("a.json").write_text("{}")
    (growth,) = on_ranks(1, peak_growth, job, tmp_path / "a")
    print(job, growth / Path("a").stat().st_size)
    assert growth < share * Path("a").stat().st_size
