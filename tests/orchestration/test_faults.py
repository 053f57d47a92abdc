"""What the sensor does when something is slow, down, cancelled, archived or mistyped."""

import errno
import threading
import time

import dagster as dg
import pytest
import yaml

from robodata_pipelines.analysis import previews
from robodata_pipelines.lab import datasets
from robodata_pipelines.orchestration import triggers
from robodata_pipelines.storage.disk_store import DiskStore
from tests.support.lab import ALL, check, failure, shown
from tests.support.reading import command
from tests.support.recordings import THREE, TOP, add_aloha, aloha, vectors
from tests.support.servers import wait_for

pytestmark = pytest.mark.slow


@pytest.fixture
def later(monkeypatch):
    """Moves the clock by which the planner measures pauses."""
    held_back = triggers.held_back

    def move(seconds):
        monkeypatch.setattr(
            triggers, "held_back", lambda tried, seen, now, *more: held_back(tried, seen, now + seconds, *more)
        )

    return move


def red(lab, asset="raw_recordings"):
    keys = lab.instance.get_dynamic_partitions("datasets")
    statuses = lab.instance.get_status_by_partition(dg.AssetKey(asset), keys, triggers.DATASETS.partitions)
    return sorted(key for key, status in statuses.items() if status and status.value == "FAILED")


def test_a_slow_listing_stops_no_other_dataset_is_named_and_still_gets_built(lab, monkeypatch):
    for name in ("a_slow", "quick"):
        add_aloha(lab.raw / name, 0)
    listed, discover = threading.Event(), datasets.discover
    monkeypatch.setattr(datasets, "SLOW_SECONDS", 1)
    monkeypatch.setattr(datasets, "discover", lambda raw, _: (raw.name == "quick" or listed.wait(99)) and discover(raw))
    monkeypatch.setattr("robodata_pipelines.sources.folder.discover", lambda raw, _: time.sleep(1.1) or discover(raw))
    requests = lab.tick()
    assert "takes too long" in requests["a_slow"].tags["robodata/reason.raw_recordings"]
    assert requests["quick"].tags["robodata/reason.raw_recordings"] == "It is not built yet."
    results = {key: lab.launch(request) for key, request in requests.items()}
    assert "noticed late" in shown(results["a_slow"], "raw_recordings")["warnings"]
    assert (lab.output("a_slow").holds([(0, 6)]), lab.wanted()) == (True, {})
    add_aloha(lab.raw / "a_slow", 1)
    listed.set()
    assert wait_for(lab.wanted, "the late answer", 20) == {"a_slow": ALL}


def test_a_full_disk_is_retried_with_back_off_and_never_parks(lab, monkeypatch, later):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    add_aloha(lab.raw / "arm", 0)
    with monkeypatch.context() as patch:
        patch.setattr(DiskStore, "stage", full)
        for _ in range(5):
            later(600)
            assert "tries again by itself" in failure(lab.catch_up()["arm"])
    later(0)
    assert (lab.wanted(), red(lab, "lerobot_dataset")) == ({}, ["arm"])
    later(600)
    assert (lab.catch_up()["arm"].success, red(lab, "lerobot_dataset"), lab.wanted()) == (True, [], {})


def test_a_bucket_that_is_down_shows_red_and_is_built_when_it_is_back(lab, bucket, s3_server, monkeypatch, later):
    add_aloha(lab.raw / "arm", 0)
    lab.configure(output=bucket, defaults={"fps": 30, "crop": False})
    monkeypatch.setenv("ROBODATA_RETRY_SECONDS", "0.2")
    assert lab.catch_up()["arm"].success
    s3_server.stop()
    try:
        add_aloha(lab.raw / "arm", 1)
        later(600)
        for _ in range(4):
            assert "Cannot reach" in failure(lab.catch_up()["arm"])
        assert red(lab) == ["arm"]
    finally:
        s3_server.start()
    later(0)
    monkeypatch.delenv("ROBODATA_RETRY_SECONDS")
    assert shown(wait_for(lab.catch_up, "the next run")["arm"], "lerobot_dataset")["episodes"] == 2


