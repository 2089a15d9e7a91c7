"""Enough of the Hugging Face Hub, on loopback, for the real client to push and download."""

import base64
import hashlib
import json
import os
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import huggingface_hub
from huggingface_hub import constants
from huggingface_hub.utils._http import default_client_factory


def digest(content):
    return hashlib.sha1(content).hexdigest()


class MockHub(ThreadingHTTPServer):
    """`repositories` has the files of each main branch, and `branches` those of each other (repository, branch)."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = self.public_url = f"http://127.0.0.1:{self.server_port}"
        self.repositories, self.branches = {}, {}

    def environment(self):
        """For another process that is to use this Hub alone, with a cache of its own in the current folder."""
        kept = {name: value for name, value in os.environ.items() if not name.startswith(("HF_", "TRITON_"))}
        own = {"HF_ENDPOINT": self.url, "HF_TOKEN": "hf_dummy", "HF_HOME": os.path.abspath("home")}
        return kept | own | {"HF_HUB_DISABLE_XET": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}

    def files_at(self, repository, revision):
        others = {branch: files for (name, branch), files in self.branches.items() if name == repository}
        branches = others | {"main": self.repositories[repository]}
        return ({commit_of(files): files for files in branches.values()} | branches).get(revision)


def commit_of(files):
    return digest(repr(sorted((name, digest(content)) for name, content in files.items())).encode())


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def reply(self, content, status=200, headers=()):
        body = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in [("Content-Length", len(body)), *headers]:
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def do_POST(self):
        hub, path = self.server, urlsplit(self.path).path
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if path == "/api/validate-yaml":
            return self.reply({})
        if path == "/api/repos/create":
            request = json.loads(body)
            name = f"{request['organization']}/{request['name']}"
            hub.repositories.setdefault(name, {})
            return self.reply({"url": f"{hub.public_url}/{name}"})
        name, action, branch = re.fullmatch(r"/api/models/(.+)/(preupload|commit|branch)/(.+)", path).groups()
        if action == "branch":
            hub.branches.setdefault((name, branch), dict(hub.repositories[name]))
            return self.reply({})
        if action == "preupload":
            files = json.loads(body)["files"]
            return self.reply({"files": [{**file, "uploadMode": "regular", "shouldIgnore": False} for file in files]})
        files = hub.files_at(name, branch)
        for line in map(json.loads, body.splitlines()):
            if line["key"] == "file":
                files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
        commit = commit_of(files)
        return self.reply({"commitUrl": f"{hub.public_url}/{name}/commit/{commit}", "commitOid": commit})

    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        is_api, name, rest = re.fullmatch(r"(/api/models)?/([^/]+/[^/]+)/?(.*)", path).groups()
        if name not in hub.repositories:
            return self.reply({}, 404, [("X-Error-Code", "RepoNotFound")])
        action, revision, filename = [*rest.split("/", 2), "", ""][:3]
        if (files := hub.files_at(name, revision or "main")) is None:
            return self.reply({}, 404, [("X-Error-Code", "RevisionNotFound")])
        commit = commit_of(files)
        if is_api and action != "tree":
            return self.reply({"id": name, "sha": commit, "siblings": [{"rfilename": file} for file in files]})
        if is_api and not filename:
            return self.reply([{"type": "file", "path": p, "size": len(c), "oid": digest(c)} for p, c in files.items()])
        if filename not in files:
            return self.reply({}, 404, [("X-Error-Code", "EntryNotFound"), ("X-Repo-Commit", commit)])
        return self.reply(files[filename], 200, [("ETag", f'"{digest(files[filename])}"'), ("X-Repo-Commit", commit)])

    do_HEAD = do_GET


@contextmanager
def in_place_of_the_hub(tmp_path, monkeypatch):
    """Every request of this process's client goes to the mock, whatever its address."""
    server = MockHub()
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    server.public_url = constants.ENDPOINT

    def to_loopback(request):
        request.url = request.url.copy_with(scheme="http", host="127.0.0.1", port=server.server_port)

    def client():
        made = default_client_factory()
        made.event_hooks["request"].append(to_loopback)
        return made

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_TOKEN", "hf_dummy")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    for name, value in {"CACHE": str(tmp_path / "cache"), "OFFLINE": False, "DISABLE_XET": True}.items():
        monkeypatch.setattr(constants, f"HF_HUB_{name}", value)
    huggingface_hub.set_client_factory(client)
    try:
        yield server
    finally:
        huggingface_hub.set_client_factory(default_client_factory)
        server.shutdown()
        server.server_close()
