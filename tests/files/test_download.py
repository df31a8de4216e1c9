import hashlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from support import snapshot

import tritongen
from tritongen.files import download


@pytest.fixture
def web(zoo_model, own_cache, monkeypatch):
    monkeypatch.setattr(download, "FIRST_PAUSE_S", 0.01)
    monkeypatch.setattr(download, "TIMEOUT_S", (2, 0.5))
    folder = zoo_model("external_one_file").parent
    released = threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            name, fault = self.path.partition("?")[0][1:], server.faults.pop(0) if server.faults else None
            if fault == "stall":
                released.wait(5)
                return
            if fault == 503 or not (folder / name).exists():
                self.send_error(fault or 404)
                return
            body = (folder / name).read_bytes()
            tag = hashlib.sha256(body).hexdigest()
            self.send_response(304 if self.headers["If-None-Match"] == tag else 200)
            self.send_header("Content-Length", len(body))
            self.send_header("ETag", tag)
            self.end_headers()
            if self.headers["If-None-Match"] != tag:
                server.sent.append(name)
                self.wfile.write(body[:100] if fault == "cut" else body)

        def log_message(self, *_):
            pass

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.faults, server.sent, server.folder = [], [], folder
    server.url = f"http://127.0.0.1:{server.server_port}/model.onnx"
    threading.Thread(target=server.serve_forever, daemon=True).start()
    yield server
    released.set()
    server.shutdown()


def test_downloads_once_with_external_data_and_keeps_no_token(web, tmp_path):
    for _ in range(2):
        assert tritongen.build(f"{web.url}?token=s3cret", tmp_path / "repo").passed
    assert web.sent == ["model.onnx", "weights.onnx_data"]
    assert not any(b"s3cret" in content for content in snapshot(tmp_path / "repo").values())


def test_a_changed_file_is_fetched_again(web, zoo_model, tmp_path):
    tritongen.build(web.url, tmp_path / "repo")
    (web.folder / "model.onnx").write_bytes(zoo_model("plain_batch").read_bytes())
    assert tritongen.build(web.url, tmp_path / "repo").models[0].inputs[0].shape == (-1, 4)


def test_retries_errors_stalls_and_cut_transfers(web, tmp_path):
    web.faults += [503, "stall", "cut"]
    assert tritongen.build(web.url, tmp_path / "repo").passed
    assert (tmp_path / "repo/model/1/model.onnx/model.onnx").read_bytes() == (web.folder / "model.onnx").read_bytes()


def test_gives_up_and_recovers(web, tmp_path):
    web.faults += ["cut"] * download.ATTEMPTS
    with pytest.raises(tritongen.Unavailable, match="download failed") as caught:
        tritongen.build(f"{web.url}?token=s3cret", tmp_path / "repo")
    assert "s3cret" not in str(caught.value)
    assert tritongen.build(web.url, tmp_path / "repo").passed


def test_not_found_and_wrong_digest(web, tmp_path):
    with pytest.raises(tritongen.BadInput, match="404"):
        tritongen.build(web.url.replace("model.onnx", "other.onnx"), tmp_path / "repo")
    (tmp_path / "s.yaml").write_text(f"models:\n  m:\n    source: {web.url}\n    sha256: {'0' * 64}\n")
    with pytest.raises(tritongen.BadInput, match="SHA-256"):
        tritongen.build(tmp_path / "s.yaml", tmp_path / "repo")
