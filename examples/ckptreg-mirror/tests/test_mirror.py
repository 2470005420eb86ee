import pytest
import torch

import ckptreg
from ckptreg.testing import check_plugin, simulate


@pytest.fixture
def mirror(tmp_path):
    return {"type": "mirror", "to": tmp_path / "mirror", "metric": "loss", "mode": "min"}


def train(directory, plugin, losses, late=False):
    model = torch.nn.Linear(1, 1)
    with ckptreg.Checkpointer(directory, {"model": model}, plugins=[plugin]) as checkpointer:
        for step, loss in enumerate(losses, checkpointer.resume().next_step):
            torch.nn.init.constant_(model.bias, step)
            checkpointer.save(step, None if late else {"loss": loss})
            if late:
                checkpointer.record_metrics(step, {"loss": loss})


def copies(mirror):
    return sorted(sorted(p.name for p in folder.iterdir()) for folder in mirror["to"].iterdir())


def test_it_conforms(mirror):
    check_plugin(mirror)


def test_the_best_outlives_retention(mirror):
    plugins = [mirror, {"type": "keep_last", "n": 1}]
    assert simulate(plugins, range(4), {"loss": [3, 1, 2, 2]}).kept == [1, 3]


@pytest.mark.parametrize("late", [False, True])
def test_each_best_is_copied_and_can_be_resumed(mirror, late, tmp_path):
    train(tmp_path / "run", mirror, [3, 4, 1, 1], late)
    assert copies(mirror) == [["step_0.pth", "step_2.pth"]]
    model, (copy,) = torch.nn.Linear(1, 1), mirror["to"].glob("*/step_2.pth")
    with ckptreg.Checkpointer(tmp_path / "elsewhere", {"model": model}) as checkpointer:
        assert checkpointer.resume(copy).next_step == 3
    assert model.bias.item() == 2


def test_a_resumed_run_keeps_its_folder_and_another_gets_its_own(mirror, tmp_path):
    train(tmp_path / "a", mirror, [3])
    train(tmp_path / "a", mirror, [4, 2])
    train(tmp_path / "b", mirror, [5])
    assert copies(mirror) == [["step_0.pth"], ["step_0.pth", "step_2.pth"]]


def test_a_copy_that_failed_is_made_up_for(mirror, tmp_path):
    mirror["to"].write_text("in the way")
    with pytest.raises(ckptreg.StorageError):
        train(tmp_path / "run", mirror, [1])
    mirror["to"].unlink()
    train(tmp_path / "run", mirror, [2])
    assert copies(mirror) == [["step_0.pth"]]


def test_a_stored_folder_cannot_lead_elsewhere(mirror):
    from ckptreg_mirror import Mirror

    with pytest.raises(ValueError, match="not the name"):
        Mirror(mirror["to"], "loss").load_state_dict({"folder": "../other"})


def test_a_whole_run_is_mirrored_with_late_scores_and_deletions(tmp_path):
    run, copy = tmp_path / "run", tmp_path / "copy"
    plugins = [{"type": "mirror_run", "to": copy}, {"type": "keep_last", "n": 2}]
    with ckptreg.Checkpointer(run, {"model": torch.nn.Linear(1, 1)}, plugins=plugins) as ckpt:
        for step in range(3):
            ckpt.save(step)
        ckptreg.record_metrics(run, 1, {"loss": 0.5})
    assert sorted(path.name for path in copy.glob("*.pth")) == ["step_1.pth", "step_2.pth"]
    assert [path.read_text() for path in sorted(copy.glob("*.json"))] == ['{"loss": 0.5}', "{}"]


def test_a_frameworks_folder_is_refused_and_not_copied_in_part(tmp_path):
    plugins = [{"type": "mirror_run", "to": tmp_path / "copy"}]
    ckpt = ckptreg.Checkpointer(tmp_path / "run", {}, plugins=plugins)
    with ckpt, pytest.raises(Exception, match="cannot copy"), ckpt.save_folder(0) as folder:
        (folder / "weights.bin").write_bytes(b"weights")
    assert (tmp_path / "run/step_0.pth/weights.bin").exists()
    assert not (tmp_path / "copy").exists()
