"""http(s) sources, on a loopback server and from a real model hub."""

import copy
import hashlib
import http.server
import io
import socket
import threading
import traceback
import urllib.parse

import pytest
import torch

import ckptreg


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            path = urllib.parse.unquote(urllib.parse.urlsplit(self.path).path)
            if status := site.refusals.get(self.command, path not in site.files and 404):
                return self.send_error(status)
            body = site.files[path]
            self.send_response(200)
            for name, value in {"Content-Length": len(body), **site.describe(body)}.items():
                self.send_header(name, value)
            self.end_headers()
            if self.command == "GET":
                site.requests.append(path)
                self.wfile.write(body[: site.cut])
                site.going.wait()
            return None

        do_HEAD = do_GET

        def log_message(self, *args):
            """Quiet."""

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as site:
        site.files, site.requests, site.cut = {}, [], None
        site.refusals, site.going = {}, threading.Event()
        site.describe = lambda body: {"ETag": hashlib.sha256(body).hexdigest()}
        site.going.set()
        site.url = f"http://127.0.0.1:{site.server_port}"
        threading.Thread(target=site.serve_forever, args=[0.01]).start()
        yield site
        site.going.set()
        site.shutdown()


def saved(value):
    stream = io.BytesIO()
    torch.save({"x": torch.tensor(value)}, stream)
    return stream.getvalue()


def cached(tmp_path):
    return [path for path in tmp_path.rglob("*") if path.is_file()]


def test_a_url_is_downloaded_once_with_a_progress_bar(server, capsys):
    server.files = {"/a/mödel 1.pth": saved(1), "/b/mödel 1.pth": saved(2)}
    values = [ckptreg.read(f"{server.url}/{folder}/mödel 1.pth")["x"] for folder in "abab"]
    assert values == [1, 2, 1, 2]
    assert server.requests == list(server.files)
    assert "100" in capsys.readouterr().err


def test_a_hash_in_the_name_is_checked_in_the_cache_too(server, tmp_path):
    name = f"net-{hashlib.sha256(saved(1)).hexdigest()[:8]}.pth"
    server.files[f"/{name}"] = saved(2)
    with pytest.raises(ckptreg.CorruptCheckpointError, match="SHA-256"):
        ckptreg.read(f"{server.url}/{name}")
    assert not cached(tmp_path)
    server.files[f"/{name}"] = saved(1)
    assert ckptreg.read(f"{server.url}/{name}")["x"] == 1
    (tmp_path / "hub" / "checkpoints" / name).write_bytes(saved(3))
    assert ckptreg.read(f"{server.url}/{name}")["x"] == 1


@pytest.mark.parametrize(
    "name", ["a-100.pth", "a-20230101.pth", "a-00001000.pth", "a-deadbeef.pth#nohash"]
)
def test_what_only_looks_like_a_hash_is_not_checked(name, server):
    server.files["/" + name.removesuffix("#nohash")] = saved(1)
    assert ckptreg.read(f"{server.url}/{name}")["x"] == 1


@pytest.mark.parametrize(("content", "cut"), [(saved(1), 200), (b"<html>Quota exceeded", None)])
def test_a_bad_download_is_not_cached(content, cut, server, tmp_path):
    server.files["/x.pth"], server.cut = content, cut
    with pytest.raises(ckptreg.CorruptCheckpointError, match=f"{server.url}/x.pth"):
        ckptreg.read(f"{server.url}/x.pth")
    assert not cached(tmp_path)


def dated(body):
    return {"Last-Modified": f"Mon, 01 Jan 2001 00:00:0{9 - (body == saved(2))} GMT"}


@pytest.mark.parametrize("server_has", ["a tag", "no HEAD", "a date", "a recent date", "nothing"])
def test_changed_content_is_noticed(server_has, server):
    server.refusals = {"HEAD": 403} if server_has == "no HEAD" else {}
    server.describe = {
        "a date": dated,  # The new file is the older one, as after a copy that keeps dates.
        "a recent date": lambda body: {"Last-Modified": "Fri, 01 Jan 2100 00:00:00 GMT"},
        "nothing": lambda body: {},
    }.get(server_has, server.describe)
    for value in (1, 1, 2, 2):
        server.files["/x.pth"] = saved(value)
        assert ckptreg.read(f"{server.url}/x.pth")["x"] == value
    assert len(server.requests) == (2 if server_has in ("a tag", "a date") else 4)


