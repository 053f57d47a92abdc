"""The review page's server, as `robodata review` starts it, and the requests that the page sends."""

import base64
import io
import json
import os
import urllib.error
import urllib.request
from contextlib import contextmanager
from urllib.parse import urlencode

import numpy as np
from PIL import Image

from tests.support.reading import ROBODATA
from tests.support.recordings import number_in
from tests.support.servers import free_ports, kill, listens, start, wait_for


class Reviewer:
    def __init__(self, folder, arguments):
        (self.port,) = free_ports(1)
        self.folder, self.arguments, self.url = folder, arguments, f"http://127.0.0.1:{self.port}"

    def start(self):
        log = self.folder / "review.log"
        # Starting its workers costs more than all their work on these few frames.
        command, environment = [ROBODATA, "review", *self.arguments, "--port", self.port], {"LOKY_MAX_CPU_COUNT": "1"}
        self.process = start(command, log, cwd=self.folder, env=os.environ | environment)
        wait_for(lambda: self.process.poll() is not None or listens(self.port), "the review page")
        assert self.process.poll() is None, log.read_text()
        self.dataset = self.ask("datasets")[0]

    def stop(self):
        kill(self.process)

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
    reviewer = Reviewer(folder, arguments)
    try:
        reviewer.start()
        yield reviewer
    finally:
        reviewer.stop()


def shown_numbers(page):
    """The number in each camera's picture. An empty one gives 0."""
    addresses = page.locator("#cameras canvas").evaluate_all("all => all.map(canvas => canvas.toDataURL())")
    files = (io.BytesIO(base64.b64decode(address.partition(",")[2])) for address in addresses)
    return [number_in(np.asarray(Image.open(file).convert("RGB"))) for file in files]


def reaching(seed, length=300, poses=8):
    """Six joints that go from one random pose to the next, and slow down at each."""
    places = np.linspace(0, poses - 1, length)
    eased = places - np.sin(2 * np.pi * places) / (2 * np.pi)
    targets = np.random.default_rng(seed).normal(size=(6, poses))
    return np.column_stack([np.interp(eased, np.arange(poses), joint) for joint in targets])


def warped(motion, seed):
    """A copy whose pace drifts by up to 30%, with noise of 5% of each joint's spread; and each row's place in it."""
    random, rows = np.random.default_rng([seed, 1]), np.arange(len(motion))
    pace = np.interp(rows, np.linspace(0, len(motion), 6), random.uniform(0.7, 1.3, 6))
    places = np.r_[0, np.cumsum(pace)[:-1]]
    copy = np.column_stack([np.interp(np.arange(int(places[-1]) + 1), places, joint) for joint in motion.T])
    return copy + random.normal(size=copy.shape) * (0.05 * motion.std(axis=0) + 1e-4), places
