"""The assets, checks and planner, on a real Dagster instance in this process."""

import os
import shutil
import socket
import sys
import time

import dagster as dg
import pytest

from robodata_pipelines.analysis.lerobot_check import LerobotProcess
from robodata_pipelines.definitions import defs
from robodata_pipelines.lab.config import partition_key
from robodata_pipelines.orchestration import runs
from robodata_pipelines.storage import location
from tests.support.lab import ALL, check, failure, shown
from tests.support.reading import convert
from tests.support.recordings import TOP, add_aloha, age, aloha, buffer, vectors, write_hdf5

pytestmark = pytest.mark.slow


def test_what_a_run_shows(lab):
    aloha(lab.raw / "arm")
    (lab.raw / "arm/![x](y).hdf5").write_bytes(b"broken")
    lab.configure(datasets={"arm": {"task": "<img src=x> [a](b)"}})
    result = lab.catch_up()["arm"]
    built = shown(result, "lerobot_dataset")
    assert [built[key] for key in ("episodes", "frames", "episodes_encoded", "episodes_reused")] == [3, 18, 3, 0]
    assert built["hours"] == pytest.approx(18 / 30 / 3600, abs=1e-5)
    assert f"root='{lab.folder}/data/lerobot/arm'" in built["load"]
    for asset, key in (
        ("raw_recordings", "contact_sheet"),
        ("lerobot_dataset", "contact_sheet"),
        ("cropped_dataset", "before_and_after"),
        ("dataset_stats", "distributions"),
    ):
        assert shown(result, asset)[key].startswith("![preview](data:image/")
    assert shown(result, "dataset_stats")["stats of action"].records[0].data["max"] == "2004"
    assert shown(result, "raw_recordings")["episode_list"].records[0].data["Task"] == "<img src=x> [a](b)"
    assert r"\<img src=x\> \[a\](b)" in (lab.folder / "data/lerobot/arm/README.md").read_text()
    complete = check(result, "episodes_complete")
    assert (result.success, complete.passed, complete.partition) == (True, False, "arm")
    assert r"!\[x\](y).hdf5" in complete.description
    assert "lerobot is not installed" in check(result, "loads_in_lerobot", "cropped_dataset").description
    assert lab.output("arm", "cropped")[TOP].shape == (18, 128, 128, 3)
    assert lab.wanted() == {}


def test_the_lerobot_check_passes(lab, lerobot, monkeypatch):
    monkeypatch.setenv("ROBODATA_LEROBOT_PYTHON", str(lerobot.python))
    aloha(lab.raw / "arm")
    loaded = check(lab.run("arm", ["lerobot_dataset"]), "loads_in_lerobot")
    assert loaded.passed
    assert "3 episodes and 18 frames" in loaded.description


def test_lerobot_is_started_only_for_a_check_that_needs_it(lab, monkeypatch):
    add_aloha(lab.raw / "arm", 0)
    started, start = [], LerobotProcess.start
    monkeypatch.setattr(LerobotProcess, "start", lambda process: started.append(process) or start(process))
    for names, count in (([], 0), (["data_quality"], 0), (["loads_in_lerobot"], 2)):
        checks = [dg.AssetCheckKey(dg.AssetKey("lerobot_dataset"), name) for name in names]
        assert (lab.run("arm", ["lerobot_dataset"], checks=checks).success, len(started)) == (True, count)


def test_the_planner_requests_only_what_is_stale(lab):
    aloha(lab.raw / "arm")
    lab.catch_up()
    os.utime(lab.raw / "arm/episode_0.hdf5")
    assert shown(lab.catch_up()["arm"], "lerobot_dataset")["status"] == "skipped"
    assert lab.wanted() == {}
    lab.configure(datasets={"arm": {"stats": {"quantiles": "lerobot"}}})
    assert lab.wanted() == {"arm": ["cropped_dataset", "dataset_stats"]}
    lab.catch_up()
    shutil.rmtree(lab.folder / "data/cropped/arm")
    assert lab.wanted() == {"arm": ["cropped_dataset"]}
    lab.catch_up()
    for content in (7, 0):
        add_aloha(lab.raw / "arm", content, name="episode_0.hdf5")
        assert lab.wanted() == {"arm": ALL}
        lab.catch_up()
        assert lab.output("arm").numbers()[0] == content * 1000
    assert lab.wanted() == {}


