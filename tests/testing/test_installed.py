"""The example package and a broken one, installed by pip and used from new interpreters."""

import os
import subprocess
import sys
import textwrap

import pytest

from support.runs import ROOT, python

EXAMPLE = ROOT / "examples" / "ckptreg-mirror"
BROKEN = """
[build-system]
requires = ["hatchling"]
build-backend = "hatchling.build"

[project]
name = "broken-plugin"
version = "1"
entry-points."ckptreg.plugins".broken = "broken_plugin:Broken"
"""


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """The environment variables under which both are installed."""
    broken, target = tmp_path_factory.mktemp("broken"), tmp_path_factory.mktemp("site")
    (broken / "pyproject.toml").write_text(BROKEN)
    (broken / "broken_plugin").mkdir()
    (broken / "broken_plugin" / "__init__.py").write_text("import a_dependency_that_is_missing")
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--disable-pip-version-check"]
    command = [sys.executable, "-m", "pip", "install", *offline, "--target", target]
    subprocess.run([*command, EXAMPLE, broken], check=True)
    return {"PYTHONPATH": str(target)}


def test_it_is_used_by_name_and_imported_only_when_listed(installed, tmp_path):
    (tmp_path / "policy.toml").write_text(
        '[[plugins]]\ntype = "mirror"\nto = "from_toml"\nmetric = "accuracy"\n'
    )
    python(
        """
        import sys, pytest, torch, ckptreg

        def train(directory, plugins):
            state = {"model": torch.nn.Linear(1, 1)}
            with ckptreg.Checkpointer(directory, state, plugins=plugins) as checkpointer:
                for step, accuracy in enumerate([1, 3, 2]):
                    checkpointer.save(step, {"accuracy": accuracy})

        train("unlisted", ["xclip"])
        with pytest.raises(ckptreg.ConfigError, match="Did you mean 'mirror'"):
            train("mistyped", ["miror"])
        assert "ckptreg_mirror" not in sys.modules

        with pytest.raises(ckptreg.PluginError, match="'broken'.*a_dependency_that_is_missing"):
            train("broken", ["broken"])

        train("a", [{"type": "mirror", "to": "from_python", "metric": "accuracy"}])
        train("b", ckptreg.read_policy("policy.toml"))
        assert "ckptreg_mirror" in sys.modules
        """,
        env=installed,
        cwd=tmp_path,
    )
    for folder in ("from_python", "from_toml"):
        assert sorted(p.name for p in tmp_path.glob(f"{folder}/*/*")) == [
            "step_0.pth",
            "step_1.pth",
        ]


@pytest.mark.slow
def test_it_is_used_by_name_in_an_mmengine_config(installed, tmp_path):
    config = """
        work_dir = "run"
        train_cfg = dict(by_epoch=True, max_epochs=3)
        val_cfg = dict()
        optim_wrapper = dict(optimizer=dict(type="SGD", lr=0.1))
        mirror = dict(type="mirror", to="copies", metric="accuracy")
        default_hooks = dict(
            checkpoint=dict(type="ckptreg.MMEngineHook", interval=1, plugins=[mirror])
        )
    """
    (tmp_path / "config.py").write_text(textwrap.dedent(config))
    python(
        """
        import torch
        from mmengine import Config
        from mmengine.evaluator import BaseMetric
        from mmengine.model import BaseModel
        from mmengine.runner import Runner

        class Model(BaseModel):
            def __init__(self):
                super().__init__()
                self.layer = torch.nn.Linear(1, 1)

            def forward(self, x, mode):
                return {"loss": self.layer(x).mean()} if mode == "loss" else list(x)

        class Scripted(BaseMetric):
            scores = iter([1.0, 3.0, 2.0])

            def process(self, batch, outputs):
                self.results.append(0)

            def compute_metrics(self, results):
                return {"accuracy": next(self.scores)}

        config = Config.fromfile("config.py").to_dict()
        del config["mirror"]
        data = torch.utils.data.DataLoader([{"x": torch.ones(1)}])
        loaders = {"train_dataloader": data, "val_dataloader": data}
        Runner(Model(), val_evaluator=[Scripted()], **loaders, **config).train()
        """,
        env=installed,
        cwd=tmp_path,
    )
    assert sorted(p.name for p in tmp_path.glob("copies/*/*")) == ["step_1.pth", "step_2.pth"]


@pytest.mark.slow
def test_its_own_tests_pass(installed):
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", EXAMPLE]
    subprocess.run(command, check=True, env={**os.environ, **installed})
