"""A mock Hub on loopback. Its responses have the fields that `huggingface_hub`'s client reads."""

import base64
import hashlib
import json
import os
import re
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse

import yaml
from huggingface_hub import constants

TOKEN = "hf_mock"
REPO = r"(model|space)s/([^/]+/[^/]+)"


@dataclass
class Repo:
    private: bool
    files: dict = field(default_factory=dict)
    protected: bool = False

    @property
    def commit(self):
        return hashlib.sha1(b"".join(self.files.values())).hexdigest()


class MockHub(ThreadingHTTPServer):
    """`commit_error` is an HTTP status for every commit, or `drop` to close the connection.

    `access_token` and `organization_role` are the permissions of the user `me`, who is a member of `org`.
    """

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url, self.repos, self.blobs, self.commit_error = f"http://127.0.0.1:{self.server_port}", {}, {}, None
        self.access_token, self.organization_role, self.has_paid_plan = {"role": "write"}, "write", True

    def can_write(self, repo_id):
        namespace = repo_id.partition("/")[0]
        if self.access_token["role"] == "fineGrained":
            scopes = self.access_token["fineGrained"]["scoped"]
            return any(s["entity"]["name"] in (namespace, repo_id) and "repo.write" in s["permissions"] for s in scopes)
        is_member = namespace == "me" or (namespace == "org" and self.organization_role != "read")
        return self.access_token["role"] == "write" and is_member


@contextmanager
def serve_hub(monkeypatch):
    """Points this process and its subprocesses at a new `MockHub`, whatever `HF_HUB_*` variables the caller has set."""
    server = MockHub()
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    for name in [name for name in os.environ if name.startswith("HF_HUB_")]:
        monkeypatch.delenv(name)
    settings = {
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_XET": True,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": False,
        "HF_HUB_ETAG_TIMEOUT": 60,
        "HF_HUB_DOWNLOAD_TIMEOUT": 60,
    }
    for name, value in settings.items():
        monkeypatch.setattr(constants, name, value)  # The client read the environment when it was imported.
        monkeypatch.setenv(name, str(value))
    monkeypatch.setattr(constants, "ENDPOINT", server.url)
    monkeypatch.setenv("HF_ENDPOINT", server.url)
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    try:
        yield server
    finally:
        server.shutdown()
        server.server_close()


def validate_card(content):
    """Returns the Hub's errors for the metadata of a README.md."""
    header = re.match(r"---\n(.*?)\n---\n", content, re.DOTALL)
    card_data = yaml.safe_load(header[1]) if header else {}
    types = [result["dataset"]["type"] for model in card_data.get("model-index", ()) for result in model["results"]]
    return [
        {"message": f'"dataset.type" with value "{value}" fails to match the required pattern'}
        for value in types
        if not re.fullmatch(r"(?:[\w-]+/)?[\w.-]+", value, re.ASCII)
    ]


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def send_content(self, content, status=200, **headers):
        body = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in (headers | {"Content_Length": len(body), "Content_Type": "application/json"}).items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        self.wfile.write(body * (self.command != "HEAD"))

    def do_GET(self):
        path, hub = unquote(urlparse(self.path).path), self.server
        if path == "/api/whoami-v2":
            organizations = [{"name": "org", "roleInOrg": hub.organization_role}]
            return self.send_content({"name": "me", "orgs": organizations, "auth": {"accessToken": hub.access_token}})
        api, file = re.fullmatch(rf"/api/{REPO}(/.*)?", path), re.fullmatch(r"/([^/]+/[^/]+)/resolve/\w+/(.*)", path)
        repo = hub.repos.get((api[1], api[2]) if api else file and ("model", file[1]))
        if repo is None or (repo.private and self.headers["Authorization"] != f"Bearer {TOKEN}"):
            return self.send_content({"error": "Repository not found"}, 404, X_Error_Code="RepoNotFound")
        if api and api[3] == "/auth-check/write":
            return (
                self.send_content({})
                if hub.can_write(api[2])
                else self.send_content({"error": "No write permission"}, 403)
            )
        if api and not (api[3] or "").startswith("/tree"):
            siblings = [{"rfilename": name} for name in repo.files]
            info = {"id": api[2], "private": repo.private, "sha": repo.commit, "siblings": siblings}
            return self.send_content(info | ({"visibility": "protected"} if repo.protected else {}))
        if api and api[3].count("/") == 2:
            return self.send_content(
                [{"type": "file", "path": n, "size": len(c), "oid": repo.commit} for n, c in repo.files.items()]
            )
        if api or file[2] not in repo.files:
            return self.send_content({}, 404, X_Error_Code="EntryNotFound", X_Repo_Commit=repo.commit)
        content = repo.files[file[2]]
        return self.send_content(content, ETag=f'"{hashlib.sha256(content).hexdigest()}"', X_Repo_Commit=repo.commit)

    do_HEAD = do_GET

    def do_PUT(self):
        self.server.blobs[self.path.rpartition("/")[2]] = self.rfile.read(int(self.headers["Content-Length"]))
        self.send_content({})

    def do_POST(self):
        hub, body = self.server, self.rfile.read(int(self.headers["Content-Length"]))
        if self.headers["Authorization"] != f"Bearer {TOKEN}":
            return self.send_content({"error": "Invalid credentials"}, 401)
        if commit := re.fullmatch(rf"/api/{REPO}/commit/main", self.path):
            return self.apply_commit(hub.repos[commit.groups()], commit[2], map(json.loads, body.splitlines()))
        request = json.loads(body)
        if self.path == "/api/repos/create":
            key = request["type"], f"{request['organization']}/{request['name']}"
            if not hub.can_write(key[1]):
                return self.send_content({"error": "No permission to create a repository in this namespace"}, 403)
            if request.get("sdk") == "gradio" and not hub.has_paid_plan:
                return self.send_content({"error": "Gradio Spaces need a paid plan"}, 402)
            hub.repos[key] = Repo(request["visibility"] == "private")
            return self.send_content({"url": f"{hub.url}/{'spaces/' * (key[0] == 'space')}{key[1]}"})
        if "/preupload/" in self.path:
            modes = {f["path"]: "lfs" if f["path"].endswith(".safetensors") else "regular" for f in request["files"]}
            return self.send_content(
                {"files": [{"path": p, "uploadMode": m, "shouldIgnore": False} for p, m in modes.items()]}
            )
        if self.path.endswith("/objects/batch"):
            actions = [o | {"actions": {"upload": {"href": f"{hub.url}/lfs/{o['oid']}"}}} for o in request["objects"]]
            return self.send_content({"objects": actions})
        if self.path == "/api/validate-yaml":
            errors = validate_card(request["content"])
            return self.send_content({"errors": errors}, 400 if errors else 200)
        return self.send_content({}, 404)

    def apply_commit(self, repo, name, lines):
        if not self.server.can_write(name):
            return self.send_content({"error": "No write permission"}, 403)
        if self.server.commit_error == "drop":
            return self.connection.close()
        if self.server.commit_error:
            return self.send_content({"error": "Storage limit reached"}, self.server.commit_error)
        for key, value in ((line["key"], line["value"]) for line in lines):
            if key == "deletedFile":
                del repo.files[value["path"]]
            elif key != "header":
                content = self.server.blobs[value["oid"]] if key == "lfsFile" else base64.b64decode(value["content"])
                repo.files[value["path"]] = content
        return self.send_content(
            {"commitUrl": f"{self.server.url}/{name}/commit/{repo.commit}", "commitOid": repo.commit}
        )
