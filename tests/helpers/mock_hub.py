"""A stand-in for the Hugging Face Hub on loopback, for the failures that the real one cannot be asked to have."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

COMMIT = "c0ffee" * 6 + "abcd"
_PATH = re.compile(r"(?P<api>/api/models)?/(?P<name>[^/]+/[^/?]+)(/(?P<verb>\w+)/[^/?]+/?(?P<file>[^?]*))?")


class _Handler(BaseHTTPRequestHandler):
    """The name of a model says how it fails: `org/gated`, `org/cut` or `org/damaged`."""

    def do_GET(self):
        asked = _PATH.match(self.path)
        name, files = (asked["name"], self.server.models.get(asked["name"])) if asked else (None, None)
        if files is None:
            return self._send(404, b"{}", {"X-Error-Code": "RepoNotFound"})
        if asked["verb"] == "tree":
            tree = [
                {"type": "file", "path": path, "size": len(body), "oid": _sha(body)} for path, body in files.items()
            ]
            return self._send(200, json.dumps(tree).encode())
        if asked["api"]:
            info = {"id": name, "sha": COMMIT, "siblings": [{"rfilename": path} for path in files]}
            return self._send(200, json.dumps(info).encode())
        if name == "org/gated":
            return self._send(403, b"{}", {"X-Error-Code": "GatedRepo"})
        if (body := files.get(asked["file"])) is None:
            return self._send(404, b"{}", {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMIT})
        headers = {"X-Repo-Commit": COMMIT, "ETag": f'"{_sha(body)}"'}
        self.server.downloads += [asked["file"]] if self.command == "GET" else []
        if asked["file"].endswith(".safetensors") and self.command == "GET":
            body = {"org/cut": body[: len(body) // 2], "org/damaged": body[::-1]}.get(name, body)
        return self._send(200, body, headers)

    do_HEAD = do_GET

    def _send(self, status, body, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": str(len(body)), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def _sha(body):
    return hashlib.sha256(body).hexdigest()


@contextmanager
def mock_hub(models, folder, monkeypatch):
    """`models` maps each name to its files' contents. Only a new process heeds the variables that this sets."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as hub:
        hub.models, hub.downloads = models, []
        threading.Thread(target=hub.serve_forever, args=(0.01,)).start()
        for name in ("HF_TOKEN", "HF_HUB_CACHE", "HF_HUB_OFFLINE"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{hub.server_port}")
        monkeypatch.setenv("HF_HOME", str(folder))
        try:
            yield hub
        finally:
            hub.shutdown()