def test_a_cached_file_opens_when_the_server_fails_or_has_gone(server, tmp_path, caplog):
    server.files["/x.pth"] = saved(1)
    ckptreg.read(url := f"{server.url}/x.pth")
    server.refusals = {"HEAD": 503, "GET": 503}
    with pytest.warns(ckptreg.CheckpointWarning, match="503.*may be older"):
        assert ckptreg.read(url)["x"] == 1
    server.shutdown()
    server.server_close()
    caplog.clear()
    assert ckptreg.read(url)["x"] == 1
    assert "may be older" in caplog.text
    next(tmp_path.rglob("*.json")).unlink()  # Earlier releases kept no record.
    assert ckptreg.read(url)["x"] == 1
    (file := next(tmp_path.rglob("*.pth"))).write_bytes(b"PK")
    with pytest.raises(ckptreg.StorageError, match=f"{file} is damaged"):
        ckptreg.read(url)


def test_a_file_that_is_known_to_be_outdated_is_not_used(server):
    server.files["/x.pth"] = saved(1)
    ckptreg.read(f"{server.url}/x.pth")
    server.files["/x.pth"], server.refusals = saved(2), {"GET": 503}
    with pytest.raises(ckptreg.StorageError, match="503"):
        ckptreg.read(f"{server.url}/x.pth")


def test_a_damaged_cache_is_replaced_even_if_the_format_has_no_checksum(server, tmp_path):
    header = b'{"x":{"dtype":"U8","shape":[1],"data_offsets":[0,1]}}'
    server.files["/x.safetensors"] = len(header).to_bytes(8, "little") + header + b"\7"
    ckptreg.read(url := f"{server.url}/x.safetensors")
    file = next(tmp_path.rglob("*.safetensors"))
    for damaged in (file.read_bytes()[:-1] + b"\6", b""):
        file.write_bytes(damaged)
        assert ckptreg.read(url)["x"] == 7


def test_a_stalled_download_ends(server, tmp_path):
    server.files["/x.pth"], server.cut = saved(1), 10
    server.going.clear()
    socket.setdefaulttimeout(0.3)
    try:
        with pytest.raises(ckptreg.StorageError, match="timed out"):
            ckptreg.read(f"{server.url}/x.pth")
    finally:
        socket.setdefaulttimeout(None)
    assert not cached(tmp_path)


@pytest.mark.parametrize("form", ["{}/x.pth?a&token=", "me:{secret}@{}/x.pth?v="])
@pytest.mark.parametrize("listening", [True, False])
def test_an_error_names_the_url_without_its_secrets(form, listening, server):
    secret = "hunter2"
    url = "http://" + form.format(server.url.removeprefix("http://"), secret=secret) + secret
    if not listening:
        server.shutdown()
        server.server_close()
    with pytest.raises(ckptreg.StorageError, match=f"{server.url}/x.pth") as caught:
        ckptreg.read(url)
    assert secret not in "".join(traceback.format_exception(caught.value))


@pytest.mark.slow
def test_a_published_model_gives_the_output_that_its_own_loader_gives():
    transformers = pytest.importorskip("transformers")
    from huggingface_hub import hf_hub_download

    try:
        path = hf_hub_download("microsoft/resnet-50", "model.safetensors")
    except OSError as error:
        pytest.skip(f"offline: {error}")
    theirs = transformers.ResNetForImageClassification.from_pretrained("microsoft/resnet-50").eval()
    # Its loader leaves weights unaligned in the mapped file, where some CPUs round differently.
    theirs = copy.deepcopy(theirs)
    ours = transformers.ResNetForImageClassification(theirs.config).eval()
    images = torch.randn(1, 3, 224, 224)
    assert not torch.equal(ours(images).logits, theirs(images).logits)
    assert ckptreg.load_weights(ours, path, purpose="eval").coverage == 1
    assert torch.equal(ours(images).logits, theirs(images).logits)
