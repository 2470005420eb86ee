"""Plugins on the command line and in policy files; simulate and plugins."""

from pathlib import Path

import pytest

import ckptreg
from ckptreg._cli.options import plugin_spec

POLICY = """\
# Für die Läufe
[[plugins]]
type = "keep_last"
n = 2

[[plugins]]
type = "keep_best"
metric = "précision"
mode = "max"
"""


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("x", {}),
        ("x:n=3,mode=max", {"n": 3, "mode": "max"}),
        ("x:n = 3, seconds=1e3,", {"n": 3, "seconds": 1000}),
        ("x:metric=5way/top-1,k=2", {"metric": "5way/top-1", "k": 2}),
        (r"x:patterns=^a\.b{1,2}$,when=eval", {"patterns": r"^a\.b{1,2}$", "when": "eval"}),
        ('x:patterns=["a,b=c", "d"],n=1', {"patterns": ["a,b=c", "d"], "n": 1}),
        (r"x:class_map=C:\maps\é.txt", {"class_map": r"C:\maps\é.txt"}),
        ('x:prefix=,metric="1"', {"prefix": "", "metric": "1"}),
        ('{"type": "x", "rules": {"^": "a."}}', {"rules": {"^": "a."}}),
    ],
)
def test_plugin_options(text, options):
    assert plugin_spec(text) == ({"type": "x", **options} if options else "x")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("keep_lst:n=1", "Did you mean 'keep_last'"),
        ("keep_last", "keep_last:option=value"),
        ("keep_last:3", "key=value"),
        ("keep_last=3", "name:key=value"),
        ("keep_last:n=1,n=2", "twice"),
        ("keep_last:n=two", "whole number"),
        ("drop:patterns=[head,neck]", "double quotes"),
        ("swin_to_mm:prefix=None", "null"),
        ("{type: swin}", "not valid JSON"),
    ],
)
def test_mistakes_in_a_plugin(cli, text, message):
    assert message in cli("simulate", "--steps", 3, "-p", text, code=2).err


@pytest.mark.parametrize(
    "saved",
    [
        POLICY,
        POLICY.replace("\n", "\r\n"),
        POLICY.replace("\n", "\r"),
        "\ufeff" + POLICY,
        POLICY.rstrip(),
    ],
)
def test_a_policy_file_as_people_save_it(saved):
    Path("policy.toml").write_bytes(saved.encode())
    assert ckptreg.read_policy("policy.toml") == [
        {"type": "keep_last", "n": 2},
        {"type": "keep_best", "metric": "précision", "mode": "max"},
    ]


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        (POLICY.replace("mode", "mood").encode(), "plugin 2 (line 6)"),
        (POLICY.replace('"max"', "max").encode(), "line 9"),
        (POLICY.replace("Für die Läufe", "").encode("cp1252"), "line 8, is not UTF-8"),
        (POLICY.replace('mode = "max"', "").encode(), "argument: 'mode'.\n"),
        (POLICY.encode("utf-16"), "not UTF-8"),
        (POLICY.replace("plugins", "plugin").encode(), "'plugin' at its top level"),
        (b'plugins = ["swin", "swim"]', "plugin 2: No plugin named 'swim'"),
        (b"", "lists no plugins"),
    ],
)
def test_a_mistake_in_a_policy_file_is_named_with_its_place(cli, saved, message):
    Path("policy.toml").write_bytes(saved)
    error = cli("simulate", "--steps", 3, "--policy", "policy.toml", code=2).err
    assert "policy.toml" in error
    assert message in error


def test_simulate_draws_what_is_kept(cli):
    lines = cli("simulate", "-p", "softgroup:save_freq=6", "--steps", 13).out.splitlines()
    assert "     kept  ██·█·█·█···██" in lines
    assert "Keeps 7 of 13 checkpoints: 1, 2, 4, 6, 8, 12, 13." in lines


def test_simulate_joins_a_policy_file_and_options(cli):
    Path("policy.toml").write_text(POLICY, encoding="utf-8")
    arguments = ["--policy", "policy.toml", "-p", "keep_every:n=400", "--every", 100]
    found = cli("simulate", "--steps", 950, *arguments, "--json").json
    _, best = max(zip(found["scores"]["précision"], found["steps"], strict=True))
    assert set(map(int, found["kept_by"])) == {0, 400, 800, 900, 950, best}
    assert found["files"]["best.pth"] == best


def test_plugins_lists_what_is_installed_and_what_is_broken(cli, tmp_path, monkeypatch):
    package = tmp_path / "lab-1.2.dist-info"
    package.mkdir()
    (package / "METADATA").write_text("Name: lab\nVersion: 1.2\n")
    (package / "entry_points.txt").write_text("[ckptreg.plugins]\nbroken = lab_absent:Plugin\n")
    monkeypatch.syspath_prepend(tmp_path)
    found = {plugin["name"]: plugin for plugin in cli("plugins", "--json").json}
    assert found["broken"]["package"] == "lab 1.2"
    assert "cannot be imported" in found["broken"]["problem"]
    assert found["keep_best"]["options"] == {"metric": None, "mode": None, "k": "1"}
    assert found["softgroup"]["hooks"] == ["remap_keys", "should_keep", "on_resume"]
    assert "keep_best  metric, mode, k=1" in cli("plugins").out
