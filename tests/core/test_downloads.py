"""http(s) sources, on a loopback server and from a real model hub."""

import copy
import hashlib
import http.server
import io
import threading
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
            site.requests.append(path)
            if path not in site.files:
                return self.send_error(404)
            self.send_response(200)
            self.send_header("Content-Length", str(len(site.files[path])))
            self.end_headers()
            return self.wfile.write(site.files[path][: site.cut])

        def log_message(self, *args):
            """Quiet."""

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as site:
        site.files, site.requests, site.cut = {}, [], None
        site.url = f"http://127.0.0.1:{site.server_port}"
        threading.Thread(target=site.serve_forever, args=[0.01]).start()
        yield site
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


@pytest.mark.parametrize("form", ["{}/x.pth?token=hunter2", "http://me:hunter2@127.0.0.1/x.pth"])
def test_an_error_names_the_url_without_its_secrets(form, server):
    with pytest.raises(ckptreg.CheckpointError, match="127.0.0.1.*/x.pth") as caught:
        ckptreg.read(form.format(server.url))
    assert "hunter2" not in f"{caught.value} {caught.value!r}"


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
