"""The adapter leans on a few private names of mmengine's. These tests say when one has moved."""

import ast
from pathlib import Path

from mmengine.logging import HistoryBuffer
from mmengine.runner import checkpoint

from ckptreg.integrations.mmengine import _private
from support.runners import train
from support.runs import python


def private_attributes(path):
    return {
        node.attr
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Attribute) and node.attr[0] == "_" and node.attr[-1] != "_"
        if getattr(node.value, "id", None) != "self"
    }


def test_no_other_module_uses_one():
    for path in Path(_private.__file__).parent.glob("*.py"):
        assert path.name == "_private.py" or not private_attributes(path), path


def test_each_is_where_it_was(tmp_path):
    # Under the stock hook, so that the adapter has not set any of them itself.
    runner = train(tmp_path, by_epoch=False, epochs=1, stock=True)
    loop = runner.train_loop
    owners = [runner, loop, loop.dataloader.sampler, runner.message_hub, checkpoint, *runner.hooks]
    owners += [runner.model, runner.model.head.weight]
    used = private_attributes(Path(_private.__file__))
    owners.append(loop.dataloader_iterator)
    assert {name for name in used if not any(hasattr(owner, name) for owner in owners)} == set()
    _private.set_progress(loop, 7, 9)
    assert (runner.epoch, runner.iter) == (7, 9)
    values, counts = _private.stock_history(HistoryBuffer([0.5], [2]).__getstate__())
    assert (list(values), list(counts)) == ([0.5], [2])


def test_without_mmengine_the_error_names_the_extra():
    code = "import sys; sys.modules['mmengine'] = None; import ckptreg; ckptreg.MMEngineHook"
    assert "ckptreg[mmengine]" in python(code, check=False).stderr
