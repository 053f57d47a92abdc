"""A stand-in for the Hugging Face Hub on 127.0.0.1, with as much as huggingface_hub and lerobot ask of it."""

import base64
import hashlib
import json
import re
import subprocess
import threading
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

TOKEN = "hf_stand_in"
_REPO = r"([^/]+/[^/]+)"


def not_ignored(paths, gitignore, scratch):
    """As git itself judges."""
    scratch.mkdir(exist_ok=True)
    subprocess.run(["git", "init", "-q", scratch], check=True)
    (scratch / ".gitignore").write_text(gitignore)
    words = ["git", "-C", scratch, "check-ignore", "--no-index", "-z", "--stdin"]
    ignored = subprocess.run(words, input="\0".join(paths), capture_output=True, text=True).stdout.split("\0")
    return [path for path in paths if path not in ignored]


def _is_large(path):
    return path.endswith((".mp4", ".parquet"))


def _oid(path, content):
    if _is_large(path):
        return hashlib.sha256(content).hexdigest()
    return hashlib.sha1(b"blob %d\0%b" % (len(content), content)).hexdigest()


class Refusal(Exception):
    """Its arguments are the status, the message and the Hub's error code."""


@dataclass
class Repo:
    private: bool
    commits: dict = field(default_factory=dict)
    tags: dict = field(default_factory=dict)
    large: dict = field(default_factory=dict)

    def commit(self, files):
        self.head = hashlib.sha1(b"%d %d" % (id(self), len(self.commits))).hexdigest()
        self.commits[self.head] = files

    def sha(self, revision):
        sha = self.head if revision in (None, "main") else self.tags.get(revision, revision)
        if sha not in self.commits:
            raise Refusal(404, "Invalid rev id", "RevisionNotFound")
        return sha

    def files(self, revision="main"):
        return self.commits[self.sha(revision)]


