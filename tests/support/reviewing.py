"""The review page's server, as `robodata review` starts it, and the requests that the page sends."""

import json
import urllib.error
import urllib.request
from contextlib import contextmanager
from urllib.parse import urlencode

from tests.support.reading import ROBODATA
from tests.support.servers import free_ports, kill, listens, start, wait_for


class Reviewer:
    def __init__(self, url, dataset=None):
        self.url = url
        self.dataset = dataset or self.ask("datasets")[0]

    def send(self, path, body=None, headers=None):
        """The status and the content."""
        headers = {"Content-Type": "application/json"} | (headers or {})
        request = urllib.request.Request(self.url + path, body and json.dumps(body).encode(), headers)
        try:
            with urllib.request.urlopen(request, timeout=120) as response:
                return response.status, response.read()
        except urllib.error.HTTPError as error:
            with error:
                return error.code, error.read()

    def ask(self, route, body=None, **query):
        content = self.send(f"/api/{route}?{urlencode({'dataset': getattr(self, 'dataset', '')} | query)}", body)[1]
        return content if route in ("strip", "numbers", "thumbnail") else json.loads(content)

    def rows(self, **query):
        return {row["source"]: row for row in self.ask("episodes", **query)["rows"]}

    def decide(self, source, **change):
        return self.ask("decide", {"changes": {self.rows()[source]["id"]: change}})

    def of_episode(self, route, source, **query):
        return self.ask(route, id=self.rows()[source]["id"], version=self.ask("episodes")["version"], **query)


@contextmanager
def reviewing(folder, *arguments):
    (port,) = free_ports(1)
    process = start([ROBODATA, "review", *arguments, "--port", port], folder / "review.log", cwd=folder)
    try:
        wait_for(lambda: process.poll() is not None or listens(port), "the review page")
        assert process.poll() is None, (folder / "review.log").read_text()
        yield Reviewer(f"http://127.0.0.1:{port}")
    finally:
        kill(process)
