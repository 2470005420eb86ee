"""Each way of installing gives a working package, in a new environment outside the checkout."""

import os
import re
import subprocess
import sys

import pytest

from support.runs import ROOT

pytestmark = [pytest.mark.install, pytest.mark.timeout(1200)]


def call(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("form", ["wheel", "sdist", "git"])
def test_the_readmes_examples_and_the_command_line_run(form, tmp_path):
    folder, source = tmp_path, f"git+{ROOT.as_uri()}"
    if form != "git":
        call(sys.executable, "-m", "build", "-n", f"--{form}", "-o", folder, ROOT, cwd=folder)
        (source,) = folder.glob("ckptreg-*")
    call(sys.executable, "-m", "venv", "environment", cwd=folder)
    tools = folder / "environment" / "bin"
    call(tools / "pip", "install", "-c", ROOT / "requirements" / "torch.txt", source, cwd=folder)

    blocks = re.findall(r"(?s)```python\n(.*?)```", (ROOT / "README.md").read_text("utf-8"))
    (folder / "example.py").write_text("\n".join(blocks), "utf-8")
    call(tools / "python", "example.py", cwd=folder)
    assert "step_13.pth" in call(tools / "ckptreg", "ls", "runs/a", cwd=folder)
    assert "vificlip" in call(tools / "python", "-m", "ckptreg", "plugins", cwd=folder)

    check = """if True:
        import importlib.resources, importlib.util, ckptreg
        assert not any(map(importlib.util.find_spec, ["numpy", "mmengine", "mmcv"]))
        for name in ["swin", "ovsegmentor", "softgroup", "xclip"]:
            importlib.import_module(f"ckptreg_{name}.compat")
            assert importlib.resources.files(f"ckptreg_{name}").joinpath("py.typed").is_file()
        print(ckptreg.__file__)
    """
    assert str(folder) in call(tools / "python", "-c", check, cwd=folder)