@pytest.mark.parametrize("by_hand", [False, True])
def test_terminate_holds_until_the_input_changes_or_the_night(lab, by_hand):
    add_aloha(lab.raw / "arm", 0)
    tags = lab.tick()["arm"].tags
    lab.terminated({"dagster/partition": "arm"} if by_hand else tags)
    assert [lab.wanted(), lab.wanted(), len(lab.nightly())] == [{}, {}, 1]
    lab.configure(defaults={"fps": 10})
    assert lab.wanted() == {"arm": ALL}
    lab.terminated({"dagster/partition": "arm"} if by_hand else lab.tick()["arm"].tags)
    add_aloha(lab.raw / "arm", 1)
    assert lab.wanted() == {"arm": ALL}
    lab.terminated({"dagster/partition": "arm"} if by_hand else lab.tick()["arm"].tags)
    assert lab.wanted() == {}
    assert command("build").returncode == 0
    assert lab.wanted() == {"arm": ALL}
    lab.configure(defaults={"fsp": 10})
    assert "Did you mean 'fps'" in failure(lab.catch_up()["arm"])


def test_a_parked_dataset_starts_again_when_its_output_is_mended_or_found_damaged(lab):
    aloha(lab.raw / "arm", [3] * 6)
    lab.configure(max_failures=1)
    lab.catch_up()
    for number in range(4):
        (lab.raw / f"arm/episode_{number}.hdf5").unlink()
    assert ("allow_removal" in failure(lab.catch_up()["arm"]), lab.wanted(), lab.nightly()) == (True, {}, [])
    assert command("convert", lab.raw / "arm", lab.folder / "data/lerobot/arm", "--allow-removal").returncode == 0
    assert (lab.catch_up()["arm"].success, lab.wanted()) == (True, {})
    (lab.folder / f"data/lerobot/arm/videos/{TOP}/chunk-000/file-000.mp4").unlink()
    lab.configure(max_failures=1, datasets={"arm": {"crop": {"resize_size": [16, 16]}}})
    assert not lab.catch_up()["arm"].success
    assert lab.launch(*lab.nightly()).success


def test_the_checks_run_after_a_run_was_cancelled_past_its_last_asset(lab):
    add_aloha(lab.raw / "arm", 0)
    request = lab.tick()["arm"]
    run = lab.instance.get_run_by_id(lab.run("arm", ALL, request.tags, checks=[]).run_id)
    lab.instance.report_run_canceled(run)
    request = lab.tick()["arm"]
    lab.terminated(request.tags)
    assert (request.asset_selection, lab.wanted()) == ([], {})
    result = lab.launch(*lab.nightly())
    assert (len(result.get_asset_check_evaluations()), result.get_asset_materialization_events()) == (4, [])
    assert lab.wanted() == {}


def test_an_invalid_robodata_yaml_and_a_lost_mount_show_on_every_partition(lab, later):
    for name in "ab":
        add_aloha(lab.raw / name, 0)
    lab.configure(max_failures=1, defaults={"fps": 30, "crop": False})
    good = (lab.folder / "robodata.yaml").read_text()
    lab.catch_up()
    (lab.folder / "robodata.yaml").write_text("raw: raw\ndefaults: {fps: 30\n")
    assert ["robodata.yaml, line 2" in failure(run) for run in lab.catch_up().values()] == [True, True]
    assert (red(lab), lab.wanted()) == (["a", "b"], {})
    (lab.folder / "robodata.yaml").write_text(good)
    lab.raw.rename(lab.folder / "away")
    assert ["mounted.\nThe sensor tries again" in failure(run) for run in lab.catch_up().values()] == [True, True]
    lab.raw.mkdir()
    later(600)
    assert ["empty, so the recordings of a, b are gone" in failure(run) for run in lab.catch_up().values()] == [
        True
    ] * 2
    assert (red(lab), command("build").returncode) == (["a", "b"], 1)
    (lab.folder / "away").rename(lab.raw)
    lab.catch_up()
    assert (red(lab), lab.wanted()) == ([], {})


