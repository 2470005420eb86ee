"""The manual's examples that start another framework."""

import re

import pytest

from support.runs import ROOT, assert_same, names


def run_example(page):
    text = (ROOT / "docs" / page).read_text(encoding="utf-8")
    (code,) = re.findall(r"(?s)<!-- run by make test-trainers -->\n```python\n(.*?)```", text)
    exec(compile(code, page, "exec"), variables := {"__name__": "example"})
    return variables


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_recipe_for_accelerate_resumes_bit_for_bit():
    train = run_example("folders.md")["train"]
    resumed, straight = train("accelerate_run", epochs=5), train("straight", epochs=5)
    assert_same(resumed.state_dict(), straight.state_dict())
    assert names("accelerate_run") == names("straight")
    assert {"model.safetensors", "optimizer.bin"} < {*names("accelerate_run/best")}


@pytest.mark.parametrize(
    ("page", "files"),
    [
        ("lightning.md", ["epoch_2.ckpt", "epoch_3.ckpt", "last.ckpt"]),
        ("transformers.md", ["checkpoint-4", "checkpoint-6"]),
    ],
)
def test_a_trainers_example_serves_the_first_start_and_a_requeue(page, files):
    for _ in range(2):
        run_example(page)
        assert names("run") == files
