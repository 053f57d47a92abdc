"""A stand-in on 127.0.0.1 for a public Google Cloud bucket and a public dataset on the Hub. Both show one folder."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit

URLS = {"gs": "gs://bucket", "hf": "hf://datasets/lab/public"}
ENVIRONMENT = {
    # Otherwise newer releases of gcsfs ask Google for the bucket's type, whatever the endpoint is.
    "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
    "HF_HUB_OFFLINE": "0",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "NO_PROXY": "127.0.0.1",
    "no_proxy": "127.0.0.1",
}


class PublicStorage(ThreadingHTTPServer):
    """`sent` has the name and the size of each piece of a file that was asked for. `listings` counts other requests."""

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder, self.sent, self.listings, endpoint = folder, [], 0, f"http://127.0.0.1:{self.server_port}"
        self.options = {"gs": {"token": "anon", "endpoint_url": endpoint}, "hf": {"token": False, "endpoint": endpoint}}
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def _described(self, path):
        name, status = str(path.relative_to(self.folder)), path.stat()
        tag = hashlib.sha1(b"%d" % status.st_mtime_ns).hexdigest()
        google = {"name": name, "bucket": "bucket", "etag": tag, "updated": "2020-01-01T00:00:00.000Z"}
        return google | {"path": name, "oid": tag, "size": status.st_size, "type": ("file", "directory")[path.is_dir()]}

    def answer(self, path, query):
        """A file, JSON, or None."""
        if file := re.fullmatch(r"(?:/download/storage/v1/b/bucket/o|/datasets/lab/public/resolve/main)/(.+)", path):
            return self.folder / file[1] if (self.folder / file[1]).is_file() else None
        self.listings += 1
        if path == "/api/datasets/lab/public":
            return {"id": "lab/public"}
        if tree := re.fullmatch(r"/api/datasets/lab/public/tree/main/?(.*)", path):
            found = (self.folder / tree[1]).glob("**/*" if query.get("recursive", "").lower() == "true" else "*")
            return list(map(self._described, found)) if (self.folder / tree[1]).is_dir() else None
        if path.rstrip("/") == "/storage/v1/b/bucket/o":
            prefix, items, folders = query.get("prefix", ""), [], set()
            for file in (self._described(file) for file in self.folder.rglob("*") if file.is_file()):
                head, slash, _ = file["name"].removeprefix(prefix).partition("/")
                if file["name"].startswith(prefix):
                    folders.add(f"{prefix}{head}/") if slash and query.get("delimiter") else items.append(file)
            return {"kind": "storage#objects", "items": items, "prefixes": sorted(folders)}
        file = self.folder / path.removeprefix("/storage/v1/b/bucket/o/").lstrip("/")
        return self._described(file) if file.is_file() else None


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        url = urlsplit(self.path)
        answer, status = self.server.answer(unquote(url.path), dict(parse_qsl(url.query))), 200
        if answer is None or "Authorization" in self.headers:
            content, status = b"{}", 404
        elif isinstance(answer, dict | list):
            content = json.dumps(answer).encode()
        else:
            first, _, last = self.headers.get("Range", "bytes=0-").removeprefix("bytes=").partition("-")
            with answer.open("rb") as file:
                file.seek(int(first))
                content = file.read(int(last) + 1 - int(first) if last else -1)
            self.server.sent.append((answer.name, len(content)))
        self.send_response(status)
        self.send_header("Content-Length", len(content))
        self.send_header("X-Error-Code", "EntryNotFound" * (status == 404))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass
