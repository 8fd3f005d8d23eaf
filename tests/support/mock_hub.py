"""A stand-in for the Hugging Face hub on loopback, with the real one's paths, headers and errors."""

import hashlib
import json
import os
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

FIRST, SECOND, CONVERTED = "a" * 40, "b" * 40, "c" * 40
_DATE = "2025-01-01T00:00:00.000Z"


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commit = FIRST  # of every repository's main branch
        self.repositories = {}  # id -> {path: bytes}
        self.conversions = {}  # id -> the files of a pull request that adds safetensors to the commit FIRST
        self.gated = set()
        self.plain = {}  # files at the top of the server, outside any repository
        self.rate_limited = False
        self.lists_trees = True  # some mirrors do not
        self.asked = []

    def environment(self, folder, **variables):
        """For a process that uses this hub and caches in `folder`. The hub's client reads these once, on import."""
        inherited = {key: value for key, value in os.environ.items() if not key.startswith(("HF_", "HUGGING"))}
        own = {"HF_ENDPOINT": self.url, "HF_HOME": str(folder / "hub"), "HF_HUB_DISABLE_TELEMETRY": "1"}
        return inherited | own | {"no_proxy": "127.0.0.1", "HARNESS_CACHE": str(folder / "cache"), **variables}


@contextmanager
def mock_hub():
    with MockHub() as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        yield hub
        hub.shutdown()


class _Refusal(Exception):
    pass


class _Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.asked.append(self.path)
        self.commit, status, code = self.server.commit, 200, None
        try:
            body = self._answer(unquote(self.path.partition("?")[0]).strip("/").split("/"))
        except _Refusal as refusal:
            body, (status, code) = b"", refusal.args
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        if code:
            self.send_header("X-Error-Code", code)
        self.send_header("X-Repo-Commit", self.commit)
        self.send_header("ETag", f'"{hashlib.sha256(body).hexdigest()}"')
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.do_GET()

    def _answer(self, parts):
        hub = self.server
        if hub.rate_limited:
            raise _Refusal(429, None)
        if len(parts) < 3:
            return self._file(hub.plain, parts[-1])
        owner, name, *rest = parts[2:] if parts[0] == "api" else parts[parts[0] == "datasets" :]
        repo, action = f"{owner}/{name}", (rest or ["revision"])[0]
        if repo not in hub.repositories:
            raise _Refusal(401, "RepoNotFound")  # as for a private one
        if repo in hub.gated and action in ("resolve", "auth-check"):
            raise _Refusal(401, "GatedRepo")
        if action == "discussions":
            return self._discussions(repo)
        if action == "commits":
            return [dict(id=sha, authors=[], date=_DATE, title="", message="") for sha in (CONVERTED, FIRST)]
        if (revision := (rest[1:] or ["main"])[0]) not in ("main", FIRST, SECOND, CONVERTED):
            raise _Refusal(404, "RevisionNotFound")
        self.commit = hub.commit if revision == "main" else revision
        files = hub.repositories[repo] | (hub.conversions[repo] if revision == CONVERTED else {})
        if action == "resolve":
            return self._file(files, "/".join(rest[2:]))
        if action == "tree" and not hub.lists_trees:
            raise _Refusal(404, None)
        if action in ("tree", "paths-info"):
            return self._tree(
                files, "/".join(rest[2:]), action == "paths-info" or "recursive=true" in self.path.lower()
            )
        return {"id": repo, "sha": self.commit, "siblings": [{"rfilename": path} for path in files]}

    def _file(self, files, path):
        if path not in files:
            raise _Refusal(404, "EntryNotFound")
        return files[path]

    def _tree(self, files, folder, recursive):
        folders = {path.rsplit("/", depth)[0] for path in files for depth in range(1, path.count("/") + 1)}
        if folder and folder not in folders:
            raise _Refusal(404, "EntryNotFound")
        entries = [dict(type="directory", path=path, oid="0") for path in folders]
        entries += [dict(type="file", path=path, oid="0", size=len(content)) for path, content in files.items()]
        below = [entry for entry in entries if entry["path"].startswith(f"{folder}/".lstrip("/"))]
        return [entry for entry in below if recursive or entry["path"].rpartition("/")[0] == folder]

    def _discussions(self, repo):
        request = dict(title="", num=1, status="open", isPullRequest=True, createdAt=_DATE)
        requests = [request | {"repo": {"name": repo, "type": "model"}}] * (repo in self.server.conversions)
        return {"discussions": requests, "count": len(requests), "start": 0}

    def log_message(self, *_):
        pass
