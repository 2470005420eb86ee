"""The manual's examples run, and its links lead somewhere."""

import re
import runpy
import sys
import types

import pytest

from support.runs import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    pattern = r"^(<!-- not run -->\n)?```python\n(.*?)^```"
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


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    text = re.sub(r"(?s)```.*?```|`[^`\n]*`", "", page.read_text(encoding="utf-8"))
    targets = re.findall(r"\]\((?!https?://|#)([^)#]+)", text)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text(encoding="utf-8")
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []


def test_the_api_reference_is_current():
    script = runpy.run_path(str(ROOT / "docs" / "make_api.py"))
    is_current = script["render"]() == script["PAGE"].read_text(encoding="utf-8")
    assert is_current, "A public docstring has changed. Run: .venv/bin/python docs/make_api.py"
