"""Credentials stay out of files and messages, and nothing else is touched."""

import argparse
import ast
import copy
import json
import warnings

import pytest
import torch

import ckptreg
from ckptreg._secrets import scrub, scrub_data

SECRET = "S3CRET"
WITH_A_CREDENTIAL = [
    {"backend_args": {"backend": "petrel", "secret_key": SECRET}},
    {"loader": {"pipeline": [{"file_client_args": {"ak": SECRET, "sk": SECRET}}]}},
    {"storage_options": {"key": SECRET, "auth": ("me", SECRET), "headers": {"X-Sig": SECRET}}},
    {"vis_backends": [{"type": "WandbVisBackend", "init_kwargs": {"api_key": SECRET}}]},
    {"env": {"AWS_SECRET_ACCESS_KEY": SECRET, "HF_TOKEN": SECRET, "apiKey": SECRET}},
    {"tokenizer": {"token": SECRET, "use_auth_token": SECRET}},
    {"password": f"it's a {SECRET}, (really)"},
    {"data_root": f"ftp://me:{SECRET}@host/data"},
    {"data_root": f"s3://id:a/{SECRET}@bucket/data"},
    {"data_root": f"postgresql://me:p@{SECRET}@host/db"},
    {"repository": f"https://{SECRET}@host/code.git"},
    {"load_from": f"https://host/a.pth?download&X-Amz-Signature={SECRET}&v=2"},
    {"path_mapping": {f"ftp://me:{SECRET}@host/": "data/"}},
    {"azure": f"AccountName=me;AccountKey={SECRET}==;EndpointSuffix=net"},
    {"command": f"train.py --lr 1 --api-key {SECRET} --cfg-options a.b.secret_key={SECRET}"},
    {"yaml": f"db:\n  password: {SECRET}\n  port: 1\n"},
]
INNOCENT = {
    "pipeline": [{"type": "Pack", "key": "img", "keys": ["img"], "meta_keys": ("img_path",)}],
    "tokenizer": {"pad_token": "<pad>", "cls_token": "[CLS]", "token": "cls", "num_tokens": 77},
    "stream": {"next_page_token": "CiAKGjBpNDd2Nmp2", "cache_key": "9f86d081884c7d659a2feaa0"},
    "storage_options": {"token": "anon", "signature_version": "s3v4", "anon": True},
    "use_auth_token": True,
    "api_key": None,
    "credentials": "/home/me/account.json",
    "author": "me",
    "secret_size": "100",
    "high_pass": "butter",
    "split": "test",
    "root": "data/test/latest",
    "urls": [
        "https://host/uc?id=1a2b&export=download",
        "abfs://container@account.dfs.core.windows.net/run",
        "hdfs://host:8020/users/me@corp/run",
        "file://C:/runs/a@b",
    ],
    "sample": "She told me the secret: 'love'. Isn't that the key?",
}


def as_python(config):
    def source(value):
        if isinstance(value, dict) and all(key.isidentifier() for key in value):
            return (
                "dict(\n    " + ",\n    ".join(f"{k}={source(v)}" for k, v in value.items()) + ")"
            )
        return f"[{', '.join(map(source, value))}]" if isinstance(value, list) else repr(value)

    return "\n".join(f"{name} = {source(value)}" for name, value in config.items())


@pytest.mark.parametrize("config", WITH_A_CREDENTIAL, ids=lambda config: next(iter(config)))
def test_a_credential_is_hidden_in_data_in_text_and_in_messages(config):
    before = copy.deepcopy(config)
    assert SECRET not in repr(scrub_data(config))
    assert config == before
    if "yaml" not in config:
        for text in (as_python(config), json.dumps(config), repr(config)):
            assert SECRET not in scrub(text)
            assert SECRET not in scrub_data(text)
            ast.parse(scrub_data(text))


def test_what_is_no_credential_is_left_alone():
    options = {"key": "img", "secret": "test"}
    data = INNOCENT | {"secret": torch.ones(2), "shape": torch.Size([1])}
    assert scrub_data(data, options) is data
    code = "api_key = os.getenv('WANDB_API_KEY')\nlogger = dict(api_key=api_key)"
    for text in (as_python(INNOCENT), json.dumps(INNOCENT), code):
        assert scrub_data(text, options) == text


def test_only_the_credential_changes():
    url = "https://me:{0}@host/a.pth?v=2&token={0}#top"
    data = {"url": url.format(SECRET), "argv": ("--password", SECRET, "--lr", "1")}
    assert scrub_data(data) == {
        "url": url.format("***"),
        "argv": ("--password", "***", "--lr", "1"),
    }


def test_the_runs_own_secret_is_hidden_under_any_name(tmp_path):
    options, url = {"secret": SECRET}, f"memory://{tmp_path.name}/run"
    extra = {"args": argparse.Namespace(options=options, pw=SECRET, name=f"x{SECRET}y")}
    with ckptreg.Checkpointer(
        url, {"model": torch.nn.Linear(1, 1)}, storage_options=options
    ) as run:
        stored = ckptreg.read(run.save(0, extra=extra).path)["args"]
    assert stored == {"options": {"secret": "***"}, "pw": "***", "name": f"x{SECRET}y"}
    assert options == {"secret": SECRET}


@pytest.mark.parametrize("query", ["download&token=X1", "X1", "t=a'X1", "a[]=X1"])
def test_a_message_loses_the_whole_query(query):
    error = ckptreg.StorageError(f"Could not get https://host/a b.pth?{query}: it is gone.")
    assert str(error) == "Could not get https://host/a b.pth: it is gone."


def test_a_warning_points_at_the_callers_line(tmp_path):
    with ckptreg.Checkpointer(tmp_path, {"model": torch.nn.Linear(1, 1)}) as run:
        run.save(0)
        run.save(1).path.write_bytes(b"damaged")
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            run.resume()
    assert {w.filename for w in caught if w.category is ckptreg.CheckpointWarning} == {__file__}


def test_a_vocabulary_keeps_the_number_of_the_word_password():
    vocabulary = {"the": 0, "password": 1, "secret": 2}
    assert scrub_data({"vocabulary": vocabulary})["vocabulary"] is vocabulary
    assert scrub_data({"user": "me", "password": 1234}) == {"user": "me", "password": "***"}


@pytest.mark.parametrize("end", ["model-?v=", "model (1)?v=", "model.pth#access_token="])
def test_a_message_hides_a_secret_after_any_file_name(end):
    assert "hunter2" not in scrub(f"Could not download https://example.org/{end}hunter2: no.")
