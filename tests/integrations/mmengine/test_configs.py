"""Everything in `configs/` runs."""

import runpy
import signal

import pytest

import ckptreg
from support.runners import files
from support.runs import ROOT, assert_same, python, training

CONFIGS = ROOT / "configs"
KEPT = {
    "softgroup": [1, 2, 4, 8, 12],
    "ovsegmentor": [10, 12],
    "swin": range(1, 13),
    "xclip": range(1, 13),
    "vificlip": range(1, 13),
}


def command(config, work_dir, *options):
    arguments = [str(CONFIGS / f"{config}.py"), "--work-dir", str(work_dir)]
    main = runpy.run_path(str(CONFIGS / "train.py"))["main"]
    main([*arguments, "--cfg-options", *options] if options else arguments)


@pytest.fixture(autouse=True)
def _no_gpu(monkeypatch):
    """As the command itself would set it, but undone afterwards."""
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


@pytest.mark.parametrize(
    "policy", [pytest.param(p, marks=[] if p == "softgroup" else pytest.mark.slow) for p in KEPT]
)
def test_each_policy_trains(tmp_path, policy):
    command(policy, tmp_path)
    numbered = {name for name in files(tmp_path) if name.startswith("epoch_")}
    assert numbered == {f"epoch_{epoch}.pth" for epoch in KEPT[policy]}
    has_best = any(name.startswith("best_toy_accuracy_") for name in files(tmp_path))
    assert has_best == (policy in ("ovsegmentor", "xclip", "vificlip"))


@pytest.mark.parametrize("policy", KEPT)
def test_each_policy_file_saves_and_resumes(tmp_path, policy):
    plugins = ckptreg.read_policy(CONFIGS / f"policies/{policy}.toml")
    assert [plugin["type"] for plugin in plugins] == [policy]
    with ckptreg.Checkpointer(tmp_path, training(), plugins=plugins) as checkpointer:
        checkpointer.save(1, {"accuracy": 1.0, "miou": 1.0})
        assert checkpointer.resume().next_step == 2


@pytest.mark.slow
def test_mmsegmentation_fine_tunes_an_official_swin_stops_and_resumes(tmp_path, capsys):
    pytest.importorskip("mmseg")
    command("mmseg_swin", tmp_path / "unbroken")
    report = capsys.readouterr().out
    assert "official.pth" in report
    assert "transformed" in report
    stop = ["default_hooks.witness.type=mmengine.Witness"]
    stop += ["default_hooks.witness.stop=6", f"default_hooks.witness.signal={signal.SIGTERM:d}"]
    with pytest.raises(ckptreg.Preempted):
        command("mmseg_swin", tmp_path / "run", *stop)
    script = "import runpy, sys; del sys.argv[0]; runpy.run_path(sys.argv[0], run_name='__main__')"
    arguments = CONFIGS / "train.py", CONFIGS / "mmseg_swin.py", "--work-dir", tmp_path / "run"
    # As many threads as here, since their number decides the order of a sum.
    resumed = python(script, *arguments, env={"OMP_NUM_THREADS": "1"})
    assert "resumed epoch: 0, iter: 6" in resumed.stdout
    ends = [ckptreg.read(tmp_path / run / "iter_16.pth") for run in ("run", "unbroken")]
    assert_same(ends[0]["state_dict"], ends[1]["state_dict"])