def test_an_archived_dataset_is_skipped_and_can_be_retired(lab):
    (aloha(lab.raw / "arm") / "dataset.yaml").write_text("crop: {resize_size: [32, 32]}")
    (lab.raw / "next").mkdir()
    lab.catch_up()
    for is_back in (False, True, False):
        places = lab.raw / "arm", lab.folder / "away"
        places[is_back].rename(places[not is_back])
        result = lab.catch_up()["arm"]
        assert ["recordings are gone" in shown(result, asset).get("reason", "") for asset in ALL] == [not is_back] * 4
    assert "delete its partition" in shown(result, "lerobot_dataset")["reason"]
    lab.terminated({"dagster/partition": "arm"})
    assert (lab.wanted(), "arm: Its recordings are gone" in lab.skipped) == ({}, True)
    result = lab.run("arm")
    assert (lab.wanted(), "arm: Its recordings are gone" in lab.skipped) == ({}, True)
    assert (result.success, lab.output("arm").holds(THREE), lab.wanted()) == (True, True, {})
    assert lab.output("arm", "cropped")[TOP].shape == (18, 32, 32, 3)
    assert lab.run("never_built").success
    lab.instance.delete_dynamic_partition("datasets", "arm")
    assert (lab.wanted(), lab.nightly()) == ({}, [])


def test_a_folder_of_unsupported_files_is_a_red_partition_until_it_is_mended(lab):
    (lab.raw / "empty").mkdir(parents=True)
    (lab.raw / "logs").mkdir()
    (lab.raw / "logs/run_1.tfrecord").write_bytes(b"records")
    lab.configure(max_failures=1)
    (result,) = lab.catch_up().values()
    assert "only run_1.tfrecord" in failure(result)
    assert (red(lab), lab.wanted()) == (["logs"], {})
    (lab.raw / "logs/run_1.tfrecord").unlink()
    lab.catch_up()
    assert (red(lab), lab.wanted()) == ([], {})


def test_a_finding_names_its_episode_as_exclude_takes_it(lab):
    spoiled = vectors(7, 6)
    spoiled[2, 1] = float("nan")
    for number in (1, 3, 5):
        add_aloha(lab.raw / "arm", number)
    add_aloha(lab.raw / "arm", 7, action=spoiled)
    found = check(lab.catch_up()["arm"], "data_quality")
    assert found.description.startswith("episode_7.hdf5: 'action' has NaN")
    lab.configure(datasets={"arm": yaml.safe_load(found.metadata["to_leave_them_out"].value)})
    assert check(lab.catch_up()["arm"], "data_quality").passed
    assert lab.output("arm").holds([(1, 6), (3, 6), (5, 6)])


def test_the_distribution_plot_names_the_joints(lab, monkeypatch):
    add_aloha(lab.raw / "arm", 0)
    lab.configure(datasets={"arm": {"features": {"action": {"names": ["waist", "elbow", "wrist", "gripper"]}}}})
    drawn, text = [], previews.ImageDraw.ImageDraw.text
    monkeypatch.setattr(previews.ImageDraw.ImageDraw, "text", lambda *a, **k: drawn.append(a[2]) or text(*a, **k))
    lab.catch_up()
    assert {"waist", "gripper", "median", "red"} <= {*drawn}


def test_old_automatic_runs_go_with_their_logs_and_runs_by_hand_stay(lab):
    lab.configure(keep_runs_days=1e-6, defaults={"fps": 30, "crop": False})
    add_aloha(lab.raw / "arm", 0)
    ids = [lab.run("arm").run_id]
    for number in (1, 2, 3):
        time.sleep(1)
        add_aloha(lab.raw / "arm", number)
        ids.append(lab.catch_up()["arm"].run_id)
    assert [lab.instance.has_run(run_id) for run_id in ids] == [True, False, True, True]
    assert [bool(list((lab.folder / "home").rglob(f"{run_id}*"))) for run_id in ids] == [True, False, True, True]
    assert lab.wanted() == {}