def test_the_planner_follows_what_happens_to_the_outputs(lab):
    aloha(lab.raw / "arm")
    lab.catch_up()
    convert(lab.raw / "arm", lab.folder / "data/lerobot/arm", task="By hand.")
    assert lab.wanted() == {"arm": ["cropped_dataset", "dataset_stats"]}
    lab.catch_up()
    assert (lab.output("arm", "cropped").tasks[0], lab.wanted(), lab.nightly()) == ("By hand.", {}, [])
    (lab.folder / "data/lerobot/arm/data/chunk-000/file-000.parquet").unlink()
    (request,) = lab.nightly()
    lab.launch(request)
    assert lab.output("arm").holds([(0, 6), (1, 7), (2, 5)])
    lab.configure(datasets={"arm": {"crop": False}})
    assert "no longer follows" in shown(lab.catch_up()["arm"], "cropped_dataset")["reason"]


def test_a_run_that_fails_after_its_last_asset_is_repeated(lab, monkeypatch):
    add_aloha(lab.raw / "arm", 0)
    with monkeypatch.context() as patch:
        patch.setattr("robodata_pipelines.orchestration.checks.find_in_output", lambda _: 1 / 0)
        assert not lab.catch_up()["arm"].success
    again = lab.catch_up()["arm"]
    assert (again.success, again.get_asset_materialization_events()) == (True, [])
    assert check(again, "data_quality").partition == "arm"
    assert lab.wanted() == {}


def test_a_key_given_twice_a_foreign_name_and_a_vanished_folder_stop_no_other_dataset(lab):
    for name in ("good", "twice"):
        add_aloha(lab.raw / name, 0)
    shutil.copytree(lab.raw / "good", lab.raw / os.fsdecode(b"caf\xe9"))
    with (lab.folder / "robodata.yaml").open("a") as file:
        file.write("max_failures: 1\ndatasets:\n  twice: {fps: 10, fps: 20}\n")
    foreign, good, twice = (result for _, result in sorted(lab.catch_up().items()))
    assert good.success
    assert "'fps' is given twice" in failure(twice)
    assert "not valid UTF-8" in failure(foreign)
    shutil.rmtree(lab.raw / "good")
    assert (lab.catch_up()["good"].success, lab.wanted()) == (True, {})
    assert "good: Its recordings are gone" in lab.skipped


def test_stats_samples_pictures_of_new_episodes_only(lab, monkeypatch):
    from robodata_pipelines.analysis.measuring import PictureTask

    aloha(lab.raw / "arm")
    lab.catch_up()
    sampled, call = [], PictureTask.__call__
    monkeypatch.setattr(PictureTask, "__call__", lambda task: sampled.append(task.pictures.episode) or call(task))
    add_aloha(lab.raw / "arm", 3)
    lab.catch_up()
    assert sampled == [3, 3]
    lab.run("arm", ["dataset_stats"], dataset_stats={"force": True})
    assert sampled[2:] == [0, 0, 1, 1, 2, 2, 3, 3]


def test_no_crop_wanted_is_not_retried(lab):
    aloha(lab.raw / "uncropped")
    (lab.raw / "uncropped/dataset.yaml").write_text("crop: false")
    write_hdf5(lab.raw / "blind.h5", {"action": vectors(0, 5)})
    reasons = {key: shown(result, "cropped_dataset")["reason"] for key, result in lab.catch_up().items()}
    assert reasons == {"blind": "The dataset has no camera.", "uncropped": "The settings say `crop: false`."}
    assert lab.wanted() == {}


def test_one_datasets_mistake_stops_only_it_and_not_for_ever(lab):
    lab.configure(max_failures=2, datasets={"bad": {"fsp": 3}})
    for name in ("bad", "good"):
        add_aloha(lab.raw / name, 0)
    first = lab.catch_up()
    assert first["good"].success
    assert "Did you mean 'fps'" in failure(first["bad"])
    assert list(lab.catch_up()) == ["bad"]
    assert lab.wanted() == {}
    assert "bad: It is parked after 2 failures" in lab.skipped
    lab.configure()
    assert lab.catch_up()["bad"].success


def test_automatic_runs_wait_and_come_back(lab):
    lab.configure(settle_seconds=600)
    add_aloha(lab.raw / "arm", 0)
    result = lab.catch_up()["arm"]
    assert result.success
    assert not result.asset_materializations_for_node("lerobot_dataset")
    assert lab.wanted() == {}
    age(lab.raw)
    lab.catch_up()
    add_aloha(lab.raw / "arm", 1)
    assert lab.wanted() == {}
    lab.run("arm")
    assert (lab.output("arm").lengths, lab.wanted()) == ([6, 6], {})


def test_a_waiting_episode_is_taken_once_it_is_quiet(lab):
    buffer(lab.raw / "a.zarr", [(0, 3), (1, 3)])
    lab.configure(settle_seconds=600)
    assert "a.zarr:1" in shown(lab.catch_up()["a"], "lerobot_dataset")["waiting"]
    assert lab.wanted() == {}
    lab.configure(settle_seconds=0.01)
    lab.catch_up()
    assert (lab.output("a").lengths, lab.wanted()) == ([3, 3], {})


