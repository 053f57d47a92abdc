"""`robodata build`, as cron runs it."""

import json
import os
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path

import filelock
import pytest

from robodata_pipelines.storage.disk_store import DiskStore
from robodata_pipelines.storage.location import clear_partial_files
from robodata_pipelines.storage.places import locate
from tests.support.lab import ALL, check, shown
from tests.support.reading import ROBODATA, command
from tests.support.recordings import THREE, TOP, add_aloha, age, aloha

pytestmark = pytest.mark.slow


def build(*names):
    done = command("build", *names, "--json")
    return done.returncode, {report["name"]: report for report in map(json.loads, done.stdout.splitlines())}


def test_it_goes_on_past_a_failure_and_its_exit_status_tells_the_worst(lab):
    for name in ("a_bad", "good", "torn"):
        aloha(lab.raw / name)
    (lab.raw / "torn/episode_9.hdf5").write_bytes(b"broken")
    lab.configure(datasets={"a_bad": {"fsp": 3}})
    status, found = build()
    assert (status, [report["status"] for report in found.values()]) == (1, ["failed", "written", "written"])
    assert "line 3: fsp" in found["a_bad"]["error"]
    assert sorted(found["good"]["reasons"]) == ALL
    assert lab.output("good").holds(THREE)
    assert lab.output("torn", "cropped")[TOP].shape == (18, 128, 128, 3)

    lab.configure(datasets={"good": {"crop": {"resize_size": [32, 32]}}})
    done = command("build", "torn", "good")
    assert (done.returncode, done.stdout.splitlines()) == (
        3,
        [
            "good: written (3 episodes). cropped_dataset: The settings have changed: crop.",
            "torn: skipped (3 episodes, 1 set aside). It is up to date.",
        ],
    )
    assert "torn: set aside: episode_9.hdf5" in done.stderr
    assert "Did you mean 'good'" in command("build", "god").stderr
    assert not (lab.folder / "data/.robodata").exists()


def test_it_waits_for_a_growing_file_and_notices_a_touch_only_once(lab):
    age(aloha(lab.raw / "arm"))
    add_aloha(lab.raw / "arm", 3)
    lab.configure(settle_seconds=600)
    status, found = build()
    assert (status, found["arm"]["waiting"], lab.output("arm").holds(THREE)) == (0, ["episode_3.hdf5"], True)
    assert build()[1]["arm"]["waiting"] == ["episode_3.hdf5"]
    lab.configure()
    assert build()[1]["arm"]["converted"] == 1
    os.utime(lab.raw / "arm/episode_0.hdf5")
    assert [(report["status"], len(report["reasons"])) for report in (build()[1]["arm"], build()[1]["arm"])] == [
        ("skipped", 2),
        ("skipped", 0),
    ]
    (lab.folder / f"data/cropped/arm/videos/{TOP}/chunk-000/file-000.mp4").unlink()
    assert list(build()[1]["arm"]["reasons"]) == ["cropped_dataset"]
    assert len(lab.output("arm", "cropped")[TOP]) == 24
    shutil.rmtree(lab.raw / "arm")
    (lab.raw / "next").mkdir()
    assert build()[0] == 0
    (lab.folder / f"data/lerobot/arm/videos/{TOP}/chunk-000/file-000.mp4").unlink()
    assert "has lost files, and its recordings are gone" in build()[1]["arm"]["error"]


def test_a_build_that_starts_while_dagster_writes_to_the_cache_fails_no_run(lab, monkeypatch):
    aloha(lab.raw / "arm")
    lab.configure(defaults={"fps": 30, "crop": False})
    store, replace, cleared = DiskStore(locate(lab.folder / "data/lerobot/arm")), Path.replace, set()

    def after_a_build_began(partial, file):
        if Path(file).parent == store.cache.path and Path(file).name not in cleared:
            with suppress(filelock.Timeout), filelock.FileLock(store.cache.path.with_name("lock"), timeout=0):
                cleared.add(Path(file).name)
                clear_partial_files(store.cache)
        return replace(partial, file)

    monkeypatch.setattr(Path, "replace", after_a_build_began)
    assert lab.catch_up()["arm"].success
    os.utime(lab.raw / "arm/episode_0.hdf5")
    assert (lab.catch_up()["arm"].success, lab.wanted(), lab.output("arm").holds(THREE)) == (True, {}, True)
    assert {"surveys.table", "folders.json", "convert-receipt.json"} <= cleared


def test_beside_dagster_whose_ui_catches_up_without_encoding(lab, encodings):
    aloha(lab.raw / "arm")
    with subprocess.Popen([ROBODATA, "build"]) as beside:
        assert lab.run("arm").success
    assert (beside.returncode, lab.output("arm").holds(THREE), lab.wanted()) == (0, True, {})
    for change in (lambda: add_aloha(lab.raw / "arm", 3), lambda: (lab.raw / "arm/bad.hdf5").write_bytes(b"broken")):
        change()
        build()
        encodings.clear()
        result = lab.catch_up()["arm"]
        assert [shown(result, asset)["episodes"] for asset in ALL] == [4] * 4
        assert (encodings, lab.wanted()) == ([], {})
    assert not check(result, "episodes_complete").passed
