"""A Hugging Face hub on loopback that serves folders."""

import hashlib
import json
import re
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import unquote, urlsplit

from huggingface_hub import constants


class Hub:
    def __init__(self):
        self.commits, self.heads = {}, {}  # the files of each commit; each repository's newest
        self.is_mirror = False  # a mirror lists no files, and its 404 does not say what is missing
        self.limited = None  # a pattern of the paths that get a 429
        self.downloads = []

    def publish(self, repo_id, folder):
        paths = sorted(path for path in folder.rglob("*") if path.is_file())
        files = {str(path.relative_to(folder)): path.read_bytes() for path in paths}
        self.heads[repo_id] = commit = digest(repr(files).encode())
        self.commits[commit] = files

    def answer(self, method, path):
        """Returns the status, the headers and the body."""
        if self.limited and re.search(self.limited, path):
            return 429, {}, b""
        is_api = path.startswith("/api/models/")
        owner, name, kind, revision, *file = path.removeprefix("/api/models").split("/")[1:]
        commit = self.heads.get(f"{owner}/{name}") if revision == "main" else revision
        if (is_api and self.is_mirror) or commit not in self.commits:
            return 404, {} if self.is_mirror else {"X-Error-Code": "RevisionNotFound"}, b""
        files, headers = self.commits[commit], {"X-Repo-Commit": commit}
        if kind == "revision":
            return 200, {}, json.dumps({"id": f"{owner}/{name}", "sha": commit}).encode()
        if kind == "tree":
            entry = {"type": "file", "size": 0, "oid": commit}
            return 200, {}, json.dumps([entry | {"path": file} for file in files]).encode()
        if (file := "/".join(file)) not in files:
            return 404, {} if self.is_mirror else headers | {"X-Error-Code": "EntryNotFound"}, b""
        if method == "GET":
            self.downloads.append(file)
        return 200, headers | {"ETag": digest(file.encode() + files[file])}, files[file]


def digest(data):
    return hashlib.sha1(data).hexdigest()


@contextmanager
def serving(cache, monkeypatch):
    """Points the hub's client at a new `Hub`, with an empty cache and no waits between retries."""
    hub = Hub()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, headers, body = hub.answer(self.command, unquote(urlsplit(self.path).path))
            self.send_response(status)
            for name, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 64

    with Server(("127.0.0.1", 0), Handler) as server:
        url = f"http://127.0.0.1:{server.server_port}"
        for name, value in {
            "ENDPOINT": url,
            "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(cache),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }.items():
            monkeypatch.setattr(constants, name, value)
        clock = vars(time) | {"sleep": lambda seconds: None}
        monkeypatch.setattr("huggingface_hub.utils._http.time", SimpleNamespace(**clock))
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield hub
        finally:
            server.shutdown()
