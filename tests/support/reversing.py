"""A policy run backwards, by the path that users take."""

import tempfile
import warnings

import ckptreg
from ckptreg import tools


def reverse_weights(weights, plugins):
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The plugins changed nothing")
        ckptreg.write(weights, f"{folder}/in.pth")
        tools.convert(f"{folder}/in.pth", f"{folder}/out.pth", plugins=plugins, reverse=True)
        return ckptreg.read(f"{folder}/out.pth")
