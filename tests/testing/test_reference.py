import ast
import inspect
import re

import pytest

import ckptreg
from ckptreg import hookspecs
from ckptreg.testing._trials import TRIALS
from support.runs import ROOT

PAGE = (ROOT / "docs" / "plugins.md").read_text()


def section(title):
    return re.search(rf"^#+ {title}\n(.*?)(?=^#+ |\Z)", PAGE, re.S | re.M)[1]


def functions(source):
    return [
        (node.name, ast.unparse(node.args), ast.unparse(node.returns), ast.get_docstring(node))
        for node in ast.parse(source).body
        if isinstance(node, ast.FunctionDef)
    ]


def test_the_hook_reference_equals_the_specs():
    block = re.search(r"```python\n(.*?)```", section("The hooks"), re.S)[1]
    assert functions(block) == functions(inspect.getsource(hookspecs)) != []


@pytest.mark.parametrize("name", ["Weights", "History", "ResumePlan", "Layout", "Track"])
def test_each_member_is_described(name):
    kind = getattr(ckptreg, name)
    members = {*vars(kind), *getattr(kind, "__dataclass_fields__", ())}
    quoted = set(re.findall(r"`(\w+)", section(name)))
    assert {member for member in members if not member.startswith("_")} <= quoted


def test_the_rules_are_those_that_are_checked():
    assert re.findall(r"^- (.*)", section("Check it"), re.M) == list(TRIALS)
