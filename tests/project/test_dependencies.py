"""The lowest versions that the package allows are tested, and fit beside OpenMMLab's installer."""

import re

import tomllib

from support.runs import ROOT

# openmim needs openxlab, whose release 0.1.3 allows only these series.
OPENXLAB = {"filelock": (3, 14), "requests": (2, 28), "rich": (13, 4), "tqdm": (4, 65)}


def versions(pattern, text):
    """Each package's first two version numbers."""
    found = re.findall(rf"(?m)^([\w-]+){pattern}([\d.]+)", text)
    return {name: tuple(map(int, f"{version}.0".split(".")[:2])) for name, version in found}


def floors():
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    found = versions(">=", "\n".join(declared))
    assert len(found) == len(declared)
    return found


def test_the_oldest_environment_has_the_lowest_version_of_each_dependency():
    pins = versions("==", (ROOT / "requirements/oldest.txt").read_text())
    recipe = (ROOT / "Makefile").read_text().partition("\n.venv-oldest/ready:")[2]
    pins |= versions("-cpu=", re.search(r"torch-cpu=\S+", recipe)[0])
    assert floors().items() <= pins.items()


def test_no_dependency_is_too_new_for_openmim():
    assert [name for name, floor in floors().items() if floor > OPENXLAB.get(name, floor)] == []
