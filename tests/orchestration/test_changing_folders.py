"""A lab removes nothing by itself while a folder is being copied, moved or mounted."""

import json
import os
import shutil
import time
from types import SimpleNamespace

import pytest

from robodata_pipelines.lab import building, datasets, project, watching
from tests.support.lab import check, failure, shown
from tests.support.reading import command
from tests.support.recordings import add_aloha, age, aloha, buffer

pytestmark = pytest.mark.slow
SETTINGS = {"settle_seconds": 30, "defaults": {"fps": 30, "crop": False}}
PAUSE, QUIET = 200, 301


@pytest.fixture
def clock(monkeypatch):
    """`clock.offset` is how far the time by which folders are watched is ahead."""
    clock = SimpleNamespace(offset=0, time=lambda: time.time() + clock.offset)
    monkeypatch.setattr(watching, "time", clock)
    return clock


def rest(lab, clock, seconds):
    """Lets the sensor finish its work, before and after so many seconds. Gives the runs."""
    runs = []
    for step in (0, seconds):
        clock.offset += step
        while started := lab.catch_up():
            runs += started.values()
            assert len(runs) < 9
    return runs


def numbers(lab, key, kind="lerobot"):
    return [number for number, _ in lab.output(key, kind).takes]


def test_a_folder_that_is_copied_back_slowly_changes_no_output(lab, clock):
    aloha(lab.raw / "arm", [3] * 4)
    (lab.raw / "arm/review.yaml").write_text("- {source: episode_1.hdf5, decision: drop}")
    (lab.raw / "next").mkdir()
    age(lab.raw)
    lab.configure(**SETTINGS, merges={"all": {"from": ["arm"], "export": "v2.1"}})
    rest(lab, clock, 0)
    manifests = sorted(lab.folder.glob("data/*/[a-z]*/meta/robodata.json"))
    before = [file.read_bytes() for file in manifests]
    away = (lab.raw / "arm").rename(lab.folder / "away")
    rest(lab, clock, QUIET)
    (lab.raw / "arm").mkdir()
    for name in ("episode_3.hdf5", "episode_1.hdf5", "review.yaml", "episode_2.hdf5", "episode_0.hdf5"):
        shutil.copy2(away / name, lab.raw / "arm")
        assert all(run.success for run in rest(lab, clock, PAUSE))
        assert (len(manifests), [file.read_bytes() for file in manifests]) == (3, before)
    assert (rest(lab, clock, QUIET), numbers(lab, "all", "merged")) == ([], [0, 2, 3])

    # A review that is deleted on purpose ends, once the folder is quiet.
    (lab.raw / "arm/review.yaml").unlink()
    assert (rest(lab, clock, PAUSE), "has lost review.yaml" in lab.skipped) == ([], True)
    rest(lab, clock, QUIET)
    assert numbers(lab, "all", "merged") == [0, 2, 3, 1]


def test_a_removal_follows_when_the_folder_is_quiet_or_when_a_person_asks(lab, clock, monkeypatch):
    folder = aloha(lab.raw / "arm", [3] * 4)
    age(folder)
    lab.configure(**SETTINGS)
    lab.catch_up()
    (folder / "episode_0.hdf5").unlink()
    age(add_aloha(folder, 4))
    (run,) = rest(lab, clock, PAUSE)
    assert "until the folder has not changed for 300 s" in shown(run, "lerobot_dataset")["warnings"]
    assert "episode_0.hdf5" in check(run, "episodes_complete").metadata["vanished"].value.replace("\\", "")
    assert (numbers(lab, "arm"), "have vanished" in lab.skipped) == ([0, 1, 2, 3, 4], True)

    # rsync is still writing a large file. A log is no reason to wait.
    clock.offset += QUIET
    for name, is_wanted in ((".episode_0.hdf5.Ab12", False), ("recorder.log", True)):
        (folder / name).touch()
        os.utime(folder / name, (clock.time(),) * 2)
        assert bool(lab.wanted()) == is_wanted
        clock.offset += QUIET

    # The folder starts to go while the run waits for its lock.
    build = datasets.build_convert
    with monkeypatch.context() as patch:
        patch.setattr(datasets, "build_convert", lambda *all: (folder / "episode_1.hdf5").unlink() or build(*all))
        assert "no episode was removed" in failure(lab.catch_up()["arm"])
    rest(lab, clock, PAUSE)
    assert numbers(lab, "arm") == [0, 1, 2, 3, 4]
    rest(lab, clock, PAUSE)
    assert numbers(lab, "arm") == [2, 3, 4]
    (folder / "episode_2.hdf5").unlink()
    assert (lab.run("arm").success, numbers(lab, "arm"), lab.wanted()) == (True, [3, 4], {})


