"""A lab whose outputs an earlier release has built goes on under Dagster, and encodes only what is new."""

import json
import shutil

import pytest

from robodata_pipelines import pin, verify
from tests.manifest.test_stored import ARM, FOUR, STORED, record
from tests.manifest.test_stored_2 import KEPT, RECORDED
from tests.support.lab import shown
from tests.support.reading import Output, content
from tests.support.recordings import THREE, add_aloha

pytestmark = pytest.mark.slow


def settle(lab):
    for _ in range(4):
        assert all(run.success for run in lab.catch_up().values())
    assert lab.tick() == {}


def test_a_lab_of_format_1(lab, encodings):
    data, old = lab.folder / "data", STORED / "format-1-lab"
    for name, place in (
        ("arm", "lerobot/arm"),
        (".arm.robodata", "lerobot/.arm.robodata"),
        ("arm-crop", "cropped/arm"),
    ):
        shutil.copytree(old / name, data / place)
    boxes = {"top": [0, 0, 32, 48], "depth": [0, 0, 8, 8]}
    overrides = {"cropped_dataset": {"crop_params": boxes, "resize_size": {"top": [16, 24], "depth": None}}}
    (data / ".robodata/seen").mkdir(parents=True)
    (data / ".robodata/seen/arm.json").write_text(json.dumps({"inputs": {}, "overrides": overrides}))
    lab.configure(datasets={"arm": ARM})
    record(lab.raw / "arm", THREE[1:])
    version = json.loads((old / "arm/meta/robodata.json").read_text())["version"]

    run = lab.catch_up()["arm"]
    assert [shown(run, asset)["status"] for asset in ("lerobot_dataset", "cropped_dataset")] == ["skipped"] * 2
    assert json.loads((data / "lerobot/arm/meta/robodata.json").read_text())["version"] == version
    assert (lab.tick(), encodings, (data / ".robodata").exists()) == ({}, [], False)

    record(lab.raw / "arm", FOUR[3:])
    settle(lab)
    assert (lab.output("arm").holds(FOUR), lab.output("arm", "cropped").holds(FOUR), len(encodings)) == (True, True, 3)
    assert Output(pin(data / "lerobot/arm", "run")).holds(THREE[:2])


def test_a_lab_of_format_2_with_a_holdout_and_an_export(lab, encodings):
    data, old = lab.folder / "data", STORED / "format-2"
    places = {"arm": "lerobot/arm", "arm-crop": "cropped/arm", "exported": "exported/set"}
    places |= {"merged": "merged/set", "merged_val": "merged/set_val"}
    for name, place in places.items():
        shutil.copytree(old / name, data / place)
    shutil.copytree(old / "raw", lab.raw / "arm")
    for episode in RECORDED:
        add_aloha(lab.raw / "arm", *episode)
    crop = {"crop_params": {"top": [0, 0, 32, 48]}, "resize_size": [16, 24]}
    merges = {"set": {"from": ["arm"], "holdout": 0.3, "export": "v2.1"}}
    lab.configure(datasets={"arm": {"task": "Pick.", "crop": crop}}, merges=merges)
    sides = [lab.output(name, "merged").takes for name in ("set", "set_val")]

    settle(lab)
    for name, place in places.items():
        root, before = (
            json.loads((folder / "meta/robodata.json").read_text()) for folder in (data / place, old / name)
        )
        assert (root["format"], root["version"]) == (3, before["version"])
        kept = {path: digest for path, digest in content(old / name).items() if path.startswith(("data", "videos"))}
        assert kept.items() <= content(data / place).items()
    assert ("count" in (data / "exported/set/meta/stats.json").read_text(), encodings) == (False, [])

    new = [(number, 6) for number in range(8, 13)]
    for episode in new:
        add_aloha(lab.raw / "arm", *episode)
    settle(lab)
    grown = [lab.output(name, "merged").takes for name in ("set", "set_val")]
    assert all(now[: len(was)] == was != now for was, now in zip(sides, grown, strict=True))
    assert (lab.output("arm").holds(KEPT + new), len(encodings)) == (True, 3 * len(new))
    assert verify(data / "exported/set", data / "merged/set", workers=0).episodes == len(grown[0])
