"""The manual's examples run, and its links lead somewhere."""

import ast
import re
import runpy
import sys
import types

import pytest

from support.runs import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
ARCHITECTURE = ROOT / "docs" / "architecture.md"


def examples(page):
    pattern = r"^(<!-- (?:not run|run by make test-trainers) -->\n)?```python\n(.*?)^```"
    found = re.findall(pattern, page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)
    return [(code, not skipped) for skipped, code in found]


@pytest.mark.parametrize("page", [p for p in PAGES if examples(p)], ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    module = types.ModuleType("example")
    monkeypatch.setitem(sys.modules, "example", module)  # Dataclasses look their module up.
    for number, (code, runs) in enumerate(examples(page), start=1):
        compiled = compile(code, f"{page.name}, example {number}", "exec")
        if runs:
            exec(compiled, vars(module))


def leads_somewhere(page, target):
    name, _, anchor = target.partition("#")
    path = page.parent / (name or page.name)
    if not (anchor and path.exists()):
        return path.exists()
    headings = re.findall(r"(?m)^#+ (.*)", path.read_text(encoding="utf-8"))
    return anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    text = re.sub(r"(?s)```.*?```|`[^`\n]*`", "", page.read_text(encoding="utf-8"))
    targets = re.findall(r"\]\((?!https?://)([^)]+)", text)
    assert [target for target in targets if not leads_somewhere(page, target)] == []


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text(encoding="utf-8")
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []


def test_the_api_reference_is_current():
    script = runpy.run_path(str(ROOT / "docs" / "make_api.py"))
    is_current = script["render"]() == script["PAGE"].read_text(encoding="utf-8")
    assert is_current, "A public docstring has changed. Run: .venv/bin/python docs/make_api.py"


def defines(path, name):
    """Whether a file defines `function`, `Class` or `Class.method`. Its own name may come first."""
    scope = ast.parse(path.read_text(encoding="utf-8"))
    for part in name.removeprefix(f"{path.stem}.").split("."):
        scope = next((node for node in scope.body if getattr(node, "name", None) == part), None)
        if scope is None:
            return False
    return True


def test_the_architecture_page_links_each_name_to_the_file_that_defines_it():
    links = re.findall(r"\[`([\w.]+)`\]\(([^)]+\.py)\)", ARCHITECTURE.read_text(encoding="utf-8"))
    assert links
    assert [name for name, path in links if not defines(ARCHITECTURE.parent / path, name)] == []


def test_the_paths_on_the_architecture_page_exist():
    paths = re.findall(r"`([\w.]+/[\w./]*)`", ARCHITECTURE.read_text(encoding="utf-8"))
    assert paths
    assert [path for path in paths if not (ROOT / path).exists()] == []