class Hub:
    """`before` is called with each request's method and path. `received` has the large files that have arrived."""

    def __init__(self, folder):
        self.repos, self.requests, self.received, self.before = {}, [], [], lambda method, path: None
        self._folder, self._server = folder, ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.hub, self.endpoint = self, f"http://127.0.0.1:{self._server.server_port}"
        self.variables = {
            "HF_ENDPOINT": self.endpoint,
            "HF_HOME": str(folder / "home"),
            "HF_LEROBOT_HOME": str(folder / "lerobot"),
            "HF_TOKEN": TOKEN,
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_XET": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "NO_PROXY": "127.0.0.1",
            "no_proxy": "127.0.0.1",
        }
        threading.Thread(target=self._server.serve_forever, args=[0.05], daemon=True).start()

    def stop(self):
        self._server.shutdown()
        self._server.server_close()

    def add(self, name, private, files=None):
        self.repos[name] = Repo(private)
        self.repos[name].commit({".gitattributes": b"*.mp4 filter=lfs\n"} | (files or {}))

    def answer(self, method, path, body, is_logged_in):
        """JSON, or a file with its headers."""
        self.requests.append((method, path))
        self.before(method, path)
        if not is_logged_in and not path.startswith("/lfs/"):
            raise Refusal(401, "Invalid credentials in Authorization header", "")
        if path == "/api/validate-yaml":
            return {}
        if path == "/api/repos/create":
            return self._create(json.loads(body))
        routes = {
            rf"GET /api/datasets/{_REPO}(?:/revision/(.+))?": self._info,
            rf"GET /api/datasets/{_REPO}/refs": self._refs,
            rf"GET /api/datasets/{_REPO}/tree/([^/]+)/?": self._tree,
            rf"(?:GET|HEAD) /datasets/{_REPO}/resolve/([^/]+)/(.+)": self._resolve,
            rf"POST /api/datasets/{_REPO}/preupload/main": self._preupload,
            rf"POST /datasets/{_REPO}\.git/info/lfs/objects/batch": self._batch,
            rf"PUT /lfs/{_REPO}/(\w+)": self._receive,
            rf"POST /api/datasets/{_REPO}/commit/main": self._commit,
            rf"POST /api/datasets/{_REPO}/tag/(.+)": self._tag,
            rf"DELETE /api/datasets/{_REPO}/tag/(.+)": lambda name, _, tag: self.repos[name].tags.pop(tag),
            rf"PUT /api/datasets/{_REPO}/settings": self._settings,
        }
        for route, handle in routes.items():
            if match := re.fullmatch(route, f"{method} {path}"):
                if match[1] not in self.repos:
                    raise Refusal(404, "Repository not found", "RepoNotFound")
                return handle(match[1], body, *match.groups()[1:])
        raise Refusal(404, f"The stand-in has no {method} {path}", "")

    def _create(self, asked):
        name = f"{asked['organization']}/{asked['name']}"
        answer = {"url": f"{self.endpoint}/datasets/{name}"}
        if name in self.repos:
            raise Refusal(409, "You already created this dataset repo", "", answer)
        self.add(name, asked.get("private") or asked.get("visibility") == "private")
        return answer

    def _settings(self, name, body):
        asked = json.loads(body)
        self.repos[name].private = asked.get("private") or asked.get("visibility") == "private"

    def _info(self, name, _, revision):
        repo = self.repos[name]
        siblings = [{"rfilename": path} for path in repo.files(revision)]
        return {"id": name, "sha": repo.sha(revision), "private": repo.private, "siblings": siblings}

    def _refs(self, name, _):
        def refs(targets):
            return [{"name": ref, "ref": f"refs/{ref}", "targetCommit": sha} for ref, sha in targets.items()]

        return {"branches": refs({"main": self.repos[name].head}), "tags": refs(self.repos[name].tags), "converts": []}

    def _tree(self, name, _, revision):
        listed = [{"type": "directory", "path": "meta", "oid": "0" * 40}]
        for path, content in self.repos[name].files(revision).items():
            entry = {"type": "file", "path": path, "size": len(content), "oid": _oid(path, content)}
            listed.append(entry | {"oid": "0" * 40, "lfs": entry | {"pointerSize": 130}} if _is_large(path) else entry)
        return listed

    def _resolve(self, name, _, revision, path):
        if (content := self.repos[name].files(revision).get(path)) is None:
            raise Refusal(404, "Entry not found", "EntryNotFound")
        return content, {"ETag": f'"{_oid(path, content)}"', "X-Repo-Commit": self.repos[name].sha(revision)}

    def _preupload(self, name, body):
        asked, files = json.loads(body), self.repos[name].files()
        paths = [file["path"] for file in asked["files"]]
        kept = not_ignored(paths, asked.get("gitIgnore", files.get(".gitignore", b"").decode()), self._folder / "git")
        modes = [
            {"path": path, "uploadMode": "lfs" if _is_large(path) else "regular", "shouldIgnore": path not in kept}
            | ({"oid": _oid(path, files[path])} if path in files else {})
            for path in paths
        ]
        return {"files": modes}

    def _batch(self, name, body):
        objects = json.loads(body)["objects"]
        for file in (file for file in objects if file["oid"] not in self.repos[name].large):
            file["actions"] = {"upload": {"href": f"{self.endpoint}/lfs/{name}/{file['oid']}"}}
        return {"transfer": "basic", "objects": objects}

    def _receive(self, name, body, oid):
        if hashlib.sha256(body).hexdigest() != oid:
            raise Refusal(400, "The content does not match its id", "")
        self.repos[name].large[oid] = body
        self.received.append(oid)

    def _commit(self, name, body):
        repo = self.repos[name]
        files = dict(repo.files())
        for kind, value in ((line["key"], line["value"]) for line in map(json.loads, body.splitlines())):
            if kind == "header" and value.get("parentCommit", repo.head) != repo.head:
                raise Refusal(412, "A commit has happened since", "")
            if kind == "deletedFile":
                del files[value["path"]]
            elif kind != "header":
                files[value["path"]] = (
                    base64.b64decode(value["content"]) if kind == "file" else repo.large[value["oid"]]
                )
        repo.commit(files)
        return {"commitOid": repo.head, "commitUrl": f"{self.endpoint}/datasets/{name}/commit/{repo.head}"}

    def _tag(self, name, body, revision):
        repo, tag = self.repos[name], json.loads(body)["tag"]
        if tag in repo.tags:
            raise Refusal(409, "Tag reference exists already", "")
        repo.tags[tag] = repo.sha(revision)


class _Handler(BaseHTTPRequestHandler):
    def _handle(self):
        body, status, headers = self.rfile.read(int(self.headers.get("Content-Length", 0))), 200, {}
        is_logged_in = self.headers.get("Authorization") == f"Bearer {TOKEN}"
        try:
            answer = self.server.hub.answer(self.command, unquote(urlsplit(self.path).path), body, is_logged_in)
        except Refusal as refusal:
            status, message, code, *more = refusal.args
            answer, headers = dict(*more, error=message), {"X-Error-Message": message, "X-Error-Code": code}
        if not isinstance(answer, tuple):
            answer = json.dumps(answer or {}).encode(), headers | {"Content-Type": "application/json"}
        content, headers = answer
        # The tests kill clients.
        with suppress(ConnectionError):
            self.send_response(status)
            for name, value in (headers | {"Content-Length": len(content)}).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else content)

    do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = _handle

    def log_message(self, *_):
        pass
