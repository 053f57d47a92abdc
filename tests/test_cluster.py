"""A real Dask scheduler and worker processes."""

import shutil

import numpy as np
import pytest

import robodata_pipelines as robodata
from robodata_pipelines import RobodataError
from tests.support.dagster_dev import DagsterDev
from tests.support.reading import Output, convert, crop, snapshot
from tests.support.recordings import add_aloha, aloha
from tests.support.servers import PROJECT, DaskCluster, free_ports, kill
from tests.test_storage import Place

pytestmark = pytest.mark.slow


@pytest.fixture
def clusters(tmp_path):
    started = []
    yield lambda **options: started.append(DaskCluster(tmp_path / "dask", **options)) or started[-1]
    for cluster in started:
        cluster.stop()


def content(root):
    return {path: digest for path, digest in snapshot(root).items() if path != "meta/robodata.json"}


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


def test_an_unreachable_scheduler(raw):
    with pytest.raises(RobodataError, match="Cannot reach the Dask scheduler"):
        convert(aloha(raw), scheduler=f"tcp://127.0.0.1:{free_ports(1)[0]}")


def test_a_worker_with_another_version(clusters, raw, tmp_path):
    package = shutil.copytree(PROJECT / "robodata_pipelines", tmp_path / "other/robodata_pipelines")
    (package / "__init__.py").write_text((package / "__init__.py").read_text().replace(robodata.__version__, "9.9"))
    cluster = clusters(workers=0)
    cluster.add_worker({"PYTHONPATH": str(package.parent)})
    with pytest.raises(RobodataError, match=r"another version of robodata-pipelines \(9\.9"):
        convert(aloha(raw), scheduler=cluster.address)


def test_a_worker_that_cannot_see_the_storage(clusters, bucket, raw):
    cluster = clusters(workers=1, environment={"AWS_SECRET_ACCESS_KEY": "another-dummy"})
    with pytest.raises(RobodataError, match="cannot see s3://"):
        robodata.convert(aloha(raw), bucket, fps=30, scheduler=cluster.address)


def test_dagster_the_bucket_and_the_cluster_together(clusters, bucket, s3_server, raw, tmp_path, monkeypatch):
    place = Place(bucket, tmp_path)
    place.upload(aloha(raw / "arm").parent)
    dev = DagsterDev(tmp_path / "lab")
    with monkeypatch.context() as patch:
        # The endpoint has to reach every process through the settings alone.
        patch.delenv("AWS_ENDPOINT_URL")
        cluster = clusters()
        where = {"scheduler": cluster.address, "storage_options": {"endpoint_url": s3_server.endpoint}}
        dev.configure(raw=place.raw, output=place.out, defaults={"fps": 30}, **where)
        try:
            assert [run["status"] for run in dev.start().finished(1)] == ["SUCCESS"]
            assert dev.checks("cropped_dataset") == {"loads_in_lerobot": "SUCCEEDED"}
        finally:
            dev.stop()
    assert Output(robodata.pull(f"{place.out}/lerobot/arm", tmp_path / "pulled").path).holds([(0, 6), (1, 7), (2, 5)])
    history = [file.read_bytes() for file in (dev.folder / ".dagster").rglob("*") if file.is_file()]
    assert history
    assert not any(b"dummy-secret" in one for one in history)