def test_a_half_copied_buffer_waits_although_the_copy_keeps_old_times(lab, tmp_path):
    episodes = [(1, 4), (2, 4), (3, 4)]
    whole = buffer(tmp_path / "whole.zarr", episodes, version=3)
    age(whole)
    copy = shutil.copytree(whole, lab.raw / "a.zarr")
    late = sorted(file for file in copy.glob("data/top/c/**/*") if file.is_file())
    for file in late:
        file.unlink()
    age(lab.raw)
    lab.configure(settle_seconds=600)
    for file in late:
        assert lab.catch_up()["a"].success
        assert not (lab.folder / "data/lerobot/a").exists() or lab.output("a").holds(episodes[:1])
        shutil.copy2(whole / file.relative_to(copy), file)
    lab.catch_up()
    assert (lab.output("a").holds(episodes), lab.wanted()) == (True, {})


def test_chunks_that_come_after_a_build_are_found_at_night(lab, tmp_path):
    episodes = [(1, 4), (2, 4)]
    chunk = buffer(lab.raw / "a.zarr", episodes, version=3) / "data/top/c/1/0/0/0"
    chunk.rename(tmp_path / "late")
    lab.catch_up()
    assert lab.wanted() == {}
    (tmp_path / "late").rename(chunk)
    (request,) = lab.nightly()
    lab.launch(request)
    assert (lab.output("a").holds(episodes), lab.nightly()) == (True, [])


def test_any_name_is_a_safe_key_and_no_key_leaves_the_roots(lab):
    names = ["a b", "a_b", "a,b", "..x", "x..y", "抓取", "x\ny", "-", "n" * 200]
    keys = {partition_key(name) for name in names}
    assert len(keys) == len(names)
    assert all(key[0].isalnum() and key.isascii() and not set(key) & set(" ,/\n") and ".." not in key for key in keys)
    add_aloha(lab.raw / "抓 取", 0)
    add_aloha(lab.folder / "secret", 0)
    (key,) = lab.catch_up()
    assert lab.output(key).tasks[0] == "抓 取"
    assert "cannot be a dataset's partition key" in failure(lab.run("../secret"))


def test_a_run_without_a_process_is_failed_and_one_in_flight_is_left_alone(lab):
    add_aloha(lab.raw / "arm", 0)
    job = defs.resolve_job_def("build_dataset")
    run = lab.instance.create_run_for_job(job, status=dg.DagsterRunStatus.STARTED, tags={"dagster/partition": "arm"})
    with runs.heartbeat(lab.instance, run.run_id):
        assert lab.wanted() == {}
    lab.instance.add_run_tags(
        run.run_id, {runs.HEARTBEAT_TAG: f"{run.run_id} {time.time()} 1 0 other-{socket.gethostname()}"}
    )
    assert lab.wanted() == {}
    lab.instance.add_run_tags(run.run_id, {runs.HEARTBEAT_TAG: f"{run.run_id} {time.time() - 999} 1 0 other-host"})
    assert lab.wanted() == {"arm": ALL}
    assert lab.instance.get_run_by_id(run.run_id).is_failure


def test_a_thousand_datasets_are_all_reached_and_no_chunk_is_listed(lab, monkeypatch):
    first = buffer(lab.raw / "d0/a.zarr", [(0, 9)])
    for number in range(1, 1000):
        shutil.copytree(first, lab.raw / f"d{number}/a.zarr", copy_function=os.link)
    listed, scan = [], location._scan
    monkeypatch.setattr(location, "_scan", lambda folder: listed.append(folder) or scan(folder))
    ticks = [lab.tick() for _ in range(3)]
    assert len({key for tick in ticks for key in tick}) == 75
    assert len(lab.nightly()) == 1000
    assert not [folder for folder in listed if "a.zarr/data/" in folder]


def test_lerobot_loads_the_last_shard_after_a_build_and_all_once_at_night(lab, monkeypatch):
    monkeypatch.setenv("ROBODATA_LEROBOT_PYTHON", sys.executable)
    monkeypatch.setattr("robodata_pipelines.dataset.metadata.EPISODES_PER_FILE", 2)
    lab.configure(datasets={"arm": {"crop": False}})
    aloha(lab.raw / "arm", (6, 7, 5))
    assert "1 episodes and 5 frames" in check(lab.catch_up()["arm"], "loads_in_lerobot").description
    night = lab.launch(*lab.nightly())
    assert "3 episodes and 18 frames" in check(night, "loads_in_lerobot").description
    assert (night.get_asset_materialization_events(), lab.nightly(), lab.wanted()) == ([], [], {})
    add_aloha(lab.raw / "arm", 3)
    assert (lab.catch_up()["arm"].success, len(lab.nightly())) == (True, 1)
