"""A real Dagster, started by `robodata up` and driven through GraphQL, as the UI drives it."""

import json
import os
import re
import shutil
import time
import urllib.request
from contextlib import contextmanager

import yaml

from tests.support.lerobots import lacking
from tests.support.reading import ROBODATA, command
from tests.support.servers import free_ports, kill, listens, start, wait_for

LOCATION = {"repositoryLocationName": "robodata_pipelines", "repositoryName": "__repository__"}
FINISHED = ("SUCCESS", "FAILURE", "CANCELED")


@contextmanager
def browser(origin):
    """A page in Chromium that reaches only this origin."""
    from playwright.sync_api import sync_playwright

    chromium = shutil.which(os.environ.get("CHROMIUM", "chromium")) or lacking("Chromium is not on the path.")
    flags = ["--disable-background-networking", "--disable-quic", "--disable-component-update", "--disable-sync"]
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium, args=flags).new_page(
            viewport={"width": 1500, "height": 1400}
        )
        page.set_default_timeout(240_000)
        page.route(re.compile(f"^(?!{re.escape(origin)})"), lambda route: route.abort())
        yield page


class DagsterDev:
    def __init__(self, folder, *init_flags):
        self.folder, self.raw, self.process = folder, folder / "data/raw", None
        assert command("init", folder, *init_flags).returncode == 0

    def configure(self, **settings):
        (self.folder / "robodata.yaml").write_text(yaml.safe_dump({"settle_seconds": 0} | settings))

    def start(self, **environment):
        (port,) = free_ports(1)
        self.url = f"http://127.0.0.1:{port}"
        self.process = start(
            [ROBODATA, "up", "--port", port], self.folder / "log", cwd=self.folder, env=os.environ | environment
        )
        wait_for(lambda: listens(port), "dagster dev")
        wait_for(lambda: self.ask("{ assetNodes { id } }")["assetNodes"], "the definitions")
        return self

    def stop(self):
        if self.process:
            kill(self.process)

    def ask(self, query, **variables):
        body = json.dumps({"query": query, "variables": variables}).encode()
        request = urllib.request.Request(f"{self.url}/graphql", body, {"Content-Type": "application/json"})
        with urllib.request.urlopen(request, timeout=120) as response:
            answer = json.load(response)
        assert "errors" not in answer, answer
        return answer["data"]

    def change(self, mutation, argument, kind, value):
        query = (
            f"mutation($p: {kind}) {{ {mutation}({argument}: $p) {{ __typename ... on PythonError {{ message }} }} }}"
        )
        answer = self.ask(query, p=value)[mutation]
        assert "Error" not in answer["__typename"], answer

    def stop_sensor(self):
        query = """query($p: RepositorySelector!) { sensorsOrError(repositorySelector: $p) {
            ... on Sensors { results { sensorState { id } } } } }"""
        (sensor,) = self.ask(query, p=LOCATION)["sensorsOrError"]["results"]
        self.change("stopSensor", "id", "String", sensor["sensorState"]["id"])

    def wait_for_ticks(self, count):
        query = """query($p: RepositorySelector!, $t: Float) { sensorsOrError(repositorySelector: $p) {
            ... on Sensors { results { sensorState { ticks(afterTimestamp: $t) { status } } } } } }"""
        since = time.time()

        def ticks():
            time.sleep(1)
            return self.ask(query, p=LOCATION, t=since)["sensorsOrError"]["results"][0]["sensorState"]["ticks"]

        wait_for(lambda: sum(tick["status"] != "STARTED" for tick in ticks()) >= count, "the sensor's ticks")

    def add_partition(self, key):
        query = """mutation($r: RepositorySelector!, $k: String!) {
            addDynamicPartition(repositorySelector: $r, partitionsDefName: "datasets", partitionKey: $k) {
            __typename } }"""
        self.ask(query, r=LOCATION, k=key)

    def backfill(self, *keys):
        names = ("raw_recordings", "lerobot_dataset", "dataset_stats", "cropped_dataset")
        wanted = {"partitionNames": keys, "assetSelection": [{"path": [name]} for name in names]}
        self.change("launchPartitionBackfill", "backfillParams", "LaunchBackfillParams!", wanted)

    def launch(self, asset, key, **config):
        """As the Launchpad does, without the checks."""
        selector = LOCATION | {"jobName": "build_dataset", "assetSelection": [{"path": [asset]}]}
        wanted = {
            "selector": selector | {"assetCheckSelection": []},
            "runConfigData": {"ops": {asset: {"config": config}}},
            "executionMetadata": {"tags": [{"key": "dagster/partition", "value": key}]},
        }
        self.change("launchRun", "executionParams", "ExecutionParams!", wanted)

    def use_postgres(self, url):
        """As docs/deployment.md says."""
        file = self.folder / "dagster.yaml"
        storage = {"postgres": {"postgres_url": url}}
        file.write_text(yaml.safe_dump(yaml.safe_load(file.read_text()) | {"storage": storage}))

    def runs(self, key=None, **tags):
        """Oldest first."""
        query = """{ runsOrError { ... on Runs {
            results { id status tags { key value } stepStats { stepKey status } } } } }"""
        runs = [
            run | {"tags": {tag["key"]: tag["value"] for tag in run["tags"]}}
            for run in self.ask(query)["runsOrError"]["results"]
        ]
        return [
            run
            for run in reversed(runs)
            if key in (None, run["tags"].get("dagster/partition")) and tags.items() <= run["tags"].items()
        ]

    def finished(self, count, key=None, **tags):
        def ready():
            time.sleep(1)
            runs = self.runs(key, **tags)
            return len(runs) >= count and all(run["status"] in FINISHED for run in runs) and runs

        return wait_for(ready, f"{count} runs to finish", 400)

    def checks(self, asset):
        query = """query($p: AssetKeyInput!) { assetNodeOrError(assetKey: $p) { ... on AssetNode {
            assetChecksOrError { ... on AssetChecks {
            checks { name executionForLatestMaterialization { status } } } } } } }"""
        checks = self.ask(query, p={"path": [asset]})["assetNodeOrError"]["assetChecksOrError"]["checks"]
        return {check["name"]: (check["executionForLatestMaterialization"] or {}).get("status") for check in checks}

    def metadata(self, asset, key):
        query = """query($p: AssetKeyInput!, $k: [String!]) { assetNodeOrError(assetKey: $p) { ... on AssetNode {
            assetMaterializations(partitions: $k, limit: 1) {
            metadataEntries { label ... on IntMetadataEntry { intValue }
            ... on MarkdownMetadataEntry { mdStr } } } } } }"""
        (event,) = self.ask(query, p={"path": [asset]}, k=[key])["assetNodeOrError"]["assetMaterializations"]
        return {entry["label"]: entry.get("intValue", entry.get("mdStr")) for entry in event["metadataEntries"]}
