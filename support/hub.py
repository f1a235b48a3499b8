"""A stand-in for the Hugging Face Hub on loopback, which serves folders and fails on request."""

import hashlib
import json
import re
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import unquote, urlparse

import huggingface_hub
from huggingface_hub import constants

_ADDRESS = re.compile(
    r"(/api/models)?/(?P<name>[^/]+/[^/]+)(/(?P<kind>tree|resolve|revision)/(?P<revision>[^/]+)/?(?P<path>.*))?"
)


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.folders = {}  # by name and revision
        self.token = None  # that every request needs
        self.failures = {}  # from a pattern of "METHOD /path" to a status, or to None for no answer
        self.requests = []
        self.sent = Counter()  # bytes, by file
        self.closing = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def add(self, name, folder, revision="main"):
        """Another folder under the same name and revision is a new commit."""
        self.folders[name, revision] = self.folders[name, _commit(folder, revision)] = folder
        return name

    def stand_in(self, monkeypatch, cache):
        """Take the Hub's place in this process."""
        template = self.url + "/{repo_id}/resolve/{revision}/{filename}"
        for module in (constants, huggingface_hub.file_download):
            monkeypatch.setattr(module, "HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False)
        monkeypatch.setattr(constants, "ENDPOINT", self.url)
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", self.url)
        monkeypatch.setattr("transformers.utils.hub._hf_api", None, raising=False)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
        monkeypatch.setattr("huggingface_hub.utils._http.time", SimpleNamespace(sleep=lambda _: None), raising=False)

    def close(self):
        self.closing.set()
        self.shutdown()
        self.server_close()


def _commit(folder, revision):
    return revision if len(revision) == 40 else hashlib.sha1(f"{folder}@{revision}".encode()).hexdigest()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlparse(self.path).path)
        hub.requests.append(line := f"{self.command} {path}")
        for pattern, status in hub.failures.items():
            if re.search(pattern, line):
                if status is None:
                    hub.closing.wait()
                return self._send(status or 404)
        asked = _ADDRESS.fullmatch(path)
        if not asked:
            return self._send(404)
        name, revision = asked["name"], asked["revision"] or "main"
        is_let_in = hub.token is None or self.headers["Authorization"] == f"Bearer {hub.token}"
        if not is_let_in or name not in {known for known, _ in hub.folders}:
            return self._send(401, headers={"X-Error-Code": "RepoNotFound"})
        if (name, revision) not in hub.folders:
            return self._send(404, headers={"X-Error-Code": "RevisionNotFound"})
        commit = _commit(folder := hub.folders[name, revision], revision)
        if not (place := folder / (asked["path"] or "")).exists():
            return self._send(404, headers={"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        if asked["kind"] == "resolve":
            return self._send_file(place.read_bytes(), commit)
        files = {each.relative_to(folder).as_posix(): each for each in place.rglob("*") if each.is_file()}
        tree = [{"type": "file", "path": at, "size": each.stat().st_size, "oid": "0"} for at, each in files.items()]
        info = {"id": name, "sha": commit, "siblings": [{"rfilename": at} for at in files]}
        return self._send(200, json.dumps(tree if asked["kind"] == "tree" else info).encode())

    do_HEAD = do_GET

    def _send_file(self, data, commit):
        headers = {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha256(data).hexdigest()}"'}
        if wanted := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or ""):
            return self._send(206, data[int(wanted[1]) : int(wanted[2]) + 1], headers)
        return self._send(200, data, headers)

    def _send(self, status, body=b"", headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": str(len(body)), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.server.sent[unquote(urlparse(self.path).path).rpartition("/")[2]] += len(body)
            self.wfile.write(body)

    def log_message(self, *_):
        pass
