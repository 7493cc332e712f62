"""Enough of the Hugging Face Hub, on loopback, for the real client to push and load."""

import base64
import hashlib
import json
import re
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

TOKEN = "owner-token"


@dataclass
class Repository:
    private: bool
    branches: dict = field(default_factory=lambda: {"main": "0" * 40})
    commits: dict = field(default_factory=lambda: {"0" * 40: {}})

    def files(self, revision="main"):
        return self.commits.get(self.branches.get(revision, revision))


class Hub(ThreadingHTTPServer):
    """Only TOKEN may write, or read a private repository. `cut_uploads` breaks commits halfway."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repositories, self.requests, self.cut_uploads = {}, 0, False


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, status, body=b"", **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in (headers | {"Content_Length": len(body)}).items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    @property
    def is_owner(self):
        return self.headers.get("Authorization") == f"Bearer {TOKEN}"

    def do_GET(self):
        self.server.requests += 1
        found = re.fullmatch(r"/([^/]+/[^/]+)/resolve/([^/]+)/(.+)", urlsplit(self.path).path)
        repository = found and self.server.repositories.get(found[1])
        if not repository or (repository.private and not self.is_owner):
            return self.reply(404, X_Error_Code="RepoNotFound")
        commit = repository.branches.get(unquote(found[2]), found[2])
        if commit not in repository.commits:
            return self.reply(404, X_Error_Code="RevisionNotFound")
        if (content := repository.files(commit).get(unquote(found[3]))) is None:
            return self.reply(404, X_Error_Code="EntryNotFound", X_Repo_Commit=commit)
        self.reply(
            200, content, ETag=f'"{hashlib.sha256(content).hexdigest()}"', X_Repo_Commit=commit
        )

    do_HEAD = do_GET

    def do_POST(self):
        hub, path, length = (
            self.server,
            urlsplit(self.path).path,
            int(self.headers["Content-Length"]),
        )
        if hub.cut_uploads and "/commit/" in path:
            self.rfile.read(length // 2)
            return
        body = self.rfile.read(length)
        if path == "/api/validate-yaml":
            return self.reply(200, {})
        if not self.is_owner:
            return self.reply(403, {"error": "You have no permission to write here."})
        if path == "/api/repos/create":
            asked = json.loads(body)
            name = f"{asked['organization']}/{asked['name']}"
            private = asked.get("private") or asked.get("visibility") == "private"
            hub.repositories.setdefault(name, Repository(private))
            return self.reply(200, {"url": f"{hub.url}/{name}"})
        name, action, branch = re.fullmatch(r"/api/models/(.+)/(\w+)/([^/]+)", path).groups()
        repository, branch = hub.repositories[name], unquote(branch)
        if action == "branch" and branch.startswith("refs/"):
            return self.reply(400, {"error": "Invalid branch name."})
        if action == "branch":
            repository.branches.setdefault(branch, repository.branches["main"])
            return self.reply(200, {})
        if action == "preupload":
            modes = {"uploadMode": "regular", "shouldIgnore": False}
            return self.reply(200, {"files": [f | modes for f in json.loads(body)["files"]]})
        added = [
            line["value"] for line in map(json.loads, body.splitlines()) if line["key"] == "file"
        ]
        commit = hashlib.sha1(body).hexdigest()
        files = {file["path"]: base64.b64decode(file["content"]) for file in added}
        repository.commits[commit] = repository.files(branch) | files
        repository.branches[branch] = commit
        self.reply(200, {"commitUrl": f"{hub.url}/{name}/commit/{commit}", "commitOid": commit})
