"""A lab's merges follow the flags, reviews and splits that commands do."""

import shutil

from robodata_pipelines.lab.config import LabConfig
from robodata_pipelines.lab.merges import LabMerge
from tests.support.reading import command
from tests.support.recordings import THREE, add_aloha, aloha, aloha_arrays, write_hdf5

DROP = "- {{source: {}, decision: drop}}"


def configure(lab, merge, **settings):
    lab.configure(defaults={"fps": 30, "crop": False}, merges={"set": {"from": ["arm"]} | merge}, **settings)


def build(*flags):
    done = command("build", *flags)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_a_commands_holdout_holds_until_the_lab_gives_another(lab):
    aloha(lab.raw / "arm", [4] * 10)
    configure(lab, {"holdout": 0.3})
    build()
    data, few = lab.folder / "data", lab.output("set_val", "merged").takes
    assert command("merge", data / "lerobot/arm", data / "merged/set", "--holdout", 0.7, "--workers", 0).returncode == 0
    many = lab.output("set_val", "merged").takes
    for number in (10, 11):
        add_aloha(lab.raw / "arm", number)
        build()
    assert {*few} < {*many} <= {*lab.output("set_val", "merged").takes}
    configure(lab, {"holdout": 0})
    build()
    assert len(lab.output("set", "merged").takes) == 12


def test_a_holdout_of_0_is_a_change_of_the_settings(lab):
    aloha(lab.raw / "arm")
    inputs = []
    for merge in ({}, {"holdout": 0}):
        configure(lab, merge)
        build()
        inputs.append(LabMerge(LabConfig.load(), "set").read_state().staleness().input)
    assert inputs[0] != inputs[1]


def test_a_drop_reaches_the_merge_of_a_dataset_whose_folder_is_gone(lab):
    aloha(lab.raw / "arm")
    (lab.raw / "other").mkdir()
    configure(lab, {})
    build()
    shutil.rmtree(lab.raw / "arm")
    (lab.raw / "review.yaml").write_text(DROP.format("arm/episode_0.hdf5"))
    build()
    (lab.folder / "data/lerobot/arm/review.yaml").write_text(DROP.format("episode_1.hdf5"))
    build()
    assert lab.output("set", "merged").holds(THREE[2:])


def test_a_typed_drop_reaches_an_episode_that_only_the_merge_has(lab):
    aloha(lab.raw / "arm")
    configure(lab, {"keep_missing": True})
    build()
    (lab.raw / "arm/episode_0.hdf5").unlink()
    build("--allow-removal")
    assert lab.output("set", "merged").holds(THREE)
    (lab.raw / "arm/review.yaml").write_text(DROP.format("episode_0.hdf5"))
    build("--allow-removal")
    assert lab.output("set", "merged").holds(THREE[1:])


def test_a_declared_side_that_is_deleted_is_built_again(lab):
    write_hdf5(aloha(lab.raw / "arm") / "test.h5", aloha_arrays(9, 6), {"/": {"split": "test"}})
    configure(lab, {})
    build()
    shutil.rmtree(lab.folder / "data/merged/set_val")
    build()
    assert lab.output("set_val", "merged").holds([(9, 6)])


def test_a_review_above_that_vanishes_is_waited_for(lab):
    aloha(lab.raw / "arm")
    (lab.raw / "review.yaml").write_text(DROP.format("arm/episode_0.hdf5"))
    configure(lab, {})
    build()
    build()
    configure(lab, {}, settle_seconds=600)
    (lab.raw / "review.yaml").unlink()
    assert ("has lost ../review.yaml" in command("build").stdout, lab.output("arm").holds(THREE[1:])) == (True, True)
