"""Tests inject faults at the system's calls and at public seams, so they outlive a refactoring."""

import ast
import re

import pytest

from support.runs import TESTS

PRIVATE = re.compile(r"(^|\.)_(?!_)")
PATCHERS = {"setattr", "delattr", "setitem", "delitem", "patch", "object", "dict"}


def private_patches(source):
    """The lines that replace a private name, or anything in a private module."""
    nodes = list(ast.walk(ast.parse(source)))
    imported = {}
    for node in nodes:
        if isinstance(node, ast.ImportFrom):
            imported |= {a.asname or a.name: f"{node.module}.{a.name}" for a in node.names}
        elif isinstance(node, ast.Import):
            imported |= {a.asname: a.name for a in node.names if a.asname}

    def is_private(target):
        if isinstance(target, ast.Constant):
            return isinstance(target.value, str) and PRIVATE.search(target.value)
        first, dot, rest = ast.unparse(target).partition(".")
        return first != "self" and PRIVATE.search(imported.get(first, first) + dot + rest)

    return sorted({node.lineno for node in nodes if any(map(is_private, replaced_by(node)))})


def replaced_by(node):
    """The expressions that name what an assignment or a patching call replaces."""
    if isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load):
        return [node]
    if isinstance(node, ast.Call) and ast.unparse(node.func) not in ("dict", "object"):
        patcher = ast.unparse(node.func).rpartition(".")[2]
        if patcher in PATCHERS:
            names_an_attribute = patcher in ("setattr", "delattr", "object") and node.args[1:]
            if names_an_attribute and not isinstance(node.args[0], ast.Constant):
                return node.args[:2]
            return node.args[:1]
    return []


def test_no_test_patches_a_private_name():
    found = [
        f"{path.relative_to(TESTS)}:{line}"
        for path in TESTS.rglob("*.py")
        for line in private_patches(path.read_text(encoding="utf-8"))
    ]
    assert found == []


@pytest.mark.parametrize(
    "source",
    [
        "monkeypatch.setattr('ckptreg._storage.lock.PATIENCE', 0)",
        "monkeypatch.setattr(fs, '_call', fake)",
        "monkeypatch.setitem(sources._ZOOS, 'a', 1)",
        "mock.patch.object(ckpt._job, 'store')",
        "from ckptreg._storage.local import Local; patch.setattr(Local, 'open', fake)",
        "from ckptreg._session import ranks; ranks.LIMIT = 0",
        "import ckptreg._errors as errors; errors.warn = print",
        "ckpt._job = None",
    ],
)
def test_each_way_of_patching_is_noticed(source):
    assert private_patches(source) == [1]