def test_a_merges_folders_are_waited_for_and_a_member_that_a_glob_has_lost_is_refused(lab, clock):
    for number, name in enumerate("aab"):
        age(add_aloha(lab.folder / f"sets/{name}", number))
    lab.raw.mkdir()
    lab.configure(**SETTINGS, max_failures=1, merges={"all": {"from": ["sets/*"], "fps": 30}})
    lab.catch_up()
    (lab.folder / "sets/a/episode_0.hdf5").unlink()
    assert (len(rest(lab, clock, PAUSE)), numbers(lab, "all", "merged")) == (1, [0, 1, 2])
    assert (len(rest(lab, clock, PAUSE)), numbers(lab, "all", "merged")) == (1, [1, 2])
    shutil.rmtree(lab.folder / "sets/b")
    assert "allow_removal" in failure(rest(lab, clock, QUIET)[-1])
    assert numbers(lab, "all", "merged") == [1, 2]
    assert (command("build", "--allow-removal").returncode, numbers(lab, "all", "merged")) == (0, [1])


def cron():
    ((_, work),), _ = building.select_work([])
    return work(None)


def test_from_cron_while_a_buffers_chunks_still_arrive(lab, clock):
    for number, name in enumerate("abc"):
        buffer(lab.raw / f"arm/{name}.zarr", [(number, 4)])
    age(lab.raw)
    lab.configure(**SETTINGS)
    cron()
    shutil.rmtree(lab.raw / "arm/a.zarr")
    clock.offset += QUIET
    assert "a.zarr:0: Its recording has vanished" in cron().warnings[0]
    clock.offset += QUIET
    os.utime(next((lab.raw / "arm/b.zarr/data/top").glob("0*")), (clock.time(),) * 2)
    assert (cron().episodes, "have vanished" in cron().note) == (3, True)
    clock.offset += QUIET
    assert cron().episodes == 2
    shutil.rmtree(lab.raw / "arm/b.zarr")
    for flags, count in (([], 2), (["--allow-removal"], 1)):
        assert json.loads(command("build", "--json", *flags).stdout)["episodes"] == count


def test_in_a_bucket(lab, bucket, clock):
    import s3fs

    files = s3fs.S3FileSystem()
    files.put(str(aloha(lab.folder / "arm")), f"{bucket}/raw/arm", recursive=True)
    lab.configure(**SETTINGS | {"raw": f"{bucket}/raw", "output": f"{bucket}/data", "settle_seconds": 1e-6})
    cron()
    files.rm(f"{bucket}/raw/arm/episode_0.hdf5")
    clock.time = lambda: clock.offset
    assert (cron().episodes, cron().episodes) == (3, 3)
    clock.offset += 1
    assert cron().episodes == 2


@pytest.mark.parametrize(("earlier", "is_made"), [("", True), (".dagster", False), ("data/lerobot", False)])
def test_up_makes_the_raw_folder_only_in_a_lab_that_has_never_run(lab, monkeypatch, earlier, is_made):
    lab.configure(raw="data/raw")
    (lab.folder / earlier).mkdir(parents=True, exist_ok=True)
    monkeypatch.setattr(project, "listen", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        project.serve("127.0.0.1", 3000, None)
    assert (lab.folder / "data/raw").exists() == is_made
