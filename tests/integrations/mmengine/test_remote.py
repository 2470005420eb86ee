"""`out_dir` as a URL: through fsspec, and through a backend of mmengine's."""

import pytest
from mmengine.fileio import LocalBackend, register_backend

import ckptreg
from support.runners import files, interrupt, outcome, train
from support.runs import assert_same, names
from support.s3 import SECRET


@pytest.mark.slow
@pytest.mark.parametrize("argument", ["storage_options", "backend_args"])
def test_a_run_on_s3(tmp_path, s3, argument):
    hook = {"max_keep_ckpts": 2, "save_best": "toy/accuracy", "published_keys": ["meta"]}
    unbroken = train(tmp_path / "unbroken", hook)
    hook.update({"out_dir": f"s3://runs/{argument}", argument: s3.options, "background": True})
    interrupt(tmp_path / "run", hook, after=9)
    resumed = train(tmp_path / "run", hook)

    assert resumed.witness.iterations[0] == 8
    assert_same(outcome(resumed), outcome(unbroken))
    folder = f"runs/{argument}/run"
    assert (tmp_path / "run/last_checkpoint").read_text() == f"s3://{folder}/epoch_4.pth"
    stored = [path.rpartition("/")[2] for path in s3.fs.ls(folder) if path.endswith(".pth")]
    local = files(tmp_path / "unbroken")[:-1]
    assert sorted(n.split("-")[0] for n in stored) == sorted(n.split("-")[0] for n in local)
    assert not any(SECRET.encode() in s3.fs.cat(path) for path in s3.fs.find(folder))


def test_the_stored_config_has_none_of_the_storage_options_secrets(tmp_path):
    names = ["key", "sas_token", "password", "Authorization", "connection_string", "signature"]
    options = {"headers": {name: f"hidden-{name}" for name in names}, "region": "north"}
    options |= {"auth": ("me", "hidden-pair"), "signature_version": "s3v4"}
    train(tmp_path, {"storage_options": options}, epochs=1)
    config = ckptreg.read(tmp_path / "epoch_1.pth")["meta"]["cfg"]
    assert "north" in config
    assert "s3v4" in config
    assert "hidden" not in config


class Vault:
    """A backend as a user would write one: a folder behind a prefix."""

    def __init__(self, root):
        self.root, self.local = root, LocalBackend()

    def _path(self, url):
        return url.replace("vault://", f"{self.root}/")

    def put(self, data, url):
        self.local.put(data, self._path(url))

    def __getattr__(self, name):
        return lambda url, **options: getattr(self.local, name)(self._path(url), **options)


def test_a_run_on_a_backend_of_mmengine(tmp_path):
    from mmengine.fileio import BaseStorageBackend

    fields = {"get": lambda self, url: self.local.get(self._path(url)), "get_text": None}
    backend = type("VaultBackend", (Vault, BaseStorageBackend), fields)
    register_backend("vault", backend, force=True, prefixes="vault")
    hook = {"out_dir": "vault://bucket", "backend_args": {"root": str(tmp_path)}}
    hook.update(max_keep_ckpts=1, save_best="s/acc")
    scores = {"type": "Scripted", "acc": [0.1, 0.9, 0.2, 0.3]}
    interrupt(tmp_path / "run", hook, after=9, val_evaluator=scores)
    assert train(tmp_path / "run", hook, val_evaluator=scores).witness.iterations[0] == 8
    assert names(tmp_path / "bucket/run") == ["best_s_acc_epoch_2.pth", "epoch_4.pth"]
    assert (tmp_path / "run/last_checkpoint").read_text() == "vault://bucket/run/epoch_4.pth"
