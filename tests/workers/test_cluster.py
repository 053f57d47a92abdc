"""A real Dask scheduler and worker processes."""

import re
import shutil
import subprocess

import numpy as np
import pytest

import robodata_pipelines as robodata
from robodata_pipelines import RobodataError
from robodata_pipelines.recordings.streams import StreamReader
from robodata_pipelines.workers.local import LocalWorkers
from tests.storage.test_storage import Place
from tests.support import rlds
from tests.support.dagster_dev import DagsterDev, browser
from tests.support.lerobots import lacking
from tests.support.reading import Output, command, content, convert, crop, merge
from tests.support.recordings import add_aloha, aloha
from tests.support.servers import PROJECT, DaskCluster, Postgres, find_postgres, free_ports, kill, wait_for
from tests.support.v2 import write_v2
from tests.workers import test_damaged_files

pytestmark = pytest.mark.slow
trapped = test_damaged_files.trapped


@pytest.fixture
def clusters(tmp_path):
    started = []
    yield lambda **options: started.append(DaskCluster(tmp_path / "dask", **options)) or started[-1]
    for cluster in started:
        cluster.stop()


@pytest.fixture
def postgres():
    server = Postgres() if find_postgres() else lacking("PostgreSQL's server is not installed.")
    yield server
    server.stop()


def test_a_worker_is_killed_and_the_dataset_equals_a_local_build(clusters, raw, out, tmp_path):
    noise = np.random.default_rng(0).integers(0, 40, (40, 240, 320, 3), np.uint8)
    for episode in range(12):
        add_aloha(raw, episode, 40, **{"observations/images/wrist": noise})
    cluster = clusters()

    def kill_one(progress):
        if progress.stage.startswith("Encoding") and progress.done == 2:
            kill(cluster.workers[0])

    convert(raw, out, scheduler=cluster.address, progress=kill_one)
    local = convert(raw, tmp_path / "local").root
    assert cluster.workers[0].returncode == -9
    assert content(out) == content(local)
    assert content(crop(out, scheduler=cluster.address).root) == content(crop(local, tmp_path / "local-crop").root)
    assert (
        robodata.stats(out, write=False, scheduler=cluster.address).features
        == robodata.stats(out, write=False, workers=0).features
    )


def test_only_the_cluster_opens_recordings_and_it_sets_damaged_ones_aside(
    clusters, trapped, out, tmp_path, monkeypatch
):
    """The time limit is the build's own, whatever the workers' environment says."""
    cluster = clusters(workers=1, environment={"ROBODATA_READ_SECONDS": "1000"})
    shards = rlds.write_rlds(tmp_path / "rlds", train=[[rlds.episode(n), rlds.episode(n + 1)] for n in (0, 2, 4)])
    monkeypatch.setattr(LocalWorkers, "_run", None)
    monkeypatch.setattr(StreamReader, "container", None)
    built = convert(trapped, out, scheduler=cluster.address)
    assert built.holds([(0, 6)])
    reasons = {each.source: re.search("crashed|took over 6 s", each.reason)[0] for each in built.result.rejected}
    assert reasons == {"crashes.hdf5": "crashed", "hangs.hdf5": "took over 6 s", "later.hdf5": "crashed"}
    assert cluster.workers[0].poll() is None
    built = convert(shards[0].parent, tmp_path / "of-rlds", scheduler=cluster.address)
    assert built.holds([(number, 4) for number in range(6)], rlds.CAMERA)


def test_an_unreachable_scheduler(raw):
    with pytest.raises(RobodataError, match="Cannot reach the Dask scheduler"):
        convert(aloha(raw), scheduler=f"tcp://127.0.0.1:{free_ports(1)[0]}")


def test_a_worker_with_another_version(clusters, raw, tmp_path):
    package = shutil.copytree(PROJECT / "robodata_pipelines", tmp_path / "other/robodata_pipelines")
    (package / "release.py").write_text((package / "release.py").read_text().replace(robodata.__version__, "9.9"))
    cluster = clusters(workers=0)
    cluster.add_worker(environment={"PYTHONPATH": str(package.parent)})
    with pytest.raises(RobodataError, match=r"another version of robodata-pipelines \(9\.9"):
        convert(aloha(raw), scheduler=cluster.address)


def test_a_worker_that_cannot_see_the_storage(clusters, bucket, raw):
    cluster = clusters(workers=1, environment={"AWS_SECRET_ACCESS_KEY": "another-dummy"})
    with pytest.raises(RobodataError, match="cannot see s3://"):
        robodata.convert(aloha(raw), bucket, fps=30, scheduler=cluster.address)


