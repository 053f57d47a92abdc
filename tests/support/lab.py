"""A lab on a real Dagster instance in this process, whose ticks and runs the test drives."""

import subprocess
import sys

import dagster as dg
import pytest
import yaml

from robodata_pipelines.definitions import defs
from robodata_pipelines.orchestration.triggers import new_episodes_sensor, nightly_backfill
from tests.support.reading import Output

ALL = ["cropped_dataset", "dataset_stats", "lerobot_dataset", "raw_recordings"]


class Lab:
    def __init__(self, folder, instance):
        self.folder, self.instance, self.raw, self.cursor = folder, instance, folder / "raw", None
        self.configure()

    def configure(self, **changes):
        settings = {"raw": "raw", "output": "data", "settle_seconds": 0, "workers": 0, "defaults": {"fps": 30}}
        (self.folder / "robodata.yaml").write_text(yaml.safe_dump(settings | changes))

    def tick(self):
        """Partition → the request for it."""
        with dg.build_sensor_context(
            instance_ref=self.instance.get_ref(), definitions=defs, cursor=self.cursor, resources=defs.resources
        ) as context:
            result = new_episodes_sensor.evaluate_tick(context)
        for request in result.dynamic_partitions_requests:
            self.instance.add_dynamic_partitions(request.partitions_def_name, list(request.partition_keys))
        self.cursor, self.skipped = result.cursor, result.skip_message
        return {request.partition_key: request for request in result.run_requests}

    def nightly(self, schedule=nightly_backfill):
        with dg.build_schedule_context(
            instance=self.instance, repository_def=defs.get_repository_def(), resources=defs.resources
        ) as context:
            return schedule.evaluate_tick(context).run_requests or []

    def wanted(self):
        return {
            key: ALL if request.asset_selection is None else sorted(asset.path[0] for asset in request.asset_selection)
            for key, request in self.tick().items()
        }

    def run(self, key, assets=None, tags=None, checks=None, job="build_dataset", **config):
        job = defs.resolve_job_def(job)
        self.instance.add_dynamic_partitions(job.partitions_def.name, [key] if key else [])
        if assets is not None:
            keys = {dg.AssetKey.from_coercible(asset) for asset in assets}
            job = job.get_subset(asset_selection=keys, asset_check_selection=None if checks is None else {*checks})
        return job.execute_in_process(
            {
                "ops": {name: {"config": values} for name, values in config.items()},
                "loggers": {"console": {"config": {"log_level": "CRITICAL"}}},
            },
            self.instance,
            key,
            raise_on_error=False,
            tags=tags,
        )

    def catch_up(self):
        return {key: self.launch(request) for key, request in self.tick().items()}

    def launch(self, request):
        job = request.job_name or "build_dataset"
        return self.run(request.partition_key, request.asset_selection, request.tags, request.asset_check_keys, job)

    def terminated(self, tags):
        """A run that a person has stopped before it did anything."""
        job = defs.resolve_job_def("build_dataset")
        self.instance.report_run_canceled(self.instance.create_run_for_job(job, tags=tags))

    def output(self, key, kind="lerobot"):
        return Output(self.folder / "data" / kind / key)


@pytest.fixture(scope="session")
def bare_python(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bare")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    return str(folder / "bin/python")


@pytest.fixture
def lab(tmp_path, monkeypatch, bare_python):
    """Its `loads_in_lerobot` runs in a Python without lerobot, which answers at once."""
    monkeypatch.setenv("ROBODATA_CONFIG", str(tmp_path / "robodata.yaml"))
    monkeypatch.setenv("ROBODATA_LEROBOT_PYTHON", bare_python)
    (tmp_path / "home").mkdir()
    (tmp_path / "home/dagster.yaml").write_text("telemetry: {enabled: false}")
    with dg.DagsterInstance.from_config(str(tmp_path / "home")) as instance:
        yield Lab(tmp_path, instance)


def shown(result, asset):
    (event,) = result.asset_materializations_for_node(asset)
    return {key: entry.value for key, entry in event.metadata.items()}


def check(result, name, asset="lerobot_dataset"):
    return next(
        check
        for check in result.get_asset_check_evaluations()
        if (check.check_name, check.asset_key.path) == (name, [asset])
    )


def failure(result):
    return result.get_step_failure_events()[0].step_failure_data.error.message
