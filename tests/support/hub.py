"""A Hugging Face Hub on a loopback port, with as much of its API as a download uses."""

import hashlib
import http.server
import json
import re
import threading
from pathlib import PurePosixPath
from urllib.parse import parse_qs, unquote, urlsplit

_API = re.compile(r"/api/models/([^/]+/[^/]+)(?:/(revision|tree|paths-info)/([^/]+)/?(.*))?")
_FILE = re.compile(r"/([^/]+/[^/]+)/(resolve)/([^/]+)/(.+)")


class Hub(http.server.ThreadingHTTPServer):
    """A context manager. `downloads` has the name of each file that was sent."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.env = {"HF_ENDPOINT": self.url, "HF_TOKEN": "testing", "HF_HUB_DISABLE_XET": "1"}
        self.models, self.gated, self.downloads = {}, set(), []
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()

    def publish(self, files, name="acme/net", revision="main"):
        """`files` maps each path to its text or bytes. Returns the URL."""
        content = {k: v.encode() if isinstance(v, str) else v for k, v in files.items()}
        self.models.setdefault(name, {})[revision] = content
        return f"hf://{name}" + (f"@{revision}" if revision != "main" else "")


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        hub, url = self.server, urlsplit(self.path)
        found = _API.fullmatch(url.path) or _FILE.fullmatch(url.path)
        if not found:
            return self._send(404, b"")
        name, verb, revision, path = (unquote(part or "") for part in found.groups())
        form = parse_qs(self.rfile.read(int(self.headers.get("Content-Length", 0))).decode())
        if name not in hub.models:
            return self._send(401, b"", "RepoNotFound")
        if (files := hub.models[name].get(revision or "main")) is None:
            return self._send(404, b"", "RevisionNotFound")
        if verb == "resolve" and name in hub.gated:  # anyone may list its files
            return self._send(403, b"", "GatedRepo")
        if verb == "resolve":
            hub.downloads.append(path)
            return self._send(200, files[path])
        answer = {"id": name}
        if verb == "paths-info":
            answer = [entry for entry in _entries(files) if entry["path"] in form["paths"]]
        elif verb == "tree":
            is_deep = "recursive=true" in url.query.lower()
            below = re.escape(path and path + "/") + (".+" if is_deep else "[^/]+")
            answer = [entry for entry in _entries(files) if re.fullmatch(below, entry["path"])]
            if not answer:
                return self._send(404, b"", "EntryNotFound")
        return self._send(200, json.dumps(answer).encode())

    do_POST = do_GET

    def log_message(self, *arguments):
        pass

    def _send(self, status, body, error_code=None):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        if error_code:
            self.send_header("X-Error-Code", error_code)
        self.end_headers()
        self.wfile.write(body)


def _entries(files):
    for folder in {str(p) for name in files for p in PurePosixPath(name).parents} - {"."}:
        yield {"type": "directory", "path": folder, "oid": "0" * 40}
    for name, content in files.items():
        oid = hashlib.sha1(content).hexdigest()
        yield {"type": "file", "path": name, "size": len(content), "oid": oid}
