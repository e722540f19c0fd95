"""Fetching checkpoints from a server on this machine that fails as real ones do."""

import hashlib
import shutil
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pytest
from huggingface_hub import constants

from tapjepa import TapJepaError
from tapjepa.extract.backbone import catalogue
from tapjepa.extract.backbone.checkpoints import open_checkpoint
from tests.hub_folders import write_hub_folder
from tests.toys import make_checkpoint

CUT = 100_000


class Handler(BaseHTTPRequestHandler):
    """Serves `server.files`. Each of `server.cuts` ends one response after so many bytes."""

    def do_HEAD(self):
        server, name = self.server, self.path.rpartition("/")[2]
        server.requests += 1
        if name not in server.files:
            self._reply(404, {"X-Error-Code": "EntryNotFound", "Content-Length": 0})
            return b""
        content = server.files[name]
        headers = {"ETag": f'"{hashlib.sha256(content).hexdigest()}"'} if server.tags else {}
        is_same = not server.checks_tags or self.headers["If-Range"] == headers.get("ETag")
        if not (server.ranges and self.headers["Range"] and is_same):
            self._reply(200, headers | {"Content-Length": len(content)})
            return content
        start = int(self.headers["Range"].removeprefix("bytes=").removesuffix("-"))
        if start >= len(content):
            self._reply(416, {"Content-Length": 0})
            return b""
        headers["Content-Range"] = f"bytes {start}-{len(content) - 1}/{len(content)}"
        self._reply(206, headers | {"Content-Length": len(content) - start})
        return content[start:]

    def do_GET(self):
        body = self.do_HEAD()[: self.server.cuts.pop(0) if self.server.cuts else None]
        self.server.sent += len(body)
        self.wfile.write(body)

    def _reply(self, status, headers):
        self.send_response(status)
        for name, value in (headers | {"X-Repo-Commit": "c" * 40}).items():
            self.send_header(name, str(value))
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def server(checkpoint, tmp_path, monkeypatch):
    """It stands in for Meta's server and for the hub, and both caches are empty."""
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files = {"vitl.pt": checkpoint.read_bytes()}
        server.cuts, server.sent, server.requests = [], 0, 0
        server.ranges = server.tags = server.checks_tags = True
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("TORCH_HOME", str(tmp_path))
        monkeypatch.setattr(catalogue, "META_URL", url)
        hub = {
            "ENDPOINT": url,
            "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "hub-cache"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_ETAG_TIMEOUT": 1_500_000_000,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        for name, value in hub.items():
            monkeypatch.setattr(constants, name, value)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def interrupt(server):
    """Leave a download of `CUT` bytes behind."""
    server.cuts = [CUT, 0]
    with pytest.raises(TapJepaError, match="Cannot download"):
        catalogue.fetch("vitl")


def assert_fetches_the_served_file(server):
    path = catalogue.fetch("vitl")
    assert path.read_bytes() == server.files["vitl.pt"]
    assert {file.suffix for file in path.parent.iterdir()} <= {".pt", ".lock"}


def set_free_bytes(monkeypatch, free):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=free))


def test_names_download_once_and_stay_apart_on_disks_that_ignore_case(server):
    names = ["vjepa2_1_vitG_384", "vjepa2_1_vitg_384"]
    server.files = {f"{name}.pt": server.files["vitl.pt"] for name in names}
    paths = list(map(catalogue.fetch, names))
    assert list(map(catalogue.fetch, names)) == paths
    assert server.requests == len({str(path).lower() for path in paths}) == 2


def test_an_interrupted_download_continues_and_sends_no_byte_twice(server):
    interrupt(server)
    server.cuts = [50_000, 70_000]
    assert_fetches_the_served_file(server)
    assert server.sent == len(server.files["vitl.pt"])


def test_bytes_that_a_crash_left_unsynced_are_fetched_again(server, tmp_path):
    interrupt(server)
    with next(tmp_path.rglob("*.download")).open("ab") as file:
        file.write(bytes(5000))
    assert_fetches_the_served_file(server)


@pytest.mark.parametrize("lack", ["ranges", "tags"])
def test_a_server_that_cannot_resume_sends_it_all_again(server, lack):
    setattr(server, lack, False)
    interrupt(server)
    assert_fetches_the_served_file(server)


@pytest.mark.parametrize("checks_tags", [True, False])
def test_a_file_that_changed_is_not_spliced(server, tmp_path, checks_tags):
    interrupt(server)
    server.files["vitl.pt"] = make_checkpoint(tmp_path / "tiny.pt", seed=1).read_bytes()
    server.checks_tags = checks_tags
    assert_fetches_the_served_file(server)


def test_a_page_in_place_of_the_checkpoint_is_not_kept(server, checkpoint):
    interrupt(server)
    server.files["vitl.pt"], server.checks_tags = b"<html>Please log in.</html>", False
    with pytest.raises(TapJepaError, match="a proxy sent something else"):
        catalogue.fetch("vitl")
    server.files["vitl.pt"] = checkpoint.read_bytes()
    assert_fetches_the_served_file(server)


def test_only_what_remains_must_fit_on_the_disk(server, monkeypatch, tmp_path):
    remaining = len(server.files["vitl.pt"]) - CUT
    interrupt(server)
    set_free_bytes(monkeypatch, remaining - 1)
    with pytest.raises(TapJepaError, match=r"is free.*TORCH_HOME"):
        catalogue.fetch("vitl")
    assert next(tmp_path.rglob("*.download")).stat().st_size == CUT
    set_free_bytes(monkeypatch, remaining)
    assert_fetches_the_served_file(server)


@pytest.mark.parametrize("shards", [1, 3])
def test_a_hub_model_is_fetched_if_it_fits_and_then_needs_no_network(
    server, checkpoint, tmp_path, monkeypatch, shards
):
    folder = write_hub_folder(checkpoint, tmp_path / "model", shards=shards)
    server.files = {path.name: path.read_bytes() for path in folder.iterdir()}
    weights = sum(path.stat().st_size for path in folder.glob("*.safetensors"))
    set_free_bytes(monkeypatch, weights - 1)
    with pytest.raises(TapJepaError, match=r"is free.*HF_HOME"):
        catalogue.fetch("someone/model")
    assert server.sent < weights / 10

    set_free_bytes(monkeypatch, weights)
    assert open_checkpoint("someone/model").digest() == open_checkpoint(str(checkpoint)).digest()
    server.requests = 0
    assert open_checkpoint("someone/model").config["num_attention_heads"] == 2
    assert server.requests == 0


def test_a_hub_model_without_safetensors_is_named(server):
    server.files = {"config.json": b"{}"}
    with pytest.raises(TapJepaError, match=r"someone/model has neither model\.safetensors"):
        catalogue.fetch("someone/model")
