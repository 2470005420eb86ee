"""Folders that are given where a checkpoint is expected, and the advice that they get."""

import runpy
import shlex
import sys
import zipfile

import pytest
import torch

import ckptreg


def follow(error, monkeypatch):
    """Run the command that ends the message."""
    module, *arguments = shlex.split(str(error).partition("python -m ")[2])
    monkeypatch.setattr(sys, "argv", [module, *arguments])
    runpy.run_module(module, run_name="__main__")


@pytest.mark.parametrize("source", ["my files", "my files/model", "my files/model/data.pkl"])
def test_a_checkpoint_that_was_unzipped(source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.save({"w": torch.arange(3)}, "model.tar")
    with zipfile.ZipFile("model.tar") as archive:
        archive.extractall("my files")
    with pytest.raises(ckptreg.ConfigError, match="unzipped") as caught:
        ckptreg.read(source)
    follow(caught.value, monkeypatch)
    assert ckptreg.read("weights.pth")["w"].tolist() == [0, 1, 2]