def test_a_late_worker_that_cannot_see_the_storage_sets_no_episode_aside(clusters, raw, out, tmp_path, monkeypatch):
    """The path leads to the recordings only from the first worker's folder, as a mount would."""
    cluster = clusters(workers=1)
    aloha(tmp_path / "dask/raw", [6] * 12)
    monkeypatch.chdir(tmp_path / "dask")

    def replace_worker(progress):
        if progress.stage.startswith("Encoding") and progress.done == 1:
            cluster.add_worker(cwd=tmp_path.parent)
            kill(cluster.workers[0])

    with pytest.raises(RobodataError, match="cannot see /proc/self/cwd/raw"):
        robodata.convert("/proc/self/cwd/raw", out, fps=30, scheduler=cluster.address, progress=replace_worker)
    assert not out.exists()


def test_commands_use_the_labs_cluster_for_the_labs_folders(clusters, raw, tmp_path, monkeypatch):
    cluster = clusters(workers=1)
    aloha(raw / "arm")
    (tmp_path / "robodata.yaml").write_text(f"{{raw: raw, output: data, scheduler: '{cluster.address}'}}")
    monkeypatch.setenv("ROBODATA_CONFIG", str(tmp_path / "robodata.yaml"))
    assert command("convert", raw / "arm", tmp_path / "data/lerobot/arm", "--fps", 30).returncode == 0
    cluster.stop()
    assert "Cannot reach the Dask scheduler" in command("verify", tmp_path / "data/lerobot/arm").stderr
    assert command("convert", raw / "arm", tmp_path / "trial", "--fps", 30).returncode == 0


def test_dagster_on_postgres_the_bucket_the_cluster_and_lerobot_together(
    postgres, clusters, bucket, s3_server, raw, tmp_path, monkeypatch
):
    place = Place(bucket, tmp_path)
    place.upload(aloha(raw / "arm").parent)
    dev = DagsterDev(tmp_path / "lab")
    dev.use_postgres(postgres.url)
    with monkeypatch.context() as patch:
        # The endpoint has to reach every process through the settings alone.
        patch.delenv("AWS_ENDPOINT_URL")
        cluster = clusters()
        where = {"scheduler": cluster.address, "storage_options": {"endpoint_url": s3_server.endpoint}}
        dev.configure(raw=place.raw, output=place.out, defaults={"fps": 30}, **where)
        try:
            assert [run["status"] for run in dev.start().finished(1)] == ["SUCCESS"]
            assert dev.checks("cropped_dataset") == {"loads_in_lerobot": "SUCCEEDED"}
            with browser(dev.url) as page:
                page.goto(f"{dev.url}/assets/cropped_dataset?view=partitions&partition=arm")
                page.get_by_text(f"robodata pull {place.out}/cropped/arm").wait_for()
            assert len(dev.runs()) == 1
        finally:
            dev.stop()
    assert Output(robodata.pull(f"{place.out}/lerobot/arm", tmp_path / "pulled").path).holds([(0, 6), (1, 7), (2, 5)])
    history = [file.read_bytes() for file in (dev.folder / ".dagster").rglob("*") if file.is_file()]
    history.append(subprocess.check_output([find_postgres() / "pg_dump", postgres.url.replace("+psycopg2", "")]))
    assert b"ASSET_MATERIALIZATION" in history[-1]
    assert history
    assert not any(b"dummy-secret" in message for message in history)


def test_a_merge_on_the_cluster(clusters, raw, out, tmp_path):
    members = [aloha(raw), write_v2(tmp_path / "old", {0: (3, 6), 1: (4, 6)})]
    settings = {"drop": ["observations/qvel", "observations/images/wrist"], "trim": True, "holdout": 0.5}
    output = merge(members, out, settings, scheduler=clusters(workers=1).address)
    assert sorted(output.takes + Output(output.result.holdout.path).takes) == [(number, 0) for number in range(5)]


def test_a_paused_worker_is_an_error_and_no_wait_without_end(clusters, raw, out, monkeypatch):
    from distributed import Client

    cluster = clusters(workers=1)
    monkeypatch.setattr("robodata_pipelines.workers.cluster._NO_WORKER_SECONDS", 2)

    def run_out_of_memory(progress):
        if progress.stage.startswith("Encoding") and not progress.done:
            with Client(cluster.address) as client:
                client.run(lambda dask_worker: setattr(dask_worker.memory_manager, "memory_pause_fraction", 1e-9))
                wait_for(lambda: "paused" in str(client.scheduler_info()["workers"]), "the pause")

    with pytest.raises(RobodataError, match="paused for lack of memory"):
        convert(aloha(raw), out, scheduler=cluster.address, progress=run_out_of_memory)
